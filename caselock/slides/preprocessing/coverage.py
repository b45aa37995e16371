"""Detection of tissue that the model cannot read: blurred, hidden by ink, or outside the tiles.

Such a slide is still scored, but its case goes to review, because the unread tissue may hold the tumour.
"""

from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from caselock.runtime.threads import count_cores, map_in_threads
from caselock.schemas.slides import Tiling
from caselock.slides.formats.source import Pixels
from caselock.slides.preprocessing.quality import is_blurred
from caselock.slides.preprocessing.tiles import Tiles
from caselock.slides.preprocessing.tissue import Mask, find_hidden_tissue, find_tissue

QUALITY_VERSION = 2
"""Stored with features and decisions. Version 1 checked only for ink on visible tissue."""
MAX_UNREAD_REGION_MM2 = 0.05
"""The area of a focus 0.25 mm across. A connected unread region of this size sends the case to review."""
MAX_UNREAD_FRACTION = 0.05
"""The limit for scattered unread tissue, as a fraction of all the tissue."""
_MIN_FRAGMENT_MM2 = 0.015  # about one tile
# The straight edge of a section looks like a smear, so only tiles inside the tissue are tested for one.
_MIN_TISSUE_FOR_SMEAR = 0.9
_MAX_THREADS = 4


@dataclass(frozen=True)
class Coverage:
    """How much of a slide's tissue the model reads.

    Attributes:
        scored_mm2: The tissue in tiles that are in focus.
        unread_mm2: The tissue that is blurred, outside the tiles, or taken to lie under ink.
        caution: The reason for review, if too much is unread.
    """

    scored_mm2: float
    unread_mm2: float
    caution: str | None


def measure_coverage(tiles: Tiles, tiling: Tiling) -> Coverage:
    """Decode every one of `tiles`, and measure the unread tissue against the limits of `tiling`.

    Raises:
        UnusableSlideError: If a tile is corrupt or missing.
    """
    check = CoverageCheck(tiles, tiling)
    deque(check.observe_batches(tiles.read_batches()), maxlen=0)
    return check.get_coverage()


def find_unread_tissue(tiles: Tiles, tiling: Tiling) -> str | None:
    """Return the `caution` of `measure_coverage`."""
    return measure_coverage(tiles, tiling).caution


class CoverageCheck:
    """Measures unread tissue while a slide's tiles stream to the encoder, so that each is decoded once.

    It keeps no reference to the overview, whose memory the caller can then release.

    Args:
        tiles: The slide's tile grid and tissue mask.
        tiling: `max_inked = 1` disables the ink check, and `max_blurred = 1` the focus check.
    """

    def __init__(self, tiles: Tiles, tiling: Tiling) -> None:
        mask = tiles.mask if tiling.tissue_version > 1 else find_tissue(tiles.overview, tiles.overview_mpp)
        hidden, hidden_mpp = find_hidden_tissue(tiles.overview, mask, tiles.overview_mpp)
        hidden_mm2 = _sum_by_region(hidden, hidden * (hidden_mpp / 1000) ** 2)
        visible_mm2 = int(np.count_nonzero(tiles.mask.tissue)) * (tiles.overview_mpp / 1000) ** 2
        untiled_mm2 = max(visible_mm2 - tiles.tissue_mm2, 0)
        self._mask_caution = _check_ink(hidden_mm2, tiles.tissue_mm2, tiling) or _check_untiled_tissue(
            untiled_mm2, visible_mm2
        )
        self._tiled_mm2, self._excluded_mm2 = tiles.tissue_mm2, float(hidden_mm2.sum() + untiled_mm2)
        self._checks_focus = tiling.max_blurred < 1
        self._selected, self._fractions = tiles.selected, tiles.tissue_fractions[tiles.selected]
        self._tile_mm2 = (tiles.overview_tile_px * tiles.overview_mpp / 1000) ** 2
        self._blurred: list[bool] = []

    def observe_batches(self, batches: Iterable[Pixels]) -> Generator[Pixels]:
        """Yield `batches` unchanged while testing each tile's focus. Pass all tiles, in order."""
        if not self._checks_focus:
            yield from batches
            return

        def index_batches() -> Generator[tuple[int, Pixels]]:
            start = len(self._blurred)
            for batch in batches:
                yield start, batch
                start += len(batch)

        def assess_batch(indexed_batch: tuple[int, Pixels]) -> tuple[Pixels, list[bool]]:
            start, batch = indexed_batch
            return batch, [
                bool(is_blurred(tile, self._fractions[index] >= _MIN_TISSUE_FOR_SMEAR))
                for index, tile in enumerate(batch, start)
            ]

        with closing(
            map_in_threads(assess_batch, index_batches(), min(count_cores(), _MAX_THREADS))
        ) as results:
            for batch, verdicts in results:
                self._blurred += verdicts
                yield batch

    def get_coverage(self) -> Coverage:
        """Return the result. Call it after every tile has been observed."""
        blurred_mm2, focus_caution = self._measure_blur() if self._checks_focus else (0.0, None)
        return Coverage(
            max(self._tiled_mm2 - blurred_mm2, 0),
            self._excluded_mm2 + blurred_mm2,
            self._mask_caution or focus_caution,
        )

    def _measure_blur(self) -> tuple[float, str | None]:
        tissue_mm2, blurred_mm2 = np.zeros((2, *self._selected.shape))
        tissue_mm2[self._selected] = self._fractions * self._tile_mm2
        blurred_mm2[self._selected] = tissue_mm2[self._selected] * np.array(self._blurred)
        fragment_mm2, fragment_blurred_mm2 = (
            _sum_by_region(self._selected, areas) for areas in (tissue_mm2, blurred_mm2)
        )
        total_mm2, fraction = blurred_mm2.sum(), blurred_mm2.sum() / tissue_mm2.sum()
        if (
            (_sum_by_region(blurred_mm2 > 0, blurred_mm2) >= MAX_UNREAD_REGION_MM2).any()
            or (fragment_blurred_mm2 >= np.maximum(fragment_mm2 / 2, _MIN_FRAGMENT_MM2)).any()
            or (fraction > MAX_UNREAD_FRACTION and total_mm2 >= MAX_UNREAD_REGION_MM2)
        ):
            return float(total_mm2), f"{total_mm2:.2f} mm2 of tissue ({fraction:.0%}) is out of focus"
        return float(total_mm2), None


def _check_ink(region_mm2: NDArray[np.float64], tiled_mm2: float, tiling: Tiling) -> str | None:
    if tiling.max_inked >= 1 or not region_mm2.size:
        return None
    hidden_mm2 = region_mm2.sum()
    fraction = hidden_mm2 / (hidden_mm2 + tiled_mm2)
    if region_mm2.max() >= MAX_UNREAD_REGION_MM2 or fraction > tiling.max_inked:
        return f"ink may hide {hidden_mm2:.2f} mm2 of tissue ({fraction:.0%})"
    return None


def _check_untiled_tissue(untiled_mm2: float, visible_mm2: float) -> str | None:
    if untiled_mm2 >= max(MAX_UNREAD_REGION_MM2, MAX_UNREAD_FRACTION * visible_mm2):
        return f"{untiled_mm2:.2f} mm2 of tissue ({untiled_mm2 / visible_mm2:.0%}) lies outside the tiles"
    return None


def _sum_by_region(mask: Mask, values: NDArray[np.floating]) -> NDArray[np.float64]:
    """Sum `values` over each 8-connected region of `mask`."""
    _, labels = cv2.connectedComponents(mask.astype(np.uint8))
    return np.asarray(np.bincount(labels[mask].astype(np.intp), values[mask])[1:], np.float64)
