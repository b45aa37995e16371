"""Benchmark the biomarkers against OpenCV on an in-memory image, and on a mask of 100,000 px a side."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.timing import (
    CASELOCK,
    Row,
    Run,
    build_row,
    exclude_startup_time,
    require_agreement,
    run_module,
    run_process,
)
from caselock.schemas.biomarkers import BIOMARKERS

_run_job = partial(run_module, "biomarker_jobs")
_CASES = 16
_SIZES = (
    (1600, 0.5, "kernels"),
    (4000, 0.5, "kernels"),
    (3000, 2, "kernels"),
    (6000, 2, "kernels"),
    (8000, 0.5, "distances"),
)


def biomarkers(scratch: Path, _rows: int) -> Iterator[Row]:
    """Yield rows for the command and for the Python call, at each of `_SIZES`."""
    mask, marks = scratch / "mask.png", scratch / "mask.csv"
    for side, mpp, peer in _SIZES:
        _run_job("write-png-mask", mask, side, mpp)
        command = run_process(
            CASELOCK, "slides", "biomarkers", mask, "--mpp", mpp, "--mitoses", marks, "--json"
        )
        python, baseline = _run_job("measure-with-caselock", mask, mpp), _run_job(peer, mask, mpp)
        require_agreement(
            [_round_biomarkers(command), _round_biomarkers(python)], [_round_biomarkers(baseline)] * 2
        )
        name = f"{side:,} px at {mpp:g} um/px, {peer}"
        yield build_row(f"{name}, command", [command], [baseline])
        yield build_row(f"{name}, Python", [exclude_startup_time(python)], [exclude_startup_time(baseline)])


def biomarkers_large(scratch: Path, _rows: int) -> Iterator[Row]:
    """Yield the row of a mask that does not fit in memory. The baseline only decodes its tiles."""
    generated = _run_job("write-large-mask", mask := scratch / "large.tif", 100_000)
    ours = run_process(CASELOCK, "slides", "biomarkers", mask, "--mpp", 0.5, "--json")
    require_agreement(round(ours.json["tumour_mm2"] * 4e6), generated.json["tumour_px"])
    yield build_row("100,000 px a side, against decoding alone", [ours], [_run_job("decode-tiles", mask)])


def biomarkers_flow(scratch: Path, _rows: int) -> Iterator[Row]:
    """Yield the row of a run from the inbox to the monitoring report, against a loop that only measures."""
    study = scratch / "study"
    _run_job("create-study", study, _CASES)
    ours = run_process(CASELOCK, "-w", study, "run", "--json")
    baseline = _run_job("measure-study-masks", study)
    require_agreement(_run_job("read-scores", study).json, baseline.json)
    yield build_row(f"{_CASES} masks of 6,000 px, distances", [ours], [baseline])


def _round_biomarkers(result: Run) -> list[float]:
    return [round(result.json[name], 10) for name in BIOMARKERS]
