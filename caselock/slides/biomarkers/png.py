"""Read a PNG mask in bands of rows, so that memory does not grow with the image's height.

Pillow reads and verifies the chunks, and imagecodecs (libpng) decodes the pixels. Both decode only whole
images, so this module splits the compressed rows into small images for them.
"""

import io
import logging
import struct
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL.PngImagePlugin import ChunkStream, putchunk

from caselock.errors import UnusableSlideError
from caselock.slides.biomarkers.classes import ClassMap
from caselock.slides.biomarkers.masks import Mask, make_banded_grid, split_bands
from caselock.slides.biomarkers.pixel_codes import Palette
from caselock.slides.formats.source import MAX_REGION_PX

# libpng warns of every interlaced image, although it decodes it correctly.
logging.getLogger("imagecodecs").setLevel(logging.ERROR)

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">IIBBxxB")
_GREY, _PALETTE = 0, 3
_CHANNELS = {_GREY: 1, 2: 3, 4: 2, 6: 4}
_DECODE_BUFFER_BYTES = 1 << 22
_MAX_UNBANDED_BYTES = 128 << 20


class _Header(NamedTuple):
    width: int
    height: int
    depth: int
    colour: int
    interlaced: int

    @property
    def row_bytes(self) -> int:
        return 1 + -(-self.width * self.depth * _CHANNELS[self.colour] // 8)


def read_png(path: Path, mpp: float, classes: ClassMap, block_px: int) -> Mask:
    """Read the PNG mask at `path`. See `read_mask` for the parameters.

    Raises:
        UnusableSlideError: If the file is truncated, has unknown codes, or is interlaced and too large.
    """
    with path.open("rb") as file:
        chunks, leading_chunks, palette = _iter_chunks(file), dict[bytes, bytes](), None
        while b"IDAT" not in leading_chunks:
            leading_chunks.update([next(chunks)])
        header = _Header(*_HEADER.unpack(leading_chunks[b"IHDR"]))
        if _HEADER.pack(*header) != leading_chunks[b"IHDR"]:
            raise UnusableSlideError("the mask file is damaged: its PNG header is invalid")
        if header.colour == _PALETTE:
            colours = np.frombuffer(leading_chunks[b"PLTE"], np.uint8).reshape(-1, 3)
            header, palette = (
                header._replace(colour=_GREY),
                Palette(colours, leading_chunks.get(b"tRNS", b"")),
            )
        grid = make_banded_grid(header.width, header.height, block_px)
        deflated = filter(
            None, chain([leading_chunks[b"IDAT"]], (data for kind, data in chunks if kind == b"IDAT"))
        )
        if header.interlaced:
            bands = _iter_interlaced_bands(header, deflated, grid.side)
        elif header.depth >= 8 and header.row_bytes * header.height <= _MAX_UNBANDED_BYTES:
            bands = _iter_small_image_bands(header, b"".join(deflated), grid.side)
        else:
            bands = _iter_bands(header, deflated, grid.side)
        return Mask.from_image_blocks(grid, split_bands(grid, bands), mpp, classes, palette)


def _iter_bands(header: _Header, deflated: Iterator[bytes], band_height: int) -> Iterator[NDArray[Any]]:
    """Yield bands of `band_height` rows.

    A row's filter may refer to the previous row, so every small image starts with that row, unfiltered.
    """
    row_bytes = header.row_bytes
    inflater, previous_row = zlib.decompressobj(), bytes(row_bytes)
    step = max(_DECODE_BUFFER_BYTES // row_bytes, 1)
    # Row filters operate on bytes, including padding bits, so packed rows are decoded as 8-bit pixels.
    decoded_as = header._replace(width=row_bytes - 1, depth=8) if header.depth < 8 else header

    def decode_rows(count: int) -> NDArray[Any]:
        nonlocal previous_row
        filtered_rows = bytearray(previous_row)
        while missing := (count + 1) * row_bytes - len(filtered_rows):
            compressed = inflater.unconsumed_tail or next(deflated, b"")
            filtered_rows += (inflated := inflater.decompress(compressed, missing))
            if not (compressed or inflated) or (inflater.eof and len(inflated) < missing):
                raise UnusableSlideError("the mask file is truncated")
        pixels = _decode_image(decoded_as._replace(height=count + 1), zlib.compress(filtered_rows, 0))
        previous_row = b"\0" + pixels[-1].astype(pixels.dtype.newbyteorder(">")).tobytes()
        if header.depth >= 8:
            return pixels[1:]
        unpacked = imagecodecs.packints_decode(
            pixels[1:].tobytes(), np.uint8, header.depth, runlen=header.width
        )
        return np.reshape(unpacked, (count, header.width))

    for top in range(0, header.height, band_height):
        size = min(band_height, header.height - top)
        first = decode_rows(min(step, size))
        band = np.empty((size, *first.shape[1:]), first.dtype)
        for start in range(0, size, step):
            band[start : start + step] = decode_rows(min(step, size - start)) if start else first
        yield band


def _iter_small_image_bands(header: _Header, deflated: bytes, band_height: int) -> Iterator[NDArray[Any]]:
    """Decode the image in one call, which takes half the time of `_iter_bands`."""
    try:
        image = _decode_image(header, deflated)
    except imagecodecs.PngError:
        return _iter_bands(header, iter([deflated]), band_height)  # its error names the cause
    return (image[top : top + band_height] for top in range(0, header.height, band_height))


def _iter_interlaced_bands(
    header: _Header, deflated: Iterator[bytes], band_height: int
) -> Iterator[NDArray[Any]]:
    if header.width * header.height > MAX_REGION_PX:
        raise UnusableSlideError(f"the mask is interlaced and over {MAX_REGION_PX:,} px; save it without")
    image = _decode_image(header, b"".join(deflated))
    if header.depth < 8:  # the decoder scales these to 0 to 255
        image //= 255 // (2**header.depth - 1)
    return (image[top : top + band_height] for top in range(0, header.height, band_height))


def _decode_image(header: _Header, deflated: bytes) -> NDArray[Any]:
    file = io.BytesIO()
    file.write(SIGNATURE)
    for kind, data in ((b"IHDR", _HEADER.pack(*header)), (b"IDAT", deflated), (b"IEND", b"")):
        putchunk(file, kind, data)
    return np.asarray(imagecodecs.png_decode(file.getvalue()))


def _iter_chunks(file: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    file_size, stream = file.seek(0, io.SEEK_END), ChunkStream(file)
    file.seek(len(SIGNATURE))
    while file.tell() < file_size:
        kind, _, length = stream.read()
        data = file.read(min(length, file_size))  # a corrupt length must not allocate gigabytes
        stream.crc(kind, data)
        yield kind, data
