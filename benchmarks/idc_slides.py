"""Pyramidal slides constructed from the IDC patches (Cruz-Roa et al. 2014; Janowczyk and Madabhushi 2016).

Every patient there has cancer, so the cases are constructed. A patient gives two slides with as many
patches, and no patch twice: one free of carcinoma, and one of which up to a quarter is carcinoma.
"""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image

from caselock.slides.pyramid import write_pyramid

NOTE = "Slides constructed from patches of the IDC data set"
TILE_PX = 128
MPP = 4 * 50 / TILE_PX
_GLASS, _MIN_PATCHES = 243, 4
SETTINGS = f"""\
study.data_note = "{NOTE}"
intake = {{{{ undated = true, settle_seconds = 0 }}}}

[endpoints.malignancy]
targets.npv = 0.8
scorer.kind = "slides"
scorer.encoder.name = "{{encoder}}"
scorer.tiling = {{{{ tile_px = {TILE_PX}, mpp = {MPP} }}}}
"""


@dataclass(frozen=True)
class Case:
    """One constructed slide, with its patient and cohort."""

    name: str
    patient: str
    cohort: str
    carcinoma: frozenset[tuple[int, int]]
    """The top left corners of its carcinoma patches."""


def construct_slides(
    patches: Path, directory: Path, max_patches: int = 48, patient_count: int | None = None
) -> Iterator[Case]:
    """Write two slides for each patient, and yield their cases.

    Half of the patients are for training, a quarter are for calibration and a quarter are prospective.

    Args:
        patches: The parquet file of the IDC patches.
        directory: Where to write the slides.
        max_patches: The limit for each slide.
        patient_count: The number of patients to sample. By default, all are used.
    """
    random = np.random.default_rng(0)
    table = pl.read_parquet(patches).sort("patient", "x", "y")
    has_enough_patches = (pl.col("label").sum() > 0) & ((pl.col("label") == 0).sum() >= 2 * _MIN_PATCHES - 1)
    groups = table.filter(has_enough_patches.over("patient")).partition_by("patient")
    for position, group_index in enumerate(random.permutation(len(groups))[:patient_count]):
        group, cohort = (
            groups[group_index],
            ("training", "calibration", "training", "prospective")[position % 4],
        )
        benign, cancer = (group.filter(label=label)["jpeg"].shuffle(position).to_list() for label in (0, 1))
        size = min((len(benign) + 1) // 2, max_patches)
        lesion = cancer[: size // 4]
        for letter, benign_patches, cancer_patches in (
            ("a", benign[:size], []),
            ("b", benign[size:][: size - len(lesion)], lesion),
        ):
            name = group["patient"][0] + letter
            corners = _write_slide(directory / f"{name}.tif", [*cancer_patches, *benign_patches], random)
            yield Case(name, group["patient"][0], cohort, frozenset(corners[: len(cancer_patches)]))


def _write_slide(path: Path, patches: Sequence[bytes], random: np.random.Generator) -> list[tuple[int, int]]:
    """Arrange `patches` in random order in a square surrounded by glass, and return their corners."""
    side = max(math.ceil(math.sqrt(len(patches))), 3)
    image = np.full(((side + 2) * TILE_PX, (side + 2) * TILE_PX, 3), _GLASS, np.uint8)
    indices = random.permutation(len(patches)).tolist()
    corners = [((index % side + 1) * TILE_PX, (index // side + 1) * TILE_PX) for index in indices]
    for (x, y), patch in zip(corners, patches, strict=True):
        enlarged = Image.open(io.BytesIO(patch)).convert("RGB").resize((TILE_PX, TILE_PX))
        image[y : y + TILE_PX, x : x + TILE_PX] = np.asarray(enlarged)
    write_pyramid(path, image, MPP, note=NOTE)
    return corners
