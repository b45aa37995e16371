"""Run a network over a slide in tiles, without border artefacts.

Each tile is read with a halo as wide as the receptive field, and the halo's output is discarded. The result
equals that of a single pass over the slide.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
from torch import Tensor

from caselock.errors import UnusableSlideError
from caselock.runtime.progress import create_progress_bar
from caselock.runtime.threads import map_in_threads
from caselock.slides.biomarkers.bitmaps import Box, Grid, Key, Pixels
from caselock.slides.formats.source import Pixels as Image
from caselock.slides.segmentation.network import MAX_REACH_PX, STRIDE, Network
from caselock.slides.segmentation.views import View

TILE_PX = 1024


class Tile(NamedTuple):
    """The network's output for one tile."""

    key: Key
    box: Box
    """The part of the tile that contains all its selected pixels."""
    selected: Pixels
    logits: Tensor
    """The output for the box and its margin, of shape [outputs, y, x]."""


def make_tile_grid(view: View, tile_px: int = TILE_PX) -> Grid:
    """Return the grid of `view` in tiles of `tile_px`, rounded up to a multiple of `STRIDE`."""
    return Grid(view.width, view.height, _round_up_to_stride(tile_px))


def run_tiles(
    network: Network,
    view: View,
    grid: Grid,
    select_pixels: Callable[[Box], Pixels],
    margin: int = 0,
    keys: Sequence[Key] | None = None,
    progress: bool = False,
) -> Iterator[Tile]:
    """Yield the output of every tile that has selected pixels. Tiles are prefetched in threads.

    Args:
        network: The network to run.
        view: The slide at the network's resolution.
        grid: The tile grid of `view`.
        select_pixels: Returns which pixels of a box need an output.
        margin: Extra pixels of output on every side of a tile.
        keys: The tiles to consider. None selects all.
        progress: Show a progress bar.

    Raises:
        UnusableSlideError: If the output is not finite.
    """
    reach = MAX_REACH_PX if network.card.reach_px is None else network.card.reach_px
    halo = _round_up_to_stride(reach + margin + 2)  # bilinear enlargement reads two more pixels
    keys = grid.list_keys() if keys is None else keys

    def read_tile(key: Key) -> tuple[Key, Box, Pixels, Image] | None:
        tile = grid.get_box(key)
        pixels = select_pixels(tile)
        rows, columns = np.flatnonzero(pixels.any(1)).tolist(), np.flatnonzero(pixels.any(0)).tolist()
        if not rows:
            return None
        left, top = columns[0] // STRIDE * STRIDE, rows[0] // STRIDE * STRIDE
        box = Box(tile.x + left, tile.y + top, columns[-1] + 1 - left, rows[-1] + 1 - top)
        window = Box(box.x, box.y, _round_up_to_stride(box.width), _round_up_to_stride(box.height)).expand_by(
            halo
        )
        return key, box, pixels[tile.get_overlap_slices(box)[0]], view.read_pixels(window)

    with (
        closing(map_in_threads(read_tile, keys, 2)) as reads,
        create_progress_bar("tiles", len(keys), enabled=progress) as bar,
    ):
        for tile_input in reads:
            if tile_input:
                key, box, pixels, image = tile_input
                start, output_box = halo - margin, box.expand_by(margin)
                logits = network.predict_logits(image)[
                    :, start : start + output_box.height, start : start + output_box.width
                ]
                if not logits.sum().isfinite():
                    raise UnusableSlideError(f"the {network.card.role} gave a non-finite output")
                yield Tile(key, box, pixels, logits)
            bar.update()


def _round_up_to_stride(pixels: int) -> int:
    return pixels + -pixels % STRIDE
