from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.tree import DecisionTreeRegressor
from statsmodels.api import OLS, Logit, MNLogit
from statsmodels.stats.contingency_tables import Table2x2

from benchmarks.therapy_assignment import check_standard_coverage, simulate_population
from benchmarks.therapy_coverage import compute_true_values, measure_fixed_policies
from benchmarks.therapy_simulation import simulate_cohort
from caselock.stats.policy import NO_PLAN, Cohort, Run, analyse_policy
from caselock.stats.policy.assignment_scores import fit_assignment_score
from caselock.stats.policy.assignment_tree import encode_leaves, fit_assignment_tree, subtract_group_means
from caselock.stats.policy.doubly_robust import CrossFit
from caselock.stats.policy.following import compare_following
from caselock.stats.policy.models import PropensityModel
from caselock.stats.policy.shrinkage import _solve_newton_step, fit_shrinkage
from caselock.tabular.blas_threads import limit_blas_threads
from tests.tasks.therapy.cohorts import single_cross_fit  # noqa: F401 (an autouse fixture)


@pytest.fixture(autouse=True)
def _one_thread():
    with limit_blas_threads():
        yield


@pytest.mark.parametrize("logistic", [False, True])
def test_shrinkage_agrees_with_statsmodels_in_large_samples(logistic):
    random = np.random.default_rng(0)
    x = np.column_stack([np.ones(5_000), random.normal(size=(5_000, 2))])
    linear = x @ [0.3, 0.8, -0.5]
    y = (random.random(5_000) < expit(linear)) * 1.0 if logistic else linear + random.normal(size=5_000)
    expected = Logit(y, x).fit(disp=0) if logistic else OLS(y, x).fit()
    assert fit_shrinkage(x, y, np.array([0, 1, 1]), logistic) == pytest.approx(expected.params, abs=0.01)


def test_one_strong_feature_is_not_shrunk_with_fifty_useless_ones():
    random = np.random.default_rng(1)
    x = random.normal(size=(100, 51))
    weights = fit_shrinkage(x, x[:, 0] + random.normal(size=100) / 2, np.ones(51, int), False)
    assert weights[0] == pytest.approx(1, abs=0.1)
    assert np.abs(weights[1:]).mean() < 0.02


def test_the_woodbury_and_direct_solutions_agree():
    random = np.random.default_rng(4)
    matrix, precision, gradient = (
        random.normal(size=(5, 9)),
        random.uniform(0.1, 50, 9),
        random.normal(size=9),
    )
    covariance = np.linalg.inv(matrix.T @ matrix + np.diag(precision))
    for rows in (matrix, np.vstack([matrix, np.zeros((9, 9))])):
        step, variance = _solve_newton_step(rows, precision, gradient)
        assert (step, variance) == (
            pytest.approx(covariance @ gradient),
            pytest.approx(covariance.diagonal()),
        )


def test_propensities_agree_with_statsmodels_mnlogit():
    random = np.random.default_rng(2)
    x = random.normal(size=(6_000, 2))
    plan = (x @ [[0, 1, -1], [0, 0.5, 0.7]] + random.gumbel(size=(6_000, 3))).argmax(axis=1)
    propensities = PropensityModel.fit(x, plan, plan_count=4).predict(x)
    assert (
        np.abs(
            propensities[:, :3] - MNLogit(plan, np.column_stack([np.ones(6_000), x])).fit(disp=0).predict()
        ).mean()
        < 0.005
    )
    assert not propensities[:, 3].any()


@pytest.mark.parametrize("wrong", ["chance", "expected"])
def test_the_estimate_is_robust_to_one_misspecified_model(wrong):
    simulation = simulate_cohort(60_000, "interaction", 3)
    propensity = np.full_like(simulation.propensity, 0.25) if wrong == "chance" else simulation.propensity
    expected = np.ones_like(simulation.propensity) if wrong == "expected" else simulation.truth["rcb"]
    fit, truth = (
        CrossFit(simulation.cohort, propensity, {"rcb": expected}),
        simulation.compute_value(simulation.standard, "rcb"),
    )
    assert fit.estimate_mean(fit.compute_score_weights(simulation.standard), "rcb")[0] == pytest.approx(
        truth, abs=0.02
    )
    followers = simulation.cohort.outcomes["rcb"][simulation.cohort.received == simulation.standard]
    assert abs(followers.mean() - truth) > 0.1


def test_intervals_cover_and_the_harmful_policy_ranks_below_standard_care_despite_its_cau():
    truths = compute_true_values(simulate_cohort(100_000, "no interaction", 10**9, features=5))
    results = [
        dict(measure_fixed_policies(simulate_cohort(400, "no interaction", seed, 5), truths))
        for seed in range(25)
    ]
    means = {name: np.mean([metrics[name] for metrics in results]) for name in results[0]}
    assert np.mean([fraction for name, fraction in means.items() if "covered" in name]) >= 0.92
    assert means["harmful ranks below standard, by rcb"] > 0.95
    assert means["harmful has a CAU above 0"] > 0.95
    assert means["harmful is called better than observed care"] < 0.05


def test_no_recommendation_is_observed_care():
    cohort = simulate_cohort(100, "interaction", 0).cohort
    analysis = analyse_policy([Run(cohort, np.full(100, NO_PLAN))], "rcb")
    assert analysis.policy_value.estimate == pytest.approx(cohort.outcomes["rcb"].mean())
    assert analysis.policy_value.se == pytest.approx(cohort.outcomes["rcb"].std(ddof=1) / 10)
    assert (analysis.verdict, analysis.difference.estimate, analysis.cau.estimate) == (
        "cannot_answer",
        0,
        None,
    )


def test_a_policy_without_overlap_gets_no_interval():
    simulation = simulate_cohort(400, "no interaction", 0)
    analysis = analyse_policy([Run(simulation.cohort, np.zeros(400, int), {"standard": simulation.standard})])
    assert (analysis.verdict, analysis.policy_value.lower) == ("cannot_answer", None)
    assert analysis.policies[0].unsupported_share == analysis.policies[0].ineligible_share > 0.6
    assert analysis.policies[1].cannot_answer is None


def test_weighting_restores_balance():
    simulation = simulate_cohort(4_000, "no interaction", 0)
    worst = analyse_policy([Run(simulation.cohort, simulation.reduced)]).balance[0]
    assert (worst.feature, worst.unweighted < -0.4, abs(worst.weighted) < 0.1) == ("x1", True, True)


def test_a_trial_needs_no_features_and_an_observational_cohort_does():
    random = np.random.default_rng(0)
    received = random.integers(2, size=1_000)
    pcr = (random.random(1_000) < 0.2 + 0.3 * received) * 1.0
    run = Run(Cohort(("A", "B"), received, {"pcr": pcr}, np.empty((1_000, 0)), ()), np.ones(1_000, int))
    analysis, arm = analyse_policy([run], randomised=True), pcr[received == 1]
    assert analysis.verdict == "better"
    assert analysis.policy_value.estimate == pytest.approx(arm.mean(), abs=0.003)
    assert analysis.policy_value.se == pytest.approx(arm.std() / arm.size**0.5, rel=0.03)
    assert analyse_policy([replace(run, recommended=run.recommended * 0)], randomised=True).verdict == "worse"
    assert analyse_policy([run]).verdict == "cannot_answer"


def test_repeating_a_run_adds_no_evidence_and_row_order_is_irrelevant():
    simulation = simulate_cohort(200, "interaction", 0)
    run, order = Run(simulation.cohort, simulation.best), np.random.default_rng(0).permutation(200)
    once, thrice = analyse_policy([run]), analyse_policy([run] * 3)
    assert (thrice.cau.lower, thrice.patients) == (pytest.approx(once.cau.lower), 200)
    assert thrice.difference.se == pytest.approx(once.difference.se, rel=0.2)
    shuffled = analyse_policy([Run(simulation.cohort[order], simulation.best[order])])
    assert shuffled.policy_value.estimate == pytest.approx(once.policy_value.estimate)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(-1, 2), st.booleans()), min_size=2, max_size=9))
def test_fewer_than_ten_patients_give_cannot_answer(rows):
    received, recommended, pcr = np.array(rows).T
    cohort = Cohort(("A", "B", "C"), received, {"pcr": pcr * 1.0}, np.empty((len(rows), 0)), ())
    assert (
        analyse_policy([Run(cohort, recommended)], randomised=True, made_elsewhere=True).verdict
        == "cannot_answer"
    )


def test_a_single_recipient_gets_no_large_weight():
    cohort = simulate_cohort(200, "interaction", 0).cohort
    cohort.received[cohort.groups["positive"].argmax()] = 3
    analysis = analyse_policy([Run(cohort, cohort.received)], made_elsewhere=True)
    assert abs(analysis.difference.estimate) < 0.01


@given(st.lists(st.integers(0, 30), min_size=5, max_size=5).filter(lambda n: sum(n[:2]) and sum(n[2:4])))
def test_cau_and_ratio_match_their_definitions_and_lie_within_their_intervals(counts):
    a, b, c, d, _ = counts
    advised, followed, pcr = (
        np.repeat(flags, counts) for flags in ([1, 1, 1, 1, 0], [1, 1, 0, 0, 0], [1, 0, 1, 0, 1])
    )
    comparison = compare_following(advised > 0, followed > 0, pcr * 1.0)
    assert comparison.cau.estimate == pytest.approx((a / (a + b) - c / (c + d)) * (a + b) / sum(counts))
    assert comparison.cau.lower < comparison.cau.estimate < comparison.cau.upper
    ratio = comparison.recovery_ratio
    assert (ratio.estimate is None) == (c == 0)
    if c and (b or d):
        assert ratio.lower <= ratio.estimate <= ratio.upper
    if min(a, b, c, d) >= 10:
        assert (ratio.lower, ratio.upper) == pytest.approx(
            Table2x2([[a, b], [c, d]]).riskratio_confint(), rel=0.06
        )


@pytest.mark.parametrize("shape", ["limit", "U"])
def test_a_nonlinear_confounder_does_not_make_an_ineffective_plan_look_better(shape):
    random = np.random.default_rng(0)
    age = random.uniform(30, 85, 3_000)
    frail = age >= 70 if shape == "limit" else np.abs(age - 57) > 15
    received = (random.random(3_000) < np.where(frail, 0.8, 0.2)) * 1
    pcr = (random.random(3_000) < np.where(frail, 0.1, 0.4)) * 1.0
    analysis = analyse_policy(
        [Run(Cohort(("A", "B"), received, {"pcr": pcr}, age[:, None], ("age",)), 0 * received)]
    )
    assert analysis.verdict == "inconclusive"


def test_intervals_cover_under_assignment_rules_on_several_features():
    covered = []
    for rule in ("all of three", "three of five", "sum of four"):
        population = simulate_population(rule, 30_000)
        simulations = (simulate_cohort(400, "frailty", seed, frailty_rule=rule) for seed in range(3))
        covered += [check_standard_coverage(simulation, population, 1) for simulation in simulations]
    assert np.mean(covered) >= 0.88


@pytest.mark.parametrize(
    ("rule", "features"), [("three of five", [1, 2, 3, 4, 5]), ("sum of four", [1, 2, 3, 4])]
)
def test_the_assignment_score_recovers_a_rule_in_any_row_order(rule, features):
    exact_count = 0
    for simulation in (simulate_cohort(600, "frailty", seed, frailty_rule=rule) for seed in range(10)):
        x, frail = simulation.cohort.features, simulation.prognosis < 0
        residuals = subtract_group_means(np.eye(4)[simulation.cohort.received], simulation.cohort.strata)
        score = fit_assignment_score(x, residuals)
        assert set(score.features) >= set(features)
        assert (score.cuts is None) == (rule == "sum of four")
        values = score(x)[:, None]
        assert DecisionTreeRegressor(max_depth=1).fit(values, frail).score(values, frail) > 0.85
        exact_count += score.features == features
    assert exact_count >= 8  # selection is a significance test, which sometimes admits a noise feature
    assert fit_assignment_score(x[::-1], residuals[::-1])(x) == pytest.approx(score(x), abs=1e-4)


def test_the_assignment_tree_recovers_a_rule_at_least_as_well_as_scikit_learn():
    errors = []
    for simulation in (simulate_cohort(400, "frailty", seed) for seed in range(10)):
        x, frail = simulation.cohort.features, simulation.prognosis < 0
        tree = fit_assignment_tree(x, np.eye(4)[simulation.cohort.received], simulation.cohort.strata)
        assert tree == fit_assignment_tree(
            x[::-1], np.eye(4)[simulation.cohort.received[::-1]], simulation.cohort.strata[::-1]
        )
        reduced = simulation.cohort.received == simulation.reduced
        leaves = encode_leaves(tree, x)
        predicted = leaves @ (reduced @ (leaves * 1.0) / leaves.sum(axis=0))
        reference = DecisionTreeRegressor(max_leaf_nodes=6, random_state=0).fit(x, reduced).predict(x)
        errors.append([((propensity > 0.5) != frail).mean() for propensity in (predicted, reference)])
    error_rate, reference_error_rate = np.mean(errors, axis=0)
    assert error_rate <= min(reference_error_rate, 0.02)


def test_random_assignment_mostly_gives_no_tree():
    trees = [
        fit_assignment_tree(
            random.normal(size=(400, 8)), np.eye(2)[random.integers(2, size=400)], np.zeros(400, int)
        )
        for random in map(np.random.default_rng, range(20))
    ]
    assert trees.count(None) >= 15


def test_a_few_unsupported_changes_give_cannot_answer():
    simulation = simulate_cohort(1_000, "no interaction", 0)
    changed = simulation.cohort.groups["positive"] & (np.arange(1_000) < 100)
    assert analyse_policy([Run(simulation.cohort, np.where(changed, 1, NO_PLAN))]).verdict == "cannot_answer"
