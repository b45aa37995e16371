"""Pathways among the genes with the lowest merged p-values: ActivePathways' ranked hypergeometric test."""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import gammaln, log_ndtr

from caselock.schemas.layers import Layer
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.evidence.inference import adjust_holm
from caselock.tabular.omics.discovery.differential import LayerResult
from caselock.tabular.omics.discovery.merging import (
    DIRECTIONS,
    BrownDistribution,
    compute_directional_sum,
    merge_p_values,
)
from caselock.tabular.omics.discovery.permutations import (
    compute_permutation_p_values,
    compute_positions,
    map_in_batches,
    select_testable_sets,
)
from caselock.tabular.omics.discovery.univariate import PermutationRankSum, compute_q_values
from caselock.tabular.omics.pathways import GeneSets

_P_VALUE_CUTOFF = 0.1
"""Genes with a higher p-value are not in the ranked list."""
_POSITIONS_PER_CHUNK = 20_000_000
_STEPS_PER_Z = 256
_FISHER_TERM_BY_Z = (-2 * (np.log(2) + log_ndtr(-np.arange(40 * _STEPS_PER_Z) / _STEPS_PER_Z))).astype(
    np.float32
)


class MergedLayers:
    """Every gene that one of `layers` tested, with its p-value in each layer and its merged p-value."""

    def __init__(self, layers: Mapping[Layer, LayerResult]) -> None:
        self.layers, self.directions = layers, [DIRECTIONS[layer] for layer in layers]
        self.genes = np.unique(np.concatenate([result.genes for result in layers.values()]))
        self.rows = {layer: np.searchsorted(self.genes, result.genes) for layer, result in layers.items()}
        self.by_layer, effects = np.full((2, self.genes.size, len(layers)), np.nan)
        for index, (layer, result) in enumerate(layers.items()):
            self.by_layer[self.rows[layer], index] = result.table["p_value"].to_numpy()
            effects[self.rows[layer], index] = result.table["statistic"].to_numpy()
        self.p_values = merge_p_values(self.by_layer, effects, self.directions)

    def build_gene_table(self) -> pl.DataFrame:
        """Return a row for each gene, in order of merged p-value."""
        undirected = merge_p_values(self.by_layer, self.by_layer, [0] * len(self.layers))
        columns = {
            "gene": self.genes,
            "layers": (~np.isnan(self.by_layer)).sum(1),
            "p_value": self.p_values,
            "q_value": compute_q_values(self.p_values),
            "p_value_undirected": undirected,
            **{
                f"p_value_{layer}": p_values
                for layer, p_values in zip(self.layers, self.by_layer.T, strict=True)
            },
        }
        return pl.DataFrame(columns).fill_nan(None).sort("p_value", "gene")

    def build_pathway_table(
        self, gene_sets: GeneSets, min_size: int, labellings: Flags
    ) -> pl.DataFrame | None:
        """Test each gene set for enrichment among the genes with the lowest merged p-values.

        The background is the genes that were tested and belong to some set.

        Args:
            gene_sets: Gene symbols by set name.
            min_size: The number of a set's genes that must have been tested.
            labellings: The true outcomes in the first row, and a permutation in each other row.

        Returns:
            A row for each set, or None if no set is large enough.
        """
        annotated = np.isin(self.genes, list(set().union(*gene_sets.values())))
        genes = self.genes[annotated]
        if not (members := select_testable_sets(gene_sets, genes.tolist(), min_size)):
            return None
        observed = np.nan_to_num(np.vstack([self.p_values, self.by_layer.T])[:, annotated], nan=1)
        gene_positions = np.argsort(np.argsort(observed, kind="stable")).astype(np.int32)
        gene_positions[observed > _P_VALUE_CUTOFF] = genes.size
        lowest, hit_counts = compute_ranked_hypergeometric(gene_positions, members)
        permuted = [
            compute_ranked_hypergeometric(positions, members)[0]
            for positions in self._iter_permuted_positions(annotated, labellings)
        ]
        adjusted = np.array([adjust_holm(row.tolist()) for row in lowest], np.float64)
        p_values = compute_permutation_p_values(-np.vstack(permuted))
        columns = {
            "pathway": list(members),
            "size": [indices.size for indices in members.values()],
            "p_value": p_values,
            "q_value": compute_q_values(p_values),
            "p_value_hypergeometric": lowest[0],
            "holm_hypergeometric": adjusted[0],
            "evidence": [
                " ".join(np.array([*self.layers])[holm_p_values <= 0.05]) for holm_p_values in adjusted[1:].T
            ],
            "genes": [
                " ".join(genes[indices[np.argsort(gene_positions[0, indices])[:hit_count]]])
                for indices, hit_count in zip(members.values(), hit_counts, strict=True)
            ],
        }
        return pl.DataFrame(columns).sort("p_value", "p_value_hypergeometric", "pathway")

    def _iter_permuted_positions(self, annotated: Flags, labellings: Flags) -> Iterator[NDArray[np.int32]]:
        """Yield each gene's position under each labelling, in chunks. Every layer uses the rank-sum test."""
        gene_count, column = int(annotated.sum()), annotated.cumsum() - 1
        parts = [
            (PermutationRankSum(result.values[:, annotated[rows]]), column[rows[annotated[rows]]])
            for result, rows in zip(self.layers.values(), self.rows.values(), strict=True)
        ]
        min_statistic = BrownDistribution.from_p_values(
            np.nan_to_num(self.by_layer, nan=1)
        ).compute_critical_value(_P_VALUE_CUTOFF)

        def rank_batch(batch: Flags) -> NDArray[np.int32]:
            signed = np.zeros((len(parts), len(batch), gene_count), np.float32)
            for layer, (relabeller, columns) in zip(signed, parts, strict=True):
                z = relabeller.compute_z(batch)
                steps = (np.abs(z) * _STEPS_PER_Z).astype(np.int32)
                layer[:, columns] = np.copysign(_FISHER_TERM_BY_Z.take(steps, mode="clip"), z)
            total = compute_directional_sum(list(signed), self.directions)
            return np.where(total >= min_statistic, compute_positions(total), np.int32(gene_count))

        for part in np.array_split(labellings, 1 + len(labellings) * gene_count // _POSITIONS_PER_CHUNK):
            yield map_in_batches(rank_batch, part, gene_count)


def compute_ranked_hypergeometric(
    positions: NDArray[np.int32], members: Mapping[str, Ints]
) -> tuple[Floats, list[int]]:
    """Apply the hypergeometric test to every prefix of each ranked gene list.

    Args:
        positions: Lists by genes. A gene that is not in a list has the number of genes as its position.
        members: The columns of each set.

    Returns:
        The lowest p-value of any prefix, as lists by sets, and for the first list the number of each set's
        genes in that prefix.
    """
    gene_count, sets = positions.shape[1], list(members.values())
    longest = int(positions[positions < gene_count].max(initial=0)) + 1
    lowest, hit_counts = np.ones((len(positions), len(sets))), [0] * len(sets)
    log_factorial = gammaln(np.arange(gene_count + 2) + 1)

    def compute_log_binomial(n: Ints | int, k: Ints | int) -> Floats:
        possible = np.logical_and(np.greater_equal(k, 0), np.less_equal(k, n))
        log_count = (
            log_factorial[n] - log_factorial[k] - log_factorial[np.where(possible, np.subtract(n, k), 0)]
        )
        return np.where(possible, log_count, -np.inf)

    for size in {set_hits.size for set_hits in sets}:
        same_size = [index for index, indices in enumerate(sets) if indices.size == size]
        hits = [np.sort(positions.take(sets[index], axis=1), axis=1) for index in same_size]
        max_hits = max(int((indices < gene_count).sum(1).max()) for indices in hits) or 1
        # The top t + 1 hold more than k members exactly if member k, from 0, has a position of at most t.
        k, t = np.arange(max_hits)[:, None], np.arange(longest)
        log_probability = (
            compute_log_binomial(t, k)
            + compute_log_binomial(gene_count - 1 - t, size - 1 - k)
            - compute_log_binomial(gene_count, size)
        )
        tails = np.c_[np.exp(log_probability).cumsum(1).clip(max=1), np.ones(max_hits)]
        for index, set_hits in zip(same_size, hits, strict=True):
            p_values = tails[np.arange(max_hits), np.minimum(set_hits[:, :max_hits], longest)]
            lowest[:, index] = p_values.min(1)
            hit_counts[index] = int(p_values[0].argmin()) + 1 if set_hits[0, 0] < gene_count else 0
    return lowest, hit_counts
