"""Benchmark reading xlsx against openpyxl and calamine, and writing it against XlsxWriter."""

import io
import resource
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import pandas as pd
import polars as pl

from benchmarks.timing import Row, Run, build_row, require_agreement
from caselock.intake.cells import ROW
from caselock.intake.headers import ColumnRequest
from caselock.intake.table import read_table
from caselock.runtime.xlsx import MAX_SHEET_ROWS, build_workbook
from caselock.schemas.columns import Column, Kind
from caselock.schemas.settings import Conventions

_KINDS: dict[str, Kind] = {
    "case_id": "id",
    "patient_id": "id",
    "accessioned_at": "time",
    "site": "text",
    "age": "number",
    "score": "number",
}


def xlsx(scratch: Path, rows: int) -> Iterator[Row]:
    """Yield rows for a sheet of `rows` / 10 cases. calamine is a peer if python-calamine is installed."""
    cases, path = _simulate_cases(min(max(rows // 10, 1), MAX_SHEET_ROWS)), scratch / "cases.xlsx"
    name = f"{cases.height:,} rows of {cases.width} columns"
    content, ours = _time_call(lambda: build_workbook(cases))
    _, baseline = _time_call(lambda: cases.write_excel(path))
    require_agreement(_read_with_caselock(path).equals(cases), True)
    (own_path := scratch / "own.xlsx").write_bytes(content)
    require_agreement(_read_with_caselock(own_path).equals(cases), True)
    yield build_row(f"write {name}, XlsxWriter", [ours], [baseline])

    peers: dict[str, Callable[[], Any]] = {"openpyxl": lambda: _read_with_openpyxl(path)}
    for engine, module in (("openpyxl", "openpyxl"), ("calamine", "python_calamine")):
        if find_spec(module):
            peers[f"pandas with {engine}"] = lambda engine=engine: pd.read_excel(path, engine=engine)  # type: ignore[misc]
    for peer_name, read_with_peer in peers.items():
        values, ours = _time_call(lambda: _read_with_caselock(path))
        expected, baseline = _time_call(read_with_peer)
        require_agreement(values.equals(pl.DataFrame(expected).cast(values.schema)), True)
        yield build_row(f"read {name}, {peer_name}", [ours], [baseline])


def _simulate_cases(count: int) -> pl.DataFrame:
    """Return `count` cases whose identifiers, times and scores are nearly all distinct."""
    random, start = np.random.default_rng(0), int(datetime(2026, 1, 1, tzinfo=UTC).timestamp())
    return pl.DataFrame(
        {
            "case_id": [f"S26-{index:07}" for index in range(count)],
            "patient_id": [f"P{index:07}" for index in range(count)],
            "accessioned_at": pl.Series((start + 61 * np.arange(count)) * 10**6).cast(pl.Datetime("us")),
            "site": random.choice(["North", "South", "Lefèvre"], count).tolist(),
            "age": random.integers(25, 95, count).astype(float),
            "score": random.random(count).round(12),
        }
    )


def _read_with_caselock(path: Path) -> pl.DataFrame:
    request = ColumnRequest([Column(name=name, kind=kind) for name, kind in _KINDS.items()])
    values = read_table(path, request, Conventions()).values
    return values.select(*(name for name in values.columns if name != ROW)).with_columns(
        pl.col("accessioned_at").dt.replace_time_zone(None)
    )


def _read_with_openpyxl(path: Path) -> pl.DataFrame:
    book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    header, *records = book.worksheets[0].values
    return pl.DataFrame(records, [str(name) for name in header], orient="row")


def _time_call[Result](function: Callable[[], Result]) -> tuple[Result, Run]:
    start = time.perf_counter()
    result = function()
    return result, Run(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
