"""The evidence analyses, against the same work done with lifelines, scikit-learn, statsmodels and SciPy."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.pipeline import Workspaces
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

_OPTIONS_BY_KIND = {
    "validation": (),
    "subgroups": ("--subgroup", "stage"),
    "concordance": (),
    "prioritization": ("--clinical", "age", "--clinical", "stage"),
    "association": ("--adjust", "age", "--adjust", "stage", "--correlate", "age"),
    "compare": ("--model", "score", "--model", "rival"),
    "survival": ("--adjust", "age", "--adjust", "stage", "--cutoff", "0.5", "--bootstraps", "5000"),
}
_ESTIMATE_GETTERS: dict[str, Callable[[Any], float]] = {
    "validation": lambda result: result["auc"]["estimate"],
    "subgroups": lambda result: result["subgroups"][0]["auc"]["estimate"],
    "concordance": lambda result: result["kappa"]["estimate"],
    "prioritization": lambda result: result["rankings"][1]["rates"][1]["ppv"]["estimate"],
    "association": lambda result: result["logistic"]["terms"][0]["coefficient"],
    "compare": lambda result: result["cohorts"][0]["models"][1]["auc"]["estimate"],
    "survival": lambda result: result["multivariable"]["terms"][0]["coefficient"],
}


def evidence(scratch: Path, rows: int) -> Iterator[Row]:
    """Yield timings of the bootstraps and commands on up to `rows` cases, with files in `scratch`."""

    def get_table(size: int) -> Path:
        if not (path := scratch / f"{size}.csv").exists():
            run_module("evidence_peers", "simulate", path, size)
        return path

    for name, label, sizes in (
        ("c_index", "5,000 C-index bootstraps", (686, min(50_000, rows))),
        ("auc", "2,000 AUC bootstraps", (1_000, min(100_000, rows))),
    ):
        for size in sizes:
            ours, loop = (
                run_module("evidence_peers", job, get_table(size)) for job in (name, f"{name}_loop")
            )
            require_agreement(round(ours.json["estimate"], 9), round(loop.json["estimate"], 9))
            yield build_row(
                f"{label}, {size:,} cases, Python", [exclude_startup_time(ours)], [exclude_startup_time(loop)]
            )

    for size in (1_000, max(rows // 10, 1_000)):
        for kind in _OPTIONS_BY_KIND:
            yield _measure_command(kind, get_table(size), size)
    yield from _measure_workspace(scratch, size, get_table(size))


def _measure_workspace(scratch: Path, size: int, table: Path) -> Iterator[Row]:
    """Time a report with its page and figures. The baseline is the same report on a table of that size."""
    bench = Workspaces(scratch)
    workspace, first = bench.copy_workspace(name="study"), bench.next_case
    run_process(CASELOCK, "-w", workspace, "ingest", "cases", bench.write_new_cases(size))
    run_process(CASELOCK, "-w", workspace, "score")
    run_module("cohort", "outcomes", scratch / "outcomes.csv", size, first)
    run_process(CASELOCK, "-w", workspace, "ingest", "outcomes", scratch / "outcomes.csv")
    options = ("--figures", scratch / "figures")
    on_table = run_process(
        CASELOCK, "analyze", "validation", table, "--report", scratch / "page.html", *options
    )
    by_command = run_process(CASELOCK, "-w", workspace, "report", "validation", *options)
    by_flow = exclude_startup_time(run_module("evidence_flow", workspace))
    for interface, ours in (("command", by_command), ("flow", by_flow)):
        yield build_row(f"validation, workspace of {size:,}, {interface}", [ours], [on_table])


def _measure_command(kind: str, table: Path, size: int) -> Row:
    """Time complete processes. The peer's resampling runs for one second, and is extrapolated."""
    estimates: dict[str, float] = {}

    def run_caselock() -> Run:
        process = run_process(CASELOCK, "analyze", kind, table, *_OPTIONS_BY_KIND[kind], "--json")
        estimates["ours"] = _ESTIMATE_GETTERS[kind](process.json)
        return process

    def run_peer() -> Run:
        process = run_module("evidence_peers", kind, table)
        estimates["peer"] = process.json["estimate"]
        return Run(process.seconds + process.json["skipped_s"], process.peak_mb)

    result = compare_runs(f"{kind}, {size:,} cases, command", run_caselock, run_peer, repeats=1)
    require_agreement(abs(estimates["ours"] - estimates["peer"]) < 1e-3, True)
    return result
