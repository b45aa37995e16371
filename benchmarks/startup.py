"""`caselock --help`, against Python importing only the command-line library."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import CASELOCK, Row, compare_runs, run_process


def startup(scratch: Path, rows: int) -> Iterator[Row]:
    """Time `caselock --help`."""
    yield compare_runs(
        "--help",
        lambda: run_process(CASELOCK, "--help"),
        lambda: run_process(sys.executable, "-c", "import click"),
        21,
    )
