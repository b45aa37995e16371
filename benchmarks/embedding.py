"""The t-SNE map of `omics discover`, against scikit-learn's."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE, trustworthiness

from benchmarks.timing import Row, Run, build_row, require_agreement
from caselock.stats.arrays import Floats
from caselock.tabular.omics.discovery import embed_samples


def _embed_with_scikit_learn(values: Floats) -> Floats:
    components = PCA(50, random_state=0).fit_transform(values)
    return np.asarray(TSNE(perplexity=5, init="random", random_state=0).fit_transform(components), np.float64)


def _measure_embedding(embed: Callable[[Floats], Floats], values: Floats) -> tuple[Run, float]:
    """Return the duration of `embed`, and how well its map of `values` preserves neighbours."""
    start = time.perf_counter()
    points = embed(values)
    return Run(time.perf_counter() - start, 0), float(trustworthiness(values, points))


def embedding(_: Path, rows: int) -> Iterator[Row]:
    """Yield a timing for 140 samples, as in MOPCR, and for up to 1,000, with up to 10,000 genes."""
    rng, gene_count = np.random.default_rng(0), max(min(10_000, rows), 100)
    for sample_count in sorted({140, max(min(1000, rows), 140)}):
        factors = rng.normal(size=(sample_count, 10)) + 2 * np.eye(10)[rng.integers(0, 4, sample_count)]
        values = factors @ rng.normal(size=(10, gene_count)) + rng.normal(0, 3, (sample_count, gene_count))
        (ours, our_quality), (peer, peer_quality) = (
            _measure_embedding(embed, values) for embed in (embed_samples, _embed_with_scikit_learn)
        )
        require_agreement(our_quality > peer_quality - 0.02, True)
        yield build_row(f"t-SNE, {sample_count:,} samples, {gene_count:,} genes", [ours], [peer])
