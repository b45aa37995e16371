"""A p-value is under 0.05 exactly when the 95% interval beside it excludes the null value."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from caselock import stats
from caselock.reports.evidence.association import build_page
from caselock.schemas.estimates import Estimate
from caselock.stats.evidence.association import compute_spearman

TRUTH = np.arange(48) % 3 == 0
NOISE, OTHER, AGE, TIME = np.random.default_rng(0).normal(size=(4, 48))
ARM = np.array(["a", "b"])[np.arange(48) // 2 % 2]
FORMULA = {"adjust": {"arm": ARM, "age": AGE}, "interactions": [("score", "arm"), ("arm", "age")]}
STATUS = np.arange(48) // 3 % 4
ANALYSES = {
    "association": lambda scores: stats.associate(scores, TRUTH, correlate={"x": OTHER + TRUTH}, **FORMULA),
    "separated": lambda scores: stats.associate(scores, TRUTH, adjust={"rare": TRUTH & (AGE > 0.7)}),
    "conditional": lambda scores: stats.associate(scores, TRUTH, strata=np.arange(48) // 6),
    "validation": lambda scores: stats.validate(
        1 / (1 + np.exp(-scores)), TRUTH, cohorts=np.where(AGE > 0, "training", "external"), resamples=0
    ),
    "subgroups": lambda scores: stats.compare_subgroups(
        np.where(ARM == "a", scores, NOISE), TRUTH, {"a": ARM == "a"}, np.arange(48) // 3
    ),
    "comparison": lambda scores: stats.compare_models({"a": scores, "b": OTHER}, TRUTH),
    "concordance": lambda scores: stats.concordance(OTHER + 3 * TRUTH > 1.5, TRUTH, scores, 0.5),
    "survival": lambda scores: stats.survival_analysis(
        np.exp(TIME - 2 * TRUTH), STATUS < 2, scores, competing=STATUS == 2, cutoff=0, resamples=0, **FORMULA
    ),
    "survival comparison": lambda scores: stats.compare_survival(
        np.exp(TIME - 2 * TRUTH), STATUS < 3, {"a": scores, "b": OTHER}, resamples=100
    ),
}


def iterate_estimates(node, name=""):
    if isinstance(node, Estimate):
        if node.p_value is not None and node.lower is not None:
            yield name, node
    elif isinstance(node, BaseModel | dict):
        for key, child in dict(node).items():
            yield from iterate_estimates(child, key)
    elif isinstance(node, tuple):
        for child in node:
            yield from iterate_estimates(child, name)


def assert_agreement(name, value):
    null = 1 if "ratio" in name.split("_") or name == "slope" else 0
    assert (value.p_value < 0.05) == (not value.lower <= null <= value.upper), (name, value)


@pytest.mark.parametrize("analysis", ANALYSES)
def test_each_result_agrees_on_both_sides_of_its_threshold(analysis):
    """Random data rarely fall where two methods differ, so the effect is bisected until p is near 0.05."""

    def check_estimates(effect):
        result = ANALYSES[analysis](NOISE + effect * TRUTH)
        estimates = list(iterate_estimates(result))
        for name, value in estimates:
            assert_agreement(name, value)
        if analysis in ("association", "separated", "conditional"):
            model = result.logistic
            assert ("not shown" in build_page(result).headline) == (model.odds_ratio_per_sd.p_value >= 0.05)
            assert model.likelihood_ratio.p_value == pytest.approx(model.profile_odds_ratio_per_sd.p_value)
            assert model.joint_tests["score"].p_value == pytest.approx(model.odds_ratio_per_sd.p_value)
        return [value.p_value < 0.05 for _, value in estimates]

    low, high = 0, 1.8 if analysis == "conditional" else 2.5  # 2.5 separates the classes in every stratum
    verdicts = check_estimates(low)
    assert check_estimates(high) != verdicts
    for _ in range(7):
        middle = (low + high) / 2
        low, high = (middle, high) if check_estimates(middle) == verdicts else (low, middle)


@settings(max_examples=15)
@given(st.integers(5, 200), st.integers(0, 99))
def test_spearman_agrees_on_both_sides_of_its_threshold(size, seed):
    scores, noise = np.random.default_rng(seed).normal(size=(2, size))
    low, high = 0, 50
    for _ in range(14):
        value = compute_spearman(scores, noise + (middle := (low + high) / 2) * scores)
        if value.p_value is not None:
            assert_agreement("spearman", value)
        low, high = (middle, high) if (value.p_value or 0) >= 0.05 else (low, middle)
