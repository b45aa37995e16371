"""Find a bitmap's 8-connected regions by labelling each block's runs and merging across block borders."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from caselock.runtime.threads import map_in_threads
from caselock.slides.biomarkers.bitmaps import Bitmap, Bits, Block, Key

Labels = NDArray[np.int32]
IntArray = NDArray[np.int64]


class Selection(NamedTuple):
    """The selected regions, with the numbers of regions that were selected and rejected."""

    bitmap: Bitmap
    selected_count: int
    rejected_count: int


class _Runs(NamedTuple):
    """A block's horizontal runs of set pixels, as half-open ranges in its rows, padded to `stride` pixels."""

    starts: IntArray
    ends: IntArray
    stride: int


@dataclass(frozen=True)
class _LabelledBlock:
    """The content area of each region of a block, and the labels on its borders. Labels start at 1."""

    content_px: IntArray
    top: Labels
    bottom: Labels
    left: Labels
    right: Labels


def select_regions(bitmap: Bitmap, content: Bitmap, min_content_px: int) -> Selection:
    """Select the regions of `bitmap` with at least `min_content_px` pixels of its subset `content`."""
    keys = sorted(bitmap.blocks)
    if not keys:
        return Selection(bitmap, 0, 0)
    blocks = dict(
        zip(keys, map_in_threads(lambda key: _summarise_block(bitmap, content, key), keys), strict=True)
    )
    content_px = np.concatenate([block.content_px for block in blocks.values()])
    starts = np.cumsum([0, *(len(block.content_px) for block in blocks.values())])
    label_offsets = dict(zip(keys, starts.tolist(), strict=False))

    pairs = np.hstack([np.empty((2, 0), np.int64), *_iter_adjacent_labels(blocks, label_offsets)])
    adjacency = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (len(content_px),) * 2)
    _, components = connected_components(adjacency, directed=False)
    is_component_selected = np.bincount(components, content_px) >= min_content_px
    is_label_selected = is_component_selected[components]

    def select_in_block(key: Key) -> Bits | Block | None:
        is_selected = is_label_selected[label_offsets[key] :][: len(blocks[key].content_px)]
        if is_selected.all() or not is_selected.any():
            return bitmap.blocks[key] if is_selected[0] else None
        runs, height = _find_runs(bitmap, key), bitmap.grid.get_box(key).height
        edges = np.column_stack([runs.starts, runs.ends])[is_selected[_label_runs(runs) - 1]]
        spans = np.diff(edges.ravel(), prepend=0, append=height * runs.stride)  # alternately unset and set
        return np.packbits(np.repeat(np.arange(len(spans)) % 2 == 1, spans)).reshape(height, -1)[:, :-1]

    return Selection(
        bitmap.map_blocks(keys, select_in_block),
        int(is_component_selected.sum()),
        int((~is_component_selected).sum()),
    )


def _find_runs(bitmap: Bitmap, key: Key) -> _Runs:
    padded = np.pad(bitmap.decode_block(key), ((0, 0), (0, 1)))
    flat = padded.ravel()
    changes: Bits = np.asarray(flat ^ flat >> 1, np.uint8)
    changes[1:] ^= flat[:-1] * np.uint8(128)
    byte_indices = np.flatnonzero(changes != 0)
    bit_indices = np.flatnonzero(np.unpackbits(changes[byte_indices]).view(bool))
    edges = byte_indices[bit_indices >> 3] * 8 + (bit_indices & 7)
    return _Runs(edges[::2].copy(), edges[1::2].copy(), 8 * padded.shape[1])


def _label_runs(runs: _Runs) -> Labels:
    """Label `runs` from 1. The runs of the next row that touch one run are consecutive."""
    first = np.searchsorted(runs.ends, runs.starts + runs.stride)
    counts = np.searchsorted(runs.starts, runs.ends + runs.stride, "right") - first
    offsets = np.concatenate([[0], np.cumsum(counts)])
    neighbours = np.arange(offsets[-1]) + np.repeat(first - offsets[:-1], counts)
    adjacency = csr_array((np.ones(len(neighbours)), neighbours, offsets), (len(counts),) * 2)
    return np.asarray(connected_components(adjacency, directed=False)[1] + 1, np.int32)


def _summarise_block(bitmap: Bitmap, content: Bitmap, key: Key) -> _LabelledBlock:
    box, runs = bitmap.grid.get_box(key), _find_runs(bitmap, key)
    labels = _label_runs(runs)

    def get_labels(positions: IntArray) -> Labels:
        indices = np.searchsorted(runs.starts, positions, "right") - 1
        return np.where((indices >= 0) & (positions < runs.ends[indices]), labels[indices], 0)

    count = int(labels.max())
    if key not in content.blocks:
        content_px = np.zeros(count, np.int64)
    elif count == 1:
        content_px = np.array([content.blocks[key].area_px])
    else:
        starts, ends, _ = runs if content is bitmap else _find_runs(content, key)
        content_px = np.bincount(get_labels(starts) - 1, ends - starts, count).astype(np.int64)
    top, left = np.arange(box.width), np.arange(box.height) * runs.stride
    return _LabelledBlock(content_px, *map(get_labels, (top, top + left[-1], left, left + top[-1])))


def _iter_adjacent_labels(
    blocks: dict[Key, _LabelledBlock], label_offsets: dict[Key, int]
) -> Iterator[IntArray]:
    """Yield the pairs of regions that touch at a block border, as indices into the list of all regions."""
    for (row, column), block in blocks.items():
        borders = []
        if other := blocks.get(neighbour := (row, column + 1)):
            borders.append((neighbour, block.right, other.left))
        if other := blocks.get(neighbour := (row + 1, column)):
            borders.append((neighbour, block.bottom, other.top))
        if other := blocks.get(neighbour := (row + 1, column + 1)):
            borders.append((neighbour, block.bottom[-1:], other.top[:1]))
        if other := blocks.get(neighbour := (row + 1, column - 1)):
            borders.append((neighbour, block.bottom[:1], other.top[-1:]))
        for neighbour, block_edge, neighbour_edge in borders:
            pairs = np.hstack(
                [
                    [block_edge, neighbour_edge],
                    [block_edge[1:], neighbour_edge[:-1]],
                    [block_edge[:-1], neighbour_edge[1:]],
                ]
            )
            pairs = pairs[:, pairs.all(0) & np.diff(pairs, prepend=0).any(0)]
            yield pairs + np.array([[label_offsets[row, column] - 1], [label_offsets[neighbour] - 1]])
