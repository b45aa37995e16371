"""The prioritization report: which patients to test first."""

from dataclasses import replace

from pydantic import Field as Setting

from caselock.reports.evidence.prioritization import build_page
from caselock.schemas.evidence.prioritization import Prioritization
from caselock.schemas.targets import Share
from caselock.stats import prioritize
from caselock.stats.evidence.prioritization import DEFAULT_RATES
from caselock.tasks.evidence.kinds import Kind
from caselock.tasks.evidence.rows import INTERNAL, CommonOptions, Data, Field, Rows, build_variable_fields


class Options(CommonOptions):
    """The options of `analyze prioritization` and `report prioritization`."""

    clinical: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    rate: tuple[Share, ...] = Setting(DEFAULT_RATES, min_length=1)
    threshold: float | None = None
    seed: int = Setting(0, ge=0)


def run_prioritization(data: Data, options: Options) -> tuple[Prioritization, Rows]:
    """Fit rankings and choose thresholds on the internal cohorts, and apply the thresholds to the others.

    Returns:
        The result, and the rows used.
    """
    clinical = build_variable_fields(options.clinical, options.categorical)
    score = Field("score", "number", optional=bool(clinical))
    rows = (
        data.read([score, Field("truth", "label"), *clinical])
        .select_cohorts(options.cohort)
        .keep_first_per_patient()
    )
    internal = rows.list_cohorts(internal=True)
    is_fitted = rows.frame[INTERNAL] | (not internal)
    for name in options.clinical:
        rows = rows.drop(rows.frame[name].is_null() & is_fitted, f"{name} is missing")
        is_fitted = rows.frame[INTERNAL] | (not internal)

    fitted_rows = replace(rows, frame=rows.frame.filter(is_fitted))
    external_rows = {
        name: rows.select_cohorts([name])
        for name in rows.list_cohorts(internal=False)
        if internal and "score" in rows
    }
    locked_threshold = data.lock.testing.threshold if data.lock and data.lock.testing else None
    result = prioritize(
        fitted_rows.get("score"),
        fitted_rows["truth"],
        {name: fitted_rows[name] for name in options.clinical},
        rates=options.rate,
        threshold=locked_threshold if options.threshold is None else options.threshold,
        external={
            name: (cohort_rows["score"], cohort_rows["truth"]) for name, cohort_rows in external_rows.items()
        },
        seed=options.seed,
    )
    if "score" not in rows:
        return result, fitted_rows.add_remarks(
            "There is no score column, so only the clinical ranking is shown."
        )
    return result, rows


KIND = Kind(Options, run_prioritization, build_page)
