"""Association and prioritisation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import rankdata, spearmanr
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from caselock.errors import CaselockError
from caselock.stats import associate, compute_auc, prioritize
from caselock.stats.evidence import out_of_fold, prioritization
from tests.samples import build_tied_cohort


@pytest.fixture
def cohort():
    rng = np.random.default_rng(0)
    grade, age = rng.integers(0, 2, 400), rng.normal(55, 10, 400)
    scores = rng.normal(size=400) + grade
    return scores, rng.random(400) < expit(0.7 * scores + 1.5 * grade - 1.5), grade, age


def test_logistic_regression_matches_statsmodels(cohort):
    from statsmodels.api import Logit, add_constant

    scores, truth, grade, age = cohort
    model = associate(scores, truth, adjust={"grade": grade, "age": age}).logistic
    full, base = (
        Logit(truth, add_constant(np.column_stack(x))).fit(disp=0)
        for x in ((scores, grade, age), (grade, age))
    )
    assert not model.penalised
    assert [term.coefficient for term in model.terms] == pytest.approx(full.params[1:])
    assert [term.odds_ratio.lower for term in model.terms] == pytest.approx(np.exp(full.conf_int()[1:, 0]))
    assert [term.odds_ratio.p_value for term in model.terms] == pytest.approx(full.pvalues[1:])
    assert model.likelihood_ratio.chi_square == pytest.approx(2 * (full.llf - base.llf))
    assert model.odds_ratio_per_sd.estimate == pytest.approx(np.exp(full.params[1] * scores.std(ddof=1)))


def test_median_split_retains_covariates_that_change_the_odds_ratio_by_ten_percent(cohort):
    scores, truth, grade, age = cohort
    split = associate(scores, truth, adjust={"grade": grade, "age": age}).median_split
    high = scores > np.median(scores)
    assert split.crude_odds_ratio.estimate == pytest.approx(
        (high & truth).sum() * (~high & ~truth).sum() / (high & ~truth).sum() / (~high & truth).sum()
    )
    assert [(confounder.variable, confounder.kept) for confounder in split.confounders] == [
        ("grade", True),
        ("age", False),
    ]
    assert split.adjusted_odds_ratio.estimate == pytest.approx(split.confounders[0].odds_ratio)


def test_firth_fit_under_separation_matches_r_brglm2():
    data = build_tied_cohort()
    model = associate(
        data["score"], data["event"] | (data["stage"] == "c"), adjust={"stage": data["stage"]}
    ).logistic
    assert model.penalised
    assert [t.coefficient for t in model.terms] == pytest.approx(
        [0.03678652, -0.11774685, 3.27810225], abs=1e-5
    )
    assert [t.odds_ratio.se for t in model.terms] == pytest.approx(
        [0.14011466, 0.50122320, 1.49186176], abs=1e-5
    )


def test_a_penalised_limit_lies_on_the_profile_likelihood():
    """In a 2 by 2 table, Firth's penalty adds a half to each cell."""
    odds_ratio = associate([1] * 8 + [0] * 12, [1] * 11 + [0] * 9).logistic.terms[0].odds_ratio
    assert odds_ratio.estimate == pytest.approx(8.5 * 9.5 / (0.5 * 3.5))

    def compute_profile_likelihood(ratio):
        low = np.linspace(-12, 5, 40_000)
        high = low + np.log(ratio)
        return (8.5 * high - 9 * np.logaddexp(0, high) + 3.5 * low - 13 * np.logaddexp(0, low)).max()

    for limit in (odds_ratio.lower, odds_ratio.upper):
        assert 2 * (
            compute_profile_likelihood(odds_ratio.estimate) - compute_profile_likelihood(limit)
        ) == pytest.approx(3.8415, abs=1e-3)


def test_missing_values_are_counted_and_collinear_covariates_are_named(cohort):
    scores, truth, grade, age = cohort
    age = np.where(np.arange(400) < 7, np.nan, age.round())
    result = associate(
        scores, truth, correlate={"age": age}, adjust={"age": age, "g": grade, "twice": grade * 2}
    )
    assert (result.logistic.missing, result.logistic.cases, result.correlations[0].missing) == (7, 393, 7)
    assert result.notes == ("twice follows from the terms before it, and is left out.",)
    actual = result.correlations[0].spearman
    assert (actual.estimate, actual.p_value) == pytest.approx(tuple(spearmanr(scores[7:], age[7:])))


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 3), st.booleans(), st.sampled_from("abc")), max_size=14))
def test_any_small_table_has_finite_odds_ratios(rows):
    scores, truth, stage = zip((0, True, "a"), (1, False, "a"), *rows, strict=True)
    ratio = associate(scores, truth, adjust={"stage": stage}).logistic.odds_ratio_per_sd
    assert 0 < ratio.lower < ratio.estimate < ratio.upper < 1e12


def test_out_of_fold_predictions_match_scikit_learn(cohort):
    scores, truth, grade, age = cohort
    features = np.column_stack([scores, grade, age])
    fold = out_of_fold.assign_folds(features, truth, seed=0)
    peer = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-10))
    ranks = [
        rankdata(peer.fit(features[fold != k], truth[fold != k]).decision_function(features))
        for k in range(5)
    ]
    assert out_of_fold.predict_out_of_fold(features, truth, fold).held_out == pytest.approx(
        np.choose(fold, ranks)
    )


def test_cross_validation_does_not_bias_a_ranking_by_categories():
    rng, ppvs = np.random.default_rng(0), []
    for _ in range(60):
        subtype = rng.random(240) < 0.25
        truth = rng.random(240) < np.where(subtype, 0.7, 0.2)
        [ranking] = prioritize(None, truth, {"subtype": subtype}, rates=[0.1]).rankings
        assert (ranking.auc.estimate, ranking.rates[0].tested) == (
            pytest.approx(compute_auc(subtype, truth)),
            24,
        )
        ppvs.append(ranking.rates[0].ppv.estimate)
    assert np.mean(ppvs) == pytest.approx(0.7, abs=0.03)  # pooling the folds' probabilities gives 0.6


def test_many_useless_clinical_variables_rank_no_better_than_chance():
    rng = np.random.default_rng(1)
    clinical = {f"noise {n}": rng.normal(size=200) for n in range(60)}
    [ranking] = prioritize(None, np.arange(200) < 80, clinical).rankings
    assert ranking.auc.estimate < 0.6  # on the fitted cases it is over 0.8


def test_testing_yield_at_each_rate_and_in_an_external_cohort():
    scores, truth = [9, 8, 7, 7, 5, 4, 3, 2, 1, 0], [1, 0, 1, 1, 0, 0, 1, 0, 0, 0]
    result = prioritize(scores, truth, rates=[0.05, 0.3, 0.4], external={"b": ([8, 7, 1], [0, 1, 1])})
    nobody, tied, top = result.rankings[0].rates
    assert (nobody.tested, nobody.ppv, tied.threshold, tied.tested) == (0, None, 8, 2)
    assert (top.ppv.estimate, top.sensitivity.estimate) == (0.75, 0.75)
    assert (top.enrichment, top.tests_per_positive) == pytest.approx((0.75 / 0.4, 4 / 3))
    external_yield = result.external[0].model.rates[2]
    assert (external_yield.threshold, external_yield.tested, external_yield.found) == (7, 2, 1)
    with pytest.raises(CaselockError, match="fraction above 0"):
        prioritization.find_testing_threshold(scores, 20)
