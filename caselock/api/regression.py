"""The regression analyses of a table: logistic association and survival."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict, Unpack

from caselock.api.arguments import Data, LabelSpellings, Names, Numbers, expand_keywords
from caselock.api.evidence import AnalysisOptions, analyze
from caselock.api.result import Result


class FormulaOptions(TypedDict, total=False):
    """The covariates of a regression, and how they enter it.

    Attributes:
        adjust: The covariates.
        categorical: The variables whose numbers are categories.
        reference: A category's reference level, such as {"grade": 1}. Default: its most frequent level.
        per: The change in a number that its ratio refers to, such as {"age": 10}. Default: 1.
        interaction: "COLUMN:MODIFIER" lets the effect of one variable depend on another.
        strata: Compare patients only within one value of this column, such as a site or a matched set.
        seed: The seed for resampling and folds. Default: 0.
    """

    adjust: Names | None
    categorical: Names | None
    reference: Mapping[str, str | int] | Names | None
    per: Mapping[str, float] | Names | None
    interaction: Names | None
    strata: str | None
    seed: int | None


class RegressionOptions(FormulaOptions, AnalysisOptions, total=False):
    """The options of a regression on a table."""


@expand_keywords(RegressionOptions)
def analyze_association(
    data: Data, *, correlate: Names | None = None, **options: Unpack[RegressionOptions]
) -> Result:
    """Fit a logistic regression, and estimate what any score adds to it and is correlated with.

    Args:
        data: A path or a frame with `truth` and the variables. `score`, `patient_id` and `cohort` are
            optional.
        correlate: The measurements to correlate with the score.
        **options: See `RegressionOptions`.

    Returns:
        The correlations and the regression. The main table has a row for each odds ratio and correlation.

    Raises:
        CaselockError: An option is invalid, or `data` does not allow the analysis.
    """
    return analyze("association", data, correlate=correlate, **options)


@expand_keywords(RegressionOptions)
def analyze_survival(
    data: Data,
    *,
    group: Names | None = None,
    competing_event: LabelSpellings | None = None,
    entry: str | None = None,
    horizon: float | None = None,
    at: Numbers | None = None,
    cutoff: float | None = None,
    time_unit: str | None = None,
    bootstraps: int | None = None,
    **options: Unpack[RegressionOptions],
) -> Result:
    """Estimate Kaplan-Meier curves, Cox regressions, competing risks and any risk score's C-index.

    Args:
        data: A path or a frame with `time` and `event`. `group`, `patient_id`, `cohort` and `score`, where a
            higher score is a higher risk, are optional.
        group: The columns by whose values to compare curves. Default: "group", if there is one.
        competing_event: The codes in `event` of a competing event. They add cumulative incidence, Gray's test
            and Fine-Gray models.
        entry: The column of the times at which patients came under observation, from the origin of `time`.
        horizon: The time whose incidence or survival the report leads with, in the unit of `time`.
        at: The times at which to tabulate the curves. Default: whole years or months.
        cutoff: The lowest high-risk score. Default: the median of the internal cohorts.
        time_unit: The unit of `time`: "days", "weeks", "months" or "years".
        bootstraps: The number of resamples for the C-index. Default: 5,000, or the infinitesimal jackknife
            above 20,000 patients.
        **options: See `RegressionOptions`.

    Returns:
        The curves, the hazard ratios, and any `competing_risks` and `c_index`. The main table has a row for
        each term of each model.

    Raises:
        CaselockError: An option is invalid, or `data` does not allow the analysis.
    """
    return analyze(
        "survival",
        data,
        group=group,
        competing_event=competing_event,
        entry=entry,
        horizon=horizon,
        at=at,
        cutoff=cutoff,
        time_unit=time_unit,
        bootstraps=bootstraps,
        **options,
    )
