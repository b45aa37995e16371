"""Parsing of an outcome column as pathological complete response (pCR) or residual disease."""

import re
from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from caselock.errors import FileError
from caselock.intake.cells import ROW
from caselock.intake.missing import mask_missing_values
from caselock.intake.table import Table
from caselock.runtime.names import join_names
from caselock.schemas.columns import Labels
from caselock.stats.rcb import RCB_CLASSES, classify_rcb

_SPELLINGS = {"pcr": True, "responder": True, "rd": False, "residual disease": False} | {
    start + word: False for word in ("pcr", "responder") for start in ("non-", "non", "non_", "non ", "no ")
}
_RCB_NAMES = {
    f"{start}{number}": class_index
    for class_index, numbers in enumerate((("0",), ("1", "i"), ("2", "ii"), ("3", "iii")))
    for number in numbers
    for start in ("", "rcb")
} | {"pcr": 0}
_SPELLING_HINT = "Give the spellings with --positive and --negative."


def read_responses(table: Table, header: str, labels: Labels) -> tuple[pl.Series, pl.Series | None]:
    """Parse the column `outcome` of `table`.

    Args:
        table: The table that was read.
        header: The column's name in the file. With RCB in it, the cells may be RCB scores or classes.
        labels: The user's spellings of the two outcomes.

    Returns:
        Whether each patient had a pCR, and the RCB classes if the column holds them.

    Raises:
        FileError: If a cell is not a known spelling, or 0 and 1 are ambiguous.
    """
    outcomes = mask_missing_values(table.values["outcome"], labels.truth.keys())
    table = replace(table, values=table.values.with_columns(outcome=outcomes))
    cells, truth = set(table.values["outcome"].drop_nulls()), _SPELLINGS | labels.truth
    if "rcb" in header.casefold() and labels == Labels():
        if cells == {"0", "1"}:
            raise FileError(f"{table.name}: in {header}, either 0 or 1 could mean a pCR.\n{_SPELLING_HINT}")
        if not cells <= truth.keys():
            has_scores = any(re.fullmatch(r"\d+[.,]\d+", cell) for cell in cells)
            meanings = {cell: _parse_rcb_class(cell, has_scores) for cell in cells}
            classes = _map_outcomes(
                table, header, meanings, f"an RCB score or one of {', '.join(RCB_CLASSES)}"
            )
            return classes == 0, classes
    return _map_outcomes(
        table, header, truth, f"one of: {join_names([*labels.truth, 'pCR', 'RD'], 20)}"
    ).cast(pl.Boolean), None


def _parse_rcb_class(cell: str, among_scores: bool) -> int | None:
    if among_scores and re.fullmatch(r"\d+([.,]\d+)?", cell):
        return int(classify_rcb(float(cell.replace(",", "."))))
    return _RCB_NAMES.get(re.sub(r"(?<=rcb)[\W_]", "", cell))


def _map_outcomes(table: Table, header: str, meanings: Mapping[str, int | None], allowed: str) -> pl.Series:
    cells = table.values["outcome"]
    codes = pl.Series([meanings.get(cell) for cell in cells], dtype=pl.Int64, strict=False)
    for index in (codes.is_null() & cells.is_not_null()).arg_true().head(1):
        row, cell = table.values[ROW][index], table.text["outcome"][index]
        raise FileError(
            f'{table.name}, row {row}: "{cell[:60]}" in {header} is not {allowed}.\n{_SPELLING_HINT}'
        )
    return codes
