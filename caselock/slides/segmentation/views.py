"""Resample a slide, and its mask, to a network's resolution."""

import math
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from caselock.errors import UnusableSlideError
from caselock.slides.biomarkers.bitmaps import Box
from caselock.slides.biomarkers.classes import Classes
from caselock.slides.biomarkers.masks import Mask
from caselock.slides.formats.planes import Plane
from caselock.slides.formats.source import Pixels
from caselock.slides.reading import SCALE_TOLERANCE, Slide
from caselock.slides.segmentation.network import STRIDE

_MAX_ENLARGEMENT = 2.4  # any scanner's 20x, to 40x


@dataclass(frozen=True)
class View:
    """A resampled slide. `STRIDE` pixels span exactly `cell` of the plane's, which aligns all windows."""

    plane: Plane
    cell: int
    mpp: float
    """The actual resolution, within 3% of the requested one."""
    width: int
    height: int

    @classmethod
    def from_slide(cls, slide: Slide, mpp: float, checked_plane: Plane | None = None) -> Self:
        """Resample `slide` to `mpp`. `checked_plane` detects missing tiles that would hold tissue.

        Raises:
            UnusableSlideError: If the slide would have to be enlarged by more than `_MAX_ENLARGEMENT`.
        """
        if slide.mpp > mpp * _MAX_ENLARGEMENT:
            raise UnusableSlideError(
                f"the slide's {slide.mpp:.3g} um/px is too coarse for a model at {mpp:g}"
            )
        plane = replace(
            slide.select_plane(mpp / slide.mpp),
            has_tissue=checked_plane.has_tissue if checked_plane else None,
        )
        rescale = mpp / slide.mpp / plane.downsample
        cell = STRIDE if abs(rescale - 1) <= SCALE_TOLERANCE else round(STRIDE * rescale)
        downsample = plane.downsample * cell / STRIDE
        width, height = (math.ceil(side / downsample) for side in (slide.info.width, slide.info.height))
        return cls(plane, cell, slide.mpp * downsample, width, height)

    def read_pixels(self, box: Box) -> Pixels:
        """Return the RGB pixels of `box`. Enlargement is bilinear, as in the paper."""
        region = self.plane.read_region(*(round(coordinate * self.cell / STRIDE) for coordinate in box))
        method = cv2.INTER_AREA if self.cell > STRIDE else cv2.INTER_LINEAR
        return np.asarray(cv2.resize(region, (box.width, box.height), interpolation=method), np.uint8)

    def sample_mask(self, mask: Mask, box: Box) -> Classes:
        """Return the class of `mask` at the centre of every pixel of `box`."""
        columns, rows = (
            np.floor((start + np.arange(length) + 0.5) * self.mpp / mask.mpp).astype(np.int64)
            for start, length in ((box.x, box.width), (box.y, box.height))
        )
        x, y = int(columns[0]), int(rows[0])
        classes = mask.read_classes(Box(x, y, int(columns[-1]) + 1 - x, int(rows[-1]) + 1 - y))
        if not classes.any():
            return np.zeros((box.height, box.width), np.uint8)
        return classes.take(rows - y, 0).take(columns - x, 1)
