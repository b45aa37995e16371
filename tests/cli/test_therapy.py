import numpy as np
import polars as pl
import pytest

import caselock
from tests.tasks.therapy.cohorts import (
    build_settings,
    simulate_table,
    single_cross_fit,  # noqa: F401 (an autouse fixture)
    write_table,
)
from tests.tiny_tabpfn import write_checkpoint

ORACLE = (
    "--column",
    "received=CURRENT_TP",
    "--column",
    "recommended=REC_TP",
    "--column",
    "response=resp.pCR",
)


@pytest.fixture
def fdr(shared_data):
    return shared_data / "tabular" / "fdr_transneo_artemis"


@pytest.fixture
def evaluate(cli, tmp_path):
    def run_evaluation(frame, *options, text=None, **keywords):
        (tmp_path / "caselock.toml").write_text(text or build_settings())
        file = write_table(frame, tmp_path / "patients.csv")
        return cli(
            "therapy",
            "evaluate",
            file,
            "--settings",
            tmp_path / "caselock.toml",
            "--folds",
            2,
            *options,
            **keywords,
        )

    return run_evaluation


@pytest.mark.parametrize(
    ("name", "cau", "ratio", "runs"),
    [("OOD_multi_Trans_ART", 0.1175, 2.8656, 1), ("multi_Trans_ART", 0.1227, 2.9803, 10)],
)
def test_the_authors_predictions_give_their_cau_and_cannot_be_judged(cli, fdr, name, cau, ratio, runs):
    result = cli(
        "analyze", "policy", fdr / "oracle" / f"{name}_FDR_REC.csv", *ORACLE, "--rules", "template", "--json"
    )
    assert (round(result["cau"]["estimate"], 4), round(result["recovery_ratio"]["estimate"], 4)) == (
        cau,
        ratio,
    )
    assert (result["runs"], result["verdict"]) == (runs, "cannot_answer")
    assert result["policies"][0]["ineligible_share"] > 0.4


def test_no_rule_is_broken_on_transneo_and_artemis(cli, fdr, tmp_path):
    result = cli(
        *("therapy", "evaluate", fdr / "multi_TransNEO.csv", "--external", fdr / "multi_ARTemis.csv"),
        *(
            "--feature",
            "Age.at.diagnosis..Danaher.Treg",
            "--learner",
            "linear",
            "--min-similar",
            5,
            "--folds",
            2,
            "--repeats",
            1,
        ),
        *("--exclude", "*.ssgsea.norm", "--signed", "*.log2*", "--signed", "Danaher.*"),
        *("--patients", tmp_path / "advice.csv", "--report", tmp_path / "page.html", "--json"),
    )
    advice = pl.read_csv(tmp_path / "advice.csv", infer_schema=False)
    assert (len(result["features"]), advice.height) == (56, 147 + 72)
    assert [
        (c["other_plan"], c["other_recipients"], c["lacks_overlap"])
        for c in result["cross_validated"]["comparisons"]
    ] == [("TP4", 7, True), ("TP3", 5, True)]
    assert "TP2 against TP4 (her2_status negative) lacks overlap" in (tmp_path / "page.html").read_text()
    assert "review" not in result["external"]["bases"]

    def count_violations(column):
        return advice.filter(
            pl.col(column).is_in(["TP1", "TP3"]) != pl.col("her2_status").is_in(["1"])
        ).height

    assert advice["recommended"].count() > 150
    assert (count_violations("recommended"), count_violations("plain_best") > 50) == (0, True)
    assert (tmp_path / "page.html").read_text().count("<figure>") == 6


def test_training_patients_are_left_out_of_an_external_cohort(cli, fdr):
    result = cli(
        "therapy",
        "evaluate",
        fdr / "clin_TransNEO.csv",
        "--external",
        fdr / "clin_ARTemis.csv",
        "--learner",
        "linear",
        "--folds",
        2,
        "--repeats",
        1,
        "--json",
    )
    assert any(
        "28 because the patient is in the training table too" in remark for remark in result["remarks"]
    )


def test_evaluation_runs_on_a_randomised_trial(cli, shared_data):
    result = cli(
        *(
            "therapy",
            "evaluate",
            shared_data / "tabular/fdr_geo_clinical/GSE41998.csv",
            "--plan",
            "TP1",
            "--plan",
            "TP2",
        ),
        *(
            "--feature",
            "Age",
            "--feature",
            "Basetms..Her2stat",
            "--randomised",
            "--learner",
            "shrinkage",
            "--folds",
            2,
            "--repeats",
            1,
            "--json",
        ),
    )["cross_validated"]
    # One of the 265 patients has "UNKNOWN" as the PR status, which is a missing value.
    assert (result["patients"], result["outcome"], result["bases"]["no_clear_preference"] > 200) == (
        264,
        "pcr",
        True,
    )
    assert all(
        policy["pcr"]["minus_observed"]["lower"] < 0 < policy["pcr"]["minus_observed"]["upper"]
        for policy in result["policies"][-2:]
    )
    assert result["observed_value"]["estimate"] == pytest.approx(69 / 264)


def test_a_useful_recommender_is_shown_to_beat_observed_care(evaluate, tmp_path):
    external = simulate_table(900, seed=1, prefix="E").with_columns(
        x1=pl.when(pl.int_range(900) == 0).then(999).otherwise("x1")
    )
    external = write_table(
        pl.concat([external, simulate_table(900, prefix="X").head(5)]), tmp_path / "external.csv"
    )
    result = evaluate(simulate_table(900), "--external", external, "--compare", "linear", "--json")
    assert (result["cross_validated"]["verdict"], result["external"]["verdict"]) == ("better", "better")
    assert (result["external"]["patients"], result["external"]["bases"]["review"]) == (900, 1)
    assert "5 because the patient is in the training table too" in result["remarks"][-2]
    assert "1 get no advice, because x1 is above the model's range" in result["remarks"][-1]
    names = [policy["name"] for policy in result["external"]["policies"]]
    assert {"With linear regression", "The usual plan by her2_status", "TP2 for all"} < set(names)


def test_the_default_estimate_is_the_mean_of_repeated_splits():
    random = np.random.default_rng(0)
    frame = pl.DataFrame(
        {"age": random.normal(size=60), "received": ["A", "B"] * 30, "response": random.integers(2, size=60)}
    )
    options = {"plan": ["A", "B"], "feature": "age", "learner": "svr", "folds": 2, "min_similar": 5}
    result = caselock.evaluate_therapy(frame, randomised=True, **options).cross_validated
    leading = result.policies[1].pcr
    assert result.runs == 20
    assert leading.run_range[0] < leading.minus_observed.estimate < leading.run_range[1]


def test_choosing_among_a_files_plans_keeps_their_rules(evaluate):
    result = evaluate(simulate_table(80), "--plan", "tp1", "--plan", "TP2", "--json")
    assert result["plans"]["tp1"]["requires"] == {"her2_status": "positive"}


def test_every_row_is_accounted_for(evaluate):
    frame = simulate_table(80)
    frame[0, "her2_status"], frame[1, "her2_status"], frame[2, "received"] = None, "equivocal", "TP9"
    frame[3, "response"], frame[4, "patient_id"] = 1 - frame[3, "response"], "p5"
    result = evaluate(frame, "--json")
    assert (result["analysed_rows"], sorted(result["dropped"].values())) == (75, [1] * 5)
    unclear = evaluate(
        simulate_table(80).with_columns(pl.col("her2_status").replace("Negative", "low")), exit_code=1
    )
    assert "because her2_status is neither positive nor negative" in unclear


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--feature", "rcb"), "cannot be a feature: by its name"),
        (("--feature", "x9", "--column", "x9=rcb"), "cannot be a feature: by its name"),
        (("--feature", "marker"), "near-copy"),
        (("--learner", "tabpfn", "--weights", "absent.ckpt"), "do not exist"),
        (("--plan", "A", "--plan", "B"), "no patient received A, B"),
        (("--learner", "forest"), "random_forest"),
    ],
)
def test_invalid_options_give_specific_errors(evaluate, options, message):
    assert message in evaluate(
        simulate_table(80).with_columns(marker=pl.col("rcb") * 2), *options, exit_code=1
    )


@pytest.mark.parametrize(
    ("outcome", "task", "strategy"), [("rcb", "regressor", "single"), ("pcr", "classifier", "per_plan")]
)
def test_tabpfn_is_the_default_learner(cli, evaluate, tmp_path, outcome, task, strategy):
    text = build_settings(extra_lines=f'members = 1\nweights = "{write_checkpoint(tmp_path, task).name}"')
    frame = simulate_table(140).filter(pl.col("received").is_in(["TP2", "TP4"]))
    options = (
        "--outcome",
        outcome,
        "--strategy",
        strategy,
        "--device",
        "cpu",
        "--patients",
        tmp_path / "advice.csv",
    )
    outputs = ("--report", tmp_path / "page.html", "--save-model", tmp_path / "moved" / "model.caselock")
    result = evaluate(frame, *options, *outputs, "--json", text=text.replace('learner = "shrinkage"', ""))
    assert "Built with PriorLabs-TabPFN" in (tmp_path / "page.html").read_text()
    predict = ("model", "predict", outputs[-1], write_table(frame.head(1), tmp_path / "new.csv"))
    assert "do not exist" in cli(*predict, exit_code=1)
    if outcome == "rcb":
        predicted = cli(*predict, "--weights", tmp_path / "random-regressor.ckpt", "--json")
        assert (predicted["analysed_rows"], predicted["model"]["name"]) == (1, "TabPFN therapy model")
        assert "Built with PriorLabs-TabPFN" in cli("model", "show", outputs[-1])
        assert str(tmp_path) not in outputs[-1].read_text()
    assert (result["method"]["learner"], len(result["weights_sha256"])) == ("tabpfn", 64)
    assert pl.read_csv(tmp_path / "advice.csv")["TP2_estimate"].n_unique() > 40


def test_recommendations_made_elsewhere(cli, tmp_path):
    frame = simulate_table(1_500, scenario="no interaction")
    standard = pl.when(her2_status="Positive").then(pl.lit("tp1")).otherwise(pl.lit("tp2"))
    reduced = pl.when(her2_status="Positive").then(pl.lit("TP3")).otherwise(pl.lit("TP4"))
    harmful = pl.when(pl.col("x1") > 0).then(standard).when(pl.col("x1") > -2).then(reduced)
    file = write_table(
        frame.with_columns(recommended=harmful, run=pl.int_range(1_500) % 3), tmp_path / "<b>.csv"
    )
    result = cli(
        "analyze",
        "policy",
        file,
        "--adjust",
        "x1",
        "--adjust",
        "x2",
        "--adjust",
        "x3",
        "--report",
        tmp_path / "page.html",
        "--json",
    )
    assert result["cau"]["lower"] > 0
    assert result["policies"][1]["name"] == "The usual plan by her2_status"
    assert result["policies"][1]["rcb"]["minus_recommended"]["upper"] < 0
    assert (result["runs"], result["no_recommendation"]["patients"]) == (1, (frame["x1"] <= -2).sum())
    assert "<b>.csv" not in (tmp_path / "page.html").read_text()
    assert "nothing is known of why each was chosen" in cli("analyze", "policy", file)
    for option in ("--adjust", "--by"):
        assert "cannot be a feature" in cli("analyze", "policy", file, option, "rcb", exit_code=1)
    assert "Spell the plans alike" in cli(
        "analyze", "policy", file, "--column", "recommended=her2_status", exit_code=1
    )


def test_a_blank_rcb_at_pcr_is_zero(evaluate):
    frame = simulate_table(80)
    result = evaluate(frame.with_columns(rcb=pl.when(response=0).then("rcb")), "--json")
    assert result["cross_validated"]["observed_value"]["estimate"] == pytest.approx(frame["rcb"].mean())


def test_her2_status_counts_when_plans_are_named(cli, tmp_path):
    plans = [word for plan in ("TP1", "TP2", "TP3", "TP4") for word in ("--plan", plan)]
    for header, has_rules in (("her2_status", True), ("HER2", False)):
        file = write_table(simulate_table(150).rename({"her2_status": header}), tmp_path / "patients.csv")
        result = cli(
            "therapy",
            "evaluate",
            file,
            *plans,
            "--feature",
            "x*",
            "--learner",
            "linear",
            "--folds",
            2,
            "--repeats",
            1,
            "--json",
        )
        assert (bool(result["plans"]["TP1"]["requires"]), "her2_status" in result["features"]) == (
            has_rules,
            True,
        )
