"""Logistic regression conditional on each stratum's number of positives.

An intercept for each stratum would bias the odds ratios when strata are small: in matched pairs it squares
them. The exact conditional likelihood divides by the probability that independent outcomes have the observed
sum. That probability is computed by Fourier inversion, in linear time for strata of any size.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from caselock.errors import CaselockError
from caselock.schemas.estimates import Estimate
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.evidence.design import Design
from caselock.stats.evidence.newton import Derivatives, find_maximum
from caselock.stats.evidence.ratios import NO_RATIO, WaldFit, estimate_profile_ratio

_MAX_FREQUENCY, _PERIOD_IN_SD = 16, 11
"""With these, aliasing and the omitted frequencies each contribute less than 1e-12."""


class ConditionalLikelihood:
    """The conditional likelihood of a `matrix` of standardised covariates.

    Raises:
        CaselockError: No value of `strata` has both classes of `truth`.
    """

    def __init__(self, matrix: Floats, truth: Flags, strata: Ints) -> None:
        positives, sizes = np.bincount(strata, truth), np.bincount(strata)
        is_informative = (positives > 0) & (positives < sizes)
        if not is_informative.any():
            raise CaselockError("No stratum has both a positive and a negative patient.\nUse larger strata.")
        rows = np.argsort(strata, kind="stable")
        rows = rows[is_informative[strata[rows]]]
        self._matrix, self._truth = matrix[rows], truth[rows]
        self._positives, self._sizes = positives[is_informative], sizes[is_informative]
        self._starts = self._sizes.cumsum() - self._sizes
        # This shift leaves the likelihood unchanged, and makes a column that is constant within strata 0.
        self._matrix = self._matrix - self._repeat_by_stratum(self._matrix[self._starts])

    def evaluate_likelihood(self, coefficients: Floats) -> Derivatives:
        """Return the log likelihood, its gradient and the information at `coefficients`."""
        matrix, truth = self._matrix, self._truth
        linear = self._add_intercepts(matrix @ coefficients)
        probability = scipy.special.expit(linear)
        sd = np.sqrt(np.add.reduceat(probability * (1 - probability), self._starts))
        period = np.maximum(2 * _MAX_FREQUENCY + 1, np.ceil(_PERIOD_IN_SD * sd))
        transforms = []
        for frequency in range(_MAX_FREQUENCY + 1):
            angle = 2 * math.pi * frequency / period
            positive_term = probability * self._repeat_by_stratum(np.exp(1j * angle))
            factor = 1 - probability + positive_term
            weight = np.multiply.reduceat(factor, self._starts) * np.exp(-1j * angle * self._positives)
            # A negative frequency contributes the complex conjugate.
            transforms.append((weight * (2 if frequency else 1) / period, positive_term / factor))
        sum_probability = sum(weight.real for weight, _ in transforms)

        mean, information = np.zeros((self._starts.size, matrix.shape[1])), np.zeros((matrix.shape[1],) * 2)
        row_variance = np.zeros(truth.size)
        centre = np.add.reduceat(matrix * probability[:, None], self._starts)
        for weight, tilted in transforms:
            posterior = weight / sum_probability
            sums = np.add.reduceat(matrix * tilted[:, None], self._starts) - centre
            mean += (sums * posterior[:, None]).real
            information += ((sums.T * posterior) @ sums).real
            row_variance += (self._repeat_by_stratum(posterior) * tilted * (1 - tilted)).real
        unconditional = scipy.special.log_expit(np.where(truth, linear, -linear)).sum()
        return (
            float(unconditional - np.log(sum_probability).sum()),
            truth @ matrix - (centre + mean).sum(axis=0),
            information + (matrix.T * row_variance) @ matrix - mean.T @ mean,
        )

    def _repeat_by_stratum(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.repeat(values, self._sizes, axis=0)

    def _add_intercepts(self, linear: Floats) -> Floats:
        """Shift each stratum so that its expected number of positives is near the observed one."""
        log_odds = scipy.special.logit(self._positives / self._sizes)
        low = log_odds - np.maximum.reduceat(linear, self._starts)
        high = log_odds - np.minimum.reduceat(linear, self._starts)
        for _ in range(100):
            shifted = linear + self._repeat_by_stratum(middle := (low + high) / 2)
            excess = np.add.reduceat(scipy.special.expit(shifted), self._starts) - self._positives
            if np.abs(excess).max() < 0.25:
                break
            low, high = np.where(excess > 0, low, middle), np.where(excess > 0, middle, high)
        return np.asarray(shifted)


@dataclass(frozen=True)
class ConditionalFit(WaldFit):
    """A fitted conditional logistic regression."""

    likelihood: ConditionalLikelihood
    log_likelihood: float
    penalised = False

    def compute_likelihood_ratio(self, column: int, fixed_value: float = 0.0) -> float:
        """Return the likelihood-ratio statistic for a standardised coefficient fixed at `fixed_value`."""
        start = self.coefficients.copy()
        start[column] = fixed_value
        return 2 * (self.log_likelihood - find_maximum(self.likelihood.evaluate_likelihood, start, column)[2])

    def estimate_profile_ratio(self, column: int, per: float) -> Estimate:
        """Return the odds ratio for `per` units of a feature, with the profile likelihood's interval."""
        if self.get_coefficient(column) is None:
            return NO_RATIO
        return estimate_profile_ratio(
            lambda value: self.compute_likelihood_ratio(column, value),
            self.coefficients[column],
            math.sqrt(self.covariance[column, column]),
            per / self.scale[column],
        )


def fit_conditional_logistic(design: Design, truth: Flags, strata: Ints) -> ConditionalFit:
    """Regress `truth` on `design` within `strata`, as R's `clogit` does with its exact method.

    Raises:
        CaselockError: No stratum has both classes.
    """
    matrix, scale = design.standardise_matrix()
    likelihood = ConditionalLikelihood(matrix, truth, strata)
    coefficients, covariance, log_likelihood = find_maximum(
        likelihood.evaluate_likelihood, np.zeros(scale.size)
    )
    return ConditionalFit(coefficients, scale, covariance, covariance, likelihood, log_likelihood)
