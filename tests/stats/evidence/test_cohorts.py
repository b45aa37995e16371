"""The Python functions apply the same leakage guards as the commands."""

import numpy as np
import pytest

from benchmarks.evidence_coverage import simulate_binormal, simulate_follow_up
from caselock import stats
from caselock.errors import CaselockError
from tests.samples import write_table


@pytest.fixture
def table():
    """`overfitted` is perfect on the training patients, 60 of whom appear again in the cohort North."""
    rng = np.random.default_rng(0)
    scores, truth = simulate_binormal(rng, 150, 150, 0.7)
    cohorts = np.array(["Training", "North", "South"] * 100)
    patients = np.arange(300)
    patients[1:180:3] -= 1
    memorised = np.isin(patients, patients[cohorts == "Training"])
    return {
        "score": scores.round(6),
        "overfitted": np.where(memorised, 20 * truth - 10, scores).round(6),
        "truth": truth * 1,
        "patient_id": patients,
        "cohort": cohorts,
    }


def test_validate_excludes_training_cohorts_and_patients_as_the_command_does(cli, tmp_path, table):
    result = stats.validate(
        table["overfitted"], table["truth"], table["patient_id"], cohorts=table["cohort"], resamples=0
    )
    new = ~np.isin(table["patient_id"], table["patient_id"][::3])
    assert result.auc.estimate == pytest.approx(stats.compute_auc(table["score"][new], table["truth"][new]))
    assert [(cohort.name, cohort.cases) for cohort in result.cohorts] == [
        ("Training", 100),
        ("North", 40),
        ("South", 100),
    ]
    assert result.notes == ("Left out: 60 because the patient is also in an internal cohort.",)

    options = "--column", "score=overfitted", "--bootstraps", 0, "--json"
    del table["score"]
    document = cli("analyze", "validation", write_table(tmp_path / "a.csv", **table), *options)
    assert document["auc"] == pytest.approx(result.auc.model_dump())


def test_compare_models_gives_no_credit_for_training_patients(table):
    result = stats.compare_models(
        {name: table[name] for name in ("overfitted", "score")},
        table["truth"],
        table["patient_id"],
        cohorts=table["cohort"],
        thresholds={"score": stats.Thresholds(rule_out=0)},
    )
    assert (result.pooled.cases, result.pooled.models[1].auc_difference.estimate) == (140, 0)
    assert [model.mean_rank for model in result.models] == [1.5, 1.5]
    assert result.decisions[0].at_thresholds.coverage.total == 140


def test_a_training_cohort_does_not_make_the_signed_rank_test_significant(cli, tmp_path):
    cohorts, aucs = ["training", *"abcde"], {"new": [0.9] * 6, "old": np.arange(80, 86) / 100}
    assert stats.compare_aucs(aucs, cohorts).models[1].wilcoxon.p_value == pytest.approx(2 / 2**5)
    assert stats.compare_aucs(aucs, cohorts, internal=()).models[1].wilcoxon.p_value == pytest.approx(
        2 / 2**6
    )
    file = write_table(tmp_path / "a.csv", cohort=cohorts, **aucs)
    assert "of 5 cohorts" in cli("analyze", "compare", file, "--aucs", "--model", "new", "--model", "old")


def test_survival_functions_evaluate_only_held_out_cohorts():
    time, event, scores = simulate_follow_up(np.random.default_rng(0), 120)
    cohorts, fold, age = np.array(["train", "test"] * 60), np.arange(120) // 60, np.arange(120) % 7
    scores[::2] = -time[::2]
    result = stats.survival_analysis(
        time, event, scores, cohorts=cohorts, adjust={"age": age}, strata=fold, resamples=0
    )
    expected = stats.survival_analysis(
        time[1::2], event[1::2], scores[1::2], adjust={"age": age[1::2]}, strata=fold[1::2], resamples=0
    )
    assert (result.c_index, result.multivariable) == (expected.c_index, expected.multivariable)
    assert "Left out: 60 in internal cohorts (train)." in result.notes
    comparison = stats.compare_survival(time, event, {"a": scores, "b": age}, cohorts=cohorts, resamples=0)
    assert comparison.models[0].c_index == stats.c_index(time[1::2], event[1::2], scores[1::2], resamples=0)


def test_a_misspelt_internal_cohort_is_an_error(table):
    arguments = table["score"], table["truth"]
    with pytest.raises(CaselockError, match='cohort "Nort"'):
        stats.validate(*arguments, cohorts=table["cohort"], internal=["Nort"])
    result = stats.validate(*arguments, cohorts=table["cohort"], internal=["north"], resamples=0)
    assert [cohort.name for cohort in result.cohorts if cohort.internal] == ["North"]
