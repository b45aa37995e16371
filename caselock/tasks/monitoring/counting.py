"""Which of a lock's decisions count, as what, and with what weight."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from caselock.policies import build_policy
from caselock.schemas.columns import Column
from caselock.schemas.lock import StoredLock
from caselock.stats.arrays import mark_first_occurrences
from caselock.storage.decided_cases import read_decisions_with_outcomes
from caselock.storage.decisions import find_not_applicable, has_shadow_decisions
from caselock.storage.id_index import CASE_NUMBER, gather_by_key, read_id_index
from caselock.storage.ledger import Ledger

NOT_AUDITED = ~pl.col("audited").fill_null(True)
WAITING_SINCE = pl.coalesce("accessioned_at", "decided_at")
IDENTIFYING_COLUMNS = ("match_id", "case_id", "patient_id", "details")
COUNTED_AS = pl.Enum(
    [
        "prospective",
        "replay",
        "external",
        "censored",
        "pending",
        "not_audited",
        "development_patient",
        "replaced",
    ]
)


def read_counted_decisions(
    ledger: Ledger,
    stored: StoredLock,
    until_event: int,
    columns: Sequence[Column] = (),
    in_shadow: bool = False,
    with_identifiers: bool = True,
) -> pl.DataFrame:
    """The lock's decisions, oldest first, with `counted_as`, `weight` and a number for each `patient`.

    A case's decision is its last one before the outcome, so no later amendment can improve on it. One without
    a score gives way to a later one that has one, or else the cases that are diagnosed first would drop out.
    A live rule-out outside the audit sample enters no rate: if it has an outcome, that is seldom by chance.
    `read_decisions_with_outcomes` documents the parameters.
    """
    has_further_columns = build_policy(stored.lock.settings).stores_further_columns
    decisions = read_decisions_with_outcomes(
        ledger, stored, columns, until_event, has_further_columns, in_shadow, with_identifiers
    )
    if stored.lock.settings.eligibility:
        # No outcome will come for a case that an amendment has made not applicable.
        amended = find_not_applicable(ledger, stored.lock.endpoint, until_event, is_amended=True)
        numbers = gather_by_key(read_id_index(ledger).cases, amended["case_key"])[CASE_NUMBER]
        decisions = decisions.filter(
            pl.col("label").is_not_null() | ~pl.col(CASE_NUMBER).is_in(numbers.implode())
        )
    return _count_decisions(stored, _extend_shadow_sample(decisions) if in_shadow else decisions)


def add_shadow_decisions(
    ledger: Ledger, stored: StoredLock, until_event: int, columns: Sequence[Column], counted: pl.DataFrame
) -> pl.DataFrame:
    """Return `counted`, from `read_counted_decisions`, with any decisions that the lock made in shadow.

    Both are evidence of the lock's safety. `decision_id` then only gives their order.
    """
    if not has_shadow_decisions(ledger, stored.key):
        return counted
    shadow = read_counted_decisions(ledger, stored, until_event, columns, True, "case_id" in counted)
    decisions = pl.concat([shadow, counted]).sort("event", "decision_id")
    return _count_decisions(stored, decisions.with_columns(decision_id=pl.int_range(1, pl.len() + 1)))


def select_repeated_cases(decisions: pl.DataFrame) -> pl.DataFrame:
    """Return those of `decisions` whose case has more than one."""
    numbers = decisions[CASE_NUMBER].to_numpy()
    if (is_first := mark_first_occurrences(numbers)).all():
        return decisions.clear()
    return decisions.filter(pl.col(CASE_NUMBER).is_in(pl.Series(numbers[~is_first]).implode()))


def _extend_shadow_sample(decisions: pl.DataFrame) -> pl.DataFrame:
    """Up to the first rule-out outside the sample that has no outcome, the outcomes are complete."""
    is_complete = (NOT_AUDITED & pl.col("label").is_null()).cum_sum() == 0
    return decisions.with_columns(pl.when(~is_complete).then(pl.col("audited", "audit_probability")))


def _count_decisions(stored: StoredLock, decisions: pl.DataFrame) -> pl.DataFrame:
    policy, replaced = build_policy(stored.lock.settings), pl.lit(False)
    if (versions := select_repeated_cases(decisions)).height:
        scored = pl.col("decided_score").is_not_null() | pl.col("is_score_erased")
        last_scored = pl.col("decision_id").filter(scored).max().over(CASE_NUMBER).fill_null(0)
        eligible = versions.filter(scored | (pl.col("decision_id") > last_scored))
        last = eligible.sort("before_outcome", "decision_id").unique(CASE_NUMBER, keep="last")
        replaced = pl.col("decision_id").is_in(
            versions.join(last, "decision_id", "anti")["decision_id"].implode()
        )
    kinds = {
        "replaced": replaced,
        "development_patient": pl.col("development_patient"),
        "not_audited": NOT_AUDITED,
        "pending": pl.col("label").is_null(),
        "censored": ~pl.col("label") & policy.has_censoring,
        "external": pl.col("external"),
        "prospective": pl.col("before_outcome"),
        "replay": pl.lit(True),
    }
    tests = decisions.with_columns(**{f"#{kind}": test.fill_null(False) for kind, test in kinds.items()})
    codes = np.select([tests[f"#{kind}"].to_numpy() for kind in kinds], np.arange(len(kinds), dtype=np.uint8))
    return decisions.with_columns(
        counted_as=pl.Series(list(kinds), dtype=COUNTED_AS).gather(codes),
        weight=1 / pl.col("audit_probability").fill_null(1),
    )
