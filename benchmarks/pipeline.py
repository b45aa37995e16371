"""Ingesting, validating and deciding, through each interface."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.timing import (
    CASELOCK,
    Row,
    Run,
    build_row,
    compare_runs,
    exclude_startup_time,
    require_agreement,
    run_module,
    run_process,
)


class Workspaces:
    """A locked workspace in a scratch directory, its copies, and new case files for them."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.empty = scratch / "empty"
        self.next_case = 10_000
        run_module("cohort", "workspace", self.empty)

    def write_new_cases(self, rows: int) -> Path:
        """Write a file of `rows` cases that no earlier file has, and return its path."""
        file = self.scratch / f"cases-{self.next_case}.csv"
        run_module("cohort", "cases", file, rows, self.next_case)
        self.next_case += rows
        return file

    def copy_workspace(self, workspace: Path | None = None, name: str = "copy") -> Path:
        """Copy `workspace`, by default the one without decisions, to `name`, and return the copy."""
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        return shutil.copytree(workspace or self.empty, self.scratch / name)


def _ingest_and_score_by_command(workspace: Path, file: Path) -> Run:
    ingest = run_process(CASELOCK, "-w", workspace, "ingest", "cases", file)
    score = run_process(CASELOCK, "-w", workspace, "score", "--json")
    return Run(ingest.seconds + score.seconds, max(ingest.peak_mb, score.peak_mb), score.output)


def ingest(scratch: Path, rows: int) -> Iterator[Row]:
    """Against the bare floor."""
    bench = Workspaces(scratch)
    for size in (200, rows // 10, rows):
        file = bench.write_new_cases(size)
        floor, python, command = [], [], []
        for _ in range(3):
            floor.append(run_module("in_process", "floor", bench.copy_workspace(), file))
            python.append(run_module("in_process", "ours", bench.copy_workspace(), file))
            command.append(_ingest_and_score_by_command(bench.copy_workspace(), file))
            require_agreement(python[-1].json["good_rows"], floor[-1].json["good_rows"])
            require_agreement(command[-1].json["endpoints"][0]["decided"], floor[-1].json["good_rows"])
        yield build_row(
            f"{size:,} cases, Python", *([*map(exclude_startup_time, runs)] for runs in (python, floor))
        )
        yield build_row(f"{size:,} cases, command", command, floor)


def append(scratch: Path, rows: int) -> Iterator[Row]:
    """A batch of 200 into a full ledger, against the same into an empty one."""
    bench = Workspaces(scratch)
    full = bench.copy_workspace(name="full")
    _ingest_and_score_by_command(full, bench.write_new_cases(rows))
    warm_up, batch = bench.write_new_cases(200), bench.write_new_cases(200)

    def run_in_python(workspace: Path) -> Run:
        return exclude_startup_time(
            run_module("in_process", "ours", bench.copy_workspace(workspace), warm_up, batch)
        )

    require_agreement(run_in_python(full).json["good_rows"], run_in_python(bench.empty).json["good_rows"])
    name = f"200 cases after {rows:,}"
    yield compare_runs(
        f"{name}, Python", lambda: run_in_python(full), lambda: run_in_python(bench.empty), repeats=5
    )
    yield compare_runs(
        f"{name}, command",
        lambda: _ingest_and_score_by_command(bench.copy_workspace(full), batch),
        lambda: _ingest_and_score_by_command(bench.copy_workspace(), batch),
    )


def flow(scratch: Path, rows: int) -> Iterator[Row]:
    """`run`, with its Prefect server, against the three single-step commands that do the same."""
    bench = Workspaces(scratch)
    run_process(CASELOCK, "-w", bench.empty, "run")  # only the first run creates Prefect's database
    for size in (200, rows):
        file = bench.write_new_cases(size)
        flows, steps = [], []
        for _ in range(3):
            workspace = bench.copy_workspace()
            shutil.copy2(file, workspace / "inbox")
            flows.append(run_process(CASELOCK, "-w", workspace, "run", "--json"))
            decided = _ingest_and_score_by_command(bench.copy_workspace(), file)
            report = run_process(CASELOCK, "-w", workspace, "report", "monitoring")
            steps.append(replace(decided, seconds=decided.seconds + report.seconds))
            require_agreement(flows[-1].json["scoring"], decided.json)
        yield build_row(f"{size:,} cases, flow", flows, steps)
