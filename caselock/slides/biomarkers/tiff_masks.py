"""Read masks from TIFF files block by block, and write them as pyramidal TIFF."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PLANARCONFIG, TiffFile, TiffPage, TiffWriter

from caselock.errors import UnusableSlideError
from caselock.slides.biomarkers.bitmaps import Box, Key
from caselock.slides.biomarkers.classes import Classes, ClassMap, Tissue
from caselock.slides.biomarkers.masks import BlockReader, Mask, make_banded_grid, make_grid, split_bands
from caselock.slides.biomarkers.pixel_codes import Palette
from caselock.slides.formats import tiff
from caselock.slides.formats.source import MAX_REGION_PX, StatedResolution, open_range_reader

_LOSSY = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.JPEG_LOSSY, COMPRESSION.JPEG_2000_LOSSY)
_TILE_PX, _STEP = 512, 4
_PAGE_NAME = 285
"""The TIFF tag in which caselock stores a mask's missing classes and caution."""


def read_tiff(
    path: Path, resolve_mpp: Callable[[Sequence[StatedResolution]], float], classes: ClassMap, block_px: int
) -> Mask:
    """Read the largest image in `path`. `resolve_mpp` chooses its resolution from those that the file states.

    Raises:
        UnusableSlideError: If the file is truncated, lossy or multi-channel, or has unknown codes.
    """
    tiff.refuse_truncated(path)
    with TiffFile(path) as file, open_range_reader(path) as read:
        page, *others = sorted(
            (candidate.aspage() for candidate in file.pages), key=lambda candidate: -candidate.size
        )
        if page.compression in _LOSSY:
            raise UnusableSlideError(
                "the mask is stored as JPEG, which alters its codes; save it without loss, "
                "or if it is a slide, give a segmenter"
            )
        planes = page.samplesperpixel > 1 and page.planarconfig == PLANARCONFIG.SEPARATE
        stacked = page.imagedepth > 1 or any(page.shape == candidate.shape for candidate in others)
        if planes or stacked or page.samplesperpixel not in (1, 3, 4):
            raise UnusableSlideError("the mask has several channels; save it with one code for each pixel")
        mpp = resolve_mpp(list(tiff.read_resolutions(file, page, None)))
        read_window, width, height = _make_window_reader(page, read), page.imagewidth, page.imagelength
        if page.is_tiled:
            grid = make_grid(width, height, block_px)
            block_readers: Iterable[tuple[Key, BlockReader]] = (
                (key, partial(read_window, grid.get_box(key))) for key in grid.list_keys()
            )
        else:
            grid = make_banded_grid(width, height, block_px)
            tops = range(0, height, grid.side)
            block_readers = split_bands(
                grid, (read_window(Box(0, y, width, min(grid.side, height - y))) for y in tops)
            )
        mask = Mask.from_image_blocks(grid, block_readers, mpp, classes, _read_palette(page))
        if page.software != tiff.SOFTWARE:
            return mask
        metadata = json.loads(page.tags.valueof(_PAGE_NAME, "{}"))
        missing_classes = mask.missing_classes.union(map(Tissue, metadata.get("lacking", ())))
        return replace(
            mask,
            data_note=page.description or None,
            missing_classes=missing_classes,
            caution=metadata.get("caution"),
            caution_version=metadata.get("caution_version", 1),
        )


def _read_palette(page: TiffPage) -> Palette | None:
    if page.colormap is None or page.samplesperpixel > 1:
        return None
    # The standard's colours have 16 bits, and some writers give 8.
    return Palette(page.colormap.T[:256] >> (8 if page.colormap.max() > 255 else 0))


def _make_window_reader(page: TiffPage, read: Callable[[int, int], bytes]) -> Callable[[Box], NDArray[Any]]:
    colours = (page.samplesperpixel,) if page.samplesperpixel > 1 else ()
    chunk_width, chunk_height = (
        page.tilewidth or page.imagewidth,
        page.tilelength or min(page.rowsperstrip, page.imagelength),
    )
    is_raw = page.is_final and not page.is_tiled
    if chunk_width * chunk_height > MAX_REGION_PX and not is_raw:
        raise UnusableSlideError("the mask is stored in pieces too large to read; save it with tiles")
    columns = -(-page.imagewidth // chunk_width)

    # Most tiles of a mask hold a single class, and so have identical compressed bytes.
    @lru_cache(maxsize=max(min((1 << 24) // (chunk_width * chunk_height), 64), 1))
    def decode_chunk(data: bytes, index: int) -> NDArray[Any]:
        samples: NDArray[Any] = np.asarray(page.decode(data, index)[0])[0]
        return samples if colours else samples[..., 0]

    def read_window(box: Box) -> NDArray[Any]:
        if is_raw:
            size = page.nbytes // page.imagelength
            data = read(page.dataoffsets[0] + box.y * size, box.height * size)
            dtype = np.dtype(page.dtype).newbyteorder(page.parent.byteorder)
            rows = np.frombuffer(data, dtype).reshape(box.height, box.width, -1)
            return rows if colours else rows[..., 0]
        codes = np.zeros((box.height, box.width, *colours), page.dtype)
        for row in range(box.y // chunk_height, -(-(box.y + box.height) // chunk_height)):
            for column in range(box.x // chunk_width, -(-(box.x + box.width) // chunk_width)):
                index = row * columns + column
                if count := page.databytecounts[index]:
                    is_interior = (row + 1) * chunk_height <= page.imagelength and (
                        column + 1
                    ) * chunk_width <= page.imagewidth
                    chunk = decode_chunk(read(page.dataoffsets[index], count), 0 if is_interior else index)
                    target, source = box.get_overlap_slices(
                        Box(column * chunk_width, row * chunk_height, chunk_width, chunk_height)
                    )
                    codes[target] = chunk[source]
        return codes

    return read_window


def write_mask(path: Path | str | BytesIO, mask: Mask) -> None:
    """Write `mask` to `path` as a lossless pyramid of default codes, with its mpp and any caution."""
    grid = mask.grid
    rest, caution = np.uint8(Tissue.REST), {"caution": mask.caution, "caution_version": mask.caution_version}
    metadata = json.dumps({"lacking": sorted(mask.missing_classes), **caution})

    def iter_tiles() -> Iterator[Classes]:
        for y in range(0, grid.height, _TILE_PX):
            band = np.minimum(mask.read_classes(Box(0, y, grid.width, _TILE_PX)), rest)
            yield from (band[:, x : x + _TILE_PX] for x in range(0, grid.width, _TILE_PX))

    with TiffWriter(path, bigtiff=grid.width * grid.height > 2**32) as file:
        step = 1
        while step == 1 or max(grid.width, grid.height) * _STEP > step * _TILE_PX:
            file.write(
                iter_tiles() if step == 1 else np.minimum(mask.subsample_pixels(step), rest),
                shape=(-(-grid.height // step), -(-grid.width // step)),
                dtype=np.uint8,
                tile=(_TILE_PX, _TILE_PX),
                photometric="minisblack",
                compression="zlib",
                compressionargs={"level": 1},
                resolution=(1e4 / (mask.mpp * step),) * 2,
                resolutionunit="centimeter",
                subfiletype=int(step > 1),
                description=mask.data_note,
                software=tiff.SOFTWARE,
                metadata=None,
                extratags=[(_PAGE_NAME, "s", 0, metadata, False)],
            )
            step *= _STEP
