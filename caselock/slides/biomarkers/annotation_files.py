"""Read the shapes of a GeoJSON or ASAP file. The format is detected from the content."""

from pathlib import Path
from typing import Literal

import numpy as np

from caselock.errors import UnusableSlideError
from caselock.slides.biomarkers.geojson import read_geojson_shapes
from caselock.slides.biomarkers.shapes import ANNOTATION_VERSION, Shape

MAX_BYTES = 256 << 20
_MAX_COORDINATE_PX = 1e9
_PADDING = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"


def detect_annotation_format(
    path: Path, version: int = ANNOTATION_VERSION
) -> Literal["GeoJSON", "XML"] | None:
    """Return the format of the file at `path`, or None if the readers of `version` do not know it."""
    with path.open("rb") as file:
        first_byte = file.read(1024).lstrip(_PADDING)[:1]
    if first_byte in (b"{", b"["):
        return "GeoJSON"
    return "XML" if first_byte == b"<" and version > 1 else None


def read_shapes(
    path: Path, version: int = ANNOTATION_VERSION, bounds_offset_px: tuple[int, int] = (0, 0)
) -> list[Shape]:
    """Return every shape in the file at `path`, with multi-part geometries split into their parts.

    Args:
        path: A GeoJSON or ASAP file.
        version: The `ANNOTATION_VERSION` to read it with.
        bounds_offset_px: The corner of the annotated slide's bounds. QuPath crops a slide to its bounds, so
            this is added to the positions that QuPath wrote.

    Raises:
        UnusableSlideError: If the file exceeds `MAX_BYTES`, is invalid, or has a non-finite position.
    """
    file_format = detect_annotation_format(path, version) or "GeoJSON"
    if path.stat().st_size > MAX_BYTES:
        raise UnusableSlideError(f"the {file_format} file is over the limit of {MAX_BYTES >> 20} MB")
    if file_format == "XML":
        from caselock.slides.biomarkers.asap import read_asap_shapes

        shapes = read_asap_shapes(path)
    else:
        shapes = read_geojson_shapes(path, version)
    positions = np.vstack([np.zeros((1, 2)), *(ring for shape in shapes for ring in shape.rings)])
    if not np.abs(positions).max() < _MAX_COORDINATE_PX:
        raise UnusableSlideError(f"the {file_format} file has a position that is not a number of pixels")
    if any(bounds_offset_px) and any(shape.is_from_qupath for shape in shapes):
        return [shape._replace(rings=[ring + bounds_offset_px for ring in shape.rings]) for shape in shapes]
    return shapes
