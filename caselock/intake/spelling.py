"""Detection of rare levels of a category that are probably misspellings of a frequent one."""

import re
from collections import Counter

import polars as pl

from caselock.schemas.columns import normalize_category

_MAX_LEVELS = 200
_MIN_FREQUENCY_RATIO = 3
_MIN_WORD_LENGTH = 4
_MAX_SENTENCES = 5
_STAGE = re.compile(r"[ivx]+[a-d]?")


def describe_near_spellings(cells: pl.Series, column: str) -> list[str]:
    """Return a sentence for each rare level of `cells` that is one typing error from a frequent level.

    Levels that differ in a digit, a sign, a single-letter word or a Roman numeral are distinct. Columns with
    more than 200 levels are not examined.

    Args:
        cells: The values of one categorical column.
        column: Its name in the sentences.
    """
    if cells.n_unique() > _MAX_LEVELS:
        return []
    counts = Counter(dict(cells.cast(pl.String).drop_nulls().alias("level").value_counts().iter_rows()))
    levels = sorted(counts, key=lambda level: (-counts[level], level))
    sentences = []
    for rare in levels:
        frequent_levels = (level for level in levels if counts[level] >= _MIN_FREQUENCY_RATIO * counts[rare])
        if frequent := next((level for level in frequent_levels if _is_near_spelling(rare, level)), None):
            sentences.append(
                f'"{rare[:60]}" in {column} ({counts[rare]:,} row{"s" * (counts[rare] > 1)}) is probably a '
                f'misspelling of "{frequent[:60]}" ({counts[frequent]:,} rows), but counts as a separate '
                "level. If so, correct it and run the analysis again."
            )
    return sentences[:_MAX_SENTENCES]


def _is_near_spelling(rare: str, frequent: str) -> bool:
    rare_words, frequent_words = (
        re.findall(r"[^\W\d_]+|[\d.]+|[+<>\u2264\u2265]|-(?![^\W\d_])", normalize_category(level))
        for level in (rare, frequent)
    )
    if "".join(rare_words) == "".join(frequent_words):
        return bool(rare_words) and normalize_category(rare) != normalize_category(frequent)
    if len(rare_words) != len(frequent_words):
        return False
    differing = [pair for pair in zip(rare_words, frequent_words, strict=True) if pair[0] != pair[1]]
    return len(differing) == 1 and _is_typing_error(*differing[0])


def _is_typing_error(typed: str, word: str) -> bool:
    """Return whether one inserted, deleted, replaced or transposed letter turns `word` into `typed`."""
    if len(word) < _MIN_WORD_LENGTH or not (typed + word).isalpha() or _STAGE.fullmatch(word):
        return False
    pairs = enumerate(zip(typed, word, strict=False))
    start = next((index for index, (left, right) in pairs if left != right), min(len(typed), len(word)))
    typed_rest, rest = typed[start:], word[start:]
    if len(typed) == len(word) and typed_rest[1:] == rest[1:]:
        # A replaced letter distinguishes "LuminalA" from "LuminalB", and "micro" from "macro".
        is_subtype = {typed_rest, rest} <= set("abcd") or {typed[:5], word[:5]} == {"micro", "macro"}
        return len(word) > _MIN_WORD_LENGTH and not is_subtype
    return typed_rest[1:] == rest or typed_rest in (rest[1:], rest[1::-1] + rest[2:])
