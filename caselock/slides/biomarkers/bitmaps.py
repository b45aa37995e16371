"""A sparse binary image, stored as compressed blocks of bits. Empty blocks are neither stored nor visited."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Self

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from caselock.runtime.threads import map_in_threads

Bits = NDArray[np.uint8]
"""Rows of packed pixels, eight to a byte, with the leftmost in the most significant bit."""
Pixels = NDArray[np.bool_]
Points = NDArray[np.float64]
"""Rows of x and y."""
Key = tuple[int, int]
"""A block's row and column."""


class Box(NamedTuple):
    """A rectangle in pixels, given by its top-left corner and its size."""

    x: int
    y: int
    width: int
    height: int

    def expand_by(self, margin_px: int) -> "Box":
        """Return the box with `margin_px` added on every side. A negative margin shrinks it."""
        return Box(
            self.x - margin_px, self.y - margin_px, self.width + 2 * margin_px, self.height + 2 * margin_px
        )

    def get_overlap_slices(self, other: "Box") -> tuple[tuple[slice, slice], tuple[slice, slice]]:
        """Return the slices of the intersection in this box's array and in the array of `other`."""
        x, y = max(self.x, other.x), max(self.y, other.y)
        right = max(min(self.x + self.width, other.x + other.width), x)
        bottom = max(min(self.y + self.height, other.y + other.height), y)
        self_slices, other_slices = (
            (slice(y - box.y, bottom - box.y), slice(x - box.x, right - box.x)) for box in (self, other)
        )
        return self_slices, other_slices

    @property
    def in_bytes(self) -> "Box":
        """The box with `x` and `width` measured in whole bytes of packed pixels."""
        return Box(self.x // 8, self.y, -(-(self.x % 8 + self.width) // 8), self.height)


@dataclass(frozen=True)
class Grid:
    """An image divided into square blocks of `side` pixels, a multiple of 8."""

    width: int
    height: int
    side: int

    def get_box(self, key: Key) -> Box:
        """Return the box of the block `key`, clipped to the image."""
        y, x = key[0] * self.side, key[1] * self.side
        return Box(x, y, min(self.side, self.width - x), min(self.side, self.height - y))

    def list_keys(self, box: Box | None = None) -> list[Key]:
        """Return the keys of the blocks that intersect `box`, or of all blocks if it is None."""
        x, y, width, height = box or (0, 0, self.width, self.height)
        rows = range(max(y, 0) // self.side, -(-min(y + height, self.height) // self.side))
        columns = range(max(x, 0) // self.side, -(-min(x + width, self.width) // self.side))
        return list(product(rows, columns))

    def get_inside_bits(self, box: Box) -> Bits | None:
        """Return which pixels of the byte-aligned `box` lie within the image, or None if all do."""
        x, y = box.x + np.arange(8 * box.in_bytes.width), box.y + np.arange(box.height)
        valid_columns, valid_rows = (x >= 0) & (x < self.width), (y >= 0) & (y < self.height)
        if valid_columns.all() and valid_rows.all():
            return None
        inside = np.zeros((box.height, box.in_bytes.width), np.uint8)
        inside[valid_rows] = np.packbits(valid_columns)
        return inside


class Block(NamedTuple):
    """One compressed block, with the number of pixels that are set in it."""

    area_px: int
    data: bytes
    """Empty if every pixel is set."""

    @classmethod
    def from_bits(cls, bits: Bits, width: int) -> "Block | None":
        """Compress `bits`, whose rows are `width` pixels long. Return None if no pixel is set."""
        if width % 8:
            bits = bits & _make_full_row(width)
        words = bits.ravel() if bits.size % 8 else bits.ravel().view(np.uint64)
        if not (area := int(np.bitwise_count(words).sum(dtype=np.uint32))):
            return None
        is_full = area == width * len(bits)
        return cls(area, b"" if is_full else bytes(imagecodecs.zstd_encode(words, 1)))


@dataclass(frozen=True)
class Bitmap:
    """A binary image on `grid`. A key that is absent from `blocks` is an empty block."""

    grid: Grid
    blocks: dict[Key, Block]

    @property
    def area_px(self) -> int:
        """The number of set pixels."""
        return sum(block.area_px for block in self.blocks.values())

    def map_blocks(self, keys: Iterable[Key], compute_block: Callable[[Key], Bits | Block | None]) -> Self:
        """Return a bitmap on the same grid, computed in threads.

        Args:
            keys: The blocks to compute. All others are empty.
            compute_block: Returns the content of one block, or None if it is empty.
        """

        def build_block(key: Key) -> tuple[Key, Block | None]:
            content = compute_block(key)
            return key, Block.from_bits(content, self.grid.get_box(key).width) if isinstance(
                content, np.ndarray
            ) else content

        keys = sorted(keys)
        blocks = map_in_threads(build_block, keys) if len(keys) > 1 else map(build_block, keys)
        return type(self)(self.grid, {key: block for key, block in blocks if block})

    def __and__(self, other: "Bitmap") -> Self:
        def intersect_blocks(key: Key) -> Bits | Block:
            left, right = self.blocks[key], other.blocks[key]
            if left.data and right.data:
                return self.decode_block(key) & other.decode_block(key)
            return left if left.data else right

        return self.map_blocks(self.blocks.keys() & other.blocks.keys(), intersect_blocks)

    def decode_block(self, key: Key) -> Bits:
        """Return the packed bits of the non-empty block `key`."""
        box, block = self.grid.get_box(key), self.blocks[key]
        if not block.data:
            return np.tile(_make_full_row(box.width), (box.height, 1))
        return np.frombuffer(imagecodecs.zstd_decode(block.data), np.uint8).reshape(box.height, -1)

    def read_bits(self, box: Box) -> Bits:
        """Return the packed bytes that cover `box`. Pixels outside the image are unset."""
        byte_box = box.in_bytes
        bits = np.zeros((byte_box.height, byte_box.width), np.uint8)
        for key in self.blocks.keys() & self.grid.list_keys(box):
            target, source = byte_box.get_overlap_slices(self.grid.get_box(key).in_bytes)
            bits[target] = self.decode_block(key)[source]
        return bits

    def read_pixels(self, box: Box) -> Pixels:
        """Return the pixels of `box` as booleans. Pixels outside the image are False."""
        bit_offset = box.x % 8
        return np.unpackbits(self.read_bits(box), axis=1, count=bit_offset + box.width)[:, bit_offset:].view(
            bool
        )

    def contains_points(self, points: NDArray[np.int64]) -> Pixels:
        """Return whether the pixel is set at each row of `points`, an (x, y) position in pixels."""
        is_set = np.zeros(len(points), bool)
        (columns, rows), (x, y) = np.divmod(points.T, self.grid.side)
        on_image = (points < (self.grid.width, self.grid.height)).all(1)
        for key in self.blocks.keys() & set(zip(rows.tolist(), columns.tolist(), strict=True)):
            in_block = on_image & (rows == key[0]) & (columns == key[1])
            is_set[in_block] = (
                self.decode_block(key)[y[in_block], x[in_block] // 8] >> (7 - x[in_block] % 8) & 1
            )
        return is_set

    def subsample_pixels(self, step: int, box: Box | None = None) -> Pixels:
        """Return the central pixel of every `step` by `step` square of `box` (default: the image)."""
        x, y, width, height = box or (0, 0, self.grid.width, self.grid.height)
        columns, rows = (
            start + step // 2 + np.arange(0, length, step) for start, length in ((x, width), (y, height))
        )
        sampled = np.zeros((len(rows), len(columns)), bool)
        for key in self.blocks:
            block = self.grid.get_box(key)
            top, bottom = np.searchsorted(rows, [block.y, block.y + block.height])
            left, right = np.searchsorted(columns, [block.x, block.x + block.width])
            if top < bottom and left < right:
                part = np.unpackbits(self.decode_block(key)[rows[top:bottom] - block.y], axis=1)
                sampled[top:bottom, left:right] = part[:, columns[left] - block.x :: step][:, : right - left]
        return sampled

    def find_bounds(self) -> Box | None:
        """Return the smallest byte-aligned box that contains every set pixel, or None if there is none."""
        corners: list[tuple[int, int]] = []
        for key in self.blocks:
            block, bits = self.grid.get_box(key), self.decode_block(key)
            byte_range, row_range = (np.flatnonzero(bits.any(axis))[[0, -1]] + (0, 1) for axis in (0, 1))
            corners += zip(block.x + 8 * byte_range, block.y + row_range, strict=True)
        if not corners:
            return None
        low, high = np.min(corners, 0), np.minimum(np.max(corners, 0), (self.grid.width, self.grid.height))
        return Box(*low.tolist(), *(high - low).tolist())


def _make_full_row(width: int) -> Bits:
    return np.packbits(np.ones(width, bool))
