"""Calibration: whether scores can be read as probabilities."""

import numpy as np
import scipy

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.validation import Calibration, ScoreBin
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.binomial import proportion
from caselock.stats.evidence.logistic import compute_information, maximise_likelihood
from caselock.stats.wald import build_wald_estimate

_PROBABILITY_CLIP = 1e-6


def are_probabilities(scores: Floats) -> bool:
    """Return whether all `scores` lie from 0 to 1."""
    return bool(scores.min() >= 0 and scores.max() <= 1)


def compute_log_odds(probabilities: Floats) -> Floats:
    """Return the logit of `probabilities`, clipped so that 0 and 1 stay finite."""
    return np.asarray(scipy.special.logit(probabilities.clip(_PROBABILITY_CLIP, 1 - _PROBABILITY_CLIP)))


def assess_calibration(probabilities: Floats, truth: Flags, patients: Ints) -> Calibration:
    """Return the Brier score, a reliability table, and Cox's (1958) calibration intercept and slope.

    The last two regress `truth` on the log odds of `probabilities`. Variances are clustered by
    `patients`.
    """
    matrix = np.column_stack([np.ones(truth.size), compute_log_odds(probabilities)])
    return Calibration(
        brier=np.square(probabilities - truth).mean(),
        mean_score=probabilities.mean(),
        intercept=_fit_recalibration(matrix, truth, patients, with_slope=False),
        slope=_fit_recalibration(matrix, truth, patients, with_slope=True),
        bins=compute_reliability_bins(probabilities, truth, patients),
    )


def bin_scores(scores: Floats) -> list[Flags]:
    """Return masks for 2 to 10 quantile bins of `scores`, of about 20 cases or more. Ties share a bin."""
    bin_count = int(np.clip(scores.size // 20, 2, 10))
    edges = np.unique(np.quantile(scores, np.arange(1, bin_count) / bin_count))
    bin_indices = np.searchsorted(edges, scores, "right" if edges[-1] == scores.max() else "left")
    return [members for bin_index in range(edges.size + 1) if (members := bin_indices == bin_index).any()]


def compute_reliability_bins(scores: Floats, truth: Flags, patients: Ints) -> list[ScoreBin]:
    """Return the mean score and the observed fraction of positives in each bin of `scores`."""
    return [
        ScoreBin(mean_score=scores[members].mean(), observed=observed)
        for members in bin_scores(scores)
        if (observed := proportion(truth[members], patients[members]))
    ]


def _fit_recalibration(matrix: Floats, truth: Flags, patients: Ints, with_slope: bool) -> Estimate:
    start, fixed_column = (np.zeros(2), None) if with_slope else (np.array([0.0, 1.0]), 1)
    coefficients, _, converged = maximise_likelihood(matrix, truth, start, fixed_column=fixed_column)
    if not converged or (with_slope and not np.ptp(matrix[:, 1])):
        return Estimate(estimate=None, note="The scores separate the classes completely, or do not vary.")
    predictions, fitted = matrix @ coefficients, matrix[:, : 1 + with_slope]
    inverse = np.linalg.inv(compute_information(fitted, predictions))[-1]
    variance = inverse[-1]
    # The model's own variance needs independent cases, and for the intercept a slope that is truly 1.
    if not with_slope or np.bincount(patients).max() > 1:
        influence = np.bincount(patients, fitted @ inverse * (truth - scipy.special.expit(predictions)))
        variance = max(variance, np.square(influence).sum())
    return build_wald_estimate(coefficients[int(with_slope)], variance, null=float(with_slope))
