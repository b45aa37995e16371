"""95% intervals cover, and tests keep their size, in simulation.

A design passes unless its coverage is clearly under 93%; `python -m benchmarks.evidence_coverage` runs the
same designs for longer.
"""

import numpy as np
import pytest
from scipy.stats import binom

from benchmarks import survival_coverage
from benchmarks.evidence_coverage import DESIGNS, measure_coverage, simulate_binormal
from caselock.stats import compare_subgroups

RUNS = 120


@pytest.mark.parametrize("name", DESIGNS)
def test_intervals_reach_their_nominal_coverage(name):
    assert measure_coverage(name, RUNS).covered * RUNS >= binom.ppf(0.02, RUNS, 0.93)


@pytest.mark.parametrize("name", survival_coverage.DESIGNS)
def test_competing_risks_methods_reach_their_nominal_level(name):
    assert survival_coverage.measure_coverage(name, RUNS) * RUNS >= binom.ppf(0.02, RUNS, 0.93)


@pytest.mark.parametrize("name", ["AUC 0.75, 41 + 72", "AUC 0.85, 100 + 300", "Macro-AUC 0.86, 20 + 50 + 80"])
def test_little_width_is_added_where_the_usual_interval_suffices(name):
    assert measure_coverage(name, RUNS).relative_width < (1.1 if "Macro" in name else 1.005)


def test_the_symmetric_interval_undercovers_near_an_auc_of_one():
    assert measure_coverage("AUC 0.98, 20 + 200", RUNS).reference_covered < 0.87


def test_subgroup_tests_keep_their_size_when_patients_have_several_cases():
    rng = np.random.default_rng(0)
    patients, rejected = np.repeat(np.arange(120), 3), []
    for _ in range(RUNS):
        scores, truth = simulate_binormal(rng, 60, 60, 0.8)
        cases = scores[patients] + rng.normal(0, 0.1, 360)
        [group] = compare_subgroups(cases, truth[patients], {"g": patients % 4 == 0}, patients).subgroups
        rejected.append([test.p_value < 0.05 for test in (group.auc_difference, *group.ks_tests)])
    assert np.mean(rejected, axis=0).max() <= 0.085
