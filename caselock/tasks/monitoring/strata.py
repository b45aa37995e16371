"""The sites and scanners of an endpoint's cases."""

from collections.abc import Sequence

import polars as pl

from caselock.policies.matching import normalize_value, normalize_values
from caselock.policies.rates import encode_cells
from caselock.reports.harm import find_stratum_name
from caselock.schemas.monitoring import Monitoring
from caselock.schemas.safety import NewValue, Scope, Stratum
from caselock.tasks.study import Study

RARE_VALUE = "(rare)"
_MIN_PATIENTS = 5
"""Applies whatever `min_group_size` is, because a patient's name in the wrong column must never be sent."""
_SAMPLE_SIZE = 10_000


def normalize_cells(cells: pl.Series) -> pl.Series:
    """Return `cells` in the form in which the safety tests compare them. A missing value becomes ""."""
    codes, spellings = encode_cells(cells)
    return pl.Series(cells.name, ["", *normalize_values(spellings)]).gather(codes + 1)


def list_named_strata(study: Study, decisions: Sequence[pl.DataFrame]) -> tuple[Stratum, ...]:
    """Return the specimens, sites and scanners that an alarm may name, largest first in each column.

    A value that many patients share cannot be a patient's data in the wrong column.

    Args:
        study: The study, whose `min_group_size` is the fewest patients.
        decisions: Frames with the columns `patient`, `site`, `scanner` and optionally `specimen`.
    """
    if not decisions:
        return ()
    minimum = max(study.settings.monitoring.min_group_size, _MIN_PATIENTS)
    columns = [
        name
        for name in Scope.model_fields
        if name in decisions[-1] and any(frame[name].count() for frame in decisions)
    ]
    cases = pl.concat(frame.select("patient", pl.col(columns).cast(pl.String)) for frame in decisions)
    strata = []
    for column in columns:
        spellings = cases.group_by(column, maintain_order=True).agg(
            pl.col("patient").head(max(minimum, _SAMPLE_SIZE)), pl.len()
        )
        groups = (
            spellings.group_by(normalize_value(pl.col(column)).alias("#key"), maintain_order=True)
            .agg(pl.first(column), pl.col("patient").explode().n_unique(), pl.sum("len"))
            .filter(pl.col("patient") >= minimum, pl.col("#key") != "")
            .sort("len", descending=True, maintain_order=True)
        )
        strata += [Stratum(column=column, name=name) for name in groups[column]]
    return tuple(strata)


def hide_rare_values(report: Monitoring) -> Monitoring:
    """Return `report` with `RARE_VALUE` for each new value that has too few patients to be named."""
    endpoints = tuple(
        endpoint.model_copy(
            update={"new_values": hide_rare_new_values(endpoint.new_values, endpoint.named_strata)}
        )
        for endpoint in report.endpoints
    )
    return report.model_copy(update={"endpoints": endpoints})


def hide_rare_new_values(new_values: Sequence[NewValue], named: Sequence[Stratum]) -> tuple[NewValue, ...]:
    """Return `new_values` with `RARE_VALUE` for each value that is not among `named`."""
    return tuple(
        new.model_copy(update={"value": RARE_VALUE})
        if new.value and not find_stratum_name(new.column, new.value, named)
        else new
        for new in new_values
    )
