"""Point annotations of mitoses and of hard negatives, which are cells that resemble mitoses."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal, Self

import numpy as np

from caselock.errors import UnusableSlideError
from caselock.runtime.names import join_names
from caselock.slides.biomarkers.annotation_files import read_shapes
from caselock.slides.biomarkers.bitmaps import Points
from caselock.slides.biomarkers.classes import normalise_name
from caselock.slides.biomarkers.shapes import ANNOTATION_VERSION, UNCLASSIFIED

COUNTED, EXCLUDED = "Mitosis", "Mitosis, not counted"
_MAX_BOX_PX = 200  # 50 um at 40x
_MITOSES = {"mitosis", "mitoses", "mitotic figure", "mitotic", "positive", "1", "true", "yes", UNCLASSIFIED}
_HARD_NEGATIVES = {"hard negative", "look alike", "imposter", "negative", "0", "false", "no"} | {
    f"{word} {name}" for word in ("non", "not") for name in ("mitosis", "mitotic", "mitotic figure")
}


@lru_cache
def classify_point(name: str) -> Literal["mitosis", "look-alike"] | None:
    """Return the kind of mark that the class `name` denotes, or None if it is unknown."""
    if normalise_name(name) in _MITOSES or name == EXCLUDED:
        return "mitosis"
    return "look-alike" if normalise_name(name) in _HARD_NEGATIVES else None


def is_mark_class(text: str) -> bool:
    """Return whether `text` names a kind of mark, and cannot be an id, a title or a tissue code."""
    return text != UNCLASSIFIED and not text.isdecimal() and classify_point(text) is not None


@dataclass(frozen=True)
class Marks:
    """The marks on one image, as rows of x and y."""

    mitoses: Points
    hard_negatives: Points
    mpp: float | None = None
    """The size of the positions' unit in micrometres, if it is not the image's pixel."""

    @classmethod
    def from_names(cls, points: Points, names: Sequence[str], mpp: float | None = None) -> Self:
        """Split `points` by their class `names`. Unclassified points are mitoses.

        Raises:
            UnusableSlideError: If a class is unknown, if all are "0", or if unclassified points accompany
                classified mitoses, in which case they may be any cell.
        """
        kinds = {name: classify_point(name) for name in set(names)}
        if unknown := sorted(name for name, kind in kinds.items() if kind is None):
            raise UnusableSlideError(
                f'the mitoses have unknown classes ({join_names(unknown, 8)}); use "mitosis", '
                '"hard negative" '
                "or none"
            )
        if UNCLASSIFIED in kinds and list(kinds.values()).count("mitosis") > 1:
            raise UnusableSlideError(
                f"some marks are classed as mitoses, and {names.count(UNCLASSIFIED):,} have no class; "
                'class those as "mitosis" or "hard negative", or remove them'
            )
        if set(kinds) == {"0"}:
            raise UnusableSlideError(
                'every mark is of class 0, which may mean either; write "mitosis" or "hard negative"'
            )
        is_mitosis = np.array([kinds[name] == "mitosis" for name in names], bool)
        return cls(points[is_mitosis], points[~is_mitosis], mpp)

    @classmethod
    def from_annotations(
        cls, path: Path, version: int = ANNOTATION_VERSION, bounds_offset_px: tuple[int, int] = (0, 0)
    ) -> Self:
        """Read the points and box centres in `path`, ignoring tissue outlines and unclassified cells.

        The arguments are those of `read_shapes`.

        Raises:
            UnusableSlideError: If the file is invalid, has shapes but no marks, or has a mark larger than a
                cell.
        """
        shapes = [
            shape._replace(name=shape.title)
            if shape.name == UNCLASSIFIED and is_mark_class(shape.title)
            else shape
            for shape in read_shapes(path, version, bounds_offset_px)
        ]
        points = [shape for shape in shapes if shape.kind == "Point"]
        boxes = [shape for shape in shapes if shape.kind == "Polygon" and classify_point(shape.name)]
        small_boxes = [shape for shape in boxes if np.ptp(shape.rings[0], axis=0).max() <= _MAX_BOX_PX]
        if sum(is_mark_class(shape.name) for shape in small_boxes) < sum(
            is_mark_class(shape.name) for shape in boxes
        ):
            raise UnusableSlideError(f"a mark is over {_MAX_BOX_PX} px across, which is more than one cell")
        marks = points + [shape for shape in small_boxes if shape.name != UNCLASSIFIED]
        if not any(classify_point(shape.name) == "mitosis" for shape in marks):
            marks += [shape for shape in small_boxes if shape.name == UNCLASSIFIED and not shape.is_detection]
        if shapes and not marks:
            raise UnusableSlideError('it has no points, and no small boxes or cells classed as "mitosis"')
        centres = [(shape.rings[0].min(0) + shape.rings[0].max(0)) / 2 for shape in marks]
        return cls.from_names(np.reshape(centres, (-1, 2)), [shape.name for shape in marks])

    def to_pixels(self, mpp: float) -> Self:
        """Return the marks in pixels of `mpp` microns. Marks with no unit are already in those pixels."""
        scale = self.mpp / mpp if self.mpp else 1
        return type(self)(self.mitoses * scale, self.hard_negatives * scale)
