"""Single-sample gene set enrichment (Barbie and others 2009)."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from caselock.errors import CaselockError
from caselock.runtime.threads import map_in_threads
from caselock.stats.arrays import Floats, Ints
from caselock.stats.evidence.ranks import compute_midranks
from caselock.tabular.omics.genes import GENE_MAP_HINT, Expression

GeneSets = Mapping[str, Iterable[str]]
MIN_SIZE = 15
_VALUES_PER_CHUNK = 200_000


@dataclass(frozen=True)
class PathwayScores:
    """The ssGSEA scores of a matrix."""

    sizes: dict[str, int]
    """The number of each scored set's genes that the matrix has."""
    values: Floats
    """By sample and set. NaN where a sample has too few of the set's genes."""


def index_gene_sets(
    gene_sets: GeneSets, genes: Sequence[str], min_size: int, max_size: float = np.inf
) -> dict[str, Ints]:
    """Return the indices in `genes` of each set's members.

    Only the sets with `min_size` to `max_size` members among `genes`, and not all of them, are included.
    """
    index_by_gene = {gene: position for position, gene in enumerate(genes)}
    members = {
        name: sorted({index_by_gene[gene] for gene in set_genes if gene in index_by_gene})
        for name, set_genes in gene_sets.items()
    }
    max_size = min(max_size, len(genes) - 1)
    return {
        name: np.array(indices) for name, indices in members.items() if min_size <= len(indices) <= max_size
    }


def select_scorable_sets(
    gene_sets: GeneSets, genes: Sequence[str], min_size: int = MIN_SIZE
) -> dict[str, Ints]:
    """Return the indices in `genes` of each set that has at least `min_size` of them, and not all.

    Raises:
        CaselockError: If there is no such set.
    """
    if members := index_gene_sets(gene_sets, genes, min_size):
        return members
    raise CaselockError(
        f"No gene set has {min_size} of its genes, and not all, in the matrix.\n"
        f"Check that both use the same ids. {GENE_MAP_HINT}"
    )


def compute_ssgsea(expression: Expression, gene_sets: GeneSets, min_size: int = MIN_SIZE) -> PathwayScores:
    """Compute each sample's raw enrichment score for each gene set.

    The score equals gseapy's ES. Its NES is not computed, because that depends on the other samples. The
    running sum has a closed form in the ranks. Tied genes share their mean rank, and a gene that a sample
    lacks is left out of that sample's ranking.

    Args:
        expression: The samples to score.
        gene_sets: Gene symbols by set name.
        min_size: The number of a set's genes that a sample needs.

    Raises:
        CaselockError: If no set has enough of the matrix's genes.
    """
    members = select_scorable_sets(gene_sets, expression.genes, min_size)
    sizes, member_indices = (
        [indices.size for indices in members.values()],
        np.concatenate(list(members.values())),
    )
    sum_by_set = partial(np.add.reduceat, indices=np.cumsum(sizes) - sizes, axis=1, dtype=np.float64)

    def score_chunk(values: Floats) -> Floats:
        ranks = compute_midranks(values)
        gene_counts, member_ranks = (ranks > 0).sum(1, keepdims=True), ranks.take(member_indices, axis=1)
        hits, weights = (
            sum_by_set(member_ranks > 0),
            np.sqrt(np.sqrt(member_ranks)),
        )  # Barbie's exponent of 0.25
        with np.errstate(invalid="ignore", divide="ignore"):
            hit_term = sum_by_set(member_ranks * weights) / sum_by_set(weights)
            miss_term = (gene_counts * (gene_counts + 1) / 2 - sum_by_set(member_ranks)) / (
                gene_counts - hits
            )
        return np.where((hits >= min_size) & (hits < gene_counts), hit_term - miss_term, np.nan)

    step = max(_VALUES_PER_CHUNK // max(len(expression.genes), member_indices.size), 1)
    parts = (expression.values[start : start + step] for start in range(0, len(expression.samples), step))
    return PathwayScores(
        dict(zip(members, sizes, strict=True)), np.concatenate([*map_in_threads(score_chunk, parts)])
    )
