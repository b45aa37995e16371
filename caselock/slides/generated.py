"""Simulated H&E slides with a known tumour region. Each file is labelled as a drawing."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from caselock.slides.formats.source import Pixels
from caselock.slides.pyramid import write_pyramid

Colour = tuple[int, int, int]
NOTE = "Generated slide: a drawing, not a patient's tissue"
_GLASS, _STROMA, _FIBRE = (243, 243, 243), (232, 168, 203), (212, 120, 172)
_EPITHELIUM, _NUCLEUS = (190, 128, 190), (84, 48, 136)
_REGION_DOWNSAMPLE = 16


@dataclass(frozen=True)
class GeneratedSlide:
    """A simulated image, with `tissue` and `tumour` masks of the same size."""

    image: Pixels
    tissue: NDArray[np.bool_]
    tumour: NDArray[np.bool_]


def generate_slide(
    path: Path | str, seed: int, tumour: float = 0.0, *, size_px: int = 1536, mpp: float = 0.5
) -> GeneratedSlide:
    """Draw a simulated slide and write it as a pyramidal TIFF.

    Args:
        path: The file to write.
        seed: The random seed.
        tumour: The fraction of the tissue that is tumour.
        size_px: The side of the square image.
        mpp: Its resolution, in um/px.
    """
    slide = draw_slide(seed, tumour, size_px=size_px, mpp=mpp)
    write_pyramid(path, slide.image, mpp, note=NOTE)
    return slide


def draw_slide(seed: int, tumour: float = 0.0, *, size_px: int = 1536, mpp: float = 0.5) -> GeneratedSlide:
    """Draw stroma with a few ducts and, in the tumour region, crowded, large, irregular nuclei.

    The parameters are those of `generate_slide`.
    """
    random = np.random.default_rng(seed)
    tissue, lesion = _draw_regions(random, size_px, tumour)
    image = np.empty((size_px, size_px, 3), np.uint8)
    tint = random.normal(0, 5, 3)

    def sample_points(mask: NDArray[np.bool_], per_mm2: float) -> NDArray[np.int64]:
        points = random.integers(0, size_px, (round(per_mm2 * (size_px * mpp / 1000) ** 2), 2))
        return np.asarray(points[mask[points[:, 1], points[:, 0]]], np.int64)

    def draw_ellipses(
        points: NDArray[np.int64], semi_axes_um: tuple[float, float], colour: Colour, angle_sd: float = 180
    ) -> None:
        axes = (
            np.maximum(random.uniform(0.7, 1.3, (len(points), 2)) * semi_axes_um / mpp, 1).round().astype(int)
        )
        shades = colour + tint + random.normal(0, 11, (len(points), 1))
        angles = random.uniform(0, 180) + random.normal(0, angle_sd, len(points))
        for ellipse in zip(points.tolist(), axes.tolist(), angles.tolist(), shades.tolist(), strict=True):
            cv2.ellipse(image, ellipse[0], ellipse[1], ellipse[2], 0, 360, ellipse[3], cv2.FILLED)

    cv2.rectangle(image, (0, 0), (size_px, size_px), (_STROMA + tint).tolist(), cv2.FILLED)
    draw_ellipses(sample_points(tissue, 5000), (22, 0.9), _FIBRE, angle_sd=14)
    draw_ellipses(sample_points(tissue, 700), (4.5, 1.4), _NUCLEUS, angle_sd=14)
    ducts = sample_points(tissue & ~lesion, 25)
    ring_offsets = np.exp(2j * np.pi * np.arange(16) / 16).view(float).reshape(-1, 2) * 19 / mpp
    draw_ellipses(ducts, (25, 25), _EPITHELIUM)
    draw_ellipses(ducts, (10, 10), _GLASS)
    draw_ellipses((ducts[:, None] + ring_offsets).reshape(-1, 2).astype(np.int64), (2.5, 2.5), _NUCLEUS)
    draw_ellipses(sample_points(lesion, 3000), (13, 11), _EPITHELIUM)
    draw_ellipses(sample_points(lesion, 5000), (5.5, 4.2), _NUCLEUS)
    cv2.copyTo(np.full_like(image, _GLASS[0]), (~tissue).view(np.uint8), image)
    grain = random.integers(0, 7, image.shape, np.uint8)
    image = np.asarray(cv2.subtract(cv2.GaussianBlur(image, (0, 0), 0.3 / mpp), grain), np.uint8)
    return GeneratedSlide(image, tissue, lesion)


def _draw_regions(
    random: np.random.Generator, size_px: int, tumour: float
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    side = max(size_px // _REGION_DOWNSAMPLE, 8)
    y, x = np.mgrid[:side, :side] / side

    def compute_distance_field(centre: NDArray[np.float64]) -> NDArray[np.float32]:
        """Return the distance from `centre`, plus smooth noise."""
        noise = cv2.resize(random.normal(0, 0.025, (6, 6)), (side, side), interpolation=cv2.INTER_CUBIC)
        return np.asarray(np.hypot(x - centre[0], y - centre[1]) + noise, np.float32)

    def threshold_distance(distance: NDArray[np.float32], radius: float) -> NDArray[np.bool_]:
        return np.asarray(cv2.resize(distance, (size_px, size_px)) < radius)

    outline, focus = (
        compute_distance_field(np.array([0.5, 0.5])),
        compute_distance_field(random.uniform(0.3, 0.7, 2)),
    )
    tissue = threshold_distance(outline, 0.42)
    tumour_radius = float(np.quantile(focus[outline < 0.42], tumour)) if tumour else -np.inf
    return tissue, tissue & threshold_distance(focus, tumour_radius)
