"""Parsing of numbers with a decimal point or a decimal comma."""

from collections.abc import Iterable

import polars as pl

# "1,234" and "1.234": the only spellings whose meaning depends on the writer's convention.
_AMBIGUOUS_PATTERN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}%?$"
_OTHER_MARK = {".": ",", ",": "."}
_TEXT = pl.col("text")


def _build_number_pattern(mark: str) -> str:
    """Return the pattern of a number with the decimal mark `mark` and optional thousands separators."""
    integer_part = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{_OTHER_MARK[mark]} '\u2019]\d{{3}})+)"
    return rf"^[+-]?(?:{integer_part}(?:[{mark}]\d+)?|[{mark}]\d+)(?:[eE][+-]?\d+| ?%)?$"


def _normalize_text(text: pl.Expr) -> pl.Expr:
    return text.str.normalize("NFKC").str.replace("\u2212", "-", literal=True)


def strip_scale_descriptions(text: pl.Series) -> pl.Series:
    """Reduce cells such as "3 - equivocal" and "equivocal (3)" to their number.

    `text` is returned unchanged if a number has two descriptions, since those may be different levels.
    """
    spellings = text.drop_nulls().unique()
    number = r"(?<number>-?\d+(?:\.\d+)?)"
    leading = spellings.str.extract_groups(rf"^{number}(?:\s*[\p{{Pd}}:=.,)(]\s*|\s+)(?<words>\pL\pL.*)$")
    trailing = spellings.str.extract_groups(rf"^(?<words>\pL.*?)\s*\({number}\)$")
    levels = pl.concat(
        [groups.struct.unnest().with_columns(spelling=spellings) for groups in (leading, trailing)],
        how="diagonal",
    ).filter(~pl.col("words").str.contains(r"(?i)^(?:or|to|and|of|out)\b"))
    descriptions = pl.col("words").str.to_lowercase().str.replace_all(r"\W", "")
    if levels.is_empty() or levels.select(descriptions.n_unique().over("number").max() > 1).item():
        return text
    levels = levels.unique("spelling", keep="first")
    return text.replace(levels["spelling"], levels["number"])


def detect_decimal_marks(columns: Iterable[pl.Series]) -> set[str]:
    """Return the decimal marks that the cells of `columns` use unambiguously."""
    marks: set[str] = set()
    for column in columns:
        for mark in _OTHER_MARK.keys() - marks:
            marked = column.filter(column.str.contains(mark, literal=True))
            for sample in (marked.head(100), marked):
                text = sample.to_frame("text").select(_normalize_text(_TEXT)).to_series()
                if (
                    text.str.contains(_build_number_pattern(mark)) & ~text.str.contains(_AMBIGUOUS_PATTERN)
                ).any():
                    marks.add(mark)
                    break
    return marks


def parse_numbers(
    text: pl.Series, marks: set[str], decimal: str | None, comma_is_likely_decimal: bool
) -> pl.DataFrame:
    """Parse `text` as numbers.

    An ambiguous cell such as "1,234" is read as thousands only if `decimal` says so, so that a stray mark
    elsewhere in the file cannot multiply a value by 1,000.

    Args:
        text: The cells.
        marks: The file's result of `detect_decimal_marks`.
        decimal: The configured decimal mark, if any.
        comma_is_likely_decimal: The file is separated by semicolons.

    Returns:
        `value` and, where that is null, a `complaint` and whether the cell is `ambiguous`.
    """

    def is_decimal_mark(mark: str) -> bool:
        if decimal is not None:
            return decimal == mark
        is_default = mark == "." and not comma_is_likely_decimal
        return _OTHER_MARK[mark] not in marks and (mark in marks or is_default)

    frame = text.to_frame("text").with_columns(value=_TEXT.cast(pl.Float64, strict=False))
    # A trailing point is rejected, because "0." may be a truncated 0.93.
    is_plain = frame["value"].is_finite().sum() == text.count() and not text.str.ends_with(".").any()
    if is_plain and is_decimal_mark("."):
        return frame.select("value", complaint=pl.lit(None, pl.String), ambiguous=False)

    def parse_with_mark(mark: str) -> pl.Expr:
        digits = _TEXT.str.replace_all(rf"[{_OTHER_MARK[mark]} '\u2019]", "").str.replace(
            ",", ".", literal=True
        )
        number = digits.str.replace("%", "e-2", literal=True).cast(pl.Float64, strict=False)
        return pl.when(_TEXT.str.contains(_build_number_pattern(mark)) & number.is_finite()).then(number)

    def resolve_ambiguous(mark: str) -> pl.Expr:
        if is_decimal_mark(mark):
            return pl.col(mark)
        return pl.col(_OTHER_MARK[mark]) if decimal is not None and mark not in marks else pl.lit(None)

    is_ambiguous = _TEXT.str.contains(_AMBIGUOUS_PATTERN)
    return (
        frame.select(_normalize_text(_TEXT))
        .with_columns(parse_with_mark(mark).alias(mark) for mark in _OTHER_MARK)
        .with_columns(
            value=pl.when(~is_ambiguous)
            .then(pl.coalesce(*_OTHER_MARK))
            .when(_TEXT.str.contains(",", literal=True))
            .then(resolve_ambiguous(","))
            .otherwise(resolve_ambiguous("."))
        )
        .select(
            "value",
            complaint=pl.when(pl.col("value").is_null() & is_ambiguous)
            .then(
                pl.format(
                    "could be {} or {}",
                    *(pl.col(m).cast(pl.String).str.strip_suffix(".0") for m in _OTHER_MARK),
                )
            )
            .when(pl.col("value").is_null() & _TEXT.is_not_null())
            .then(pl.lit("is not a number")),
            ambiguous=(pl.col("value").is_null() & is_ambiguous).fill_null(False),
        )
    )
