"""Selection of the reference condition, and detection of misspelt conditions, tasks and readers."""

import re
from difflib import get_close_matches

import polars as pl

from caselock.errors import CaselockError
from caselock.runtime.names import join_names, sort_naturally
from caselock.schemas.columns import normalize_category
from caselock.stats.readers.table import list_levels, reject_rows

SINGLE_CONDITION = "all reads"
_AID = r"(?:ai|cad|model|aid|assist(?:ance)?)"
UNASSISTED = rf"(?:un|non?|not)[ _-]?(?:assisted|aided)|(?:without|no|non|w/o|pre|before)[ _-]?{_AID}"
ASSISTED = rf"(?:ai[ _-]?)?(?:assisted|aided)|(?:with|post|after)[ _-]?{_AID}"
_REFERENCE_RANKS = {
    rf"{UNASSISTED}|{_AID}[ _]?(?:-|[_-]?off|-?free)$": 0,
    rf"{ASSISTED}|{_AID}": 3,  # even beside a word of the next line, as in "standard + AI"
    r"control|baseline|standard|manual|alone|only|^(?:before|pre|without|off|no|false)$": 1,
}
"""A name has the rank of the first pattern that it matches, or else 2. The lowest is the reference."""


def order_conditions(column: pl.Series, reference: str | None, notes: list[str]) -> list[str]:
    """Return the distinct conditions in `column`, reference first, regardless of row order.

    Args:
        column: The condition of each read.
        reference: The reference condition. If None, it is inferred from the names.
        notes: Receives a note if the names do not determine the reference.

    Raises:
        CaselockError: `reference` is not in `column`.
    """
    names = list_levels(column)
    if reference is not None:
        matches = [name for name in names if normalize_category(name) == normalize_category(reference)]
        if not matches:
            raise CaselockError(
                f'The reference "{reference}" is not one of the conditions: {join_names(names)}.'
            )
        return sorted(names, key=lambda name: name != matches[0])

    def rank_condition(name: str) -> int:
        matching_patterns = (
            p for p in _REFERENCE_RANKS if re.search(rf"(?<![a-z])(?:{p})(?![a-z])", normalize_category(name))
        )
        return _REFERENCE_RANKS.get(next(matching_patterns, ""), 2)

    ranks = {name: rank_condition(name) for name in names}
    names.sort(key=ranks.__getitem__)
    if len(names) > 1 and ranks[names[0]] == ranks[names[1]]:
        notes.append(f'The reference is "{names[0]}", the first by name. Choose another with --reference.')
    return names


def reject_misspelt_levels(frame: pl.DataFrame, name: str) -> None:
    """Raise `CaselockError` if a value of column `name` resembles one that is over 20 times as frequent."""
    counts = dict(frame[name].value_counts().iter_rows())
    for rare in sort_naturally(counts):
        common = [other for other, reads in counts.items() if reads > 20 * counts[rare]]
        for intended in get_close_matches(rare, common, n=1, cutoff=0.75):
            message = f'"{{{name}}}" in {name} has few reads.'
            reject_rows(
                frame, pl.col(name) == rare, message, f'If it is "{intended}", correct it. If not, rename it.'
            )


def reject_misspelt_readers(frame: pl.DataFrame) -> None:
    """Raise `CaselockError` if a rare reader id has only reads that a similarly named reader lacks.

    A misspelt id would have the weight of a full reader. A reader who dropped out does not match this
    pattern.
    """
    case, reads = ["task", "case_id"], frame.with_columns(reads=pl.len().over("reader_id"))
    rare = reads.filter(pl.col("reads").max() > 10 * pl.col("reads"))
    pairs = reads.join(rare, on=case, how="semi").select("reader_id", *case, "reads").unique()
    gaps = pairs.join(rare.select("condition").unique(), how="cross")
    gaps = gaps.join(frame, on=["reader_id", *case, "condition"], how="anti")
    filled = rare.join(gaps, on=[*case, "condition"], suffix=" meant").filter(
        pl.len().over("reader_id", "reader_id meant") == pl.col("reads"),
        pl.col("reads meant") > 10 * pl.col("reads"),
    )
    for name, intended in sorted(filled.select("reader_id", "reader_id meant").unique().iter_rows()):
        if get_close_matches(name, [intended]):
            remedy = (
                f'They are missing from "{intended}". If that is who it is, correct it. If not, rename it.'
            )
            reject_rows(
                frame, pl.col("reader_id") == name, '"{reader_id}" in reader_id has few reads.', remedy
            )
