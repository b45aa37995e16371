"""Identification of the reader columns of a wide table. An ambiguous column is an error."""

import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

import polars as pl

from caselock.errors import FileError
from caselock.intake.headers import normalize_header
from caselock.stats.readers.conditions import ASSISTED, UNASSISTED
from caselock.stats.readers.table import COLUMNS

READER_COLUMN_REMEDY = (
    "Name the readers' columns with --reader NAME, or a case's id with --column case_id=THEIRS."
)
_NOT_READERS = {
    *map(normalize_header, (*COLUMNS, "data_note")),
    *("comment", "comments", "note", "notes", "remark", "remarks", "no", "nr", "number", "row", "index"),
    *("consensus", "majority", "mean", "median", "average", "sum", "total", "sd"),
    *("reference", "label", "diagnosis", "final"),
}
_AI = re.compile(r"(?i)(?:ai|cad|model|algorithm)(?:[ _-]?(?:alone|prediction|decision|result|call|score))?")
_CONDITION = re.compile(rf"(?i)(?<![a-z])({UNASSISTED}|{ASSISTED}|pre|post|before|after|alone|ai)(?![a-z])")
_SEPARATORS = " _-+.:,()[]"


def select_reader_columns(
    headers: Sequence[str], used_indices: set[int], patterns: Sequence[str]
) -> list[int]:
    """Return the indices of the unused `headers` that match `patterns`, or by default that could be readers.

    Raises:
        FileError: A pattern matches no column.
    """
    candidates = [index for index in range(len(headers)) if index not in used_indices]
    if not patterns:
        return [index for index in candidates if normalize_header(headers[index]) not in _NOT_READERS]
    selected = set()
    for pattern in map(str.casefold, patterns):
        matches = [
            index
            for index in candidates
            if (header := headers[index].casefold()) == pattern or fnmatchcase(header, pattern)
        ]
        if not matches:
            raise FileError(f'no column matches --reader "{pattern}".')
        selected.update(matches)
    return sorted(selected)


def parse_reader_headers(
    headers: list[str], has_conditions: bool, confirmed: bool
) -> dict[str, list[str | None]]:
    """Return each header's `reader_id`, and its `condition` if the headers name one, as "R1 assisted" does.

    Args:
        headers: The headers of the reader columns.
        has_conditions: The table has a condition column, so headers are not searched for one.
        confirmed: The user selected the columns, so atypical names are accepted.

    Raises:
        FileError: A header is repeated or ambiguous.
    """
    if duplicates := [text for text, count in Counter(headers).items() if count > 1]:
        raise FileError(f'two columns are called "{duplicates[0]}".\nGive each reader and condition its own.')
    human_headers = [header for header in headers if not _AI.fullmatch(header)]
    conditions = (
        {} if has_conditions else {h: match[1] for h in human_headers if (match := _CONDITION.search(h))}
    )
    stems = {
        h: _CONDITION.sub("", h).strip(_SEPARATORS) or "reader" if h in conditions else h
        for h in human_headers
    }
    # "R1" beside "R1 + AI" is the same reader, unassisted.
    unlabelled = [header for header in human_headers if header not in conditions]
    if conditions and (
        unmatched := [h for h in unlabelled if h not in {stems[other] for other in conditions}]
    ):
        raise FileError(
            f'"{unmatched[0][:40]}" names no condition, as other headers do.\n{READER_COLUMN_REMEDY}'
        )
    if not confirmed:
        _reject_atypical_names(
            list(dict.fromkeys(stems.values())), may_include_conditions=not conditions and not has_conditions
        )
    columns: dict[str, list[str | None]] = {"reader_id": [stems.get(header, "AI") for header in headers]}
    if conditions:
        columns["condition"] = [conditions.get(header, "unassisted") for header in headers]
    return columns


def _reject_atypical_names(names: list[str], may_include_conditions: bool) -> None:
    patterns = Counter(re.sub(r"\d+", "#", name.casefold()) for name in names)
    for commonest, count in patterns.most_common(1):
        atypical = [name for name in names if not re.search(r"\d", name)]
        if "#" in commonest and atypical and count >= max(3, 2 * len(atypical)):
            raise FileError(
                f'"{atypical[0][:40]}" would be taken for a reader, but is not named like one.\n'
                f"{READER_COLUMN_REMEDY}"
            )
    parts = [match.groups() for name in names if (match := re.fullmatch(r"(.+)[ _.-]([^ _.-]+)", name))]
    sides = [len(set(side)) for side in zip(*parts, strict=True)]
    if (
        may_include_conditions
        and len(parts) == len(names)
        and sides
        and min(sides) > 1
        and sides[0] * sides[1] == len(names)
    ):
        raise FileError(
            f'headers such as "{names[0][:40]}" could each be a reader, or a reader under a condition.\n'
            'Name them like "R1 unassisted" and "R1 assisted", or add --reader "*" if all are readers.'
        )


def reject_outlier_columns(reads: pl.DataFrame, headers: dict[int, str]) -> None:
    """Raise `FileError` if most values of a column are unlike the others', as for an id or age."""
    column = pl.col("#column")
    if "rating" in reads.columns:
        rating = pl.col("rating")
        reads = reads.drop_nulls("rating")
        ranges = reads.group_by(column).agg(low=rating.min(), high=rating.max())
        # The range of the other columns: the column with an extreme value is compared with the next one.
        extremes = (pl.col("low").bottom_k(2), pl.col("high").top_k(2))
        ranges = ranges.with_columns(
            low=pl.when(pl.col("low") == extremes[0].min())
            .then(extremes[0].max())
            .otherwise(extremes[0].min()),
            high=pl.when(pl.col("high") == extremes[1].max())
            .then(extremes[1].min())
            .otherwise(extremes[1].max()),
        )
        is_row_number = (rating.diff().fill_null(1) == 1).all() & (pl.len() > 9)
        reads = reads.join(ranges, on="#column", maintain_order="left")
        is_outlier = ~rating.is_between("low", "high") | is_row_number.over(column)
    else:
        reads, is_outlier = reads.drop_nulls("decision"), column.n_unique().over("decision") == 1
    fractions = reads.with_columns(alien=is_outlier).group_by(column).agg(pl.col("alien").mean(), pl.len())
    outliers = fractions.filter(pl.col("alien") > 0.5, pl.col("len") >= 5).sort(
        "alien", column, descending=True
    )
    if outliers.height:
        raise FileError(
            f'"{headers[outliers["#column"][0]][:40]}" would be taken for a reader, '
            f"but most of its values are unlike the other readers'.\n{READER_COLUMN_REMEDY}"
        )
