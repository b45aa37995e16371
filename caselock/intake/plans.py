"""The therapy plan that a patient received: named in one column, or marked in a column for each plan."""

from collections.abc import Mapping, Sequence

import polars as pl

from caselock.schemas.columns import normalize_category

_MARKS = dict.fromkeys(("1", "true", "yes", "x"), 1) | dict.fromkeys(("0", "false", "no"), 0)


def parse_plan_name(cell: pl.Expr, plans: Sequence[str]) -> pl.Expr:
    """Return an expression for the one of `plans` that the case-folded `cell` names, or null."""
    return cell.replace_strict(
        {normalize_category(plan): plan for plan in plans}, default=None, return_dtype=pl.String
    )


def parse_plan_marks(cells: Mapping[str, pl.Expr]) -> pl.Expr:
    """Return an expression for the marked plan, given each plan's case-folded indicator column in `cells`.

    It is null unless exactly one plan is marked and every cell is valid.
    """
    marks = {plan: cell.fill_null("0").replace_strict(_MARKS, default=2) for plan, cell in cells.items()}
    chosen = pl.coalesce(pl.when(mark == 1).then(pl.lit(plan)) for plan, mark in marks.items())
    return pl.when(pl.sum_horizontal(marks.values()) == 1).then(chosen)


def fill_rcb_at_pcr(pcr: str) -> pl.Expr:
    """Return the `rcb` column with 0 for a blank where the column `pcr` is true.

    Pathologists leave RCB blank at pCR. A column without any score stays null.
    """
    rcb = pl.col("rcb")
    return pl.coalesce(rcb, pl.when(pl.col(pcr) & (rcb.count() > 0)).then(0.0))
