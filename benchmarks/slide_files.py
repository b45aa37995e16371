"""Very large slides in Aperio's layout, made quickly by repeating one block of tissue."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
from tifffile import TiffWriter

from caselock.slides.formats.source import Pixels, shrink_image
from caselock.slides.generated import draw_slide

BLOCK_PX = 3840
_CHUNK_PX = 240
_DOWNSAMPLES = (1, 4, 16)


def draw_tissue_block(mpp: float) -> Pixels:
    """Draw tissue at `mpp`, with noise added so that it compresses about as scanned tissue does."""
    drawn = draw_slide(0, 0.3, size_px=BLOCK_PX, mpp=mpp).image
    inner = drawn[BLOCK_PX // 4 : -BLOCK_PX // 4, BLOCK_PX // 4 : -BLOCK_PX // 4]
    grain = np.random.default_rng(0).integers(0, 28, (BLOCK_PX // 2, BLOCK_PX // 2, 3), np.uint8)
    return np.asarray(
        cv2.subtract(np.tile(inner, (2, 2, 1)), cv2.resize(grain, (BLOCK_PX, BLOCK_PX))), np.uint8
    )


def write_large_slide(
    path: Path, mpp: float, side_px: int, tissue: tuple[int, int], colours: str = "rgb"
) -> Path:
    """Write a square slide in Aperio's layout, and return its path.

    Args:
        path: The file to write.
        mpp: Its resolution, in um/px.
        side_px: Its side.
        tissue: The number of tissue blocks in x and in y. The rest is glass.
        colours: "rgb", as older Aperio scanners store, or "ycbcr", which is subsampled and decodes faster.
    """
    block, subsampling = draw_tissue_block(mpp), (1, 1) if colours == "rgb" else (2, 2)

    def encode_chunk(chunk: Pixels) -> bytes:
        return bytes(
            imagecodecs.jpeg8_encode(chunk.copy(), 70, outcolorspace=colours, subsampling=subsampling)
        )

    def generate_chunks(downsample: int) -> Iterator[bytes]:
        level_block, glass = (
            shrink_image(block, downsample),
            encode_chunk(np.full((_CHUNK_PX, _CHUNK_PX, 3), 243, np.uint8)),
        )
        period = len(level_block) // _CHUNK_PX
        encoded_chunks = [
            [encode_chunk(part) for part in np.hsplit(band, period)]
            for band in np.vsplit(level_block, period)
        ]
        count = math.ceil(side_px // downsample / _CHUNK_PX)
        for row, column in np.ndindex(count, count):
            inside = column // period < tissue[0] and row // period < tissue[1]
            yield encoded_chunks[row % period][column % period] if inside else glass

    with TiffWriter(path, bigtiff=True) as tiff:
        for downsample in _DOWNSAMPLES:
            tiff.write(
                generate_chunks(downsample),
                shape=(side_px // downsample, side_px // downsample, 3),
                dtype=np.uint8,
                tile=(_CHUNK_PX, _CHUNK_PX),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"outcolorspace": colours},
                subsampling=subsampling,
                description=f"Aperio layout, generated\r\n|AppMag = {10 / mpp:.0f}|MPP = {mpp}",
                metadata=None,
            )
    return path


if __name__ == "__main__":
    file, microns, side, across, down, stored_as = sys.argv[1:]
    write_large_slide(Path(file), float(microns), int(side), (int(across), int(down)), stored_as)
