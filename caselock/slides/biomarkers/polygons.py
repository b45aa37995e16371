"""Rasterise overlapping polygons. A pixel is inside if its centre is, by the even-odd rule.

Drawing libraries include every pixel that an edge touches, which inflates the area of a single cell.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from caselock.errors import UnusableSlideError
from caselock.slides.biomarkers.bitmaps import Box, Grid, Key, Points
from caselock.slides.biomarkers.classes import Classes
from caselock.slides.biomarkers.masks import BlockReader

IntArray = NDArray[np.int64]
MAX_CROSSINGS = 20_000_000


class _Spans(NamedTuple):
    """Horizontal pixel runs in one band, each inside the polygon that is drawn at `z_order`."""

    z_order: IntArray
    row: IntArray
    left: IntArray
    right: IntArray


@dataclass(frozen=True)
class Polygons:
    """The edges of many polygons, concatenated by polygon and then by ring."""

    starts: Points
    ends: Points
    ring_sizes: IntArray
    ring_counts: IntArray

    @classmethod
    def from_rings(cls, polygons: Sequence[Sequence[Points]]) -> Self:
        """Build from `polygons`, each a list of its exterior ring and then its holes."""
        rings = [ring for polygon in polygons for ring in polygon]
        starts, sizes = np.vstack(rings), np.array([len(ring) for ring in rings])
        ends = np.roll(starts, -1, 0)
        ends[sizes.cumsum() - 1] = starts[_compute_offsets(sizes)]
        return cls(starts, ends, sizes, np.array([len(polygon) for polygon in polygons]))

    def compute_bounds(self) -> tuple[Points, Points]:
        """Return the minimum and the maximum x and y of each polygon."""
        offsets = _compute_offsets(self.ring_sizes)[_compute_offsets(self.ring_counts)]
        return np.minimum.reduceat(self.starts, offsets), np.maximum.reduceat(self.starts, offsets)

    def compute_areas(self) -> NDArray[np.float64]:
        """Return the area of each polygon without its holes, in square pixels."""
        (x0, y0), (x1, y1), exteriors = self.starts.T, self.ends.T, _compute_offsets(self.ring_counts)
        rings = np.abs(np.add.reduceat(x0 * y1 - x1 * y0, _compute_offsets(self.ring_sizes))) / 2
        holes = np.add.reduceat(rings, exteriors) - rings[exteriors]
        return np.asarray(rings[exteriors] - holes)

    def rasterise_blocks(
        self, grid: Grid, classes: IntArray, order: IntArray
    ) -> Iterator[tuple[Key, BlockReader]]:
        """Yield the key and reader of every block of `grid`.

        Args:
            grid: The output image.
            classes: The class of each polygon.
            order: The polygon indices in drawing order. The last is on top.

        Raises:
            UnusableSlideError: If one band has more than `MAX_CROSSINGS` edge crossings.
        """
        z_orders = np.argsort(order).repeat(self.ring_counts).repeat(self.ring_sizes)
        class_by_z_order = np.append(classes[order], 0).astype(np.uint8)  # z-order -1 is background
        rows = np.sort(np.ceil(np.column_stack([self.starts[:, 1], self.ends[:, 1]]) - 0.5).astype(np.int64))
        for top in range(0, grid.height, grid.side):
            bottom = min(top + grid.side, grid.height)
            edges = np.flatnonzero((rows[:, 0] < bottom) & (rows[:, 1] > top))
            spans = _find_spans(
                self.starts[edges], self.ends[edges], rows[edges].clip(top, bottom), z_orders[edges], grid
            )
            for key in grid.list_keys(Box(0, top, grid.width, 1)):
                yield key, partial(_rasterise_block, spans, class_by_z_order, grid.get_box(key))


def _find_spans(starts: Points, ends: Points, rows: IntArray, z_orders: IntArray, grid: Grid) -> _Spans:
    """Pair consecutive edge crossings of each polygon in each row into spans."""
    edge, row = _expand_ranges(*rows.T)
    (x0, y0), (x1, y1) = starts[edge].T - 0.5, ends[edge].T - 0.5
    column = np.ceil(x0 + (row - y0) * (x1 - x0) / (y1 - y0)).clip(0, grid.width).astype(np.int64)
    shape = int(z_orders.max(initial=0)) + 1, grid.side, grid.width + 1
    crossings = np.sort(np.ravel_multi_index((z_orders[edge], row % grid.side, column), shape))
    z_order, row, left = np.unravel_index(crossings[::2], shape)
    return _Spans(z_order, row, left, left + crossings[1::2] - crossings[::2])


def _rasterise_block(spans: _Spans, class_by_z_order: Classes, box: Box) -> Classes | None:
    """Split the block into segments at the span ends, and give each the class of the topmost span over it."""
    in_box = np.flatnonzero((spans.left < box.x + box.width) & (spans.right > box.x))
    if not in_box.size:
        return None
    sides = (np.array([spans.left[in_box], spans.right[in_box]]) - box.x).clip(0, box.width)
    boundaries, boundary_indices = np.unique(spans.row[in_box] * box.width + sides, return_inverse=True)
    span, segment = _expand_ranges(*boundary_indices)
    top_z_order = np.full(len(boundaries) + 1, -1)
    np.maximum.at(top_z_order, segment + 1, spans.z_order[in_box][span])
    lengths = np.diff(boundaries, prepend=0, append=box.height * box.width)
    return np.repeat(class_by_z_order[top_z_order], lengths).reshape(box.height, box.width)


def _expand_ranges(starts: IntArray, stops: IntArray) -> tuple[IntArray, IntArray]:
    """Return every integer of every half-open range, preceded by the index of its range."""
    counts = stops - starts
    if counts.sum() > MAX_CROSSINGS:
        raise UnusableSlideError("the outlines cross or overlap too often to be painted; export a mask")
    range_indices = np.arange(len(counts)).repeat(counts)
    return range_indices, np.arange(len(range_indices)) + (starts - _compute_offsets(counts))[range_indices]


def _compute_offsets(counts: IntArray) -> IntArray:
    return np.asarray(counts.cumsum() - counts)
