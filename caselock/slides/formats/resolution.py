"""A slide's resolution from its metadata. It is never guessed, since the model would see the wrong scale."""

import math

from caselock.errors import UnusableSlideError
from caselock.slides.formats.source import Source, StatedResolution

# This range excludes the 72 to 600 dots per inch that image editors write by default.
FINEST_MPP, COARSEST_MPP = 0.05, 20.0
MPP_TOLERANCE = 0.05
UM_PER_UNIT = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "micron": 1, "mm": 1e3, "cm": 1e4, "m": 1e6}
# Magnification times microns per pixel is about 10, or about 5 where a 20x objective has a finer camera.
_MIN_PRODUCT, _MAX_PRODUCT = 3, 15
_REMEDY = "give its microns per pixel (mpp)"


def parse_positive_number(text: str | None) -> float | None:
    """Parse `text`, with either decimal mark. Return None unless it is a positive, finite number."""
    try:
        value = float((text or "").replace(",", "."))
    except ValueError:
        return None
    return value if 0 < value < math.inf else None


def get_stated_resolution(source: Source) -> StatedResolution:
    """Return the first plausible resolution in the metadata of `source`.

    Raises:
        UnusableSlideError: If there is none, or the statements, axes or magnification disagree.
    """
    plausible = [
        resolution for resolution in source.resolutions if FINEST_MPP <= resolution.mpp_x <= COARSEST_MPP
    ]
    if not plausible:
        raise UnusableSlideError(f"the slide's resolution is missing; {_REMEDY}")
    first = plausible[0]
    for resolution in plausible:
        if not math.isclose(resolution.mpp_x, resolution.mpp_y, rel_tol=MPP_TOLERANCE):
            raise _build_contradiction_error(
                f"{resolution.mpp_x:.3g} um/px across and {resolution.mpp_y:.3g} down"
            )
        if not math.isclose(resolution.mpp_x, first.mpp_x, rel_tol=MPP_TOLERANCE):
            raise _build_contradiction_error(
                f"{first.mpp_x:.3g} um/px in {first.source}, {resolution.mpp_x:.3g} in {resolution.source}"
            )
    if source.magnification and not _MIN_PRODUCT <= source.magnification * first.mpp_x <= _MAX_PRODUCT:
        raise _build_contradiction_error(f"{first.mpp_x:.3g} um/px at {source.magnification:g}x")
    return first


def _build_contradiction_error(detail: str) -> UnusableSlideError:
    return UnusableSlideError(f"the slide's resolution is contradictory ({detail}); {_REMEDY}")
