"""Intraclass correlations, in the forms and with the intervals of McGraw and Wong (1996)."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import fdtri

from caselock.errors import CaselockError
from caselock.schemas.agreement import Icc
from caselock.schemas.estimates import Estimate
from caselock.stats.arrays import Floats
from caselock.stats.wald import build_wald_estimate

_ZERO_TOLERANCE = 1e-12  # of the ratings' variance
_TOO_FEW = Estimate(estimate=None, note="Too few cases have ratings from the same readers.")
_NO_CASE_VARIANCE = Estimate(
    estimate=None, note="The cases' mean ratings are all the same, so there is no correlation."
)


def icc(ratings: ArrayLike, confidence: float = 0.95) -> Icc:
    """Compute each form of the ICC from `ratings[case, rater]`, in which NaN marks a missing rating.

    Raises:
        CaselockError: `ratings` is not a matrix with two or more raters, or has an infinite value.
    """
    table = np.asarray(ratings, np.float64)
    if table.ndim != 2 or table.shape[1] < 2 or np.isinf(table).any():
        raise CaselockError("An ICC needs a row for each case, and a column for each of two or more raters.")
    table = table[~np.isnan(table).all(1)]
    if table.size and (standard_deviation := np.nanstd(table)):
        table = (table - np.nanmean(table)) / standard_deviation  # so that "no variation" has one scale
    complete = table[~np.isnan(table).any(1)]
    tail = (1 + confidence) / 2
    agreement, consistency = _compute_two_way(table, tail)
    return Icc(
        agreement=agreement,
        consistency=consistency,
        one_way=_compute_one_way(table, tail),
        agreement_of_mean=_apply_spearman_brown(agreement, table.shape[1]),
        consistency_of_mean=_apply_spearman_brown(consistency, table.shape[1]),
        complete_cases=len(complete),
        complete_case_agreement=_compute_two_way(complete, tail)[0],
    )


def _compute_one_way(table: Floats, tail: float) -> Estimate:
    raters = (~np.isnan(table)).sum(1)
    if (raters > 1).sum() < 3:
        return _TOO_FEW
    cases, total = len(table), raters.sum()
    means = np.nanmean(table, 1)
    between = raters @ (means - np.nanmean(table)) ** 2 / (cases - 1)
    within = np.nansum((table - means[:, None]) ** 2) / (total - cases)
    effective_raters = (total - raters @ raters / total) / (cases - 1)
    return _estimate_from_f_ratio(between, within, effective_raters, cases - 1, total - cases, tail)


def _compute_two_way(table: Floats, tail: float) -> tuple[Estimate, Estimate]:
    """With gaps, cases and raters are each adjusted for the other (Henderson's third method).

    `k` and `n` are then the effective numbers of raters and of cases, and the intervals are approximate.
    """
    table = table[(~np.isnan(table)).sum(1) > 1]
    if len(table) < 3:
        return _TOO_FEW, _TOO_FEW
    table = table[:, ~np.isnan(table).all(0)]
    rated = ~np.isnan(table)
    within_cases = np.nan_to_num(table - np.nanmean(table, 1, keepdims=True))
    information = np.diag(rated.sum(0)) - (rated / rated.sum(1, keepdims=True)).T @ rated
    rater_effects, _, df_raters, _ = np.linalg.lstsq(information, within_cases.sum(0), rcond=1e-10)
    df_error = rated.sum() - len(table) - df_raters
    df_cases = rated.sum() - table.shape[1] - df_error
    if min(df_error, df_cases) < 2:
        return _TOO_FEW, _TOO_FEW
    ss_raters = max(rater_effects @ within_cases.sum(0), 0)
    ss_error = max((within_cases**2).sum() - ss_raters, 0)
    ss_cases = np.nansum((table - np.nanmean(table, 0)) ** 2) - ss_error
    cases, raters, error = ss_cases / df_cases, ss_raters / df_raters, ss_error / df_error
    k, n = (df_cases + df_error) / df_cases, (df_raters + df_error) / df_raters

    consistency = _estimate_from_f_ratio(cases, error, k, df_cases, df_error, tail)
    if consistency.estimate is None or raters + error < _ZERO_TOLERANCE:
        return consistency, consistency

    def compute_agreement(between: float) -> float:
        return float(n * (between - error) / (n * between + k * raters + (k * n - k - n) * error))

    value = compute_agreement(cases)
    a, b = k * value * raters, (n * (1 - value) + k * value * (n - 1)) * error
    df = (a + b) ** 2 / (a**2 / df_raters + b**2 / df_error)
    if not df > 0.5:  # Satterthwaite's approximation breaks down for a clearly negative correlation
        return Estimate(estimate=value, note="The raters disagree too much for an interval."), consistency
    lower, upper = (
        compute_agreement(cases / fdtri(df_cases, df, tail)),
        compute_agreement(cases * fdtri(df, df_cases, tail)),
    )
    return Estimate(estimate=value, lower=lower, upper=upper), consistency


def _estimate_from_f_ratio(
    between: float, within: float, k: float, df1: int, df2: int, tail: float
) -> Estimate:
    if between < _ZERO_TOLERANCE:
        return _NO_CASE_VARIANCE
    if within < _ZERO_TOLERANCE:
        return build_wald_estimate(1.0, 0.0)
    ratio = between / within
    ratios = ratio, ratio / fdtri(df1, df2, tail), ratio * fdtri(df2, df1, tail)
    value, lower, upper = ((f - 1) / (f + k - 1) for f in ratios)
    return Estimate(estimate=value, lower=lower, upper=upper)


def _apply_spearman_brown(single: Estimate, raters: int) -> Estimate:
    """Return the ICC of the mean of `raters` ratings. It is undefined below -1 / (raters - 1)."""

    def transform_value(value: float | None) -> float | None:
        if value is None or 1 + (raters - 1) * value < 1e-9:
            return None
        return raters * value / (1 + (raters - 1) * value)

    value = transform_value(single.estimate)
    note = single.note or (None if value is not None else "The raters disagree more than chance would.")
    return Estimate(
        estimate=value, lower=transform_value(single.lower), upper=transform_value(single.upper), note=note
    )
