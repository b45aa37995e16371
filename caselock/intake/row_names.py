"""Recognition of the row names that R's `write.table` puts before each row, without a header."""

from collections.abc import Sequence
from itertools import pairwise

from caselock.intake.headers import normalize_header

_MIN_UNQUOTED_ROWS = 3


def has_row_names(headers: Sequence[str], rows: Sequence[Sequence[str]], separator: str, body: str) -> bool:
    """Return whether each of the first `rows` starts with a distinct name that `headers` has no cell for.

    An unquoted decimal comma, a trailing separator and an unnamed last column also add a cell to every row,
    and must not shift the columns.

    Args:
        headers: The cells of the header.
        rows: The first rows below it.
        separator: The file's separator.
        body: The start of the text of those rows.
    """
    rows = [row for row in rows if "".join(row).strip()]
    if not headers or not rows or any(len(row) != len(headers) + 1 for row in rows):
        return False
    if len({row[0] for row in rows}) < len(rows) or not any(row[-1].strip() for row in rows):
        return False
    is_redundant = all(row[0].isdecimal() or row[0] == row[1] for row in rows)
    if not is_redundant and normalize_header(headers[0]).endswith("id"):
        return False
    is_quoted = body.startswith('"')
    if separator == "," and (not is_quoted or _may_have_decimal_comma(rows)):
        return False
    return is_quoted or len(rows) >= _MIN_UNQUOTED_ROWS


def _may_have_decimal_comma(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether two adjacent columns hold only integers, as the halves of "0,93" do."""
    is_integer = [all(cell.lstrip("-").isdecimal() for cell in column) for column in zip(*rows, strict=True)]
    has_decimal_point = any(
        "." in cell and cell.replace(".", "", 1).isdecimal() for row in rows for cell in row
    )
    return not has_decimal_point and any(map(all, pairwise(is_integer[1:])))
