"""The t-SNE map, against scikit-learn's affinities and divergence."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform
from sklearn.manifold import TSNE
from sklearn.manifold._t_sne import _joint_probabilities, _kl_divergence

from caselock.tabular.omics.discovery import embed_samples, embedding

CLUSTERS = np.arange(45) % 3
VALUES = np.random.default_rng(0).normal(size=(45, 80)) + 2 * (np.arange(80) % 3 == CLUSTERS[:, None])


def find_neighbours(points):
    return np.argsort(squareform(pdist(points)))[:, 1]


def test_the_map_has_scikit_learns_affinities_and_as_low_a_divergence():
    affinities = _joint_probabilities(squareform(pdist(VALUES, "sqeuclidean")), 5, verbose=0)
    assert embedding.compute_affinities(VALUES, 5) == pytest.approx(squareform(affinities), abs=1e-6)
    points = embed_samples(VALUES)
    peer = TSNE(perplexity=5, method="exact", init="random", random_state=0).fit(VALUES)
    assert _kl_divergence(points.ravel(), affinities, 1, 45, 2)[0] < 1.15 * peer.kl_divergence_
    assert (CLUSTERS[find_neighbours(points)] == CLUSTERS).all()
    assert (points == embed_samples(VALUES)).all()
    assert not np.allclose(points, embed_samples(VALUES, seed=1))


def test_a_large_cohort_uses_the_barnes_hut_approximation(monkeypatch):
    monkeypatch.setattr(embedding, "_MAX_EXACT_SAMPLES", 10)
    assert (CLUSTERS[find_neighbours(embed_samples(VALUES[:12], perplexity=50))] == CLUSTERS[:12]).all()


def test_identical_samples_give_finite_coordinates():
    assert np.isfinite(embed_samples(np.ones((10, 3)))).all()
