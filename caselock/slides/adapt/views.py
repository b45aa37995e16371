"""The stream of training tiles, and DINO's augmented views of each.

A tile and its views depend only on the seed and the index in the stream. They are therefore identical after a
resume, and for any division of a batch between processes.
"""

from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from caselock.slides.adapt.samples import Sample
from caselock.slides.formats.source import Pixels, resize_image
from caselock.slides.preprocessing.stain import augment_stain

GLOBAL_VIEWS = 2
# Fractions of the tile's area. They are larger than DINO's, and square, because a nucleus's size and shape
# are evidence. Nothing is solarised.
_GLOBAL_AREA, _LOCAL_AREA = (0.5, 1.0), (0.1, 0.35)
_BLUR_PROBABILITY, _GREY_PROBABILITY = 0.3, 0.1
_MAX_BLUR_SIGMA = 1.5 / 224  # as a fraction of the global view's side


class TileStream:
    """An endless sequence that holds every tile once in each epoch, in a new random order."""

    def __init__(self, samples: Sequence[Sample], seed: int) -> None:
        self.samples, self.seed = samples, seed
        self.starts = np.cumsum([0, *(sample.tiles for sample in samples)])
        self._order = lru_cache(maxsize=2)(self._shuffle_epoch)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read_tile(self, index: int) -> Pixels:
        """Return the tile at `index` in the stream."""
        epoch, offset = divmod(index, len(self))
        tile_index = int(self._order(epoch)[offset])
        slide_index = int(np.searchsorted(self.starts, tile_index, "right")) - 1
        return self.samples[slide_index].read_tile(tile_index - int(self.starts[slide_index]))

    def make_views(self, indices: Sequence[int], sides: Sequence[int], local_views: int) -> list[Tensor]:
        """Return the global views and any local views, each of shape [views, tiles, RGB, y, x], from 0 to 1.

        Args:
            indices: The tiles' indices in the stream.
            sides: The sides of a global and of a local view, in pixels.
            local_views: The number of local views of each tile.
        """
        kinds = [(GLOBAL_VIEWS, sides[0], _GLOBAL_AREA), (local_views, sides[1], _LOCAL_AREA)]
        by_tile = []
        for index in indices:
            tile, random = self.read_tile(index), np.random.default_rng([self.seed, 1, index])
            by_tile.append(
                [_augment_tile(tile, random, *kind, _MAX_BLUR_SIGMA * sides[0]) for kind in kinds if kind[0]]
            )
        return [torch.stack(kind, dim=1) for kind in zip(*by_tile, strict=True)]

    def _shuffle_epoch(self, epoch: int) -> NDArray[np.uint32]:
        order = np.arange(len(self), dtype=np.uint32)
        np.random.default_rng([self.seed, 0, epoch]).shuffle(order)
        return order


def _augment_tile(
    tile: Pixels, random: np.random.Generator, count: int, side: int, area: tuple[float, float], blur: float
) -> Tensor:
    crops = []
    for _ in range(count):
        size = max(round(len(tile) * random.uniform(*area) ** 0.5), 1)
        y, x = random.integers(len(tile) - size + 1, size=2)
        crop = resize_image(tile[y : y + size, x : x + size], side, side)
        if random.random() < _BLUR_PROBABILITY:
            crop = np.asarray(cv2.GaussianBlur(crop, (0, 0), blur * random.uniform(0.1, 1)), np.uint8)
        # Tissue has no preferred orientation.
        crops.append(np.rot90(crop[:: random.choice([1, -1])], int(random.integers(4))))
    images = torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 255
    images = augment_stain(images, torch.Generator().manual_seed(int(random.integers(2**62))))
    for grey in np.flatnonzero(random.random(count) < _GREY_PROBABILITY):
        images[grey] = images[grey].mean(0)
    return images
