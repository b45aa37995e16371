"""Simulated biopsy cores with known classes and mitoses. Their files are marked as generated."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from caselock.slides.biomarkers.bitmaps import Points
from caselock.slides.biomarkers.classes import Classes, Tissue
from caselock.slides.formats.source import Pixels
from caselock.slides.generated import NOTE, Colour
from caselock.slides.pyramid import write_pyramid

_GLASS, _NUCLEUS, _CHROMATIN = (243, 243, 243), (96, 56, 146), (48, 22, 92)
_FILL_COLOURS: dict[Tissue, Colour] = {
    Tissue.BACKGROUND: _GLASS,
    Tissue.TUMOUR: (190, 128, 190),
    Tissue.STROMA: (232, 168, 203),
    Tissue.LYMPHOCYTES: (225, 200, 232),
    Tissue.NECROSIS: (222, 116, 160),
    Tissue.FAT: (226, 160, 198),
    Tissue.REST: (200, 160, 215),
}
# Each entry is a class, its ellipses per square millimetre, their semi-axes in micrometres and their colour.
_OVALS: list[tuple[Tissue, float, tuple[float, float], Colour]] = [
    (Tissue.STROMA, 4000, (16, 0.9), (212, 120, 172)),
    (Tissue.STROMA, 600, (4.5, 1.4), _NUCLEUS),
    (Tissue.FAT, 900, (17, 15), (240, 232, 240)),
    (Tissue.REST, 500, (11, 11), (238, 222, 236)),
    (Tissue.REST, 3000, (2.5, 2.5), _NUCLEUS),
    (Tissue.NECROSIS, 9000, (1.2, 0.9), (150, 70, 130)),
    (Tissue.TUMOUR, 4000, (5.5, 4.2), _NUCLEUS),
    (Tissue.LYMPHOCYTES, 30000, (2.6, 2.6), (50, 36, 126)),
]
_COARSE_UM, _MIN_SEPARATION_UM = 4, 26


@dataclass(frozen=True)
class Biopsy:
    """A simulated biopsy with its ground truth. Positions are in the image's pixels."""

    image: Pixels
    mpp: float
    classes: Classes
    mitoses: Points
    hard_negatives: Points

    def save(self, path: Path | str) -> None:
        """Write the image to `path` as a pyramidal TIFF that is marked as generated."""
        write_pyramid(path, self.image, self.mpp, note=NOTE)


def draw_biopsy(
    seed: int, inflamed: float = 0.3, mitoses_per_mm2: float = 40, *, size_um: float = 800, mpp: float = 0.5
) -> Biopsy:
    """Draw a simulated biopsy core. Its hard negatives are as dark as its mitoses, but smooth.

    Args:
        seed: The random seed.
        inflamed: The fraction of the stroma that is lymphocytes.
        mitoses_per_mm2: The density of mitoses in the tumour.
        size_um: The side of the square image in micrometres.
        mpp: The resolution in microns per pixel.
    """
    random, side = np.random.default_rng(seed), round(size_um / mpp)
    classes = _draw_class_layout(random, size_um, inflamed)
    classes = np.asarray(cv2.resize(classes, (side, side), interpolation=cv2.INTER_NEAREST_EXACT), np.uint8)
    tint = random.normal(0, 5, 3)
    fill_colours = [np.add(colour, tint if fill_class else 0) for fill_class, colour in _FILL_COLOURS.items()]
    image = np.array(fill_colours, np.uint8).take(classes, 0)

    def sample_points(tissue: Tissue, per_mm2: float) -> Points:
        points = random.uniform(0, side, (round(per_mm2 * (size_um / 1000) ** 2), 2))
        return np.asarray(points[classes[points[:, 1].astype(int), points[:, 0].astype(int)] == tissue])

    def draw_ellipses(points: Points, um: tuple[float, float], colour: Colour) -> None:
        axes = 2 * random.uniform(0.8, 1.2, (len(points), 2)) * um / mpp
        shades, angles = (
            colour + tint + random.normal(0, 9, (len(points), 1)),
            random.uniform(0, 180, len(points)),
        )
        for *oval, shade in zip(
            points.tolist(), axes.tolist(), angles.tolist(), shades.tolist(), strict=True
        ):
            cv2.ellipse(image, tuple(oval), shade, cv2.FILLED)

    for tissue, per_mm2, um, colour in _OVALS:
        draw_ellipses(sample_points(tissue, per_mm2), um, colour)
    cells = sample_points(Tissue.TUMOUR, 2 * mitoses_per_mm2)
    near = np.linalg.norm(cells[:, None] - cells, axis=2) < _MIN_SEPARATION_UM / mpp
    cells = cells[~np.tril(near, -1).any(1)]
    mitoses, hard_negatives = cells[::2], cells[1::2]
    draw_ellipses(cells, (8, 7.5), (218, 165, 205))
    draw_ellipses(hard_negatives, (3.6, 3.6), _CHROMATIN)
    draw_ellipses(
        mitoses.repeat(9, 0) + random.normal(0, 1.4 / mpp, (9 * len(mitoses), 2)), (3.2, 0.6), _CHROMATIN
    )
    noise = random.integers(0, 7, image.shape, np.uint8)
    image = np.asarray(cv2.subtract(cv2.GaussianBlur(image, (0, 0), 0.25 / mpp), noise), np.uint8)
    return Biopsy(image, mpp, classes, mitoses, hard_negatives)


def _draw_class_layout(random: np.random.Generator, size_um: float, inflamed: float) -> Classes:
    side = round(size_um / _COARSE_UM)
    y, x = np.mgrid[:side, :side] / side

    def sample_smooth_noise(count: int) -> NDArray[np.float64]:
        coarse = random.normal(0, 1, (count, count))
        return np.asarray(cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC), np.float64)

    def sample_blob(centre_x: float, centre_y: float, radius: float) -> NDArray[np.bool_]:
        return np.asarray(np.hypot(x - centre_x, y - centre_y) < radius * (1 + 0.09 * sample_smooth_noise(7)))

    classes = np.where(sample_blob(0.5, 0.5, 0.45), Tissue.STROMA, Tissue.BACKGROUND).astype(np.uint8)
    core, infiltrate = classes > 0, sample_smooth_noise(10)
    classes[core & (infiltrate < np.quantile(infiltrate[core], inflamed))] = Tissue.LYMPHOCYTES
    classes[core & sample_blob(0.2, 0.75, 0.13)] = Tissue.FAT
    classes[core & sample_blob(0.8, 0.25, 0.11)] = Tissue.REST
    classes[core & sample_blob(0.5, 0.5, 0.27)] = Tissue.TUMOUR
    classes[core & sample_blob(random.uniform(0.42, 0.58), random.uniform(0.42, 0.58), 0.07)] = (
        Tissue.NECROSIS
    )
    return classes
