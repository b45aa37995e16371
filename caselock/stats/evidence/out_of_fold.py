"""Cross-validated rankings by logistic regression."""

import math
from dataclasses import dataclass

import numpy as np

from caselock.schemas.estimates import Estimate
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.evidence.delong import auc_difference, auc_interval
from caselock.stats.evidence.logistic import standardise_features
from caselock.stats.evidence.ranks import compute_midranks
from caselock.stats.ridge import solve_ridge_logistic

FOLDS = 5


@dataclass(frozen=True)
class Predictions:
    """A ranking out of fold and on the fitted cases. For a score not fitted here, the two are the same.

    DeLong's interval on `held_out` alone omits the variance of refitting, and covers under 90% of the
    time. `held_out` is biased down and `apparent` up, so each interval spans the intervals of both.
    """

    held_out: Floats
    apparent: Floats

    def estimate_auc(self, truth: Flags) -> Estimate:
        """Return the out-of-fold AUC against `truth`, with the spanning interval."""
        return _span_intervals(auc_interval(self.held_out, truth), auc_interval(self.apparent, truth))

    def estimate_auc_gain(self, baseline: "Predictions", truth: Flags) -> Estimate:
        """Return the gain in AUC over `baseline`, with no p-value: DeLong's is invalid for nested models."""
        apparent = auc_difference(self.apparent, baseline.apparent, truth)
        if (
            self.held_out is not self.apparent
            and apparent.estimate is not None
            and apparent.upper is not None
        ):
            # The variance of a nested gain grows with the gain, so the upper limit is a score limit (Wilson).
            margin = apparent.upper - apparent.estimate
            growth = margin**2 / max(apparent.estimate, margin / 2) / 2
            apparent = apparent.model_copy(
                update={"upper": apparent.estimate + growth + math.hypot(margin, growth)}
            )
        return _span_intervals(auc_difference(self.held_out, baseline.held_out, truth), apparent)


def assign_folds(features: Floats, truth: Flags, seed: int) -> Ints:
    """Return each row's fold, stratified by `truth`. It depends on `seed`, and not on the row order."""
    order = np.lexsort((*features.T[::-1], truth))
    order = order[np.lexsort((np.random.default_rng(seed).random(truth.size), truth[order]))]
    return np.argsort(order) % FOLDS


def predict_out_of_fold(features: Floats, truth: Flags, fold: Ints) -> Predictions:
    """Return each row's rank among all rows, under a model fitted and scaled without its `fold`.

    One row is one patient. Probabilities from different folds are not comparable: a fold with more of
    a category's positives leaves fewer to fit on, and so gets lower probabilities. Pooling them would
    bias a ranking by categories downwards. A standard normal prior on each standardised coefficient
    guarantees a fit in every fold.
    """

    def fit_and_rank(rows: Flags, start: Floats) -> tuple[Floats, Floats]:
        matrix = standardise_features(features, reference=features[rows])
        coefficients = solve_ridge_logistic(
            np.asfortranarray(matrix[rows]), truth[rows], 1.0, start, tolerance=1e-12
        )
        return coefficients, compute_midranks((matrix @ coefficients).round(10))

    # Each fold's optimum is unique, so starting near it saves time and leaks nothing.
    overall, apparent = fit_and_rank(fold >= 0, np.zeros(features.shape[1] + 1))
    return Predictions(np.choose(fold, [fit_and_rank(fold != k, overall)[1] for k in range(FOLDS)]), apparent)


def _span_intervals(first: Estimate, second: Estimate) -> Estimate:
    limits = [
        limit
        for estimate in (first, second)
        for limit in (estimate.lower, estimate.upper)
        if limit is not None
    ]
    if not limits or first.estimate is None:
        return first
    limits.append(first.estimate)
    return Estimate(estimate=first.estimate, lower=min(limits), upper=max(limits))
