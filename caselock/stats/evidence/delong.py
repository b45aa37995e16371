"""AUCs with DeLong's variance, extended to patients with several cases."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

from caselock.schemas.estimates import Estimate
from caselock.stats.arrays import Flags, Floats, Ints, as_flags, as_patients, as_scores
from caselock.stats.normal import compute_two_sided_p, compute_two_sided_z
from caselock.stats.placements import count_concordant_pairs
from caselock.stats.wald import NEGLIGIBLE_VARIANCE, build_wald_estimate

TOO_FEW_NOTE = "An AUC needs both classes, and its interval two patients of each."
_MIN_PATIENTS_FOR_SYMMETRY, _MIN_ERRORS_FOR_SYMMETRY = 30, 5
_MIN_ERRORS_FOR_LOGIT = 1.25
_MIN_PATIENTS_FOR_Z = 15


@dataclass(frozen=True)
class AucStatistic:
    """An AUC, and each patient's influence on it. The squares of the influences add up to its variance.

    That is DeLong's variance (DeLong, DeLong and Clarke-Pearson 1988) with one case a patient, and follows
    Obuchowski (1997) with more. Influences add and subtract as the AUCs do, which gives every covariance.
    """

    value: float
    influence: Floats
    sizes: tuple[tuple[int, ...], ...]
    """The positive and the negative patients, for each AUC that this is the mean of."""

    @classmethod
    def from_scores(
        cls, scores: Floats, truth: Flags, patients: Ints, total_patient_count: int | None = None
    ) -> Self | None:
        """Compute the AUC of `scores`, or return None if `truth` has one class.

        `patients` holds each case's patient index. If the cases are a subset of a cohort,
        `total_patient_count` is the cohort's, so that influences of different subsets align.
        """
        positives = int(truth.sum())
        pairs = positives * (truth.size - positives)
        if not pairs:
            return None
        win_counts = count_concordant_pairs(scores, truth)
        value = float(win_counts[truth].sum() / pairs)
        influence = np.zeros(total_patient_count or patients.max() + 1)
        sizes = []
        for in_class in (truth, ~truth):
            members = patients[in_class]
            size = int(np.count_nonzero(np.bincount(members)))
            class_influence = np.bincount(
                members, win_counts[in_class] / pairs - value / members.size, influence.size
            )
            influence += class_influence * math.sqrt(size / max(size - 1, 1))
            sizes.append(size)
        return cls(value, influence, (tuple(sizes),))

    @classmethod
    def from_mean(cls, areas: Sequence[Self]) -> Self:
        """Return the mean of `areas`, whose influences must refer to the same patient indices."""
        value, influence = np.mean([a.value for a in areas]), np.mean([a.influence for a in areas], axis=0)
        return cls(float(value), influence, tuple(pair for area in areas for pair in area.sizes))

    @property
    def smallest_class_size(self) -> int:
        """The number of patients in the smallest class."""
        return min(map(min, self.sizes))

    @property
    def expected_errors(self) -> float:
        """The number of errors in the smallest class, if the AUC were its accuracy."""
        return self.smallest_class_size * min(self.value, 1 - self.value)

    @cached_property
    def variance(self) -> float:
        """The variance of the AUC."""
        return float(np.square(self.influence).sum())


def compute_symmetric_interval(area: AucStatistic | None, confidence: float = 0.95) -> Estimate:
    """Return DeLong's symmetric interval for `area` at the `confidence` level, as pROC gives it."""
    if area is None or area.smallest_class_size < 2:
        return Estimate(estimate=area.value if area else None, note=TOO_FEW_NOTE)
    return build_wald_estimate(area.value, area.variance, confidence=confidence, within=(0, 1))


def compute_auc_interval(area: AucStatistic | None, confidence: float = 0.95) -> Estimate:
    """Return an interval for `area` that holds its `confidence` level in small samples too.

    The symmetric interval undercovers when the smaller class is small or has few errors, and the
    logit scale is then used. With almost no errors DeLong's variance fails too, and a score interval
    (Wilson's construction) is used. Its variance is Newcombe's (2006) function of the AUC, scaled up
    to DeLong's variance if that is larger.
    """
    symmetric = compute_symmetric_interval(area, confidence)
    if area is None or area.smallest_class_size < 2 or _is_symmetric(area):
        return symmetric
    lower, upper = _compute_limits(area, compute_two_sided_z(confidence))
    note = "Not symmetric, since the cases or the errors are few."
    return Estimate(estimate=area.value, lower=lower, upper=upper, se=symmetric.se, note=note)


def compute_paired_difference(
    first: AucStatistic | None, second: AucStatistic | None, confidence: float = 0.95
) -> Estimate:
    """Return `first` minus `second` with DeLong's test, on a t distribution for under 15 in a class."""
    if first is None or second is None:
        return Estimate(estimate=None, note=TOO_FEW_NOTE)
    estimate = first.value - second.value
    if min(first.smallest_class_size, second.smallest_class_size) < 2:
        return Estimate(estimate=estimate, note=TOO_FEW_NOTE)
    variance = float(np.square(first.influence - second.influence).sum())
    smallest_class_size = min(first.smallest_class_size, second.smallest_class_size)
    return build_wald_estimate(
        estimate,
        variance,
        smallest_class_size - 1 if smallest_class_size < _MIN_PATIENTS_FOR_Z else math.inf,
        confidence,
        0,
        (-1, 1),
    )


def compute_unpaired_difference(
    first: AucStatistic | None, second: AucStatistic | None, confidence: float = 0.95
) -> Estimate:
    """Return `first` minus `second` for AUCs of different cases, with Newcombe's (1998) interval.

    The limits combine the two sides' intervals, which are asymmetric for a small side. The p-value is
    the level at which a limit reaches 0. With symmetric intervals and no shared patient, this is
    DeLong's unpaired test.
    """
    wald_estimate = compute_paired_difference(first, second, confidence)
    if first is None or second is None or min(first.smallest_class_size, second.smallest_class_size) < 2:
        return wald_estimate
    estimate, se_product = first.value - second.value, math.sqrt(first.variance * second.variance)
    correlation = (
        float(first.influence @ second.influence) / se_product if se_product > NEGLIGIBLE_VARIANCE else 0.0
    )

    def compute_margin(higher: AucStatistic, lower: AucStatistic, z: float) -> float:
        down, up = higher.value - _compute_limits(higher, z)[0], _compute_limits(lower, z)[1] - lower.value
        return math.sqrt(max(down**2 + up**2 - 2 * correlation * down * up, 0))

    z, ordered = compute_two_sided_z(confidence), (first, second) if estimate > 0 else (second, first)
    z_at_zero = _bisect_boundary(lambda trial_z: compute_margin(*ordered, trial_z) < abs(estimate), 0, 38)
    return Estimate(
        estimate=estimate,
        lower=estimate - compute_margin(first, second, z),
        upper=estimate + compute_margin(second, first, z),
        se=wald_estimate.se,
        p_value=compute_two_sided_p(z_at_zero),
    )


def auc_interval(
    scores: ArrayLike, truth: ArrayLike, patients: ArrayLike | None = None, confidence: float = 0.95
) -> Estimate:
    """Return the AUC with an interval from DeLong's variance.

    Args:
        scores: One finite score for each case.
        truth: 0 or 1 for each case.
        patients: Each case's patient, so that the variance allows for a patient's several cases.
        confidence: The two-sided confidence level.

    Raises:
        CaselockError: The lengths differ, a score is not finite, or an outcome is not 0 or 1.
    """
    return compute_auc_interval(_compute_auc(scores, truth, patients), confidence)


def auc_difference(
    first: ArrayLike,
    second: ArrayLike,
    truth: ArrayLike,
    patients: ArrayLike | None = None,
    confidence: float = 0.95,
) -> Estimate:
    """Return the AUC of `first` minus that of `second` on the same cases, with DeLong's paired test.

    `first` and `second` are two models' scores. Other parameters and errors are as in `auc_interval`.
    """
    return compute_paired_difference(
        _compute_auc(first, truth, patients), _compute_auc(second, truth, patients), confidence
    )


def _compute_auc(scores: ArrayLike, truth: ArrayLike, patients: ArrayLike | None) -> AucStatistic | None:
    values = as_scores(scores)
    return AucStatistic.from_scores(
        values, as_flags(truth, values.size, "truth"), as_patients(patients, values.size)
    )


def _is_symmetric(area: AucStatistic) -> bool:
    is_large = (
        area.smallest_class_size >= _MIN_PATIENTS_FOR_SYMMETRY
        and area.expected_errors >= _MIN_ERRORS_FOR_SYMMETRY
    )
    return is_large and area.variance > NEGLIGIBLE_VARIANCE


def _compute_limits(area: AucStatistic, z: float) -> tuple[float, float]:
    value, variance = area.value, area.variance
    if _is_symmetric(area):
        return value - z * math.sqrt(variance), value + z * math.sqrt(variance)
    if area.expected_errors >= _MIN_ERRORS_FOR_LOGIT and variance > NEGLIGIBLE_VARIANCE:
        log_odds, margin = scipy.special.logit(value), z * math.sqrt(variance) / (value * (1 - value))
        return scipy.special.expit(log_odds - margin), scipy.special.expit(log_odds + margin)

    def compute_newcombe_variance(auc: float) -> float:
        shape = (1 - auc) / (2 - auc) + auc / (1 + auc)
        class_factors = [
            (1 + ((first + second) / 2 - 1) * shape) / (first * second) for first, second in area.sizes
        ]
        return auc * (1 - auc) * sum(class_factors) / len(class_factors) ** 2

    scale = max(1.0, variance / compute_newcombe_variance(value)) if 0 < value < 1 else 1.0

    def is_within_interval(auc: float) -> bool:
        return (auc - value) ** 2 <= z**2 * scale * compute_newcombe_variance(auc)

    return _bisect_boundary(is_within_interval, value, 0), _bisect_boundary(is_within_interval, value, 1)


def _bisect_boundary(predicate: Callable[[float], bool], start: float, end: float) -> float:
    """Return the point nearest `end` where `predicate` holds. SciPy's solvers are too slow to import."""
    for _ in range(40):
        middle = (start + end) / 2
        start, end = (middle, end) if predicate(middle) else (start, middle)
    return start
