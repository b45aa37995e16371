"""Limits on a model's input columns, and their encoding as numbers."""

from collections.abc import Sequence

import polars as pl

from caselock.errors import CaselockError
from caselock.schemas.columns import Column
from caselock.stats.arrays import Floats

MAX_LEVELS = 100


def fit_column_limits(
    column: Column, values: pl.Series, range_margin: float = 2.0, signed: bool = False
) -> Column:
    """Return `column`, restricted to the levels or the range that its training values allow.

    Args:
        column: The declared column.
        values: Its training values.
        range_margin: How far beyond the training range a number may lie, in widths of that range.
        signed: Whether a number may be negative although no training value is.

    Raises:
        CaselockError: If the column has no value, or a category has more than `MAX_LEVELS` levels.
    """
    distinct = values.drop_nulls().unique().sort()
    if distinct.is_empty():
        raise CaselockError(
            f"No training case has a value for {column.name}.\n"
            "If you added it to caselock.toml after ingesting the cases, ingest their file again."
        )
    if column.kind == "number":
        low, high = distinct[0], distinct[-1]
        margin = range_margin * ((high - low) or max(abs(high), 1))
        # A non-negative feature stays non-negative, or a code such as -999 would score as very benign.
        minimum = low - margin if low < 0 or signed else max(low - margin, 0)
        return column.model_copy(update={"required": True, "minimum": minimum, "maximum": high + margin})
    if distinct.len() > MAX_LEVELS:
        raise CaselockError(
            f"{column.name} has {distinct.len():,} different values, and a category may have {MAX_LEVELS}.\n"
            "Group them, or list the column under features if it is a number."
        )
    return column.model_copy(update={"required": True, "levels": tuple(distinct)})


def encode_columns(cases: pl.DataFrame, inputs: Sequence[Column]) -> Floats:
    """Return the columns `inputs` of `cases` as a matrix. A category is one-hot, and null becomes NaN."""
    parts = [
        values if column.levels is None else values == level
        for column in inputs
        for values in [cases[column.name]]
        for level in column.levels or [None]
    ]
    table = pl.DataFrame({str(index): part.cast(pl.Float64) for index, part in enumerate(parts)})
    return table.to_numpy().reshape(cases.height, len(parts))


def list_encoded_names(column: Column) -> list[str]:
    """Return the names of the matrix columns that encode `column`."""
    return [f"{column.name} = {level}" for level in column.levels] if column.levels else [column.name]
