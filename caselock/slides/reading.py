"""Reading any region of a slide at any resolution. Positions are in level-0 pixels."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

from caselock.errors import CaselockError, UnusableSlideError
from caselock.schemas.slides import LevelInfo, SlideInfo
from caselock.slides.formats.detection import open_source
from caselock.slides.formats.levels import compute_size_ratio
from caselock.slides.formats.planes import Plane
from caselock.slides.formats.resolution import COARSEST_MPP, FINEST_MPP, get_stated_resolution
from caselock.slides.formats.source import (
    MAX_REGION_PX,
    MAX_SIDE_PX,
    SEVERAL_SCANS,
    Pixels,
    Source,
    StatedResolution,
    resize_image,
)

# Scanners' "20x" runs from 0.486 to 0.505 um/px. Resampling by so little would only blur.
SCALE_TOLERANCE = 0.03


@contextmanager
def open_slide(path: Path | str, mpp: float | None = None) -> Iterator["Slide"]:
    """Open a slide as a context manager.

    Args:
        path: A slide file, a PNG or JPEG image, or the directory of a DICOM slide.
        mpp: The resolution of level 0 in um/px, overriding the file's.

    Raises:
        UnusableSlideError: If the file cannot be read or is over a limit, or `mpp` is implausible.
    """
    if mpp is not None and not FINEST_MPP <= mpp <= COARSEST_MPP:
        raise UnusableSlideError(
            f"the mpp given for the slide is not between {FINEST_MPP} and {COARSEST_MPP:g}"
        )
    with ExitStack() as stack:
        try:
            slide = Slide(open_source(Path(path), stack), mpp, Path(path))
        except (UnusableSlideError, MemoryError, ImportError):
            raise
        except Exception:  # parsers fail in many ways on damaged files, and their messages name the file
            raise UnusableSlideError("the slide file is damaged or incomplete") from None
        yield slide


class Slide:
    """An open slide, as `open_slide` gives it. `info` holds its format, size, resolution and levels."""

    def __init__(self, source: Source, mpp: float | None, path: Path | None = None) -> None:
        base = source.levels[0]
        if max(base.width, base.height) > MAX_SIDE_PX:
            raise UnusableSlideError(f"the slide is larger than the limit of {MAX_SIDE_PX:,} px a side")
        if max(level.chunk_width * level.chunk_height for level in source.levels) > MAX_REGION_PX:
            raise UnusableSlideError("the slide is stored in pieces too large to read; save it with tiles")
        self._source, self.path = source, path
        resolution = StatedResolution("the user", mpp, mpp) if mpp else None
        with suppress(UnusableSlideError):
            resolution = resolution or get_stated_resolution(source)
        self.info = SlideInfo(
            format=source.format,
            reader=source.reader,
            width=base.width,
            height=base.height,
            mpp=(resolution.mpp_x + resolution.mpp_y) / 2 if resolution else None,
            mpp_source=resolution.source if resolution else None,
            magnification=source.magnification,
            levels=tuple(
                LevelInfo(
                    width=level.width,
                    height=level.height,
                    downsample=level.downsample or compute_size_ratio(level, base),
                )
                for level in source.levels
            ),
            data_note=source.data_note,
        )
        planes = [
            Plane(level, 1, info.downsample)
            for level, info in zip(source.levels, self.info.levels, strict=True)
        ]
        for finer, coarser in pairwise(planes):
            if coarser.level.may_be_another_scan and not coarser.is_reduction_of(finer):
                raise UnusableSlideError(SEVERAL_SCANS)

    @property
    def mpp(self) -> float:
        """The resolution of level 0 in um/px. Raises `UnusableSlideError` if it is not known."""
        return self.info.mpp or get_stated_resolution(self._source).mpp_x

    @property
    def bounds_offset_px(self) -> tuple[int, int]:
        """The x and y of the scanned area's corner in level-0 pixels, or (0, 0) if the file states no bounds.

        QuPath measures positions from this corner. Add it to them to get level-0 positions.
        """
        return self._source.bounds_offset_px

    def read(self, x: int, y: int, width: int, height: int, mpp: float) -> Pixels:
        """Return a region as bytes of shape [height, width, RGB]. Anything outside the slide is white.

        Args:
            x: The left edge, in level-0 pixels.
            y: The top edge, in level-0 pixels.
            width: The result's width, in pixels.
            height: The result's height, in pixels.
            mpp: The result's resolution, in um/px.

        Raises:
            UnusableSlideError: If the slide's resolution is unknown, or the region is corrupt or too large.
        """
        return self.read_scaled(x, y, width, height, mpp / self.mpp)

    def read_scaled(self, x: int, y: int, width: int, height: int, downsample: float) -> Pixels:
        """Read a region as `read` does, with each pixel spanning `downsample` pixels of level 0."""
        if min(width, height, downsample) <= 0:
            raise CaselockError(
                f"width, height and downsample must be positive, not {width}, {height} and {downsample}."
            )
        plane = self.select_plane(downsample)
        plane_width, plane_height = (
            max(round(side * downsample / plane.downsample), 1) for side in (width, height)
        )
        if max(plane_width * plane_height, width * height) > MAX_REGION_PX:
            raise UnusableSlideError(f"more than the limit of {MAX_REGION_PX:,} px would be read at once")
        region = plane.read_region(
            round(x / plane.downsample), round(y / plane.downsample), plane_width, plane_height
        )
        return resize_image(region, width, height)

    def read_thumbnail(self, max_px: int = 1024) -> Pixels:
        """Return the whole slide, at most `max_px` a side. This needs no resolution."""
        downsample = max(self.info.width / max_px, self.info.height / max_px, 1)
        width, height = (max(round(side / downsample), 1) for side in (self.info.width, self.info.height))
        return self.read_scaled(0, 0, width, height, downsample)

    def select_plane(self, downsample: float) -> Plane:
        """Return the plane that is cheapest to decode and loses no detail at `downsample`."""
        limit = downsample * (1 + SCALE_TOLERANCE)
        index = max(
            (index for index, level_info in enumerate(self.info.levels) if level_info.downsample <= limit),
            default=0,
        )
        level, level_downsample = self._source.levels[index], self.info.levels[index].downsample
        max_shrink = 2 ** max(math.floor(math.log2(limit / level_downsample)), 0)
        shrink = math.gcd(max_shrink, level.chunk_width, level.chunk_height)
        return Plane(level, shrink, level_downsample * shrink)
