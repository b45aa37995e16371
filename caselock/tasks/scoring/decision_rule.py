"""From scores to decisions. Scoring and the audit's recomputation both use this module."""

import hmac
from collections.abc import Iterable, Iterator

import polars as pl

from caselock.policies import build_policy
from caselock.policies.base import DecisionContext, Rule
from caselock.policies.matching import match_scope
from caselock.schemas.lock import Lock, StoredLock
from caselock.schemas.safety import Suspension
from caselock.storage.controls import Controls
from caselock.tasks.study import SOURCE_COLUMNS, Study


def decide_cases(
    study: Study,
    lock: Lock,
    cases: pl.DataFrame,
    inferred: pl.DataFrame,
    controls: Controls,
    secret: bytes | None,
) -> pl.DataFrame:
    """Apply `lock` to scored cases, and draw the audit samples.

    Args:
        study: The study, with the settings of the time of the decision.
        lock: The lock that decides.
        cases: Each case's `patient_id`, `external`, `site`, `scanner` and the lock's inputs.
        inferred: The scorer's result for each case, from `infer`.
        controls: The mode, the suspensions and the state of the audit sample at that time.
        secret: The key of the audit draw; None before the study has been live.

    Returns:
        The columns of the ledger's `decisions` table that follow from these, with one row for each case.
    """
    policy, suspensions = build_policy(lock.settings), controls.get_suspensions(lock.endpoint)
    # In silent mode nothing is released, so a person's suspension need not interrupt the evidence.
    by_person = match_suspensions(suspensions if controls.mode == "live" else (), "all")
    is_suspended = by_person | (controls.mode == "suspended")
    zones: dict[str, pl.Expr] = {
        s.zone: match_suspensions(suspensions, s.zone) for s in suspensions if s.zone != "all"
    }
    context = DecisionContext(lock, study.get_labels(lock), is_suspended, zones)
    # Nobody acts on an external case, so the mode leaves it alone.
    is_acted_on = ~pl.col("external")
    subject = "study" if controls.mode == "suspended" else "endpoint"
    rules = [
        Rule(pl.col("score").is_null() | pl.col("failure").is_not_null(), "review", pl.col("failure")),
        Rule(is_acted_on & is_suspended, "review", pl.lit(f"the {subject} is suspended")),
        *policy.build_rules(context),
        Rule(pl.lit(True), "review", pl.lit("no rule applies")),
    ]
    mode = pl.when(is_suspended).then(pl.lit("suspended")).otherwise(pl.lit(controls.mode))

    inputs = cases.select("external", *{column.name for column in (*policy.case_columns, *SOURCE_COLUMNS)})
    decisions = inferred.with_columns(inputs).select(
        "score",
        zone=pl.coalesce(pl.when(rule.condition).then(pl.lit(rule.zone)) for rule in rules),
        reason=pl.coalesce(pl.when(rule.condition).then(rule.reason) for rule in rules),
        **{"second_review": pl.lit(False)} | policy.build_decision_columns(context),
        candidate=policy.build_second_review_candidates(context),
        mode=pl.when(is_acted_on).then(mode).otherwise(pl.lit("silent")),
    )
    is_live = decisions["mode"] == "live"

    def draw_sample(eligible: pl.Series, probability: float) -> tuple[pl.Expr, pl.Series]:
        audited = pl.repeat(None, decisions.height, dtype=pl.Boolean, eager=True)
        if eligible.any():
            assert secret is not None, "going live draws the secret"
            patients = cases["patient_id"].filter(eligible)
            draws = [number < probability for number in draw_audit_numbers(secret, lock.endpoint, patients)]
            audited = audited.scatter(eligible.arg_true(), draws)
        return pl.when(eligible).then(float(probability)), audited

    is_ruled_out = is_live & (decisions["zone"] == "rule_out")
    probability, audited = draw_sample(is_ruled_out, get_audit_probability(study, controls, lock.endpoint))
    second_probability, second_audited = draw_sample(
        is_live & decisions["candidate"] & ~decisions["second_review"], study.settings.monitoring.audit_rate
    )
    return decisions.drop("candidate").with_columns(
        audit_probability=probability,
        audited=audited,
        second_review_audit_probability=second_probability,
        second_review_audited=second_audited,
    )


def build_shadow_controls(controls: Controls, endpoint: str, released: StoredLock | None) -> Controls:
    """Return the controls under which a shadow lock of `endpoint` decides, beside the lock `released`.

    No suspension applies to it. While rule-outs are released, it makes the same audit draw, so that its
    sample holds only cases that are read. Otherwise every case is read, as in silent mode.
    """
    is_sampled = (
        controls.mode == "live"
        and released is not None
        and released.lock.thresholds.rule_out is not None
        and "rule_out" not in controls.get_suspended_zones(endpoint)
    )
    return Controls(tuple(c for c in controls.changes if is_sampled and c.kind in ("mode", "audit")))


def match_suspensions(suspensions: Iterable[Suspension], zone: str) -> pl.Expr:
    """Return whether a case may be in the scope of one of the `suspensions` of `zone`."""
    return pl.any_horizontal(False, *(match_scope(s.scope) for s in suspensions if s.zone == zone))


def get_audit_probability(study: Study, controls: Controls, endpoint: str) -> float:
    """Return the probability that a live rule-out of `endpoint` is read all the same."""
    return 1.0 if controls.is_audit_raised(endpoint) else study.settings.monitoring.audit_rate


def draw_audit_numbers(secret: bytes, endpoint: str, patients: Iterable[str]) -> Iterator[float]:
    """Yield a fixed number for each of `patients`, which is uniform on [0, 1) to anyone without `secret`."""
    prefix = hmac.new(secret, f"{endpoint}:".encode(), "sha256")
    for patient in patients:
        (digest := prefix.copy()).update(patient.encode())
        yield int.from_bytes(digest.digest()[:6]) / 2**48
