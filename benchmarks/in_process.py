"""One timed job in a process of its own, with the imports outside the clock.

python -m benchmarks.in_process ours|floor WORKSPACE FILE... | monitoring|audit WORKSPACE
"""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

import duckdb
import polars as pl

from caselock.cli import tune_garbage_collector
from caselock.intake.expectations import import_expectations
from caselock.intake.validation import build_suite, run_suite
from caselock.tasks.decide import score
from caselock.tasks.governance.audit import write_audit
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.case_columns import build_case_constraints
from caselock.tasks.monitoring.report import write_monitoring
from caselock.tasks.study import Study


def ingest_and_score(study: Study, file: Path) -> int:
    """Ingest and score `file`, and return the number of cases decided."""
    ingest_cases(study, file)
    return score(study).endpoints[0].decided


def run_baseline(study: Study, file: Path) -> int:
    """Read `file` with polars, run the same suite and insert it into DuckDB, and return the valid row count.

    It decides nothing and keeps no audit trail.
    """
    frame = pl.read_csv(file, try_parse_dates=True)
    results = run_suite(frame, build_suite(build_case_constraints(study, {})))
    with duckdb.connect(study.workspace.root / "floor.duckdb") as connection:
        connection.register("frame", frame.to_arrow())
        connection.execute("CREATE OR REPLACE TABLE cases AS FROM frame")
    return frame.height - len({row for result in results for row in result.result["unexpected_index_list"]})


def main(job: str, workspace: str, *files: str) -> None:
    """Run `job` on each of `files` in `workspace`, and print the time of the last run as JSON."""
    tune_garbage_collector()  # the floor starts up as the command does
    study = Study.open(workspace)
    import_expectations()
    if job in ("monitoring", "audit"):
        import_module("caselock.reports.monitoring")
        start = time.perf_counter()
        (write_audit if job == "audit" else write_monitoring)(study)
    good_rows = None
    for file in files:
        start = time.perf_counter()
        good_rows = {"ours": ingest_and_score, "floor": run_baseline}[job](study, Path(file))
    print(json.dumps({"seconds": time.perf_counter() - start, "good_rows": good_rows}))


if __name__ == "__main__":
    main(*sys.argv[1:])
