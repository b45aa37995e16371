"""The downsampling factor of a pyramid level, from its stated resolution and its size."""

import math
from dataclasses import replace
from typing import NamedTuple

from caselock.slides.formats.source import Level

MIN_DOWNSAMPLE = 1.2
_MAX_ALIGNMENT_PX = 16  # some writers round a side up to a multiple of JPEG's block


class Extent(NamedTuple):
    """The size of a stored image and of its tiles, in pixels. An untiled image has tiles of 1 px."""

    width: int
    height: int
    tile_width: int = 1
    tile_height: int = 1


def compute_size_ratio(image: Extent | Level, base: Extent | Level) -> float:
    """Return the size of `base` over that of `image`. Sizes are rounded, so 4,443 / 2,221 gives exactly 2."""
    ratio = (base.width + base.height) / (image.width + image.height)
    for integer_ratio in (2 ** round(math.log2(ratio)), max(round(ratio), 1)):
        if (
            abs(base.width / integer_ratio - image.width) <= 1
            and abs(base.height / integer_ratio - image.height) <= 1
        ):
            return float(integer_ratio)
    return ratio


def find_size_downsample(image: Extent, base: Extent) -> float | None:
    """Return the size ratio if `image` is smaller than `base` and has its aspect ratio, or else None."""
    scale = base.width / image.width
    has_same_shape = abs(base.height / scale - image.height) <= 1 + base.height / base.width
    return compute_size_ratio(image, base) if scale > MIN_DOWNSAMPLE and has_same_shape else None


def find_downsample(image: Extent, base: Extent, stated: float | None) -> float | None:
    """Return the factor by which `image` reduces `base`, or None if it is no reduction or that is ambiguous.

    Args:
        image: A candidate level. It may be padded, so its size alone can give the wrong factor.
        base: Level 0.
        stated: The stated um/px of `image` over that of `base`. It is ignored unless it explains the size.
    """
    size_ratio = find_size_downsample(image, base)
    if stated and stated > MIN_DOWNSAMPLE:
        if size_ratio and size_ratio.is_integer() and math.isclose(size_ratio, stated, rel_tol=0.02):
            return size_ratio
        if math.isclose(stated, round(stated), rel_tol=0.01):  # resolutions are written with few digits
            stated = float(round(stated))
        if size_ratio and abs(base.width / stated - image.width) <= 2:
            return size_ratio
        if _explains_size(stated, image, base):
            return stated
    if size_ratio and not math.log2(size_ratio).is_integer() and may_be_padded(image, base):
        return None
    return size_ratio


def may_be_padded(image: Extent, base: Extent) -> bool:
    """Return whether `image` has the size of `base` reduced by a power of 2 and padded to whole tiles."""
    has_whole_tiles = image.width % image.tile_width == image.height % image.tile_height == 0
    return (
        image.tile_width > 1
        and has_whole_tiles
        and any(_explains_size(2**exponent, image, base) for exponent in range(1, 12))
    )


def crop_level(level: Level, base: Extent, downsample: float) -> Level:
    """Return `level` with its `downsample`, and without the padding beyond the extent of `base`."""
    if downsample == compute_size_ratio(level, base):
        return level
    return replace(
        level,
        width=min(level.width, math.ceil(base.width / downsample)),
        height=min(level.height, math.ceil(base.height / downsample)),
        downsample=downsample,
    )


def _explains_size(downsample: float, image: Extent, base: Extent) -> bool:
    def compute_max_padding(side: int, tile_side: int) -> int:
        return max(tile_side if side % tile_side == 0 else 0, _MAX_ALIGNMENT_PX)

    return all(
        (base_side - compute_max_padding(base_side, base_tile_side)) / downsample - 1
        <= side
        < base_side / downsample + compute_max_padding(side, tile_side)
        for side, tile_side, base_side, base_tile_side in (
            (image.width, image.tile_width, base.width, base.tile_width),
            (image.height, image.tile_height, base.height, base.tile_height),
        )
    )
