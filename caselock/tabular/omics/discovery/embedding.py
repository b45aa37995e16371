"""A two-dimensional map of samples by t-SNE (van der Maaten and Hinton 2008), with Rtsne's schedule."""

import numpy as np
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.stats.arrays import Floats
from caselock.tabular.blas_threads import limit_blas_threads

MIN_SAMPLES = 10
PRINCIPAL_COMPONENTS = 50
_MAX_EXACT_SAMPLES = 1500
"""With more, the exact gradient's quadratic cost exceeds that of the Barnes-Hut approximation."""
_ITERATIONS, _EXAGGERATED_ITERATIONS, _EXAGGERATION = 1000, 250, 12.0
_BISECTIONS = 40


def limit_perplexity(perplexity: float, sample_count: int) -> float:
    """Return `perplexity`, lowered if necessary to a third of the other samples, as Rtsne requires."""
    return min(perplexity, (sample_count - 1) / 3)


def embed_samples(values: ArrayLike, perplexity: float = 5, seed: int = 0) -> Floats:
    """Return two t-SNE coordinates for each sample, from the first 50 principal components of `values`.

    The same `values` and `seed` give the same map on one machine. Another processor may round differently,
    and t-SNE amplifies that. Only which samples are neighbours has a meaning: distances and axes have none.

    Args:
        values: Samples by features, such as logarithms of expression. They are centred and not scaled.
        perplexity: The effective number of neighbours. MOPCR used 5. See `limit_perplexity`.
        seed: The seed of the initial positions.

    Raises:
        CaselockError: A value is not finite, `perplexity` is below 1, or there are too few samples.
    """
    values = np.asarray(values, np.float64)
    if values.ndim != 2 or len(values) < MIN_SAMPLES or not np.isfinite(values).all() or not perplexity >= 1:
        raise CaselockError(
            f"values must be a finite matrix of at least {MIN_SAMPLES} samples, and perplexity at least 1."
        )
    perplexity = limit_perplexity(perplexity, len(values))
    initial = np.random.default_rng(seed).normal(0, 1e-4, (len(values), 2))
    components = _compute_principal_components(values)
    if len(values) > _MAX_EXACT_SAMPLES:
        from sklearn.manifold import TSNE

        return np.asarray(TSNE(perplexity=perplexity, init=initial).fit_transform(components), np.float64)
    with limit_blas_threads():
        return _minimise_divergence(compute_affinities(components, perplexity), initial)


def _compute_principal_components(values: Floats) -> Floats:
    centred = values - values.mean(0)
    if centred.shape[1] <= PRINCIPAL_COMPONENTS:
        return centred
    if len(centred) > centred.shape[1]:
        loadings: Floats = np.linalg.eigh(centred.T @ centred)[1]
        return centred @ loadings[:, -PRINCIPAL_COMPONENTS:]
    variances, vectors = np.linalg.eigh(centred @ centred.T)
    components: Floats = (vectors * np.sqrt(variances.clip(0)))[:, -PRINCIPAL_COMPONENTS:]
    return components


def compute_affinities(points: Floats, perplexity: float) -> Floats:
    """Return t-SNE's joint probabilities for `points`, whose Gaussian kernels each have `perplexity`."""
    size, norms = len(points), np.square(points).sum(1)
    is_other = ~np.eye(size, dtype=np.bool_)
    distances = (norms[:, None] + norms - 2 * points @ points.T)[is_other].reshape(size, -1)
    distances -= distances.min(1, keepdims=True)
    distances /= distances.mean(1, keepdims=True).clip(1e-300)
    log_precisions, step = np.zeros((size, 1)), 16.0
    for _ in range(_BISECTIONS):
        exponents = (distances * -np.exp(log_precisions)).clip(-60)
        kernels = np.exp(exponents)
        totals = kernels.sum(1, keepdims=True)
        entropies = np.log(totals) - np.vecdot(kernels, exponents)[:, None] / totals
        log_precisions += np.where(entropies > np.log(perplexity), step, -step)
        step /= 2
    conditional = np.zeros((size, size))
    conditional[is_other] = (kernels / totals).ravel()
    return (conditional + conditional.T) / (2 * size)


def _minimise_divergence(affinities: Floats, initial: Floats) -> Floats:
    """Descend the exact gradient of the Kullback-Leibler divergence, with momentum and adaptive gains."""
    size = len(initial)
    learning_rate = 4 * max(size / _EXAGGERATION / 4, 50)
    positions, velocity, gains = initial.copy(), np.zeros_like(initial), np.ones_like(initial)
    # Smaller affinities would make subnormal numbers, on which arithmetic is slow.
    target = (_EXAGGERATION * affinities.clip(1e-15)).astype(np.float32)
    left, right = np.ones((size, 4), np.float32), np.ones((4, size), np.float32)
    kernel, forces = np.empty_like(target), np.empty_like(target)
    for iteration in range(_ITERATIONS):
        if iteration == _EXAGGERATED_ITERATIONS:
            target /= _EXAGGERATION
        # One product gives 1 + |a - b|^2 = a . (-2 b) + 1 (|b|^2 + 1) + |a|^2 1 for every pair.
        norms = np.vecdot(positions, positions)
        left[:, :2], left[:, 3], right[:2], right[2] = positions, norms, -2 * positions.T, norms + 1
        np.reciprocal(np.matmul(left, right, out=kernel), out=kernel)
        np.fill_diagonal(kernel, 0)
        np.multiply(kernel, -1 / (left[:, 2] @ kernel).sum(), out=forces)
        forces += target
        forces *= kernel
        sums = forces @ left
        gradient = sums[:, 2:3] * positions - sums[:, :2]
        gains = np.maximum(np.where(velocity * gradient < 0, gains + 0.2, gains * 0.8), 0.01)
        velocity *= 0.5 if iteration < _EXAGGERATED_ITERATIONS else 0.8
        velocity -= learning_rate * gains * gradient
        positions += velocity
    centred: Floats = positions - positions.mean(0)
    return centred
