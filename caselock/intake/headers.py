"""Matching of requested columns with a file's headers."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from caselock.errors import FileError
from caselock.runtime.names import join_names
from caselock.schemas.columns import Column

MAX_COLUMNS = 65_536
MAX_TITLE_ROWS = 100
_IGNORED = re.compile(r"[^\w+%]|_")


class MissingColumnsError(FileError):
    """A file lacks required columns, whose names are in `missing`."""

    def __init__(self, message: str, missing: Sequence[str]) -> None:
        super().__init__(message)
        self.missing = missing


def normalize_header(header: str) -> str:
    """Return the form in which `header` is compared: "Case ID" equals "case_id", but "CD8+" differs from
    "CD8".
    """
    return _IGNORED.sub("", unicodedata.normalize("NFKC", header).casefold())


@dataclass(frozen=True)
class ColumnRequest:
    """The columns to read, the file's header for each where `mapping` gives one, and the `remedy` if one is
    missing.
    """

    columns: Sequence[Column]
    mapping: Mapping[str, str] = field(default_factory=dict)
    remedy: str = "Rename the column in the file."
    positions: Mapping[str, int] = field(default_factory=dict)
    """Positions already known from `read_headers`. The headers there need not be distinct."""
    scales: Collection[str] = ()
    """The number columns whose cells may add a description, as in "3 - equivocal"."""

    def get_header(self, column: Column) -> str:
        """Return the header under which the file holds `column`."""
        return self.mapping.get(column.name, column.name)

    def find_header_row(self, rows: Sequence[Sequence[str]]) -> tuple[tuple[int, int], int]:
        """Find the likeliest header among `rows`. Earlier rows win ties, unless they start with "#".

        Returns:
            Its fit, as the numbers of matching and of non-empty cells, and its index.
        """
        keys = {normalize_header(self.get_header(column)) for column in self.columns}
        fits, cell_count = [], 0
        for row in rows or [[]]:
            fits.append((len(keys.intersection(map(normalize_header, row))), sum(map(bool, row))))
            # Title rows are short, so the search can stop early in a very wide table.
            if (cell_count := cell_count + fits[-1][1]) > MAX_COLUMNS:
                break
        max_matches = max(matches for matches, _ in fits)
        if max_matches:
            tied = [index for index, fit in enumerate(fits) if fit[0] == max_matches]
            # cBioPortal's comment rows above the header repeat some of its names.
            index = next((index for index in tied if not rows[index][0].startswith("#")), tied[0])
            return fits[index], index
        # If no name matches, the header is the first row wider than half the median width.
        widths = sorted(width for _, width in fits if width) or [0]
        median_width = widths[len(widths) // 2]
        return (0, min(median_width, 2)), next(
            index for index, (_, width) in enumerate(fits) if 2 * width > median_width or not median_width
        )

    def locate_columns(self, headers: Sequence[str]) -> dict[str, int]:
        """Return the position in `headers` of each requested column that is present.

        Raises:
            MissingColumnsError: A required or mapped column is absent.
            FileError: A header is ambiguous, or there are more than `MAX_COLUMNS`.
        """
        if len(headers) > MAX_COLUMNS:
            raise FileError(
                f"it has {len(headers):,} columns, and the limit is {MAX_COLUMNS:,}.\n"
                "Remove the columns that are not needed, or pass omics values as a matrix."
            )
        by_key: dict[str, list[int]] = {}
        for position, header in enumerate(headers):
            by_key.setdefault(normalize_header(header), []).append(position)

        positions, missing = {}, {}
        for column in self.columns:
            name = self.get_header(column)
            matches = by_key.get(normalize_header(name), [])
            matches = [position for position in matches if headers[position].strip() == name] or matches
            if column.name in self.positions:
                matches = [self.positions[column.name]]
            if len(matches) > 1:
                numbers = " and ".join(str(position + 1) for position in matches)
                raise FileError(f'columns {numbers} could each be "{name}".\nRename or remove all but one.')
            if matches:
                positions[column.name] = matches[0]
            elif not column.optional or column.name in self.mapping:
                missing[column.name] = name if name == column.name else f'"{name}" (for {column.name})'
        if missing:
            present = [header.strip()[:40] for header in headers if header.strip()]
            raise MissingColumnsError(
                f"no column {join_names(missing.values(), 20)}. It has: "
                f"{join_names(present, 20) or 'nothing'}.\n" + self.remedy,
                list(missing),
            )
        return positions


class HeaderProbeCompleteError(FileError):
    """Stops a reader once it has the headers."""


@dataclass(frozen=True)
class HeaderProbe(ColumnRequest):
    """A request that records a file's `headers` and then stops the reader."""

    headers: list[str] = field(default_factory=list)

    def locate_columns(self, headers: Sequence[str]) -> dict[str, int]:
        """Record `headers`, and raise `HeaderProbeCompleteError`."""
        ColumnRequest([]).locate_columns(headers)  # enforces MAX_COLUMNS
        self.headers.extend(headers)
        raise HeaderProbeCompleteError
