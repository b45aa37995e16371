"""Read a mask from a PNG, TIFF, GeoJSON or ASAP file. The format is detected from the content."""

import math
from collections.abc import Sequence
from pathlib import Path

from caselock.errors import CaselockError, UnusableSlideError
from caselock.slides.biomarkers import png
from caselock.slides.biomarkers.annotation_files import detect_annotation_format
from caselock.slides.biomarkers.classes import ClassMap
from caselock.slides.biomarkers.masks import BLOCK_PX, Mask
from caselock.slides.biomarkers.shapes import ANNOTATION_VERSION
from caselock.slides.formats.resolution import COARSEST_MPP, FINEST_MPP, MPP_TOLERANCE, get_stated_resolution
from caselock.slides.formats.source import Source, StatedResolution


def read_mask(
    path: Path | str,
    mpp: float | None = None,
    classes: ClassMap | None = None,
    block_px: int = BLOCK_PX,
    unstated_mpp: float | None = None,
    force_mpp: bool = False,
    annotation_version: int = ANNOTATION_VERSION,
    bounds_offset_px: tuple[int, int] = (0, 0),
) -> Mask:
    """Read a tissue mask of any size.

    Args:
        path: A PNG, TIFF, GeoJSON or ASAP file.
        mpp: The mask's resolution in microns per pixel. It must agree with any that a TIFF states.
        classes: The meaning of the mask's codes. None selects the default codes.
        block_px: The side of the blocks in which the mask is stored. It changes no result.
        unstated_mpp: The resolution to use if `mpp` is None and the file states none.
        force_mpp: Ignore the resolution that the file states.
        annotation_version: The version of the annotation readers, if a stored decision is recomputed.
        bounds_offset_px: The corner of the annotated slide's bounds, which is added to QuPath's positions.

    Raises:
        UnusableSlideError: If the file is unreadable, lossy or corrupt, has unknown codes, or has a missing
            or conflicting resolution.
    """
    path, classes = Path(path), classes or ClassMap.from_spec()

    def resolve_mpp(stated: Sequence[StatedResolution] = ()) -> float:
        return _choose_mpp([] if force_mpp else stated, mpp, unstated_mpp)

    try:
        with path.open("rb") as file:
            leading_bytes = file.read(1024)
        if leading_bytes.startswith(png.SIGNATURE):
            return png.read_png(path, resolve_mpp(), classes, block_px)
        if leading_bytes.startswith((b"II", b"MM")):
            from caselock.slides.biomarkers.tiff_masks import read_tiff

            return read_tiff(path, resolve_mpp, classes, block_px)
        if detect_annotation_format(path, annotation_version):
            from caselock.slides.biomarkers.outlines import read_outlines

            return read_outlines(path, resolve_mpp(), classes, block_px, annotation_version, bounds_offset_px)
    except (CaselockError, MemoryError, ImportError):
        raise
    except OSError as error:
        raise UnusableSlideError(f"the mask file cannot be read: {error.strerror}") from None
    except Exception:  # parsers fail in many ways on damaged files, and their messages name the file
        raise UnusableSlideError("the mask file is damaged or incomplete") from None
    if leading_bytes.startswith(b"\xff\xd8"):
        raise UnusableSlideError("the mask is a JPEG, which alters its codes; save it as PNG")
    raise UnusableSlideError("the mask is not a PNG, TIFF or GeoJSON file")


def _choose_mpp(stated: Sequence[StatedResolution], mpp: float | None, unstated_mpp: float | None) -> float:
    stated = [resolution for resolution in stated if FINEST_MPP <= resolution.mpp_x <= COARSEST_MPP]
    if not stated:
        if (mpp := unstated_mpp if mpp is None else mpp) is None:
            raise UnusableSlideError("the mask's resolution is missing; give its microns per pixel (mpp)")
        return mpp
    file_resolution = stated[0] if mpp else get_stated_resolution(Source("tiff", "direct", [], stated))
    if mpp is None:
        return (file_resolution.mpp_x + file_resolution.mpp_y) / 2
    for axis_mpp in (file_resolution.mpp_x, file_resolution.mpp_y):
        if not math.isclose(mpp, axis_mpp, rel_tol=MPP_TOLERANCE):
            raise UnusableSlideError(
                f"the mask states {axis_mpp:.4g} um/px, and {mpp:g} was given; leave that out, or if the "
                "file is wrong add --force-mpp (in a study, force_mpp = true)"
            )
    return mpp
