"""Detection of formulas that a program wrote into a workbook, and that no spreadsheet has calculated."""

import io
import re
import zipfile

import polars as pl

UNCALCULATED = "#UNCALCULATED!"
"""Replaces such a cell's placeholder value, so that no copy of the table holds it."""
_CALCULATION_REQUEST = re.compile(rb"""fullCalcOnLoad=["'](?:1|true)|calcCompleted=["'](?:0|false)""")


def has_placeholder_results(data: bytes) -> bool:
    """Return whether the workbook `data` asks to be calculated on opening, as those that programs write do.

    openpyxl reports that request for every workbook that does not state it.
    """
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = (name for name in archive.namelist() if name.lower().endswith("workbook.xml"))
        return any(_CALCULATION_REQUEST.search(archive.read(name)) for name in names)


def build_uncalculated_test(has_placeholders: bool) -> pl.Expr:
    """Return whether each cell of a frame of `CELL_SCHEMA` has a formula without a result.

    With `has_placeholders`, the workbook asks to be calculated on opening, so a result of 0 is a placeholder.
    """
    value = pl.col("value")
    # A formula may give empty text.
    is_empty = (
        value.is_in(["", "0", "0.0"]) if has_placeholders else (value == "") & (pl.col("type") != "str")
    )
    lacks_result = pl.when(value.is_null()).then(pl.col("inline_text").is_null()).otherwise(is_empty)
    return pl.col("has_formula") & lacks_result


def describe_uncalculated_cell(row_number: int, position: int) -> str:
    """Return the cause and remedy for the formula in `row_number`, at the zero-based column `position`."""
    from openpyxl.utils import get_column_letter

    return (
        f"Cell {get_column_letter(position + 1)}{row_number} has a formula that was never calculated. "
        "Open the workbook in a spreadsheet program, recalculate it and save it, or write values instead."
    )
