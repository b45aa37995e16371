"""Values from a last row without a line break, which may be truncated until they are sent again."""

import re
from collections.abc import Mapping

import polars as pl

from caselock.intake.cells import ROW
from caselock.intake.table import Table
from caselock.schemas.lock import StoredLock
from caselock.storage.inputs import has_column_name, join_column_names
from caselock.storage.layouts import Layout
from caselock.tasks.ingestion.case_columns import CaseColumns
from caselock.tasks.ingestion.comparison import OLD

_NEGLIGIBLE_RELATIVE_ERROR = 1e-6


def find_unconfirmed_row(
    table: Table, roles: CaseColumns, current_locks: Mapping[str, StoredLock]
) -> int | None:
    """Return the number of an unterminated last row, if characters that it may have lost could matter."""
    if (last_row := table.unterminated) is None or (column := last_row.column) is None:
        return None
    readers = [name for name, inputs in roles.constraints.items() if column in (c.name for c in inputs)]
    if not readers:
        return last_row.row if column == "patient_id" or column in roles.eligibility else None
    decimals, value = re.fullmatch(r"\d*[.,](\d+)", table.text[column][-1] or ""), table.values[column][-1]
    if last_row.is_short or not (decimals and isinstance(value, float)):
        return last_row.row
    maximum_error = 10.0 ** -len(decimals[1])

    def is_ruled_out_regardless(endpoint: str) -> bool:
        if endpoint not in current_locks:
            return False
        lock = current_locks[endpoint].lock
        scorer, zone = lock.settings.scorer, lock.thresholds.rule_out
        is_score = scorer["kind"] == "imported" and scorer["column"] == column
        return is_score and zone is not None and value + maximum_error <= zone.threshold

    if maximum_error <= _NEGLIGIBLE_RELATIVE_ERROR * value or all(map(is_ruled_out_regardless, readers)):
        return None
    return last_row.row


def list_unconfirmed_columns(
    rows: pl.DataFrame, table: Table, unconfirmed_row: int | None, layout: Layout
) -> pl.Expr:
    """Return the `unconfirmed_columns` of the joined `rows`, or null where there is none.

    They are the last column of `unconfirmed_row`, and the stored ones that a file of `layout` lacks.
    """
    stored = pl.col(OLD + "unconfirmed_columns")
    names = rows[OLD + "unconfirmed_columns"].drop_nulls().unique().str.split("\n").explode().drop_nulls()
    conditions = {name: has_column_name(stored, name) for name in sorted(set(names)) if name in layout.absent}
    if unconfirmed_row is not None and table.unterminated and table.unterminated.column:
        conditions[table.unterminated.column] = pl.col(ROW) == unconfirmed_row
    listed = join_column_names(conditions)
    return pl.when((listed != "") & (pl.col("cohort") == "prospective")).then(listed)
