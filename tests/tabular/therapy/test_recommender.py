from dataclasses import replace
from typing import get_args

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from benchmarks.therapy_simulation import simulate_cohort
from caselock.errors import CaselockError
from caselock.schemas.therapy import Learner, Method, TherapySettings
from caselock.stats.policy import NO_PLAN, Cohort
from caselock.tabular.therapy import Recommender
from caselock.tabular.therapy.counterfactuals import fit_counterfactuals, prepare_runtime
from caselock.tabular.therapy.evaluation import cross_validate
from caselock.tabular.therapy.inputs import Inputs, refuse_late_names, refuse_outcome_copies

METHOD = Method(learner="shrinkage", refits=10)
NEW = simulate_cohort(300, "interaction", 99, features=5)


def simulate_two_arms(patients, seed=0):
    """Plan B is better where feature 0 is positive, and worse elsewhere."""
    random = np.random.default_rng(seed)
    x, received = random.normal(size=(patients, 2)), random.integers(2, size=patients)
    rcb = 3 - received * np.tanh(2 * x[:, 0]) + random.normal(size=patients) / 5
    return Cohort(("A", "B"), received, {"rcb": rcb, "pcr": (rcb < 2.6) * 1.0}, x, ("a", "b"))


@pytest.mark.parametrize("learner", [name for name in get_args(Learner) if name != "tabpfn"])
def test_every_learner_finds_a_strong_interaction_and_is_deterministic(learner):
    cohort, patients = simulate_two_arms(150), np.array([[1.2, 0], [-1.2, 0]])
    for strategy, outcome in (("per_plan", "pcr"), ("single", "rcb")):
        method = Method(learner=learner, strategy=strategy, outcome=outcome)
        predicted = fit_counterfactuals(cohort, method, prepare_runtime(method))(patients)
        if (learner, strategy) != ("linear", "single"):  # which has no interactions
            assert (predicted.argmax(axis=1) if outcome == "pcr" else predicted.argmin(axis=1))[0] == 1
            assert np.diff(predicted[0]) * np.diff(predicted[1]) <= 0
    assert fit_counterfactuals(cohort, method, prepare_runtime(method))(patients[:1]) == pytest.approx(
        predicted[:1]
    )


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setattr("caselock.runtime.extras.find_spec", lambda module: None)
    with pytest.raises(CaselockError, match=r"\[baselines\]"):
        prepare_runtime(Method(learner="catboost"))


def test_a_real_interaction_is_found_with_less_regret_than_the_plain_best_prediction():
    recommender = Recommender(simulate_cohort(800, "interaction", 0, features=5).cohort, METHOD)
    choices = recommender.choose_plans(NEW.cohort.features, NEW.cohort.allowed)
    clear = np.array(choices.bases) == "preferred"
    assert clear.mean() > 0.55
    assert (choices.recommended == NEW.best)[clear].mean() > 0.95
    assert set(choices.recommended[clear]) == {0, 1, 2, 3}
    assert NEW.compute_value(choices.recommended, "rcb") < NEW.compute_value(NEW.standard, "rcb") - 0.08
    assert NEW.compute_value(choices.recommended, "rcb") < NEW.compute_value(choices.plain, "rcb")
    assert (np.abs(choices.predicted - NEW.truth["rcb"]) <= choices.half_width)[
        choices.available
    ].mean() > 0.93
    early = recommender.recommend_plans(NEW.cohort.features, NEW.cohort.allowed)
    assert early.recommended.tolist() == choices.recommended.tolist()
    single_choice = recommender.choose_plans(NEW.cohort.features[7:8], NEW.cohort.allowed[7:8])
    assert single_choice.predicted.tolist() == choices.predicted[7:8].tolist()
    assert single_choice.recommended == choices.recommended[7]


def test_equal_plans_mostly_give_no_clear_preference():
    fractions = []
    for seed in range(10):
        cohort = simulate_two_arms(200, seed)
        cohort = replace(cohort, outcomes={"rcb": 2 + np.random.default_rng(seed + 50).normal(size=200)})
        choices = Recommender(cohort, Method(learner="shrinkage")).recommend_plans(
            cohort.features, cohort.allowed
        )
        fractions.append((choices.recommended == NO_PLAN).mean())
    assert np.mean(fractions) > 0.85


def test_a_plan_that_no_similar_patient_received_is_not_recommended_however_good_it_looks():
    cohort = simulate_two_arms(600)
    cohort = cohort[(cohort.received == 0) | (cohort.features[:, 1] < 0)]
    patients = np.array([[1.5, -1], [1.5, 1.5]])
    choices = Recommender(cohort, METHOD).choose_plans(patients, np.ones((2, 2), bool))
    assert (choices.plain.tolist(), choices.recommended.tolist()) == ([1, 1], [1, 0])
    assert choices.bases == ["preferred", "only_plan"]


@settings(max_examples=20)
@given(
    st.integers(0, 10**6), st.integers(12, 150), st.integers(2, 4), st.sampled_from(["single", "per_plan"])
)
def test_whatever_the_data_no_rule_is_broken_and_no_plan_lacks_support(seed, patients, plans, strategy):
    random = np.random.default_rng(seed)
    received = random.choice(plans, patients, p=random.dirichlet(np.ones(plans)))
    eligible = (random.random((3, plans)) < 0.6)[random.integers(3, size=patients)]
    outcomes = {"rcb": 3 - 2.0 * ~eligible[np.arange(patients), received]}  # breaking a rule looks best
    cohort = Cohort(
        tuple("ABCD"[:plans]),
        received,
        outcomes,
        random.integers(3, size=(patients, 2)) * 1.0,
        ("a", "b"),
        eligible,
    )
    recommender = Recommender(cohort, METHOD.model_copy(update={"strategy": strategy}))
    choices = recommender.choose_plans(cohort.features, eligible)
    assert recommender.recommend_plans(cohort.features, eligible).bases == choices.bases
    for row in np.flatnonzero(choices.recommended != NO_PLAN):
        plan = choices.recommended[row]
        assert eligible[row, plan]
        assert (received[(eligible == eligible[row]).all(axis=1)] == plan).sum() >= METHOD.min_similar
    assert (choices.recommended[~eligible.any(axis=1)] == NO_PLAN).all()


def test_cross_validation_never_sees_a_patients_own_outcome():
    cohort = simulate_two_arms(60)
    changed = cohort.outcomes["rcb"].copy()
    changed[0] += 2
    results = [
        cross_validate(variant, METHOD, prepare_runtime(METHOD), folds=2)
        for variant in (cohort, replace(cohort, outcomes={"rcb": changed}))
    ]
    for (rows, before), (_, after) in zip(*results, strict=True):
        assert np.array_equal(before.predicted, after.predicted) == (0 in rows)


def fit_inputs(values, **overrides):
    plans = {"A": {"requires": {"her2": "positive", "lvef": {"minimum": 50}}}, "B": {}}
    frame = pl.DataFrame({"her2": values, "lvef": [50.0, 49.0, 60.0, None][: len(values)]})
    return Inputs.fit(TherapySettings(plans=plans, **overrides), frame), frame


def test_rules_take_statuses_and_limits():
    inputs, frame = fit_inputs(["1", "pos", "-1", "1"])
    assert inputs.find_broken_rules(frame)["0"].to_list()[:3] == [
        None,
        "It requires lvef of at least 50.",
        "It requires her2 to be positive.",
    ]
    assert inputs.compute_eligibility(frame).tolist() == [
        [True, True],
        [False, True],
        [False, True],
        [False, True],
    ]
    assert frame.select(inputs.failure)["failure"].to_list() == [None, None, None, "lvef is missing"]


def test_a_her2_score_of_1_is_never_taken_for_positive():
    for scores in (["0", "1", "3"], ["1", "2"], ["-1", "0", "1"]):
        with pytest.raises(CaselockError, match="not clear which values are positive"):
            fit_inputs(scores)
    inputs, frame = fit_inputs(
        ["3", "1", "2"], spellings={"her2": {"positive": ["3"], "negative": ["0", "1"]}}
    )
    assert frame.select(inputs.parse_status("her2"))["her2"].to_list() == [True, False, None]
    in_words, _ = fit_inputs(["positive", "negative"])
    assert frame.select(in_words.failure)["failure"][1] == "her2 is neither positive nor negative"


@pytest.mark.parametrize(
    "name",
    [
        "RCB.category",
        "resp.Chemosensitive",
        "Chemo.NumCycles",
        "Pcrrcb1",
        "Ac_response",
        "Treatment_arm",
        "overall_survival_days",
        "Surgery type",
        "tp1",
    ],
)
def test_what_is_unknown_at_diagnosis_is_refused_under_any_name(name):
    for names, headers in (([name], {}), (["harmless"], {"harmless": name})):
        with pytest.raises(CaselockError, match="cannot be a feature"):
            refuse_late_names(names, headers, ["surgery_*", "TP1"])
    refuse_late_names(["Grade.pre.chemotherapy", "HALLMARK_ESTROGEN_RESPONSE", "RCBTB1", "TP53"], {}, ["TP1"])


def test_a_near_copy_of_the_outcome_is_refused_and_a_strong_feature_is_not():
    cohort, random = simulate_cohort(2_000, "interaction", 0).cohort, np.random.default_rng(0)
    rcb, pcr = cohort.outcomes["rcb"], cohort.outcomes["pcr"]

    def replace_feature(values):
        return replace(cohort, features=values[:, None] * 1.0, feature_names=("marker",))

    for copy in (
        -3 * rcb + random.normal(size=2_000),
        np.ceil(rcb),
        rcb > 1.36,
        pcr != (random.random(2_000) < 0.02),
    ):
        with pytest.raises(CaselockError, match='"marker" cannot be a feature: it is a near-copy'):
            refuse_outcome_copies(replace_feature(copy))
    refuse_outcome_copies(cohort)
    refuse_outcome_copies(replace_feature((pcr == 0) & (random.random(2_000) < 0.1)))


def test_the_leakage_guards_hold_without_a_command():
    random = np.random.default_rng(0)
    rcb = random.uniform(0, 4, 100)
    frame = pl.DataFrame(
        {"received": ["A", "B"] * 50, "rcb": rcb, "marker": 2 * rcb, "RCB.class": rcb.round()}
    )
    plans = {"A": {}, "B": {}}
    with pytest.raises(CaselockError, match="cannot be a feature: by its name"):
        Inputs.fit(TherapySettings(plans=plans, features=["RCB.class"]), frame)
    inputs = Inputs.fit(TherapySettings(plans=plans, features=["marker"]), frame)
    with pytest.raises(CaselockError, match="near-copy"):
        inputs.build_cohort(frame, {"rcb": "rcb"})


def test_assignment_rules_on_several_features_give_few_false_preferences():
    fractions = []
    for seed, rule in enumerate(("all of three", "three of five", "sum of four")):
        new_patients = simulate_cohort(200, "frailty", 999, frailty_rule=rule).cohort
        cohort = simulate_cohort(400, "frailty", seed, frailty_rule=rule).cohort
        choices = Recommender(cohort, Method(learner="shrinkage")).recommend_plans(
            new_patients.features, new_patients.allowed
        )
        assert choices.contested.mean() > 0.8
        fractions.append(choices.bases.count("preferred") / 200)
    assert np.mean(fractions) <= 0.05


def test_an_outcome_that_levels_off_at_zero_gives_few_false_preferences():
    """The plans are equal. A poor prognosis makes the second more likely, without any threshold."""
    fractions = []
    for random in map(np.random.default_rng, range(4)):
        x = random.normal(size=(2_000, 4))
        received = (random.random(2_000) < expit(1.5 * x[:, 0])) * 1
        rcb = np.maximum(0.5 + 1.5 * x[:, 0] + random.normal(size=2_000), 0)
        cohort = Cohort(("A", "B"), received, {"rcb": rcb}, x, tuple("abcd"))
        choices = Recommender(cohort, Method(learner="shrinkage")).recommend_plans(
            x[:200], cohort.allowed[:200]
        )
        fractions.append(choices.bases.count("preferred") / 200)
    assert np.mean(fractions) <= 0.05


def test_a_patient_far_from_every_training_patient_has_no_supported_plan():
    """Each input of the second patient is within the training range, but their combination is not."""
    cohort = simulate_two_arms(400)
    cohort.features[:, 1] = cohort.features[:, 0] + cohort.features[:, 1] / 5
    recommender = Recommender(cohort, METHOD)
    choices = recommender.choose_plans(np.array([[1.5, 1.5], [2.2, -2.2]]), np.ones((2, 2), bool))
    assert (choices.bases, choices.support.similar.tolist()) == (["preferred", "no_plan"], [80, 0])
    assert recommender.choose_plans(cohort.features, cohort.allowed).contested.mean() > 0.98


RULES = {
    "a limit": lambda x: x[:, 0] > 0.5,
    "both ends": lambda x: abs(x[:, 0]) > 1,
    "two limits": lambda x: (x[:, 0] > 0) & (x[:, 1] > 0),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_that_decided_the_plan_is_not_taken_for_its_effect(rule):
    """The plans are equal. Frail patients do worse, and mostly get the second."""
    for random in map(np.random.default_rng, range(10)):
        x = random.normal(size=(800, 4))
        frail = RULES[rule](x)
        received = (random.random(800) < 0.2 + 0.6 * frail) * 1
        rcb = 3 + 1.2 * frail + 0.4 * x[:, 2] + random.normal(0, 0.7, 800)
        cohort = Cohort(("A", "B"), received, {"rcb": rcb}, x, tuple("abcd"))
        estimated = np.diff(Recommender(cohort, METHOD).predict(x)).mean()
        adjusted, unadjusted = (
            np.linalg.lstsq(np.c_[received, x, np.ones(800), covariates], rcb)[0][0]
            for covariates in (frail, x)
        )
        assert abs(estimated - adjusted) < 0.1 < abs(unadjusted - adjusted)
