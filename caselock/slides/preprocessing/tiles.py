"""Tiling: a grid with a fixed tile size in micrometres, of which the tiles with tissue are selected."""

import math
from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from caselock.errors import UnusableSlideError
from caselock.schemas.slides import Tiling
from caselock.slides.formats.planes import Plane
from caselock.slides.formats.source import Pixels
from caselock.slides.preprocessing.tissue import Mask, TissueMask, find_tissue
from caselock.slides.reading import SCALE_TOLERANCE, Slide

OVERVIEW_MPP = 8
_MAX_ENLARGEMENT = 1.5
_MAX_STAINED_GREEN = 230
_MAX_OVERVIEW_PX = 100_000_000  # 64 square centimetres at 8 um/px


@dataclass(frozen=True)
class Tiles:
    """A slide's selected tiles in row-major order. Each is `side` pixels of `plane`, resized to `tile_px`."""

    plane: Plane
    side: int
    tile_px: int
    selected: Mask  # [rows, columns] of the grid
    tissue_mm2: float  # within the tiles
    overview: Pixels
    overview_tile_px: int  # a tile's side in the overview
    overview_mpp: float
    mask: TissueMask
    tissue_fractions: NDArray[np.float64]  # [rows, columns] of the grid

    def __len__(self) -> int:
        return int(self.selected.sum())

    @property
    def corners(self) -> NDArray[np.int64]:
        """The x and y of each tile's top left corner, in the plane's pixels."""
        return np.argwhere(self.selected)[:, ::-1] * self.side

    @property
    def coords(self) -> NDArray[np.int64]:
        """The x and y of each top left corner, in level-0 pixels."""
        return np.asarray(np.rint(self.corners * self.plane.downsample), np.int64)

    @property
    def size_level0(self) -> int:
        """A tile's side, in level-0 pixels."""
        return round(self.side * self.plane.downsample)

    def read_batches(
        self, batch_size: int = 16, indices: slice | NDArray[np.int64] = slice(None)
    ) -> Generator[Pixels]:
        """Yield the tiles at `indices` in [batch_size, y, x, RGB] batches, decoding ahead in threads."""
        return self.plane.read_tiles(self.corners[indices].tolist(), self.side, self.tile_px, batch_size)


def find_tiles(slide: Slide, tiling: Tiling) -> Tiles:
    """Find the tissue of `slide` in an overview, and select the tiles of `tiling` that hold enough of it.

    Raises:
        UnusableSlideError: If the resolution is unknown or too coarse, or the slide is too large or corrupt.
    """
    downsample = tiling.mpp / slide.mpp
    if downsample * _MAX_ENLARGEMENT < 1:
        raise UnusableSlideError(
            f"the slide's {slide.mpp:.3g} um/px is too coarse for tiles at {tiling.mpp:g}"
        )
    plane = slide.select_plane(downsample)
    rescale = downsample / plane.downsample
    side = tiling.tile_px if abs(rescale - 1) <= SCALE_TOLERANCE else round(tiling.tile_px * rescale)
    side_level0 = side * plane.downsample
    columns, rows = math.ceil(slide.info.width / side_level0), math.ceil(slide.info.height / side_level0)
    cell_px = max(round(tiling.tile_px * tiling.mpp / OVERVIEW_MPP), 1)
    if columns * rows * cell_px**2 > _MAX_OVERVIEW_PX:
        raise UnusableSlideError("the slide's area is over the limit of 64 square centimetres")
    width, height = (
        max(int(side * cell_px / side_level0), 1) for side in (slide.info.width, slide.info.height)
    )
    overview = slide.read_scaled(0, 0, width, height, side_level0 / cell_px)
    overview_mpp = slide.mpp * side_level0 / cell_px
    mask = find_tissue(overview, overview_mpp, tiling.tissue_version)

    def compute_tile_fractions(pixels: Mask) -> NDArray[np.float64]:
        padded = np.pad(pixels, ((0, rows * cell_px - height), (0, columns * cell_px - width)))
        return np.asarray(
            padded.reshape(rows, cell_px, -1).sum(1).reshape(rows, columns, cell_px).sum(2) / cell_px**2
        )

    tissue = compute_tile_fractions(mask.tissue)
    selected = (tissue >= tiling.min_tissue) & (tissue >= compute_tile_fractions(mask.ink))
    tissue_mm2 = float(tissue[selected].sum() * (side_level0 * slide.mpp / 1000) ** 2)

    stained = mask.tissue & (overview[..., 1] < _MAX_STAINED_GREEN)

    def has_tissue(*box: float) -> bool:
        x, y, box_width, box_height = (round(length * cell_px / side_level0) for length in box)
        return bool(stained[y : y + box_height, x : x + box_width].sum() > 0.25 * box_width * box_height)

    checked_plane = replace(plane, has_tissue=has_tissue)
    return Tiles(
        checked_plane,
        side,
        tiling.tile_px,
        selected,
        tissue_mm2,
        overview,
        cell_px,
        overview_mpp,
        mask,
        tissue,
    )
