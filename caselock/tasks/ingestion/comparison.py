"""Comparing a value in a file with the stored one."""

import polars as pl

OLD = "#old "
"""The prefix of the columns that hold the stored values."""


def normalize_for_comparison(column: str, dtype: pl.DataType) -> pl.Expr:
    """Return `column`, in upper case if `dtype` is text, since a change of letter case is no amendment."""
    return pl.col(column).str.to_uppercase() if dtype == pl.String else pl.col(column)


def has_changed(name: str, dtype: pl.DataType) -> pl.Expr:
    """Return whether the column `name` differs from `OLD + name` by more than Excel's rounding."""
    new, old = normalize_for_comparison(name, dtype), normalize_for_comparison(OLD + name, dtype)
    rounded = new.is_close(old, rel_tol=1e-14).fill_null(False) if dtype.is_float() else pl.lit(False)
    return new.ne_missing(old) & ~rounded
