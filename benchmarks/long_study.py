"""The routine jobs of a study that has run for a year, against the same jobs on a hundredth of its cases."""

import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import CASELOCK, Row, Run, build_row, require_agreement, run_module, run_process

_SIZE_RATIO = 100
_USUAL_CASE_COUNT = 10_000


def long_study(scratch: Path, rows: int) -> Iterator[Row]:
    """Time a tick, `status` and the monitoring report at `rows` cases. Twice the time is a speedup of 0.5."""
    workspaces = [scratch / str(size) for size in (rows, rows // _SIZE_RATIO)]
    for workspace in workspaces:
        run_module("year_of_ticks", workspace, workspace.name, "live")
    large, small = map(time_routine_commands, workspaces)
    for name, run in large.items():
        yield build_row(f"{name}, {rows:,} cases", [run], [small[name]])


def time_routine_commands(workspace: Path) -> dict[str, Run]:
    """Return the run of each routine job in `workspace`, by name. It adds batches to the workspace."""
    settings = workspace / "caselock.toml"
    settings.write_text(settings.read_text().replace("[intake]\n", "[intake]\nsettle_seconds = 0\n"))
    loaded = run_module("long_study", workspace)
    runs = {f"{name}, loaded": Run(seconds, loaded.peak_mb) for name, seconds in loaded.json.items()}
    for name, *command in (
        ("tick", "run"),
        ("empty tick", "run"),
        ("status", "status"),
        ("report", "report", "monitoring"),
    ):
        runs[name] = run_process(CASELOCK, "-w", workspace, *command, "--json")
    require_agreement(runs["tick"].json["inbox"]["files"], 2)
    for name, *command in (("status", "status"), ("report", "report", "monitoring")):
        (workspace / "cache" / "ledger" / "endpoints").unlink(missing_ok=True)
        run = runs[f"first {name} after an event"] = run_process(
            CASELOCK, "-w", workspace, *command, "--json"
        )
        require_agreement(run.json["endpoints"], runs[name].json["endpoints"])
    return runs


def _time_loaded_ticks(root: Path) -> None:
    """Print the seconds of the flow in a process that has run it, as under `serve`. Refill the inbox."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")  # read on import
    from benchmarks.interfaces.workload import Workload
    from caselock.cli import tune_garbage_collector
    from caselock.deployments.local import run_triage
    from caselock.deployments.server import start_local_server
    from caselock.tasks.study import Study

    def deliver_files() -> None:
        workload.create_cases().write_csv(study.workspace.inbox / "cases.csv")
        workload.create_outcomes().write_csv(study.workspace.inbox / "outcomes.csv")

    tune_garbage_collector()
    study, workload, seconds = Study.open(root), Workload(root.resolve(), _USUAL_CASE_COUNT), {}
    with start_local_server(study.workspace):
        for name, file_count in (("tick", 2), ("tick", 2), ("empty tick", 0)):
            if file_count:
                deliver_files()
            start = time.perf_counter()
            require_agreement(run_triage(study).inbox.files, file_count)
            seconds[name] = time.perf_counter() - start
    deliver_files()
    print(json.dumps(seconds))


def year_audit(scratch: Path, rows: int) -> Iterator[Row]:
    """Time `verify`, the audit and a backup after a year of ticks with `rows` cases, against a tenth."""
    workspaces = [scratch / str(size) for size in (rows, rows // 10)]
    for workspace in workspaces:
        run_module("year_of_ticks", workspace, workspace.name, "live", "archive")
    large, small = map(time_long_reads, workspaces)
    for name, run in large.items():
        yield build_row(f"{name}, {large['verify'].json['events']:,} events", [run], [small[name]])


def time_long_reads(workspace: Path) -> dict[str, Run]:
    """Return the runs of `verify`, the audit and a backup in `workspace`, each of which must succeed."""
    commands = {
        "verify": ["verify"],
        "audit": ["report", "audit"],
        "backup": ["backup", str(workspace.with_suffix(".zip"))],
    }
    runs = {
        name: run_process(CASELOCK, "-w", workspace, *words, "--json") for name, words in commands.items()
    }
    require_agreement([runs["verify"].json["ok"], runs["audit"].json["ok"]], [True, True])
    require_agreement(workspace.with_suffix(".zip").is_file(), True)
    return runs


if __name__ == "__main__":
    _time_loaded_ticks(Path(sys.argv[1]))
