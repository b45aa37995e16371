"""The reader of numeric matrices with named rows and columns, such as genes by samples."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from caselock.errors import FileError
from caselock.intake.lines import Lines, prefix_file_errors, read_lines
from caselock.intake.matrix_layout import MatrixLayout, find_layout
from caselock.intake.numbers import detect_decimal_marks, parse_numbers
from caselock.intake.table import clean_cells
from caselock.schemas.settings import Conventions
from caselock.stats.arrays import Flags, Floats

_CELLS_PER_CHUNK = 250_000


@dataclass(frozen=True)
class Matrix:
    """A matrix as its file has it, before its orientation is known."""

    rows: list[str]
    columns: list[str]
    values: Floats
    """NaN where a cell is empty."""
    symbols: list[str] | None
    """Each row's gene, where a column gives it beside another id."""
    ignored: list[str]
    """Columns and leading rows of text or of annotation."""
    name_header: str
    """The header of the column that names the rows."""
    symbol_header: str | None


def read_matrix(path: Path, conventions: Conventions) -> Matrix:
    """Read the numeric columns of the file `path`, with the decimal mark and sheet of `conventions`.

    Raises:
        FileError: If there is no header or no numeric column, a row has another width, or a numeric column
            holds a cell that is not a number.
    """
    with prefix_file_errors(path):
        file = read_lines(path, conventions.sheet)
        layout = find_layout(file)
        values, is_invalid, texts = _parse_cells(file, layout, conventions)
        counts = (~np.isnan(values)).sum(0)
        numeric = np.array(layout.candidates) & (counts > 0) & (is_invalid.sum(0) <= counts)
        for row, column in np.argwhere(is_invalid & numeric)[:1].tolist():
            cell, name = file.split_cells([layout.body[row]])[0][column], layout.header[column]
            raise FileError(
                f'row {layout.body[row] + 1}: "{cell[:60]}" under "{name[:40]}" is not clearly a number.\n'
                'Correct it, or set the decimal mark: --decimal "." or ",".'
            )
        if not numeric.any():
            raise FileError(
                'no column holds numbers.\nIf the decimal mark is in doubt, add --decimal "." or ",".'
            )
    names = np.array(layout.header, object)
    unused = [name for index, name in enumerate(names) if name and not numeric[index] and index not in texts]
    symbols = None if layout.symbols is None else texts[layout.symbols]
    rows, columns = texts[layout.names], names[numeric].tolist()
    headers = layout.header[layout.names], None if layout.symbols is None else layout.header[layout.symbols]
    return Matrix(rows, columns, values.compress(numeric, 1), symbols, unused + layout.skipped, *headers)


def _iter_cell_chunks(file: Lines, layout: MatrixLayout) -> Iterator[tuple[slice, pl.Series]]:
    """Yield slices of the body's rows, each with its cells flattened in row order."""
    width = len(layout.header)
    step = max(_CELLS_PER_CHUNK // width, 1)
    for part in (slice(row, row + step) for row in range(0, len(layout.body), step)):
        rows = file.split_cells(layout.body[part])
        for row in (rows.list.len() != width).arg_true().head(1):
            raise FileError(
                f"row {layout.body[part][row] + 1}: it has {rows[row].len():,} cells, and most rows have "
                f"{width:,}.\nExport it again."
            )
        yield part, rows.explode()


def _parse_cells(
    file: Lines, layout: MatrixLayout, conventions: Conventions
) -> tuple[Floats, Flags, dict[int, list[str]]]:
    """Return every cell's value, which cells are not numbers, and the text of the name columns."""
    width, semicolons = len(layout.header), file.separator == ";"
    # A plain cast would misread 1.234 in a file whose other numbers have decimal commas.
    comma = re.compile(r'"[-\d.]+,\d' if file.separator == "," else r",(?<=\d,)\d")
    is_ambiguous = semicolons or conventions.decimal == "," or any(map(comma.search, file.lines))
    marks = (
        detect_decimal_marks(cells for _, cells in _iter_cell_chunks(file, layout)) if is_ambiguous else {"."}
    )
    is_ambiguous &= marks != {"."} or conventions.decimal == ","

    values = np.empty((len(layout.body), width))
    is_invalid = np.zeros(values.shape, np.bool_)
    texts = {index: list[str]() for index in (layout.names, layout.symbols) if index is not None}
    for part, cells in _iter_cell_chunks(file, layout):
        chunk_values = values[part].ravel()
        chunk_values[:] = cells.cast(pl.Float64, strict=False).to_numpy()
        # Only the cells that a plain cast cannot parse go through the slower parser.
        unresolved = (
            np.arange(chunk_values.size) if is_ambiguous else np.flatnonzero(~np.isfinite(chunk_values))
        )
        parsed = parse_numbers(
            clean_cells(cells.gather(unresolved), "number"), marks, conventions.decimal, semicolons
        )
        chunk_values[unresolved], is_invalid[part].ravel()[unresolved] = (
            parsed["value"],
            parsed["complaint"].is_not_null(),
        )
        for index, column in texts.items():
            column += clean_cells(cells.gather_every(width, index), "id").fill_null("").to_list()
    return values, is_invalid, texts
