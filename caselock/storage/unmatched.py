"""Queries for outcomes that are not attached to a case."""

import json
from collections.abc import Callable

import polars as pl

from caselock.storage.derived_files import read_derived_file, write_derived_file
from caselock.storage.id_index import CASE_NUMBER, list_unmatched_outcome_keys, read_id_index
from caselock.storage.ledger import Ledger

_STANDING = "row_number() OVER (PARTITION BY match_id, endpoint ORDER BY ranked_at DESC, key DESC) = 1"
_CANDIDATES_FILE = "candidates-1"

type IdMatcher = Callable[[pl.Series, pl.Series], pl.DataFrame]
"""From unmatched ids and case ids to pairs of `id` and `candidate`. A pair depends on those two alone."""


def read_unmatched_outcomes(ledger: Ledger, until_event: int) -> pl.DataFrame:
    """Return the standing outcomes, as of `until_event`, that have no case and have not been dismissed."""
    return ledger.query(
        f"""SELECT o.key AS outcome_id, match_id, case_id, endpoint, label, reported_at,
                file_name AS file, file_row AS row
            FROM (FROM outcomes SEMI JOIN requested USING (key) WHERE event <= $until QUALIFY {_STANDING}) o
            JOIN batches USING (event)
            WHERE o.key NOT IN (SELECT outcome_key FROM outcome_dismissals WHERE event <= $until)
            ORDER BY o.key""",
        requested=list_unmatched_outcome_keys(ledger, until_event),
        until=until_event,
    )


def read_quarantined_outcomes(ledger: Ledger, until_event: int) -> pl.DataFrame:
    """Return the outcome rows in quarantine as of `until_event`, with the id and `label_text` as written."""
    return ledger.query(
        """SELECT q.key AS quarantine_id, coalesce(match_id, upper(cells ->> 'case_id')) AS match_id,
               cells ->> 'case_id' AS case_id, endpoint, cells ->> 'label' AS label_text, reported_at,
               file_name AS file, file_row AS row,
               coalesce(match_id IN (
                   SELECT match_id FROM cases WHERE event <= $until
                   AND match_id IN (SELECT match_id FROM quarantine WHERE kind = 'outcomes')
               ), false) AS has_case
           FROM quarantine q JOIN batches USING (event)
           WHERE q.kind = 'outcomes' AND event <= $until AND (cells ->> 'case_id') IS NOT NULL
               AND q.key NOT IN (SELECT quarantine_key FROM releases WHERE event <= $until)
           ORDER BY q.key""",
        until=until_event,
    )


def count_unmatched_rows(ledger: Ledger, match_ids: pl.Series) -> int:
    """Count the elements of `match_ids` that are not the id of a stored case."""
    sql = "SELECT count(*) FROM requested ANTI JOIN cases USING (match_id)"
    return int(ledger.value(sql, requested=match_ids.to_frame("match_id")))


def read_case_ids(ledger: Ledger, until_event: int) -> pl.DataFrame:
    """Return the `match_id`, `case_id` and `cohort` of every case as of `until_event`."""
    sql = """SELECT match_id, case_id, cohort FROM cases WHERE event <= $until
             AND key NOT IN (SELECT replaces FROM cases WHERE replaces IS NOT NULL AND event <= $until)"""
    return ledger.query(sql, until=until_event)


def find_candidate_cases(
    ledger: Ledger, ids: pl.Series, until_event: int, match_ids: IdMatcher
) -> pl.DataFrame:
    """Return the pairs of `match_ids` between `ids` and the cases as of `until_event`, with their `cohort`.

    A large ledger stores each id's pairs, and later compares it only with the cases that have arrived since.
    """
    index, requested = read_id_index(ledger), ids.unique().drop_nulls().to_list()
    last_key = index.cases.select(pl.max("key")).item() or 0
    # By id: the last case key that it was compared with, and the keys of its candidates.
    searches: dict[str, list[int]] = json.loads(read_derived_file(ledger, _CANDIDATES_FILE) or "{}")
    new_ids = [text for text in requested if text not in searches]
    outdated_ids = [text for text in requested if text in searches and searches[text][0] < last_key]
    for group in filter(None, (new_ids, outdated_ids)):
        cases = ledger.query(
            "SELECT key, match_id FROM cases WHERE key > $after AND replaces IS NULL",
            after=min(searches.setdefault(text, [0])[0] for text in group),
        )
        pairs = match_ids(pl.Series(group), cases["match_id"]).join(
            cases, left_on="candidate", right_on="match_id"
        )
        for text, key in pairs.select("id", "key").iter_rows():
            if key > searches[text][0]:
                searches[text].append(key)
        for text in group:
            searches[text][0] = last_key
    if new_ids or outdated_ids:
        write_derived_file(ledger, _CANDIDATES_FILE, json.dumps(searches).encode())

    rows = [(text, key) for text in requested for key in searches[text][1:]]
    pairs = pl.DataFrame(rows, {"id": pl.String, CASE_NUMBER: pl.Int64}, orient="row")
    current = ledger.query(
        f"""SELECT "{CASE_NUMBER}", arg_max(match_id, key) AS candidate, arg_max(cohort, key) AS cohort
            FROM cases JOIN versions USING (key) WHERE event <= $until GROUP BY ALL""",
        versions=index.cases.filter(pl.col(CASE_NUMBER).is_in(pairs[CASE_NUMBER].implode())),
        until=until_event,
    )
    return pairs.join(current, CASE_NUMBER).drop(CASE_NUMBER).sort("id", "candidate")


def read_standing_labels(ledger: Ledger, match_ids: pl.Series, until_event: int) -> pl.DataFrame:
    """Return the `label` of each endpoint of the cases `match_ids`, as of `until_event`."""
    return ledger.query(
        f"""SELECT match_id, endpoint, label FROM outcomes SEMI JOIN requested USING (match_id)
            WHERE event <= $until QUALIFY {_STANDING}""",
        requested=match_ids.to_frame("match_id"),
        until=until_event,
    )
