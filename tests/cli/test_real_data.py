import json

import polars as pl


def test_transneo_then_artemis_is_too_small_to_certify_and_says_so(cli, shared_data, tmp_path):
    directory = shared_data / "tabular" / "fdr_transneo_artemis"
    features = pl.read_csv(directory / "multi_TransNEO.csv").columns[6:66]
    (tmp_path / "caselock.toml").write_text(f"""
        [intake]
        undated = true
        cases = {{ case_id = "Trial.ID", patient_id = "Trial.ID" }}
        outcomes = {{ case_id = "Trial.ID", label = "resp.pCR" }}
        [endpoints.pcr]
        scorer.kind = "tabular"
        scorer.features = {json.dumps(features)}
        scorer.signed = ["CytScore.log2", "Danaher.Treg"]
        targets = {{ npv = 0.95, ppv = 0.8 }}
    """)
    for name, cohort, rows in (("TransNEO", "training", 147), ("ARTemis", "calibration", 72)):
        file = directory / f"multi_{name}.csv"
        assert cli("-w", tmp_path, "ingest", "cases", file, "--cohort", cohort, "--json")["accepted"] == rows
        assert cli("-w", tmp_path, "ingest", "outcomes", file, "--json")["accepted"] == rows
    assert 0.75 < cli("-w", tmp_path, "train", "pcr", "--json")["cv_auc"] < 0.92
    lock = cli("-w", tmp_path, "lock", "pcr", "--by", "x", "--json")
    # This feature is normalised within each cohort, and lands far outside its training range.
    assert lock["calibration"]["unusable"] == {"ESC.ssgsea.norm is above the model's range": 25}
    thresholds = lock["thresholds"]
    assert (thresholds["rule_out"], thresholds["rule_in"]) == (None, None)
    assert thresholds["shortfalls"][0]["cases_needed"] == 59
    assert "too small" in cli("-w", tmp_path, "report", "monitoring")


def test_idc_patches_are_worth_only_their_patients(cli, shared_data, tmp_path):
    file = shared_data / "slides" / "idc_scores" / "ensemble_avg_predictions.csv"
    (tmp_path / "caselock.toml").write_text(r"""
        [intake]
        undated = true
        patient_id_pattern = '^(\d+)_'
        cases = { case_id = "name", patient_id = "name", score = "prediction" }
        outcomes = { case_id = "name" }
        [endpoints.idc.targets]
        npv = 0.95
    """)
    cli("-w", tmp_path, "ingest", "cases", file, "--cohort", "calibration")
    cli("-w", tmp_path, "ingest", "outcomes", file)
    thresholds = cli("-w", tmp_path, "lock", "idc", "--by", "x", "--json")["thresholds"]
    assert (thresholds["cases"], thresholds["patients"], thresholds["rule_out"]) == (3000, 28, None)

    as_if_independent = (
        "analyze",
        "thresholds",
        file,
        "--column",
        "score=prediction",
        "--column",
        "truth=label",
    )
    assert cli(*as_if_independent, "--npv", "0.95", "--json")["rule_out"]["coverage"] > 0.4
