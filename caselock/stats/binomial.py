"""Exact binomial (Clopper-Pearson) bounds."""

import math

import numpy as np
import scipy
from numpy.typing import ArrayLike

from caselock.schemas.thresholds import Proportion
from caselock.stats.arrays import Floats, Ints, as_flags, as_patients


def compute_lower_bound(successes: ArrayLike, trials: ArrayLike, confidence: float = 0.95) -> Floats:
    """Return the one-sided lower `confidence` bound of `successes` / `trials`. Counts may be fractional."""
    hits, total = np.asarray(successes, dtype=np.float64), np.asarray(trials, dtype=np.float64)
    return np.where(hits > 0, scipy.special.betaincinv(hits, total - hits + 1, 1 - confidence), 0.0)


def compute_p_value(successes: ArrayLike, trials: ArrayLike, rate: float) -> Floats:
    """Return the probability of at least `successes` in `trials` if the true rate is `rate`."""
    hits, total = np.asarray(successes, dtype=np.float64), np.asarray(trials, dtype=np.float64)
    return np.where(hits > 0, scipy.special.betainc(hits, total - hits + 1, rate), 1.0)


def compute_min_trials(rate: float, confidence: float = 0.95) -> int:
    """Return the shortest run without a failure whose lower bound reaches `rate`, which must be below 1."""
    return math.ceil(math.log1p(-confidence) / math.log(rate))


def compute_effective_size(patients: Ints, weights: Floats | None = None) -> float:
    """Return how many independent cases these are worth if the cases of each of `patients` always agree
    (Kish).

    That is the worst case, so bounds built on it are conservative, and exact with one case for each patient.
    """
    totals = np.bincount(patients, weights)
    return float(totals.sum() ** 2 / np.square(totals).sum())


def proportion(
    successes: ArrayLike,
    patients: ArrayLike | None = None,
    confidence: float = 0.95,
    weights: ArrayLike | None = None,
    largest_weight: float = 1.0,
) -> Proportion | None:
    """Return the fraction of true `successes` with an exact two-sided interval, or None if there are no
    cases.

    Args:
        successes: One 0 or 1 for each case.
        patients: Each case's patient. The interval uses the effective size that results.
        confidence: Of the interval.
        weights: Inverse sampling probabilities, for Hajek's estimate.
        largest_weight: What a case that the sample happened to miss could weigh.

    Raises:
        CaselockError: A value is not 0 or 1, or the lengths differ.
    """
    total = int(np.size(successes))
    if total == 0:
        return None
    hits = as_flags(successes, total, "successes")
    weight = np.ones(total) if weights is None else np.asarray(weights, dtype=np.float64)
    fraction = float(np.average(hits, weights=weight))
    size = min(compute_effective_size(as_patients(patients, total), weight), weight.sum() / largest_weight)
    one_sided = (1 + confidence) / 2
    return Proportion(
        count=int(hits.sum()),
        total=total,
        estimate=fraction,
        lower=float(compute_lower_bound(fraction * size, size, one_sided)),
        upper=1 - float(compute_lower_bound((1 - fraction) * size, size, one_sided)),
    )
