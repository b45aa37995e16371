"""The commands on public cohorts, against R and published figures."""

import json

import polars as pl
import pytest

from tests.samples import write_table

ASAH_OPTIONS = ("--column", "truth=outcome", "--positive", "Poor", "--negative", "Good", "--json")


def repeat_option(option, *values):
    return [word for value in values for word in (option, value)]


def test_asah_matches_proc(cli, shared_data):
    directory = shared_data / "readers" / "asah"
    expected = json.loads((directory / "expected.json").read_text())
    for marker, reference in expected["auc"].items():
        result = cli(
            "analyze", "validation", directory / "data.csv", "--column", f"score={marker}", *ASAH_OPTIONS
        )
        actual = result["auc"]
        assert [actual["estimate"], actual["lower"], actual["upper"], actual["se"] ** 2] == pytest.approx(
            [*reference.values()]
        )
        assert result["auc_bootstrap"]["se"] == pytest.approx(actual["se"], rel=0.05)
    result = cli(
        "analyze",
        "compare",
        directory / "data.csv",
        *repeat_option("--model", *expected["auc"]),
        *ASAH_OPTIONS,
    )
    for row, reference in zip(result["cohorts"][0]["models"][1:], expected["paired"].values(), strict=True):
        difference = row["auc_difference"]
        assert [difference["p_value"], difference["lower"], difference["upper"]] == pytest.approx(
            [reference["p"], *reference["ci"]]
        )


def test_gbsg_matches_r_survival(cli, shared_data):
    directory = shared_data / "readers" / "gbsg"
    expected = json.loads((directory / "expected.json").read_text())
    cox = expected["cox_efron"]
    result = cli(
        *("analyze", "survival", directory / "data.csv", "--json"),
        *repeat_option("--column", "time=rfstime", "event=status", "score=nodes"),
        *repeat_option("--adjust", *(name for name in cox["coef"] if name != "nodes")),
        *repeat_option("--group", "hormon", "grade"),
        *repeat_option("--at", 365, 1095, 1825),
    )
    c_index, reference = result["c_index"], expected["c_index_nodes"]
    assert c_index["estimate"] == pytest.approx(reference["c"])
    assert c_index["upper"] - c_index["lower"] == pytest.approx(2 * 1.959964 * reference["se"], rel=0.02)

    model = result["multivariable"]
    for term in model["terms"]:
        name, ratio = term["variable"].replace("score", "nodes"), term["hazard_ratio"]
        check = model["proportional_hazards"][term["variable"]]
        actual = [term["coefficient"], ratio["se"], ratio["p_value"], check["p_value"]]
        assert actual == pytest.approx([cox[key][name] for key in ("coef", "se", "p", "zph_km_p")], rel=1e-4)
    assert model["proportional_hazards_global"]["p_value"] == pytest.approx(
        cox["zph_km_p"]["GLOBAL"], rel=1e-4
    )
    assert (model["log_likelihood"], model["c_index"]) == pytest.approx((cox["loglik"][1], cox["c_index"]))

    hormon, grade, _ = result["kaplan_meier"]
    assert [entry["log_rank"]["p_value"] for entry in (hormon, grade)] == pytest.approx(
        [entry["p"] for entry in expected["logrank"].values()]
    )
    landmarks = [landmark for group in hormon["groups"] for landmark in group["landmarks"]]
    for landmark, row in zip(landmarks, expected["kaplan_meier"]["rows"], strict=True):
        actual = [landmark["at_risk"], *(landmark["survival"][key] for key in ("estimate", "lower", "upper"))]
        assert actual == pytest.approx([row[key] for key in ("n.risk", "surv", "lower", "upper")])


def test_transneo_has_its_published_validation_auc(cli, shared_data, tmp_path):
    directory = shared_data / "tabular" / "transneo_published"
    scores = pl.read_csv(directory / "MLscores.tsv.gz", separator="\t").filter(Class="Validation")
    truth = pl.read_csv(directory / "supp_table4_validation.csv", infer_schema=False)["pCR.RD"]
    file = write_table(tmp_path / "scores.csv", score=scores["Integrated model"], truth=truth)
    result = cli("analyze", "validation", file, "--positive", "pCR", "--negative", "RD", "--json")
    assert result["auc"]["estimate"] == pytest.approx(0.866, abs=5e-4)


def test_tcga_survival_joins_the_slide_scores_and_matches_r_survival(cli, shared_data):
    result = cli(
        *("analyze", "survival", shared_data / "tabular/tcga_brca/brca_tcga_clinical_data.tsv", "--json"),
        *("--join", shared_data / "slides/tcga_brca_amil_risk/scores.csv", "--on", "Patient ID=case"),
        *repeat_option(
            "--column", "score=risk", "time=Overall Survival (Months)", "event=Overall Survival Status"
        ),
        *repeat_option("--adjust", "Diagnosis Age", "ER Status By IHC"),
        *("--strata", "fold"),
    )
    assert (result["rows"], result["dropped_rows"], result["multivariable"]["cases"]) == (1080, 124, 914)
    assert result["c_index"]["estimate"] == pytest.approx(0.5666871543)
    for model, expected in (
        (result["univariable"][2], [3.04071717, 0.27804482]),
        (result["multivariable"], [1.18278493, 0.03618300, 3.20494107, 0.38205178]),
    ):
        assert [term["coefficient"] for term in model["terms"]] == pytest.approx(expected, abs=1e-5)


def test_tcga_tp53_prioritisation_runs_on_the_exports(cli, shared_data):
    directory = shared_data / "tabular" / "tcga_brca"
    result = cli(
        *("analyze", "prioritization", directory / "brca_tcga_clinical_data.tsv", "--json", "--rate", 0.2),
        *("--join", directory / "tp53_pik3ca_status.csv", "--on", "Patient ID=patient"),
        *repeat_option("--column", "score=Fraction Genome Altered", "truth=TP53_mutant"),
        *repeat_option("--clinical", "Diagnosis Age", "ER Status By IHC", "Neoplasm Histologic Type Name"),
    )
    assert result["cases"] + result["dropped_rows"] == 1080
    assert [ranking["name"] for ranking in result["rankings"]] == ["clinical", "model", "combined"]
    assert all(ranking["rates"][0]["enrichment"] > 1.5 for ranking in result["rankings"])
