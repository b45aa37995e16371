"""Detection of files that their sender has not finished writing."""

import codecs
import csv
import json
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

_TAIL_CHARACTERS = 1 << 23
_TAIL_LINES = 200
_MIN_ROWS_FOR_FIXED_WIDTH = 3
_INTEGER = re.compile(r"[+-]?\d*[.,]?")
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+(?:[eE][+-]?\d+)?%?")


@dataclass(frozen=True)
class OpenEnding:
    """The last row of a delimited text that has no final line terminator.

    Attributes:
        cell_index: The position of the cell in which the text ends.
        is_truncated: The rows above show that this row is not complete.
        may_be_truncated: The rows above do not show that its last cell is complete.
        is_short: Its last cell is shorter than the numbers above it, which all have one length.
    """

    cell_index: int
    is_truncated: bool
    may_be_truncated: bool
    is_short: bool = False


def find_open_ending(text: str, separator: str) -> OpenEnding | None:
    """Compare the last row of `text` with the rows above it. Return None if that row is terminated."""
    last_quote = text.rfind('"')
    in_quotes = last_quote > 0 and text[last_quote - 1] in f"{separator}\r\n" and text.count('"') % 2 == 1
    tail = text[-_TAIL_CHARACTERS:].rstrip(" ")
    if not in_quotes and tail.endswith(("\n", "\r", "\x1a")):
        return None
    lines = re.findall(r"[^\r\n]+[\r\n]?", tail)[-_TAIL_LINES:]
    try:
        *rows, last_row = list(csv.reader(lines, delimiter=separator, skipinitialspace=True)) or [[]]
    except csv.Error:
        return OpenEnding(0, is_truncated=True, may_be_truncated=True)
    index = len(last_row) - 1
    widths = Counter(len(row) for row in rows if len(row) > 1)
    width = max(widths, key=lambda count: (widths[count], count), default=None)
    if in_quotes or width is None or len(last_row) < width or tail.endswith("\0"):
        return OpenEnding(index, is_truncated=True, may_be_truncated=True)
    if tail.endswith('"'):
        return OpenEnding(index, is_truncated=False, may_be_truncated=False)
    # The first row of full width may be the header.
    header, *values = (row[-1].strip() for row in rows if len(row) == width)
    cell = last_row[-1].strip()
    is_truncated = _is_truncated_cell(cell, values) and (header.lower(), cell) != ("label", "0")
    lengths = set(map(len, values)) if len(values) >= _MIN_ROWS_FOR_FIXED_WIDTH else set()
    has_full_length = bool(lengths) and len(cell) >= max(lengths)
    is_short = len(lengths) == 1 and not has_full_length and all(map(_NUMBER.fullmatch, values))
    is_known_word = cell.isalpha() and {value for value in values if value.startswith(cell)} == {cell}
    is_complete = not is_truncated and (has_full_length or is_known_word)
    return OpenEnding(index, is_truncated, may_be_truncated=not is_complete, is_short=is_short)


def _is_truncated_cell(cell: str, values: Sequence[str]) -> bool:
    """Return whether `cell` lacks a part that all the `values` above it have."""
    if cell in values:
        return False
    if not cell:
        return bool(values)
    if all(_NUMBER.fullmatch(value) for value in values):
        if not _NUMBER.fullmatch(cell):
            return bool(values) or bool(_INTEGER.fullmatch(cell))
        if not values:
            return cell == "0"
        if all("e" in value.lower() for value in values):
            return len(cell) < min(map(len, values))
        if cell == "1" and all(value.startswith("0") for value in values):  # the maximum of a probability
            return False
        return bool(_INTEGER.fullmatch(cell)) and not any(_INTEGER.fullmatch(value) for value in values)
    if any(character.isdigit() for character in values[0]):  # ids and dates
        if not any(_mask_digits(value).startswith(_mask_digits(cell)) for value in values):
            return False  # another layout, as 4/1/2026 has below 3/31/2026
        return all(len(value) > len(cell) + 1 for value in values) or {*map(len, values)} == {len(cell) + 1}
    return any(value.startswith(cell) for value in values)


def _mask_digits(text: str) -> str:
    return re.sub(r"\d", "0", text)


def is_truncated(data: bytes, suffix: str) -> bool:
    """Return whether `data` probably stops before its end. Truncation at a line end is not visible.

    Args:
        data: The file's decompressed content.
        suffix: Its format, such as ".csv". An unknown format is treated as delimited text.
    """
    if suffix in (".xlsx", ".xlsm"):
        return b"PK".startswith(data[:2]) and not zipfile.is_zipfile(BytesIO(data))
    if suffix == ".parquet":
        return b"PAR1".startswith(data[:4]) and not (len(data) > 4 and data.endswith(b"PAR1"))
    text = _decode_leniently(data)
    if suffix in (".json", ".jsonl", ".ndjson"):
        is_array = text.lstrip().startswith("[")
        try:
            json.loads(text if is_array else text.rpartition("\n")[2].strip().removesuffix(",") or "{}")
        except ValueError, RecursionError:
            return True
        return False
    ending = find_open_ending(text, _guess_separator(text))
    return ending is not None and (ending.is_truncated or ending.is_short)


def find_file_ending(data: bytes, suffix: str) -> OpenEnding | None:
    """Return the unterminated last row of `data`, whose separator is not known, or None.

    Args:
        data: The decompressed content of a matrix or another table without known headers.
        suffix: Its format. A truncated workbook or Parquet file cannot be read at all, so those give None.
    """
    if suffix in (".xlsx", ".xlsm", ".parquet") or data.endswith(b"\n"):
        return None
    text = _decode_leniently(data)
    return find_open_ending(text, _guess_separator(text))


def _decode_leniently(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")


def _guess_separator(text: str) -> str:
    """Return the separator that occurs equally often in most of the first lines of `text`."""
    lines = re.sub(r'"[^"]*"', "", text[:_TAIL_CHARACTERS]).splitlines()[:_TAIL_LINES]

    def count_matching_lines(separator: str) -> int:
        counts = Counter(line.count(separator) for line in lines if separator in line)
        return max(counts.values(), default=0)

    return max("\t;,| ", key=lambda mark: count_matching_lines(mark) * (0.5 if mark == " " else 1))


def find_open_files(paths: Sequence[Path]) -> set[Path]:
    """Return the `paths` that a process has open for writing.

    Only Linux shows this, and only for the processes of this machine that the current user may inspect.
    """
    paths_by_name: dict[str, list[Path]] = {}
    for path in paths:
        paths_by_name.setdefault(path.resolve().name, []).append(path)
    open_paths = set()
    for directory in Path("/proc").glob("[0-9]*") if paths else ():
        descriptors = []
        with suppress(OSError):
            descriptors = list((directory / "fd").iterdir())
        for link in descriptors:
            with suppress(OSError):  # closed in the meantime
                for path in paths_by_name.get(link.readlink().name, ()):
                    # The link's permission bits are the descriptor's access mode.
                    if link.lstat().st_mode & 0o200 and path.samefile(link):
                        open_paths.add(path)
    return open_paths
