"""Pages, messages and the Python API, on a live study of the usual size and of ten times that size."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import Row, Run, build_row, run_module

AREAS = ("pages", "messages", "methods")
_SIZE_RATIO = 10


def interfaces(scratch: Path, rows: int) -> Iterator[Row]:
    """Time each job at `rows` / 10 cases against `rows` / 100. Linear growth is a speedup of 0.1.

    A job runs twice. Its row has the second run, and `first_s` the first, which includes imports.
    """
    sizes = rows // _SIZE_RATIO, rows // _SIZE_RATIO**2
    for size in sizes:
        run_module("interfaces", "create", scratch / str(size), size)
    for area in AREAS:
        runs = []
        for size in sizes:
            copy = shutil.copytree(scratch / str(size), scratch / f"{area}-{size}")
            runs.append(run_module("interfaces", area, copy, size))
        large, small = runs
        for name, (first_s, second_s) in large.json.items():
            row = build_row(name, [Run(second_s, large.peak_mb)], [Run(small.json[name][1], 0)])
            yield row | {"first_s": first_s}
