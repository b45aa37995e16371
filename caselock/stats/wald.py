"""Intervals and tests from an estimate and its standard error."""

import math
from collections.abc import Callable

import scipy

from caselock.schemas.estimates import Estimate
from caselock.stats.normal import compute_two_sided_p, compute_two_sided_z

_NO_VARIATION = "The data show no variation, so there is no interval or test."
NEGLIGIBLE_VARIANCE = 1e-20
"""The largest rounding error expected in a variance that is exactly zero."""


def build_wald_estimate(
    estimate: float,
    variance: float,
    df: float = math.inf,
    confidence: float = 0.95,
    null: float | None = None,
    within: tuple[float, float] = (-math.inf, math.inf),
    transform: Callable[[float], float] = float,
) -> Estimate:
    """Build a t interval, and optionally a test, from `estimate` and its `variance`.

    Args:
        estimate: The point estimate, before `transform`.
        variance: Its variance. If it is not positive, the result has a note and no interval.
        df: The degrees of freedom; infinity gives a normal interval.
        confidence: The level of the interval.
        null: The value to test, two-sided.
        within: The limits to which the interval is clipped.
        transform: An increasing function, such as exp, applied to the estimate and limits but not to `se`.
    """
    if not variance > NEGLIGIBLE_VARIANCE:
        note = _NO_VARIATION
        if variance < -NEGLIGIBLE_VARIANCE:
            note = "The estimated variance is negative, as happens with few readers or cases: no interval."
        return Estimate(estimate=transform(estimate), note=note)
    se = math.sqrt(variance)
    distance = abs(estimate - (null or 0)) / se
    if math.isinf(df):
        half_width, p_value = compute_two_sided_z(confidence) * se, compute_two_sided_p(distance)
    else:
        half_width = scipy.special.stdtrit(df, (1 + confidence) / 2) * se
        p_value = 2 * scipy.special.stdtr(df, -distance)
    return Estimate(
        estimate=transform(estimate),
        lower=transform(max(estimate - half_width, within[0])),
        upper=transform(min(estimate + half_width, within[1])),
        se=se,
        df=df if math.isfinite(df) else None,
        p_value=None if null is None else p_value,
    )
