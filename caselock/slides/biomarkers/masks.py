"""A tissue mask in memory, with one bitmap for each class."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caselock.errors import UnusableSlideError
from caselock.runtime.threads import map_in_threads
from caselock.slides.biomarkers.bitmaps import Bitmap, Block, Box, Grid, Key
from caselock.slides.biomarkers.classes import Classes, ClassMap, Tissue
from caselock.slides.biomarkers.pixel_codes import Palette, translate_pixels
from caselock.slides.formats.resolution import COARSEST_MPP, FINEST_MPP
from caselock.slides.formats.source import MAX_SIDE_PX

BLOCK_PX = 2048
_BAND_PX = 250_000_000
BlockReader = Callable[[], NDArray[Any] | None]
"""Returns one block's codes, or None if it is all background."""


def make_grid(width: int, height: int, block_px: int) -> Grid:
    """Return the grid of a `width` by `height` mask, with `block_px` rounded up to a multiple of 8.

    Raises:
        UnusableSlideError: If the mask is empty or a side exceeds `MAX_SIDE_PX`.
    """
    if not 0 < min(width, height) <= max(width, height) <= MAX_SIDE_PX:
        raise UnusableSlideError(f"the mask is empty, or over the limit of {MAX_SIDE_PX:,} px a side")
    return Grid(width, height, max(-(-block_px // 8), 1) * 8)


def make_banded_grid(width: int, height: int, block_px: int) -> Grid:
    """Return the grid of a file that is read in full-width bands, with smaller blocks if it is very wide."""
    return make_grid(width, height, min(block_px, _BAND_PX // max(width, 1)))


def split_bands(grid: Grid, bands: Iterable[NDArray[Any]]) -> Iterator[tuple[Key, BlockReader]]:
    """Yield the key and reader of every block in `bands`, each of which is `grid.side` rows high."""
    for row, band in enumerate(bands):
        for column, x in enumerate(range(0, grid.width, grid.side)):
            yield (row, column), partial(np.asarray, band[:, x : x + grid.side])


@dataclass(frozen=True)
class Mask:
    """A tissue mask at a resolution of `mpp` microns per pixel."""

    mpp: float
    tissue: Bitmap
    """Every pixel that is not background."""
    layers: dict[Tissue, Bitmap]
    from_outlines: bool = False
    """If true, the mask ends at the last outline, and the slide may extend further."""
    data_note: str | None = None
    missing_classes: frozenset[Tissue] = frozenset()
    """The required classes that the class map or the segmenter has no code for."""
    caution: str | None = None
    """The reason why the slide needs review although it can be measured."""
    caution_version: int = 1
    """The `QUALITY_VERSION` that introduced the check behind `caution`."""
    unused_objects: int = 0
    """The number of unclassified cells, points and lines in a GeoJSON file."""

    def __post_init__(self) -> None:
        require_mpp(self.mpp)

    @classmethod
    def from_array(
        cls, codes: ArrayLike, mpp: float, classes: ClassMap | None = None, block_px: int = BLOCK_PX
    ) -> Self:
        """Build a mask from an array.

        Args:
            codes: One code or colour for each pixel, indexed as [y, x].
            mpp: The resolution in microns per pixel.
            classes: The meaning of the codes. None selects the default codes.
            block_px: The side of the blocks in which the mask is stored. It changes no result.

        Raises:
            UnusableSlideError: If `codes` is not an image or has unknown codes, or `mpp` is out of range.
        """
        array = np.asarray(codes)
        if array.ndim not in (2, 3) or array.shape[2:] > (4,):
            raise UnusableSlideError("a mask is an image with one code for each pixel")
        grid = make_grid(array.shape[1], array.shape[0], block_px)
        bands = (array[top : top + grid.side] for top in range(0, grid.height, grid.side))
        return cls.from_image_blocks(grid, split_bands(grid, bands), mpp, classes or ClassMap.from_spec())

    @classmethod
    def from_image_blocks(
        cls,
        grid: Grid,
        block_readers: Iterable[tuple[Key, BlockReader]],
        mpp: float,
        classes: ClassMap,
        palette: Palette | None = None,
    ) -> Self:
        """Build a mask by translating blocks of codes, colours or `palette` indices with `classes`.

        Raises:
            UnusableSlideError: If a code is unknown, or the order of `palette` is ambiguous.
        """
        codes = palette.list_codes(classes) if palette else range(256)
        mask = cls.from_blocks(
            grid, block_readers, mpp, lambda pixels: translate_pixels(pixels, classes, codes)
        )
        if palette and classes.assumed and not palette.has_code_entries(classes):
            used_codes = [tissue_class for tissue_class, layer in mask.layers.items() if layer.blocks]
            palette.require_legend(
                used_codes + [Tissue.BACKGROUND] * (mask.tissue.area_px < grid.width * grid.height)
            )
        return replace(mask, missing_classes=classes.missing_classes)

    @classmethod
    def from_blocks(
        cls,
        grid: Grid,
        block_readers: Iterable[tuple[Key, BlockReader]],
        mpp: float,
        as_classes: Callable[[NDArray[Any]], Classes] = np.asarray,
    ) -> Self:
        """Build a mask from `block_readers`, in threads. `as_classes` gives a block's `Tissue` values."""

        def split_block(
            keyed_reader: tuple[Key, BlockReader],
        ) -> tuple[Key, dict[Tissue | None, Block | None]]:
            key, codes = keyed_reader[0], keyed_reader[1]()
            if codes is None:
                return key, {}
            if codes.ndim == 2 and codes.min() == codes.max():
                uniform_class = Tissue(int(as_classes(codes[:1, :1])[0, 0]))
                return key, dict.fromkeys(
                    [None, uniform_class] if uniform_class else [], Block(codes.size, b"")
                )
            return key, _split_by_class(as_classes(codes))

        require_mpp(mpp)
        tissue, layers = (
            Bitmap(grid, {}),
            {tissue_class: Bitmap(grid, {}) for tissue_class in Tissue if tissue_class},
        )
        for key, blocks in map_in_threads(split_block, block_readers):
            for tissue_class, block in blocks.items():
                if block:
                    (layers[tissue_class] if tissue_class else tissue).blocks[key] = block
        return cls(mpp, tissue, layers)

    @property
    def grid(self) -> Grid:
        """The grid that all the mask's bitmaps use."""
        return self.tissue.grid

    def read_classes(self, box: Box) -> Classes:
        """Return the `Tissue` value of every pixel of `box`. Pixels outside the mask are background."""
        codes = np.zeros((box.height, box.width), np.uint8)
        keys = self.grid.list_keys(box)
        for tissue_class, layer in self.layers.items():
            if not layer.blocks.keys().isdisjoint(keys):
                codes += layer.read_pixels(box) * np.uint8(tissue_class)
        return codes

    def subsample_pixels(self, step: int, box: Box | None = None) -> Classes:
        """Return the central class of every `step` by `step` square of `box` (default: the mask)."""
        layers = (
            layer.subsample_pixels(step, box) * np.uint8(tissue_class)
            for tissue_class, layer in self.layers.items()
        )
        return reduce(operator.ior, layers)


def _split_by_class(classes: Classes) -> dict[Tissue | None, Block | None]:
    """Return a block for each class, and one for all tissue under the key None.

    A class value has three bits, so three passes over the pixels serve all seven classes.
    """
    ones, twos, fours = planes = [np.packbits(classes & bit, axis=1) for bit in (1, 2, 4)]
    parts: dict[Tissue | None, Block | None] = {None: Block.from_bits(ones | twos | fours, classes.shape[1])}
    for tissue_class in tuple(Tissue)[1:]:
        ones, twos, fours = (
            plane if tissue_class >> bit_index & 1 else ~plane for bit_index, plane in enumerate(planes)
        )
        parts[tissue_class] = Block.from_bits(ones & twos & fours, classes.shape[1])
    return parts


def require_mpp(mpp: float) -> None:
    """Raise `UnusableSlideError` unless `mpp` lies between `FINEST_MPP` and `COARSEST_MPP`."""
    if not FINEST_MPP <= mpp <= COARSEST_MPP:
        raise UnusableSlideError(f"the mask's mpp is not between {FINEST_MPP} and {COARSEST_MPP:g}")
