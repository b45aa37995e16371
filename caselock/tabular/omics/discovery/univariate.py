"""Vectorised tests of single features (Wilcoxon's and Fisher's), and their adjustment for multiplicity."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import comb, ndtr
from scipy.stats import false_discovery_control, fisher_exact

from caselock.stats.arrays import Flags, Floats, Ints
from caselock.tabular.omics.ranks import CentredRanks

_MAX_SMALL_GROUP = 8
_MAX_UNTIED_FOR_EXACT = 60
_MAX_P_FOR_EXACT = 0.01


class PermutationRankSum:
    """Rank-sum statistics of `values`, patients by features, under many permutations of the outcome."""

    def __init__(self, values: Floats) -> None:
        ranks = CentredRanks(values)
        # Sums of ranks are exact in single precision, so ties stay ties on every machine.
        self._centred = ranks.centred.astype(np.float32)
        self._balanced = ranks.compute_null_sd(ranks.sizes / 2).astype(np.float32)
        # Most features are measured in the same patients, so they share their group sizes.
        packed = np.ascontiguousarray(np.packbits(ranks.measured, axis=0).T)
        _, first, self._pattern = np.unique(
            packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True
        )
        self._measured = ranks.measured[:, first].astype(np.float32)

    def compute_z(self, labellings: Flags) -> NDArray[np.float32]:
        """Return the z statistics, as labellings by features, for the rows of `labellings`."""
        chosen = labellings.astype(np.float32)
        fraction = chosen @ self._measured / self._measured.sum(0).clip(1)
        balance = 2 * np.sqrt(np.where((fraction > 0) & (fraction < 1), fraction * (1 - fraction), np.inf))
        z: NDArray[np.float32] = chosen @ self._centred / self._balanced
        z /= balance if balance.shape[1] == 1 else balance.take(self._pattern, axis=1)
        return z


def rank_sum_tests(values: Floats, responded: Flags) -> tuple[Floats, Floats]:
    """Apply Wilcoxon's rank-sum test to each feature.

    As in SciPy's `mannwhitneyu`, the p-value is normal with corrections for ties and continuity, and exact
    for a group of up to 8 without ties. With ties the normal form can be hundreds of times too small, as when
    few patients express a transcript. A p-value under 0.01 is therefore raised to the exact one, given the
    ties, for a small group and for a feature on which half the patients tie and up to 60 do not.

    Args:
        values: Patients by features. NaN is left out.
        responded: Whether each patient responded.

    Returns:
        Each feature's z, which is positive if it is higher in responders, and its two-sided p-value.
    """
    ranks = CentredRanks(values)
    responders, total = ranks.measured[responded].sum(0), responded @ ranks.centred
    null_sd, sizes = ranks.compute_null_sd(responders), ranks.sizes
    p_values = np.minimum(2 * ndtr(-(np.abs(total) - 0.5) / null_sd), 1)

    smaller_group, variance_fraction = (
        np.minimum(responders, sizes - responders),
        12 * ranks.squares / (sizes**3 - sizes).clip(1),
    )
    small, tied = smaller_group <= _MAX_SMALL_GROUP, variance_fraction < 1
    heavily_tied = variance_fraction < 0.9  # a tie of half the patients takes an eighth of the variance
    needs_exact = np.where(tied, (small | heavily_tied) & (p_values < _MAX_P_FOR_EXACT), small) & np.isfinite(
        null_sd
    )
    for index in np.flatnonzero(needs_exact):
        doubled = (2 * ranks.centred[ranks.measured[:, index], index]).astype(np.int64)
        levels, counts = np.unique(doubled, return_counts=True)
        untied_count = sizes[index] - counts.max()
        if small[index] or untied_count <= min(_MAX_UNTIED_FOR_EXACT, sizes[index] / 2):
            sums, probabilities = _compute_exact_distribution(
                tuple(levels.tolist()), tuple(counts.tolist()), int(smaller_group[index])
            )
            exact = min(probabilities[np.abs(sums) >= abs(2 * total[index])].sum(), 1)
            p_values[index] = max(exact, p_values[index]) if tied[index] else exact
    return total / null_sd, p_values


@lru_cache(maxsize=64)
def _compute_exact_distribution(
    levels: tuple[int, ...], counts: tuple[int, ...], drawn: int
) -> tuple[Ints, Floats]:
    """Return the possible sums of `drawn` ranks, and their probabilities.

    The largest tie is not enumerated, because its contribution follows from the others'.
    """
    largest = int(np.argmax(counts))
    others = np.repeat(np.delete(levels, largest), np.delete(counts, largest))
    lowest, max_drawn = others.min(), min(drawn, others.size)
    steps = others - lowest
    unit = max(int(np.gcd.reduce(steps)), 1)
    steps //= unit
    subset_counts = np.zeros((max_drawn + 1, steps[-max_drawn:].sum() + 1))
    subset_counts[0, 0] = 1
    for step in steps:
        subset_counts[1:, step:] += subset_counts[:-1, : subset_counts.shape[1] - step].copy()
    taken, above = np.nonzero(subset_counts)
    probabilities = (
        subset_counts[taken, above] * comb(counts[largest], drawn - np.arange(max_drawn + 1))[taken]
    )
    return taken * lowest + above * unit + (drawn - taken) * levels[
        largest
    ], probabilities / probabilities.sum()


def fisher_tests(mutated: Floats, responded: Flags) -> Floats:
    """Apply Fisher's exact test to each gene.

    Args:
        mutated: Patients by genes: 1, 0, or NaN if not sequenced.
        responded: Whether each patient responded.

    Returns:
        Each gene's two-sided p-value.
    """
    cells = [(mutated[side] == state).sum(0) for side in (responded, ~responded) for state in (1, 0)]
    tables, table_indices = np.unique(np.column_stack(cells), axis=0, return_inverse=True)
    p_values: Floats = np.array([fisher_exact(table.reshape(2, 2)).pvalue for table in tables])[table_indices]
    return p_values


def compute_q_values(p_values: Floats) -> Floats:
    """Adjust `p_values` by Benjamini and Hochberg's method. NaN is not counted as a test."""
    adjusted, is_tested = np.full(p_values.size, np.nan), ~np.isnan(p_values)
    if is_tested.any():
        adjusted[is_tested] = false_discovery_control(p_values[is_tested])
    return adjusted
