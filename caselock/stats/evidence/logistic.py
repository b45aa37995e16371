"""Logistic regression for inference, with Firth's penalty where the classes are separated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.association import ChiSquare
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.evidence.inference import (
    compute_chi_square_test,
    exponentiate_coefficient,
)
from caselock.stats.evidence.ratios import estimate_profile_ratio, run_wald_test

_SAFE_STEP, _MAX_STEP = 0.1, 5.0
_MAX_SE_FOR_WALD = 0.25
"""Below this standard error over a term's range, the profile likelihood is almost quadratic."""


@dataclass(frozen=True)
class LogisticFit:
    """A fitted model. The first column of `matrix` is ones, and the others are standardised features."""

    matrix: Floats
    scale: Floats
    truth: Flags
    coefficients: Floats
    log_likelihood: float
    penalised: bool

    @property
    def predictions(self) -> Floats:
        """The fitted log odds of each row."""
        return self.matrix @ self.coefficients

    def get_coefficient(self, column: int) -> float:
        """Return the coefficient per unit of the feature with index `column`."""
        return float(self.coefficients[column + 1] / self.scale[column])

    @cached_property
    def covariance(self) -> Floats:
        """The covariance of the standardised features' coefficients, without the intercept."""
        inverse: Floats = np.linalg.inv(compute_information(self.matrix, self.predictions))
        return inverse[1:, 1:]

    def compute_likelihood_ratio(self, columns: int | Sequence[int], fixed_value: float = 0.0) -> float:
        """Return the likelihood-ratio statistic for standardised coefficients fixed at `fixed_value`."""
        start, fixed_columns = self.coefficients.copy(), np.add(columns, 1)
        start[fixed_columns] = fixed_value
        restricted = maximise_likelihood(self.matrix, self.truth, start, self.penalised, fixed_columns)[1]
        return 2 * (self.log_likelihood - restricted)

    def compute_odds_ratio(self, column: int, per: float = 1.0) -> Estimate:
        """Return the odds ratio for `per` units of the feature with index `column`.

        The interval and test are Wald's, or the profile likelihood's for a penalised fit (Heinze and
        Schemper 2002).
        """
        if self._needs_profile(column):
            return self.estimate_profile_ratio(column, per)
        se = math.sqrt(self.covariance[column, column])
        return exponentiate_coefficient(self.coefficients[column + 1], se, per / self.scale[column])

    def estimate_profile_ratio(self, column: int, per: float) -> Estimate:
        """Return the odds ratio for `per` units of a feature, with the profile likelihood's interval."""
        return estimate_profile_ratio(
            lambda value: self.compute_likelihood_ratio(column, value),
            self.coefficients[column + 1],
            math.sqrt(self.covariance[column, column]),
            per / self.scale[column],
        )

    def estimate_ratio(self, weights: Floats) -> Estimate:
        """Return the odds ratio for a change of `weights` in the features, as `compute_odds_ratio` does."""
        column, *others = np.flatnonzero(weights).tolist()
        if not others:
            return self.compute_odds_ratio(column, weights[column])
        # The same fit, in a basis in which the contrast is the coefficient of `column`.
        direction = np.r_[0, weights / self.scale] / (weights[column] / self.scale[column])
        coefficients = self.coefficients.copy()
        coefficients[column + 1], direction[column + 1] = direction @ self.coefficients, 0
        matrix = self.matrix - np.outer(self.matrix[:, column + 1], direction)
        return replace(self, matrix=matrix, coefficients=coefficients).compute_odds_ratio(
            column, weights[column]
        )

    def run_joint_test(self, columns: Sequence[int]) -> ChiSquare:
        """Test that the coefficients with indices `columns` are all 0, by the method of their intervals."""
        if any(map(self._needs_profile, columns)):
            return compute_chi_square_test(self.compute_likelihood_ratio(columns), len(columns))
        return run_wald_test(self.coefficients[1:], self.covariance, columns)

    def _needs_profile(self, column: int) -> bool:
        se = math.sqrt(self.covariance[column, column])
        return self.penalised and bool(se * np.ptp(self.matrix[:, column + 1]) >= _MAX_SE_FOR_WALD)


def fit_logistic(features: Floats, truth: Flags, penalised: bool = False) -> LogisticFit:
    """Fit by maximum likelihood, or by Firth's (1993) method if `penalised` or if no maximum exists.

    Both classes must occur in `truth`, and `features` must have full rank.
    """
    scale = features.std(axis=0)
    matrix = standardise_features(features, reference=features)
    coefficients, log_likelihood, converged = maximise_likelihood(
        matrix, truth, np.zeros(matrix.shape[1]), penalised
    )
    if converged or penalised:
        return LogisticFit(matrix, scale, truth, coefficients, log_likelihood, penalised)
    return fit_logistic(features, truth, penalised=True)


def compute_information(matrix: Floats, predictions: Floats, weights: Floats | float = 1.0) -> Floats:
    """Return the Fisher information of `matrix` at the log odds `predictions`, with row `weights`."""
    probabilities = scipy.special.expit(predictions)
    product: Floats = (matrix.T * (weights * probabilities * (1 - probabilities))) @ matrix
    return product


def maximise_likelihood(
    matrix: Floats,
    truth: Flags,
    start: Floats,
    firth: bool = False,
    fixed_column: int | Ints | None = None,
) -> tuple[Floats, float, bool]:
    """Maximise the logistic log likelihood by Newton's method with step halving.

    Args:
        matrix: The design matrix, with the intercept in its first column.
        truth: The outcome of each row.
        start: The initial coefficients.
        firth: Add Firth's penalty.
        fixed_column: The index, or indices, of the coefficients that keep their initial value.

    Returns:
        The coefficients, the objective at them, and whether the iteration converged.
    """
    free = ~np.isin(np.arange(start.size), -1 if fixed_column is None else fixed_column)
    sign = np.where(truth, 1.0, -1.0)

    def compute_objective(coefficients: Floats) -> float:
        predictions = matrix @ coefficients
        penalty = np.linalg.slogdet(compute_information(matrix, predictions))[1] / 2 if firth else 0.0
        return float(scipy.special.log_expit(sign * predictions).sum() + penalty)

    current = start
    # Under separation the steps do not shrink, and after 25 iterations rounding has not yet hidden that.
    for _ in range(200 if firth else 25):
        predictions = matrix @ current
        curvature = compute_information(matrix, predictions)
        residual = sign * scipy.special.expit(-sign * predictions)
        if firth:
            probabilities = scipy.special.expit(predictions)
            leverage = (
                ((matrix @ np.linalg.pinv(curvature)) * matrix).sum(axis=1)
                * probabilities
                * (1 - probabilities)
            )
            residual += leverage * (0.5 - probabilities)
            curvature = compute_information(
                matrix, predictions, 1 + leverage
            )  # the penalty acts as extra cases
        step = np.zeros(start.size)
        try:
            gradient = matrix.T @ residual
            step[free] = np.linalg.solve(curvature[np.ix_(free, free)], gradient[free])
        except np.linalg.LinAlgError:
            break
        if np.abs(step).max() < (1e-6 if firth else 1e-8):
            return current, compute_objective(current), True
        if firth:
            step /= max(1.0, np.abs(step).max() / _MAX_STEP)
        if firth or np.abs(step).max() > _SAFE_STEP:
            minimum_objective = compute_objective(current) - 1e-9
            for _ in range(30):
                if compute_objective(current + step) >= minimum_objective:
                    break
                step /= 2
        current = current + step
    return current, compute_objective(current), False


def standardise_features(features: Floats, reference: Floats) -> Floats:
    """Return `features` scaled by the means and deviations of `reference`, after a column of ones."""
    reference = np.asfortranarray(reference)  # column sums of a narrow row-major array are slow
    scale = np.where(np.ptp(reference, axis=0) > 0, reference.std(axis=0), np.inf)
    return np.vstack([np.ones(len(features)), ((features - reference.mean(axis=0)) / scale).T]).T
