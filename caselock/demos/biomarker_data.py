"""Write simulated biopsies and their annotations as tables for the training commands."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from caselock.schemas.segmentation import DetectorTraining, SegmenterTraining
from caselock.slides.segmentation.generated import draw_biopsy

# These tiny networks learn the simulated biopsies in seconds, and are of no use on real tissue.
_TINY: dict[str, Any] = {
    "encoder": "test_resnet",
    "pretrained": False,
    "depth": 2,
    "learning_rate": 0.02,
    "stain": 0.3,
}
TINY_SEGMENTER = SegmenterTraining(**_TINY, steps=150, width=8, mpp=2, patch_px=32, batch=8)
TINY_DETECTOR = DetectorTraining(**_TINY, steps=200, width=4, patch_px=64, batch=4, mining_rounds=1)


def write_segmenter_table(
    directory: Path, seeds: Iterable[int], size_um: float = 640, mpp: float = 1
) -> Path:
    """Write a slide, a third annotated, for each of `seeds` to `directory`. Return the table's path."""
    rows = ["image,annotation,patient_id"]
    for seed in seeds:
        biopsy = draw_biopsy(seed, size_um=size_um, mpp=mpp)
        biopsy.save(directory / f"tissue-{seed}.tif")
        squares = np.random.default_rng(seed).random((16, 16)) < 1 / 3
        square_indices = np.arange(len(biopsy.classes)) * 16 // len(biopsy.classes)
        Image.fromarray(biopsy.classes * squares[np.ix_(square_indices, square_indices)]).save(
            directory / f"tissue-{seed}.png"
        )
        rows.append(f"tissue-{seed}.tif,tissue-{seed}.png,P{seed}")
    return _write_lines(directory / "tissue.csv", rows)


def write_detector_table(
    directory: Path, seeds: Iterable[int], size_um: float = 256, mpp: float = 0.25
) -> Path:
    """Write a slide with marked mitoses for each of `seeds` to `directory`, and return the table's path."""
    rows = ["image,annotation,patient_id"]
    for seed in seeds:
        biopsy = draw_biopsy(seed, mitoses_per_mm2=1000, size_um=size_um, mpp=mpp)
        biopsy.save(directory / f"cells-{seed}.tif")
        marks = [f"{x},{y},mitosis" for x, y in biopsy.mitoses]
        marks += [f"{x},{y},hard negative" for x, y in biopsy.hard_negatives]
        _write_lines(directory / f"cells-{seed}.csv", ["x,y,class", *marks])
        rows.append(f"cells-{seed}.tif,cells-{seed}.csv,P{seed}")
    return _write_lines(directory / "cells.csv", rows)


def _write_lines(path: Path, rows: list[str]) -> Path:
    path.write_text("\n".join(rows) + "\n")
    return path
