"""Read a file of mitoses, as GeoJSON, as ASAP's XML or as a table."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from caselock.errors import FileError, UnusableSlideError
from caselock.slides.biomarkers.mitoses import Marks, is_mark_class
from caselock.slides.biomarkers.shapes import ANNOTATION_VERSION, UNCLASSIFIED

if TYPE_CHECKING:
    from caselock.slides.reading import Slide

# Normalised header patterns. QuPath's measurement tables have "Centroid X µm" or "Centroid X px".
_POSITIONS = {"{}": None, "{}px": None, "centroid{}px": None, "{}um": 1, "{}μm": 1, "centroid{}μm": 1}
_POSITIONS |= {"centroid{}um": 1, "centroid{}": None, "center{}": None, "centre{}": None}
_QUPATH_POSITIONS = ("centroid{}px", "centroid{}μm", "centroid{}um")
_CLASS_COLUMNS = ("classification", "class", "category", "class_id", "category_id", "is_mitosis")
# These columns may hold identifiers or titles instead, so their values decide whether they are classes.
_AMBIGUOUS_CLASS_COLUMNS = ("label", "type", "name", "mitosis", "prediction")
_IMAGE_COLUMNS = ("image", "image_id", "slide", "slide_id", "file", "file_name", "case_id")
_MAX_CLASS_COUNT = 3


def read_marks(
    path: Path,
    mpp: float | None = None,
    annotation_version: int = ANNOTATION_VERSION,
    slide: Slide | None = None,
) -> Marks:
    """Read the marks in `path`. `mpp` is the size in microns of its pixels, if they are not the image's.

    `annotation_version` is that of the readers, if a stored decision is recomputed. If the marked `slide` is
    given, QuPath's positions are moved from the corner of its bounds to its own.

    Raises:
        FileError: If the file is unreadable, or its classes or images are ambiguous.
    """
    try:
        marks = (
            Marks.from_annotations(path, annotation_version, slide.bounds_offset_px if slide else (0, 0))
            if path.suffix.lower() in (".geojson", ".json", ".xml")
            else _read_table_marks(path, slide)
        )
    except UnusableSlideError as reason:
        raise FileError(f"{path.name}: {reason}.") from None
    except OSError as error:
        raise FileError(f"{path.name}: it cannot be read ({error.strerror}).") from None
    return replace(marks, mpp=marks.mpp or mpp)


def _read_table_marks(path: Path, slide: Slide | None) -> Marks:
    from caselock.intake.headers import ColumnRequest, normalize_header
    from caselock.intake.table import read_headers, read_table
    from caselock.schemas.columns import Column
    from caselock.schemas.settings import Conventions
    from caselock.tasks.ingestion.source import find_empty_cells, raise_first_problem

    candidate_headers = [pattern.format(axis) for pattern in _POSITIONS for axis in "xy"]
    keys = set(map(normalize_header, read_headers(path, candidate_headers, Conventions())))
    pattern = next((pattern for pattern in _POSITIONS if pattern.format("x") in keys), "{}")
    mapping = {axis: pattern.format(axis) for axis in "xy"}
    columns = [Column(name=axis, kind="number") for axis in "xy"]
    optional_names = (*_CLASS_COLUMNS, *_AMBIGUOUS_CLASS_COLUMNS, *_IMAGE_COLUMNS, "num_points")
    requested_columns = ColumnRequest(
        [*columns, *(Column(name=name, kind="category", optional=True) for name in optional_names)],
        mapping,
        "Name the positions x and y, or x_um and y_um.",
    )
    table = read_table(
        path, requested_columns, Conventions(), remedies={"number": "Save it with a decimal point"}
    )
    raise_first_problem(
        table.name, [table.problems, find_empty_cells(table, "x"), find_empty_cells(table, "y")]
    )
    cells = {name: table.values[name].cast(str) for name in optional_names}
    if any(cells[name].drop_nulls().n_unique() > 1 for name in _IMAGE_COLUMNS):
        raise UnusableSlideError("it has points of several images; give each its own file")
    if (cells["num_points"] != "1").any():
        raise UnusableSlideError("a row stands for several points; export them as GeoJSON")
    class_like_names = [
        name for name in _AMBIGUOUS_CLASS_COLUMNS if _are_classes(cells[name].drop_nulls().to_list())
    ]
    column = next((name for name in (*_CLASS_COLUMNS, *class_like_names) if cells[name].count()), "class")
    names = cells[column].fill_null(UNCLASSIFIED).to_list()
    points, unit_um = table.values.select("x", "y").to_numpy(), _POSITIONS[pattern]
    if slide and pattern in _QUPATH_POSITIONS:
        points = points + [offset * (slide.mpp if unit_um else 1) for offset in slide.bounds_offset_px]
    return Marks.from_names(points, names, unit_um)


def _are_classes(values: list[str]) -> bool:
    """Return whether `values` are classes. Integers qualify only if they repeat, which identifiers do not."""
    distinct = set(values)
    is_numeric_code = all(map(str.isdecimal, distinct)) and len(distinct) < min(
        len(values), _MAX_CLASS_COUNT + 1
    )
    return is_numeric_code or distinct == {"0", "1"} or any(map(is_mark_class, distinct))
