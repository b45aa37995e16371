"""Tables for people who will open them in a spreadsheet. Text stays text."""

import io
import re

import polars as pl

from caselock.runtime.xlsx import build_workbook

# Text that already starts with an apostrophe gets another, so that the reader can always remove one.
_FORMULA = r"^('*\s*[=+\-@]|[\t\r])"
_INERT = r"^(?:[+-]|-(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)$"


def to_csv(rows: pl.DataFrame, data_note: str | None = None) -> bytes:
    """Return `rows` as CSV, with any `data_note` as a column. Text that would run as a formula gets an
    apostrophe, which a negative number or a single sign does not need.
    """
    text = pl.selectors.string(include_categorical=True) | pl.selectors.enum()
    inert = _add_data_note(rows, data_note)
    inert = inert.with_columns(_escape_formulas(cells.cast(pl.String)) for cells in inert.select(text))
    # It gives "%Y-%m-%dT%H:%M:%S%.6f%:z", in half the time of that `datetime_format`.
    inert = inert.with_columns(pl.selectors.datetime().dt.cast_time_unit("us").dt.to_string("iso:strict"))
    file = io.BytesIO()
    inert.rename(lambda header: re.sub(_FORMULA, r"'\1", header)).write_csv(file)
    return file.getvalue()


def read_written_csv(content: bytes) -> pl.DataFrame:
    """Return the cells of a CSV file from `to_csv` as text, without the apostrophes that it added."""
    rows = pl.read_csv(content, infer_schema=False)
    return rows.with_columns(pl.all().str.replace(f"^'{_FORMULA[1:]}", "${1}"))


def to_xlsx(rows: pl.DataFrame, data_note: str | None = None) -> bytes:
    """Return `rows` as `build_workbook` writes them, with any `data_note` as a column."""
    # The reader removes one apostrophe before a formula's first character.
    escaped = pl.selectors.string().str.replace(r"^('+\s*[=+\-@])", "'${1}")
    return build_workbook(_add_data_note(rows, data_note).with_columns(escaped))


def _escape_formulas(cells: pl.Series) -> pl.Series:
    if not cells.str.contains(_FORMULA).any():
        return cells
    escaped = cells.str.replace(_FORMULA, "'${1}")
    return cells.zip_with(cells.str.contains(_INERT).fill_null(True), escaped)


def _add_data_note(rows: pl.DataFrame, data_note: str | None) -> pl.DataFrame:
    return rows.with_columns(data_note=pl.lit(data_note)) if data_note else rows
