"""Quality checks that decide whether a slide can be scored: tissue area, stain and focus."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from caselock.errors import UnusableSlideError
from caselock.schemas.slides import Tiling
from caselock.slides.formats.source import Pixels
from caselock.slides.preprocessing.tiles import Tiles
from caselock.slides.preprocessing.tissue import measure_inked_fraction

_MIN_H_AND_E = 0.5
_MIN_TISSUE_MM2 = 0.03  # about two tiles; less is dust
_INITIAL_SAMPLE_SIZE, _FULL_SAMPLE_SIZE, _MAX_MISS_PROBABILITY = 32, 256, 0.001
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # a stride that never aligns with the tile grid
_MIN_CONTRAST, _MAX_STAINED_GREEN = 1.0, 210
# Sharp scans score 0.5 to 1.4, and the same scans 0.2 after a Gaussian blur of 3 px.
_MIN_SHARPNESS = 0.3
# Sharp scans score over 0.4 in their worst direction, and under 0.36 along a smear of 15 px. Isotropic blur
# is left to _MIN_SHARPNESS.
_MIN_DIRECTIONAL_SHARPNESS, _MIN_WORST_TO_BEST = 0.36, 0.6
# A floor on each direction's coarse detail, relative to the mean, since a long smear removes that too.
_MIN_COARSE_DETAIL_FRACTION = 0.7
_COS, _SIN = np.cos(np.arange(8) * np.pi / 8), np.sin(np.arange(8) * np.pi / 8)
_DIRECTION_WEIGHTS = np.stack([_COS**2, 2 * _COS * _SIN, _SIN**2], axis=1, dtype=np.float32)


def check_quality(tiles: Tiles, tiling: Tiling) -> None:
    """Check the tissue area, the stain and a sample of `tiles` for focus.

    Raises:
        UnusableSlideError: If the slide has no tissue, is not H&E, or exceeds `tiling.max_blurred`.
    """
    mask = tiles.mask
    if mask.dark_field:
        raise UnusableSlideError("not an H&E slide: its background is dark, as in fluorescence")
    if tiles.tissue_mm2 < _MIN_TISSUE_MM2:
        if mask.ink.any() and np.ptp(tiles.overview, axis=2).max() <= 1:
            raise UnusableSlideError("not an H&E slide: the image has no colour")
        raise UnusableSlideError("no stained tissue was found" + (", only ink" if mask.ink.any() else ""))
    if mask.h_and_e_fraction < _MIN_H_AND_E:
        raise UnusableSlideError(
            f"not an H&E slide: only {mask.h_and_e_fraction:.0%} of the stain has its colours"
        )
    if (
        tiling.max_blurred < 1
        and (blurred := _estimate_blurred_fraction(tiles, tiling.max_blurred)) > tiling.max_blurred
    ):
        raise UnusableSlideError(f"the slide is blurred: {blurred:.0%} of the tissue is out of focus")


def get_ink_caution(tiles: Tiles, tiling: Tiling) -> str | None:
    """Return a reason for review if ink across the visible tissue exceeds `tiling.max_inked`, or None."""
    hidden_fraction = measure_inked_fraction(tiles.mask, tiles.overview_mpp)
    return (
        f"ink hides about {hidden_fraction:.0%} of the tissue" if hidden_fraction > tiling.max_inked else None
    )


def _estimate_blurred_fraction(tiles: Tiles, max_fraction: float) -> float:
    """Sample evenly over the tissue, and stop after the initial sample if all its tiles are sharp."""
    indices = (np.arange(_FULL_SAMPLE_SIZE) * _GOLDEN_RATIO % 1 * len(tiles)).astype(np.int64)
    for sample in (indices[:_INITIAL_SAMPLE_SIZE], indices):
        verdicts = [is_blurred(tile) for batch in tiles.read_batches(4, np.unique(sample)) for tile in batch]
        blurred = [verdict for verdict in verdicts if verdict is not None]
        if not any(blurred) and (1 - max_fraction) ** len(blurred) < _MAX_MISS_PROBABILITY:
            break
    return float(np.mean(blurred)) if blurred else 1.0


def is_blurred(tile: Pixels, check_smear: bool = True) -> bool | None:
    """Test a tile's focus by its ratio of fine to coarse detail, which does not depend on stain intensity.

    Args:
        tile: Bytes of shape [y, x, RGB].
        check_smear: Whether blur in a single direction counts too.

    Returns:
        None for bare glass. A stained tile without any detail is blurred.
    """
    fine = cv2.pyrDown(cv2.extractChannel(tile, 1).astype(np.float32))  # both stains absorb green
    coarse = cv2.pyrDown(cv2.pyrDown(fine))
    fine_detail, coarse_detail = (
        cv2.norm(cv2.Laplacian(image, cv2.CV_32F), cv2.NORM_L1) / image.size for image in (fine, coarse)
    )
    if coarse_detail < _MIN_CONTRAST:
        return True if coarse.mean() < _MAX_STAINED_GREEN else None
    if fine_detail / coarse_detail < _MIN_SHARPNESS or not check_smear:
        return fine_detail / coarse_detail < _MIN_SHARPNESS
    # Along fibres both fine and coarse detail are low, whereas a smear removes fine detail first.
    coarse_directional = _measure_directional_detail(coarse)
    directional_sharpness = _measure_directional_detail(fine) / np.maximum(
        coarse_directional, _MIN_COARSE_DETAIL_FRACTION * coarse_directional.mean()
    )
    return bool(
        directional_sharpness.min()
        < min(_MIN_DIRECTIONAL_SHARPNESS, _MIN_WORST_TO_BEST * directional_sharpness.max())
    )


def _measure_directional_detail(image: NDArray[Any]) -> NDArray[np.float32]:
    """Return the RMS second derivative in each of eight directions, which a few sharp nuclei can raise."""
    derivatives = np.stack(
        [cv2.Sobel(image, cv2.CV_32F, 2 - y_order, y_order).ravel() for y_order in range(3)]
    )
    # einsum avoids the cost of BLAS threads on so small a product.
    moments = np.einsum("ik,jk->ij", derivatives, derivatives) / image.size
    return np.asarray(np.sqrt(((_DIRECTION_WEIGHTS @ moments) * _DIRECTION_WEIGHTS).sum(1).clip(0)))
