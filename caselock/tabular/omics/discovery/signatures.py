"""Exposures to known mutational signatures, by maximum likelihood with stepwise selection."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import nnls
from scipy.special import ndtri

from caselock.errors import CaselockError
from caselock.stats.arrays import Floats, Ints

MIN_MUTATIONS = 20
"""A sample with fewer substitutions is not fitted."""
_ALPHA = 0.05
_MIN_GAIN = 1.0
"""The gain in log-likelihood for which a sample retains one of the cohort's signatures, as in AIC."""
_COHORT_GAIN_PER_MUTATION, _SAMPLE_GAIN_PER_MUTATION = 0.01, 0.001
"""Further minimum gains. No catalogue is exact, so with many mutations most signatures would pass a test."""
_MIN_PROBABILITY = 1e-9
"""The floor of a signature's channels, so that no mutation is impossible."""
_TOLERANCE, _MAX_ITERATIONS, _MAX_HALVINGS, _ADDITIONS_TRIED = 1e-6, 100, 30, 3


class _Mixture(NamedTuple):
    """The catalogue's rows `indices`, with positive `fractions` that sum to 1."""

    indices: Ints
    fractions: Floats
    log_likelihood: float


def fit_exposures(counts: ArrayLike, catalogue: ArrayLike, select: bool = True) -> Floats:
    """Return the number of each sample's mutations that is attributed to each signature.

    A sample's counts are modelled as multinomial, from a mixture of signatures. Many signatures are alike,
    so a fit to all of them attributes noise to several. The cohort's signatures are therefore selected first:
    those that pass a likelihood-ratio test in the pooled counts or in any one sample, with Bonferroni's
    correction. Each sample then retains those that raise its own likelihood.

    Args:
        counts: Samples by channels, such as the 96 trinucleotide substitutions. A row of NaN is absent.
        catalogue: Signatures by the same channels. Each row is scaled to sum to 1.
        select: If false, return the maximum-likelihood fit to every signature.

    Returns:
        Samples by signatures. A row sums to its sample's count, or is NaN below `MIN_MUTATIONS`.

    Raises:
        CaselockError: The shapes disagree, a value is negative or infinite, or a signature is all zeros.
    """
    counts, catalogue = np.asarray(counts, np.float64), np.asarray(catalogue, np.float64)
    if counts.ndim != 2 or catalogue.ndim != 2 or counts.shape[1] != catalogue.shape[1] or not catalogue.size:
        raise CaselockError("counts and catalogue must be matrices with the same channels as columns.")
    if (counts < 0).any() or np.isinf(counts).any():
        raise CaselockError("counts must be finite, and not negative.")
    if not (np.isfinite(catalogue).all() and (catalogue >= 0).all() and catalogue.any(1).all()):
        raise CaselockError("Each signature of catalogue needs finite, non-negative values, not all 0.")
    catalogue = (catalogue / catalogue.sum(1, keepdims=True)).clip(_MIN_PROBABILITY)
    rows = np.flatnonzero(counts.sum(1) >= MIN_MUTATIONS)
    exposures = np.full((len(counts), len(catalogue)), np.nan)
    if not rows.size:
        return exposures
    candidates = _select_cohort_signatures(counts[rows], catalogue) if select else np.arange(len(catalogue))
    exposures[rows] = 0
    for row in rows:
        spectrum = _Spectrum(counts[row], catalogue[candidates])
        penalty = max(_MIN_GAIN, _SAMPLE_GAIN_PER_MUTATION * counts[row].sum())
        mixture = spectrum.select_signatures(penalty) if select else spectrum.fit_all()
        exposures[row, candidates[mixture.indices]] = mixture.fractions * counts[row].sum()
    return exposures


def _select_cohort_signatures(counts: Floats, catalogue: Floats) -> Ints:
    """Return the signatures that the pooled `counts` need, and those that any sample needs besides."""

    def compute_penalty(test_count: int, mutation_count: float) -> float:
        # An absent signature's fraction is on the boundary, so the test is one-sided.
        return float(max(ndtri(_ALPHA / test_count) ** 2 / 2, _COHORT_GAIN_PER_MUTATION * mutation_count))

    penalty = compute_penalty(len(catalogue), counts.sum())
    pooled = _Spectrum(counts.sum(0), catalogue).select_signatures(penalty).indices
    selected = [pooled]
    for sample_counts in counts:
        spectrum = _Spectrum(sample_counts, catalogue)
        penalty = compute_penalty(len(catalogue) * len(counts), sample_counts.sum())
        selected.append(spectrum.add_signatures(spectrum.fit_mixture(pooled), penalty).indices)
    return np.unique(np.concatenate(selected))


class _Spectrum:
    """One vector of channel counts, and its fits to subsets of a catalogue."""

    def __init__(self, counts: Floats, catalogue: Floats) -> None:
        is_observed = counts > 0
        self._counts, self._catalogue = counts[is_observed], catalogue[:, is_observed]
        self._total = float(counts.sum())
        self._root_weights = np.sqrt(self._counts / self._total)

    def fit_all(self) -> _Mixture:
        """Return the maximum-likelihood mixture of the entire catalogue."""
        return self.fit_mixture(np.arange(len(self._catalogue)))

    def fit_mixture(self, indices: Ints, initial: Floats | None = None) -> _Mixture:
        """Maximise the likelihood over the signatures `indices`, from the fractions `initial`.

        This is Wang's (2007) constrained Newton method, whose steps are non-negative least-squares fits.
        """
        signatures = self._catalogue[indices]
        fractions = np.full(indices.size, 1 / indices.size) if initial is None else initial / initial.sum()
        probabilities = fractions @ signatures
        log_likelihood = float(self._counts @ np.log(probabilities))
        design, target = np.ones((self._counts.size + 1, indices.size)), np.zeros(self._counts.size + 1)
        target[-1] = 1
        for _ in range(_MAX_ITERATIONS):
            ratios = signatures / probabilities
            # By concavity, the steepest directional derivative bounds the remaining gain.
            if (ratios @ self._counts).max() - self._total < _TOLERANCE * self._total:
                break
            design[:-1] = ((ratios - 2) * self._root_weights).T
            proposal = nnls(design, target, maxiter=30 * indices.size + 100)[0]
            proposal /= proposal.sum()
            for _ in range(_MAX_HALVINGS):
                proposed_probabilities = proposal @ signatures
                if (value := float(self._counts @ np.log(proposed_probabilities))) >= log_likelihood:
                    break
                proposal = (proposal + fractions) / 2
            else:
                break
            fractions, probabilities, log_likelihood = proposal, proposed_probabilities, value
        return _Mixture(indices[fractions > 0], fractions[fractions > 0], log_likelihood)

    def select_signatures(self, penalty: float) -> _Mixture:
        """Return a mixture in which each signature adds at least `penalty` to the log-likelihood."""
        mixture = self._remove_signatures(self.fit_all(), penalty)
        # An addition can make another signature redundant, which amounts to an exchange.
        while True:
            for extended in self._iterate_additions(mixture):
                reduced = self._remove_signatures(extended, penalty)
                cost = penalty * (reduced.indices.size - mixture.indices.size) + _TOLERANCE * self._total
                if reduced.log_likelihood - mixture.log_likelihood > cost:
                    mixture = reduced
                    break
            else:
                return mixture

    def add_signatures(self, mixture: _Mixture, penalty: float) -> _Mixture:
        """Extend `mixture` for as long as a signature adds `penalty` to the log-likelihood."""
        while extensions := list(self._iterate_additions(mixture)):
            best = max(extensions, key=lambda extended: extended.log_likelihood)
            if best.log_likelihood - mixture.log_likelihood < penalty:
                break
            mixture = best
        return mixture

    def _remove_signatures(self, mixture: _Mixture, penalty: float) -> _Mixture:
        """Remove the signature that contributes least, for as long as that costs less than `penalty`."""
        while mixture.indices.size > 1:
            ratios = self._compute_ratios(mixture)[mixture.indices]
            information = (ratios * self._counts) @ ratios.T
            variances = np.linalg.pinv(information, hermitian=True).diagonal().clip(1e-300)
            # Wald's statistics only order the attempts. The likelihood ratio decides.
            for position in np.argsort(mixture.fractions**2 / variances, kind="stable"):
                others = np.delete(mixture.indices, position)
                reduced = self.fit_mixture(others, np.delete(mixture.fractions, position) + 0.01)
                if mixture.log_likelihood - reduced.log_likelihood < penalty:
                    mixture = reduced
                    break
            else:
                break
        return mixture

    def _iterate_additions(self, mixture: _Mixture) -> Iterator[_Mixture]:
        """Yield `mixture` refitted with each of the few absent signatures that have the best score tests."""
        ratios = self._compute_ratios(mixture)
        gradients = ratios @ self._counts - self._total
        gradients[mixture.indices] = -math.inf
        weighted = ratios * self._root_weights
        basis = np.linalg.qr(weighted[mixture.indices].T)[0]
        information = np.square(weighted - weighted @ basis @ basis.T).sum(1)
        scores = gradients / np.sqrt(information.clip(1e-12))
        for index in np.argsort(-scores, kind="stable")[:_ADDITIONS_TRIED]:
            if scores[index] > 0:
                yield self.fit_mixture(np.append(mixture.indices, index), np.append(mixture.fractions, 0.05))

    def _compute_ratios(self, mixture: _Mixture) -> Floats:
        """Return each signature's probabilities, divided by those of `mixture`."""
        ratios: Floats = self._catalogue / (mixture.fractions @ self._catalogue[mixture.indices])
        return ratios
