"""The one vocabulary of missing values. Whether a dash is one depends on the rest of its column."""

from collections.abc import Collection

import polars as pl

from caselock.schemas.columns import NOT_KNOWN, NOT_RECORDED, PLUS_LEVEL, Kind, normalize_category

_NULL_TOKENS = ["", ".", "?", "NA", "na", "N/A", "n/a", "N/a", "#N/A", "NULL", "null", "Null", "NaN", "nan"]
_DASHES = ["-", "\u2010", "\u2011", "\u2012", "\u2013", "\u2014", "\u2212", "\uff0d"]
# "None" is a level of a category, such as a treatment. SAS and Stata write ".a" to ".z".
_NOT_A_NUMBER = rf"{NOT_KNOWN}|^(?:none|nat|\.[a-z])$"


def mask_missing_values(cells: pl.Series, levels: Collection[str] = ()) -> pl.Series:
    """Return the complete column `cells` with each spelling of a missing value replaced by null.

    A dash is a level, written "-", beside one such as "+" or "2+", or if the column would not vary without
    it, as in "yes" and "-". Otherwise it is missing.

    Args:
        cells: Text without padding, from a column of categories or of unknown type.
        levels: Normalised spellings that the user declared as values, which are never missing.
    """
    cells = cells.cast(pl.String).replace(_DASHES, "-")
    spellings = cells.drop_nulls().unique()
    is_missing = spellings.is_in(_NULL_TOKENS) | spellings.str.contains(NOT_KNOWN)
    other_levels = set(map(normalize_category, spellings.filter(~is_missing).head(100))) - {"-"}
    if not has_plus_level(spellings) and len(other_levels) > 1:
        is_missing |= spellings == "-"
    elif "++" in spellings:
        is_missing &= spellings != "--"
    missing = [
        spelling for spelling in spellings.filter(is_missing) if normalize_category(spelling) not in levels
    ]
    return cells.set(cells.is_in(missing), None)


def mask_missing_cells(cells: pl.Series, kind: Kind) -> pl.Series:
    """Return `cells` with null for each spelling that cannot be a value of `kind`.

    A category keeps its dashes and words, since a daily file may have "-" without "+" and a study may declare
    any word as a label; `mask_missing_values` resolves them. An id keeps short words, such as initials.
    """
    is_missing = cells.is_in(_NULL_TOKENS)
    if kind != "category":
        is_missing |= cells.str.contains(_NOT_A_NUMBER if kind in ("number", "time") else NOT_RECORDED)
        if (is_dash := cells.is_in(_DASHES)).any() and not has_plus_level(cells):
            is_missing |= is_dash
    return cells.set(is_missing, None)


def has_plus_level(cells: pl.Series) -> bool:
    """Return whether any of `cells` is a level such as "+", "++" or "2+", beside which "-" means negative."""
    return bool(cells.str.contains(PLUS_LEVEL).any())
