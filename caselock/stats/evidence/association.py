"""Correlations of a score with other measurements, and its adjusted association with the outcome."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import scipy
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.association import (
    Association,
    Confounder,
    Correlation,
    MedianSplit,
    TrendBin,
)
from caselock.stats.arrays import Flags, Floats, as_scores
from caselock.stats.evidence import logistic
from caselock.stats.evidence.calibration import bin_scores, compute_reliability_bins
from caselock.stats.evidence.covariates import (
    Covariates,
    find_known_values,
    is_numeric,
    select_complete_cases,
)
from caselock.stats.evidence.design import Formula, build_design
from caselock.stats.evidence.inference import compute_finite_exp
from caselock.stats.evidence.odds_models import Outcome, assess_score
from caselock.stats.evidence.ranks import compute_midranks
from caselock.stats.wald import build_wald_estimate

CONFOUNDING_CHANGE = 0.1


def associate(
    scores: ArrayLike | None,
    truth: ArrayLike | None = None,
    *,
    correlate: Covariates | None = None,
    adjust: Covariates | None = None,
    reference: Mapping[str, str] | None = None,
    per: Mapping[str, float] | None = None,
    interactions: Sequence[tuple[str, str]] = (),
    strata: ArrayLike | None = None,
    seed: int = 0,
) -> Association:
    """Regress the outcome on a score and covariates, and correlate the score with measurements.

    One row is one patient. Each part uses the patients who have its values, and counts the others. Without
    strata or an interaction of the score, the score is also split at its median, as in PROACTING.

    Args:
        scores: One finite score for each patient, or None to regress on `adjust` alone.
        truth: The outcomes as 0 or 1, with NaN or None where missing. None skips the regressions.
        correlate: Numeric measurements by name, each of which gets Spearman's correlation with the score.
        adjust: The covariates of the logistic regressions, by name.
        reference: The reference level of a covariate, by name. Default: its most frequent level.
        per: The change that a numeric variable's odds ratio refers to, by name, such as {"age": 10}.
        interactions: Pairs of a variable and its modifier, each a key of `adjust` or "score".
        strata: Each patient's stratum or matched set. The regressions are then conditional.
        seed: The seed of the cross-validation folds.

    Returns:
        The correlations, the binned trend and the regressions.

    Raises:
        CaselockError: A column has the wrong length, a measurement holds text, the complete cases have one
            class or a constant score, or an option names an unknown variable or level.
    """
    values = None if scores is None else as_scores(scores)
    if values is None and (correlate or truth is None or not adjust):
        raise CaselockError(
            "There is no score, so there are no correlations, and a regression needs truth and a covariate.\n"
            "Name the score with --column score=NAME, or give only --adjust."
        )
    size = np.asarray(truth).size if values is None else values.size
    variables = {**({} if values is None else {"score": values}), **(adjust or {})}
    formula = Formula(reference or {}, per or {}, interactions)
    formula.check_names(variables)
    correlations = [
        _correlate_measurement(name, values, measurement)
        for name, measurement in (correlate or {}).items()
        if values is not None
    ]
    trend, univariable, multivariable, split, notes = [], [], None, None, list[str]()
    if truth is not None:
        outcome = Outcome.from_arrays(truth, strata, size)
        regression = outcome.fit_regression(variables, formula)
        if regression is None or (values is not None and not np.ptp(values[regression.included])):
            included = outcome.is_known & select_complete_cases(variables, size)[1]
            raise CaselockError(
                f"Of the {included.sum():,} patients with every value, {outcome.positive[included].sum():,} "
                "are "
                "positive.\nA regression needs both classes, and a score or covariate that varies."
            )
        multivariable, positive = regression.summarise_model(), outcome.positive[regression.included]
        if len(variables) > 1:
            fits = (outcome.fit_regression({name: column}, formula) for name, column in variables.items())
            univariable = [fit.summarise_model() for fit in fits if fit]
        if values is not None:
            known = outcome.is_known
            trend = compute_reliability_bins(values[known], outcome.positive[known], np.arange(known.sum()))
            multivariable = assess_score(regression, multivariable, positive, seed)
            if strata is None and not formula.has_interaction("score"):
                covariates = {name: regression.columns[name] for name in adjust or {}}
                split = _fit_median_split(values[regression.included], positive, covariates, formula)
        event_count = int(min(positive.sum(), (~positive).sum()))
        notes = [*regression.design.notes, *regression.design.warn_if_few_events(event_count)]
    means = [score_bin.mean_score for score_bin in trend]
    observed_fractions = [score_bin.observed.estimate for score_bin in trend]
    return Association(
        cases=size,
        correlations=correlations,
        trend=trend,
        trend_pearson=np.corrcoef(means, observed_fractions)[0, 1]
        if len(trend) > 2 and np.ptp(observed_fractions)
        else None,
        logistic=multivariable,
        univariable=univariable,
        stratified=strata is not None,
        median_split=split,
        notes=notes,
    )


def compute_spearman(first: Floats, second: Floats) -> Estimate:
    """Return Spearman's correlation of `first` and `second`, with the usual t test and its inversion.

    The t statistic is sinh(atanh(rho)) * sqrt(n - 2). The interval holds each correlation that the same test
    accepts on Fisher's scale, with Bonett and Wright's (2000) variance factor at that correlation.
    """
    df = first.size - 2
    if df < 2 or not np.ptp(first) or not np.ptp(second):
        return Estimate(estimate=None, note="A correlation needs four patients, and values that vary.")
    rho = float(np.corrcoef(compute_midranks(first), compute_midranks(second))[0, 1])
    if abs(rho) > 1 - 1e-12:
        return Estimate(estimate=round(rho), note="The two orders match exactly, so there is no interval.")
    critical_values, limits = scipy.special.stdtrit(df, [0.025, 0.975]), np.zeros(2)
    for _ in range(40):  # a contraction, by a factor below 0.4
        limits = np.tanh(math.atanh(rho) + np.arcsinh(critical_values * np.sqrt((1 + limits**2 / 2) / df)))
    p_value = build_wald_estimate(rho, (1 - rho**2) / df, df, null=0).p_value
    return Estimate(estimate=rho, lower=limits[0], upper=limits[1], p_value=p_value)


def _correlate_measurement(name: str, scores: Floats, measurement: ArrayLike) -> Correlation:
    column, known = find_known_values(measurement, scores.size, name)
    if not is_numeric(column):
        raise CaselockError(f"{name} holds text, and a correlation needs numbers.\nAdjust for it instead.")
    scores, values = scores[known], column[known].astype(np.float64)
    bins = [
        TrendBin(
            cases=members.sum(),
            mean_score=scores[members].mean(),
            mean=values[members].mean(),
            quartiles=np.quantile(values[members], [0.25, 0.5, 0.75]).tolist(),
        )
        for members in (bin_scores(scores) if scores.size else ())
    ]
    return Correlation(
        variable=name,
        cases=scores.size,
        missing=(~known).sum(),
        spearman=compute_spearman(scores, values),
        bins=bins,
    )


def _fit_median_split(
    scores: Floats, truth: Flags, covariates: Covariates, formula: Formula
) -> MedianSplit | None:
    """Retain each covariate that, added alone, changes the odds ratio by `CONFOUNDING_CHANGE` or more."""
    cutoff = float(np.median(scores))
    high = scores > cutoff
    if not high.any():
        return None

    def fit_with_covariates(names: list[str]) -> logistic.LogisticFit:
        columns = {"score": high, **{name: covariates[name] for name in names}}
        return logistic.fit_logistic(
            build_design(columns, truth.size, Formula(formula.reference)).matrix, truth
        )

    crude, confounders = fit_with_covariates([]), []
    for name in covariates:
        model = fit_with_covariates([name])
        # Penalise both fits or neither, since the penalty alone would change the ratio.
        base = logistic.fit_logistic(high[:, None].astype(np.float64), truth, model.penalised)
        change = compute_finite_exp(model.get_coefficient(0) - base.get_coefficient(0)) - 1
        odds_ratio, is_confounder = (
            compute_finite_exp(model.get_coefficient(0)),
            abs(change) >= CONFOUNDING_CHANGE,
        )
        confounders.append(
            Confounder(variable=name, odds_ratio=odds_ratio, change=change, kept=is_confounder)
        )
    final = fit_with_covariates([confounder.variable for confounder in confounders if confounder.kept])
    return MedianSplit(
        cutoff=cutoff,
        high=high.sum(),
        low=(~high).sum(),
        penalised=crude.penalised or final.penalised,
        crude_odds_ratio=crude.compute_odds_ratio(0),
        confounders=confounders,
        adjusted_odds_ratio=final.compute_odds_ratio(0),
    )
