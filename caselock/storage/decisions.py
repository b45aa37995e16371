"""Reading decisions together with their cases and outcomes."""

from collections.abc import Sequence

import polars as pl

from caselock.schemas.columns import Column
from caselock.schemas.records import DECIDED_COHORTS
from caselock.storage.cancellations import select_is_cancelled
from caselock.storage.cases import NOT_APPLICABLE, WITHDRAWN, select_inputs, select_is_withdrawn
from caselock.storage.id_index import list_unmatched_outcome_keys
from caselock.storage.inputs import count_early_inputs
from caselock.storage.ledger import Ledger
from caselock.storage.merges import read_merges
from caselock.storage.outbox import HAS_DETAILS
from caselock.storage.outcomes import get_last_event, list_possibly_open_versions

_REPLACED = "(SELECT replaces FROM cases WHERE replaces IS NOT NULL AND event <= $until)"
# Each decision with the newest version that it stands for, whose site or subgroups may have been corrected.
_CARRIED = """(SELECT decisions.* REPLACE (coalesce(newest, case_key) AS case_key) FROM decisions LEFT JOIN (
    SELECT decision_key, max(case_key) AS newest FROM carried WHERE event <= $until GROUP BY decision_key
) ON decision_key = key)"""
# A case is decided again when its files change.
_RETRIED = f"""(SELECT earlier.key FROM {_CARRIED} earlier JOIN {_CARRIED} later USING (case_key)
    JOIN locks first ON first.key = earlier.lock_key JOIN locks second ON second.key = later.lock_key
    WHERE earlier.details IS NOT NULL AND later.key > earlier.key
        AND first.endpoint = second.endpoint AND later.event <= $until)"""
ERASED_SCORE_REASON = "Erased."
"""The `reason` of a decision whose score an erasure has removed."""


def select_carried(ledger: Ledger) -> str:
    """Return SQL for the decisions, each with the newest version that it stands for as of `$until`."""
    return _CARRIED if ledger.has_rows("carried") else "decisions"


def get_decision_table(in_shadow: bool) -> str:
    """Return the name of the table of shadow decisions, or else of those that count."""
    return "shadow_decisions" if in_shadow else "decisions"


def has_shadow_decisions(ledger: Ledger, lock_key: int) -> bool:
    """Return whether the lock `lock_key` has decided any case in shadow."""
    sql = "SELECT EXISTS (FROM shadow_decisions WHERE lock_key = $key)"
    return ledger.has_rows("shadow_decisions") and bool(ledger.value(sql, key=lock_key))


def read_decision_history(ledger: Ledger, until_event: int) -> pl.DataFrame:
    """Return the decisions up to `until_event`, oldest first. `current` is false for a superseded one.

    It is false for a cancelled case too.
    """
    decisions = ledger.query(
        f"""SELECT case_id, endpoint, score, zone, reason, locks.digest AS lock_id, recorded_at AS decided_at,
                second_review, case_key NOT IN {_REPLACED} AND d.key NOT IN {_RETRIED}
                    AND NOT {select_is_cancelled(ledger)} AS current,
                development_patient, patient_id,
                cohort, accessioned_at, mode, audit_probability, audited, d.key AS decision_id,
                risk_group, prioritized, recommended, details, second_review_audit_probability,
                second_review_audited
            FROM {_CARRIED} d JOIN audit USING (event)
            JOIN cases ON cases.key = case_key JOIN locks ON locks.key = lock_key
            WHERE d.event <= $until AND NOT {WITHDRAWN} ORDER BY d.key""",
        until=until_event,
    )
    return read_merges(ledger, until_event).resolve_patients(decisions)


def read_decisions_with_inputs(
    ledger: Ledger,
    lock_key: int,
    columns: Sequence[Column],
    span: tuple[int, int],
    until_event: int,
    in_shadow: bool = False,
) -> pl.DataFrame:
    """Return a lock's decisions as the struct `#stored`, beside the inputs from which they were made.

    Args:
        ledger: The ledger.
        lock_key: The lock.
        columns: The inputs to read.
        span: Select the events after the first, up to and including the second.
        until_event: Omit patients withdrawn by this event.
        in_shadow: Select the decisions that the lock made in shadow.
    """
    return ledger.query(
        f"""SELECT d.event, held, upper(patient_id) AS patient_id, cohort = 'external' AS external,
                struct_pack(d.score, zone, second_review, mode, audit_probability, audited, risk_group,
                    prioritized, recommended, second_review_audit_probability, second_review_audited
                ) AS "#stored", details {select_inputs(ledger, columns)}
            FROM {get_decision_table(in_shadow)} d JOIN cases ON cases.key = case_key
            WHERE lock_key = $lock_key AND d.event > $after AND d.event <= $last AND NOT {WITHDRAWN}""",
        lock_key=lock_key,
        after=span[0],
        last=span[1],
        until=until_event,
    )


def read_decisions_with_details(
    ledger: Ledger, endpoint: str, columns: Sequence[Column], after_event: int, case_id: str | None = None
) -> pl.DataFrame:
    """Return the current decisions of a file-reading scorer after `after_event`, with the input `columns`.

    They are those of `endpoint`, and with `case_id` only that case's.
    """
    return ledger.query(
        f"""SELECT d.key AS decision_id, lock_key, d.score AS decided_score, details, case_key, held,
                match_id, cohort = 'external' AS external, upper(patient_id) AS patient_id
                {select_inputs(ledger, columns)}
            FROM {_CARRIED} d JOIN cases ON cases.key = case_key
            WHERE lock_key IN (SELECT key FROM locks WHERE endpoint = $endpoint) AND details IS NOT NULL
                AND d.event > $after AND match_id = coalesce(upper($case), match_id)
                AND case_key NOT IN {_REPLACED} AND d.key NOT IN {_RETRIED} AND NOT {WITHDRAWN}
                AND NOT {select_is_cancelled(ledger)}
            ORDER BY d.key""",
        endpoint=endpoint,
        after=after_event,
        case=case_id,
        until=get_last_event(ledger),
    )


def read_decisions_by_id(ledger: Ledger, ids: Sequence[int], columns: Sequence[Column]) -> pl.DataFrame:
    """Return the decisions with these `ids`, oldest first, with the case `columns`."""
    return ledger.query(
        f"""SELECT d.key AS decision_id, lock_key, case_id, patient_id, recorded_at AS decided_at, mode,
                reason, recommended, details, development_patient {select_inputs(ledger, columns)}
            FROM decisions d JOIN audit USING (event) JOIN cases ON cases.key = case_key
            SEMI JOIN wanted ON wanted.id = d.key ORDER BY d.key""",
        wanted=pl.Series("id", ids, pl.Int64).to_frame(),
    )


def find_amended_after_decision(
    ledger: Ledger,
    endpoint: str,
    columns: Sequence[Column],
    case_keys: pl.Series,
    prefix: str,
    shadow_key: int | None = None,
) -> pl.DataFrame:
    """Return the versions in `case_keys` whose case has a decision for `endpoint`, with `columns`.

    The version that was last decided is in columns whose names start with `prefix`. With `shadow_key`, only
    the shadow decisions of that lock are considered.
    """
    amended = ledger.query(
        "SELECT key AS case_key, match_id FROM cases WHERE key >= $first AND replaces IS NOT NULL",
        first=case_keys.min(),
    ).filter(pl.col("case_key").is_in(case_keys.implode()))
    if amended.is_empty():
        return amended
    last = ledger.query(
        f"""SELECT amended.case_key, max(d.key) AS decision_key, arg_max(d.case_key, d.key) AS decided_key
            FROM amended JOIN cases USING (match_id)
            JOIN {get_decision_table(shadow_key is not None)} d ON d.case_key = cases.key
            WHERE lock_key IN (SELECT key FROM locks WHERE endpoint = $endpoint AND key = coalesce($key, key))
            GROUP BY amended.case_key""",
        key=shadow_key,
        amended=amended,
        endpoint=endpoint,
    )
    versions = ledger.query(
        f"""SELECT key, held, cohort, patient_id {select_inputs(ledger, columns)}
            FROM cases SEMI JOIN wanted USING (key)""",
        wanted=pl.concat([last["case_key"], last["decided_key"]]).to_frame("key"),
    )
    return (
        last.join(versions, left_on="case_key", right_on="key")
        .join(versions.select(pl.all().name.prefix(prefix)), left_on="decided_key", right_on=prefix + "key")
        .sort("case_key")
    )


def read_open_cases(
    ledger: Ledger, endpoint: str, columns: Sequence[Column], until_event: int
) -> pl.DataFrame:
    """Return the current prospective cases that have no outcome for `endpoint` and no silent decision.

    An outcome reported before the accession may belong to an older case with the same id, and closes nothing.
    """
    has_details = bool(ledger.value(HAS_DETAILS))
    cases = ledger.query(
        f"""SELECT case_id, patient_id, $endpoint AS endpoint, accessioned_at, recorded_at AS received_at,
                d.event, zone, second_review OR coalesce(second_review_audited, false) AS second_review,
                audited, d.key AS decision_id, d.score AS decided_score,
                CASE WHEN d.score IS NULL AND details IS NOT NULL THEN reason END AS failure,
                risk_group, prioritized, decided_at, lock_key, cases.key AS case_key
                {select_inputs(ledger, columns)}
            FROM cases JOIN candidates USING (key) JOIN audit USING (event)
            LEFT JOIN (
                FROM {select_carried(ledger)}
                JOIN (SELECT event, recorded_at AS decided_at FROM audit) USING (event)
                WHERE lock_key IN (SELECT key FROM locks WHERE endpoint = $endpoint)
                    AND case_key IN (SELECT key FROM candidates) {f"AND key NOT IN {_RETRIED}" * has_details}
            ) d ON case_key = cases.key
            WHERE cohort = 'prospective' AND cases.key NOT IN {_REPLACED}
                AND mode IS DISTINCT FROM 'silent' AND cases.key NOT IN ({NOT_APPLICABLE})
                AND ("#reported" IS NULL OR "#reported" < least(accessioned_at, recorded_at) - INTERVAL 1 DAY)
                AND NOT {select_is_withdrawn(ledger)} AND NOT {select_is_cancelled(ledger)}""",
        candidates=list_possibly_open_versions(ledger, endpoint),
        endpoint=endpoint,
        until=until_event,
    )
    return read_merges(ledger, until_event).resolve_patients(cases)


def read_not_applicable(
    ledger: Ledger, lock_key: int, columns: Sequence[Column], span: tuple[int, int]
) -> pl.DataFrame:
    """Return the `columns` of the versions that the lock `lock_key` found not applicable in the events
    `span`.
    """
    return ledger.query(
        f"""SELECT case_key {select_inputs(ledger, columns)} FROM not_applicable n
            JOIN cases ON cases.key = case_key
            WHERE lock_key = $key AND n.event > $after AND n.event <= $last
                AND patient_id NOT IN (SELECT patient_id FROM withdrawals WHERE erased)""",
        key=lock_key,
        after=span[0],
        last=span[1],
    )


def find_not_applicable(
    ledger: Ledger, endpoint: str, until_event: int, is_amended: bool = False
) -> pl.DataFrame:
    """Return the `case_key` and `match_id` of the current versions that `endpoint` does not apply to.

    With `is_amended`, only those that replace an earlier version.
    """
    return ledger.query(
        f"""SELECT key AS case_key, match_id FROM cases WHERE key IN ({NOT_APPLICABLE})
            AND key NOT IN {_REPLACED} AND (replaces IS NOT NULL OR NOT $is_amended)""",
        endpoint=endpoint,
        until=until_event,
        is_amended=is_amended,
    )


def count_versions_by_state(
    ledger: Ledger, endpoint: str, until_event: int, due_event: int
) -> dict[str, int]:
    """Count the case versions accepted up to `until_event` by their state for `endpoint`.

    An undecided version from `due_event` or earlier is also counted as `waiting_too_long`.
    """
    counts = ledger.query(
        f"""SELECT CASE
                WHEN cohort NOT IN {DECIDED_COHORTS} THEN 'development'
                WHEN key IN (
                    SELECT case_key FROM decisions WHERE event <= $until
                    AND lock_key IN (SELECT key FROM locks WHERE endpoint = $endpoint)
                    UNION ALL SELECT case_key FROM carried WHERE event <= $until AND endpoint = $endpoint
                ) THEN 'decided'
                WHEN key IN ({NOT_APPLICABLE}) THEN 'not_applicable'
                WHEN key IN {_REPLACED} THEN 'replaced'
                WHEN {select_is_withdrawn(ledger)} THEN 'withdrawn'
                WHEN {select_is_cancelled(ledger)} THEN 'cancelled'
                WHEN event <= $due THEN 'waiting_too_long'
                ELSE 'waiting' END AS fate, count(*) AS versions,
                count(*) FILTER (event IN (SELECT event FROM batches WHERE kind <> 'cases')) AS from_matrices
            FROM cases WHERE NOT held AND event <= $until GROUP BY fate""",
        endpoint=endpoint,
        until=until_event,
        due=due_event,
    )
    states = (
        "development",
        "decided",
        "not_applicable",
        "replaced",
        "withdrawn",
        "waiting",
        "waiting_too_long",
    )
    totals: dict[str, int] = dict.fromkeys(states, 0) | dict(counts["fate", "versions"].iter_rows())
    totals["from_matrices"] = int(counts["from_matrices"].sum())
    totals["waiting"] += totals["waiting_too_long"]
    early = count_early_inputs(ledger, until_event, due_event)
    return totals | {state: totals.get(state, 0) + count for state, count in early.items() if count}


def count_outcomes_without_case(ledger: Ledger, endpoint: str, until_event: int) -> int:
    """Count the ids with an outcome for `endpoint` and no stored case, as of `until_event`."""
    if (keys := list_unmatched_outcome_keys(ledger, until_event)).is_empty():
        return 0
    sql = """SELECT count(DISTINCT match_id) FROM outcomes SEMI JOIN requested USING (key)
             WHERE endpoint = $endpoint AND event <= $until"""
    return int(ledger.value(sql, requested=keys, endpoint=endpoint, until=until_event))
