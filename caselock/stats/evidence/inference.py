"""Intervals, tests and adjustments that several analyses share."""

import math
from collections.abc import Sequence

import numpy as np
import scipy

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.association import ChiSquare
from caselock.stats.wald import build_wald_estimate


def compute_logit_interval(value: float, variance: float, df: float, confidence: float = 0.95) -> Estimate:
    """Return a t interval on the logit scale, for a `value` from 0 to 1 with this `variance` and `df`."""
    if not 0 < value < 1 or df < 1:
        return build_wald_estimate(value, 0)
    log_odds, logit_variance = scipy.special.logit(value), variance / (value * (1 - value)) ** 2
    result = build_wald_estimate(log_odds, logit_variance, df, confidence, transform=scipy.special.expit)
    return result.model_copy(update={"estimate": value, "se": result.se and float(np.sqrt(variance))})


def exponentiate_coefficient(coefficient: float, se: float, per: float = 1.0) -> Estimate:
    """Return the odds or hazard ratio for `per` units, with Wald's interval and test from `se`."""
    result = build_wald_estimate(
        coefficient / se, 1, null=0, transform=lambda z: compute_finite_exp(z * se * per)
    )
    return result.model_copy(update={"se": float(se * per)})


def compute_finite_exp(value: float) -> float:
    """Return exp(`value`), clipped so that a ratio per unit of a tiny-valued column stays finite."""
    return math.exp(min(max(value, -700), 700))


def compute_chi_square_test(statistic: float, df: int) -> ChiSquare:
    """Return the chi-square test of `statistic` on `df` degrees of freedom. With none, p is 1."""
    statistic = max(statistic, 0.0)
    return ChiSquare(chi_square=statistic, df=df, p_value=scipy.special.chdtrc(df, statistic) if df else 1)


def adjust_holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Return Holm's (1979) adjustment of `p_values`. None marks a test that was not run, and stays."""
    sorted_tests = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    running_maximum = 0.0
    for rank, (p, index) in enumerate(sorted_tests):
        adjusted[index] = running_maximum = min(1.0, max(running_maximum, (len(sorted_tests) - rank) * p))
    return adjusted
