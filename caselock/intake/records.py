"""The readers for Parquet and JSON Lines."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl
import pyarrow as pa
import pyarrow.parquet

from caselock.errors import FileError
from caselock.intake.cells import (
    FAULT,
    ROW,
    Cells,
    build_cell_frame,
    check_cell_count,
    check_row_count,
    format_cell,
)
from caselock.intake.headers import ColumnRequest
from caselock.intake.text import decode_text
from caselock.schemas.columns import Kind
from caselock.schemas.settings import Conventions

MAX_UNPACKED_BYTES = 4 << 30


@contextmanager
def open_parquet(data: bytes) -> Iterator[pyarrow.parquet.ParquetFile]:
    """Open `data` as Parquet, raising `FileError` if it is damaged or exceeds a limit."""
    try:
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(data))
        check_row_count(file.metadata.num_rows)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        _check_unpacked(sum(group.total_byte_size for group in groups))
        yield file
    except pa.ArrowException, OSError, UnicodeError, pl.exceptions.PolarsError:
        raise FileError("it is damaged, or is not Parquet.\nExport it again.") from None


def _check_unpacked(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise FileError("it unpacks to more than 4 GB, which is the limit.\nSplit it.")


def read_parquet(data: bytes, request: ColumnRequest, _: Conventions) -> Cells:
    """Extract the columns of `request` from Parquet `data`.

    Raises:
        FileError: The file is damaged, exceeds a limit, lacks a column, or has a nested one.
    """
    with open_parquet(data) as file:
        headers = file.schema_arrow.names
        positions = request.locate_columns(headers)
        check_cell_count(file.metadata.num_rows * len(positions))
        names = list({headers[position] for position in positions.values()})
        column_indices = range(file.metadata.num_columns)
        compact = pyarrow.parquet.ParquetFile(pa.BufferReader(data), read_dictionary=column_indices).read(
            names
        )
        _check_unpacked(
            sum(_count_text_bytes(chunk) for column in compact.columns for chunk in column.chunks)
        )
        table = pl.DataFrame(compact)
        kinds = {column.name: column.kind for column in request.columns}
        columns = [
            _format_column(table[headers[position]], kinds[name]).alias(name)
            for name, position in positions.items()
        ]
    frame = pl.DataFrame(columns).with_row_index(ROW, 1).cast({ROW: pl.Int64})
    frame = frame.with_columns(pl.lit(None, pl.String).alias(FAULT))
    return Cells(frame, has_other_data=len(names) < len(headers))


def _count_text_bytes(chunk: pa.Array) -> int:
    """Return the size of a dictionary-encoded text column once it is expanded, without expanding it."""
    from pyarrow.compute import binary_length

    if not isinstance(chunk, pa.DictionaryArray) or pa.types.is_primitive(chunk.dictionary.type):
        return 0
    return int(binary_length(chunk.dictionary).take(chunk.indices).sum().as_py() or 0)


def _format_column(column: pl.Series, kind: Kind) -> pl.Series:
    """Format `column` as `format_cell` formats a single value."""
    if column.dtype.is_nested():
        raise FileError(f'column "{column.name}" holds lists or records, not single values.')
    text = column.cast(pl.String)
    if not column.dtype.is_numeric():
        return text
    if kind == "number":
        return text.str.replace(r"^(-?[1-9]\d{0,2}\.\d{3})$", "${1}0")
    return text.str.replace(r"\.0+$", "")


def read_json_lines(data: bytes, request: ColumnRequest, _: Conventions) -> Cells:
    """Extract the columns of `request` from JSON Lines, or from a JSON array of objects.

    Raises:
        FileError: The file is not text, exceeds a limit, or lacks a column.
    """
    records = list(_iterate_records(decode_text(data)))
    # Each set of keys is matched once: records may differ in which keys they have and how they spell them.
    lenient = ColumnRequest([column.model_copy(update={"optional": True, "name": request.get_header(column)})
                      for column in request.columns])  # fmt: skip
    layouts: dict[tuple[str, ...], list[str | None]] = {}
    for keys in dict.fromkeys(tuple(record) for _, record in records if isinstance(record, dict)):
        positions = lenient.locate_columns(keys)
        layouts[keys] = [keys[positions[c.name]] if c.name in positions else None for c in lenient.columns]
    present_names = {
        c.name for layout in layouts.values() for c, key in zip(lenient.columns, layout, strict=True) if key
    }
    others = {key: None for keys, layout in layouts.items() for key in keys if key not in layout}
    names = request.locate_columns([*sorted(present_names), *others])
    check_cell_count(len(records) * len(request.columns))

    rows: list[list[int | str | None]] = []
    for number, record in records:
        if isinstance(record, str):
            # The line is not quoted, since it may hold undeclared values. Its id lets a person find the case.
            ids = [
                _search_value(record, request.get_header(c)) if c.kind == "id" else None
                for c in request.columns
            ]
            rows.append([number, *ids, "The line is not a JSON object."])
        else:
            layout = zip(layouts[tuple(record)], request.columns, strict=True)
            cells = [format_cell(record[key], column.kind) if key else None for key, column in layout]
            rows.append([number, *cells, None])
    try:
        frame = build_cell_frame([column.name for column in request.columns], rows).select(ROW, *names, FAULT)
        return Cells(frame, has_other_data=bool(others) or frame[FAULT].count() > 0)
    except UnicodeError, TypeError, pl.exceptions.PolarsError:
        raise FileError("it holds a \\u escape that is not a character.\nExport it again.") from None


def _search_value(line: str, key: str) -> str | None:
    match = re.search(rf'"{re.escape(key)}"\s*:\s*(?:"([^"]*)"|(\d+)\s*,)', line, re.IGNORECASE)
    return match and (match[1] or match[2])


def _iterate_records(text: str) -> Iterator[tuple[int, dict[str, object] | str]]:
    """Yield each line's number with its object, or with its text if it is not an object."""
    if text.lstrip().startswith("[") and isinstance(array := _try_parse_json(text), list):
        check_row_count(len(array))
        for number, item in enumerate(array, 1):
            yield number, item if isinstance(item, dict) else str(item)
        return
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        check_row_count(number)
        if line := line.strip():
            record = _try_parse_json(line.removesuffix(","))
            yield number, record if isinstance(record, dict) else line


def _try_parse_json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return None
