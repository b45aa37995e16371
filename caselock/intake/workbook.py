"""The reader for Excel workbooks (xlsx)."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import polars as pl

from caselock.errors import FileError
from caselock.intake.cells import FAULT, MAX_CELL_CHARACTERS, ROW, Cells, build_cell_frame, format_cell
from caselock.intake.formulas import UNCALCULATED, describe_uncalculated_cell, has_placeholder_results
from caselock.intake.headers import MAX_TITLE_ROWS, ColumnRequest, HeaderProbe, MissingColumnsError
from caselock.intake.sheet_values import format_cells, iterate_cells
from caselock.runtime.names import join_names
from caselock.schemas.columns import Kind
from caselock.schemas.settings import Conventions

MAX_UNPACKED_BYTES = 1 << 30
MAX_COMPRESSION_RATIO = 100
_RATIO_EXEMPT_BYTES = 32 << 20
_SCAN_BYTES = 1 << 19  # more than Excel's 32,767 characters take in any XML escaping
_CELL_START = re.compile(rb"<(?:\w+:)?(?:c|si)[ >/]")
_TEXT_START = re.compile(rb"<(?:\w+:)?t[ >]")


def read_workbook(data: bytes, request: ColumnRequest, conventions: Conventions) -> Cells:
    """Extract the columns of `request` from the visible sheet that has them, or that `conventions` names.

    A row is returned with a fault if one of those cells has a formula that was never calculated.

    Raises:
        FileError: The workbook is damaged, exceeds a limit, lacks a column, or has several such sheets.
    """
    with open_workbook(data) as book:
        return _read_best_sheet(book, request, conventions.sheet, has_placeholder_results(data))


def list_sheet_names(data: bytes) -> list[str]:
    """Return the names of the visible sheets of the workbook `data`."""
    with open_workbook(data) as book:
        return [sheet.title for sheet in select_sheets(book, None)]


def select_sheets(book: Any, sheet_name: str | None) -> list[Any]:
    """Return the sheet `sheet_name` of `book`, or by default all its visible sheets.

    Raises:
        FileError: There is no such sheet.
    """
    sheets = [
        sheet
        for sheet in book.worksheets
        if sheet.title == sheet_name or (sheet_name is None and sheet.sheet_state == "visible")
    ]
    if not sheets:
        expected = "visible sheet" if sheet_name is None else f'sheet "{sheet_name}"'
        raise FileError(f"it has no {expected}. It has: {_describe_sheets(book.worksheets)}.")
    return sheets


def _describe_sheets(sheets: Sequence[Any]) -> str:
    return join_names(sheet.title + " (hidden)" * (sheet.sheet_state != "visible") for sheet in sheets)


@contextmanager
def open_workbook(data: bytes) -> Iterator[Any]:
    """Open `data` as a read-only workbook, raising `FileError` if it is damaged or exceeds a limit."""
    from caselock.intake.workbook_loader import load_workbook

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_unpacked_size(archive, len(data))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which we do not use
            with closing(load_workbook(data)) as book:
                yield book
    except FileError, MemoryError:
        raise
    except Exception:  # openpyxl has no error type of its own for a damaged file
        raise FileError("it is damaged, has a password, or is not xlsx.\nSave it again as xlsx.") from None


def _check_unpacked_size(archive: zipfile.ZipFile, file_bytes: int) -> None:
    """Reject a workbook that would exhaust memory: each text is built completely before it is checked."""
    unpacked_bytes = sum(member.file_size for member in archive.infolist())
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise FileError("it unpacks to more than 1 GB, which is the limit.\nSave it as CSV.")
    if unpacked_bytes > max(_RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * file_bytes):
        raise FileError(
            f"it unpacks to more than {MAX_COMPRESSION_RATIO} times its size, which is the limit.\n"
            "Look for a cell with a very long text, or save it as CSV."
        )
    for member in archive.infolist():
        if member.file_size > _SCAN_BYTES and re.search(
            r"(?i)(sharedstrings|sheet)[^/]*\.xml$", member.filename
        ):
            with archive.open(member) as stream:
                while len(chunk := stream.read(_SCAN_BYTES)) == _SCAN_BYTES:
                    if b"<" not in chunk or (not _CELL_START.search(chunk) and _TEXT_START.search(chunk)):
                        raise FileError(
                            "it has a cell of more than 32,767 characters, which is the limit.\nShorten it."
                        )


def find_sheet_headers(
    book: Any, request: ColumnRequest, sheet_name: str | None
) -> list[tuple[tuple[int, int], Any, list[str], int]]:
    """Return, for each of `select_sheets`, its fit to `request`, the sheet, its headers and their row."""
    candidates = []
    for sheet in select_sheets(book, sheet_name):
        head = [
            [format_cell(value, "text") or "" for value in row]
            for row in islice(sheet.iter_rows(values_only=True), MAX_TITLE_ROWS + 1)
        ] or [[]]
        fit, index = request.find_header_row(head)
        candidates.append((fit, sheet, head[index], index + 1))
    return candidates


def _read_best_sheet(
    book: Any, request: ColumnRequest, sheet_name: str | None, has_placeholders: bool
) -> Cells:
    candidates = find_sheet_headers(book, request, sheet_name)
    fit, sheet, headers, header_row = max(candidates, key=lambda candidate: candidate[0])
    required_count = sum(not column.optional for column in request.columns)
    matching_sheets = [
        f'"{other.title}"'
        for other_fit, other, *_ in candidates
        if (other_fit[0] >= min(required_count, fit[0]) if fit[0] else other_fit == fit)
    ]
    finding = "each have the columns" if fit[0] else "could each be the table"
    ambiguity = FileError(
        f"sheets {' and '.join(matching_sheets)} {finding}.\n"
        "Save each as its own file, or name one with --sheet or the sheet setting."
    )
    if len(matching_sheets) > 1 and isinstance(request, HeaderProbe):  # a probe stops at `locate_columns`
        raise ambiguity
    others = [other for other in book.worksheets if other is not sheet and sheet_name is None]
    others = [other for other in others if any(map(any, islice(other.values, MAX_TITLE_ROWS)))]
    notes = [f'Read the sheet "{sheet.title}", and not: {_describe_sheets(others)}.'] if others else []
    try:
        positions = request.locate_columns(headers)
    except MissingColumnsError as error:
        raise MissingColumnsError("\n".join([str(error), *notes]), error.missing) from None
    if len(matching_sheets) > 1:
        raise ambiguity
    kinds = {column.name: column.kind for column in request.columns}
    layout = {name: (position, kinds[name]) for name, position in positions.items()}
    blocks = (
        _build_rows(cells.filter(pl.col(ROW) > header_row), sheet, layout)
        for cells in iterate_cells(sheet, has_placeholders)
    )
    return Cells(pl.concat([build_cell_frame(positions, []), *blocks]), notes=tuple(notes))


def _build_rows(cells: pl.DataFrame, sheet: Any, layout: Mapping[str, tuple[int, Kind]]) -> pl.DataFrame:
    """Return the non-blank rows of `cells`. `layout` has the position and kind of each requested column."""
    is_requested = pl.col("position").is_in([position for position, _ in layout.values()])
    has_content = pl.col("value").is_not_null() | pl.col("text").str.contains(r"\S")
    numbers = cells.filter(has_content | (pl.col("is_uncalculated") & is_requested))[ROW].unique().sort()
    cells = cells.filter(is_requested, pl.col(ROW).is_in(numbers.implode()))
    cells = cells.with_columns(row_index=numbers.search_sorted(cells[ROW]))

    empty_column = pl.repeat(None, len(numbers), dtype=pl.String, eager=True)
    columns = {name: empty_column.clone() for name in layout}
    for kind in {kind for _, kind in layout.values()}:
        positions = {name: position for name, (position, other_kind) in layout.items() if other_kind == kind}
        selected = cells.filter(pl.col("position").is_in(list(positions.values())))
        # A shared string may fill any number of cells. This prefix still fails the length check.
        texts = format_cells(selected, sheet, kind).str.strip_chars().str.head(2 * MAX_CELL_CHARACTERS)
        by_position = selected.select(
            "position",
            "row_index",
            text=pl.when("is_uncalculated").then(pl.lit(UNCALCULATED)).otherwise(texts),
        ).partition_by("position", as_dict=True)
        for name, position in positions.items():
            if (column := by_position.get((position,))) is not None:
                columns[name].scatter(column["row_index"], column["text"])

    uncalculated = cells.filter("is_uncalculated").unique(ROW, keep="first", maintain_order=True)
    faults = [describe_uncalculated_cell(*cell) for cell in uncalculated.select(ROW, "position").iter_rows()]
    empty_column.scatter(uncalculated["row_index"], pl.Series(faults, dtype=pl.String))
    return pl.DataFrame({ROW: numbers, **columns, FAULT: empty_column})
