"""Odds and hazard ratios of a fitted regression: for its terms, and within the levels of an interaction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import scipy

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.association import ChiSquare, ConditionalRatio, Interaction
from caselock.stats.arrays import Floats
from caselock.stats.evidence.design import Design
from caselock.stats.evidence.inference import (
    compute_chi_square_test,
    compute_finite_exp,
    exponentiate_coefficient,
)
from caselock.stats.normal import compute_two_sided_z

NO_RATIO = Estimate(estimate=None, note="The data give no finite ratio, as when one side has no events.")
_DIVERGENT_SE = 100.0
"""A standard error, per standard deviation, that only a coefficient without a finite maximum has."""


class RatioFit(Protocol):
    """A regression whose coefficients are log ratios. A column's test agrees with its interval."""

    def get_coefficient(self, column: int) -> float | None:
        """Return the coefficient per unit of the feature with index `column`, or None if it diverges."""

    def estimate_ratio(self, weights: Floats) -> Estimate:
        """Return the ratio for a change of `weights` in the features."""

    def run_joint_test(self, columns: Sequence[int]) -> ChiSquare | None:
        """Test that the coefficients with indices `columns` are all 0. Return None if one diverges."""


@dataclass(frozen=True)
class WaldFit:
    """Implements `RatioFit` with Wald's intervals and tests. The coefficients are per `scale` units."""

    coefficients: Floats
    scale: Floats
    covariance: Floats
    inverse_information: Floats
    """It detects divergence, under which a robust `covariance` is deceptively small."""

    def get_coefficient(self, column: int) -> float | None:
        """Return the coefficient per unit of the feature with index `column`, or None if it diverges."""
        is_finite = self._is_finite(np.eye(self.scale.size)[column])
        return float(self.coefficients[column] / self.scale[column]) if is_finite else None

    def estimate_ratio(self, weights: Floats) -> Estimate:
        """Return the ratio for a change of `weights` in the features."""
        length = float(np.linalg.norm(weights / self.scale))
        direction = weights / self.scale / length
        if not self._is_finite(direction):
            return NO_RATIO
        se = math.sqrt(direction @ self.covariance @ direction)
        return exponentiate_coefficient(float(direction @ self.coefficients), se, length)

    def run_joint_test(self, columns: Sequence[int]) -> ChiSquare | None:
        """Test that the coefficients with indices `columns` are all 0. Return None if one diverges."""
        if any(self.get_coefficient(column) is None for column in columns):
            return None
        return run_wald_test(self.coefficients, self.covariance, columns)

    def _is_finite(self, direction: Floats) -> bool:
        is_identified = direction @ self.inverse_information @ direction < _DIVERGENT_SE**2
        return bool(is_identified and direction @ self.covariance @ direction > 0)


def run_wald_test(coefficients: Floats, covariance: Floats, columns: Sequence[int]) -> ChiSquare:
    """Return Wald's test that the `coefficients` with indices `columns` are all 0."""
    values = coefficients[list(columns)]
    inverse = np.linalg.pinv(covariance[np.ix_(columns, columns)], hermitian=True)
    return compute_chi_square_test(float(values @ inverse @ values), len(columns))


def estimate_profile_ratio(
    compute_likelihood_ratio: Callable[[float], float], coefficient: float, se: float, per: float
) -> Estimate:
    """Return exp(`coefficient` * `per`) with the profile-likelihood interval and the test that it inverts.

    Args:
        compute_likelihood_ratio: The likelihood-ratio statistic for a fixed value of the coefficient.
        coefficient: The coefficient at the maximum.
        se: Its standard error, which sets the step of the search.
        per: The change in the feature that the ratio refers to.
    """
    z = compute_two_sided_z(0.95)

    def find_limit(step: float) -> float:
        # The root of the statistic is almost linear, so regula falsi converges in a few fits.
        def compute_excess(value: float) -> float:
            return math.sqrt(max(compute_likelihood_ratio(value), 0)) - z

        inside, inside_excess, outside = coefficient, -z, coefficient + step
        while (outside_excess := compute_excess(outside)) < 0:
            inside, inside_excess, outside = outside, outside_excess, outside + step
        for _ in range(100):
            limit = inside + (outside - inside) * inside_excess / (inside_excess - outside_excess)
            if abs(excess := compute_excess(limit)) < 1e-6:
                break
            if excess < 0:
                inside, inside_excess = limit, excess
            else:
                outside, outside_excess = limit, excess
        return compute_finite_exp(limit * per)

    return Estimate(
        estimate=compute_finite_exp(coefficient * per),
        lower=find_limit(-2 * se),
        upper=find_limit(2 * se),
        se=se * per,
        p_value=scipy.special.chdtrc(1, max(compute_likelihood_ratio(0), 0)),
    )


def describe_fit(design: Design, fit: RatioFit, ratio_field: str) -> dict[str, Any]:
    """Return the fields `terms`, `joint_tests` and `interactions` of a model's result.

    `ratio_field` is the name of a term's ratio, such as "odds_ratio".
    """
    tests = {variable: fit.run_joint_test(columns) for variable, columns in design.group_columns().items()}
    return {
        "terms": [
            {
                **design.describe_column(column),
                "coefficient": fit.get_coefficient(column),
                ratio_field: fit.estimate_ratio(weights),
            }
            for column, weights in enumerate(np.eye(len(design.terms)))
        ],
        "joint_tests": {variable: test for variable, test in tests.items() if test},
        "interactions": [
            Interaction(
                variable=contrasts.variable,
                modifier=contrasts.modifier,
                test=tests.get(contrasts.name),
                ratios=[
                    ConditionalRatio(
                        **design.describe_column(column),
                        coefficient=math.log(ratio.estimate) if ratio.estimate else None,
                        modifier_value=value,
                        ratio=ratio,
                    )
                    for column, value, weights in contrasts.weights
                    for ratio in [NO_RATIO if weights is None else fit.estimate_ratio(weights)]
                ],
            )
            for contrasts in design.interactions
        ],
    }
