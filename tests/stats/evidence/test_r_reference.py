"""Survival and logistic models against R's survival and cmprsk, as run by reference/make_reference.R."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from caselock.stats import associate, survival_analysis
from caselock.stats.evidence import c_index

DIRECTORY = Path(__file__).with_name("reference")
EXPECTED = json.loads((DIRECTORY / "results.json").read_text())
COHORT = np.genfromtxt(DIRECTORY / "cohort.csv", delimiter=",", names=True, dtype=None, encoding="utf-8")
FORMULA = {
    "adjust": {name: COHORT[name] for name in ("age", "arm", "grade")},
    "reference": {"arm": "Control", "grade": "1"},
    "per": {"age": 10},
    "interactions": [("arm", "grade")],
}
SUFFIXES = ["", ", strata", ", entry", ", entry, strata"]


@cache
def analyze_cohort(suffix):
    return survival_analysis(
        COHORT["time"],
        COHORT["status"] == 1,
        COHORT["score"],
        competing=COHORT["status"] == 2,
        entry=COHORT["entry"] if "entry" in suffix else None,
        strata=COHORT["site"] if "strata" in suffix else None,
        groups={"grade": COHORT["grade"]},
        landmarks=[5, 10, 20],
        resamples=0,
        **FORMULA,
    )


def list_model_values(model, ratio_field):
    [interaction] = model.interactions
    return [
        *(term.coefficient for term in model.terms),
        *(getattr(term, ratio_field).se for term in model.terms),
        *(ratio.coefficient for ratio in interaction.ratios),
        *(ratio.ratio.se for ratio in interaction.ratios),
        interaction.test.chi_square,
    ]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_cause_specific_models_match_coxph_and_cox_zph(suffix):
    result = analyze_cohort(suffix)
    for cause, models in enumerate((result, result.competing_risks.competing_cause_specific), 1):
        model = models.multivariable
        assert list_model_values(model, "hazard_ratio") == pytest.approx(
            EXPECTED[f"cox {cause}{suffix}"], abs=1e-5
        )
        assert [model.proportional_hazards_global.chi_square] == pytest.approx(
            EXPECTED[f"cox.zph {cause}{suffix}"], abs=1e-4
        )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_fine_gray_model_matches_crr_and_finegray(suffix):
    model = analyze_cohort(suffix).competing_risks.fine_gray.multivariable
    assert list_model_values(model, "hazard_ratio") == pytest.approx(EXPECTED[f"fine-gray{suffix}"], abs=1e-5)


@pytest.mark.parametrize("suffix", SUFFIXES[:2])
def test_group_tests_match_cuminc_and_survdiff(suffix):
    result = analyze_cohort(suffix)
    incidence = result.competing_risks.cumulative_incidence[0]
    tests = incidence.gray_test, incidence.competing_gray_test, result.kaplan_meier[0].log_rank
    assert [test.chi_square for test in tests] == pytest.approx(
        EXPECTED[f"gray{suffix}"] + EXPECTED[f"log-rank{suffix}"]
    )
    assert [test.df for test in tests] == [2, 2, 2]


@pytest.mark.parametrize("suffix", SUFFIXES[2:])
def test_log_rank_test_with_delayed_entry_matches_the_score_test_of_coxph(suffix):
    result = survival_analysis(
        COHORT["time"] + np.arange(1, 301) / 1000,
        COHORT["status"] > 0,
        entry=COHORT["entry"],
        strata=COHORT["site"] if "strata" in suffix else None,
        groups={"grade": COHORT["grade"]},
    )
    assert [result.kaplan_meier[0].log_rank.chi_square] == pytest.approx(EXPECTED[f"log-rank{suffix}"])


# With delayed entry, R's jackknife variance and the delta method's agree only asymptotically.
@pytest.mark.parametrize(("suffix", "tolerance"), [("", 1e-8), (", entry", 2e-3)])
def test_curves_and_intervals_match_survfit(suffix, tolerance):
    result = analyze_cohort(suffix)
    points = result.competing_risks.cumulative_incidence[-1].groups[0].landmarks
    values = [point.cumulative_incidence for point in points] + [
        point.competing_incidence for point in points
    ]
    assert [value.estimate for value in values] == pytest.approx(EXPECTED[f"incidence{suffix}"])
    limits = [value.lower for value in values] + [value.upper for value in values]
    assert limits == pytest.approx(EXPECTED[f"incidence interval{suffix}"], abs=tolerance)
    points = result.kaplan_meier[-1].groups[0].landmarks
    actual = [getattr(point.survival, key) for key in ("estimate", "lower", "upper") for point in points]
    assert actual + [point.at_risk for point in points] == pytest.approx(EXPECTED[f"kaplan-meier{suffix}"])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_c_index_and_its_jackknife_error_match_concordance(suffix, monkeypatch):
    monkeypatch.setattr(c_index, "MAX_PATIENTS_TO_BOOTSTRAP", 100)
    actual = c_index.c_index(
        COHORT["time"],
        COHORT["status"] == 1,
        COHORT["score"],
        COHORT["site"] if "strata" in suffix else None,
        entry=COHORT["entry"] if "entry" in suffix else None,
    )
    assert [actual.estimate, actual.se] == pytest.approx(EXPECTED[f"concordance{suffix}"])


@pytest.mark.parametrize("strata", [None, "site", "pair"])
def test_logistic_models_match_glm_and_clogit(strata):
    model = associate(COHORT["score"], COHORT["truth"], strata=strata and COHORT[strata], **FORMULA).logistic
    expected = EXPECTED[f"logistic, {strata}" if strata else "logistic"]
    assert list_model_values(model, "odds_ratio") == pytest.approx(expected, abs=1e-5)
    if strata:
        assert [model.likelihood_ratio.chi_square] == pytest.approx(EXPECTED[f"likelihood ratio, {strata}"])
