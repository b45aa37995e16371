"""Reading case versions."""

from collections.abc import Sequence

import polars as pl

from caselock.schemas.columns import Column
from caselock.schemas.lock import StoredLock
from caselock.schemas.records import DECIDED_COHORTS, DEVELOPMENT_COHORTS
from caselock.storage.cancellations import select_is_cancelled
from caselock.storage.engine import quote_identifier
from caselock.storage.ledger import Ledger
from caselock.storage.merges import count_cases_of_patients, read_merges
from caselock.storage.outcomes import STANDING_OUTCOMES, get_last_event

_CURRENT = "key NOT IN (SELECT replaces FROM cases WHERE replaces IS NOT NULL)"
WITHDRAWN = "upper(patient_id) IN (SELECT patient_id FROM withdrawals WHERE event <= $until OR erased)"
_ERASED = "patient_id IN (SELECT patient_id FROM withdrawals WHERE erased)"
NOT_APPLICABLE = "SELECT case_key FROM not_applicable WHERE endpoint = $endpoint AND event <= $until"


def select_is_withdrawn(ledger: Ledger) -> str:
    """Return SQL for `WITHDRAWN`, which reads no patient id unless a patient has been withdrawn."""
    return WITHDRAWN if ledger.has_rows("withdrawals") else "false"


def get_stored_name(column: Column) -> str:
    """Return the ledger's name for the study-specific `column`, such as "number:score"."""
    return f"{'number' if column.kind == 'number' else 'text'}:{column.name.lower()}"


def select_inputs(ledger: Ledger, columns: Sequence[Column], table: str = "cases") -> str:
    """Return SQL that selects each of `columns` from `table` once. One that no batch has supplied is null."""
    stored = set(ledger.get_columns("cases"))
    # A column that a scorer reads as a number may be requested again as text, for eligibility or a scope.
    columns = list({column.name: column for column in reversed(columns)}.values())[::-1]
    return "".join(
        f", {f'{table}.{quote_identifier(name)}' if name in stored else 'NULL'}"
        f"::{'DOUBLE' if column.kind == 'number' else 'VARCHAR'} AS {quote_identifier(column.name)}"
        for column, name in zip(columns, map(get_stored_name, columns), strict=True)
    )


def read_latest_versions(ledger: Ledger, match_ids: pl.Series, columns: Sequence[Column]) -> pl.DataFrame:
    """Return the current version of each stored case in `match_ids`, with `columns`.

    Its `event` is the last one in which a case file supplied it.
    """
    # Two steps, so that a small batch reads one column of a large ledger and not all of them.
    keys = ledger.query(
        """SELECT max(key) AS key, max(event) FILTER (file_row > 0) AS event
           FROM cases SEMI JOIN wanted USING (match_id) GROUP BY match_id""",
        wanted=match_ids.to_frame("match_id"),
    )
    return ledger.query(
        f"""SELECT key, wanted.event, held, match_id, case_id, patient_id, cohort, accessioned_at
            {select_inputs(ledger, columns)} FROM cases JOIN wanted USING (key)""",
        wanted=keys,
    )


def read_match_ids(ledger: Ledger) -> pl.Series:
    """Return the `match_id` of every stored case."""
    return ledger.query("SELECT match_id FROM cases WHERE replaces IS NULL").to_series()


def read_labelled_cohort(
    ledger: Ledger, cohort: str, endpoint: str, columns: Sequence[Column]
) -> pl.DataFrame:
    """Return the current cases of `cohort` with `columns` and their current `label` for `endpoint`, or null.

    A multi-class endpoint also has `label_class`. A survival endpoint has `time`, and a false `label` there
    means censored. An endpoint with plans has the plan `received`, and may have `rcb`. Rows are ordered by
    id, so that no result depends on the order of a file's rows.
    """
    cases = ledger.query(
        f"""SELECT cases.key AS case_key, outcome_key, held, upper(patient_id) AS patient_id,
            label, label_class, time, received, rcb {select_inputs(ledger, columns)}
            FROM cases
            LEFT JOIN ({STANDING_OUTCOMES}) o ON o.match_id = cases.match_id AND endpoint = $endpoint
            WHERE cohort = $cohort AND {_CURRENT} AND NOT {WITHDRAWN}
                AND NOT {select_is_cancelled(ledger, "cases.match_id")} ORDER BY cases.match_id""",
        cohort=cohort,
        endpoint=endpoint,
        until=get_last_event(ledger),
    )
    return read_merges(ledger).resolve_patients(cases)


def read_undecided_versions(ledger: Ledger, endpoint: str, columns: Sequence[Column]) -> pl.DataFrame:
    """Return the current versions that have no decision for `endpoint`, oldest first, with `columns`.

    All are newer than the last case of an event that left nothing waiting, so a large ledger is not scanned.
    """
    decided = "decisions WHERE lock_key IN (SELECT key FROM locks WHERE endpoint = $endpoint)"
    settled = ledger.value(
        f"SELECT coalesce(max(case_key), 0) FROM {decided} AND left_waiting IS NULL", endpoint=endpoint
    )
    waiting = _read_versions_after(ledger, settled, columns)
    sql = f"""SELECT case_key FROM {decided} AND case_key > $after
              UNION ALL SELECT case_key FROM carried WHERE endpoint = $endpoint AND case_key > $after
              UNION ALL SELECT case_key FROM not_applicable
              WHERE endpoint = $endpoint AND case_key > $after"""
    since = ledger.query(sql, endpoint=endpoint, after=settled)
    return waiting.join(since, on="case_key", how="anti", maintain_order="left") if since.height else waiting


def read_shadow_undecided_versions(
    ledger: Ledger, stored: StoredLock, shadow_event: int, columns: Sequence[Column]
) -> pl.DataFrame:
    """As `read_undecided_versions`, for the lock `stored`, which has been in shadow since `shadow_event`.

    Cases that were decided before then are omitted even if they are amended, as cancers more often are.
    """
    earlier = """decisions WHERE lock_key IN (SELECT key FROM locks WHERE endpoint = $endpoint)
                 AND event < $start"""
    arguments = {"endpoint": stored.lock.endpoint, "start": shadow_event, "key": stored.key}
    settled = ledger.value(
        f"""SELECT coalesce(max(case_key), 0) FROM (
                SELECT case_key FROM {earlier} AND left_waiting IS NULL
                UNION ALL SELECT case_key FROM shadow_decisions
                WHERE lock_key = $key AND left_waiting IS NULL)""",
        **arguments,
    )
    waiting = _read_versions_after(ledger, settled, columns)
    excluded = ledger.query(
        f"""SELECT case_key FROM shadow_decisions WHERE lock_key = $key AND case_key > $after
            UNION ALL SELECT key FROM cases WHERE key > $after AND match_id IN (
                SELECT match_id FROM cases SEMI JOIN waiting USING (match_id)
                WHERE key IN (SELECT case_key FROM {earlier}))""",
        waiting=waiting.select("match_id"),
        after=settled,
        **arguments,
    )
    return waiting.join(excluded, on="case_key", how="anti", maintain_order="left")


def _read_versions_after(ledger: Ledger, case_key: int, columns: Sequence[Column]) -> pl.DataFrame:
    versions = ledger.query(
        f"""SELECT key AS case_key, replaces, held, match_id,
            cohort IN {DECIDED_COHORTS} AND NOT {WITHDRAWN} AND NOT {select_is_cancelled(ledger)}
                AS to_decide,
            cohort = 'external' AS external,
            upper(patient_id) AS patient_id {select_inputs(ledger, columns)} FROM cases WHERE key > $after""",
        until=get_last_event(ledger),
        after=case_key,
    )
    replaced = pl.col("case_key").is_in(versions["replaces"].drop_nulls().implode())
    return versions.filter("to_decide", ~replaced).drop("replaces", "to_decide")


def has_any_value(ledger: Ledger, column: Column) -> bool:
    """Return whether any stored case has a value in `column`."""
    name = get_stored_name(column)
    sql = f"SELECT EXISTS (FROM cases WHERE {quote_identifier(name)} IS NOT NULL)"
    return name in ledger.get_columns("cases") and bool(ledger.value(sql))


def read_distinct_values(ledger: Ledger, column: Column, until_event: int) -> pl.Series:
    """Return the values of `column`, null included, in the cases up to `until_event`."""
    # The query is the same for every `until_event`, so its cached result serves every lock.
    values = ledger.query(
        f"""SELECT {select_inputs(ledger, [column])[1:]}, min(event) AS "#event" FROM cases
            WHERE NOT {_ERASED if ledger.has_rows("erasures") else "false"} GROUP BY ALL"""
    )
    return values[column.name].filter(values["#event"] <= until_event)


def read_calibration_values(ledger: Ledger, columns: Sequence[Column]) -> pl.DataFrame:
    """Return the distinct values of `columns` in each lock's calibration cases, with the lock's `event`."""
    return ledger.query(
        f"""SELECT DISTINCT members.event {select_inputs(ledger, columns)}
            FROM members SEMI JOIN locks USING (event) JOIN cases ON cases.key = case_key
            WHERE NOT {_ERASED}"""
    )


def describe_versions(ledger: Ledger, keys: pl.DataFrame, columns: Sequence[Column]) -> pl.DataFrame:
    """Return the identifiers, times and `columns` of the versions in the `key` column of `keys`."""
    return ledger.query(
        f"""SELECT case_id, patient_id, cohort, accessioned_at, recorded_at AS received_at
            {select_inputs(ledger, columns)}
            FROM cases SEMI JOIN wanted USING (key) JOIN audit USING (event) ORDER BY key""",
        wanted=keys,
    )


def read_cohort_patients(ledger: Ledger, cohorts: Sequence[str] = DEVELOPMENT_COHORTS) -> pl.Series:
    """Return the upper-case patient ids of the current cases in `cohorts`."""
    return ledger.query(
        f"""SELECT DISTINCT upper(patient_id) FROM cases
            WHERE cohort IN ({", ".join(f"${cohort}" for cohort in cohorts)}) AND {_CURRENT}""",
        **{cohort: cohort for cohort in cohorts},
    ).to_series()


def read_member_patients(ledger: Ledger, digests: Sequence[str]) -> pl.Series:
    """Return the patients from whom the models or locks with these `digests` were made, despite later
    amendments.
    """
    return ledger.query(
        """SELECT DISTINCT upper(patient_id) FROM cases WHERE key IN (
               SELECT case_key FROM members WHERE event IN (
                   SELECT event FROM (FROM models UNION ALL BY NAME FROM locks)
                   WHERE list_contains($digests, digest)))""",
        digests=list(digests),
    ).to_series()


def match_patients(patient_ids: pl.Expr, known_ids: pl.Series) -> pl.Expr:
    """Return whether each of the upper-case `patient_ids` may be a patient in `known_ids`.

    It is for leakage checks. A spreadsheet saves the id 007 as 7 or 7.0, so those forms match.
    """

    def normalize_ids(ids: pl.Expr) -> pl.Expr:
        return ids.str.replace(r"^0*([0-9]+?)(?:[.,]0+)?$", "${1}")

    return normalize_ids(patient_ids).is_in(normalize_ids(pl.lit(known_ids.cast(pl.String))).implode())


def read_calibration_cases(ledger: Ledger, lock_event: int, columns: Sequence[Column]) -> pl.DataFrame:
    """Return the calibration cases of the lock made at `lock_event`, with their scores and `columns`."""
    return ledger.query(
        f"""SELECT upper(patient_id) AS patient_id, members.score AS decided_score
            {select_inputs(ledger, columns)}
            FROM members JOIN cases ON cases.key = case_key
            WHERE members.event = $event AND NOT {_ERASED} ORDER BY members.key""",
        event=lock_event,
    )


def count_patient_cases(ledger: Ledger, patient_id: str) -> int:
    """Count the received cases of `patient_id`, under every id that has been merged with it."""
    return count_cases_of_patients(ledger, read_merges(ledger).expand_ids(pl.Series([patient_id.upper()])))
