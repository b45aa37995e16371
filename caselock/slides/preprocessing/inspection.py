"""Inspection of a slide without an encoder: its metadata, its tissue mask and any reason for review."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from caselock.errors import UnusableSlideError
from caselock.runtime.atomic_files import atomic_write
from caselock.schemas.slides import SlideInfo, Tiling
from caselock.slides.formats.source import MAX_REGION_PX, WHITE, Pixels, resize_image
from caselock.slides.preprocessing.coverage import measure_coverage
from caselock.slides.preprocessing.quality import check_quality, get_ink_caution
from caselock.slides.preprocessing.tiles import OVERVIEW_MPP, Tiles, find_tiles
from caselock.slides.preprocessing.tissue import TissueMask, find_tissue
from caselock.slides.reading import open_slide

_PANEL_PX = 800
_TISSUE, _INK, _GRID = (0, 114, 178), (230, 159, 0), (0, 0, 0)


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect_slide`. A field that could not be determined is None."""

    info: SlideInfo | None = None
    review_reason: str | None = None
    tiles: int | None = None
    tile_size_level0: int | None = None
    tissue_mm2: float | None = None
    ink_mm2: float | None = None
    picture: Pixels | None = None
    caution: str | None = None
    scored_fraction: float | None = None
    """The fraction of the tissue that lies in tiles, in focus and not under ink."""

    def save_picture(self, path: Path) -> None:
        """Write `picture` to `path` as a PNG, atomically."""
        assert self.picture is not None
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(cv2.imencode(".png", self.picture[..., ::-1])[1].tobytes())


def inspect_slide(path: Path | str, tiling: Tiling, mpp: float | None = None) -> Inspection:
    """Decode every tissue tile of a slide, and return the verdict that embedding would reach.

    Args:
        path: A slide file, or the directory of a DICOM slide.
        tiling: The tile grid and quality limits.
        mpp: The scan's resolution in um/px, overriding the file's.
    """
    info = tiles = picture = reason = caution = scored_fraction = None
    try:
        with open_slide(path, mpp) as slide:
            info = slide.info
            try:
                tiles = find_tiles(slide, tiling)
            except UnusableSlideError:
                if info.levels[-1].width * info.levels[-1].height <= MAX_REGION_PX:
                    thumbnail = slide.read_thumbnail(_PANEL_PX)
                    picture = _draw_mask_overlay(
                        thumbnail, find_tissue(thumbnail, OVERVIEW_MPP), None, info.data_note
                    )
                raise
            image = (
                tiles.overview if max(tiles.overview.shape) >= _PANEL_PX else slide.read_thumbnail(_PANEL_PX)
            )
            picture = _draw_mask_overlay(image, tiles.mask, tiles, info.data_note)
            check_quality(tiles, tiling)
            coverage = measure_coverage(tiles, tiling)
            caution = coverage.caution
            scored_fraction = round(coverage.scored_mm2 / (coverage.scored_mm2 + coverage.unread_mm2), 4)
    except UnusableSlideError as error:
        reason = str(error)
    if tiles is None:
        return Inspection(info, reason, picture=picture)
    ink_mm2 = float(tiles.mask.ink.sum() * (tiles.overview_mpp / 1000) ** 2)
    return Inspection(
        info,
        reason,
        len(tiles),
        tiles.size_level0,
        tiles.tissue_mm2,
        ink_mm2,
        picture,
        get_ink_caution(tiles, tiling) or caution,
        scored_fraction,
    )


def _draw_mask_overlay(image: Pixels, mask: TissueMask, tiles: Tiles | None, note: str | None) -> Pixels:
    """Draw the slide beside its tissue (blue), its ink (orange) and the outline of its tiles."""
    scale = _PANEL_PX / max(image.shape[:2])
    height, width = (max(round(side * scale), 1) for side in image.shape[:2])
    mask_colours = np.full((*mask.tissue.shape, 3), WHITE, np.uint8)
    mask_colours[mask.tissue], mask_colours[mask.ink] = _TISSUE, _INK
    slide = resize_image(image, width, height)
    overlay = cv2.addWeighted(slide, 0.3, resize_image(mask_colours, width, height), 0.7, 0)
    if tiles is not None:
        cells = tiles.selected.repeat(tiles.overview_tile_px, 0).repeat(tiles.overview_tile_px, 1)[
            : len(mask_colours), : mask_colours.shape[1]
        ]
        tile_mask = cv2.resize(cells.astype(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        cv2.drawContours(
            overlay, cv2.findContours(tile_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], -1, _GRID
        )
    panels = np.hstack([slide, overlay])
    caption = np.full((28, panels.shape[1], 3), WHITE, np.uint8)
    legend = "Blue: tissue. Orange: ink. Outline: tiles." + (f"  [{note}]" if note else "")
    cv2.putText(caption, legend, (8, 19), cv2.FONT_HERSHEY_SIMPLEX, 0.55, _GRID, 1, cv2.LINE_AA)
    return np.vstack([panels, caption])
