"""The bootstrap of an AUC, which resamples patients and not cases."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from caselock.schemas.estimates import Estimate
from caselock.stats.arrays import Flags, Floats, Ints, as_patients
from caselock.stats.evidence.bootstrap import resample_statistic
from caselock.stats.evidence.cases import Cases, Scores
from caselock.stats.evidence.delong import compute_auc_interval

_WEIGHTS_PER_BATCH = 1 << 16


def bootstrap_auc(
    scores: Scores,
    truth: ArrayLike,
    patients: ArrayLike | None = None,
    resamples: int = 2000,
    seed: int = 0,
    percentile: bool = False,
) -> Estimate:
    """Return the AUC or macro-AUC with a 95% bootstrap interval.

    Args:
        scores: One score for each case, or a mapping from class name to that class's scores.
        truth: 0 or 1 for each case, or the class names if `scores` is a mapping.
        patients: Each case's patient. A patient is drawn with all their cases.
        resamples: The number of resamples, from 100 to 100,000.
        seed: The seed of the resampling.
        percentile: Return the percentile interval, which undercovers with few cases or an AUC near 1.
            By default the interval is built as in `auc_interval`, from the bootstrap variance.

    Raises:
        CaselockError: An array is malformed, or `resamples` is out of range.
    """
    return compute_bootstrap_intervals(Cases.from_arrays(scores, truth, patients), resamples, seed)[
        percentile
    ]


def compute_bootstrap_intervals(cases: Cases, resamples: int, seed: int) -> tuple[Estimate, Estimate]:
    """Return the variance-based and the percentile interval of the AUC of `cases`.

    Of the `resamples` drawn with `seed`, those that lack a class are ignored.
    """
    area = cases.compute_auc()
    if area is None or area.smallest_class_size < 2:
        return compute_auc_interval(area), compute_auc_interval(area)
    classes, patients = list(cases.classes.values()), as_patients(cases.patients, cases.size)
    patient_count = int(patients.max()) + 1
    if patient_count == patients.size:
        # Sorted patient indices spare the first class a weight look-up, and make the row order irrelevant.
        patients = np.empty_like(patients)
        patients[np.lexsort(classes[0])] = np.arange(patient_count)
    auc_functions = [make_weighted_auc(scores, truth, patients) for scores, truth in classes]

    def compute_mean_auc(weights: Ints) -> Floats:
        mean: Floats = np.mean([compute_auc(weights) for compute_auc in auc_functions], axis=0)
        return mean

    values = resample_statistic(
        compute_mean_auc,
        patient_count,
        resamples,
        seed,
        batch_size=max(1, _WEIGHTS_PER_BATCH // patients.size),
    )
    standard_error = values.std(ddof=1)
    by_variance = compute_auc_interval(replace(area, influence=np.array([standard_error])))
    lower, upper = np.quantile(values, [0.025, 0.975])
    if lower == upper:
        return by_variance, Estimate(
            estimate=area.value, note="The resamples agree, so they give no interval."
        )
    return by_variance, Estimate(estimate=area.value, lower=lower, upper=upper, se=standard_error)


def make_weighted_auc(scores: Floats, truth: Flags, patients: Ints) -> Callable[[Ints], Floats]:
    """Return a linear-time function from patient weights to the AUC of `scores` against `truth`.

    The weights have a row for each resample, and a column for each index in `patients`.
    """
    order = np.lexsort((scores, truth))
    negative_count = truth.size - int(truth.sum())
    negatives, positives = np.split(scores[order], [negative_count])
    below, at_or_below = np.searchsorted(negatives, positives), np.searchsorted(negatives, positives, "right")
    has_ties, sorted_patients = (below != at_or_below).any(), patients[order]
    is_sorted = np.array_equal(sorted_patients, np.arange(sorted_patients.size))

    def compute_auc(weights: Ints) -> Floats:
        case_weights = weights if is_sorted else weights.take(sorted_patients, axis=1)
        cumulative_weights = np.zeros((len(case_weights), negative_count + 1), np.int64)
        np.cumsum(case_weights[:, :negative_count], axis=1, out=cumulative_weights[:, 1:])
        lower_negative_weights = cumulative_weights.take(below, axis=1)
        if has_ties:
            lower_negative_weights += cumulative_weights.take(at_or_below, axis=1)
        pairs = (
            cumulative_weights[:, -1] * case_weights[:, negative_count:].sum(axis=1) * (2 if has_ties else 1)
        )
        result: Floats = (
            np.einsum("ij,ij->i", lower_negative_weights, case_weights[:, negative_count:]) / pairs
        )
        return result

    return compute_auc
