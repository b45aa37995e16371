"""The reader for CSV and TSV."""

import csv
import io
import re
from collections.abc import Collection, Iterable
from itertools import islice

import polars as pl
import pyarrow as pa
import pyarrow.csv

from caselock.errors import FileError
from caselock.intake.cells import (
    FAULT,
    ROW,
    Cells,
    UnterminatedRow,
    build_cell_frame,
    check_cell_count,
    check_row_count,
)
from caselock.intake.headers import MAX_TITLE_ROWS, ColumnRequest
from caselock.intake.row_names import has_row_names
from caselock.intake.stray_quotes import list_multiline_cells, refuse_merged_rows
from caselock.intake.text import decode_text
from caselock.intake.truncation import find_open_ending
from caselock.schemas.settings import Conventions

_SEPARATORS = ",;\t|"
_HEAD_CHARACTERS = 1 << 22
_BLOCK_BYTES = 1 << 22
_WIDE_COLUMN_COUNT = 1_000
MAX_MALFORMED_ROWS = 100_000


def read_delimited(data: bytes, request: ColumnRequest, _: Conventions) -> Cells:
    """Extract the columns of `request` from delimited text. A row of the wrong width is returned with a
    fault.

    Raises:
        FileError: `data` is not a table, exceeds a limit, lacks a column, or has a quote that merges rows.
    """
    text = decode_text(data)
    try:
        separator, headers, header_row, offset = find_header(text, request)
        positions = request.locate_columns(headers)
        body = text[offset:].encode()
        ending = find_open_ending(text, separator)
        head_line_count = len(text[:offset].encode().splitlines())
        del text
        # An empty line is a byte in the file, and a whole row of cells in memory.
        check_cell_count(max(body.count(b"\n"), body.count(b"\r")) * len(headers))
        is_wide = len(headers) > _WIDE_COLUMN_COUNT  # each parsed column costs about 20 kB
        included = sorted({0, len(headers) - 1, *positions.values()}) if is_wide else range(len(headers))
        table, malformed = _parse_rows(body, separator, len(headers), header_row, included)
        if b'"' in body or head_line_count > header_row:
            other_rows = _find_multiline_rows(body, separator, header_row) if is_wide else malformed
            multiline_cells = list_multiline_cells(
                table.clear() if is_wide else table, {header_row: headers, **other_rows}
            )
            header_line_breaks = len(f"{separator.join(headers)}.".encode().splitlines()) - 1
            title_line_breaks = head_line_count - header_row - header_line_breaks
            # A header that has merged with a row may have any number of cells.
            is_header_suspect = header_line_breaks and malformed and table.is_empty()
            width = len(next(iter(malformed.values())) if is_header_suspect else headers)
            refuse_merged_rows(multiline_cells, separator, width, title_line_breaks)
    except csv.Error, pa.ArrowInvalid:
        raise FileError(
            "it is not a table, or has a cell of more than 128 kB.\nLook for a quote mark that never closes."
        ) from None

    cells = pl.exclude(ROW)
    blank = table.filter(pl.nth(1).str.strip_chars() == "").filter(
        pl.all_horizontal(cells.str.strip_chars() == "")
    )
    frame = table.select(
        ROW,
        *(pl.col(str(position)).alias(name) for name, position in positions.items()),
        _flag_overflowing_rows(headers, separator).alias(FAULT),
    )
    if blank.height:
        frame = frame.join(blank, on=ROW, how="anti", maintain_order="left")

    last_row = header_row + table.height + len(malformed)
    unshifted = select_unshifted_positions(set(positions.values()), positions.get("case_id"))
    ragged: list[list[int | str | None]] = []
    for number, fields in malformed.items():
        if "".join(fields).strip(" \t\x1a"):
            is_aligned = ending is not None and number == last_row and len(fields) < len(headers)
            values = (
                fields[position] if position < len(fields) and (is_aligned or position in unshifted) else None
                for position in positions.values()
            )
            fault = (
                f"The header has {len(headers)} cells and the row {len(fields)}, so its values may be in "
                "the wrong columns."
            )
            if (line_count := len(separator.join(fields).encode().splitlines())) > 1:
                fault += f" A quote mark merges {line_count} lines into this row; it may hold several."
            ragged.append([number, *values, fault])
    if ragged:
        frame = pl.concat([frame, build_cell_frame(positions, ragged)]).sort(ROW)

    unterminated = None
    if ending and ending.may_be_truncated and frame[ROW].max() == last_row:
        column = next((name for name, index in positions.items() if index == ending.cell_index), None)
        if column or ending.cell_index < len(headers) - 1:
            unterminated = UnterminatedRow(last_row, column, ending.is_truncated, ending.is_short)
    return Cells(frame, comma_is_likely_decimal=separator == ";", unterminated=unterminated)


def select_unshifted_positions(declared: Collection[int], case_id_position: int | None) -> set[int]:
    """Return the positions whose cells may be stored from a row with the wrong number of cells.

    After the first undeclared column, a declared position may hold an undeclared value such as a name.
    `case_id_position` is always included, so that the row still puts its stored case on hold.
    """
    first_undeclared = next(index for index in range(len(declared) + 1) if index not in declared)
    return {index for index in declared if index < first_undeclared or index == case_id_position}


def find_header(text: str, request: ColumnRequest) -> tuple[str, list[str], int, int]:
    """Find the row of `text` that best matches the columns of `request`.

    Returns:
        The separator, the headers, their row number, and the character offset at which the data start.

    Raises:
        csv.Error: `text` cannot be parsed with any separator.
    """
    candidates = []
    # R's write.table separates quoted headers by spaces.
    for separator in _SEPARATORS + " " * bool(re.match(r'"[^"\r\n]*" "', text)):
        stream = io.StringIO(text[:_HEAD_CHARACTERS], newline="")
        reader = csv.reader(iter(stream.readline, ""), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(row, stream.tell()) for row in islice(reader, MAX_TITLE_ROWS + 1)] or [([], 0)]
        except csv.Error:
            continue  # with the wrong separator, a wide row exceeds the cell size limit
        fit, index = request.find_header_row([row for row, _ in rows])
        headers, offset = rows[index]
        if has_row_names(
            headers, [row for row, _ in rows[index + 1 :]], separator, text[offset : offset + 1]
        ):
            headers = ["", *headers]
        # If no header matches, prefer another separator: a comma is often part of a value.
        candidates.append(
            (
                (fit, fit == (0, 2) and separator != ","),
                (separator, headers, index + 1, offset),
            )
        )
    if not candidates:
        raise csv.Error
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _parse_rows(
    body: bytes, separator: str, width: int, header_row: int, included: Iterable[int]
) -> tuple[pl.DataFrame, dict[int, list[str]]]:
    """Return the `included` columns of the rows that have `width` cells, and the other rows by row number.

    Arrow is the only fast parser that reports a ragged row instead of dropping or padding it.
    """
    malformed: dict[int, str] = {}

    def collect_malformed_row(row: pyarrow.csv.InvalidRow) -> str:
        malformed[header_row + row.number] = row.text
        return "skip" if len(malformed) <= MAX_MALFORMED_ROWS else "error"

    names = [str(position) for position in range(width)]
    column_types = {str(position): pa.string() for position in included}
    try:
        parsed = pyarrow.csv.read_csv(
            pa.BufferReader(body or b"\n"),
            # Arrow numbers the rows only when it reads in one thread.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=collect_malformed_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=column_types, include_columns=list(column_types)),
        )
    except pa.ArrowInvalid:
        if len(malformed) <= MAX_MALFORMED_ROWS:
            raise
        raise FileError(
            f"more than {MAX_MALFORMED_ROWS:,} rows, from row {min(malformed)} on, do not have the header's "
            f"{width} cells.\nExport it again."
        ) from None
    total = parsed.num_rows + len(malformed)
    check_row_count(total)
    numbers = pl.int_range(header_row + 1, header_row + 1 + total, eager=True).alias(ROW)
    table = pl.DataFrame(parsed).insert_column(0, numbers.filter(~numbers.is_in(list(malformed))))
    fields = {number: next(csv.reader([text], delimiter=separator), []) for number, text in malformed.items()}
    return table, fields


def _find_multiline_rows(body: bytes, separator: str, header_row: int) -> dict[int, list[str]]:
    """Return the rows that contain a line break, by row number, with their other cells emptied."""
    rows = csv.reader(io.TextIOWrapper(io.BytesIO(body), "utf-8", newline=""), delimiter=separator)
    return {
        number: cells
        for number, row in enumerate(rows, header_row + 1)
        if any(cells := [cell if "\n" in cell or "\r" in cell else "" for cell in row])
    }


def _flag_overflowing_rows(headers: list[str], separator: str) -> pl.Expr:
    """Return a fault for rows with a value in a trailing unnamed column, where an unquoted "0,93" would read
    as 0.
    """
    if separator != "," or headers[-1].strip():
        return pl.lit(None, pl.String)
    return pl.when(pl.col(str(len(headers) - 1)).str.strip_chars() != "").then(
        pl.lit("The row has a value beyond the last named column, so its values may be in the wrong columns.")
    )
