import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score
from statsmodels.stats import inter_rater

from caselock.stats.icc import icc
from caselock.stats.kappa import (
    _compute_case_terms,
    _resample_totals,
    cohen_kappa,
    compare_kappas,
    fleiss_kappa,
)

# Shrout and Fleiss (1979), table 2.
JUDGES = [[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]]


def draw_counts(random, cases, raters, accuracy):
    positive = random.binomial(raters, np.where(random.random(cases) < 0.5, accuracy, 1 - accuracy))
    return np.column_stack([positive, raters - positive])


@given(st.integers(0, 10_000), st.sampled_from([None, "linear", "quadratic"]))
def test_kappas_agree_with_scikit_learn_and_statsmodels(seed, weights):
    answers = np.random.default_rng(seed).choice([1, 2, 4], (30, 4))
    expected = cohen_kappa_score(answers[:, 0], answers[:, 1], labels=[1, 2, 3, 4], weights=weights)
    assert cohen_kappa(answers[:, 0], answers[:, 1], weights).estimate == pytest.approx(expected)
    table, _ = inter_rater.aggregate_raters(answers)
    assert fleiss_kappa(table, resamples=0).estimate == pytest.approx(inter_rater.fleiss_kappa(table))


@pytest.mark.parametrize("unequal", [False, True])
def test_kappas_interval_covers_and_its_test_holds_its_level(unequal):
    random, covered, rejected = np.random.default_rng(0), [], []
    for seed in range(400):
        raters = random.integers(1, 9, 100) if unequal else np.full(100, 8)
        (first, _), [change] = compare_kappas(
            [draw_counts(random, 100, raters, 0.885) for _ in "ab"], resamples=400, seed=seed
        )
        covered.append(first.lower <= (2 * 0.885 - 1) ** 2 <= first.upper)
        rejected.append(change.p_value < 0.05)
    assert 0.91 <= np.mean(covered) <= 0.98
    assert 0.02 <= np.mean(rejected) <= 0.08


@pytest.mark.parametrize(("cases", "raters"), [(101, 8), (400, 8), (400, 200)])
def test_optimized_resampling_matches_a_case_bootstrap(cases, raters):
    random = np.random.default_rng(0)
    table = draw_counts(random, cases, raters, 0.85)
    expected = [inter_rater.fleiss_kappa(table[random.integers(cases, size=cases)]) for _ in range(3_000)]
    actual = fleiss_kappa(table)
    assert [actual.lower, actual.upper] == pytest.approx(
        np.quantile(expected, [0.025, 0.975]), abs=0.25 * np.std(expected)
    )


def test_integer_and_float_resampling_agree():
    table = np.random.default_rng(0).multinomial(20, [0.6, 0.1, 0.1, 0.1, 0.1], 101)
    terms, frequencies = _compute_case_terms(table[:, None] * 1.0, np.eye(5)), np.ones(101, int)
    in_integers, in_floats = (_resample_totals(terms, frequencies, raters, 200, 0) for raters in (20, np.pi))
    assert in_integers == pytest.approx(in_floats, abs=1e-9)


def test_icc_gives_the_values_of_shrout_and_fleiss():
    actual = icc(JUDGES)
    forms = (
        actual.one_way,
        actual.agreement,
        actual.consistency,
        actual.agreement_of_mean,
        actual.consistency_of_mean,
    )
    assert [round(form.estimate, 2) for form in forms] == [0.17, 0.29, 0.71, 0.62, 0.91]


@pytest.mark.parametrize("missing", [0, 0.4])
def test_icc_intervals_cover_with_and_without_missing_ratings(missing):
    random, covered = np.random.default_rng(0), []
    for _ in range(500):
        ratings = random.normal(0, 1, (60, 1)) + random.normal(0, 0.4, 8) + random.normal(0, 0.7, (60, 8))
        actual = icc(np.where(random.random(ratings.shape) < missing, np.nan, ratings))
        pairs = ((actual.agreement, 1 / 1.65), (actual.consistency, 1 / 1.49))
        covered.append([form.lower <= truth <= form.upper for form, truth in pairs])
    assert np.mean(covered, 0) == pytest.approx(0.95, abs=0.03)


@given(
    st.lists(st.lists(st.sampled_from([1, 1, 2, 5, np.nan]), min_size=3, max_size=3), min_size=1, max_size=7)
)
def test_any_ratings_get_an_icc_or_an_explanation(ratings):
    for name, form in icc(ratings):
        assert name == "complete_cases" or form.note or form.estimate <= 1 + 1e-9


@pytest.mark.parametrize("study", ["nottingham_grade", "steiner_prostate_ai"])
def test_tables_without_a_header_agree_with_irr(cli, shared_data, study):
    directory = shared_data / "readers" / study
    for name, expected in json.loads((directory / "expected.json").read_text())["fleiss_kappa"].items():
        [actual] = cli("analyze", "agreement", directory / name, "--resamples", 100, "--json")["groups"]
        assert (actual["fleiss_kappa"]["estimate"], actual["cases"], actual["readers"]) == pytest.approx(
            (expected["kappa"], expected["n_cases"], expected["n_readers"])
        )


@pytest.mark.parametrize("weights", [None, "linear", "quadratic"])
def test_cohens_interval_is_that_of_statsmodels_where_cells_are_full(weights):
    answers = np.random.default_rng(0).integers(3, size=(90, 2))
    expected = inter_rater.cohens_kappa(inter_rater.to_table(answers)[0], wt=weights)
    actual = cohen_kappa(answers[:, 0], answers[:, 1], weights)
    assert (actual.lower, actual.upper) == pytest.approx((expected.kappa_low, expected.kappa_upp))


def test_cohens_interval_covers_when_disagreements_are_rare():
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        first = random.random(120) < 0.5
        actual = cohen_kappa(first, first ^ (random.random(120) < 0.03))
        covered.append(actual.lower <= 0.94 <= actual.upper)
    assert np.mean(covered) >= 0.93
