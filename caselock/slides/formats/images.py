"""Flat PNG and JPEG images, as slides with one level."""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import JpegImagePlugin, PngImagePlugin

from caselock.errors import UnusableSlideError
from caselock.slides.formats.jpeg import START_OF_IMAGE, decode_jpeg
from caselock.slides.formats.source import (
    MAX_REGION_PX,
    SEVERAL_SCANS,
    Level,
    Pixels,
    Source,
    StatedResolution,
    composite_on_white,
    shrink_image,
)

SIGNATURES = (b"\x89PNG\r\n\x1a\n", START_OF_IMAGE)
_UM_PER_INCH = 25_400


def open_flat_image(path: Path, header: bytes) -> Source:
    """Open the PNG or JPEG file `path`, whose first bytes are `header`, as a source.

    Raises:
        UnusableSlideError: If the image is not RGB, is too large, or has several frames.
    """
    is_jpeg = header.startswith(START_OF_IMAGE)
    # Image.open is bypassed, because its pixel limit is lower than MAX_REGION_PX.
    reader = JpegImagePlugin.JpegImageFile if is_jpeg else PngImagePlugin.PngImageFile
    with reader(path) as image:
        (width, height), dpi = image.size, image.info.get("dpi", (0, 0))
        if image.mode not in ("RGB", "RGBA", "P"):
            raise UnusableSlideError("not an H&E slide: the image is not RGB")
        if getattr(image, "n_frames", 1) > 1:
            raise UnusableSlideError(SEVERAL_SCANS)
    if width * height > MAX_REGION_PX:
        raise UnusableSlideError(
            f"the image is over the limit of {MAX_REGION_PX:,} px; save it as a tiled TIFF"
        )

    @cache  # only the requested sizes are held in memory, so training can open many images
    def decode_chunk(_column: int, _row: int, shrink: int) -> Pixels:
        if is_jpeg:
            return shrink_image(decode_jpeg(path.read_bytes(), False, width, height, 1), shrink)
        with reader(path) as image:
            pixels = np.asarray(image.convert("RGBA") if image.mode == "P" else image)
        return shrink_image(composite_on_white(pixels) if pixels.shape[2] == 4 else pixels, shrink)

    level = Level(width, height, width + -width % 64, height + -height % 64, decode_chunk)
    resolutions = (
        [StatedResolution("the image's pixel density", _UM_PER_INCH / dpi[0], _UM_PER_INCH / dpi[1])]
        if all(dpi)
        else []
    )
    return Source("jpeg" if is_jpeg else "png", "direct", [level], resolutions)
