"""Convert annotated outlines to a mask: select the tissue polygons and determine their drawing order."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from caselock.errors import UnusableSlideError
from caselock.runtime.names import join_names
from caselock.slides.biomarkers.annotation_files import detect_annotation_format, read_shapes
from caselock.slides.biomarkers.classes import REQUIRED_CLASSES, ClassMap, Tissue, normalise_name, parse_code
from caselock.slides.biomarkers.masks import Mask, make_grid
from caselock.slides.biomarkers.polygons import Polygons
from caselock.slides.biomarkers.shapes import ANNOTATION_VERSION, BULK, UNCLASSIFIED, ZONE, Shape

_EXCLUSION_NAMES = ("ignore", "exclude", "undetermined")


def read_outlines(
    path: Path,
    mpp: float,
    classes: ClassMap,
    block_px: int,
    version: int = ANNOTATION_VERSION,
    bounds_offset_px: tuple[int, int] = (0, 0),
) -> Mask:
    """Rasterise the outlines in `path`, whose positions are in pixels of `mpp` microns.

    A pixel belongs to the smallest outline that contains its centre, so the order in the file has no effect.
    Exclusions are drawn on top of everything, and unlabelled tissue underneath. `version` and
    `bounds_offset_px` are passed to `read_shapes`.

    Raises:
        UnusableSlideError: If there is no tissue outline, a class is unknown, or positions are negative.
    """
    shapes = read_shapes(path, version, bounds_offset_px)
    class_by_name = {
        name: classes.get_class(parse_code(name)) for name in {name for shape in shapes for name in shape[:2]}
    }
    shapes = [
        shape._replace(name=shape.title)
        if shape.name == UNCLASSIFIED and class_by_name[shape.title] is not None
        else shape
        for shape in shapes
        if shape.name not in (BULK, ZONE)
        and not (class_by_name[shape.name] is None and "mito" in shape.name.lower())
    ]
    outlines = _select_outlines(shapes, class_by_name)
    if not outlines:
        raise UnusableSlideError(f"the {detect_annotation_format(path)} file has no outline of tissue")
    polygons = Polygons.from_rings([shape.rings for shape in outlines])
    low, high = polygons.compute_bounds()
    if (-10 * low > high - low).any():  # a manual outline may slightly cross the image's edge
        raise UnusableSlideError("an outline lies at negative positions; they must be in the slide's pixels")
    grid = make_grid(math.ceil(high[:, 0].max()), math.ceil(high[:, 1].max()), block_px)

    tissues = np.array([class_by_name[shape.name] for shape in outlines], np.int64)
    exclusion_names = {name for name in class_by_name if normalise_name(name) in _EXCLUSION_NAMES}
    on_top = np.array([shape.name in exclusion_names for shape in outlines])
    order = np.lexsort((-tissues, -polygons.compute_areas(), tissues != Tissue.UNLABELLED, on_top))
    mask = Mask.from_blocks(grid, polygons.rasterise_blocks(grid, tissues, order), mpp)
    return replace(mask, from_outlines=True, unused_objects=len(shapes) - len(outlines))


def _select_outlines(shapes: list[Shape], class_by_name: dict[str, Tissue | None]) -> list[Shape]:
    """Return the polygons, except unclassified cells, which carry no information about the tissue."""
    outlines = [
        shape
        for shape in shapes
        if shape.kind == "Polygon" and not (shape.is_detection and shape.name == UNCLASSIFIED)
    ]
    if not outlines:
        return []
    if unknown := sorted({shape.name for shape in outlines if class_by_name[shape.name] is None}):
        raise UnusableSlideError(
            f"the outlines have unknown classes ({join_names(unknown, 8)}); "
            f'say what each is in classes, as in "{unknown[0]:.80}=rest"'
        )
    without_area = {class_by_name[shape.name] for shape in shapes} - {
        class_by_name[shape.name] for shape in outlines
    }
    for shape in sorted(REQUIRED_CLASSES.intersection(without_area)):
        raise UnusableSlideError(
            f"only points or lines mark {shape.label}, and they have no area; outline it"
        )
    return outlines
