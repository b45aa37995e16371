"""ROC, precision-recall and decision curves, and performance at fixed thresholds."""

import numpy as np

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.validation import Curves, DecisionCurve, ThresholdPerformance, Thresholds
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.binomial import proportion
from caselock.stats.evidence.inference import compute_logit_interval

MAX_POINTS = 400


def compute_precision_recall(scores: Floats, truth: Flags, patients: Ints) -> tuple[Curves, Estimate]:
    """Return the ROC and precision-recall curves, and the average precision as scikit-learn defines it.

    Both classes must occur in `truth`. The interval is on the logit scale (Boyd, Eng and Page 2013).
    Its variance sums the squared influences of the `patients`. That is unstable with few positives,
    so half their binomial variance is its lower limit.
    """
    _, level = np.unique(-scores, return_inverse=True)
    positives_by_level = np.bincount(level, truth)
    predicted_positives, true_positives = np.bincount(level).cumsum(), positives_by_level.cumsum()
    precision, positives = true_positives / predicted_positives, true_positives[-1]
    average = min(float(positives_by_level @ precision / positives), 1.0)

    def sum_at_or_below_score(values: Floats) -> Floats:
        return values[::-1].cumsum()[::-1][level]

    positive_influence = truth * (
        precision[level] - average + sum_at_or_below_score(positives_by_level / predicted_positives)
    )
    influence = (
        np.bincount(
            patients,
            positive_influence - sum_at_or_below_score(positives_by_level * precision / predicted_positives),
        )
        / positives
    )
    positive_patient_count = int(np.count_nonzero(np.bincount(patients[truth])))
    variance = max(float(np.square(influence).sum()), average * (1 - average) / positive_patient_count / 2)

    sensitivity, false_positive_rate = (
        true_positives / positives,
        (predicted_positives - true_positives) / (predicted_positives[-1] - positives),
    )
    point_indices = downsample_curve(sensitivity + false_positive_rate)
    curves = Curves(
        sensitivity=sensitivity[point_indices].tolist(),
        false_positive_rate=false_positive_rate[point_indices].tolist(),
        precision=precision[point_indices].tolist(),
    )
    return curves, compute_logit_interval(average, variance, positive_patient_count - 1)


def downsample_curve(progress: Floats) -> Ints:
    """Return the indices of about `MAX_POINTS` points at most, evenly spaced along `progress`.

    `progress` must be non-decreasing.
    """
    if progress.size <= MAX_POINTS:
        return np.arange(progress.size)
    indices = np.searchsorted(progress, np.linspace(progress[0], progress[-1], MAX_POINTS))
    return np.unique(np.r_[indices, progress.size - 1])


def compute_decision_curve(probabilities: Floats, truth: Flags) -> DecisionCurve:
    """Return the net benefit of acting at or above each probability threshold (Vickers and Elkin 2006)."""
    threshold = np.arange(1, 100) / 100
    odds = threshold / (1 - threshold)
    true_positives, false_positives = (
        (in_class.sum() - np.searchsorted(np.sort(probabilities[in_class]), threshold)) / truth.size
        for in_class in (truth, ~truth)
    )
    return DecisionCurve(
        threshold=threshold.tolist(),
        net_benefit=(true_positives - false_positives * odds).tolist(),
        net_benefit_treat_all=(truth.mean() - (1 - truth.mean()) * odds).tolist(),
    )


def assign_zones(scores: Floats, thresholds: Thresholds) -> tuple[Flags, Flags]:
    """Return masks of the `scores` ruled out and ruled in. Where `thresholds` overlap, rule-in wins."""
    ruled_in = scores >= (np.inf if thresholds.rule_in is None else thresholds.rule_in)
    return (scores <= (-np.inf if thresholds.rule_out is None else thresholds.rule_out)) & ~ruled_in, ruled_in


def evaluate_thresholds(
    scores: Floats, truth: Flags, patients: Ints, thresholds: Thresholds
) -> ThresholdPerformance:
    """Return counts and rates at fixed `thresholds`, with intervals clustered by `patients`."""
    ruled_out, ruled_in = assign_zones(scores, thresholds)
    rules_out = thresholds.rule_out is not None
    return ThresholdPerformance(
        coverage=proportion(ruled_out, patients) if rules_out else None,
        missed_positives=int((ruled_out & truth).sum()),
        npv=proportion(~truth[ruled_out], patients[ruled_out]),
        sensitivity=proportion(~ruled_out[truth], patients[truth]) if rules_out else None,
        specificity=proportion(ruled_out[~truth], patients[~truth]) if rules_out else None,
        ruled_in=None if thresholds.rule_in is None else proportion(ruled_in, patients),
        ppv=proportion(truth[ruled_in], patients[ruled_in]),
    )
