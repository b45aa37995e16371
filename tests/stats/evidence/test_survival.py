"""Survival statistics against R's survival 3.5, lifelines and their definitions."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index

from benchmarks.evidence_coverage import simulate_follow_up
from caselock.errors import CaselockError
from caselock.stats import c_index, compare_survival, survival_analysis
from caselock.stats.evidence.comparable_pairs import ComparablePairs
from caselock.stats.evidence.follow_up import FollowUp
from caselock.stats.evidence.partial_likelihood import PartialLikelihood
from tests.samples import build_tied_cohort

PATIENT = st.tuples(st.integers(0, 5), st.booleans(), st.integers(0, 4), st.integers(0, 1))


@settings(max_examples=15)
@given(st.lists(PATIENT, max_size=120), st.integers(0, 99))
def test_a_resample_counts_each_pair_as_the_definition_does(patients, seed):
    rows = [(0, True, 1, 0), (1, False, 0, 0), *patients]
    rows.sort(key=lambda row: (row[3], row[0], not row[1], row[2]))
    time, event, risk, strata = map(np.array, zip(*rows, strict=True))
    weights = np.random.default_rng(seed).integers(1, 4, time.size)
    outlived = (time > time[:, None]) | (time == time[:, None]) & ~event
    entry = np.minimum(np.random.default_rng(seed).integers(-1, 4, time.size), time - 1) if seed % 2 else None
    has_entered = True if entry is None else entry < time[:, None]
    pairs = np.outer(weights * event, weights) * outlived * (strata == strata[:, None]) * has_entered
    credit = (np.sign(risk[:, None] - risk) + 1) / 2
    assume(pairs.any())
    actual = ComparablePairs(FollowUp(time, event, strata, entry), risk).compute_c_index(weights[None])
    assert actual == pytest.approx([(pairs * credit).sum() / pairs.sum()], abs=1e-12)


@pytest.mark.parametrize("digits", [1, 9])
def test_c_index_of_a_large_cohort_matches_lifelines(digits):
    time, event, scores = simulate_follow_up(np.random.default_rng(0), 5000)
    time, scores = time.round(digits), scores.round(digits)
    actual = c_index(time, event, scores, resamples=0).estimate
    assert actual == pytest.approx(concordance_index(time, -scores, event), abs=1e-12)


def test_c_index_difference_has_the_standard_error_of_a_paired_bootstrap():
    random = np.random.default_rng(4)
    time, event, scores = simulate_follow_up(random, 80)
    time, other = time.round(1), scores + random.normal(size=80) / 2

    def compute_difference(indices):
        first, second = (
            concordance_index(time[indices], -risk[indices], event[indices]) for risk in (scores, other)
        )
        return first - second

    actual = compare_survival(time, event, {"a": scores, "b": other}).models[1].c_index_difference
    assert actual.estimate == pytest.approx(compute_difference(np.arange(80)))
    assert actual.se == pytest.approx(
        np.std([compute_difference(random.integers(80, size=80)) for _ in range(300)]), rel=0.1
    )


def test_median_and_log_rank_degrees_of_freedom_match_r():
    assert survival_analysis(range(1, 11), [1] * 10).kaplan_meier[0].groups[0].median_survival == 5.5
    result = survival_analysis([1, 2, 3, 4, 5], [0, 1, 1, 1, 1], groups={"site": list("abcbc")})
    assert result.kaplan_meier[0].log_rank.df == 1


def test_ridge_cox_fit_matches_lifelines():
    time, event, scores = simulate_follow_up(np.random.default_rng(3), 60)
    standard = (scores - scores.mean()) / scores.std(ddof=1)
    frame = pd.DataFrame({"time": time, "event": event, "score": standard})
    expected = CoxPHFitter(penalizer=20 / 60).fit(frame, "time", "event").params_["score"]
    likelihood = PartialLikelihood(FollowUp(time, event, np.zeros(60, int)), standard[:, None], ridge=20)
    assert likelihood.find_maximum()[0] == pytest.approx([expected], abs=1e-5)


def test_stratified_model_with_ties_matches_r_coxph_and_cox_zph():
    data = build_tied_cohort()
    result = survival_analysis(
        data["time"], data["event"], data["score"], adjust={"stage": data["stage"]}, strata=data["fold"]
    )
    model = result.multivariable
    assert [t.coefficient for t in model.terms] == pytest.approx(
        [0.37463221, 0.06241945, 0.43059132], abs=1e-6
    )
    assert [t.hazard_ratio.se for t in model.terms] == pytest.approx(
        [0.10248012, 0.34224563, 0.37053325], abs=1e-6
    )
    assert model.log_likelihood == pytest.approx(-143.7860989)
    checks = [*model.proportional_hazards.values(), model.proportional_hazards_global]
    assert [check.p_value for check in checks] == pytest.approx(
        [0.82166913, 0.46941940, 0.63177287], abs=1e-6
    )
    assert result.c_index.estimate == pytest.approx(0.6593503073)


def test_adjusted_curves_match_the_mean_of_r_survfit():
    data = build_tied_cohort()
    result = survival_analysis(
        data["time"], data["event"], data["score"], adjust={"stage": data["stage"]}, cutoff=3
    )
    curve = result.risk_groups.adjusted_curves["high risk"]
    assert curve.survival[curve.time.index(5)] == pytest.approx(0.4992055909, abs=1e-6)


def test_a_level_without_events_has_no_ratio_and_leaves_other_terms_unchanged():
    time, event, scores = simulate_follow_up(np.random.default_rng(1), 300)
    rare = ~event & (np.arange(300) < 20)
    result = survival_analysis(
        time, event, scores, adjust={"kind": np.where(rare, "rare", "usual")}, resamples=0
    )
    score, level = result.multivariable.terms
    assert (level.coefficient, level.hazard_ratio.estimate) == (None, None)
    without = survival_analysis(time[~rare], event[~rare], scores[~rare], resamples=0)
    assert score.coefficient == pytest.approx(without.univariable[0].terms[0].coefficient, abs=1e-6)


def test_no_risk_groups_are_formed_without_an_independent_cutoff():
    result = survival_analysis(*simulate_follow_up(np.random.default_rng(2), 100), resamples=0)
    assert result.risk_groups is None
    assert [grouping.by for grouping in result.kaplan_meier] == ["third of the score", "all"]
    assert [grouping.cases for grouping in result.kaplan_meier[0].groups] == [34, 33, 33]
    with pytest.raises(CaselockError, match="needs events"):
        survival_analysis([1, 2], [0, 0], [1, 2])


@settings(max_examples=15)
@given(st.lists(PATIENT, max_size=12))
def test_any_small_cohort_gives_a_result_without_nan(patients):
    time, event, risk, other = zip((0, True, 1, 0), (1, False, 0, 0), *patients, strict=True)
    result = survival_analysis(time, event, risk, adjust={"other": other}, cutoff=2, resamples=100)
    assert result.c_index.estimate == pytest.approx(concordance_index(time, np.negative(risk), event))
    assert type(result).model_validate(result.model_dump()) == result
