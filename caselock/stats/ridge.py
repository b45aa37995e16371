"""The solver for ridge-penalised logistic regression."""

import numpy as np
import scipy

from caselock.stats.arrays import Flags, Floats

_MAX_ITERATIONS = 100
_INTERCEPT_PENALTY = 1e-9
"""Keeps the Hessian positive definite when every case has the same label."""


def solve_ridge_logistic(
    design: Floats,
    truth: Flags,
    ridge: float,
    start: Floats,
    tolerance: float = 1e-6,
    offset: Floats | float = 0.0,
) -> Floats:
    """Minimise the log loss plus `ridge / 2` times the squared coefficients, by Newton's method.

    Args:
        design: Cases by coefficients. The first column is ones, and its coefficient is not penalised.
        truth: Whether each case is positive.
        ridge: The precision of a normal prior on each other coefficient. scikit-learn's C is its inverse.
        start: The initial coefficients. The optimum is unique, so they affect only the time taken.
        tolerance: The squared Newton decrement below which the next step is the last. Convergence is
            quadratic, so the error after that step is of the same order.
        offset: Log odds that are added to each case's, and are not fitted.

    Returns:
        The coefficients, with the intercept first.
    """
    penalty = np.full(start.size, float(ridge))
    penalty[0] = _INTERCEPT_PENALTY
    signs, coefficients = np.where(truth, 1.0, -1.0), start

    def compute_loss(candidate: Floats) -> float:
        log_odds = offset + design @ candidate
        return float(penalty @ candidate**2 / 2 - scipy.special.log_expit(signs * log_odds).sum())

    for _ in range(_MAX_ITERATIONS):
        probability = scipy.special.expit(offset + design @ coefficients)
        gradient = design.T @ (probability - truth) + penalty * coefficients
        hessian = (design.T * (probability * (1 - probability))) @ design + np.diag(penalty)
        step = scipy.linalg.lapack.dposv(hessian, gradient)[1]
        decrement = gradient @ step
        while decrement > 1 and compute_loss(coefficients - step) > compute_loss(coefficients):
            step /= 2
        coefficients = coefficients - step
        if decrement < tolerance:
            break
    return coefficients
