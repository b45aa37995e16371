"""Read the objects of a GeoJSON file, as QuPath writes them and as table libraries save them again."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from caselock.errors import UnusableSlideError
from caselock.slides.biomarkers.shapes import UNCLASSIFIED, Shape

_DETECTIONS = ("cell", "detection", "tile", "PathCellObject", "PathDetectionObject", "PathTileObject")
_QUPATH_TYPES = (*_DETECTIONS, "annotation", "PathAnnotationObject")
_CLASS_KEYS = ("classification", "class", "label")
_FLATTENED_CLASS_KEYS = ("classification.name", "classification_name", "class_name", "className")
# A Python dict is not parsed as a literal, because its colour may be written as array([200, 0, 0]).
_NAMES_IN_DICT = re.compile(r"""['"]names?['"]: *(?:array\()?('[^']*'|"[^"]*"|\[[^\]]*\])""")
_QUOTED = re.compile(r"""(['"])(.*?)\1""")


def read_geojson_shapes(path: Path, version: int) -> list[Shape]:
    """Return every shape in the GeoJSON file at `path`, as the `ANNOTATION_VERSION` `version` reads it.

    Raises:
        UnusableSlideError: If the file is invalid.
    """
    data = path.read_bytes()
    try:
        document = json.loads(data.decode(json.detect_encoding(data), "replace"))
        return [
            shape for feature in _iter_features(document, version) for shape in _iter_shapes(feature, version)
        ]
    except json.JSONDecodeError as error:
        raise UnusableSlideError(f"the file is not valid JSON, at line {error.lineno:,}") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        raise UnusableSlideError("the file is not valid GeoJSON") from None


def _iter_features(document: Any, version: int) -> Iterator[dict[str, Any]]:
    if isinstance(document, list):
        for member in document:
            yield from _iter_features(member, version)
    elif document["type"] == "FeatureCollection":
        yield from _iter_features(document["features"], version)
    elif version == 1:
        yield document
    else:
        children = (document.get("properties") or {}).get("childObjects") or document.get("childObjects")
        if isinstance(children, str):
            children = _parse_children(children)
        has_children = isinstance(children, list | dict)
        if "geometry" in document or not has_children:  # the root of a hierarchy has no geometry
            yield document
        if has_children:
            yield from _iter_features(children, version)


def _parse_children(text: str) -> Any:
    if text in ("None", "nan"):
        return None
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise UnusableSlideError(
            "the GeoJSON file has childObjects that are not JSON; export it from QuPath again"
        ) from None


def _iter_shapes(feature: dict[str, Any], version: int) -> Iterator[Shape]:
    properties = feature.get("properties") or {}
    object_type = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    name, title = _get_class_name(properties, version), str(properties.get("name", ""))
    is_from_qupath = object_type in _QUPATH_TYPES or "isLocked" in properties
    if geometry := feature["geometry"] if feature["type"] == "Feature" else feature:
        for kind, rings in _iter_parts(geometry):
            arrays = [np.array(ring, np.float64)[:, :2] for ring in rings]
            if any(array.shape[1:] != (2,) for array in arrays):
                raise ValueError("a position needs x and y")
            yield Shape(name, title, object_type in _DETECTIONS, kind, arrays, is_from_qupath)


def _iter_parts(geometry: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    if geometry["type"] == "GeometryCollection":
        for member in geometry["geometries"]:
            yield from _iter_parts(member)
        return
    kind, coordinates = geometry["type"].removeprefix("Multi"), geometry["coordinates"]
    for part in filter(None, [coordinates] if kind == geometry["type"] else coordinates):
        yield kind, {"Point": [[part]], "LineString": [part], "Polygon": part}[kind]


def _get_class_name(properties: dict[str, Any], version: int) -> str:
    for key in _CLASS_KEYS if version == 1 else _CLASS_KEYS + _FLATTENED_CLASS_KEYS:
        value = properties.get(key)
        if version > 1 and isinstance(value, str | float):
            value = _parse_serialised_class(str(value))
        if isinstance(value, dict):
            value = value.get("name") or ": ".join(value.get("names", []))
        if version > 1 and isinstance(value, list):
            value = ": ".join(map(str, value))
        if value not in (None, ""):
            return str(value)
    return UNCLASSIFIED


@lru_cache
def _parse_serialised_class(text: str) -> Any:
    """Undo a table library's conversion of a classification to JSON, to a Python dict's text, or to NaN."""
    if text in ("nan", "None", "null"):
        return None
    if not text.lstrip().startswith(("{", "[")):
        return text
    with suppress(json.JSONDecodeError):
        return json.loads(text)
    match = _NAMES_IN_DICT.search(text)
    return [name for _, name in _QUOTED.findall(match[1] if match else text)] or text
