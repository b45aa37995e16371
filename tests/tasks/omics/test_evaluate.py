"""`caselock omics evaluate` on users' files."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from tests.tabular.cohorts import GENES, simulate_patients, write_matrix, write_sets

TRAIN, NEW = simulate_patients(70, 1).table, simulate_patients(150, 2, "N").table


@pytest.fixture
def evaluate(cli, tmp_path):
    def run_evaluate(table, *options, external=None, outcome="pCR", **keywords):
        table.write_csv(tmp_path / "train.csv")
        if external is not None:
            external.write_csv(tmp_path / "other.csv")
            options += ("--external", tmp_path / "other.csv")
        quick = ("--repeats", 1, "--beside", "none", *([] if keywords else ["--json"]))
        return cli(
            "omics", "evaluate", tmp_path / "train.csv", "--outcome", outcome, *quick, *options, **keywords
        )

    return run_evaluate


def test_ids_and_post_treatment_columns_are_never_features(evaluate):
    plain = evaluate(TRAIN)
    assert plain["features_by_layer"] == {"clinical": 3, "methylation": 2, "rna": 2}
    assert plain["external_auc"] is None
    leaky = TRAIN.with_columns(
        (pl.col("grade") - pl.col("pCR")).alias("RCB.category"),
        burden=(1 - pl.col("pCR")) * pl.col("meth_B"),
        verdict=pl.col("pCR").replace_strict({0: "resistant", 1: "complete"}),
        stage=pl.format("{}{}", pl.col("pCR").replace_strict({0: "a", 1: "b"}), "grade"),
        TIME_TO_RELAPSE=pl.col("meth_B") - pl.col("pCR") / 2,
        Biobank_ID=pl.int_range(70),
        notes=pl.format("seen {}", pl.int_range(70)),
    )
    result = evaluate(leaky)
    assert result["cv_auc"] == plain["cv_auc"] < evaluate(leaky, "--keep", "TIME*")["cv_auc"]
    assert (
        "Columns not used, because they all but copy the outcome: burden, verdict, stage."
        in result["remarks"]
    )


def test_a_utf16_table_with_decimal_commas_gives_the_same_result(evaluate, cli, tmp_path):
    spelt = TRAIN.with_columns(
        pl.col("pCR").replace_strict({0: "RD", 1: "pCR"}), pl.col("er").str.to_uppercase()
    )
    text = spelt.write_csv(separator=";", decimal_comma=True).replace("\n", "\r\n")
    (tmp_path / "saved.csv").write_bytes(f"Cohort of 2026\r\n\r\n{text}".encode("utf-16"))
    options = "--outcome", "pcr", "--repeats", 1, "--beside", "none", "--json"
    assert cli("omics", "evaluate", tmp_path / "saved.csv", *options)["cv_auc"] == evaluate(TRAIN)["cv_auc"]


def test_an_rcb_score_gives_the_outcome_and_its_classes(evaluate):
    scores = pl.when(pCR=1).then(0).otherwise(pl.Series(np.resize([1.36, 2, 3.5, None], 70).tolist()))
    table = TRAIN.with_columns(RCB=scores).drop("pCR")
    result = evaluate(table, outcome="RCB")
    counts = dict(table["RCB"].value_counts().iter_rows())
    assert [group["cases"] for group in result["rcb"]] == [counts[value] for value in (0, 1.36, 2, 3.5)]
    assert result["dropped"] == {"the outcome is missing": counts[None]}
    assert result["rcb"][0]["median_chance"] > result["rcb"][3]["median_chance"]


def test_expression_in_a_methylation_column_is_caught_unless_it_is_declared(evaluate, tmp_path):
    train = TRAIN.drop("rna_immune", "rna_growth").rename({"meth_A": "meth_A@chr1_5_9"})
    other = NEW.with_columns(meth_A=100 * (1 - pl.col("meth_A")) ** 3, meth_B=pl.col("meth_B") * 30)
    caught = evaluate(train, external=other)["external"][0]
    assert caught["off_scale"] == ["meth_A@chr1_5_9", "meth_B"]
    assert caught["auc"] == evaluate(train, external=NEW.drop("meth_A", "meth_B"))["external"][0]["auc"]
    declared = evaluate(train, "--stand-in", "meth_A*", external=other.drop("meth_B"))["external_auc"]
    assert declared == pytest.approx(evaluate(train, external=NEW.drop("meth_B"))["external_auc"], abs=0.01)
    assert declared > caught["auc"]["estimate"] + 0.05

    other.write_csv(tmp_path / "reference.csv")
    scores = []
    for rows in (other, other[:20]):
        options = "--stand-in", "meth_*", "--stand-in-reference", tmp_path / "reference.csv"
        evaluate(train, *options, "--patients", tmp_path / "p.csv", external=rows)
        scores.append(pl.read_csv(tmp_path / "p.csv").filter(patient_id="N3")["score"].item())
    assert scores[0] == scores[1]


def test_matrices_are_joined_by_id_and_the_page_escapes_html(evaluate, tmp_path):
    patients = simulate_patients(70, 1)
    rna = write_matrix(tmp_path / "rna.csv", patients.rna.select_rows(np.arange(69, 4, -1)))
    options = "--matrix", f"rna={rna}", "--gene-sets", write_sets(tmp_path / "sets.gmt")
    table = TRAIN.select("id", "pCR", pl.col("grade").alias("<b>$grade$"))
    result = evaluate(table, *options, "--report", tmp_path / "page.html", "--figures", tmp_path / "svg")
    assert (result["lacking_layer"], result["cv_auc"] > 0.75) == ({"rna": 5}, True)
    assert "<b>" not in (page := (tmp_path / "page.html").read_text())
    assert "&lt;b&gt;$grade$" in page
    assert len(result["figures"]) == 2


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TRAIN.drop("pCR"), (), 'no column is "pCR"'),
        (TRAIN.with_columns(pCR="grade"), (), "in pCR is not one of"),
        (TRAIN[:0], (), "no row has a value in pCR"),
        (TRAIN[:8], (), "A model needs 5 patients who responded"),
        (TRAIN.select("id", "pCR"), (), "There is no feature"),
        (TRAIN.with_columns(pl.col("meth_A") * 100), (), "not beta values"),
        (
            TRAIN.with_columns(grade=pl.Series(["2"] * 69 + ["two"])),
            (),
            'row 71: "two" in grade is not a number',
        ),
        (TRAIN, ("--stand-in", "meth_*"), "need --external"),
        (TRAIN.rename({"pCR": "pCR_RCB0"}), ("--outcome", "pCR_RCB0"), "either 0 or 1 could mean a pCR"),
    ],
)
def test_invalid_input_gives_a_clear_error(evaluate, table, options, message):
    assert message in evaluate(table, *options, exit_code=1)


def test_training_patients_are_not_external(evaluate):
    assert "3 of its patients are in the training" in evaluate(
        TRAIN, external=NEW.vstack(TRAIN[:3]), exit_code=1
    )
    assert evaluate(TRAIN, external=NEW[:70].with_columns(TRAIN["id"]))["external_auc"] > 0.8


def test_a_renumbered_and_rounded_copy_is_not_external(evaluate):
    copy = TRAIN.with_columns(pl.selectors.float().round(4), id=pl.format("X{}", pl.int_range(70)))
    assert "70 of its patients are in the training" in evaluate(TRAIN, external=copy, exit_code=1)


def test_a_copy_of_the_matrix_is_not_external(evaluate, tmp_path):
    rna, table = simulate_patients(70, 1).rna, TRAIN.select("id", "pCR")
    copy = replace(rna, samples=[f"X{sample}" for sample in rna.samples])
    options = "--matrix", f"rna={write_matrix(tmp_path / 'ours.csv', rna)}"
    options += "--external-matrix", f"rna={write_matrix(tmp_path / 'theirs.csv', copy)}"
    renumbered = table.with_columns(id=pl.Series(copy.samples))
    assert "70 of its patients are in" in evaluate(table, *options, external=renumbered, exit_code=1)


def test_outcomes_left_in_a_matrix_are_not_genes(evaluate, tmp_path):
    rna, truth = simulate_patients(70, 5).rna, TRAIN["pCR"].to_numpy()
    later = {
        "pCR": truth,
        "burden": (1 - truth) * np.arange(1, 71),
        "DFS.months": 20 * truth + np.arange(70) % 30,
    }
    leaky = replace(
        rna, genes=[*rna.genes, *later], values=np.c_[rna.values, np.transpose([*later.values()])]
    )
    result = evaluate(TRAIN.select("id", "pCR"), "--matrix", f"rna={write_matrix(tmp_path / 'm.csv', leaky)}")
    assert (result["features_by_layer"], result["cv_auc"] < 0.7) == ({"rna": 80}, True)


def test_gene_columns_give_the_same_pathway_scores_as_a_matrix(evaluate, tmp_path):
    rna, table = simulate_patients(70, 1).rna, TRAIN.select("id", "pCR", "grade")
    sets = "--gene-sets", write_sets(tmp_path / "sets.gmt")
    wide = table.hstack(pl.DataFrame(rna.values, rna.genes, orient="row"))
    assert "--layer 'rna=*'" in evaluate(wide, *sets, exit_code=1)
    result = evaluate(wide, *sets, "--layer", "rna=*", "--layer", "clinical=grade")
    assert result["features_by_layer"] == {"clinical": 1, "rna": 3}
    matrix = write_matrix(tmp_path / "rna.csv", rna)
    assert result["cv_auc"] == evaluate(table, *sets, "--matrix", f"rna={matrix}")["cv_auc"]


def test_rows_that_repeat_under_new_ids_share_a_fold(evaluate):
    noise = pl.DataFrame(np.repeat(np.random.default_rng(0).normal(size=(40, 60)), 2, axis=0))
    result = evaluate(noise.with_columns(id=pl.int_range(80), pCR=pl.int_range(80) // 2 % 2))
    assert result["cv_auc"] < 0.7
    assert "Rows that repeat another's values, and so stay in its fold: 40." in result["remarks"]


def test_sequencing_depth_does_not_predict_response(evaluate, tmp_path):
    rna = simulate_patients(70, 5).rna
    counts = replace(rna, values=(rna.values * (5 + 10 * TRAIN["pCR"].to_numpy()[:, None])).round())
    matrix = write_matrix(tmp_path / "counts.csv", counts)
    assert evaluate(TRAIN.select("id", "pCR"), "--matrix", f"rna={matrix}")["cv_auc"] < 0.7


def test_a_small_panel_with_one_high_value_is_linear_in_every_fold(evaluate, tmp_path):
    panel = simulate_patients(70, 1).rna.select_genes(GENES[:10])
    values = panel.values / panel.values.max() * 51
    matrix = write_matrix(tmp_path / "panel.csv", replace(panel, values=values))
    assert evaluate(TRAIN.select("id", "pCR"), "--matrix", f"rna={matrix}")["cv_auc"] > 0.7


def test_a_patients_samples_share_a_fold_whichever_id_comes_first(evaluate):
    noise = pl.DataFrame(np.repeat(np.random.default_rng(0).normal(size=(40, 60)), 2, axis=0))
    row = pl.int_range(80)
    result = evaluate(noise.with_columns(sample_id=row, patient_id=row // 2, pCR=row // 2 % 2))
    assert result["cv_auc"] < 0.7
    assert "Patients are told apart by patient_id." in result["remarks"]


def test_placeholders_are_missing_values_and_a_stage_can_be_categorical(evaluate):
    def replace_last_grade(last):
        return TRAIN.with_columns(grade=pl.Series([*map(str, TRAIN["grade"][:-1]), last], dtype=pl.String))

    assert (
        evaluate(replace_last_grade("[Not Available]"))["cv_auc"]
        == evaluate(replace_last_grade(None))["cv_auc"]
    )
    assert evaluate(replace_last_grade("4d"), "--categorical", "grade")["features_by_layer"]["clinical"] == 6


def test_the_mopcr_tables_are_read_and_off_scale_ki67_is_detected(cli, shared_data):
    directory = shared_data / "tabular" / "mopcr_gdph"
    externals = [
        word for file in sorted(directory.glob("external/*ER+HER2+*")) for word in ("--external", file)
    ]
    options = "--outcome", "pCR", "--repeats", 1, "--beside", "none", "--json"
    table = next(directory.glob("train/*ER+HER2+*"))
    result = cli("omics", "evaluate", table, *options, *externals, "--stand-in", "meth_*")
    assert (result["cases"], result["responders"]) == (55, 26)
    assert [cohort["off_scale"] for cohort in result["external"]] == [["Ki-67"]] * 3
