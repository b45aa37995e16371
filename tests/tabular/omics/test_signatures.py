"""Exposures to mutational signatures, against expectation-maximisation and by simulation."""

import numpy as np
import pytest
from scipy.optimize import nnls

from benchmarks.signature_cohort import compute_misattributed_fraction, simulate_catalogue, simulate_counts
from caselock.errors import CaselockError
from caselock.tabular.omics.discovery import fit_exposures

CATALOGUE = simulate_catalogue(40)
ACTIVE = [0, 1, 2, 3, 4]


def test_the_unselected_fit_is_the_maximum_that_expectation_maximisation_reaches():
    catalogue = CATALOGUE[:10]
    counts, _ = simulate_counts(catalogue, ACTIVE, 5, 300)
    expected = np.ones((5, 10))
    for _ in range(5000):
        expected *= (counts / (expected @ catalogue)) @ catalogue.T
    assert fit_exposures(counts, 7 * catalogue, select=False) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(("mutation_count", "max_error"), [(100, 0.15), (5000, 0.02)])
def test_selection_finds_the_cohorts_signatures_and_beats_least_squares(mutation_count, max_error):
    counts, fractions = simulate_counts(CATALOGUE, ACTIVE, 30, mutation_count)
    exposures = fit_exposures(counts, CATALOGUE)
    assert np.flatnonzero(exposures.any(0)).tolist() == ACTIVE
    assert exposures.sum(1) == pytest.approx(mutation_count)
    least_squares = np.array([nnls(CATALOGUE.T, row)[0] for row in counts])
    error = compute_misattributed_fraction(exposures, fractions)
    assert error < min(max_error, 0.6 * compute_misattributed_fraction(least_squares, fractions))


def test_a_signature_of_one_sample_is_found_and_small_or_absent_samples_are_not_fitted():
    counts, _ = simulate_counts(CATALOGUE, ACTIVE, 40, 1000)
    counts[0] = np.random.default_rng(0).multinomial(60, CATALOGUE[20])
    counts[1], counts[2] = np.arange(96) < 19, np.nan
    exposures = fit_exposures(counts, CATALOGUE)
    assert exposures[0, 20] > 50
    assert np.flatnonzero(np.isnan(exposures).all(1)).tolist() == [1, 2]


def test_duplicate_signatures_and_impossible_channels_are_fitted():
    catalogue = np.array([[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0]])
    [exposures] = fit_exposures([[30, 30, 40, 1]], catalogue)
    assert (exposures[:2].sum(), exposures[2]) == pytest.approx((60.6, 40.4), abs=0.1)


@pytest.mark.parametrize(
    ("counts", "catalogue"), [([[1, 2]], [[1, 2, 3]]), ([[1, -2]], [[1, 2]]), ([[1, 2]], [[0, 0]])]
)
def test_invalid_arrays_are_refused(counts, catalogue):
    with pytest.raises(CaselockError, match=r"counts|catalogue"):
        fit_exposures(counts, catalogue)
