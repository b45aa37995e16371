"""The two-sample Kolmogorov-Smirnov test. SciPy's assumes no ties, and rounded scores have many."""

import numpy as np
import scipy

from caselock.stats.arrays import Floats

_MAX_EXACT_SIZE = 5_000


def compute_ks_test(first: Floats, second: Floats) -> tuple[float, float]:
    """Return the Kolmogorov-Smirnov distance between `first` and `second`, and its two-sided p-value.

    The p-value is exact, given the ties, for up to 5,000 values, and Stephens' (1970) beyond that.
    """
    smaller, larger = sorted((first, second), key=len)
    pooled = np.concatenate([smaller, larger])
    order = pooled.argsort()
    tie_ends = np.diff(pooled[order], append=np.inf) > 0
    # Integers in units of 1 / (product of the sample sizes), so that distances compare exactly.
    distances = (order < smaller.size).cumsum() * pooled.size - np.arange(1, pooled.size + 1) * smaller.size
    largest, pairs = int(np.abs(distances[tie_ends]).max()), smaller.size * larger.size
    if pooled.size > _MAX_EXACT_SIZE:
        root = (pairs / pooled.size) ** 0.5
        return largest / pairs, float(scipy.special.kolmogorov((root + 0.12 + 0.11 / root) * largest / pairs))

    # Sum the probability of the random labellings of the sorted values that reach the observed distance.
    assigned_counts = np.arange(smaller.size + 1)
    probabilities, p_value = (assigned_counts == 0).astype(np.float64), 0.0
    for step, is_tie_end in enumerate(tie_ends, 1):
        transitions = probabilities * (smaller.size - assigned_counts) / (pooled.size - step + 1)
        probabilities -= transitions
        probabilities[1:] += transitions[:-1]
        if is_tie_end:
            is_extreme = np.abs(assigned_counts * pooled.size - step * smaller.size) >= largest
            p_value += probabilities[is_extreme].sum()
            probabilities[is_extreme] = 0
    return largest / pairs, float(np.clip(p_value, 0, 1))
