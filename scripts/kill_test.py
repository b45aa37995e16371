"""Kill ingest and scoring at random moments, and check that nothing is lost or duplicated.

    python scripts/kill_test.py [KILLS]

Linux only. Each job runs in a fork of this process, so that kills land in the work and not in the imports.
The parent runs no polars or DuckDB query, since their worker threads would not survive a fork.
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from caselock.cli import tune_garbage_collector
from caselock.intake.expectations import import_expectations
from caselock.tasks import decide
from caselock.tasks.governance import control, export
from caselock.tasks.governance.audit import build_audit
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.inbox import ingest_inbox
from caselock.tasks.ingestion.outcomes import ingest_outcomes
from caselock.tasks.locking.lock import lock_endpoint
from caselock.tasks.study import Study

VALID_ROW_COUNT, INVALID_ROW_COUNT = 5_000, 50
HEADER = "case_id,patient_id,accessioned_at,score,label,reported_at\n"
STATES = {
    (0, 0, 0): "before the batch",
    (VALID_ROW_COUNT, INVALID_ROW_COUNT, 0): "after the batch",
    (VALID_ROW_COUNT, INVALID_ROW_COUNT, VALID_ROW_COUNT): "after scoring",
}


def run_in_child(job: Callable[[], int | None], kill_after_s: float | None = None) -> int:
    """Run `job` in a fork, killing it after `kill_after_s` seconds if given, and return its exit code."""
    if (child := os.fork()) == 0:
        try:
            os._exit(job() or 0)
        except BaseException:
            traceback.print_exc()
            os._exit(100)
    if kill_after_s is not None:
        time.sleep(kill_after_s)
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def create_study(directory: Path) -> None:
    """Create a live study in `directory`, with one case file in its inbox."""
    study = Study.create(directory, "intake.settle_seconds = 0\nendpoints.malignancy.targets.npv = 0.95")
    calibration = directory / "calibration.csv"
    rows = (f"c{n},c{n},2025-01-01,{n / 200},{int(n > 120)},2025-01-05\n" for n in range(200))
    calibration.write_text(HEADER + "".join(rows))
    ingest_cases(study, calibration, "calibration")
    ingest_outcomes(study, calibration)
    lock_endpoint(study, "malignancy", by="kill test")
    control.set_mode(study, "live", "kill test", "to write the worklist too", override=True)
    rows = (
        f"k{n},k{n},2026-01-01,{n / VALID_ROW_COUNT if n < VALID_ROW_COUNT else 'bad'}\n"
        for n in range(VALID_ROW_COUNT + INVALID_ROW_COUNT)
    )
    (study.workspace.inbox / "cases.csv").write_text(HEADER.rsplit(",", 2)[0] + "\n" + "".join(rows))


def ingest_and_score(directory: Path) -> None:
    """Ingest the inbox of the study in `directory`, and score."""
    study = Study.open(directory)
    ingest_inbox(study)
    decide.score(study)


def read_counts(directory: Path) -> tuple[int, int, int]:
    """Audit the study in `directory`, and return its accepted, quarantined and decided counts."""
    report = build_audit(Study.open(directory))
    assert report.ok, report.verification.problems
    return report.cases.accepted - 200, report.cases.quarantined, report.endpoints[0].decided


def check_recovery(directory: Path) -> int:
    """Finish the work in `directory`, check it, and return the index in `STATES` of what the kill left."""
    killed = list(STATES).index(read_counts(directory))
    ingest_and_score(directory)
    assert read_counts(directory) == (VALID_ROW_COUNT, INVALID_ROW_COUNT, VALID_ROW_COUNT)
    assert export.list_decisions(Study.open(directory))["case_id"].n_unique() == VALID_ROW_COUNT
    assert len(list(directory.glob("archive/processed/*/cases.csv"))) == 1
    assert not list(directory.glob("inbox/*"))
    return killed


def main(kill_count: int) -> None:
    """Kill the job `kill_count` times, and print how often each state was left."""
    generator = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        start, directory = Path(scratch, "start"), Path(scratch, "study")
        assert run_in_child(partial(create_study, start)) == 0
        start_time = time.perf_counter()
        assert run_in_child(partial(ingest_and_score, shutil.copytree(start, directory))) == 0
        duration_s = time.perf_counter() - start_time

        state_counts: Counter[str] = Counter()
        while state_counts.total() < kill_count:
            shutil.rmtree(directory)
            shutil.copytree(start, directory)
            exit_code = run_in_child(partial(ingest_and_score, directory), generator.uniform(0, duration_s))
            assert exit_code in (0, -signal.SIGKILL)
            if exit_code:
                state_counts[list(STATES.values())[run_in_child(partial(check_recovery, directory))]] += 1
    print(f"{kill_count} kills lost and duplicated nothing: {dict(state_counts)}")


if __name__ == "__main__":
    # Importing polars starts idle housekeeping threads, which the children do not need.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    tune_garbage_collector()
    import_expectations()
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
