"""One lock's decisions, joined with their cases and outcomes through the id index."""

from collections.abc import Sequence

import polars as pl

from caselock.schemas.columns import Column
from caselock.schemas.lock import StoredLock
from caselock.storage.cancellations import select_is_cancelled
from caselock.storage.cases import select_inputs, select_is_withdrawn
from caselock.storage.decisions import ERASED_SCORE_REASON, select_carried
from caselock.storage.id_index import CASE_NUMBER, gather_by_key, read_id_index
from caselock.storage.ledger import Ledger
from caselock.storage.merges import apply_merges
from caselock.storage.outcomes import read_standing_outcomes

_IS_ONLY_ERASED = """upper(patient_id) NOT IN (
    SELECT patient_id FROM withdrawals WHERE event <= $until AND erased IS NULL)"""
_FURTHER_DECISION_COLUMNS = {
    **dict.fromkeys(("risk_group", "recommended", "reason"), pl.String()),
    "prioritized": pl.Boolean(),
}
_FURTHER_OUTCOME_COLUMNS = {
    **dict.fromkeys(("label_class", "received"), pl.String()),
    **dict.fromkeys(("time", "rcb"), pl.Float64()),
}


def read_decisions_with_outcomes(
    ledger: Ledger,
    stored: StoredLock,
    columns: Sequence[Column],
    until_event: int,
    has_further_columns: bool,
    in_shadow: bool = False,
    with_identifiers: bool = True,
) -> pl.DataFrame:
    """Return the decisions of a lock, oldest first, each with its `CASE_NUMBER` and its `patient` number.

    `label` is null while the outcome is pending. Under a lock with safety tests, an erased patient's
    decisions stay if they have an outcome.

    Args:
        ledger: The ledger.
        stored: The lock.
        columns: The case columns to include.
        until_event: Use only the rows up to this event.
        has_further_columns: Read the columns that only survival, ranking and therapy endpoints have.
            Otherwise they are null.
        in_shadow: Select the decisions that the lock made in shadow.
        with_identifiers: Include `match_id`, `case_id`, `patient_id` and `details`, which are slow to read.
    """
    lock = stored.lock
    decision_columns = [
        *(_FURTHER_DECISION_COLUMNS if has_further_columns else ()),
        *["details"] * with_identifiers,
    ]
    is_score_erased = f"reason = '{ERASED_SCORE_REASON}'" if ledger.has_rows("erasures") else "false"
    decisions = ledger.query(
        f"""SELECT key AS decision_id, event, case_key, score AS decided_score, zone, second_review,
                development_patient, audit_probability, audited, mode = 'suspended' AS study_suspended,
                second_review_audit_probability, second_review_audited, {is_score_erased} AS is_score_erased
                {"".join(f", {name}" for name in decision_columns)}
            FROM {"shadow_decisions" if in_shadow else select_carried(ledger)}
            WHERE lock_key = $lock_key AND event <= $until""",
        lock_key=stored.key,
        until=until_event,
    )
    if not decisions["decision_id"].is_sorted():
        decisions = decisions.sort("decision_id")
    case_keys, outcome_columns = decisions["case_key"], list(_FURTHER_OUTCOME_COLUMNS) * has_further_columns
    numbers = gather_by_key(read_id_index(ledger).cases, case_keys).drop("key")
    outcomes = read_standing_outcomes(ledger, lock.endpoint, until_event, outcome_columns)
    times = ledger.query('SELECT event, recorded_at AS decided_at, latest_at AS "#latest_at" FROM audit')
    rows = decisions.drop("case_key").with_columns(
        *numbers,
        *_read_cases(ledger, case_keys, columns, until_event, with_identifiers),
        *gather_by_key(times, decisions["event"]).drop("event"),
        *gather_by_key(outcomes, numbers[CASE_NUMBER].fill_null(0)).drop(CASE_NUMBER),
    )

    is_included = ~pl.col("#is_withdrawn")
    if lock.stopping_rule.tolerated or lock.second_review:
        is_included |= pl.col("label").is_not_null() & pl.col("#is_only_erased")
    is_included &= pl.col("outcome_event").is_not_null() | ~pl.col("#is_cancelled")
    unused = {} if has_further_columns else _FURTHER_DECISION_COLUMNS | _FURTHER_OUTCOME_COLUMNS
    rows = (
        rows.lazy()
        # Only in a damaged ledger can a decision lack its case or its event.
        .filter(is_included, pl.col(CASE_NUMBER).is_not_null(), pl.col("decided_at").is_not_null())
        .with_columns(
            *(pl.lit(None, kind).alias(name) for name, kind in unused.items()),
            before_outcome=pl.col("#latest_at") < pl.col("#first_known_at"),
        )
        .drop("#is_withdrawn", "#is_only_erased", "#is_cancelled", "#latest_at", "#first_known_at")
        .collect()
        .rechunk()  # every later filter would otherwise align the chunks of all columns again
    )
    return apply_merges(ledger, rows, stored, until_event)


def _read_cases(
    ledger: Ledger, keys: pl.Series, columns: Sequence[Column], until_event: int, with_identifiers: bool
) -> pl.DataFrame:
    """Return one row for each of `keys`. The text of the ids is read only where a table calls for it."""
    identifiers = ", match_id, case_id, upper(patient_id) AS patient_id" * with_identifiers
    cases = ledger.query(
        f"""SELECT key, cohort = 'external' AS external, accessioned_at,
                {select_is_withdrawn(ledger)} AS "#is_withdrawn",
                {_IS_ONLY_ERASED if ledger.has_rows("erasures") else "false"} AS "#is_only_erased",
                {select_is_cancelled(ledger)} AS "#is_cancelled"
                {identifiers} {select_inputs(ledger, columns)}
            FROM cases WHERE key BETWEEN $first AND $last AND event <= $until""",
        first=keys.min() or 0,
        last=keys.max() or 0,
        until=until_event,
    )
    return gather_by_key(cases, keys).drop("key")
