import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score
from statsmodels.stats.proportion import proportion_confint

from caselock.stats import compute_auc, compute_lower_bound, compute_min_trials, proportion
from caselock.stats.binomial import compute_p_value

counts = st.integers(1, 2000).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n)))


@given(counts)
def test_interval_agrees_with_statsmodels(pair):
    hits, total = pair
    share = proportion(np.arange(total) < hits)
    assert (share.lower, share.upper) == pytest.approx(proportion_confint(hits, total, method="beta"))


@given(counts, st.floats(0.01, 0.99))
def test_one_sided_bound_and_p_value_agree_with_scipy_binomtest(pair, rate):
    reference = binomtest(*pair, rate, alternative="greater")
    assert compute_p_value(*pair, rate) == pytest.approx(reference.pvalue)
    assert compute_lower_bound(*pair) == pytest.approx(reference.proportion_ci().low, abs=1e-9)


@pytest.mark.parametrize(("rate", "needed"), [(0.9, 29), (0.95, 59), (0.98, 149), (0.99, 299)])
def test_trials_needed_is_the_first_run_that_reaches_the_rate(rate, needed):
    assert compute_min_trials(rate) == needed
    assert compute_lower_bound(needed - 1, needed - 1) < rate <= compute_lower_bound(needed, needed)


def test_copies_of_a_patient_add_no_certainty():
    once = np.arange(50) < 45
    copied = proportion(np.repeat(once, 4), np.repeat(np.arange(50), 4))
    assert (copied.lower, copied.upper) == pytest.approx((proportion(once).lower, proportion(once).upper))


def test_interval_covers_when_a_patients_cases_are_correlated():
    random = np.random.default_rng(1)
    covered = 0
    for _ in range(1000):
        patients = np.repeat(np.arange(80), random.geometric(0.4, 80))
        share = proportion(random.random(patients.size) < random.beta(0.45, 0.05, 80)[patients], patients)
        covered += share.lower <= 0.9 <= share.upper
    assert covered >= 950


@given(st.lists(st.tuples(st.integers(0, 8), st.booleans()), min_size=1))
def test_auc_agrees_with_scikit_learn(cases):
    scores, truth = zip(*cases, strict=True)
    expected = pytest.approx(roc_auc_score(truth, scores)) if len(set(truth)) == 2 else None
    assert compute_auc(scores, truth) == expected
