"""Read the annotations of an XML file, as ASAP writes them."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import ElementTree

from caselock.errors import UnusableSlideError
from caselock.slides.biomarkers.shapes import UNCLASSIFIED, Shape

# ASAP itself rasterises a spline as the polygon of its control points.
_KINDS = {
    **dict.fromkeys(("polygon", "rectangle", "spline"), "Polygon"),
    **dict.fromkeys(("dot", "pointset"), "Point"),
    "measurement": "LineString",
}


def read_asap_shapes(path: Path) -> list[Shape]:
    """Return every shape in the ASAP file at `path`. An annotation's class is the name of its group.

    Raises:
        UnusableSlideError: If the file is invalid, or is another program's XML.
    """
    try:
        root = ElementTree.fromstring(path.read_bytes())
        if root.tag != "ASAP_Annotations":
            raise UnusableSlideError("the XML file is not in ASAP's format; export its outlines as GeoJSON")
        return [shape for annotation in root.iter("Annotation") for shape in _iter_shapes(annotation)]
    except ParseError as error:
        raise UnusableSlideError(f"the file is not valid XML, at line {error.position[0]:,}") from None
    except (LookupError, ValueError):
        raise UnusableSlideError("the ASAP file has an annotation without a valid Type, X or Y") from None


def _iter_shapes(annotation: Element) -> Iterator[Shape]:
    coordinates = sorted(annotation.iter("Coordinate"), key=lambda element: int(element.get("Order", 0)))
    if not coordinates:
        return
    # ASAP writes the decimal mark of the system's locale.
    points = np.array(
        [[float(element.attrib[axis].replace(",", ".")) for axis in "XY"] for element in coordinates]
    )
    annotation_type, group = annotation.attrib["Type"].lower(), annotation.get("PartOfGroup", "")
    if annotation_type == "rectangle" and len(points) == 2:
        (left, top), (right, bottom) = points
        points = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
    name, kind = UNCLASSIFIED if group in ("", "None") else group, _KINDS[annotation_type]
    for ring in np.split(points, len(points)) if kind == "Point" else [points]:
        yield Shape(name, annotation.get("Name", ""), False, kind, [ring])
