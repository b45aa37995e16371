"""Decompose a disk of pixels into a short sequence of shifts.

The pixels of a disk fill a symmetric convex polygon, which is the Minkowski sum of half its edges. For a
radius of 200 pixels, that sum takes about 100 shifts and omits a few pixels, which are listed separately.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

Offset = tuple[int, int]
"""Rows and columns."""
_CANDIDATE_COUNT = 3


class DiskDecomposition(NamedTuple):
    """A disk's offsets from its centre: `origin` plus every subset sum of `shifts`, and the `remainder`.

    Every shift points forward in row-major order.
    """

    origin: Offset
    shifts: tuple[Offset, ...]
    remainder: tuple[Offset, ...]


@lru_cache(maxsize=64)
def decompose_disk(squared_radius: int) -> DiskDecomposition:
    """Decompose the offsets whose squared length is at most `squared_radius`."""
    candidates = []
    # A disk with an integer radius has four spikes. A slightly smaller polygon then omits fewer pixels.
    for inner_squared_radius in range(squared_radius, -1, -1)[:_CANDIDATE_COUNT]:
        vertices = _find_right_boundary(inner_squared_radius)
        shifts = tuple(shift for edge in pairwise(vertices) for shift in _split_edge(*edge))
        remainder = tuple(_find_omitted_offsets(squared_radius, vertices[0], shifts))
        candidates.append(DiskDecomposition(vertices[0], shifts, remainder))
    return min(candidates, key=lambda candidate: len(candidate.shifts) + len(candidate.remainder))


def _find_right_boundary(squared_radius: int) -> list[Offset]:
    """Return the vertices of the disk's convex hull, clockwise from its first pixel to its last."""
    radius = math.isqrt(squared_radius)
    vertices = [(-radius, -math.isqrt(squared_radius - radius**2))]
    for y in range(-radius, radius + 1):
        x = math.isqrt(squared_radius - y**2)
        while len(vertices) > 1:
            (y0, x0), (y1, x1) = vertices[-2:]
            if (x1 - x0) * (y - y0) > (x - x0) * (y1 - y0):
                break
            vertices.pop()
        vertices.append((y, x))
    return vertices


def _split_edge(start: Offset, end: Offset) -> Iterator[Offset]:
    """Yield shifts of doubling length, whose subset sums are the pixels on the edge from `start` to `end`."""
    y, x = end[0] - start[0], end[1] - start[1]
    step_count, covered_count = math.gcd(y, x), 1
    while (length := min(covered_count, step_count + 1 - covered_count)) > 0:
        yield y // step_count * length, x // step_count * length
        covered_count += length


def _find_omitted_offsets(
    squared_radius: int, origin: Offset, shifts: tuple[Offset, ...]
) -> Iterator[Offset]:
    radius = math.isqrt(squared_radius)
    row_bytes = radius // 4 + 1
    covered = 1 << (origin[0] + radius) * 8 * row_bytes + origin[1] + radius  # one bit for each pixel
    for y, x in shifts:
        covered |= covered << y * 8 * row_bytes + x
    rows = covered.to_bytes((2 * radius + 1) * row_bytes, "little")
    for y in range(-radius, radius + 1):
        half_width, start = math.isqrt(squared_radius - y**2), (y + radius) * row_bytes
        expected = (1 << 2 * half_width + 1) - 1 << radius - half_width
        omitted = expected & ~int.from_bytes(rows[start : start + row_bytes], "little")
        while omitted:
            index = omitted.bit_length() - 1
            omitted ^= 1 << index
            yield y, index - radius
