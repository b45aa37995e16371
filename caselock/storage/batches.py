"""Queries on batches and the quarantine."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import polars as pl

from caselock.schemas.columns import Column
from caselock.schemas.records import QuarantineCode
from caselock.storage.cases import select_inputs
from caselock.storage.id_index import list_unmatched_outcome_keys
from caselock.storage.ledger import Ledger
from caselock.storage.merges import read_merges

INBOX_STALLED, INBOX_RESUMED = "wait for incomplete files", "stop waiting for incomplete files"
# Rows from before format 7 are sealed without a code. These are the fixed texts that were then stored.
QUARANTINE_CODE = """coalesce(code, CASE
    WHEN reason LIKE 'Another new row says something else%' THEN 'disagreeing-reports'
    WHEN reason LIKE 'Another patient''s retrospective case%' THEN 'reused-id'
    WHEN reason LIKE 'Rows % say different things%' THEN 'conflicting-rows'
    WHEN regexp_matches(reason, '^The (header has|row has a value|line is not)') THEN 'malformed-row'
    ELSE 'invalid-value' END)"""
_POSITION = "(event << 32) + file_row AS position"
_UNCONFIRMED = """(SELECT key, match_id FROM cases filed WHERE unconfirmed AND event <= $until
    AND NOT EXISTS (FROM cases later WHERE later.match_id = filed.match_id AND later.key > filed.key
        AND later.file_row > 0 AND later.event <= $until))"""
_UNCONFIRMED_PROFILES = """(SELECT match_id FROM profiles WHERE event <= $until GROUP BY match_id, layer
    HAVING arg_max(coalesce(unconfirmed, false), key))"""
_OPEN_QUARANTINE = f"""(SELECT * REPLACE ({QUARANTINE_CODE} AS code) FROM quarantine
    WHERE event <= $until AND key NOT IN (SELECT quarantine_key FROM releases WHERE event <= $until))"""


@dataclass(frozen=True)
class IntakeFaults:
    """Which kinds of doubtful input exist. Each is false in a healthy study, which spares further queries.

    Attributes:
        has_quarantined_rows: A row of any kind is in quarantine.
        has_unmatched_outcomes: An outcome that has not been dismissed has no case.
        has_unconfirmed_values: A case or a profile has had a value that may be truncated.
        has_rejected_files: A file has been rejected from the inbox.
        is_inbox_stalled: The last run left a possibly incomplete file in the inbox.
    """

    has_quarantined_rows: bool
    has_unmatched_outcomes: bool
    has_unconfirmed_values: bool
    has_rejected_files: bool
    is_inbox_stalled: bool


def find_intake_faults(ledger: Ledger, until_event: int | None = None) -> IntakeFaults:
    """Return, from one query, the faults as of `until_event`, or of now."""
    recorded = "true" if until_event is None else f"event <= {until_event:d}"
    unmatched = list_unmatched_outcome_keys(ledger, until_event)
    has_unmatched = f"""EXISTS (FROM outcomes SEMI JOIN unmatched USING (key)
        WHERE {recorded} AND key NOT IN (SELECT outcome_key FROM outcome_dismissals WHERE {recorded}))"""
    faults = ledger.query(
        f"""SELECT
            (SELECT count(*) FROM quarantine WHERE {recorded})
                > (SELECT count(DISTINCT quarantine_key) FROM releases WHERE {recorded}),
            {has_unmatched if unmatched.height else "false"},
            EXISTS (FROM cases WHERE unconfirmed) OR EXISTS (FROM profiles WHERE unconfirmed),
            EXISTS (FROM batches WHERE rejection IS NOT NULL),
            (SELECT arg_max(action, event) = '{INBOX_STALLED}' FROM {ledger.qualify_table("audit")}
             WHERE action IN ('{INBOX_STALLED}', '{INBOX_RESUMED}') AND {recorded})""",
        **({"unmatched": unmatched} if unmatched.height else {}),
    )
    return IntakeFaults(*map(bool, faults.row(0)))


def find_file_batches(ledger: Ledger, kind: str, sha256: str) -> list[int]:
    """Return the events that ingested a file of this `kind` and `sha256`, oldest first."""
    sql = "SELECT event FROM batches WHERE kind = $kind AND file_sha256 = $sha256 ORDER BY event"
    return ledger.query(sql, kind=kind, sha256=sha256)["event"].to_list()


def list_case_batches(ledger: Ledger) -> list[int]:
    """Return the events that stored cases from a case file."""
    return ledger.query("SELECT event FROM batches WHERE kind = 'cases' AND accepted > 0")["event"].to_list()


def list_quarantined_rows(ledger: Ledger, events: Sequence[int]) -> pl.Series:
    """Return the file row numbers that `events` quarantined."""
    sql = "SELECT file_row FROM quarantine WHERE list_contains($events, event)"
    return ledger.query(sql, events=list(events)).to_series()


def find_quarantined_cells(ledger: Ledger, kind: str, cohort: str | None, cells: pl.Series) -> pl.DataFrame:
    """Return the `code` and `status` of the rows of `kind` and `cohort` that were quarantined with any of
    `cells`.
    """
    return ledger.query(
        f"""SELECT q.key AS quarantine_key, cells, {QUARANTINE_CODE} AS code,
               coalesce(status, 'open') AS status
           FROM quarantine q SEMI JOIN requested USING (cells) JOIN batches USING (event)
           LEFT JOIN releases ON releases.quarantine_key = q.key
           WHERE q.kind = $kind AND coalesce(cohort, 'prospective') = $cohort""",
        requested=cells.to_frame("cells"),
        kind=kind,
        cohort=cohort or "prospective",
    )


def find_quarantined_reports(ledger: Ledger, code: QuarantineCode) -> pl.DataFrame:
    """Return the reports that were ever quarantined with `code`, whether open or closed."""
    sql = f"SELECT DISTINCT match_id, endpoint, reported_at FROM quarantine WHERE {QUARANTINE_CODE} = $code"
    return ledger.query(sql, code=code)


def read_open_quarantine(ledger: Ledger) -> pl.DataFrame:
    """Return the quarantined rows that are still open, oldest first."""
    return ledger.query(
        f"""SELECT key AS quarantine_key, kind, match_id, patient_id, endpoint, reported_at, cells,
               {QUARANTINE_CODE} AS code, file_name, file_row, layout
           FROM quarantine JOIN (SELECT event, file_name, layout FROM batches) USING (event)
           WHERE key NOT IN (SELECT quarantine_key FROM releases) ORDER BY key"""
    )


def read_batch_history(ledger: Ledger, until_event: int) -> pl.DataFrame:
    """Return the row counts of each batch up to `until_event`, and whether its file was `rejected`."""
    return ledger.query(
        """SELECT event, recorded_at, kind, received, accepted, repeated, quarantined,
               rejection IS NOT NULL AS rejected
           FROM batches JOIN audit USING (event) WHERE event <= $until ORDER BY event""",
        until=until_event,
    )


def sum_batches(ledger: Ledger, after_event: int, until_event: int) -> pl.DataFrame:
    """Return the totals of the batches after `after_event` and up to `until_event`, by `kind` and `checks`.

    The groups are in the order of their first batches.
    """
    sums = ", ".join(f"sum({n})::BIGINT AS {n}" for n in ("received", "accepted", "repeated", "quarantined"))
    return ledger.query(
        f"""SELECT kind, checks, count(*) AS batches, count(rejection) AS rejected, {sums} FROM batches
            WHERE event > $after AND event <= $until GROUP BY kind, checks ORDER BY min(event)""",
        after=after_event,
        until=until_event,
    )


def find_last_case_times(ledger: Ledger, until_event: int) -> tuple[datetime | None, datetime | None]:
    """Return when the last case file up to `until_event` arrived, and the last one with an accepted row."""
    times = ledger.query(
        """SELECT max(recorded_at) AS received, max(recorded_at) FILTER (accepted > 0) AS accepted
           FROM batches JOIN audit USING (event) WHERE kind = 'cases' AND event <= $until""",
        until=until_event,
    )
    return times["received"].item(), times["accepted"].item()


def count_open_quarantine(ledger: Ledger, until_event: int) -> dict[str, int]:
    """Count the rows of each kind that were in quarantine at `until_event`."""
    counts = ledger.query(
        """SELECT kind, count(*) FROM quarantine WHERE event <= $until
           AND key NOT IN (SELECT quarantine_key FROM releases WHERE event <= $until) GROUP BY kind""",
        until=until_event,
    )
    return dict(counts.iter_rows())


def find_reused_ids(ledger: Ledger, until_event: int) -> pl.Series:
    """Return each `match_id` that has two patients among its stored case and its open quarantine rows."""
    rows = ledger.query(
        f"""WITH rows AS (FROM {_OPEN_QUARANTINE} WHERE kind = 'cases' AND match_id IS NOT NULL)
            SELECT match_id, patient_id, code = 'reused-id' AS is_reused FROM rows
            UNION ALL SELECT match_id, upper(arg_max(patient_id, key)), false
            FROM cases SEMI JOIN rows USING (match_id) WHERE event <= $until GROUP BY match_id""",
        until=until_event,
    )
    if rows.height:
        rows = read_merges(ledger, until_event).resolve_patients(rows)
    has_two_patients = pl.col("patient_id").drop_nulls().n_unique().over("match_id") > 1
    return rows.filter(pl.col("is_reused") | has_two_patients)["match_id"].unique().sort()


def find_unconfirmed_cases(ledger: Ledger, until_event: int) -> pl.Series:
    """Return the `match_id` of each case whose last filed version may hold a truncated value."""
    return ledger.query(f"SELECT match_id FROM {_UNCONFIRMED}", until=until_event).to_series()


def find_unconfirmed_profiles(ledger: Ledger, until_event: int) -> pl.Series:
    """Return the `match_id` of each case with a current profile from a matrix that may be truncated."""
    return ledger.query(f"FROM {_UNCONFIRMED_PROFILES}", until=until_event).to_series()


def count_unconfirmed_rule_outs(ledger: Ledger, until_event: int) -> int:
    """Count the live rule-outs of unconfirmed case versions that have no outcome as of `until_event`."""
    sql = f"""SELECT count(DISTINCT match_id) FROM (
                  FROM {_UNCONFIRMED}
                  UNION ALL SELECT max(key), match_id FROM cases SEMI JOIN {_UNCONFIRMED_PROFILES}
                  USING (match_id) WHERE event <= $until GROUP BY match_id
              ) flagged
              JOIN decisions d ON d.case_key = flagged.key JOIN locks ON locks.key = d.lock_key
              ANTI JOIN (FROM outcomes WHERE event <= $until) USING (match_id, endpoint)
              WHERE zone = 'rule_out' AND mode = 'live' AND d.event <= $until"""
    return int(ledger.value(sql, until=until_event))


def find_cases_of_truncated_files(ledger: Ledger) -> pl.Series:
    """Return the `match_id` of each case stored from a file whose truncated last row is in quarantine."""
    return ledger.query(
        """SELECT match_id FROM (
               SELECT match_id, event FROM cases UNION ALL SELECT match_id, event FROM early_inputs
           ) WHERE event IN (
               SELECT event FROM quarantine
               WHERE code = 'truncated-row' AND key NOT IN (SELECT quarantine_key FROM releases))"""
    ).to_series()


def count_truncated_files(ledger: Ledger, until_event: int) -> int:
    """Count the files whose truncated last row is in quarantine as of `until_event`."""
    sql = f"SELECT count(*) FROM {_OPEN_QUARANTINE} WHERE code = 'truncated-row'"
    return int(ledger.value(sql, until=until_event))


def record_inbox_state(ledger: Ledger, is_stalled: bool) -> None:
    """Append an audit event if `is_stalled` differs from the recorded state."""
    if is_stalled != find_intake_faults(ledger).is_inbox_stalled:
        ledger.append(INBOX_STALLED if is_stalled else INBOX_RESUMED, {})


def read_first_case_rows(
    ledger: Ledger, after_event: int, until_event: int, columns: Sequence[Column]
) -> pl.DataFrame:
    """Return `columns` of each case's first row after `after_event` and up to `until_event`, in order of
    arrival.

    `quarantined` tells whether that row was quarantined.
    """
    written = "".join(f", cells ->> '{column.name}'" for column in columns)
    span = "event > $after AND event <= $until"
    quarantined = f"quarantine WHERE {span} AND kind = 'cases'"
    first_versions = f"cases WHERE {span} AND replaces IS NULL AND cohort = 'prospective'"
    arguments = {"after": after_event, "until": until_event}
    # Only an id that was quarantined can have two such rows, so no other is fetched.
    later_positions = ledger.query(
        f"""SELECT position FROM (
                SELECT {_POSITION}, match_id FROM {quarantined} AND match_id IS NOT NULL
                UNION ALL SELECT {_POSITION}, match_id FROM {first_versions}
                    AND match_id IN (SELECT match_id FROM {quarantined})
            ) QUALIFY position > min(position) OVER (PARTITION BY match_id)""",
        **arguments,
    ).to_series()
    rows = ledger.query(
        f"""SELECT {_POSITION}, false AS quarantined {select_inputs(ledger, columns)} FROM {first_versions}
            UNION ALL SELECT {_POSITION}, true {written} FROM {quarantined}""",
        **arguments,
    )
    return rows.filter(~pl.col("position").is_in(later_positions.implode())).sort("position").drop("position")
