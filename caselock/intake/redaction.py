"""Copies of received files without their undeclared columns."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from caselock.errors import FileError
from caselock.intake.cells import FAULT, ROW
from caselock.intake.delimited import find_header, read_delimited, select_unshifted_positions
from caselock.intake.headers import ColumnRequest, normalize_header
from caselock.intake.table import READERS, format_file_name, get_format, load_bytes
from caselock.intake.text import decode_text, detect_encoding
from caselock.schemas.columns import Column
from caselock.schemas.settings import Conventions


@dataclass(frozen=True)
class RedactedFile:
    """The name and content under which a file is archived."""

    name: str
    data: bytes


def redact_file(
    path: Path, requests: Sequence[ColumnRequest], conventions: Conventions
) -> RedactedFile | None:
    """Remove from a file all data that none of the `requests` reads.

    Delimited text keeps its layout and encoding, with the other cells and the title rows emptied. Any other
    format becomes a CSV of the requested columns.

    Returns:
        The copy, or None if the file holds nothing else.
    """
    data, reader = load_bytes(path), READERS[get_format(path)]
    name = path.stem if path.suffix.lower() == ".gz" else path.name
    if reader is read_delimited:
        try:
            redacted = _redact_delimited(data, requests)
        except csv.Error:
            raise FileError(f"{format_file_name(path)}: a cell has more than 128 kB.") from None
        return None if redacted is None else RedactedFile(name, redacted)
    kinds = {request.get_header(column): column.kind for request in requests for column in request.columns}
    columns = [Column(name=header, kind=kind, optional=True) for header, kind in kinds.items()]
    cells = reader(data, ColumnRequest(columns), conventions)
    if not cells.has_other_data:
        return None
    return RedactedFile(f"{name}.csv", cells.frame.drop(ROW, FAULT).write_csv().encode())


def _redact_delimited(data: bytes, requests: Sequence[ColumnRequest]) -> bytes | None:
    text = decode_text(data)
    separator, headers, header_row, offset = find_header(text, requests[0])
    positions = {
        (index, name): position
        for index, request in enumerate(requests)
        for name, position in request.locate_columns(headers).items()
    }
    declared = set(positions.values())
    rows = csv.reader(io.StringIO(text[offset:], newline=""), delimiter=separator)
    if header_row == 1 and len(declared) == len(headers):
        return None
    unshifted = select_unshifted_positions(declared, positions[0, "case_id"])
    is_terminated = text.endswith(("\n", "\r"))
    output = io.StringIO("\n" * (header_row - 1), newline="")
    output.seek(0, io.SEEK_END)
    writer = csv.writer(output, delimiter=separator, lineterminator="\n")
    writer.writerow(headers)

    def write_row(row: list[str], is_aligned: bool) -> None:
        retained = declared if is_aligned else unshifted
        cells = [cell if index in retained else "" for index, cell in enumerate(row)]
        if is_aligned and len(row) == len(headers) and not headers[-1].strip() and row[-1].strip():
            cells[-1] = "?"  # a value in an unnamed last column must still invalidate the row
        writer.writerow([] if cells == [""] else cells)

    previous_row = next(rows, None)
    if previous_row is not None:
        for row in rows:
            write_row(previous_row, len(previous_row) == len(headers))
            previous_row = row
        # A truncated row is short but not shifted, and its remainder may yet arrive.
        missing_count = len(headers) - len(previous_row)
        write_row(previous_row, missing_count == 0 or (missing_count > 0 and not is_terminated))
    redacted = output.getvalue() if is_terminated else output.getvalue().removesuffix("\n")
    encoding = detect_encoding(data)
    return ("\ufeff" * encoding.startswith("utf_16") + redacted).encode(encoding)


def join_remainder(previous: bytes, remainder: bytes, request: ColumnRequest) -> bytes | None:
    """Append `remainder` to the delimited file `previous`, if it continues that file's rows.

    Args:
        previous: An archived file.
        remainder: What arrived later under the same name.
        request: The columns by which the header of `previous` is recognised.

    Returns:
        The joined content, or None if `remainder` has a header or does not fit the rows of `previous`.
    """
    encoding, text = detect_encoding(previous), decode_text(previous)
    separator, headers, _, _ = find_header(text, request)
    lines = remainder[: 1 << 22].decode(encoding, "replace").splitlines()[:101]
    if not lines or lines[0].startswith("\ufeff"):
        return None

    def split_line(line: str) -> list[str]:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])

    def is_data_row(line: str) -> bool:
        cells = split_line(line)
        return len(cells) == len(headers) and any(cell.lstrip("+-")[:1].isdigit() for cell in cells)

    keys = {key for key in map(normalize_header, headers) if key and not key.isdigit()}
    for index, line in enumerate(lines):
        line_keys = [normalize_header(cell) for cell in split_line(line)]
        if len(keys.intersection(line_keys)) > 1 or (
            index == 0 and line_keys[:1] == [normalize_header(headers[0])]
        ):
            if line_keys == [""] or (index == 0 and not text.endswith(("\n", "\r")) and not line_keys[0]):
                continue  # the rest of a row that was cut before a separator
            # The reader would take data rows above a header for titles, and drop them.
            if not any(is_data_row(above) and all(split_line(above)[:2]) for above in lines[:index]):
                return None
            break
    last_line = text[max(text.rfind("\n"), text.rfind("\r")) + 1 :]
    if is_data_row(last_line + lines[0] or next(filter(None, lines), "")):
        return previous + remainder
    if last_line and is_data_row(lines[0]):
        return previous + "\n".encode(encoding) + remainder
    return None
