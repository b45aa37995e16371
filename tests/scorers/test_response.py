"""The response scorer in a workspace, from matrix ingestion to decisions."""

import json
import re
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from caselock.errors import CaselockError, FileError
from caselock.tasks.governance.audit import build_audit
from caselock.tasks.governance.backup import create_backup, restore_backup
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.inbox import ingest_inbox
from caselock.tasks.locking.train import train_model
from caselock.tasks.omics.ingest import ingest_matrix
from caselock.tasks.study import read_template
from tests.lab import Lab, format_now
from tests.tabular.cohorts import GENES, SETS, simulate_patients, write_matrix, write_sets

NEW = simulate_patients(12, 3, "N")
LOWEST = "N" + str((2 * NEW.table["rna_growth"] + 1.5 * NEW.table["rna_immune"]).arg_min())


def send_cases(lab, table, cohort=None):
    path = lab.write_file()
    table.with_columns(case_id="id", patient_id="id", accessioned_at=pl.lit("2026-01-05")).write_csv(path)
    return ingest_cases(lab.study, path, cohort)


def send_matrix(lab, matrix, layer, **options):
    return ingest_matrix(lab.study, write_matrix(lab.write_file(), matrix, **options), layer)


def send_patients(lab, patients, cohort=None):
    send_cases(lab, patients.table, cohort)
    send_matrix(lab, patients.rna, "rna")
    send_matrix(lab, patients.methylation, "methylation", samples_in_rows=True)
    if cohort:
        lab.ingest_outcomes(*(f"{case},pcr,{y},2026-06-01" for case, y in patients.table["id", "pCR"].rows()))


def score_current_decisions(lab):
    lab.score()
    return {row["case_id"]: row for row in lab.read_decisions().filter("current").iter_rows(named=True)}


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("response") / "study", read_template("response"))
    lab.edit('["er", "her2"]', '["er"]\nrepeats = 1\nbeside = []')
    lab.edit('["T", "N", "G3"]', '["grade"]')
    lab.edit('["rna"]', '["rna", "methylation"]')
    lab.edit("npv = 0.9 ", 'method = "empirical"\nnpv = 0.9 ')
    lab.edit("[intake]\n", "[intake]\nsettle_seconds = 0\n")
    write_sets(lab.root / "hallmark.gmt")
    send_patients(lab, simulate_patients(120, 1, "T"), "training")
    send_patients(lab, simulate_patients(80, 2, "C"), "calibration")
    assert train_model(lab.study, "pcr").cv_auc > 0.8
    lab.lock("pcr")
    return lab


@pytest.fixture
def lab(_trained, tmp_path):
    return _trained.copy(tmp_path / "study")


def test_a_case_waits_then_is_reviewed_with_imputed_values_then_is_decided(lab):
    assert "clinical only" in next((lab.root / "reports").glob("training-pcr-*.html")).read_text()
    send_cases(lab, NEW.table)
    assert lab.score().waiting == {"no omics profile has come": 12}

    send_matrix(lab, NEW.rna, "rna")
    incomplete = score_current_decisions(lab)[LOWEST]
    assert (incomplete["zone"], incomplete["reason"]) == ("review", "methylation inputs are missing")
    assert "methylation: A" in json.loads(incomplete["details"])["imputed"]

    send_matrix(lab, NEW.methylation, "methylation")
    complete = score_current_decisions(lab)[LOWEST]
    details = json.loads(complete["details"])
    assert (complete["zone"], details["imputed"], details["missing"]) == ("rule_out", [], [])
    assert complete["score"] == pytest.approx(incomplete["score"], abs=0.1)
    assert details["shap"]["rna: GROWTH"] < 0
    lab.ingest_outcomes(*(f"{case},pcr,{y},{format_now()}" for case, y in NEW.table["id", "pCR"].rows()))
    assert lab.get_period().cases == 12
    report = build_audit(lab.study)
    [accounts] = report.endpoints
    assert (report.ok, report.cases.accepted, accounts.from_matrices) == (True, 212, 2 * 212)
    assert accounts.development + accounts.decided + accounts.replaced == 3 * 212


@pytest.mark.parametrize(("last_cell", "withheld_count"), [("", 12), ("1.5", 1)])
def test_a_matrix_that_may_be_truncated_is_withheld_until_it_is_confirmed(lab, last_cell, withheld_count):
    lab.set_mode("live")
    send_cases(lab, NEW.table)
    send_matrix(lab, NEW.methylation, "methylation")
    path = write_matrix(lab.write_file(), NEW.rna)
    content = re.sub(r"[-\d.]+\s*\Z", last_cell, path.read_text())
    for ending, expected_count in (("", withheld_count), ("\n", 0)):
        path.write_text(content + ending)
        ingest_matrix(lab.study, path, "rna")
        lab.score()
        assert (lab.root / "outbox" / "worklist.csv").read_text().count("may be truncated") == expected_count
        if expected_count == 12:
            assert LOWEST not in (lab.root / "outbox" / "ruled-out.csv").read_text()
            assert "incomplete-file" in {alarm.kind for alarm in lab.monitor().alarms}
    assert "incomplete-file" not in {alarm.kind for alarm in lab.monitor().alarms}
    assert build_audit(lab.study).ok


def test_a_layer_declared_optional_is_imputed_and_decided(lab):
    lab.edit('# optional_layers = ["protein"]', 'optional_layers = ["methylation"]')
    train_model(lab.study, "pcr")
    lab.lock("pcr")
    send_cases(lab, NEW.table)
    send_matrix(lab, NEW.rna, "rna")
    assert score_current_decisions(lab)[LOWEST]["zone"] == "rule_out"


def test_a_patient_scores_the_same_alone_and_whichever_file_comes_first(lab, tmp_path):
    alone = lab.copy(tmp_path / "alone" / "study")
    send_patients(lab, NEW)
    one = np.array([4])
    shuffled = NEW.rna.select_rows(one).select_genes(NEW.rna.genes[::-1])
    with pytest.raises(FileError, match="cases' ids"):
        send_matrix(alone, replace(shuffled, genes=[f"X{gene}" for gene in shuffled.genes]), "rna")
    assert "wait for their cases" in send_matrix(alone, shuffled, "rna").notes[0]
    send_cases(alone, NEW.table[4])
    send_matrix(alone, NEW.methylation.select_rows(one), "methylation")
    assert score_current_decisions(alone)["N4"]["score"] == score_current_decisions(lab)["N4"]["score"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (np.log2, "the rna values are on a log scale, and the model's were on a linear scale"),
        (
            lambda values: values * 40,
            "the rna values are far from the training cohort's, as if in another unit",
        ),
        (
            lambda values: values - 100,
            "the rna values are partly negative, and the model's were on a linear scale",
        ),
        (lambda values: np.where(np.arange(80) < 30, np.nan, values), "the rna values are lacking too many"),
        (lambda values: values**0.69, "the rna values are far from"),
        (lambda values: np.where(np.arange(80) % 3, values, 0), "the rna values are far from"),
    ],
)
def test_values_on_the_wrong_scale_go_to_review_without_a_score(lab, change, reason):
    send_patients(lab, replace(NEW, rna=replace(NEW.rna, values=change(NEW.rna.values))))
    decision = score_current_decisions(lab)[LOWEST]
    assert (decision["zone"], decision["score"]) == ("review", None)
    assert decision["reason"].startswith(reason)


def test_an_unknown_subtype_or_a_bad_clinical_value_goes_to_review(lab):
    er, grade = ["equivocal", None, "Positive", "-", "+"], [2.0, 2, None, -1, 0.2]
    send_patients(
        lab, replace(NEW, table=NEW.table[:5].with_columns(er=pl.Series(er), grade=pl.Series(grade)))
    )
    assert [(decision["zone"], decision["reason"]) for decision in score_current_decisions(lab).values()] == [
        ("review", "the model was not trained on this subtype"),
        ("review", "the subtype is missing"),
        ("review", "clinical inputs are missing"),
        *[("review", "grade is outside what the model has seen")] * 2,
    ]


def test_a_matrix_in_the_wrong_layer_is_refused(lab):
    send_cases(lab, NEW.table)
    with pytest.raises(FileError, match="not beta values"):
        send_matrix(lab, NEW.rna, "methylation")
    with pytest.raises(CaselockError, match="No endpoint reads a protein matrix"):
        send_matrix(lab, NEW.rna, "protein")


def test_resending_files_is_idempotent(lab):
    send_patients(lab, NEW)
    corrected = replace(NEW.rna, values=NEW.rna.values * np.r_[1.1, np.ones(11)][:, None])
    amended = send_matrix(lab, corrected, "rna")
    assert (amended.accepted, amended.amended, amended.repeated) == (1, 1, 11)
    lab.score()
    assert send_matrix(lab, NEW.rna, "rna").accepted == 0
    again = send_cases(lab, NEW.table)
    assert (again.accepted, len(again.notes), lab.score().decided) == (0, 1, 0)
    assert send_cases(lab, NEW.table.with_columns(grade=3, er=pl.lit("negative"))).amended == 12
    assert all(decision["score"] for decision in score_current_decisions(lab).values())


def test_a_file_is_read_again_once_its_genes_have_a_map(lab):
    ids = [f"ENSG{index:011}" for index in range(80)]
    send_cases(lab, NEW.table)
    send_matrix(lab, NEW.methylation, "methylation")
    send_matrix(lab, replace(NEW.rna, genes=ids), "rna")
    assert "lacking too many" in score_current_decisions(lab)[LOWEST]["reason"]
    pl.DataFrame({"id": ids, "symbol": NEW.rna.genes}).write_csv(lab.root / "map.csv")
    lab.edit("[intake]\n", '[intake]\ngene_map = "map.csv"\n')
    assert send_matrix(lab, replace(NEW.rna, genes=ids), "rna").amended == 12
    assert score_current_decisions(lab)[LOWEST]["zone"] == "rule_out"


def test_training_translates_the_ids_of_a_gmt_file_by_the_gene_map(lab):
    expected = train_model(lab.study, "pcr").cv_auc
    sets = lab.root / "hallmark.gmt"
    sets.write_text(re.sub(r"\tG(\d+)", lambda gene: f"\tENSG{int(gene[1]):011}", sets.read_text()))
    ids = [f"ENSG{index:011}" for index in range(80)]
    pl.DataFrame({"id": ids, "symbol": GENES}).write_csv(lab.root / "map.csv")
    lab.edit("[intake]\n", '[intake]\ngene_map = "map.csv"\n')
    assert train_model(lab.study, "pcr").cv_auc == expected


def test_a_matrix_that_carries_the_outcome_is_not_trained_on(lab, assert_log_omits):
    patients = simulate_patients(120, 1, "T")
    betas = replace(
        patients.methylation, genes=["A", "MARKER"], values=np.c_[patients.table["meth_A", "pCR"]]
    )
    send_matrix(lab, betas, "methylation")
    with pytest.raises(CaselockError, match="MARKER in the methylation matrix all but copies"):
        train_model(lab.study, "pcr")
    assert_log_omits("ingest matrix", "MARKER", "T10")


def test_discovery_reads_only_the_training_cohort(lab, cli, assert_log_omits):
    result = cli("-w", lab.root, "omics", "discover", "--permutations", 200, "--json")
    assert_log_omits("discover features", "T10", "er+", GENES[10])
    assert (result["analysed_rows"], [analysis["name"] for analysis in result["subtypes"]]) == (
        120,
        ["er+", "er-"],
    )
    for subtype in result["subtypes"]:
        discoveries = {row["feature"] for row in subtype["layers"][0]["strongest"] if row["discovery"]}
        assert len(discoveries & {*GENES[:40]}) >= max(5, 0.9 * len(discoveries))
        assert {row["pathway"] for row in subtype["gsea"]} == {*SETS}


def test_the_inbox_ingests_matrices_from_layer_directories(lab):
    write_matrix(lab.root / "inbox" / "rna" / "run.csv", NEW.rna)
    write_matrix(lab.root / "inbox" / "Methylation" / "run.csv", NEW.methylation)
    cases = NEW.table.with_columns(case_id="id", patient_id="id", accessioned_at=pl.lit("2026-01-05"))
    cases.write_csv(lab.root / "inbox" / "cases.csv")
    assert ingest_inbox(lab.study).accepted == 36
    assert score_current_decisions(lab)[LOWEST]["zone"] == "rule_out"


def test_profiles_are_backed_up_and_verified(lab, tmp_path):
    create_backup(lab.study, tmp_path / "all.zip")
    restore_backup(tmp_path / "all.zip", tmp_path / "restored")
    assert Lab(tmp_path / "restored").verify().ok
    max((lab.root / "profiles").iterdir(), key=lambda file: file.stat().st_size).write_text("changed")
    assert "omics profile profiles/" in lab.verify().problems[0]
