"""Simulated signature catalogues, and cohorts whose substitutions are drawn from a catalogue."""

from collections.abc import Sequence

import numpy as np

from caselock.stats.arrays import Floats


def simulate_catalogue(signature_count: int, seed: int = 0) -> Floats:
    """Return signatures by 96 channels. Every third is flat and the others have peaks, as in COSMIC's."""
    rng = np.random.default_rng(seed)
    return np.array(
        [rng.dirichlet(np.full(96, 0.15 if index % 3 else 3)) for index in range(signature_count)]
    )


def simulate_counts(
    catalogue: Floats,
    active: Sequence[int],
    sample_count: int,
    mutation_count: int,
    seed: int = 0,
    catalogue_error: float = 0,
) -> tuple[Floats, Floats]:
    """Return each sample's counts by channel, and its true fractions by signature.

    Args:
        catalogue: Signatures by channels.
        active: The rows of the cohort's signatures. A sample has the first two, and each other with
            probability 0.5.
        sample_count: The number of samples.
        mutation_count: The number of substitutions in each sample.
        seed: The random seed.
        catalogue_error: The standard deviation of the logarithm of the true signatures' deviation from
            `catalogue`.
    """
    rng = np.random.default_rng(seed)
    is_present = rng.random((sample_count, len(active))) < 0.5
    is_present[:, :2] = True
    fractions = np.zeros((sample_count, len(catalogue)))
    fractions[:, active] = rng.dirichlet(np.ones(len(active)), sample_count) * is_present
    fractions /= fractions.sum(1, keepdims=True)
    signatures = catalogue * rng.lognormal(0, catalogue_error, catalogue.shape)
    signatures /= signatures.sum(1, keepdims=True)
    return rng.multinomial(mutation_count, fractions @ signatures).astype(np.float64), fractions


def compute_misattributed_fraction(exposures: Floats, true_fractions: Floats) -> float:
    """Return the mean total variation distance between the fractions of `exposures` and the true ones."""
    return float(np.abs(exposures / exposures.sum(1, keepdims=True) - true_fractions).sum(1).mean() / 2)
