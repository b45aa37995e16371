"""Files as lines of cells, for tables whose headers are not known in advance: matrices and gene lists."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import polars as pl

from caselock.errors import FileError
from caselock.intake.cells import ROW, check_row_count
from caselock.intake.formulas import describe_uncalculated_cell, has_placeholder_results
from caselock.intake.headers import MAX_TITLE_ROWS
from caselock.intake.records import open_parquet
from caselock.intake.sheet_values import format_cells, iterate_cells
from caselock.intake.table import format_file_name, get_format, load_bytes
from caselock.intake.text import decode_text
from caselock.intake.workbook import open_workbook, select_sheets

MAX_CELLS = 100_000_000
MAX_WIDTH = 1_000_000
HEAD_LINES = 2 * MAX_TITLE_ROWS
_SEPARATORS = "\t;,| "
"""In ascending order of how often the character is part of a value."""
_QUOTED = re.compile(r'"[^"]*"')


@dataclass(frozen=True)
class Lines:
    """The lines of a file, and the separator of their cells."""

    lines: list[str]
    separator: str

    def split_cells(self, indices: Sequence[int]) -> pl.Series:
        """Return a list of cells for each line in `indices`. A cell may still have padding and quotes.

        Raises:
            FileError: A cell exceeds the csv module's size limit.
        """
        lines, separator = (
            pl.Series([self.lines[index] for index in indices], dtype=pl.String),
            self.separator,
        )
        if separator == " ":
            lines = lines.str.strip_chars().str.replace_all(" {2,}", " ")
        if not lines.str.contains(rf'(?:^|[{separator}]) *"([^"]*[{separator}]|[^"]+"")').any():
            return lines.str.split(separator)
        try:
            # Line by line, so that an unclosed quote cannot merge the following lines.
            rows = [
                next(csv.reader([line], delimiter=separator, skipinitialspace=True)) or [""] for line in lines
            ]
        except csv.Error:
            raise FileError(
                "a cell has more than 128 kB.\nLook for a quote mark that never closes."
            ) from None
        return pl.Series(rows, dtype=pl.List(pl.String))


@contextmanager
def prefix_file_errors(path: Path) -> Iterator[None]:
    """Prefix the message of any `FileError` raised in the block with the name of `path`."""
    try:
        yield
    except FileError as error:
        raise FileError(
            f"{format_file_name(path)}{',' if str(error).startswith('row ') else ':'} {error}"
        ) from None


def read_lines(path: Path, sheet: str | None = None) -> Lines:
    """Read `path` as lines: xlsx (from `sheet`), Parquet, or text under any other name. Any may be gzipped.

    Raises:
        FileError: The file is unreadable, exceeds a limit, or has several sheets with data.
    """
    if get_format(path) in (".xlsx", ".xlsm"):
        return Lines(_read_workbook_lines(load_bytes(path), sheet), "\t")
    if get_format(path) == ".parquet":
        return Lines(_read_parquet_lines(load_bytes(path)), "\t")
    text = decode_text(load_bytes(path)).rstrip("\0\x1a")
    if "\0" in text:
        raise FileError("it is not text, xlsx or Parquet.\nSave it as CSV.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    check_row_count(text.count("\n"))
    # In GEO's series matrices, the lines that describe the study start with "!".
    lines = ["" if line.startswith(("!", '"!')) else line for line in text.split("\n")]
    separator = _detect_separator(lines)
    widths = [line.count(separator) + 1 for line in lines]
    _check_size(sum(widths), max(widths))
    return Lines(lines, separator)


def _detect_separator(lines: list[str]) -> str:
    """Return the first separator that occurs equally often in most lines."""
    head = [_QUOTED.sub("x", line) for line in islice(filter(None, lines), HEAD_LINES)]
    matching_line_counts = {}
    for mark in _SEPARATORS:
        counts = Counter(
            len(line.split(maxsplit=MAX_WIDTH)) - 1 if mark == " " else line.count(mark) for line in head
        )
        matching_line_counts[mark] = max((lines for marks, lines in counts.items() if marks > 0), default=0)
    return next(
        mark for mark in _SEPARATORS if matching_line_counts[mark] >= 0.8 * max(matching_line_counts.values())
    )


def _read_workbook_lines(data: bytes, name: str | None) -> list[str]:
    with open_workbook(data) as book:
        sheets = select_sheets(book, name)
        filled = [sheet for sheet in sheets if any(map(any, islice(sheet.values, HEAD_LINES)))]
        if len(filled) != 1:
            raise FileError(
                f"its sheets are: {', '.join(book.sheetnames)}.\nSave the one to read as a file of its own."
            )
        rows: list[list[str]] = []
        width = 0
        for cells in iterate_cells(filled[0], has_placeholder_results(data)):
            for number, position in cells.filter("is_uncalculated").select(ROW, "position").iter_rows():
                raise FileError(f"row {number}: {describe_uncalculated_cell(number, position)}")
            texts = format_cells(cells, filled[0], "number").str.replace_all(r"\s+", " ").str.strip_chars()
            by_row = cells.with_columns(text=texts.fill_null("")).group_by(ROW, maintain_order=True)
            for number, positions, row_texts in by_row.agg("position", "text").iter_rows():
                row = [""] * (max(positions) + 1)
                width = max(width, len(row))
                _check_size(width * number, width)
                for position, text in zip(positions, row_texts, strict=True):
                    row[position] = text
                rows += [*[[]] * (number - 1 - len(rows)), row]
    return ["\t".join(row + [""] * (width - len(row))) for row in rows]


def _read_parquet_lines(data: bytes) -> list[str]:
    with open_parquet(data) as file:
        _check_size(file.metadata.num_rows * file.metadata.num_columns, file.metadata.num_columns)
        table = pl.DataFrame(file.read())
        # pandas writes its index last.
        table = table[sorted(table.columns, key=lambda name: table.schema[name].is_numeric())]
        return table.write_csv(separator="\t").split("\n")


def _check_size(cell_count: int, width: int) -> None:
    if cell_count > MAX_CELLS or width > MAX_WIDTH:
        raise FileError(
            f"it has more than {MAX_CELLS:,} cells or {MAX_WIDTH:,} columns, which is the limit.\nSplit it."
        )
