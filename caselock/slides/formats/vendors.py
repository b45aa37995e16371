"""Vendor formats that are read through OpenSlide."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import openslide

from caselock.slides.formats.resolution import parse_positive_number
from caselock.slides.formats.source import (
    Level,
    Pixels,
    Source,
    StatedResolution,
    composite_on_white,
    shrink_image,
)

_CHUNK_PX = 256
# NDPI stores rows of 8 x 4,096 px, so one row of tiles across a slide overflows the default 32 MB.
_CACHE_BYTES = 256 * 2**20


@contextmanager
def open_with_openslide(path: Path) -> Iterator[Source]:
    """Open `path` as a source. Raises `openslide.OpenSlideError` if OpenSlide refuses it."""
    path = path.absolute()
    handles_by_pid: dict[int, openslide.OpenSlide] = {}
    locks_by_pid: dict[int, threading.Lock] = {}
    with ExitStack() as stack:

        def get_handle() -> openslide.OpenSlide:
            """Open one handle for each process, since a forked one shares its parent's file positions."""
            pid = os.getpid()
            with locks_by_pid.setdefault(pid, threading.Lock()):
                if pid not in handles_by_pid:
                    handles_by_pid[pid] = stack.enter_context(openslide.OpenSlide(path))
                    handles_by_pid[pid].set_cache(_get_shared_cache(pid))
                return handles_by_pid[pid]

        slide = get_handle()
        x, y, power = (
            parse_positive_number(slide.properties.get(f"openslide.{name}"))
            for name in ("mpp-x", "mpp-y", "objective-power")
        )
        yield Source(
            format=slide.properties["openslide.vendor"],
            reader="openslide",
            levels=[_build_level(get_handle, index) for index in range(slide.level_count)],
            resolutions=[StatedResolution("the scanner's metadata", x, y or x)] if x else [],
            magnification=power,
            bounds_offset_px=(
                int(slide.properties.get("openslide.bounds-x", 0)),
                int(slide.properties.get("openslide.bounds-y", 0)),
            ),
        )


@cache
def _get_shared_cache(_pid: int) -> openslide.OpenSlideCache:
    """Return the cache of all the slides of one process. A fork must not inherit a locked one."""
    return openslide.OpenSlideCache(_CACHE_BYTES)


def _build_level(get_handle: Callable[[], openslide.OpenSlide], index: int) -> Level:
    slide = get_handle()
    step = _CHUNK_PX * slide.level_downsamples[index]

    def decode_chunk(column: int, row: int, shrink: int) -> Pixels | None:
        corner = round(column * step), round(row * step)
        pixels = np.asarray(get_handle().read_region(corner, index, (_CHUNK_PX, _CHUNK_PX)))
        return shrink_image(composite_on_white(pixels), shrink) if pixels[..., 3].any() else None

    return Level(*slide.level_dimensions[index], _CHUNK_PX, _CHUNK_PX, decode_chunk)
