"""Timing of whole processes, and the result rows of the benchmarks."""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

CASELOCK = str(Path(sys.executable).with_name("caselock"))
Row = dict[str, str | float]


@dataclass(frozen=True)
class Run:
    """A finished process: its wall time, peak resident memory and standard output."""

    seconds: float
    peak_mb: float
    output: str = ""

    @property
    def json(self) -> Any:
        """The output, parsed as JSON."""
        return json.loads(self.output)


def run_process(*command: object) -> Run:
    """Run `command` and measure it. Raises `RuntimeError` if its exit code is not 0."""
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{command} exited with {process.returncode}")
    kilobytes = usage.ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    return Run(time.perf_counter() - start, kilobytes / 1024, output)


def run_module(name: str, *arguments: object) -> Run:
    """Run and measure `python -m benchmarks.<name>` with `arguments`."""
    return run_process(sys.executable, "-m", f"benchmarks.{name}", *arguments)


def find_free_port() -> int:
    """Return a loopback port for a server that is about to be started."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def exclude_startup_time(process: Run) -> Run:
    """Replace the wall time of `process` with the `seconds` in its own JSON output."""
    return replace(process, seconds=process.json["seconds"])


def compare_runs(name: str, ours: Callable[[], Run], baseline: Callable[[], Run], repeats: int = 3) -> Row:
    """Alternate `ours` and `baseline` `repeats` times, so that load affects both, and return a row."""
    pairs = [(ours(), baseline()) for _ in range(repeats)]
    return build_row(name, *zip(*pairs, strict=True))


def build_row(name: str, ours: Sequence[Run], baseline: Sequence[Run]) -> Row:
    """Return the result row `name`, with the median times of the runs `ours` and `baseline`."""
    ours_s, baseline_s = (statistics.median(process.seconds for process in runs) for runs in (ours, baseline))
    return {
        "name": name,
        "ours_s": ours_s,
        "baseline_s": baseline_s,
        "speedup": baseline_s / ours_s,
        "peak_mb": max(process.peak_mb for process in ours),
    }


def require_agreement(ours: object, baseline: object) -> None:
    """Raise `RuntimeError` unless the results `ours` and `baseline` are equal."""
    if ours != baseline:
        raise RuntimeError(f"The two disagree: {ours} against {baseline}")
