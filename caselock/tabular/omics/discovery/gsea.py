"""Gene set enrichment analysis (Subramanian and others 2005), with weights equal to the statistic."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from caselock.stats.arrays import Flags, Floats, Ints
from caselock.tabular.omics.discovery.permutations import (
    compute_permutation_p_values,
    compute_positions,
    map_in_batches,
    select_testable_sets,
)
from caselock.tabular.omics.discovery.univariate import PermutationRankSum, compute_q_values
from caselock.tabular.omics.pathways import GeneSets

_MIN_EXCEEDANCES = 10
_MAX_ROUNDS = 10


def preranked_gsea(
    genes: Sequence[str],
    statistics: Floats,
    gene_sets: GeneSets,
    min_size: int = 15,
    permutations: int = 2000,
    seed: int = 0,
) -> pl.DataFrame:
    """Test each gene set against random sets of the same size.

    This treats genes as independent, which they are not; `compute_outcome_p_values` allows for their
    correlation.

    Args:
        genes: The ranked genes' symbols.
        statistics: Each gene's signed statistic.
        gene_sets: Gene symbols by set name.
        min_size: The number of a set's genes that must be among `genes`.
        permutations: The number of random sets. A set that few of them exceed gets up to ten times as many.
        seed: The seed for the random sets.

    Returns:
        A row for each tested set, with `es`, `nes`, its p- and q-values, and its leading edge.
    """
    members, order = select_testable_sets(gene_sets, genes, min_size), np.argsort(-statistics, kind="stable")
    positions, weights = np.argsort(order), np.abs(statistics[order])
    hits = [np.sort(positions[indices]) for indices in members.values()]
    running_sums = [_compute_running_sums(set_hits, weights[set_hits], len(genes)) for set_hits in hits]
    scores, sizes = (
        np.array([_compute_enrichment_score(*sums) for sums in running_sums]),
        np.array([set_hits.size for set_hits in hits]),
    )

    rng, (same_sign_counts, exceedances, total) = np.random.default_rng(seed), np.zeros((3, scores.size))
    for _ in range(_MAX_ROUNDS):
        if not (is_unresolved := exceedances < _MIN_EXCEEDANCES).any():
            break
        drawn = np.array(
            [rng.choice(len(genes), sizes[is_unresolved].max(), replace=False) for _ in range(permutations)],
            np.int32,
        )
        for size in np.unique(sizes[is_unresolved]):
            random = np.sort(drawn[:, :size], axis=1)
            null = _compute_enrichment_score(*_compute_running_sums(random, weights[random], len(genes)))
            for index in np.flatnonzero(is_unresolved & (sizes == size)):
                same_sign = np.abs(null[(null >= 0) == (scores[index] >= 0)])
                same_sign_counts[index] += same_sign.size
                exceedances[index] += (same_sign >= abs(scores[index])).sum()
                total[index] += same_sign.sum()

    edges = [
        set_hits[: after.argmax() + 1] if score >= 0 else set_hits[before.argmin() :][::-1]
        for set_hits, (before, after), score in zip(hits, running_sums, scores, strict=True)
    ]
    p_values = (exceedances + 1) / (same_sign_counts + 1)
    return pl.DataFrame(
        {
            "pathway": pl.Series(list(members), dtype=pl.String),
            "size": sizes,
            "es": scores,
            "nes": pl.Series(
                scores * same_sign_counts / np.where(total > 0, total, np.nan), nan_to_null=True
            ),
            "p_value_preranked": p_values,
            "q_value_preranked": compute_q_values(p_values),
            "leading_edge": [" ".join(genes[index] for index in order[edge]) for edge in edges],
        }
    )


def compute_outcome_p_values(values: Floats, members: Mapping[str, Ints], labellings: Flags) -> Floats:
    """Return each set's two-sided p-value from permutations of the outcome.

    Genes are ranked by the rank-sum z. Patients keep their values, so genes keep their correlations.

    Args:
        values: Patients by genes.
        members: The columns of each set.
        labellings: The true outcomes in the first row, and a permutation in each other row.
    """
    relabeller, gene_count = PermutationRankSum(values), values.shape[1]

    def score_batch(batch: Flags) -> Floats:
        z = relabeller.compute_z(batch)
        positions, weights = compute_positions(z), np.abs(np.sort(-z, axis=1)).ravel()
        starts = np.arange(len(batch), dtype=np.int32)[:, None] * gene_count
        hits = (np.sort(positions.take(indices, axis=1), axis=1) for indices in members.values())
        return np.column_stack(
            [
                _compute_enrichment_score(
                    *_compute_running_sums(set_hits, weights.take(set_hits + starts), gene_count)
                )
                for set_hits in hits
            ]
        )

    return compute_permutation_p_values(np.abs(map_in_batches(score_batch, labellings, gene_count)))


def _compute_running_sums(
    hits: NDArray[Any], weights: NDArray[Any], gene_count: int
) -> tuple[Floats, Floats]:
    """Return the running sum just before and just after each hit, which is where its extremes lie."""
    size, weights = hits.shape[-1], weights + 1e-12  # a set whose statistics are all 0 has equal steps
    hit_sums = weights.cumsum(-1)
    miss_fractions = (hits - np.arange(size, dtype=hits.dtype)).astype(weights.dtype) / (gene_count - size)
    after = hit_sums / hit_sums[..., -1:] - miss_fractions
    return after - weights / hit_sums[..., -1:], after


def _compute_enrichment_score(before: Floats, after: Floats) -> Floats:
    highest, lowest = after.max(-1), before.min(-1)
    scores: Floats = np.where(highest >= -lowest, highest, lowest)
    return scores
