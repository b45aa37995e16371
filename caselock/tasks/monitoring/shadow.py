"""A shadow lock against the released lock, on the same cases."""

import polars as pl

from caselock.policies.rates import estimate_proportion
from caselock.policies.triage import build_unsuspended_zone
from caselock.schemas.lock import StoredLock
from caselock.schemas.release import LockFigures, ShadowComparison, ZoneMove
from caselock.schemas.safety import ZoneSafety
from caselock.stats.paired import estimate_paired_difference
from caselock.storage.controls import Controls
from caselock.storage.id_index import CASE_NUMBER
from caselock.storage.ledger import Ledger
from caselock.tasks.monitoring.counting import add_shadow_decisions, read_counted_decisions
from caselock.tasks.monitoring.snapshot import Snapshot
from caselock.tasks.monitoring.stopping_rule import (
    SafetyCases,
    select_internal_verdicts,
    select_worst_verdict,
)
from caselock.tasks.study import SOURCE_COLUMNS

_LABEL = pl.col("label")
_IS_COUNTED = ~pl.col("counted_as").is_in(["replaced", "development_patient"]) & ~pl.col("external")
_IS_VERIFIED = _LABEL.is_not_null() & pl.col("sampled")


def read_lock_evidence(
    ledger: Ledger, moment: Snapshot, stored: StoredLock, with_suspended: bool = False
) -> SafetyCases:
    """Return all decisions of the lock `stored` that enter its safety tests, in shadow or not.

    `with_suspended` is as in `SafetyCases.from_decisions`.
    """
    counted = read_counted_decisions(ledger, stored, moment.event, SOURCE_COLUMNS, with_identifiers=False)
    decisions = add_shadow_decisions(ledger, stored, moment.event, SOURCE_COLUMNS, counted)
    return SafetyCases.from_decisions(
        moment.study, stored, decisions, moment.time, with_suspended, moment.expiry
    )


def assess_unreleased_lock(ledger: Ledger, moment: Snapshot, stored: StoredLock) -> tuple[ZoneSafety, ...]:
    """Return the verdicts on a lock that is not current. Resuming another lock's zone does not restart
    them.
    """
    changes = (change for change in moment.controls.changes if change.kind != "resume" or change.scope.values)
    return read_lock_evidence(ledger, moment, stored).assess_zones(Controls(tuple(changes)))


def compare_shadow(
    ledger: Ledger,
    moment: Snapshot,
    shadow: StoredLock,
    released: StoredLock | None,
    released_rows: pl.DataFrame,
) -> ShadowComparison:
    """Return the comparison of the lock `shadow` with the lock `released` at `moment`.

    `released_rows` are the decisions of `released`, from `read_counted_decisions`. A case's chance of having
    an outcome is set by its released decision, so that decision's audit draw gives the weights of both locks.
    Both are compared as if nothing were suspended, since a release ends no suspension.
    """
    rows = read_counted_decisions(ledger, shadow, moment.event, in_shadow=True, with_identifiers=False)
    pairs = rows.filter(_IS_COUNTED).select(CASE_NUMBER, "patient", "label", shadow_zone="zone")
    if released is None:
        pairs = pairs.with_columns(released_zone=pl.lit("review"), weight=1.0, sampled=True)
    else:
        released_pairs = released_rows.filter(_IS_COUNTED).select(
            CASE_NUMBER,
            "weight",
            released_zone=build_unsuspended_zone(released.lock),
            sampled=pl.col("audited").fill_null(True),
        )
        pairs = pairs.join(released_pairs, CASE_NUMBER, maintain_order="left")
    pairs = pairs.with_columns(
        shadow_out=pl.col("shadow_zone") == "rule_out", released_out=pl.col("released_zone") == "rule_out"
    )
    largest_weight = pairs.select(pl.col("weight").max()).item() or 1
    positives = pairs.filter(_IS_VERIFIED, _LABEL)
    coverage = estimate_paired_difference(pairs["shadow_out"], pairs["released_out"], pairs["patient"])
    # A positive that only the released lock rules out comes to light only in its audit sample.
    sensitivity = estimate_paired_difference(
        ~positives["shadow_out"],
        ~positives["released_out"],
        positives["patient"],
        positives["weight"],
        (largest_weight, 1),
    )
    negatives = pairs.filter(_IS_VERIFIED, ~_LABEL)
    specificity = estimate_paired_difference(
        negatives["shadow_out"],
        negatives["released_out"],
        negatives["patient"],
        negatives["weight"],
        (1, largest_weight),
    )
    safety = assess_unreleased_lock(ledger, moment, shadow)
    moves = pairs.group_by("released_zone", "shadow_zone").agg(
        cases=pl.len(), with_outcome=_LABEL.count(), positives=_LABEL.sum()
    )
    return ShadowComparison(
        lock_id=shadow.lock_id,
        locked_at=shadow.lock.locked_at,
        locked_by=shadow.lock.locked_by,
        decided=rows.filter(pl.col("counted_as") != "replaced").height,
        paired=pairs.height if released else 0,
        verdict=select_worst_verdict(t.verdict for t in select_internal_verdicts(safety) if t.scope is None),
        safety=safety,
        shadow=_measure_lock(shadow, pairs, pl.col("shadow_out"), largest_weight),
        released=_measure_lock(released, pairs, pl.col("released_out"), largest_weight) if released else None,
        moves=tuple(
            ZoneMove(**row)
            for row in moves.sort("released_zone", "shadow_zone").iter_rows(named=True)
            if released
        ),
        coverage_difference=coverage if released else None,
        sensitivity_difference=sensitivity if released else None,
        specificity_difference=specificity if released else None,
    )


def _measure_lock(
    stored: StoredLock, pairs: pl.DataFrame, is_ruled_out: pl.Expr, largest_weight: float
) -> LockFigures:
    verified = pairs.filter(_IS_VERIFIED)
    return LockFigures(
        lock_id=stored.lock_id,
        cases_to_read=pairs.filter(~is_ruled_out).height,
        missed_positives=pairs.filter(is_ruled_out, _LABEL).height,
        coverage=estimate_proportion(pairs.with_columns(weight=1.0), is_ruled_out),
        sensitivity=estimate_proportion(verified, ~is_ruled_out, _LABEL, largest_weight),
        specificity=estimate_proportion(verified, is_ruled_out, ~_LABEL, largest_weight),
        npv=estimate_proportion(verified, ~_LABEL, is_ruled_out, largest_weight),
    )
