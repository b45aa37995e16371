"""The evidence that `omics evaluate` reports, and the model file that it saves."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import caselock
from tests.tabular.cohorts import simulate_patients, simulate_platform, write_matrix

QUICK = {"outcome": "pCR", "repeats": 1, "beside": "none"}
TRAIN, NEW = simulate_patients(70, 1).table, simulate_patients(150, 2, "N").table


def get_summary(result):
    return " ".join(result.summary().split())


def iter_estimates(value, key=""):
    if isinstance(value, dict) and {"lower", "p_value"} <= value.keys():
        yield key, value
    elif isinstance(value, dict | list):
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_estimates(child, str(name))


def test_the_headline_gives_the_kind_of_evidence_the_clinical_model_and_the_required_size():
    result = caselock.evaluate_response(TRAIN, **QUICK)
    summary, size = get_summary(result), result.subtypes[0].sample_size
    assert summary.startswith(f"Internal evidence only: cross-validated AUC {result.cv_auc:.3f}")
    assert f"against {result.clinical_auc.estimate:.3f} for the clinical-only model" in summary
    assert "too small for 6 candidate predictors: it has 70 patients" in summary
    assert f"Riley's criteria require {size.required}" in summary
    assert "Any columns chosen on these outcomes inflate" in summary
    large = caselock.evaluate_response(simulate_patients(500, 1).table, feature="rna_*", **QUICK)
    assert (large.too_small, "too small" in get_summary(large)) == (False, False)


def test_a_table_of_preselected_noise_is_flagged_and_its_clinical_columns_are_found_by_name():
    noise, truth = np.random.default_rng(0).normal(size=(70, 1000)), TRAIN["pCR"].to_numpy()
    chosen = pl.DataFrame(noise[:, np.argsort(-np.abs((truth - truth.mean()) @ noise))[:20]])
    result = caselock.evaluate_response(TRAIN.select("pCR", "grade").hstack(chosen), **QUICK)
    assert (result.seems_preselected, result.clinical_features) == (True, ["grade"])
    assert "Too many columns are associated with the outcome to be unselected" in get_summary(result)


def test_a_cohort_column_is_left_out_by_default_and_is_no_feature():
    table = NEW.with_columns(Study=pl.Series(np.resize(["east", "west", "north"], 150)))
    result = caselock.evaluate_response(table, **QUICK)
    assert [cohort.name for cohort in result.left_out_cohorts.cohorts] == ["EAST", "NORTH", "WEST"]
    assert get_summary(result).startswith("Internal-external evidence, leaving out each of 3 cohorts")
    assert result.clinical_features == ["er = neg", "er = pos", "grade"]
    assert "left-out-cohorts" in result.figure_names
    assert caselock.evaluate_response(table, cohort="none", **QUICK).evidence == "internal"
    with pytest.raises(caselock.CaselockError, match="from 2 to 49 different values"):
        caselock.evaluate_response(table, cohort="meth_B", **QUICK)


def test_several_external_cohorts_give_a_spread_and_every_p_value_agrees_with_its_interval():
    result = caselock.evaluate_response(TRAIN, external=[NEW[:50], NEW[50:100], NEW[100:]], **QUICK)
    aucs = [cohort.auc.estimate for cohort in result.external]
    assert (result.external_spread.lowest_auc, result.external_spread.highest_auc) == (min(aucs), max(aucs))
    assert sorted(cohort.cases for cohort in result.pooled_cohorts.cohorts) == [50, 50, 50, 70]
    assert result.cv_auc == caselock.evaluate_response(TRAIN, **QUICK).cv_auc
    tests = [
        (value["p_value"] < 0.05, not value["lower"] <= key.endswith("slope") <= value["upper"])
        for key, value in iter_estimates(result.to_dict())
        if value["p_value"] is not None
    ]
    assert set(tests) == {(True, True), (False, False)}


def test_a_cohort_that_lacks_most_weight_is_reported_first_with_the_refitted_model():
    lacking = NEW.drop("rna_growth", "rna_immune", "meth_A")
    result = caselock.evaluate_response(TRAIN, external=lacking, **QUICK)
    [cohort], effects = result.external, result.subtypes[0].models[0].effects
    weights = {effect.feature: effect.mean_absolute for effect in effects}
    assert cohort.lacking_weight == pytest.approx(
        (weights["rna_growth"] + weights["rna_immune"] + weights["meth_A"]) / sum(weights.values())
    )
    assert get_summary(result).startswith(f"The external cohort lacks {cohort.lacking_weight:.0%} of the")
    shared = caselock.evaluate_response(TRAIN, external=lacking, shared_inputs=True, **QUICK)
    assert (shared.features_by_layer, shared.external[0].lacking_weight) == (
        {"clinical": 3, "methylation": 1},
        0,
    )
    assert shared.external[0].auc == cohort.refit.auc


def test_a_saved_model_scores_one_patient_as_the_evaluation_did(cli, tmp_path):
    path = tmp_path / "response.caselock"
    result = caselock.evaluate_response(TRAIN, external=NEW[:30], save_model=path, **QUICK)
    expected = result.to_frame("patients").set_index("patient_id").loc["N0", "score"]
    patient = NEW.drop("id", "pCR").row(0, named=True)
    model = caselock.load_model(path)
    assert model.predict(patient).patients[0].score == expected
    values = [word for name, value in patient.items() for word in ("--value", f"{name}={value}")]
    assert cli("model", "predict", path, *values, "--json")["patients"][0]["score"] == expected
    [partial] = model.predict({"grade": 3, "er": "pos"}).patients
    assert "of the model's weight" in partial.failure
    assert cli("model", "show", path, "--json")["training_rows"] == 0
    assert any("holds no patient's row" in remark for remark in result.remarks)


def test_a_saved_model_scores_a_sample_from_another_platform_with_a_warning(tmp_path):
    (table, rna), (new, new_rna) = simulate_platform(60, 1), simulate_platform(1, 2, "N")
    path, matrix = tmp_path / "rna.caselock", write_matrix(tmp_path / "rna.csv", rna)
    caselock.evaluate_response(table, matrix={"rna": matrix}, learner="transfer", save_model=path, **QUICK)
    same, other = (
        caselock.load_model(path)
        .predict(new, matrix={"rna": write_matrix(tmp_path / "one.csv", sample)})
        .patients[0]
        for sample in (new_rna, replace(new_rna, values=2**new_rna.values))
    )
    assert (same.failure, other.score) == (None, same.score)
    assert "on a linear scale" in other.failure
