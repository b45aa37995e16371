import csv
import subprocess
import sys

import pytest

from tests.lab import CASES


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_help_loads_no_heavy_library():
    code = "import sys, caselock.cli; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"polars", "numpy", "pydantic", "duckdb", "prefect"} & set(loaded)


def test_the_main_job(cli, locked, tmp_path):
    here = ("-w", locked.root)
    file = locked.write_file(
        CASES, "007,p1,2026-05-01,0.1", "=1+1,@p2,2026-05-01,0.9", "-x,p3,2026-05-01,high"
    )
    assert cli(*here, "ingest", "cases", file, "--json")["accepted"] == 2
    assert "1 ruled out, 0 to review, 1 ruled in" in cli(*here, "score")
    assert cli(*here, "--json", "score")["endpoints"][0]["decided"] == 0

    cli(*here, "export", "decisions", tmp_path / "d.csv")
    decisions = read_csv(tmp_path / "d.csv")
    assert list(decisions[0])[:7] == [
        "case_id",
        "endpoint",
        "score",
        "zone",
        "reason",
        "lock_id",
        "decided_at",
    ]
    assert [(row["case_id"], row["patient_id"]) for row in decisions] == [("007", "p1"), ("'=1+1", "'@p2")]
    cli(*here, "export", "quarantine", tmp_path / "q.csv")
    assert [(row["row"], row["case_id"]) for row in read_csv(tmp_path / "q.csv")] == [("4", "'-x")]
    assert cli(*here, "export", "log", tmp_path / "l.csv", "--json")["rows"] == 9

    assert cli(*here, "report", "monitoring", "--json")["endpoints"][0]["decided"] == 2
    assert cli(*here, "verify", "--json")["head"] in cli(*here, "verify")
    locked.execute_sql("DELETE FROM decisions")
    assert "NOT INTACT" in cli(*here, "verify", exit_code=3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["score"], "No endpoint is locked"),
        (["lock", "grade", "--by", "x"], "caselock.toml has: malignancy"),
        (["lock", "malignancy", "--by", " "], "--by NAME"),
        (["lock", "malignancy", "--by", "x"], "--cohort calibration"),
        (["train", "malignancy"], "nothing to train"),
        (["export", "decisions", "ledger.duckdb"], "End the name in .csv"),
        (["report", "monitoring", "--as-of", "03/04/2026"], "could be 3 April 2026 or 4 March 2026"),
        (["report", "monitoring", "--as-of", "2001-01-01"], "The ledger begins after"),
    ],
)
def test_a_mistake_gets_its_cause_and_remedy(cli, lab, arguments, message):
    assert message in cli("-w", lab.root, *arguments, exit_code=1)


def test_init(cli, tmp_path):
    assert "not a workspace" in cli("-w", tmp_path, "score", exit_code=1)
    assert "pre-operative, " in cli("init", tmp_path / "a", "--template", "x", exit_code=1)
    assert "train malignancy" in cli("init", tmp_path / "a", "--template", "tabular")
    assert "already a workspace" in cli("init", tmp_path / "a", exit_code=1)
    assert cli("-w", tmp_path / "a", "verify", "--json")["ok"]


def test_analyze_thresholds(cli, lab):
    file = lab.write_file("p;Dx", *(f"0,{n:03};{'B' if n < 68 else 'M'}" for n in range(101)), ";M")
    options = ("analyze", "thresholds", file, "--column", "score=p", "--column", "truth=dx")
    assert 'row 2: "b" in truth is not one of' in cli(*options, exit_code=1)
    options += ("--positive", "M", "--negative", "B")
    result = cli(*options, "--method", "empirical", "--json")
    assert (result["rule_out"]["coverage"], result["dropped_rows"]) == (68 / 101, 1)
    assert "149 cases" in " ".join(cli(*options).split())
    result = cli(*options, "--npv", "0.95", "--sensitivity", "0.9", "--ppv", "0.9", "--json")
    assert (result["rule_out"]["cases"], result["rule_in"]["cases"]) == (68, 33)


def test_analyze_counts_patients_when_it_is_told_them(cli, lab):
    rows = [f"{n / 400},{int(n >= 300)},p{n // 10}" for n in range(400)]
    assert cli("analyze", "thresholds", lab.write_file("score,truth,x", *rows), "--json")["rule_out"]
    assert not cli("analyze", "thresholds", lab.write_file("score,truth,Patient ID", *rows), "--json")[
        "rule_out"
    ]


def test_analyze_second_review(cli, lab):
    file = lab.write_file("score,truth,initial", "0.9,1,1", "0.8,1,0", "0.7,0,0", "0.6,1,0", *["0.1,0,0"] * 7)
    chosen = cli("analyze", "second-review", file, "--json")["second_review"]
    assert (chosen["rescue_rate"], chosen["burden"], chosen["number_needed_to_review"]) == (1, 0.3, 1.5)
    assert "1 rescued in 1 review" in cli("analyze", "second-review", file, "--max-burden", "0.2")


def test_scoring_and_exporting_load_no_library_that_they_do_not_use(locked):
    locked.ingest_scores(a=0.1)
    code = """import sys; from caselock.cli import caselock
for command in ("score", "export decisions out.csv", "verify"):
    caselock(command.split(), standalone_mode=False)
print(*sys.modules)"""
    done = subprocess.run([sys.executable, "-c", code], cwd=locked.root, capture_output=True, text=True)
    assert "Intact" in done.stdout
    assert not {"scipy.special", "pandas", "matplotlib", "prefect"} & set(done.stdout.split())


def test_a_name_typed_in_another_encoding_is_refused(cli, locked):
    said = cli("-w", locked.root, "lock", "malignancy", "--by", "Lef\udce8vre", exit_code=2)
    assert "is not UTF-8 text" in said
