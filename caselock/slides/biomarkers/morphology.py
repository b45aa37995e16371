"""Exact dilation and erosion by a disk, on packed bits.

A dilation is the union of shifted copies of the image. `decompose_disk` reduces their number, and a folded
bit layout makes each shift a single pass over bytes.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import cv2
import numpy as np

from caselock.slides.biomarkers.bitmaps import Bitmap, Bits, Key
from caselock.slides.biomarkers.disks import decompose_disk

Step = tuple[Callable[[Bits, float], Bits], float]
"""`dilate` or `erode`, and the radius in pixels."""


def apply_morphology(
    bitmap: Bitmap, steps: Sequence[Step], keys: Iterable[Key], empty_beyond: bool = False
) -> Bitmap:
    """Apply a sequence of dilations and erosions.

    Args:
        bitmap: The input image.
        steps: Each operation, with its radius in pixels.
        keys: The blocks to compute. All others are empty in the result.
        empty_beyond: Treat pixels outside the image as unset. Otherwise, as in OpenCV, they neither dilate
            nor erode.
    """

    def transform_block(key: Key) -> Bits | None:
        box = bitmap.grid.get_box(key).expand_by(sum(_get_halo_px(radius) for _, radius in steps))
        if bitmap.blocks.keys().isdisjoint(bitmap.grid.list_keys(box)):
            return None
        bits = bitmap.read_bits(box)
        for operation, radius in steps:
            if not empty_beyond and (inside := bitmap.grid.get_inside_bits(box)) is not None:
                bits = bits | ~inside if operation is erode_bits else bits & inside
            bits, box = operation(bits, radius), box.expand_by(-_get_halo_px(radius))
        return bits

    return bitmap.map_blocks(keys, transform_block)


def dilate_bits(bits: Bits, radius: float) -> Bits:
    """Set every pixel within `radius` pixels of a set one, and crop the halo from the result."""
    squared, halo = _square_radius(radius), _get_halo_px(radius)
    rows, stride = len(bits) - 2 * halo, bits.shape[1]
    inner = np.s_[halo // 8 : stride - halo // 8]
    if bits.max() == 0 or bits.min() == 255:
        return bits[halo : halo + rows, inner]

    # The rows are flattened, so an offset is one number. Pixels that cross a row's end are cropped.
    disk, width = decompose_disk(squared), 8 * stride
    source = _fold_pixels(bits)
    origin, *remainder = ((halo + y) * width + halo + x for y, x in (disk.origin, *disk.remainder))
    result = _unite_shifted(source, [origin])
    for y, x in disk.shifts:
        _add_shifted(result, y * width + x)
    if remainder:
        result |= _unite_shifted(source, remainder)
    return _unfold_pixels(result)[: rows * stride].reshape(rows, stride)[:, : stride - halo // 4]


def _fold_pixels(bits: Bits) -> Bits:
    """Cut the flattened pixels into eighths, and store pixel i of eighth k in bit 7 - k of byte i.

    A shift by any number of pixels then moves whole bytes.
    """
    planes = np.pad(bits.ravel(), (0, -bits.size % 64)).reshape(8, -1)
    return np.asarray(cv2.transpose(_transpose_bits(planes)), np.uint8).ravel()


def _unfold_pixels(folded: Bits) -> Bits:
    return _transpose_bits(np.asarray(cv2.transpose(folded.reshape(-1, 8)), np.uint8)).ravel()


def _transpose_bits(planes: Bits) -> Bits:
    """Exchange the index of the 8 `planes` with the bit index, in place."""
    for distance, mask in ((4, 0x0F0F0F0F0F0F0F0F), (2, 0x3333333333333333), (1, 0x5555555555555555)):
        first, second = planes.view(np.uint64).reshape(4 // distance, 2, -1).swapaxes(0, 1)
        difference = second >> distance
        difference ^= first
        difference &= mask
        first ^= difference
        difference <<= distance
        second ^= difference
    return planes


def _add_shifted(folded: Bits, offset: int) -> None:
    """Set each pixel of `folded` that has a set pixel `offset` pixels after it."""
    if offset >= len(folded):
        folded |= _unite_shifted(folded, [offset])
        return
    wrapped = folded[:offset] * np.uint8(2)  # NumPy multiplies bytes several times faster than it shifts them
    folded[:-offset] |= folded[offset:]
    folded[-offset:] |= wrapped


def _unite_shifted(folded: Bits, offsets: Sequence[int]) -> Bits:
    """Return the pixels that have a set pixel of `folded` any one of `offsets` after them."""
    result, length = np.zeros_like(folded), len(folded)
    # By Horner's rule, all parts that move by the same number of eighths share their bit shifts.
    for eighths in range(max(offsets) // length + 1, -1, -1):
        result += result
        for start in (offset - eighths * length for offset in offsets):
            if 0 <= start < length:
                result[: length - start] |= folded[start:]
            elif -length < start < 0:
                result[-start:] |= folded[:start]
    return result


def erode_bits(bits: Bits, radius: float) -> Bits:
    """Unset every pixel within `radius` pixels of an unset one, and crop the halo from the result."""
    return ~dilate_bits(~bits, radius)


def _square_radius(radius: float) -> int:
    """Return floor(`radius` ** 2), with a tolerance for the rounding of micrometres divided by mpp."""
    return int(radius**2 * (1 + 1e-12))


def _get_halo_px(radius: float) -> int:
    return math.ceil(math.isqrt(_square_radius(radius)) / 8) * 8
