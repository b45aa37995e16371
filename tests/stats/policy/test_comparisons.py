import math

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import t as student_t
from statsmodels.stats.power import NormalIndPower

from benchmarks.therapy_simulation import simulate_cohort
from caselock.stats.policy import NO_PLAN, Cohort, Run, analyse_policy
from caselock.stats.policy.comparisons import SupportRule, compute_sample_size


@pytest.mark.parametrize("fraction", [0.5, 0.08])
def test_the_sample_size_agrees_with_statsmodels(fraction):
    first_arm = NormalIndPower().solve_power(
        0.5 / 1.2, alpha=0.05, power=0.8, ratio=(1 - fraction) / fraction
    )
    size = compute_sample_size(np.array([fraction]), np.array([1 - fraction]), 1.2**2, 0.5)
    assert size == pytest.approx(first_arm / fraction, rel=1e-3)


def test_the_sample_size_gives_its_power_under_confounding():
    random = np.random.default_rng(0)
    propensity = expit(2 * random.normal(size=100_000) - 1)
    x = random.normal(size=(2_000, math.ceil(compute_sample_size(propensity, 1 - propensity, 1, 0.5))))
    received = random.random(x.shape) < expit(2 * x - 1)
    outcome = x + 0.5 * received + random.normal(size=x.shape)
    residuals = received - expit(2 * x - 1)
    z = (residuals * (outcome - x - 0.5 * expit(2 * x - 1))).sum(axis=1) / np.linalg.norm(residuals, axis=1)
    assert (z > 1.96).mean() == pytest.approx(0.8, abs=0.03)


def test_support_needs_more_patients_for_a_rarer_plan():
    rule = SupportRule(min_recipients=10, min_propensity=0.05, neighbour_fraction=0.2, min_neighbours=60)
    assert [rule.count_patients(fraction) for fraction in (0.25, 0.1, 0.04)] == [40, 500, math.inf]


def test_the_comparison_that_lacks_overlap_is_named():
    random = np.random.default_rng(0)
    received = np.concatenate([np.repeat([0, 1], [95, 5]), np.repeat([0, 1], 50)])
    is_positive = np.arange(200) < 100
    outcomes = {"pcr": (random.random(200) < 0.3) * 1.0}
    groups = {"positive": is_positive, "negative": ~is_positive}
    cohort = Cohort(("A", "B", "C"), received, outcomes, np.empty((200, 0)), (), None, groups, "HER2")
    comparisons = analyse_policy([Run(cohort, np.full(200, NO_PLAN))], randomised=True).comparisons
    by_name = {(entry.group, entry.other_plan): entry for entry in comparisons}
    rare, balanced, absent = (
        by_name[f"HER2 {key}", plan]
        for key, plan in (("positive", "B"), ("negative", "B"), ("negative", "C"))
    )
    assert (rare.lacks_overlap, balanced.lacks_overlap, absent.lacks_overlap) == (True, False, True)
    assert (rare.usual_recipients, rare.other_recipients, absent.patients_needed) == (95, 5, None)
    assert balanced.patients_needed == balanced.trial_patients_needed
    assert rare.patients_needed / rare.trial_patients_needed == pytest.approx(0.25 / (0.95 * 0.05), rel=0.01)


def test_every_p_value_agrees_with_its_interval_and_with_the_verdict():
    simulation = simulate_cohort(300, "interaction", 0, features=4)
    runs = [
        Run(simulation.cohort, policy) for policy in (simulation.best, np.full(300, NO_PLAN), simulation.best)
    ]
    analysis = analyse_policy(runs, "rcb", randomised=True)
    values = [policy.get_value(outcome) for policy in analysis.policies for outcome in ("pcr", "rcb")]
    differences = [d for value in values for d in (value.minus_observed, value.minus_recommended) if d.se]
    assert len(differences) >= 6
    for difference in differences:
        assert difference.p_value == pytest.approx(
            2 * student_t.sf(abs(difference.estimate) / difference.se, difference.df)
        )
        assert (difference.lower, difference.upper) == pytest.approx(
            student_t.interval(0.95, difference.df, difference.estimate, difference.se)
        )
    assert (analysis.difference.p_value < 0.05) == (analysis.verdict != "inconclusive")
