"""Reports on the full size, against the same on a tenth of it. Linear growth is a speedup of 0.1."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.pipeline import Workspaces
from benchmarks.timing import (
    CASELOCK,
    Row,
    Run,
    compare_runs,
    exclude_startup_time,
    require_agreement,
    run_module,
    run_process,
)


def reports(scratch: Path, rows: int) -> Iterator[Row]:
    """Time the monitoring and audit reports at `rows` cases, against a tenth of that."""
    bench = Workspaces(scratch)
    workspaces = []
    for size in (rows, rows // 10):
        workspace = bench.copy_workspace(name=f"study-{size}")
        first = bench.next_case
        run_process(CASELOCK, "-w", workspace, "ingest", "cases", bench.write_new_cases(size))
        decided = run_process(CASELOCK, "-w", workspace, "score", "--json").json["endpoints"][0]["decided"]
        run_module("cohort", "outcomes", scratch / "outcomes.csv", size, first)
        run_process(CASELOCK, "-w", workspace, "ingest", "outcomes", scratch / "outcomes.csv")
        require_agreement(
            run_process(CASELOCK, "-w", workspace, "report", "audit", "--json").json["recomputation"][0][
                "decisions"
            ],
            decided,
        )
        workspaces.append(workspace)

    for kind in ("monitoring", "audit"):
        for interface, job in (("command", _report_by_command), ("Python", _report_in_python)):
            large, small = (partial(job, workspace, kind) for workspace in workspaces)
            yield compare_runs(f"{kind}, {rows:,} cases, {interface}", large, small)


def _report_by_command(workspace: Path, kind: str) -> Run:
    return run_process(CASELOCK, "-w", workspace, "report", kind)


def _report_in_python(workspace: Path, kind: str) -> Run:
    return exclude_startup_time(run_module("in_process", kind, workspace))
