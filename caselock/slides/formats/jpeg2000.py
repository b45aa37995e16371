"""JPEG 2000 and HTJ2K chunks: their colour space, and decoding without any implicit conversion."""

import re
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

_START_OF_CODESTREAM = b"\xff\x4f\xff\x51"
SIGNATURES = (_START_OF_CODESTREAM, b"\0\0\0\x0cjP  ")
_CODING_STYLE = b"\xff\x52"
_SYCC_BOX = re.compile(rb"colr\x01..\0\0\0\x12", re.DOTALL)
_DATA, _NEW_PART, _END = b"\xff\x93", b"\xff\x90\x00\x0a", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[\x94-\xff]")
_BLANK_RUN = bytes(256)


def find_stated_ycbcr(data: bytes) -> bool | None:
    """Return whether `data` decodes to YCbCr, or None if only its container can tell.

    The decoder inverts the codestream's own colour transform, which gives RGB. Only chroma is subsampled.

    Raises:
        ValueError: If `data` has no JPEG 2000 header.
    """
    start = data.index(_START_OF_CODESTREAM)
    samplings = {data[offset : offset + 2] for offset in range(start + 43, start + 52, 3)}
    if len(samplings) > 1 or _SYCC_BOX.search(data, 0, start):
        return True
    offset = start + 2
    while not data.startswith(_CODING_STYLE, offset):
        if not data.startswith(b"\xff", offset):
            raise ValueError("no JPEG 2000 coding style")
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    return False if data[offset + 8] else None


def decode_jpeg2000(data: bytes, labelled_ycbcr: bool) -> tuple[NDArray[Any], bool]:
    """Return the samples of `data` as [y, x, component], and whether they are YCbCr.

    Args:
        data: A codestream or a JP2 file.
        labelled_ycbcr: Whether the container says YCbCr. It counts only if `data` does not tell.

    Raises:
        ValueError: If `data` is cut short, which the decoder would accept.
    """
    if _END not in data[-16:] and data.startswith(_START_OF_CODESTREAM):
        raise ValueError("no end of the JPEG 2000 codestream")
    is_ycbcr = find_stated_ycbcr(data)
    samples = np.asarray(imagecodecs.jpeg2k_decode(data, keepcolorspace=True, planar=False))
    return samples, labelled_ycbcr if is_ycbcr is None else is_ycbcr


def check_aperio_jpeg2000(chunk: bytes) -> None:
    """Raise `ValueError` if `chunk` is not valid Aperio output. The decoder accepts almost anything."""
    coded, end, _ = chunk.partition(_DATA)[2].rpartition(_END)
    if not end or _BLANK_RUN in coded or (_NEW_PART not in coded and _MARKER.search(coded)):
        raise ValueError("not JPEG 2000 data")
