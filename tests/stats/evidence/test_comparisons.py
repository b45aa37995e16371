"""Subgroups, concordance and models against each other, checked with SciPy and statsmodels."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, cohen_kappa_score

from benchmarks.evidence_coverage import simulate_binormal
from caselock.stats import Thresholds, compare_aucs, compare_models, compare_subgroups, concordance
from caselock.stats.evidence.inference import adjust_holm
from caselock.stats.evidence.kolmogorov import compute_ks_test


def test_a_subgroup_is_tested_against_the_rest_and_not_the_full_cohort():
    scores, truth = simulate_binormal(np.random.default_rng(0), 200, 200, 0.8)
    hard = np.arange(400) % 2 == 0
    scores -= 0.6 * (hard & truth)
    [group] = compare_subgroups(scores, truth, {"hard": hard}).subgroups
    negative, positive = group.ks_tests
    assert positive.p_value == pytest.approx(
        stats.ks_2samp(scores[hard & truth], scores[~hard & truth]).pvalue
    )
    against_cohort = compute_ks_test(scores[hard & truth], scores[truth])
    assert positive.p_value_against_whole == against_cohort[1]
    assert positive.p_value_holm < 0.001 < positive.p_value_against_whole < negative.p_value
    difference = group.auc_difference
    assert difference.p_value == pytest.approx(
        2 * stats.norm.sf(abs(difference.estimate) / np.hypot(group.auc.se, group.auc_rest.se))
    )


@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=4), st.lists(st.integers(0, 3), min_size=1, max_size=5)
)
def test_ks_p_value_matches_the_permutation_distribution(first, second):
    pooled = np.array(first + second, float)

    def compute_distance(indices):
        sides = pooled[list(indices)], np.delete(pooled, indices)
        return np.abs(np.subtract(*((side[:, None] <= pooled).mean(axis=0) for side in sides))).max()

    observed, *_ = distances = [
        compute_distance(labelling) for labelling in combinations(range(pooled.size), len(first))
    ]
    expected = observed, (np.array(distances) >= observed - 1e-12).mean()
    assert compute_ks_test(pooled[: len(first)], pooled[len(first) :]) == pytest.approx(expected)


@pytest.mark.parametrize(("size", "tolerance"), [(8, 0.4), (3000, 0.05)])
def test_a_large_ks_test_is_close_to_scipys_exact_one(size, tolerance):
    rng = np.random.default_rng(0)
    first, second = rng.normal(2.5 / size**0.5, 1, size), rng.normal(size=6000)
    exact = stats.ks_2samp(first, second, method="exact")
    assert compute_ks_test(first, second) == pytest.approx(tuple(exact), rel=tolerance)


def test_deferred_cases_and_cases_of_unknown_membership():
    scores, truth = [0.1, 0.2, 0.2, 0.9, 0.1, 0.8], [0, 0, 1, 1, 0, 1]
    groups = {"scant": [1, 1, np.nan, 0, 0, 0], "tiny": [1, 0, 0, 0, 0, 0]}
    result = compare_subgroups(
        scores, truth, groups, thresholds=Thresholds(rule_out=0.2), deferred=[1, 1, 1, 1, 0, 0], smallest=2
    )
    deferred, [scant] = result.deferred, result.subgroups
    assert (deferred.safe_rescues, deferred.unsafe_rule_outs, deferred.still_in_review) == (2, 1, 1)
    assert (scant.cases, scant.other_cases, scant.unknown, scant.auc.estimate) == (2, 3, 1, None)
    assert result.subgroups_not_shown == 1


def test_concordance_matches_statsmodels_and_scikit_learn():
    from statsmodels.stats.contingency_tables import SquareTable, mcnemar

    rng = np.random.default_rng(1)
    scores, surgery = simulate_binormal(rng, 70, 50, 0.9)
    biopsy = surgery ^ (rng.random(120) < np.where(surgery, 0.2, 0.05))
    result = concordance(biopsy, surgery, scores, threshold=1)
    assert result.table[0][1] == (~biopsy & surgery).sum()
    assert result.kappa.estimate == pytest.approx(cohen_kappa_score(biopsy, surgery))
    assert result.mcnemar.p_value == pytest.approx(mcnemar(result.table).pvalue)
    assert result.mcnemar.chi_square == pytest.approx(
        mcnemar(result.table, exact=False, correction=False).statistic
    )
    difference = balanced_accuracy_score(surgery, scores >= 1) - balanced_accuracy_score(surgery, biopsy)
    assert result.model.balanced_accuracy_difference.estimate == pytest.approx(difference)
    assert result.model.rescued.count == ((scores >= 1) & surgery & ~biopsy).sum()

    first, second = rng.integers(0, 4, (2, 200))
    grades = np.array(["0", "1+", "2+", "3+"])
    graded = concordance(grades[first], grades[second])
    assert graded.weighted_kappa.estimate == pytest.approx(
        cohen_kappa_score(first, second, weights="quadratic")
    )
    assert graded.mcnemar.p_value == pytest.approx(SquareTable(np.array(graded.table)).symmetry().pvalue)


def test_complete_agreement_has_an_interval_and_no_bias():
    result = concordance([0, 1] * 20, [0, 1] * 20)
    assert (result.kappa.estimate, result.kappa.upper, result.mcnemar.p_value) == (1, 1, 1)
    assert 0.7 < result.kappa.lower < 0.95


@given(st.lists(st.integers(-3, 3).filter(bool), min_size=2, max_size=8))
def test_the_signed_rank_test_is_exact_with_ties(gaps):
    actual = compare_aucs({"a": 0.7 + np.array(gaps) / 100, "b": [0.7] * len(gaps)}).models[1].wilcoxon
    signs = np.array(np.meshgrid(*[[0, 1]] * len(gaps))).reshape(len(gaps), -1)
    ranks = stats.rankdata(np.abs(gaps))
    assert actual.p_value_one_sided == pytest.approx((ranks @ signs >= ranks @ (np.array(gaps) > 0)).mean())


def test_ranks_and_tests_across_cohorts_match_scipy():
    aucs = np.random.default_rng(2).uniform(0.6, 0.9, (3, 12))
    models = dict(zip("abc", aucs, strict=True))
    result = compare_aucs(models)
    assert [model.mean_rank for model in result.models] == pytest.approx(
        stats.rankdata(-aucs, axis=0).mean(axis=1)
    )
    assert result.models[1].wilcoxon.p_value == pytest.approx(stats.wilcoxon(aucs[0], aucs[1]).pvalue)
    assert result.friedman.p_value == pytest.approx(stats.friedmanchisquare(*aucs).pvalue)
    by_task = compare_aucs(models, tasks=np.arange(12) // 2).models[2].wilcoxon
    assert by_task.p_value == pytest.approx(
        stats.wilcoxon((aucs[0] - aucs[2]).reshape(6, 2).mean(axis=1)).pvalue
    )


def test_a_cohort_with_one_class_is_named_and_left_out():
    result = compare_models({"a": [1, 2, 3, 4], "b": [2, 1, 3, 4]}, [0, 1, 1, 1], cohorts=list("xxyy"))
    assert [model.mean_auc for model in result.models] == [1, 0]
    assert result.notes[0].startswith("y lacks a class")


def test_holm_adjustment_matches_statsmodels():
    from statsmodels.stats.multitest import multipletests

    values = [0.01, 0.04, 0.03, 0.5, 0.011]
    assert adjust_holm([None, *values])[1:] == pytest.approx(multipletests(values, method="holm")[1])
