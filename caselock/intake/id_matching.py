"""Likely matches between case ids that a spreadsheet or another system has reformatted.

The matches are suggestions for a person. Nothing is ever attached to a case because of them.
"""

import re
from decimal import Decimal

import polars as pl

_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_MONTH_NAME = rf"(?:{'|'.join(_MONTHS)})[A-Z]{{0,6}}"
_DATE_PART = rf"(?:[0-9]{{1,4}}|{_MONTH_NAME})"
_DATE_LIKE = (
    rf"^(?:{_DATE_PART}(?:[-/. ]{_DATE_PART}){{1,2}}(?:[T ]0?0:00(?::00)?)?|{_MONTH_NAME}[0-9]{{1,4}})$"
)
_EXCEL_DIGITS = 15
_ID = pl.col("id")
_PAIRS = {"id": pl.String, "candidate": pl.String}


def find_likely_matches(unmatched_ids: pl.Series, case_ids: pl.Series) -> pl.DataFrame:
    """Pair each unmatched id with the case ids from which it may derive.

    The changes that are recognised are lost or added leading zeros, a decimal suffix, other separators,
    a dropped or added prefix or suffix, rounding, scientific notation, and conversion to a date.

    Args:
        unmatched_ids: Upper-case ids that equal no case id.
        case_ids: Upper-case ids of the stored cases.

    Returns:
        Distinct pairs of `id`, from `unmatched_ids`, and `candidate`, from `case_ids`.
    """
    unmatched, cases = unmatched_ids.unique().to_frame("id"), case_ids.to_frame("id")
    unmatched_keys = _build_keys(unmatched)
    case_keys = _build_keys(_select_similar(cases, unmatched_keys)).rename({"id": "candidate"})
    # Two shortened keys never match: B-123 and C-123 are different cases.
    by_key = pl.concat(
        [
            unmatched_keys.filter("is_complete").join(case_keys, on="key").select(*_PAIRS),
            unmatched_keys.join(case_keys.filter("is_complete"), on="key").select(*_PAIRS),
        ]
    )
    pairs = pl.concat([by_key, _match_rounded(unmatched, cases), _match_dates(unmatched, cases)])
    return pairs.unique().sort(*_PAIRS)


def _select_similar(cases: pl.DataFrame, keys: pl.DataFrame) -> pl.DataFrame:
    """Return the `cases` that can share one of `keys`. A key has the digits 1 to 9 of a part of its id."""
    keys = keys.with_columns(pl.col("key").str.replace_all("[^1-9]+", ""))
    complete = keys.filter("is_complete")["key"].unique().to_list()
    if "" in complete:
        return cases
    digits = cases["id"].str.replace_all("[^1-9]+", "")
    is_similar = digits.is_in(keys["key"].implode())
    return cases.filter(is_similar | digits.str.contains_any(complete) if complete else is_similar)


def _build_keys(ids: pl.DataFrame) -> pl.DataFrame:
    """Return the normalised forms of each id: of the complete id, and of the id without an affix."""
    text = _ID.str.strip_chars("'").str.replace(r"^([0-9]+)[.,]0+$", "${1}")
    forms = [
        (text, True),
        (text.str.replace(r"^[^0-9]+", ""), False),
        (text.str.replace(r"^[\p{L}0-9]+[^\p{L}0-9]+", ""), False),
        (text.str.extract(r"([0-9]+)[^0-9]*$"), False),
        (text.str.extract(r"^(.*[0-9])(?:[^\p{L}0-9]*\p{L}[0-9]{0,2}|[^\p{L}0-9]+[0-9]{1,2})$"), False),
    ]
    spellings = pl.concat(
        ids.select(_ID, key=form, is_complete=pl.lit(is_complete)).filter(is_complete or pl.col("key") != _ID)
        for form, is_complete in forms
    )
    separators, zeros, key = r"[^\p{L}0-9]+", r"(^|[^0-9])0+([0-9])", pl.col("key")
    return pl.concat(
        [
            spellings.with_columns(key.str.replace_all(zeros, "${1}${2}").str.replace_all(separators, "")),
            spellings.with_columns(key.str.replace_all(separators, "").str.replace_all(zeros, "${1}${2}")),
        ]
    ).filter(key != "")


def _match_rounded(unmatched: pl.DataFrame, cases: pl.DataFrame) -> pl.DataFrame:
    """Match numbers that have lost digits, and ids such as 12E3 that were read as numbers."""
    rounded = unmatched.filter(_ID.str.contains(r"^(?:[0-9](?:[.,][0-9]+)?E\+[0-9]{1,2}|[0-9]{1,60}0)$"))[
        "id"
    ]
    if rounded.is_empty():
        return pl.DataFrame(schema=_PAIRS)
    numbers = cases.with_columns(value=_ID.cast(pl.Float64, strict=False)).filter(pl.col("value").is_finite())
    numbers = numbers.sort("value")
    values, pairs = numbers["value"].to_numpy(), list[tuple[str, str]]()
    for text in rounded:
        number = Decimal(text.replace(",", "."))
        if "E" in text:
            tolerance = 10.0 ** int(number.as_tuple().exponent) / 2
        else:
            tolerance = 10.0 ** (len(text) - _EXCEL_DIGITS) if len(text) > _EXCEL_DIGITS else 0
        start = values.searchsorted(float(number) - tolerance)
        end = values.searchsorted(float(number) + tolerance, side="right")
        pairs += [(text, candidate) for candidate in numbers["id"][int(start) : int(end)]]
    return pl.DataFrame(pairs, schema=_PAIRS, orient="row")


def _match_dates(unmatched: pl.DataFrame, cases: pl.DataFrame) -> pl.DataFrame:
    """Match an id such as 3-12 with the date 12-Mar or 2026-03-12 that a spreadsheet made of it."""
    ids_by_parts: dict[tuple[int, ...], list[str]] = {}
    for text in unmatched.filter(_ID.str.contains(_DATE_LIKE))["id"]:
        parts = _split_date(text)
        # A spreadsheet adds the missing year or day, and the century.
        subsets = [parts, *(parts[:index] + parts[index + 1 :] for index in range(3) if len(parts) == 3)]
        for subset in subsets if parts[0] <= 12 else ():
            ids_by_parts.setdefault(subset, []).append(text)
    candidates = cases.filter(_ID.str.contains(_DATE_LIKE))["id"] if ids_by_parts else ()
    pairs = [
        (text, candidate) for candidate in candidates for text in ids_by_parts.get(_split_date(candidate), ())
    ]
    return pl.DataFrame(pairs, schema=_PAIRS, orient="row")


def _split_date(text: str) -> tuple[int, ...]:
    """Return the day, month and two-digit year that `text` has, in ascending order."""
    parts = re.findall(rf"[0-9]+|{_MONTH_NAME}", re.sub(r"[T ]0?0:00.*", "", text))
    numbers = (int(part) if part.isdigit() else _MONTHS.index(part[:3]) + 1 for part in parts)
    return tuple(sorted(number % 100 if 1900 <= number < 2100 else number for number in numbers))
