"""A reference implementation of the biomarkers on an in-memory image, using SciPy or OpenCV."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.bool_]
Dilate = Callable[[Pixels, float], Pixels]


def dilate_by_distance(pixels: Pixels, radius: float) -> Pixels:
    """Dilate `pixels` by `radius` pixels with SciPy's distance transform."""
    from scipy import ndimage

    return np.asarray(ndimage.distance_transform_edt(~pixels) <= radius + 1e-9) if pixels.any() else pixels


def dilate_by_opencv_distance(pixels: Pixels, radius: float) -> Pixels:
    """Dilate `pixels` by `radius` pixels with OpenCV's distance transform."""
    distance = cv2.distanceTransform((~pixels).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return np.asarray(distance <= radius + 1e-4)


def dilate_by_kernel(pixels: Pixels, radius: float) -> Pixels:
    """Dilate `pixels` by `radius` pixels with an OpenCV disk kernel."""
    y, x = np.ogrid[-int(radius) : int(radius) + 1, -int(radius) : int(radius) + 1]
    disk = (x**2 + y**2 <= radius**2).astype(np.uint8)
    return np.asarray(cv2.dilate(pixels.view(np.uint8), disk)).view(bool)


def compute_reference(
    mask: NDArray[Any], mpp: float, mitoses: NDArray[Any] | None = None, dilate: Dilate = dilate_by_distance
) -> dict[str, float | None]:
    """Return the four biomarkers of `mask`, at `mpp` microns per pixel, under the paper's definitions."""
    tumour = mask == 1
    cores = np.asarray(cv2.connectedComponents((mask > 0).view(np.uint8))[1], np.int32)
    counted = (np.bincount(cores[tumour], minlength=int(cores.max()) + 1) > 0)[cores]
    stroma, lymphocytes = counted & (mask == 2), counted & (mask == 3)
    _, regions, sizes, _ = cv2.connectedComponentsWithStats(tumour.view(np.uint8))
    large = tumour & (sizes[:, cv2.CC_STAT_AREA] * mpp**2 >= 1e5)[regions]
    bulk = dilate(~dilate(~dilate(large, 100 / mpp), 100 / mpp), 50 / mpp)

    def compute_ratio(numerator: Any, denominator: Any) -> float | None:
        return float(numerator / denominator) if denominator else None

    mtr = None
    if mitoses is not None:
        x, y = mitoses.astype(int).T
        mtr = compute_ratio((~dilate(~tumour, 20 / mpp))[y, x].sum(), tumour.sum() * mpp**2 / 1e6)
    return {
        "ctils": compute_ratio((lymphocytes & bulk).sum(), ((lymphocytes | stroma) & bulk).sum()),
        "ltr": compute_ratio(lymphocytes.sum(), (lymphocytes | tumour).sum()),
        "itr": compute_ratio((tumour & dilate(lymphocytes, 80 / mpp)).sum(), tumour.sum()),
        "mtr": mtr,
    }
