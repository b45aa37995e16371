"""The propensity model and the outcome model of a doubly robust estimate."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit, softmax

from caselock.stats.arrays import Floats, Ints
from caselock.stats.policy.cohort import encode_one_hot
from caselock.stats.policy.shrinkage import Scaling, fit_shrinkage


def _prepend_intercept(cells: Floats | None, row_count: int) -> Floats:
    return np.ones((row_count, 1)) if cells is None else np.column_stack([np.ones(row_count), cells])


@dataclass(frozen=True)
class PropensityModel:
    """Multinomial regression, fitted as each plan against the most frequent (Begg and Gray 1984)."""

    scaling: Scaling
    weights: Floats
    absent: Ints

    @classmethod
    def fit(cls, features: Floats, received: Ints, plan_count: int, cells: Floats | None = None) -> Self:
        """Fit the probability of each plan.

        Args:
            features: Patients by features.
            received: Each patient's plan index.
            plan_count: The number of plans, including any that nobody received.
            cells: Indicator columns of a few groups, whose effects are not shrunk.
        """
        scaling, fixed = Scaling.fit(features), _prepend_intercept(cells, len(features))
        matrix = np.hstack([fixed, scaling(features)])
        blocks = np.repeat([0, 1], [fixed.shape[1], features.shape[1]])
        counts, weights = np.bincount(received, minlength=plan_count), np.zeros((blocks.size, plan_count))
        reference_plan = counts.argmax()
        for plan in np.flatnonzero(counts):
            if plan != reference_plan:
                pair = np.isin(received, (plan, reference_plan))
                weights[:, plan] = fit_shrinkage(matrix[pair], (received[pair] == plan) * 1.0, blocks, True)
        return cls(scaling, weights, np.flatnonzero(counts == 0))

    def predict(self, features: Floats, cells: Floats | None = None) -> Floats:
        """Return the probability of each plan, by patient. `cells` must have the columns given to `fit`."""
        logits = np.hstack([_prepend_intercept(cells, len(features)), self.scaling(features)]) @ self.weights
        logits[:, self.absent] = -np.inf
        return np.asarray(softmax(logits, axis=1))


@dataclass(frozen=True)
class OutcomeModel:
    """Regression on features, plans and their interactions. Interactions have a separate prior scale."""

    scaling: Scaling
    plan_count: int
    logistic: bool
    mean: float
    outcome_sd: float
    weights: Floats

    @classmethod
    def fit(
        cls,
        features: Floats,
        received: Ints,
        outcome: Floats,
        plan_count: int,
        logistic: bool,
        cells: Floats | None = None,
    ) -> Self:
        """Fit the outcome under each plan.

        Args:
            features: Patients by features.
            received: Each patient's plan index.
            outcome: Each patient's outcome, which is 0 or 1 if `logistic`.
            plan_count: The number of plans, including any that nobody received.
            logistic: Whether to fit a logistic regression instead of a linear one.
            cells: Indicator columns of a few groups, whose effects are not shrunk.
        """
        scaling = Scaling.fit(features)
        mean, outcome_sd = (0.0, 1.0) if logistic else (float(outcome.mean()), float(outcome.std()) or 1.0)
        fixed, scaled = _prepend_intercept(cells, len(features)), scaling(features)
        assigned = encode_one_hot(received, plan_count)
        matrix = np.hstack(
            [fixed, scaled, _multiply_column_pairs(assigned, fixed), _multiply_column_pairs(assigned, scaled)]
        )
        widths = np.array([fixed.shape[1], scaled.shape[1]])
        blocks = np.repeat([0, 1, 0, 2], [*widths, *widths * plan_count])
        nonzero, weights = matrix.any(axis=0), np.zeros(blocks.size)
        weights[nonzero] = fit_shrinkage(
            matrix[:, nonzero], (outcome - mean) / outcome_sd, blocks[nonzero], logistic
        )
        shared, by_cell, by_feature = np.split(weights, np.cumsum([widths.sum(), widths[0] * plan_count]))
        by_plan = np.hstack(
            [by_cell.reshape(plan_count, widths[0]), by_feature.reshape(plan_count, widths[1])]
        )
        return cls(scaling, plan_count, logistic, mean, outcome_sd, (shared + by_plan).T)

    def predict(self, features: Floats, cells: Floats | None = None) -> Floats:
        """Return the expected outcome by patient and plan. `cells` must have the columns given to `fit`."""
        linear = np.hstack([_prepend_intercept(cells, len(features)), self.scaling(features)]) @ self.weights
        return np.asarray(expit(linear) if self.logistic else self.mean + self.outcome_sd * linear)


def _multiply_column_pairs(left: Floats, right: Floats) -> Floats:
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)
