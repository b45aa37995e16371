"""Conversion of the text columns that a user names to numbers or categories."""

import polars as pl

from caselock.errors import CaselockError
from caselock.intake.missing import mask_missing_cells, mask_missing_values
from caselock.intake.numbers import detect_decimal_marks, parse_numbers
from caselock.schemas.columns import Labels, normalize_category

_MAX_NUMERIC_CATEGORIES = 10
_BINARY_SPELLINGS = Labels().truth | {"+": True, "-": False}


def parse_category(text: pl.Series) -> pl.Series:
    """Return `text` with all spellings of a category replaced by the most frequent one, or by null."""
    text = mask_missing_values(text)
    counts = text.drop_nulls().alias("text").value_counts().sort("count", "text", descending=[True, False])
    spellings = counts["text"]
    spelling_by_key: dict[str, str] = {}
    words = [normalize_category(spelling) for spelling in spellings]
    # "pos" is "Positive", and so is "+". Without a plus, a dash need not mean negative.
    if all(word in _BINARY_SPELLINGS for word in words) and ("+" in words or "-" not in words):
        words = [str(_BINARY_SPELLINGS[word]) for word in words]
    canonical_spellings = [
        spelling_by_key.setdefault(word, spelling) for word, spelling in zip(words, spellings, strict=True)
    ]
    return text.replace_strict(
        spellings, pl.Series(canonical_spellings, dtype=pl.String), default=None, return_dtype=pl.String
    )


def parse_variable(text: pl.Series, marks: set[str], decimal: str | None, strict: bool = True) -> pl.Series:
    """Return `text` as numbers if every value is one, and otherwise as a category.

    Args:
        text: The cells of one column.
        marks: The decimal marks detected in the table's other columns.
        decimal: The decimal mark that the user declared, if any.
        strict: If false, return a category in place of raising an error.

    Raises:
        CaselockError: The decimal mark is ambiguous, or a column of measurements contains a word.
    """
    cells = mask_missing_cells(text, "number")
    parsed = parse_numbers(
        cells, marks | detect_decimal_marks([cells]), decimal, comma_is_likely_decimal=False
    )
    unparsed = parsed.with_columns(text=cells).drop_nulls("complaint")
    is_measurement = parsed["value"].drop_nulls().n_unique() > _MAX_NUMERIC_CATEGORIES
    # "None" beside the counts 1 and 2 may mean zero, so it is then a level.
    if unparsed.is_empty() and (is_measurement or "none" not in text.str.to_lowercase()):
        return parsed["value"].alias(text.name)
    if strict and (unparsed["ambiguous"].any() or is_measurement):
        cell, complaint, ambiguous = unparsed.select("text", "complaint", "ambiguous").row(0)
        remedy = 'Give the decimal mark, "." or ","' if ambiguous else "Correct it or leave it empty"
        raise CaselockError(
            f'"{cell[:60]}" in {text.name} {complaint}.\n{remedy}, or call the column categorical.'
        )
    return parse_category(text)
