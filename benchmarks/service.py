"""The time from a file of 200 cases to the ledger and the worklist, with and without a running `serve`."""

import csv
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.pipeline import Workspaces
from benchmarks.timing import CASELOCK, Row, Run, build_row, require_agreement, run_process

_CASE_COUNT = 200
_REPEATS = 3
_SETTLE_S = 1
_TIMEOUT_S = 300
# Suspended mode writes the worklist without the release gate, and puts every case on it.
_SUSPEND = ("mode", "suspended", "--by", "benchmark", "--reason", "to write the worklist")


def service(scratch: Path, rows: int) -> Iterator[Row]:
    """Time `ingest` and the inbox under `serve`, against `ingest` and `run` without it.

    The inbox's times exclude the settle time. `peak_mb` is that of the client, and 0 for the inbox.
    """
    workspaces = Workspaces(scratch)
    settings_file = workspaces.empty / "caselock.toml"
    settings_file.write_text(
        settings_file.read_text().replace("[intake]", f"[intake]\nsettle_seconds = {_SETTLE_S}", 1)
    )
    run_process(CASELOCK, "-w", workspaces.empty, *_SUSPEND)
    files = [workspaces.write_new_cases(_CASE_COUNT) for _ in range(2 * _REPEATS)]
    ingested_files, delivered_files = files[:_REPEATS], files[_REPEATS:]

    served, unserved = workspaces.copy_workspace(name="served"), workspaces.copy_workspace(name="unserved")
    with _run_service(served):
        warm = [_ingest_file(served, file) for file in ingested_files]
        watched = [_deliver_file(served, file) for file in delivered_files]
    cold = [_ingest_file(unserved, file) for file in ingested_files]
    for file in delivered_files:
        shutil.copy2(file, unserved / "inbox")
    flow = run_process(CASELOCK, "-w", unserved, "run")

    require_agreement([run.json["accepted"] for run in warm], [run.json["accepted"] for run in cold])
    require_agreement(_read_lists(served), _read_lists(unserved))
    yield build_row(f"ingest of {_CASE_COUNT} cases with `serve`, against without", warm, cold)
    yield build_row(f"{_CASE_COUNT} cases from the inbox to the worklist, against `run`", watched, [flow])


@contextmanager
def _run_service(workspace: Path) -> Iterator[None]:
    command = [CASELOCK, "-w", str(workspace), "serve", "--port", "0", "--web-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            _wait_until(lambda: _count_runs(workspace) > 0 and (workspace / "state/ingest-token").exists())
            yield
        finally:
            process.send_signal(signal.SIGINT)


def _ingest_file(workspace: Path, file: Path) -> Run:
    return run_process(CASELOCK, "-w", workspace, "ingest", "cases", file, "--json")


def _deliver_file(workspace: Path, file: Path) -> Run:
    """Return the time until the last case of `file` is on the review list, less the settle time."""
    last_case_id = file.read_text().splitlines()[-1].partition(",")[0]
    worklist, run_count = workspace / "outbox" / "worklist.csv", _count_runs(workspace)

    def is_decided() -> bool:
        return any(last_case_id in line and "review" in line for line in worklist.read_text().splitlines())

    shutil.copy(file, workspace / "inbox")
    start = time.perf_counter()
    _wait_until(is_decided)
    run = Run(time.perf_counter() - start - _SETTLE_S, 0)
    _wait_until(lambda: _count_runs(workspace) > run_count)
    return run


def _count_runs(workspace: Path) -> int:
    log_file = workspace / "logs" / "caselock.log"
    return log_file.read_text().count("report monitoring finished") if log_file.exists() else 0


def _read_lists(workspace: Path) -> list[tuple[str, str]]:
    with (workspace / "outbox" / "worklist.csv").open(encoding="utf-8-sig") as file:
        return sorted((row["case_id"], row["list"]) for row in csv.DictReader(file))


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"The service did not respond within {_TIMEOUT_S} s.")
        time.sleep(0.05)
