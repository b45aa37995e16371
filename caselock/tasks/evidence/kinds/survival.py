"""The survival report: time to an event, by group, covariate and any risk score."""

from dataclasses import replace
from typing import Annotated

import polars as pl
from pydantic import Field as Setting

from caselock.errors import CaselockError
from caselock.reports.evidence.survival import build_page
from caselock.runtime.names import join_names
from caselock.schemas.evidence.survival import Survival
from caselock.stats import survival_analysis
from caselock.stats.evidence.covariates import MAX_LEVELS
from caselock.stats.evidence.prioritization import find_testing_threshold
from caselock.tasks.evidence.kinds import Kind
from caselock.tasks.evidence.regression_options import NO_SCORE_REMARK, SCORE_FIELD, RegressionOptions
from caselock.tasks.evidence.rows import (
    COHORT,
    COMPETING,
    Data,
    Field,
    Rows,
)
from caselock.tasks.evidence.scores import FOLLOW_UP_FIELDS, select_survival_rows

SURVIVAL_FIELDS = (Field("score", "number"), *FOLLOW_UP_FIELDS)
_DEFAULT_GROUP = Field("group", "category", gaps=True, optional=True)
_MIN_LATE_ENTRIES, _MAX_LATE_FRACTION = 5, 0.05


class Options(RegressionOptions):
    """The options of `analyze survival` and `report survival`."""

    group: tuple[str, ...] = ()
    competing_event: tuple[str, ...] = ()
    entry: str | None = None
    cutoff: float | None = None
    at: tuple[Annotated[float, Setting(ge=0)], ...] = Setting((), max_length=12)
    horizon: float | None = Setting(None, gt=0)
    time_unit: str | None = None
    bootstraps: int | None = Setting(None, ge=0)


def run_survival(data: Data, options: Options) -> tuple[Survival, Rows]:
    """Read the fields that `options` name from `data`, and analyse them with `analyse_rows`."""
    time, event = FOLLOW_UP_FIELDS
    groups = [Field(name, "category", gaps=True) for name in options.group]
    fields = [
        SCORE_FIELD,
        time,
        replace(event, competing=options.competing_event),
        *options.build_fields(),
        *(groups or ([] if data.lock else [_DEFAULT_GROUP])),
        *([Field(options.entry, "number")] if options.entry else []),
    ]
    return analyse_rows(data, data.read(fields), options)


def analyse_rows(data: Data, all_rows: Rows, options: Options) -> tuple[Survival, Rows]:
    """Analyse the held-out patients of `all_rows`, and return the result with the rows used.

    Raises:
        CaselockError: `options` give a cut-off although the lock has one, or there is no event.
    """
    rows = select_survival_rows(all_rows, options.select_cohorts(all_rows))
    if options.entry:
        rows = _drop_invalid_entries(rows, options.entry)
    cutoff, source = _choose_cutoff(data, all_rows, options)
    if cutoff is not None and options.cutoff is None and rows.list_cohorts(internal=True):
        rows = rows.add_remarks("These include the patients that the cut-off was set on.")
    if "score" not in rows:
        rows = rows.add_remarks(NO_SCORE_REMARK)

    names = options.group
    if not names and "group" in rows and 1 < rows.frame["group"].drop_nulls().n_unique() <= MAX_LEVELS:
        names = ("group",)
    groups = {name: rows.merge_small_groups(name, data.min_group_size) for name in names}
    for name, column in groups.items():
        if column.null_count():
            rows = rows.add_remarks(
                f"Left out of the curves by {name}, for lack of one: {column.null_count():,}."
            )
    result = survival_analysis(
        rows["time"],
        rows["event"],
        rows.get("score"),
        competing=rows.get(COMPETING),
        entry=rows.get(options.entry),
        cutoff=cutoff,
        cutoff_source=source,
        groups={name: column.to_numpy() for name, column in groups.items() if column.count()},
        score_curves=not options.group,
        cohorts=rows.get(COHORT),
        internal=(),  # `rows` holds only the cohorts to evaluate
        landmarks=options.at,
        horizon=options.horizon,
        time_unit=data.time_unit if data.lock else options.time_unit or data.time_unit,
        resamples=options.bootstraps,
        **options.build_arguments(rows),
    )
    return result, rows


def _drop_invalid_entries(rows: Rows, name: str) -> Rows:
    """Drop the patients who were never at risk. Many such rows suggest two different origins of time."""
    if not rows.frame[name].dtype.is_numeric():
        raise CaselockError(f"{name} holds text, where entry times are needed.\nName another column.")
    rows = rows.drop(pl.col(name).is_null(), f"{name} is missing").drop(
        pl.col(name) < 0, f"{name} is negative"
    )
    late_count = (rows.frame[name] > rows.frame["time"]).sum()
    if late_count >= max(_MIN_LATE_ENTRIES, _MAX_LATE_FRACTION * rows.frame.height):
        raise CaselockError(
            f"{name} is after time in {late_count:,} of {rows.frame.height:,} rows.\n"
            "Measure both in one unit from one origin, such as diagnosis, and not time from entry."
        )
    return rows.drop(pl.col(name) >= pl.col("time"), f"time is not after {name}")


def _choose_cutoff(data: Data, rows: Rows, options: Options) -> tuple[float | None, str]:
    """Return the cut-off and its source: the lock, the options or the internal cohorts' median."""
    if data.lock and data.lock.risk:
        if options.cutoff is not None:
            raise CaselockError("The lock has a cut-off of its own.\nLeave out cutoff.")
        return data.lock.risk.threshold, "as locked"
    if options.cutoff is None and "score" in rows and (internal := rows.list_cohorts(internal=True)):
        return find_testing_threshold(
            rows.select_cohorts(internal)["score"], 0.5
        ), f"the median of {join_names(internal)}"
    return options.cutoff, "as given"


KIND = Kind(Options, run_survival, build_page, outcome="time", describes_cohorts=True)
