"""Riley's sample-size criteria, against pmsampsize."""

import numpy as np
import pytest
from scipy.special import expit, ndtri

from caselock.errors import CaselockError
from caselock.stats.sample_size import compute_max_r2, compute_sample_size, convert_auc_to_r2


# The examples of pmsampsize's manual and tests, with the results of its Python version 0.1.0.
@pytest.mark.parametrize(
    ("parameter_count", "prevalence", "r2", "expected"),
    [
        (24, 0.174, 0.288, (623, 662, 221)),
        (24, 0.174, 0.55, (255, 532, 221)),
        (36, 0.174, 0.288, (934, 992, 221)),
        (24, 0.25, 0.288, (623, 590, 289)),
    ],
)
def test_the_criteria_agree_with_pmsampsize(parameter_count, prevalence, r2, expected):
    size = compute_sample_size(parameter_count, prevalence, r2)
    assert (size.for_shrinkage, size.for_optimism, size.for_overall_risk) == expected
    assert size.required == max(expected)


def test_the_example_with_a_c_statistic_agrees_with_pmsampsize():
    size = compute_sample_size(24, 0.174, convert_auc_to_r2(0.89, 0.174))
    assert (size.for_shrinkage, size.for_optimism, size.for_overall_risk) == (615, 660, 221)


def test_the_default_is_15_percent_of_the_maximum_r2():
    assert [round(compute_max_r2(prevalence), 2) for prevalence in (0.5, 0.2, 0.05)] == [0.75, 0.63, 0.33]
    assert compute_sample_size(10, 0.5) == compute_sample_size(10, 0.5, 0.15 * 0.75)


@pytest.mark.parametrize(("auc", "prevalence"), [(0.89, 0.174), (0.7, 0.5)])
def test_an_auc_converts_to_the_r2_of_a_simulated_cohort(auc, prevalence):
    separation, truth = np.sqrt(2) * ndtri(auc), np.arange(200_000) < 200_000 * prevalence
    scores = np.random.default_rng(0).normal(separation * truth)
    risk = expit(np.log(prevalence / (1 - prevalence)) + separation * (scores - separation / 2))
    gain = np.log(np.where(truth, risk / prevalence, (1 - risk) / (1 - prevalence))).mean()
    assert convert_auc_to_r2(auc, prevalence) == pytest.approx(1 - np.exp(-2 * gain), abs=0.003)


@pytest.mark.parametrize(("prevalence", "r2", "message"), [(0, None, "prevalence"), (0.174, 0.7, "0.603")])
def test_impossible_inputs_are_refused(prevalence, r2, message):
    with pytest.raises(CaselockError, match=message):
        compute_sample_size(5, prevalence, r2)
