"""Normalisation of a table of reads: one type per column and one spelling per name."""

import re
from typing import Any

import polars as pl

from caselock.errors import CaselockError
from caselock.runtime.names import join_names, sort_naturally
from caselock.schemas.columns import NOT_KNOWN, PLUS_LEVEL, Labels, normalize_category
from caselock.stats.evidence.covariates import LARGEST_NUMBER

ROW = "#row"
"""An optional column of row labels, which error messages quote instead of the row number."""
NAME_COLUMNS = ("reader_id", "case_id", "patient_id", "condition", "task", "period", "sequence", "experience")
CLASS_COLUMNS = ("truth", "decision", "ai_decision")
NUMERIC_COLUMNS = ("rating", "confidence", "seconds", "ai_score")
COLUMNS = (*NAME_COLUMNS, *CLASS_COLUMNS, *NUMERIC_COLUMNS, "timed_out")
SIMULATED_PREFIX = "simulated-"
"""The prefix of simulated readers' ids, which marks the data even if `data_note` is dropped."""
_SUMMARIES = ["total", "totals", "grand total", "sum", "mean", "average", "count"]
TIMEOUT_LABELS = ["timeout", "time out", "time-out", "timed out", "timed_out"]


def normalize_table(table: Any) -> pl.DataFrame:
    """Convert `table`, in any form that polars accepts, to the standard columns. Absent columns are null.

    Raises:
        CaselockError: An id column is missing, or a value is invalid.
    """
    frame = table if isinstance(table, pl.DataFrame) else pl.DataFrame(table, strict=False)
    if missing := [name for name in ("reader_id", "case_id") if name not in frame.columns]:
        raise CaselockError(f"The reads have no column {missing[0]}. They have: {join_names(frame.columns)}.")
    if ROW not in frame.columns:
        frame = frame.with_row_index(ROW, 1)
    frame = frame.with_columns(pl.selectors.float().fill_nan(None)).with_columns(
        pl.lit(None).alias(name) for name in (*COLUMNS, "data_note") if name not in frame.columns
    )
    numbers = [frame[name].cast(pl.Float64, strict=False) for name in NUMERIC_COLUMNS]
    for number in numbers:
        invalid = frame[number.name].is_not_null() & ~(number.abs() < LARGEST_NUMBER).fill_null(False)
        reject_rows(frame, pl.lit(invalid), f'"{{{number.name}}}" in {number.name} is not a usable number.')
    frame = frame.select(
        ROW,
        pl.col("data_note").cast(pl.String),
        *(unify_spellings(frame[name]) for name in NAME_COLUMNS),
        *(normalize_answers(frame[name]) for name in CLASS_COLUMNS),
        fold_text(frame["timed_out"]),
        *numbers,
    )
    for name in ("reader_id", "case_id"):
        ids = pl.col(name)
        reject_rows(
            frame, ids.str.to_lowercase().is_in(_SUMMARIES), f'"{{{name}}}" is a summary.', "Remove that row."
        )
        reject_rows(
            frame.with_columns(other=ids.first().over(ids.str.strip_chars_start("0"))),
            ids != pl.col("other"),
            f'"{{{name}}}" and "{{other}}" in {name} differ only in leading zeros.',
            "Spell each id one way, and save the column as text.",
        )
    flags, flag = {**Labels().truth, "y": True, "n": False, "x": True}, pl.col("timed_out")
    reject_rows(frame, ~flag.is_in(list(flags)), '"{timed_out}" in timed_out is not 1, 0, yes or no.')
    reject_rows(frame, pl.col("seconds") < 0, "seconds is negative.")
    decision_is_timeout = pl.col("decision").is_in(TIMEOUT_LABELS)
    return frame.with_columns(
        timed_out=flag.replace_strict(flags, default=False) | decision_is_timeout.fill_null(False)
    )


def fold_text(column: pl.Series) -> pl.Series:
    """Return `column` as text with letter case and spacing normalised, and empty text as null."""
    text = column.cast(pl.String)
    spellings = text.drop_nulls().unique()
    folded_spellings = pl.Series(
        [normalize_category(spelling) or None for spelling in spellings], dtype=pl.String
    )
    return text.replace_strict(spellings, folded_spellings, default=None, return_dtype=pl.String)


def normalize_answers(column: pl.Series) -> pl.Series:
    """Fold `column`, and replace missing-value markers with null. "-" is an answer only if "+" also
    occurs.
    """
    words = fold_text(column)
    dash_is_missing = not words.str.contains(PLUS_LEVEL).any()
    return words.set(words.str.contains(NOT_KNOWN) | (words == "-") & dash_is_missing, None)


def unify_spellings(column: pl.Series) -> pl.Series:
    """Replace values of `column` that differ only in letter case or spacing with their commonest spelling."""
    text = column.cast(pl.String)
    if column.dtype.is_float():
        text = text.str.strip_suffix(".0")
    counts = text.drop_nulls().alias("written").value_counts().sort("count", "written", descending=True)
    trimmed = pl.col("written").str.replace_all(r"\s+", " ").str.strip_chars().replace("", None)
    match_key = trimmed.str.normalize("NFKC").str.to_lowercase().str.strip_chars_end(".")
    canonical = counts.select(trimmed.first().over(match_key)).to_series()
    return text.replace_strict(counts["written"], canonical, default=None, return_dtype=pl.String)


def list_levels(column: pl.Series) -> list[str]:
    """Return the distinct non-null values of `column` in natural sort order."""
    return sort_naturally(column.drop_nulls().unique())


def encode_levels(column: pl.Series, names: list[str]) -> Any:
    """Return the index in `names` of each value of `column`."""
    return column.cast(pl.Enum(names)).to_physical().cast(pl.Int64).to_numpy()


def reject_rows(frame: pl.DataFrame, predicate: pl.Expr, message: str, remedy: str = "") -> None:
    """Raise `CaselockError` for the first row of `frame` that satisfies `predicate`.

    `message` is formatted with that row's columns, and `remedy` follows on a second line.
    """
    matches = frame.filter(predicate).head(1)
    if matches.height:
        row = matches.row(0, named=True)
        raise CaselockError(f"Row {row[ROW]}: {message.format_map(row)}\n{remedy}".strip())


def build_data_note(frame: pl.DataFrame, caller_note: str | None) -> str | None:
    """Join `caller_note` and the data notes in `frame`, which mark simulated or constructed data."""
    notes = dict.fromkeys(
        filter(None, [caller_note, *frame["data_note"].drop_nulls().unique().sort().head(5)])
    )
    marked = frame["reader_id"].str.to_lowercase().str.starts_with(SIMULATED_PREFIX).any()
    if marked and not is_simulated(" ".join(notes)):
        notes["Simulated readers: no person made these reads."] = None
    return " ".join(notes) or None


def is_simulated(note: str | None) -> bool:
    """Return whether `note` states that the data are simulated."""
    return bool(re.search(r"(?i)(?<!not )(?<!no )(?<!non-)\bsimulat", note or ""))
