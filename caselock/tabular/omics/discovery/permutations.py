"""Permutation testing of gene sets, as GSEA and the merged pathways both use it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from caselock.runtime.threads import count_cores, map_in_threads
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.tabular.omics.pathways import GeneSets, index_gene_sets

_MAX_SET_SIZE = 1000
_VALUES_PER_CHUNK = 1 << 20
_MAX_THREADS = 4


def select_testable_sets(gene_sets: GeneSets, genes: Sequence[str], min_size: int) -> dict[str, Ints]:
    """Return the indices in `genes` of each set that has `min_size` to 1,000 of them."""
    return index_gene_sets(gene_sets, genes, min_size, _MAX_SET_SIZE)


def permute_outcomes(responded: Flags, permutations: int, seed: int) -> Flags:
    """Return a matrix whose first row is `responded`, followed by `permutations` shuffles of it."""
    permuted = np.random.default_rng(seed).permuted(np.tile(responded, (permutations, 1)), axis=1)
    return np.vstack([responded, permuted])


def map_in_batches(function: Callable[[Any], NDArray[Any]], rows: NDArray[Any], width: int) -> NDArray[Any]:
    """Apply `function` to batches of `rows` in threads, and concatenate the results.

    Each row needs `width` values of working memory, which sets the batch size.
    """
    step = max(_VALUES_PER_CHUNK // width, 1)
    with threadpool_limits(1):
        parts = (rows[start : start + step] for start in range(0, len(rows), step))
        return np.concatenate([*map_in_threads(function, parts, min(count_cores(), _MAX_THREADS))])


def compute_positions(scores: NDArray[np.float32]) -> NDArray[np.int32]:
    """Return the rank of each of `scores` in its row, from 0 for the highest.

    Ties are broken by column, so that every machine gives the same order.
    """
    bits = (0 - scores).view(np.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(scores.shape[1])
    keys.sort(axis=1)
    positions = np.empty(scores.shape, np.int32)
    ranks = np.arange(scores.shape[1], dtype=np.int32)
    for row, order in zip(positions, keys & 0xFFFFFFFF, strict=True):
        row[order] = ranks
    return positions


def compute_permutation_p_values(statistics: Floats) -> Floats:
    """Return the fraction of the rows of `statistics` that are at least as high as the first. It is never
    0.
    """
    fractions: Floats = (statistics >= statistics[0] - 1e-6 * np.abs(statistics[0])).mean(0)
    return fractions
