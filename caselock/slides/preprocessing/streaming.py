"""The steps of embedding that touch the slide file. They run in a child process, without torch."""

from collections import deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from caselock.errors import UnusableSlideError
from caselock.schemas.slides import Tiling
from caselock.slides.formats.source import Pixels
from caselock.slides.preprocessing.coverage import Coverage, CoverageCheck
from caselock.slides.preprocessing.quality import check_quality, get_ink_caution
from caselock.slides.preprocessing.tiles import find_tiles
from caselock.slides.reading import open_slide


@dataclass(frozen=True)
class TileLayout:
    """The positions and side of a slide's tiles in level-0 pixels, and what is known before they are read."""

    coords: NDArray[np.int64]
    size_level0: int
    data_note: str | None
    ink_caution: str | None


def stream_tiles(
    path: Path | str, tiling: Tiling, mpp: float | None, batch_size: int, start: int
) -> Generator[TileLayout | Pixels | Coverage]:
    """Yield a slide's `TileLayout`, then its tiles in batches, then its `Coverage`.

    Args:
        path: A slide file, or the directory of a DICOM slide.
        tiling: The tile grid and quality limits.
        mpp: The scan's resolution in um/px, overriding the file's.
        batch_size: The number of tiles in a batch.
        start: The index of the first tile to yield. Earlier tiles are only checked.

    Raises:
        UnusableSlideError: If the slide cannot be scored.
    """
    with open_slide(path, mpp) as slide:
        tiles = find_tiles(slide, tiling)
        check_quality(tiles, tiling)
        check = CoverageCheck(tiles, tiling)
        yield TileLayout(
            tiles.coords, tiles.size_level0, slide.info.data_note, get_ink_caution(tiles, tiling)
        )
        deque(check.observe_batches(tiles.read_batches(indices=slice(start))), maxlen=0)
        batches = tiles.read_batches(batch_size, slice(start, None))
        del tiles  # its overview is a tenth of the memory that the largest slides need
        yield from check.observe_batches(batches)
        yield check.get_coverage()


def decode_tissue(path: Path, mpp: float | None, resolutions: Iterable[float]) -> None:
    """Decode a slide's tissue and discard it, to find a crash or a hang before another process reads it.

    Args:
        path: A slide or an image. If it is unusable, that is left for its real reader to report.
        mpp: The scan's resolution in um/px, overriding the file's.
        resolutions: The resolutions in um/px at which it will be read.
    """
    with suppress(UnusableSlideError), open_slide(path, mpp) as slide:
        for tile_mpp in {min(max(resolution, slide.mpp, 0.1), 16) for resolution in resolutions}:
            deque(find_tiles(slide, Tiling(mpp=tile_mpp)).read_batches(), maxlen=0)
