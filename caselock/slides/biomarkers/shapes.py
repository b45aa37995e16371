"""The shapes that every annotation format is read into.

Positions remain NumPy arrays, because creating a shapely object for every cell would dominate the run time.
"""

from typing import NamedTuple

from caselock.slides.biomarkers.bitmaps import Points

ANNOTATION_VERSION = 2
"""The version of the annotation readers. Stored decisions are recomputed with the one that made them.

Version 1 read only GeoJSON, without nested objects or classes that are serialised as text.
"""
UNCLASSIFIED = "unclassified"
BULK, ZONE = "Tumour bulk", "Near lymphocytes"
"""The class names of the regions that overlays add, which are not tissue."""


class Shape(NamedTuple):
    """One point, line or polygon of an annotation."""

    name: str
    """The name of its class."""
    title: str
    """The object's name, which some files use for the class."""
    is_detection: bool
    """True for an automatic detection, such as a cell, as opposed to a manual annotation."""
    kind: str
    """Point, LineString or Polygon."""
    rings: list[Points]
    """A polygon's exterior and then its holes, or the single point or line."""
    is_from_qupath: bool = False
    """True if QuPath wrote it, so that its positions start at the corner of the slide's bounds."""
