"""L2-regularised logistic regression."""

from typing import Literal, Self

import numpy as np
import scipy

from caselock.schemas.frozen import Frozen
from caselock.stats.arrays import Flags, Floats
from caselock.stats.ridge import solve_ridge_logistic
from caselock.tabular.blas_threads import limit_blas_threads
from caselock.tabular.folds import Folds

_C_VALUES = np.logspace(-3, 2, 11)


class LogisticModel(Frozen):
    """A fitted logistic regression. `c` is the inverse of the penalty, and `medians` replace NaN."""

    learner: Literal["logistic"] = "logistic"
    c: float
    medians: tuple[float, ...]
    weights: tuple[float, ...]
    """Per unit of each raw feature: they include the standardisation."""
    intercept: float

    @property
    def description(self) -> str:
        """The learner and its penalty, for reports."""
        return f"logistic regression (L2, C = {self.c:.3g})"

    def predict(self, features: Floats) -> Floats:
        """Return the probability of the positive class for each row of `features`."""
        return np.asarray(scipy.special.expit(self.predict_log_odds(features)))

    def predict_log_odds(self, features: Floats) -> Floats:
        """Return the log odds of each row of `features`, independent of the other rows."""
        # Not a matrix product: BLAS rounds differently with the number of rows.
        logit = np.full(len(features), self.intercept)
        for column, median, weight in zip(features.T, self.medians, self.weights, strict=True):
            logit += np.where(np.isnan(column), median, column) * weight
        return logit

    @classmethod
    def fit(cls, features: Floats, truth: Flags, folds: Folds, seed: int = 0) -> Self:
        """Return the model of `tune_penalty`. The fit is deterministic, so `seed` is unused."""
        return cls.tune_penalty(features, truth, folds)[0]

    @classmethod
    def tune_penalty(cls, features: Floats, truth: Flags, folds: Folds) -> tuple[Self, Floats]:
        """Fit the model with the penalty that has the best cross-validated log loss.

        Args:
            features: Cases by features. NaN is replaced by the column's median.
            truth: Whether each case is positive.
            folds: The training and test rows of each fold.

        Returns:
            The model, and the held-out log odds of every fold's test rows, concatenated.
        """
        parts = []
        with limit_blas_threads():
            for train, test in folds:
                medians, weights, intercepts = _fit_path(features[train], truth[train], _C_VALUES)
                parts.append(
                    np.where(np.isnan(features[test]), medians, features[test]) @ weights.T + intercepts
                )
            held_out, test_truth = np.vstack(parts), truth[np.concatenate([test for _, test in folds])]
            best = scipy.special.log_expit(np.where(test_truth[:, None], held_out, -held_out)).sum(0).argmax()
            medians, weights, intercepts = _fit_path(features, truth, _C_VALUES[: best + 1])
        model = cls(
            c=_C_VALUES[best],
            medians=medians.tolist(),
            weights=weights[-1].tolist(),
            intercept=intercepts[-1],
        )
        return model, held_out[:, best]


def _fit_path(features: Floats, truth: Flags, c_values: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the medians, and the weights and intercept at each of `c_values`.

    These equal scikit-learn's, whose overhead would dominate the thousands of fits of nested
    cross-validation.
    """
    medians = compute_column_medians(features)
    filled = np.where(np.isnan(features), medians, features)
    means, scales = filled.mean(0), np.where(np.ptp(filled, axis=0) > 0, filled.std(0), np.inf)
    scaled = (filled - means) / scales
    # With more features than cases, the weights lie in the span of the cases.
    basis = np.linalg.qr(scaled.T)[0] if scaled.shape[1] > len(scaled) else np.eye(scaled.shape[1])
    design = np.column_stack([np.ones(truth.size), scaled @ basis])
    fits = [np.zeros(design.shape[1])]
    for c in c_values:
        fits.append(solve_ridge_logistic(design, truth, 1 / c, fits[-1]))
    coefficients = np.array(fits[1:])
    weights = coefficients[:, 1:] @ basis.T / scales
    return medians, weights, coefficients[:, 0] - weights @ means


def compute_column_medians(features: Floats) -> Floats:
    """Return the median of each column of `features`, ignoring NaN. An empty column has 0."""
    ordered, counts = np.sort(features, axis=0), (~np.isnan(features)).sum(0)
    middle = np.take_along_axis(ordered, np.stack([(counts - 1) // 2, counts // 2]), axis=0)
    return np.asarray(np.nan_to_num(middle.mean(0)))
