"""Continue the stored format-6 study through the command line, and describe what it prints and stores."""

import json
import shlex
import shutil
import zipfile
from contextlib import chdir
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
from click.testing import CliRunner

from caselock.cli import caselock

ARCHIVE = Path(__file__).parents[1] / "stored" / "format-6.zip"
EXPORTS = ("decisions", "cases", "quarantine", "waiting", "tests", "reads", "log")
SIGNATURE = "--by 'Safety board' --reason 'Compatibility test'"


def write_inputs():
    """Write a new case that reuses a stored slide, its outcome, an invalid case and a table to analyze."""
    stored_case = pl.read_csv("cases.csv", infer_schema=False)[0]
    new_case = stored_case.with_columns(case_id=pl.lit("NEW"), patient_id=pl.lit("NEW"))
    invalid_case = new_case.with_columns(case_id=pl.lit("BAD"), patient_id=pl.lit("BAD"), score=pl.lit("7"))
    pl.concat([new_case, invalid_case]).write_csv("new.csv")
    matrix = pl.read_csv("rna.csv", infer_schema=False)
    matrix.rename({stored_case["case_id"].item(): "NEW"}).write_csv("new-rna.csv")
    Path("outcomes.csv").write_text(
        f"case_id,endpoint,label,reported_at\nNEW,imported,1,{stored_case['accessioned_at'].item()}\n"
    )
    random = np.random.default_rng(0)
    truth = np.arange(200) % 2
    pl.DataFrame({"score": random.beta(2 + 8 * truth, 10 - 8 * truth), "truth": truth}).write_csv(
        "scores.csv"
    )
    plans = {name: random.choice(["A", "B"], truth.size) for name in ("received", "recommended")}
    pl.DataFrame({**plans, "response": truth}).write_csv("policy.csv")


def run_scenario(directory):
    """Run the commands in `directory`, and return a dictionary of snapshots by name."""
    with chdir(directory):
        with zipfile.ZipFile(ARCHIVE) as archive:
            archive.extractall()
        json_keys = {}

        def run(command, arguments=""):
            words = shlex.split(f"-w study {command} {arguments} --json")
            result = CliRunner().invoke(caselock, words, catch_exceptions=False)
            assert result.exit_code == 0, f"{command}: {result.output}"
            document = json.loads(result.stdout)
            json_keys[command] = list(document)
            for key in document.keys() & {"result"}:
                json_keys[f"{command} .{key}"] = list(document[key])

        run("restore", "backup.zip restored")
        shutil.copytree("restored", "study", dirs_exist_ok=True)
        write_inputs()
        run("ingest cases", "new.csv")
        run("ingest matrix", "new-rna.csv --layer rna")
        run("score")
        cache_keys = describe_cache(Path("study/cache"))
        run("ingest outcomes", "outcomes.csv")
        run("status")
        run("report monitoring")
        run("history", "NEW")
        csv_columns = {}
        for kind in EXPORTS:
            run(f"export {kind}", f"{kind}-export.csv")
            csv_columns[kind] = pl.read_csv(f"{kind}-export.csv", infer_schema=False).columns
        run("dismiss", f"{pl.read_csv('quarantine-export.csv')['quarantine_id'][-1]} {SIGNATURE}")
        run("mode", f"silent {SIGNATURE}")
        run("withdraw", f"NEW {SIGNATURE}")
        run("train", "logistic")
        run("lock", "imported --by 'Lead pathologist'")
        run("readers simulate", "--endpoint imported --readers 3 --cases 20 --name second")
        run("verify")
        run("backup", "second-backup.zip")
        run("analyze thresholds", "scores.csv")
        run("analyze policy", "policy.csv --randomised")
        decisions = pl.read_csv("decisions-export.csv", infer_schema=False)
        lock_ids = decisions.group_by("endpoint").agg(pl.col("lock_id").unique().sort()).sort("endpoint")
        return {
            "json_keys": json_keys,
            "export_columns": csv_columns,
            "cache_keys": cache_keys,
            "lock_ids": dict(lock_ids.iter_rows()),
            **describe_ledger(stored_event_count=pl.read_csv("said/log.csv").height),
        }


def describe_cache(cache_directory):
    """Return the content-addressed entries of `cache_directory`, by subdirectory."""
    entries = {}
    for path in sorted(cache_directory.rglob("*")):
        if path.suffix in {".h5", ".json"}:
            entries.setdefault(path.parent.relative_to("study").as_posix(), []).append(path.name)
    return entries


def describe_ledger(stored_event_count):
    """Return the ledger's columns, and the audit actions and cohort digest that the scenario appended."""
    with duckdb.connect("study/ledger.duckdb", read_only=True) as connection:
        columns = connection.execute(
            "SELECT table_name, list(column_name || ':' || replace(data_type, ' ', '_')"
            " ORDER BY ordinal_position) FROM information_schema.columns GROUP BY 1 ORDER BY 1"
        ).fetchall()
        actions = connection.execute(
            "SELECT DISTINCT replace(action, ' ', '_') FROM audit WHERE event > ? ORDER BY 1",
            [stored_event_count],
        ).fetchall()
        [(lock_record,)] = connection.execute("SELECT arg_max(record, event) FROM locks").fetchall()
    return {
        "ledger_columns": dict(columns),
        "audit_actions": {"actions": [action for (action,) in actions]},
        "cohort_digests": {"imported": [json.loads(lock_record)["calibration"]["digest"]]},
    }
