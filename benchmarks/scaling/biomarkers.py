"""Scaling jobs for masks, outlines, the two networks, and a study of masks."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import segmentation_models_pytorch as smp
import shapely

from benchmarks.biomarker_jobs import create_study, write_png_mask
from benchmarks.scaling.job import Job, build_command_job
from caselock.demos.biomarker_data import (
    TINY_DETECTOR,
    TINY_SEGMENTER,
    write_detector_table,
    write_segmenter_table,
)
from caselock.reports.formats import format_count
from caselock.slides.segmentation.generated import draw_biopsy
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.outcomes import ingest_outcomes
from caselock.tasks.study import Study


def jobs(directory: Path, scale: int) -> Iterator[Job]:
    """Yield the jobs at size `scale`, writing their inputs to `directory`."""
    yield from _iter_mask_jobs(directory, scale)
    yield from _iter_network_jobs(directory, scale)
    yield from _iter_study_jobs(directory, scale)


def _iter_mask_jobs(directory: Path, scale: int) -> Iterator[Job]:
    side = round(3000 * math.sqrt(scale))
    write_png_mask(str(directory / "mask.png"), str(side), "2")
    size, rest = f"{side:,} px at 2 um/px", "mask.png --mpp 2 --mitoses mask.csv"
    yield build_command_job("slides biomarkers", size, rest)
    yield build_command_job("slides biomarkers --overlay", size, f"overlays {rest}")
    _write_outlines(directory / "cells.geojson", side, cells := 5000 * scale)
    yield build_command_job("slides biomarkers cells.geojson", f"{cells:,} outlines", "--mpp 0.5")


def _write_outlines(path: Path, side: int, cells: int) -> None:
    """Write a tumour outline within stroma, and `cells` separate lymphocyte outlines."""
    centres = np.random.default_rng(0).uniform(10, side - 10, (cells, 2))
    shapes = [
        ("Stroma", shapely.box(0, 0, side, side)),
        ("Tumor", shapely.Point(side / 2, side / 2).buffer(side / 3, 500)),
        *(("Immune cells", shapely.Point(centre).buffer(8, 5)) for centre in centres),
    ]
    features = [
        {
            "type": "Feature",
            "geometry": json.loads(shapely.to_geojson(shapely.transform(shape, lambda xy: xy.round(2)))),
            "properties": {"classification": {"name": name}},
        }
        for name, shape in shapes
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def _iter_network_jobs(directory: Path, scale: int) -> Iterator[Job]:
    for role, write_table, settings, outputs in (
        ("segmenter", write_segmenter_table, TINY_SEGMENTER, "tumour,stroma"),
        ("detector", write_detector_table, TINY_DETECTOR, "other,mitosis"),
    ):
        changes = settings.model_dump(exclude_unset=True) | {"steps": (steps := 10 * scale)}
        options = " ".join(f"--set {key}={value}" for key, value in changes.items())
        name = write_table(directory, range(2)).name
        yield build_command_job(
            f"slides {role} train", f"a tiny network, cut to {steps} steps", f"{name} {options}"
        )
        write_table(directory, range(2, 2 + scale))
        yield build_command_job(
            f"slides {role} evaluate",
            f"a tiny network, {format_count(scale, 'region')}",
            f"{name} --weights {role}.safetensors",
        )
        encoder = "resnet18" if scale == 1 else "resnet101"
        smp.Unet(encoder, encoder_weights=None, classes=2).save_pretrained(directory / "theirs")
        yield build_command_job(
            f"slides {role} import", encoder, f"theirs --mpp 0.5 --outputs {outputs} -o own-{role}"
        )
    draw_biopsy(99, size_um=(size_um := 800 * math.sqrt(scale))).save(directory / "slide.tif")
    yield build_command_job(
        "slides segment",
        f"tiny networks, {size_um**2 / 1e6:.1f} mm2",
        "slide.tif --segmenter segmenter.safetensors --detector detector.safetensors",
    )


def _iter_study_jobs(directory: Path, scale: int) -> Iterator[Job]:
    _simulate_cohort(patients := 500 * scale).write_csv(directory / "cohort.csv")
    yield build_command_job(
        "analyze biomarkers", f"{patients:,} patients", "cohort.csv --adjust age --report page.html"
    )

    create_study(str(directory / "study"), str(scale), "4000")
    size = f"{format_count(scale, 'mask')} of 4,000 px"
    shutil.copy(directory / "study/inbox/cases.csv", directory / "study/slides")
    yield build_command_job("slides biomarkers --cases", size, "study/slides/cases.csv --mpp 0.5")
    shutil.copytree(directory / "study", directory / "ingested")
    ingest_cases(Study.open(directory / "ingested"), directory / "ingested/inbox/cases.csv")
    yield build_command_job("score", size, workspace="ingested")
    yield build_command_job("run", size, workspace="study")
    labels = [f"{number:03},pcr,{number % 2},2026-02-01" for number in range(scale)]
    (directory / "labels.csv").write_text("\n".join(["case_id,endpoint,label,reported_at", *labels]))
    ingest_outcomes(Study.open(directory / "ingested"), directory / "labels.csv")
    yield build_command_job("report biomarkers", size, "--cohort calibration --cohort replay", "ingested")


def _simulate_cohort(patients: int) -> pl.DataFrame:
    random = np.random.default_rng(0)
    inflamed = random.beta(2, 5, patients)
    return pl.DataFrame(
        {
            **{
                name: inflamed * random.uniform(0.5, 1, patients) for name in ("ctils", "ltr", "itr", "vtils")
            },
            "mtr": random.exponential(2, patients),
            "tumour_mm2": random.exponential(8, patients),
            "subtype": random.choice(["TNBC", "Luminal B"], patients),
            "centre": random.choice(["North", "South", "West"], patients),
            "age": random.integers(30, 80, patients),
            "truth": random.random(patients) < inflamed,
        }
    )
