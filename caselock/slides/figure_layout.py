"""Layout of images in a grid, with captions and a scale bar."""

import math
import textwrap
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.metadata import distribution

from PIL import Image, ImageDraw, ImageFont

MARGIN_PX, LINE_HEIGHT_PX = 12, 22
_MAX_BAR_PX = 400
_FONT = "matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"


def compose_grid(
    panels: Sequence[Image.Image], column_count: int, captions: Sequence[str], white_index: int | None = None
) -> Image.Image:
    """Lay out `panels`, all of one size, in `column_count` columns on white, with `captions` below.

    With `white_index`, the panels and the result hold palette indices, of which 0 to `white_index` are greys.
    """
    step_x, step_y = (side + MARGIN_PX for side in panels[0].size)
    width, top = (
        max(min(column_count, len(panels)) * step_x, 760),
        -(-len(panels) // column_count) * step_y + MARGIN_PX,
    )
    lines = [line for caption in captions for line in textwrap.wrap(caption, width // 8) or [""]]
    size = width + MARGIN_PX, top + len(lines) * LINE_HEIGHT_PX + MARGIN_PX // 2
    page = Image.new("RGB", size, "white") if white_index is None else Image.new("L", size, white_index)
    for index, panel in enumerate(panels):
        page.paste(
            panel, (MARGIN_PX + index % column_count * step_x, MARGIN_PX + index // column_count * step_y)
        )
    for index, line in enumerate(lines):
        page.paste("black", (MARGIN_PX, top + index * LINE_HEIGHT_PX), _render_text_mask(line))
    return page


@lru_cache(maxsize=16)
def _render_text_mask(line: str) -> Image.Image:
    """Cached, because rendering a legend takes longer than drawing a map without its slide."""
    mask = Image.new("L", (math.ceil(load_font().getlength(line)) + MARGIN_PX, LINE_HEIGHT_PX))
    ImageDraw.Draw(mask).text((0, 0), line, "white", load_font())
    return mask


def compute_scale_bar(mpp: float) -> tuple[float, str]:
    """Return the length in pixels, and the label, of a power-of-ten distance at `mpp` um/px."""
    length_um = 10 ** math.floor(math.log10(_MAX_BAR_PX * mpp))
    return length_um / mpp, f"{length_um:g} µm" if length_um < 1000 else f"{length_um / 1000:g} mm"


@cache
def load_font() -> ImageFont.FreeTypeFont:
    """Load Matplotlib's font, which covers many alphabets, without the slow Matplotlib import."""
    return ImageFont.truetype(str(distribution("matplotlib").locate_file(_FONT)), 14)
