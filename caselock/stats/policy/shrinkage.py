"""Bayesian linear and logistic regression whose penalties are estimated from the data."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import cholesky, lapack
from scipy.special import expit

from caselock.stats.arrays import Floats, Ints

_ITERATIONS = 15
_FIXED_PRIOR_SD = 2.5
_INITIAL_SCALE, _MIN_SCALE = 0.1, 0.002
_MAX_STEP = 3.0


@dataclass(frozen=True)
class Scaling:
    """Standardises columns by the mean and standard deviation of the training rows."""

    mean: Floats
    scale: Floats

    @classmethod
    def fit(cls, features: Floats) -> Self:
        """Fit to `features`. A column that is constant in training is always mapped to zero."""
        return cls(
            features.mean(axis=0), np.where(np.ptp(features, axis=0) > 0, features.std(axis=0), np.inf)
        )

    def __call__(self, features: Floats) -> Floats:
        return (features - self.mean) / self.scale


def fit_shrinkage(matrix: Floats, outcome: Floats, blocks: Ints, logistic: bool) -> Floats:
    """Return coefficients under Cauchy priors, which shrink small effects and preserve large ones.

    Each block of columns shares a scale, chosen to maximise the evidence by MacKay's (1992) updates, so no
    inner cross-validation is needed.

    Args:
        matrix: The design matrix, with standardised columns.
        outcome: 0 or 1 if `logistic`, and otherwise standardised.
        blocks: Each column's block index. Block 0 has a fixed, wide normal prior instead.
        logistic: Whether to fit a logistic regression instead of a linear one.
    """
    adaptive, row_count = blocks > 0, len(matrix)
    scale = np.full(blocks.max() + 1, _INITIAL_SCALE**2)
    precision = np.where(adaptive, _INITIAL_SCALE**-2, _FIXED_PRIOR_SD**-2)
    weights, noise = np.zeros(blocks.size), 1.0
    for _ in range(_ITERATIONS):
        fitted = expit(matrix @ weights) if logistic else matrix @ weights
        weighted_matrix = (
            matrix * np.sqrt(fitted * (1 - fitted))[:, None] if logistic else matrix / np.sqrt(noise)
        )
        step, variance = _solve_newton_step(
            weighted_matrix, precision, matrix.T @ (outcome - fitted) / noise - precision * weights
        )
        weights = weights + step / (max(1, np.abs(step).max() / _MAX_STEP) if logistic else 1)
        determined = np.clip(1 - precision * variance, 1e-9, 1)
        if not logistic:
            # A pseudo-residual of 1 keeps a very small sample from being fitted exactly.
            noise = (np.square(outcome - matrix @ weights).sum() + 1) / (
                max(row_count - determined.sum(), 0) + 1
            )
        penalties, effective_parameters = (
            np.bincount(blocks, values) for values in (precision * weights**2, determined)
        )
        scale = np.clip(scale * penalties / np.maximum(effective_parameters, 1e-9), _MIN_SCALE**2, 1)
        precision = np.where(adaptive, (1 + determined) / (scale[blocks] + weights**2), precision)
    return weights


def _solve_newton_step(weighted_matrix: Floats, precision: Floats, gradient: Floats) -> tuple[Floats, Floats]:
    """Return Newton's step and the posterior variances. A wide matrix uses Woodbury's identity."""
    if len(weighted_matrix) >= precision.size:
        root = _invert_cholesky(weighted_matrix.T @ weighted_matrix + np.diag(precision))
        return root.T @ (root @ gradient), np.square(root).sum(axis=0)
    scaled_matrix = weighted_matrix / precision
    root = _invert_cholesky(scaled_matrix @ weighted_matrix.T + np.eye(len(weighted_matrix))) @ scaled_matrix
    return gradient / precision - root.T @ (root @ gradient), 1 / precision - np.square(root).sum(axis=0)


def _invert_cholesky(matrix: Floats) -> Floats:
    return np.asarray(lapack.dtrtri(cholesky(matrix, lower=True, check_finite=False), lower=True)[0])
