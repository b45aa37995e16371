"""AUCs, curves and calibration against scikit-learn, statsmodels and their definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from benchmarks.evidence_coverage import simulate_binormal
from caselock.errors import CaselockError
from caselock.stats import Thresholds, auc_difference, auc_interval, bootstrap_auc, validate
from caselock.stats.evidence.auc_bootstrap import make_weighted_auc

TIED_CASES = st.lists(st.tuples(st.integers(0, 4), st.booleans(), st.integers(0, 5)), max_size=25)


@given(TIED_CASES, st.lists(st.integers(1, 3), min_size=6, max_size=6))
def test_weighted_auc_matches_scikit_learn(cases, weights):
    scores, truth, patients = map(np.array, zip((2, True, 0), (2, False, 5), *cases, strict=True))
    actual = make_weighted_auc(scores * 1.0, truth, patients)(np.array([weights]))
    assert actual == pytest.approx([roc_auc_score(truth, scores, sample_weight=np.array(weights)[patients])])


@given(TIED_CASES)
def test_auc_and_average_precision_match_scikit_learn_on_small_cohorts(cases):
    scores, truth, patients = map(np.array, zip((2, True, 0), (2, False, 5), *cases, strict=True))
    result = validate(scores / 4, truth, patients, resamples=100, thresholds=Thresholds(rule_out=0.25))
    assert result.auc.estimate == pytest.approx(roc_auc_score(truth, scores))
    assert result.average_precision.estimate == pytest.approx(average_precision_score(truth, scores))
    assert result.at_thresholds.missed_positives == (truth & (scores <= 1)).sum()


def test_copies_of_a_patients_case_do_not_narrow_any_interval():
    scores, truth = simulate_binormal(np.random.default_rng(0), 60, 90, 0.75)
    once = validate(expit(scores), truth)
    copied = validate(np.tile(expit(scores), 4), np.tile(truth, 4), np.tile(np.arange(150), 4))
    assert (copied.auc.lower, copied.auc.upper) == pytest.approx((once.auc.lower, once.auc.upper))
    assert copied.average_precision.se == pytest.approx(once.average_precision.se)
    assert copied.auc_bootstrap.se == pytest.approx(once.auc.se, rel=0.06)
    assert copied.calibration.slope.se == pytest.approx(once.calibration.slope.se, rel=0.2)


def test_macro_auc_matches_scikit_learn_and_its_two_variances_agree():
    rng = np.random.default_rng(1)
    truth = rng.integers(0, 3, 400)
    probabilities = np.exp(rng.normal(size=(400, 3)) + np.eye(3)[truth])
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    scores, names = dict(zip("abc", probabilities.T, strict=True)), np.array(list("abc"))[truth]
    result = validate(scores, names)
    assert result.auc.estimate == pytest.approx(roc_auc_score(truth, probabilities, multi_class="ovr"))
    assert result.auc_bootstrap.se == pytest.approx(result.auc.se, rel=0.06)
    assert validate(scores, np.where(names == "c", "b", names)).auc.estimate is None
    with pytest.raises(CaselockError, match='"d" has no score'):
        validate(scores, np.where(names == "c", "d", names))


def test_a_perfect_score_still_has_an_interval():
    result = auc_interval(range(20), [0] * 10 + [1] * 10)
    assert 0.7 < result.lower < 0.9
    assert result.upper == result.estimate == 1
    assert auc_difference(range(20), range(20), [0, 1] * 10).p_value is None


def test_the_bootstrap_depends_on_its_seed_and_not_on_the_order_of_rows():
    scores, truth = simulate_binormal(np.random.default_rng(2), 40, 60, 0.8)
    first = bootstrap_auc(scores, truth, percentile=True)
    assert first.lower == bootstrap_auc(scores[::-1], truth[::-1], percentile=True).lower
    assert first.lower != bootstrap_auc(scores, truth, seed=1, percentile=True).lower


def test_calibration_matches_statsmodels_and_net_benefit_matches_its_definition():
    from statsmodels.api import GLM, add_constant, families

    rng = np.random.default_rng(3)
    probabilities = rng.random(500).round(2).clip(0.01, 0.99)
    truth = rng.random(500) < expit(0.5 * logit(probabilities) - 0.4)
    result = validate(probabilities, truth, resamples=0)
    slope = GLM(truth * 1.0, add_constant(logit(probabilities)), families.Binomial()).fit()
    level = GLM(truth * 1.0, np.ones(500), families.Binomial(), offset=logit(probabilities)).fit()
    actual = result.calibration
    assert (actual.slope.estimate, actual.slope.se) == pytest.approx(
        (slope.params[1], slope.bse[1]), rel=1e-5
    )
    assert actual.intercept.estimate == pytest.approx(level.params[0])
    assert actual.brier == pytest.approx(brier_score_loss(truth, probabilities))
    assert sum(score_bin.observed.total for score_bin in actual.bins) == 500
    acted = probabilities >= 0.2
    assert result.decision_curve.net_benefit[19] == pytest.approx(
        ((acted & truth).sum() - (acted & ~truth).sum() / 4) / 500
    )
    assert validate(logit(probabilities), truth, resamples=0).calibration is None


def test_internal_cases_are_never_pooled_with_external_ones():
    scores, truth = simulate_binormal(np.random.default_rng(4), 150, 150, 0.8)
    cohorts = np.array(["train", "north", "south"] * 100)
    result = validate(scores, truth, cohorts=cohorts, internal=["train"], sites=cohorts, resamples=0)
    outside = cohorts != "train"
    assert result.auc.estimate == pytest.approx(roc_auc_score(truth[outside], scores[outside]))
    assert [site.name for site in result.sites] == ["north", "south"]
    train, north, _ = result.cohorts
    difference = north.auc_minus_internal
    assert difference.estimate == pytest.approx(north.auc.estimate - train.auc.estimate)
    assert difference.upper - difference.estimate == pytest.approx(
        1.959964 * np.hypot(north.auc.se, train.auc.se)
    )
