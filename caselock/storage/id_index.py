"""Integers in place of case and patient ids, so that a large ledger is joined without reading any text.

A case's number is the key of its first version. A patient's number is the key of the first version with that
id. Rows are only appended, so a number never changes and is also valid as of any earlier event.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from caselock.storage.derived_files import is_caching_enabled, read_derived_file, write_derived_file

if TYPE_CHECKING:
    from caselock.storage.ledger import Ledger

CASE_NUMBER = "#case"
"""The column of case numbers. No input's name can start with "#"."""
_FILE_NAME = "id-index-1"
_NEW_CASES = f"""
    WITH new AS (SELECT key, match_id, upper(patient_id) AS patient_id FROM cases WHERE key > $after)
    SELECT key, "{CASE_NUMBER}", patient FROM new
    JOIN (
        SELECT match_id, min(key) AS "{CASE_NUMBER}" FROM cases SEMI JOIN new USING (match_id) GROUP BY ALL
    ) USING (match_id)
    JOIN (
        SELECT upper(patient_id) AS patient_id, min(key) AS patient FROM cases
        WHERE upper(patient_id) IN (SELECT patient_id FROM new) GROUP BY ALL
    ) USING (patient_id)"""
_NEW_OUTCOMES = f"""
    WITH new AS (SELECT key, match_id FROM outcomes WHERE key > $after UNION ALL FROM unmatched)
    SELECT key, coalesce(number, 0) AS "{CASE_NUMBER}" FROM new LEFT JOIN (
        SELECT match_id, min(key) AS number FROM cases SEMI JOIN new USING (match_id) GROUP BY ALL
    ) USING (match_id)"""


@dataclass(frozen=True)
class IdIndex:
    """The numbers of a ledger's rows, in the order of their keys.

    Attributes:
        cases: The `key`, `CASE_NUMBER` and `patient` of each case version. Merges are not applied.
        outcomes: The `key` and `CASE_NUMBER` of each outcome. The number is 0 if it has no case.
    """

    cases: pl.DataFrame
    outcomes: pl.DataFrame


def read_id_index(ledger: Ledger) -> IdIndex:
    """Return the index of all rows of `ledger`. Only the rows since its last computation are looked up."""
    row_counts = ledger.estimate_row_count("cases"), ledger.estimate_row_count("outcomes")
    if ledger.id_index is None and (content := read_derived_file(ledger, _FILE_NAME)):
        ledger.id_index = _decode_index(content)
    index = ledger.id_index
    if index is None or (index.cases.height, index.outcomes.height) != row_counts:
        index = ledger.id_index = _extend_index(ledger, index) if index else _build_index(ledger)
        if is_caching_enabled(ledger):
            write_derived_file(ledger, _FILE_NAME, _encode_index(index))
    return index


def list_unmatched_outcome_keys(ledger: Ledger, until_event: int | None = None) -> pl.DataFrame:
    """Return the `key` of each outcome whose case had not arrived by `until_event`, or by now.

    That includes outcomes from after `until_event`.
    """
    outcomes = read_id_index(ledger).outcomes
    is_unmatched = outcomes[CASE_NUMBER] == 0
    if until_event is not None:
        sql = "SELECT coalesce(max(key), 0) FROM cases WHERE event <= $until"
        is_unmatched |= outcomes[CASE_NUMBER] > ledger.value(sql, until=until_event)
    return outcomes["key"].filter(is_unmatched).to_frame()


def gather_by_key(table: pl.DataFrame, keys: pl.Series) -> pl.DataFrame:
    """Return, for each of `keys`, the row of `table` whose first column has it, or else a row of nulls."""
    if table.is_empty() or keys.is_empty():
        return table.clear(keys.len())
    if not table.to_series().is_sorted():
        table = table.sort(table.columns[0])
    stored, requested = table.to_series().to_numpy(), keys.to_numpy()
    indices = requested - stored[0]
    if stored[-1] - stored[0] + 1 != stored.size or indices.min() < 0 or indices.max() >= stored.size:
        indices = stored.searchsorted(requested).clip(0, stored.size - 1)
        is_stored = pl.lit(pl.Series(stored[indices] == requested))
        return table.select(pl.all().gather(pl.when(is_stored).then(pl.Series(indices))))
    is_slice = indices[-1] - indices[0] + 1 == indices.size and (indices[1:] > indices[:-1]).all()
    return table.slice(int(indices[0]), indices.size) if is_slice else table[indices]


def _build_index(ledger: Ledger) -> IdIndex:
    """Unlike `_extend_index`, it has no semi-joins, which would select every row."""
    cases = ledger.query(
        f"""SELECT key, "{CASE_NUMBER}", patient FROM cases
            JOIN (SELECT match_id, min(key) AS "{CASE_NUMBER}" FROM cases GROUP BY ALL) USING (match_id)
            JOIN (SELECT upper(patient_id) AS id, min(key) AS patient FROM cases GROUP BY ALL)
                ON id = upper(patient_id)"""
    )
    outcomes = ledger.query(
        f"""SELECT outcomes.key, coalesce(min(cases.key), 0) AS "{CASE_NUMBER}"
            FROM outcomes LEFT JOIN cases USING (match_id) GROUP BY ALL"""
    )
    return IdIndex(cases.sort("key"), outcomes.sort("key"))


def _extend_index(ledger: Ledger, index: IdIndex) -> IdIndex:
    cases, outcomes = index.cases, index.outcomes
    unmatched = pl.DataFrame(schema={"key": pl.Int64, "match_id": pl.String})
    if cases.height != ledger.estimate_row_count("cases"):
        cases = pl.concat([cases, ledger.query(_NEW_CASES, after=cases["key"].max() or 0).sort("key")])
        if (keys := outcomes.filter(pl.col(CASE_NUMBER) == 0).select("key")).height:
            sql = "SELECT key, match_id FROM outcomes SEMI JOIN requested USING (key)"
            unmatched = ledger.query(sql, requested=keys)
    if unmatched.height or outcomes.height != ledger.estimate_row_count("outcomes"):
        new = ledger.query(_NEW_OUTCOMES, after=outcomes["key"].max() or 0, unmatched=unmatched)
        retained = outcomes.filter(~pl.col("key").is_in(unmatched["key"].implode()))
        outcomes = pl.concat([retained, new]).sort("key")
    return IdIndex(cases.rechunk(), outcomes)


def _encode_index(index: IdIndex) -> bytes:
    """The keys are omitted, since those of an intact ledger are consecutive."""
    columns = [index.cases[CASE_NUMBER], index.cases["patient"], index.outcomes[CASE_NUMBER]]
    arrays = [np.array([index.cases.height]), *(column.to_numpy() for column in columns)]
    return np.concatenate(arrays, dtype="<u4", casting="unsafe").tobytes()


def _decode_index(content: bytes) -> IdIndex:
    values = np.frombuffer(content, "<u4").astype(np.int64)
    cases, patients, outcomes = np.split(values[1:], [values[0], 2 * values[0]])
    return IdIndex(
        pl.DataFrame({"key": np.arange(1, cases.size + 1), CASE_NUMBER: cases, "patient": patients}),
        pl.DataFrame({"key": np.arange(1, outcomes.size + 1), CASE_NUMBER: outcomes}),
    )
