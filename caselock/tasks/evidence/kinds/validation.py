"""The validation report: discrimination, calibration and fixed thresholds, by cohort and site."""

from dataclasses import replace
from typing import Any

import polars as pl
from numpy.typing import NDArray
from pydantic import Field as Setting

from caselock.reports.evidence.validation import build_page
from caselock.schemas.evidence.validation import Validation
from caselock.stats import validate
from caselock.tasks.evidence.kinds import Kind
from caselock.tasks.evidence.rows import COHORT, INTERNAL, PATIENT, Data, Field, Rows
from caselock.tasks.evidence.scores import ScoredRows, ThresholdOptions, find_thresholds, read_scored_rows

SITE_FIELD = Field("site", "category", gaps=True, optional=True)
_SITE_NAMES = ("site", "centre", "center")
_MAX_SITES = 60


class Options(ThresholdOptions):
    """The options of `analyze validation` and `report validation`."""

    bootstraps: int | None = Setting(None, ge=0)
    seed: int = Setting(0, ge=0)


def run_validation(data: Data, options: Options) -> tuple[Validation, Rows]:
    """Read scores, outcomes and sites from `data`, and analyse them with `validate_rows`."""
    return validate_rows(
        data, read_scored_rows(data, [replace(SITE_FIELD, name=name) for name in _SITE_NAMES]), options
    )


def validate_rows(data: Data, scored: ScoredRows, options: Options) -> tuple[Validation, Rows]:
    """Validate `scored` at the thresholds that `options` select, and return the result with the rows used."""
    thresholds, remarks = find_thresholds(data, scored, options)
    unscored, rows = scored.flag_unscored(scored.rows.select_cohorts(options.cohort).add_remarks(*remarks))
    site = next((name for name in _SITE_NAMES if name in rows), None)
    result = validate(
        scored.get_scores(rows),
        rows["truth"],
        rows[PATIENT],
        cohorts=rows.get(COHORT),
        internal=rows.list_cohorts(internal=True),
        sites=_group_sites(rows, site, data.min_group_size) if site else None,
        thresholds=thresholds,
        resamples=options.bootstraps,
        seed=options.seed,
        unscored=unscored,
    )
    return result, rows


def _group_sites(rows: Rows, column: str, min_group_size: int) -> NDArray[Any]:
    """Merge small sites. Only pooled cases are reported by site, so only they count towards its size."""
    pooled = ~pl.col(INTERNAL) | pl.col(INTERNAL).all()
    frame = rows.frame.with_columns(site=pl.when(pooled).then(pl.col(column).fill_null("not given")))
    return (
        replace(rows, frame=frame)
        .merge_small_groups("site", min_group_size, _MAX_SITES)
        .fill_null("internal")
        .to_numpy()
    )


KIND = Kind(Options, run_validation, build_page, describes_cohorts=True)
