"""Slides against the loop that CLAM and TRIDENT use, and against LazySlide if LAZYSLIDE_PYTHON is set."""

import os
from collections.abc import Iterator
from dataclasses import replace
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

RESNET, DINOV2 = "timm/resnet18.a1_in1k", "facebook/dinov2-small"
_run_job = partial(run_module, "slide_jobs")


def slides(scratch: Path, rows: int) -> Iterator[Row]:
    """Run every slide benchmark in the directory `scratch`. `rows` is not used."""
    for benchmark in (
        time_reading,
        time_resnet18,
        time_dinov2,
        time_embed_command,
        time_lazyslide,
        measure_memory,
    ):
        yield from benchmark(scratch)


def _write_slide(
    scratch: Path, mpp: float, side_px: int, column_count: int, row_count: int, colours: str = "rgb"
) -> Path:
    """Written by another process, because a child's peak memory starts at its parent's."""
    path = scratch / f"{mpp}-{side_px}-{column_count}-{row_count}-{colours}.svs"
    if not path.exists():
        run_module("slide_files", path, mpp, side_px, column_count, row_count, colours)
    return path


def time_reading(scratch: Path) -> Iterator[Row]:
    """Time tile reading at 20x and 40x, from RGB and YCbCr slides written in `scratch`."""
    for colours in ("rgb", "ycbcr"):
        for mpp, side_px, blocks in ((0.5, 23_040, 4), (0.25, 46_080, 5)):
            process = _run_job("time_reading", _write_slide(scratch, mpp, side_px, blocks, blocks, colours))
            result = process.json
            # From 40x the decoder halves the image, which rounds differently from halving afterwards.
            require_agreement(result["difference"] <= (0 if mpp == 0.5 else 2), True)
            ours, loop = (
                [Run(seconds, process.peak_mb) for seconds in side]
                for side in zip(*result["turns"], strict=True)
            )
            name = f"read {result['tiles']:,} tiles, {10 / mpp:.0f}x {colours}"
            yield build_row(name, ours, loop) | {"pixel_difference": result["difference"]}


def _time_scoring(path: Path, name: str) -> Iterator[Row]:
    jobs = [
        ("time_loop_scoring", path, name),
        ("time_scoring", path, name, "auto"),
        ("time_scoring", path, name, "float32"),
    ]
    loop, *ours = (exclude_startup_time(_run_job(*job)) for job in jobs)
    for process in ours:
        result = process.json
        require_agreement(
            (result["tiles"], abs(result["score"] - loop.json["score"]) < 0.02), (loop.json["tiles"], True)
        )
        yield build_row(
            f"score {result['tiles']:,} tiles, {name.split('/')[1]} {result['precision']}", [process], [loop]
        )


def time_resnet18(scratch: Path) -> Iterator[Row]:
    """Time scoring with ResNet18, on a slide written in `scratch`."""
    return _time_scoring(_write_slide(scratch, 0.5, 23_040, 2, 2), RESNET)


def time_dinov2(scratch: Path) -> Iterator[Row]:
    """Time scoring with DINOv2-small, on a slide written in `scratch`."""
    return _time_scoring(_write_slide(scratch, 0.5, 23_040, 1, 1), DINOV2)


def time_embed_command(scratch: Path) -> Iterator[Row]:
    """Time `slides embed`, start-up included, with an empty and then a full cache in `scratch`."""
    path = _write_slide(scratch, 0.25, 46_080, 4, 4)
    loop = _run_job("time_loop_scoring", path, RESNET)
    for name in ("command", "command again, from the cache"):
        ours = run_process(
            CASELOCK, "slides", "embed", path, "--encoder", RESNET, "--out", scratch / "out", "--json"
        )
        require_agreement(ours.json["slides"][0]["tiles"], loop.json["tiles"])
        yield build_row(f"{name}, {loop.json['tiles']:,} tiles, 40x", [ours], [loop])


def time_lazyslide(scratch: Path) -> Iterator[Row]:
    """Compare with LazySlide on a slide written in `scratch`, if LAZYSLIDE_PYTHON is set."""
    if python := os.environ.get("LAZYSLIDE_PYTHON"):
        path, script = (
            _write_slide(scratch, 0.5, 23_040, 2, 2),
            Path(__file__).with_name("slide_lazyslide.py"),
        )
        ours = exclude_startup_time(_run_job("time_scoring", path, RESNET, "auto"))
        theirs = exclude_startup_time(run_process(python, "-P", script, path))
        # It finds its own tiles, a few fewer, so its time is scaled to our count.
        scaled = replace(theirs, seconds=theirs.seconds * ours.json["tiles"] / theirs.json["tiles"])
        yield build_row("resnet18, against LazySlide", [ours], [scaled])


def measure_memory(scratch: Path) -> Iterator[Row]:
    """Embed a 20x slide that is all tissue. The baseline is ten times the time for a tenth of the area."""
    paths = (_write_slide(scratch, 0.5, side_px, 27, 27, "ycbcr") for side_px in (100_000, 31_623))
    large, small = (_run_job("measure_memory", path, scratch / "cache").json for path in paths)
    ours, scaled = Run(large["seconds"], large["grown_mb"]), Run(10 * small["seconds"], 0)
    yield build_row(f"{large['tiles']:,} tiles, MB beyond the model", [ours], [scaled])
