"""The intermediate form of every file format: the requested columns as text, with row numbers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date

import polars as pl

from caselock.errors import FileError
from caselock.schemas.columns import Kind

MAX_ROWS = 20_000_000
MAX_CELLS = 250_000_000
MAX_CELL_CHARACTERS = 1_000
ROW = "#row"
FAULT = "#fault"
AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


@dataclass(frozen=True)
class UnterminatedRow:
    """A last row without a line terminator, whose last cell may have lost characters.

    Attributes:
        row: Its row number.
        column: The requested column in which the file ends, if it ends in one.
        is_truncated: The rows above show that it is incomplete.
        is_short: Its last cell is shorter than the numbers above it, which all have one length.
    """

    row: int
    column: str | None
    is_truncated: bool
    is_short: bool


@dataclass(frozen=True)
class Cells:
    """The cells that a format's reader extracted, before they are parsed."""

    frame: pl.DataFrame
    """`ROW`, the text of each requested column that is present, and `FAULT` where a row is malformed."""
    comma_is_likely_decimal: bool = False
    unterminated: UnterminatedRow | None = None
    has_other_data: bool = True
    """False only if the reader has established that the file holds nothing but the requested columns."""
    notes: tuple[str, ...] = ()
    """Sentences on what the reader chose, such as one sheet of several."""


def check_row_count(row_count: int) -> None:
    """Raise `FileError` if `row_count` exceeds `MAX_ROWS`."""
    if row_count > MAX_ROWS:
        raise FileError(f"it has more than {MAX_ROWS:,} rows, which is the limit.\nSplit it.")


def check_cell_count(cell_count: int) -> None:
    """Raise `FileError` if `cell_count` exceeds `MAX_CELLS`."""
    if cell_count > MAX_CELLS:
        raise FileError(f"it has more than {MAX_CELLS:,} cells, which is the limit.\nSplit it.")


def build_cell_frame(names: Iterable[str], rows: list[list[int | str | None]]) -> pl.DataFrame:
    """Build the frame of a `Cells` from `rows`: each has its number, a cell for each of `names`, and its
    fault.
    """
    schema = {ROW: pl.Int64, **dict.fromkeys(names, pl.String), FAULT: pl.String}
    return pl.DataFrame(rows, schema=schema, orient="row")


def format_cell(value: object, kind: Kind) -> str | None:
    """Format a typed `value` as text that parses unambiguously as `kind`, whatever the decimal setting."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, float):
        if value.is_integer() and abs(value) < 1e15:
            return str(int(value))
        # "1.234" could be read with a thousands separator; "1.2340" cannot.
        text = repr(value)
        return f"{text}0" if kind == "number" and AMBIGUOUS_NUMBER.fullmatch(text) else text
    return str(value)
