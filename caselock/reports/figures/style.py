"""The colours, sizes and line styles of every figure."""

from collections.abc import Iterator
from itertools import chain, cycle

INK, MUTED, RULE = "#1d2733", "#5b6673", "#e1e5ea"
BLUE, ORANGE, GREEN, PINK, RED = "#1f5fa8", "#c2571a", "#1b7a62", "#cc79a7", "#b3261e"
WIDTH, FONT, SMALL_FONT = 330, 9.5, 8.5
"""In points. Two figures fit across a page, and one across a phone."""

LineStyle = tuple[str, tuple[float, ...]]
"""A colour, and the lengths of dashes and gaps."""


def cycle_line_styles() -> Iterator[LineStyle]:
    """Return line styles that differ under red-green colour blindness. From the third on they are dashed."""
    dashes = chain([(), ()], cycle([(5, 2), (1.5, 1.5), (7, 2, 1.5, 2)]))
    return zip(cycle([BLUE, ORANGE, GREEN, PINK, INK]), dashes)
