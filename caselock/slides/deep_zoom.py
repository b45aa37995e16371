"""A slide as a pyramid of JPEG tiles for a browser. Tiles hold the scan's pixels, and no label or metadata.

Level `max_level` is the full resolution, and each level below it is half the size, down to level 0, which is
one tile. A stored JPEG tile is passed through without recompression wherever it fills a tile exactly.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import simplejpeg

from caselock.errors import UnusableSlideError
from caselock.slides.formats.planes import Plane
from caselock.slides.formats.source import WHITE, Pixels, resize_image, shrink_image
from caselock.slides.reading import Slide, open_slide

JPEG_QUALITY = 90
_DEFAULT_TILE_PX, _MIN_TILE_PX, _MAX_TILE_PX = 256, 128, 1024
# A tile that spans more stored pixels a side than this many tiles is composed from the next level's tiles.
_MAX_DIRECT_REDUCTION = 4
_CACHE_BYTES = 256 << 20
_MAX_OPEN_SLIDES = 64  # a reader study needs the current and the next slide of each reader
_MAX_OPEN_IMAGE_PX = 200_000_000  # an open PNG or JPEG file holds all its pixels


@dataclass(frozen=True)
class PyramidInfo:
    """What a viewer needs to know of a slide. It identifies neither the file nor the patient.

    Attributes:
        width: The width at full resolution, in pixels.
        height: The height, in pixels.
        tile_px: The side of a tile. Those at the right and bottom edges are smaller.
        max_level: The level of the full resolution.
        mpp: The full resolution in um/px, if known.
        magnification: The power of the scanner's objective, if stated.
        bounds_offset_px: The corner from which GeoJSON positions are counted.
        data_note: How a generated slide was made.
    """

    width: int
    height: int
    tile_px: int
    max_level: int
    mpp: float | None
    magnification: float | None
    bounds_offset_px: tuple[int, int]
    data_note: str | None


class _PixelCache:
    """A least-recently-used cache of at most `_CACHE_BYTES`, or of one array that is larger."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Pixels] = OrderedDict()
        self._size_bytes = 0
        self._lock = threading.Lock()

    def get_or_compute(self, key: Hashable, compute: Callable[[], Pixels | None]) -> Pixels | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        if (pixels := compute()) is None:
            return None
        with self._lock:
            if key not in self._entries:
                while self._entries and self._size_bytes + pixels.nbytes > _CACHE_BYTES:
                    self._size_bytes -= self._entries.popitem(last=False)[1].nbytes
                self._entries[key] = pixels
                self._size_bytes += pixels.nbytes
        return pixels


# One cache for all slides, so that memory does not grow with the number that are open.
_pixel_cache = _PixelCache()


class TilePyramid:
    """The tiles of the open `slide`. An instance is for one thread at a time."""

    def __init__(self, slide: Slide) -> None:
        self._slide, base = slide, slide.select_plane(1).level
        is_usable = base.chunk_width == base.chunk_height and _MIN_TILE_PX <= base.chunk_width <= _MAX_TILE_PX
        tile_px = base.chunk_width if is_usable else _DEFAULT_TILE_PX
        self.info = PyramidInfo(
            base.width,
            base.height,
            tile_px,
            max(math.ceil(math.log2(max(base.width, base.height) / tile_px)), 0),
            slide.info.mpp,
            slide.info.magnification,
            slide.bounds_offset_px,
            slide.info.data_note,
        )
        is_one_chunk = base.chunk_width >= base.width and base.chunk_height >= base.height
        self.resident_px = base.width * base.height if is_one_chunk else 0
        self._chunks_key, self._composed_tiles_key = object(), object()

    def read_tile(self, level: int, column: int, row: int) -> bytes | None:
        """Return the tile at `column` and `row` of `level` as a JPEG file, or None if there is no such tile.

        Raises:
            UnusableSlideError: If its stored data is corrupt.
        """
        if not 0 <= level <= self.info.max_level or min(column, row) < 0:
            return None
        downsample, tile_px = 2 ** (self.info.max_level - level), self.info.tile_px
        if min(self._compute_tile_size(downsample, column, row)) <= 0:
            return None
        plane = self._slide.select_plane(downsample)
        stored = plane.level
        if (
            stored.read_jpeg
            and (plane.downsample, plane.shrink) == (downsample, 1)
            and stored.chunk_width == stored.chunk_height == tile_px
            and (column + 1) * tile_px <= stored.width  # edge chunks are padded, often with black
            and (row + 1) * tile_px <= stored.height
            and (file := stored.read_jpeg(column, row))
        ):
            return file
        pixels = np.ascontiguousarray(self._read_pixels(downsample, column, row))
        return bytes(simplejpeg.encode_jpeg(pixels, JPEG_QUALITY, colorsubsampling="422"))

    def _compute_tile_size(self, downsample: int, column: int, row: int) -> tuple[int, int]:
        info = self.info
        return (
            min(math.ceil(info.width / downsample) - column * info.tile_px, info.tile_px),
            min(math.ceil(info.height / downsample) - row * info.tile_px, info.tile_px),
        )

    def _read_pixels(self, downsample: int, column: int, row: int) -> Pixels:
        plane = self._slide.select_plane(downsample)
        if downsample * plane.shrink / plane.downsample > _MAX_DIRECT_REDUCTION:
            pixels = _pixel_cache.get_or_compute(
                (self._composed_tiles_key, downsample, column, row),
                lambda: self._compose_tile(downsample, column, row),
            )
            assert pixels is not None
            return pixels
        width, height = self._compute_tile_size(downsample, column, row)
        scale, tile_px = downsample / plane.downsample, self.info.tile_px
        left, top = round(column * tile_px * scale), round(row * tile_px * scale)
        # A level's size may be rounded down, and the missing pixel would show as a white line.
        right = min(round((column * tile_px + width) * scale), plane.level.width // plane.shrink)
        bottom = min(round((row * tile_px + height) * scale), plane.level.height // plane.shrink)
        left, top = max(min(left, right - 1), 0), max(min(top, bottom - 1), 0)
        region = self._cache_chunks(plane).read_region(left, top, max(right - left, 1), max(bottom - top, 1))
        return resize_image(region, width, height)

    def _compose_tile(self, downsample: int, column: int, row: int) -> Pixels:
        """Reduce four tiles of the next level, so that a slide without a pyramid is decoded only once."""
        tile_px = self.info.tile_px
        canvas = np.full((2 * tile_px, 2 * tile_px, 3), WHITE, np.uint8)
        width = height = 0
        for y, x in product((0, 1), repeat=2):
            child = downsample // 2, 2 * column + x, 2 * row + y
            if min(self._compute_tile_size(*child)) > 0:
                pixels = self._read_pixels(*child)
                height, width = y * tile_px + pixels.shape[0], x * tile_px + pixels.shape[1]
                canvas[y * tile_px : height, x * tile_px : width] = pixels
        return shrink_image(canvas[:height, :width], 2)

    def _cache_chunks(self, plane: Plane) -> Plane:
        """Return `plane` with a cache if its chunks, such as strips, are shared between tiles."""
        level, tile_px = plane.level, self.info.tile_px
        if level.chunk_width == level.chunk_height == tile_px and math.log2(plane.downsample).is_integer():
            return plane

        def decode_chunk(column: int, row: int, shrink: int) -> Pixels | None:
            key = self._chunks_key, level.width, column, row, shrink
            return _pixel_cache.get_or_compute(key, lambda: level.decode(column, row, shrink))

        return replace(plane, level=replace(level, decode=decode_chunk))


_open_pyramids: OrderedDict[tuple[Path, float | None, str], tuple[TilePyramid, ExitStack]] = OrderedDict()


def read_pyramid_info(path: Path, mpp: float | None, version: str) -> PyramidInfo:
    """Return the geometry of a slide, which then stays open. Call it through `call_isolated`.

    Args:
        path: The slide.
        mpp: Its resolution in um/px, overriding the file's.
        version: Any text that changes when the file does.

    Raises:
        UnusableSlideError: If the slide cannot be read.
    """
    return _open_pyramid(path, mpp, version).info


def read_pyramid_tile(
    path: Path, mpp: float | None, version: str, level: int, column: int, row: int
) -> bytes | None:
    """Return `TilePyramid.read_tile(level, column, row)` of a slide, opened as by `read_pyramid_info`."""
    pyramid = _open_pyramid(path, mpp, version)
    try:
        return pyramid.read_tile(level, column, row)
    except UnusableSlideError:  # after one corrupt tile, an OpenSlide handle fails on good tiles too
        _open_pyramids.pop((path, mpp, version))[1].close()
        raise


def _open_pyramid(path: Path, mpp: float | None, version: str) -> TilePyramid:
    key = path, mpp, version
    if key not in _open_pyramids:
        with ExitStack() as stack:
            _open_pyramids[key] = TilePyramid(stack.enter_context(open_slide(path, mpp))), stack.pop_all()
        while len(_open_pyramids) > 1 and _exceeds_open_limits():
            _open_pyramids.popitem(last=False)[1][1].close()
    _open_pyramids.move_to_end(key)
    return _open_pyramids[key][0]


def _exceeds_open_limits() -> bool:
    resident_px = sum(pyramid.resident_px for pyramid, _ in _open_pyramids.values())
    return len(_open_pyramids) > _MAX_OPEN_SLIDES or resident_px > _MAX_OPEN_IMAGE_PX
