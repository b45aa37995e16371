"""From counted decisions to the inputs of the statistics that monitor them."""

import numpy as np
import polars as pl

from caselock.schemas.thresholds import Proportion
from caselock.stats import proportion
from caselock.stats.arrays import Flags, Ints, find_first_indices, mark_first_occurrences
from caselock.stats.surveillance import ZoneHistory

STRATUM_COLUMNS = ("site", "scanner")
OVERDUE = "#overdue"
"""The column that says whether a case's outcome should have arrived."""
_SAMPLE_SIZE = 1000


def estimate_proportion(
    cases: pl.DataFrame, success: pl.Expr, among: pl.Expr | bool = True, largest_weight: float = 1
) -> Proportion | None:
    """Return the weighted fraction of `success` in the `cases` that satisfy `among`; None if there are none.

    `largest_weight` is what a case that the audit sample happened to miss could weigh.
    """
    successes, patients, weights = cases.lazy().filter(among).select(success, "patient", "weight").collect()
    return proportion(successes, patients, weights=weights, largest_weight=largest_weight)


def build_zone_history(
    cases: pl.DataFrame,
    in_zone: pl.Expr,
    is_error: pl.Expr,
    audit_columns: tuple[str, str] = ("audited", "audit_probability"),
) -> tuple[ZoneHistory, Flags]:
    """Return one element for each patient, and whether each of `cases` is the first of its patient.

    As in the lock's bounds, a patient is in the zone with any of their cases, and is an error if any is.

    Args:
        cases: Decisions in order, with their outcomes and the `OVERDUE` column.
        in_zone: Whether a case is in the zone.
        is_error: Whether the outcome is one that does not belong in the zone; null while it is pending.
        audit_columns: The columns of the zone's audit draw and of its probability.
    """
    audited, probability = map(pl.col, audit_columns)
    is_sampled = audited.fill_null(True) | ~in_zone
    is_awaited = pl.col("label").is_null() & is_sampled
    rows = cases.select(
        in_zone=in_zone,
        error=(in_zone & is_error).fill_null(False),
        detected=(~in_zone & is_error).fill_null(False),
        awaited_inside=is_awaited & in_zone,
        awaited_outside=is_awaited & ~in_zone,
        overdue=is_awaited & pl.col(OVERDUE),
        unsampled=~is_sampled,
        probability=pl.when(in_zone).then(probability),
    )
    first_indices = find_first_indices(cases["patient"].to_numpy())
    is_first = first_indices == np.arange(cases.height)
    later = np.flatnonzero(~is_first)
    patients = {}
    for column in rows:
        values = column.to_numpy(writable=True)
        combine = np.fmin if column.name == "probability" else np.logical_or
        combine.at(values, first_indices[later], values[later])
        patients[column.name] = values[is_first] if later.size else values
    is_correct, sampled = ~patients["error"], ~patients["unsampled"]
    is_pending = np.where(patients["in_zone"], patients["awaited_inside"], patients["awaited_outside"])
    history = ZoneHistory(
        in_zone=patients["in_zone"],
        error=patients["error"],
        pending=is_pending & sampled & is_correct,
        overdue=patients["overdue"],
        detected=patients["detected"] & is_correct,
        sampled=sampled,
        probability=patients["probability"],
    )
    return history, is_first


def encode_cells(cells: pl.Series) -> tuple[Ints, list[str]]:
    """Return each cell's index among the distinct `cells` (-1 for null), and those by first appearance."""
    cells = cells.cast(pl.String)
    spellings = cells.head(_SAMPLE_SIZE).drop_nulls().unique(maintain_order=True).to_list()
    codes = cells.cast(pl.Enum(spellings), strict=False)
    if codes.null_count() > cells.null_count():
        spellings += cells.filter(codes.is_null()).drop_nulls().unique(maintain_order=True).to_list()
        codes = cells.cast(pl.Enum(spellings))
    return codes.to_physical().cast(pl.Int64).fill_null(-1).to_numpy(), spellings


def select_first_cases(cases: pl.DataFrame) -> pl.DataFrame:
    """Return the first of `cases` of each `patient`."""
    return cases.filter(pl.Series(mark_first_occurrences(cases["patient"].to_numpy())))


def count_patients(cases: pl.DataFrame) -> int:
    """Count the distinct `patient` numbers of `cases`."""
    return int(mark_first_occurrences(cases["patient"].to_numpy()).sum())
