"""Attention heatmaps: an overlay, the top tiles, and GeoJSON for QuPath.

Attention shows which tiles weighed most, not which are malignant, and does not reveal the score.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from caselock.slides.figure_layout import (
    LINE_HEIGHT_PX,
    MARGIN_PX,
    compose_grid,
    compute_scale_bar,
    load_font,
)
from caselock.slides.formats.features import Features

if TYPE_CHECKING:  # a child process that draws a map without its slide does not need these slow imports
    from caselock.slides.reading import Slide
    from caselock.stats.arrays import Floats, Ints

TOP_TILE_COUNT = 12
_MAP_PX, _TILE_PX = 1024, 256
_FLOOR_QUANTILE, _LABEL_PX = 0.1, 22
_BGR_COLOURS = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_INFERNO)
_COLOURS = np.asarray(_BGR_COLOURS, np.uint8).reshape(256, 3)[:, ::-1]
_OVERLAY_ALPHA, _COLOUR_BAR_PX = 165, 256
# A map without its slide is a palette image, which is encoded ten times as fast. Greys precede the colours.
_GREY_COUNT, _BACKGROUND_INDEX = 32, 23
_PALETTE = np.vstack(
    [
        np.linspace(0, 255, _GREY_COUNT).astype(np.uint8)[:, None].repeat(3, 1),
        _COLOURS[np.linspace(0, 255, 256 - _GREY_COUNT).astype(np.uint8)],
    ]
).tobytes()
_FEATURE_TEMPLATE = (
    '{"type":"Feature","geometry":{"type":"Polygon","coordinates":[[[%d,%d],[%d,%d],[%d,%d],[%d,%d],[%d,%d]]]},'
    '"properties":{PROPERTIES,"measurements":{"attention":%.8g,"scaled attention":%.6g}}}'
)
_LEGEND = "Attention within this case, from least (left) to most (right). It is not a diagnosis."


@dataclass(frozen=True)
class TileMap:
    """The attention of one slide's tiles. `coords` and `size` are in level-0 pixels."""

    coords: "Ints"
    size: int
    attention: "Floats"
    """Each tile's attention weight. The weights of a case sum to 1."""
    scaled_attention: "Floats"
    """The log attention, scaled from 0 at the case's 10th percentile to 1 at its maximum."""

    @property
    def top_indices(self) -> "Ints":
        """The indices of the tiles with the most attention, highest first."""
        return np.argsort(-self.attention, kind="stable")[:TOP_TILE_COUNT]


def build_tile_maps(slides: Sequence[Features], log_attention: "Floats") -> list[TileMap | None]:
    """Split a bag's attention by slide, on one common scale.

    Args:
        slides: The features of each slide, in the bag's order.
        log_attention: One value for each tile of the bag.

    Returns:
        A map for each slide, or None for one whose features have no positions.
    """
    # A scale from the minimum would be dominated by a few outlying tiles at the tissue's edge.
    floor = np.quantile(log_attention, _FLOOR_QUANTILE)
    scaled = ((log_attention - floor) / (log_attention.max() - floor or 1)).clip(0)
    ends = np.cumsum([len(slide.values) for slide in slides])[:-1]
    return [
        None
        if slide.coords is None
        else TileMap(
            slide.coords,
            slide.tile_size_level0 or _infer_tile_size(slide.coords),
            np.exp(slide_log_attention),
            slide_scaled,
        )
        for slide, slide_log_attention, slide_scaled in zip(
            slides, np.split(log_attention, ends), np.split(scaled, ends), strict=True
        )
    ]


def write_heatmap(stem: Path, tiles: TileMap, captions: Sequence[str]) -> None:
    """Write `stem`.png and `stem`.geojson for `tiles`, without the slide's image."""
    Path(f"{stem}.geojson").write_text(format_geojson(tiles, captions))
    draw_attention(tiles, captions).save(f"{stem}.png", compress_level=1)


def write_slide_heatmap(
    stem: Path, tiles: TileMap, path: Path, mpp: float | None, captions: Sequence[str]
) -> None:
    """Write `stem`.png, `stem`.geojson and `stem`-top-tiles.png for the `tiles` of the slide `path`.

    `mpp` is its resolution in um/px, overriding the file's.
    """
    from caselock.slides.reading import open_slide

    with open_slide(path, mpp) as slide:
        pictures = {
            ".png": draw_slide_attention(tiles, slide, captions),
            "-top-tiles.png": draw_top_tiles(tiles, slide, captions),
        }
        Path(f"{stem}.geojson").write_text(format_geojson(tiles, captions, slide.bounds_offset_px))
    for suffix, picture in pictures.items():
        picture.save(f"{stem}{suffix}", compress_level=1)


def draw_attention(tiles: TileMap, captions: Sequence[str] = ()) -> Image.Image:
    """Draw the attention of `tiles` on a plain background, with `captions` below."""

    def get_palette_indices(levels: "Floats") -> NDArray[np.uint8]:
        return _GREY_COUNT + _quantise_levels(levels, 256 - _GREY_COUNT)

    extent = (tiles.coords.max(0).clip(0) + tiles.size).tolist()
    scale = min(_MAP_PX / max(extent), 16 / tiles.size)
    panel = Image.new("L", _scale_size(extent, scale), _BACKGROUND_INDEX)
    _fill_tiles(panel, tiles, scale, get_palette_indices(tiles.scaled_attention).tolist())
    page = compose_grid([panel], 1, [*captions, _LEGEND, ""], _GREY_COUNT - 1)
    _paste_colour_bar(page, get_palette_indices(np.linspace(0, 1, _COLOUR_BAR_PX)))
    page.putpalette(_PALETTE)
    return page


def draw_slide_attention(tiles: TileMap, slide: "Slide", captions: Sequence[str] = ()) -> Image.Image:
    """Draw the thumbnail of `slide` beside the attention of `tiles`, with `captions` below."""
    extent = slide.info.width, slide.info.height
    scale = min(_MAP_PX / max(extent), 1)
    thumbnail = Image.fromarray(slide.read_thumbnail(_MAP_PX)).resize(_scale_size(extent, scale))
    layer = Image.new("RGBA", thumbnail.size)
    colours = _COLOURS[_quantise_levels(tiles.scaled_attention)].tolist()
    _fill_tiles(layer, tiles, scale, [(*colour, _OVERLAY_ALPHA) for colour in colours])
    overlay = Image.alpha_composite(thumbnail.convert("L").convert("RGBA"), layer)
    canvas = ImageDraw.Draw(overlay)
    labelled = np.empty((0, 2))
    for rank, centre in enumerate((tiles.coords[tiles.top_indices] + tiles.size / 2) * scale, 1):
        if (np.abs(labelled - centre).max(1) >= _LABEL_PX).all():
            canvas.text(
                centre.tolist(), str(rank), "white", load_font(), "mm", stroke_width=2, stroke_fill="black"
            )
            labelled = np.vstack([labelled, centre])

    column_count = 2 if thumbnail.width < 2 * thumbnail.height else 1
    page = compose_grid([thumbnail, overlay], column_count, [*captions, _LEGEND, ""])
    _paste_colour_bar(page, _COLOURS[_quantise_levels(np.linspace(0, 1, _COLOUR_BAR_PX))])
    if slide.info.mpp:
        length, label = compute_scale_bar(slide.info.mpp / scale)
        canvas = ImageDraw.Draw(page)
        x, y = 2 * MARGIN_PX + _COLOUR_BAR_PX, page.height - LINE_HEIGHT_PX * 3 // 4
        canvas.line([x, y, x + length, y], "black", 4)
        canvas.text((x + length + 6, y), label, "black", load_font(), "lm")
    return page


def draw_top_tiles(tiles: TileMap, slide: "Slide", captions: Sequence[str] = ()) -> Image.Image:
    """Draw the tiles of `slide` with the most attention, with `captions` below."""
    panels = []
    for rank, (x, y) in enumerate(tiles.coords[tiles.top_indices].tolist(), 1):
        panel = Image.fromarray(slide.read_scaled(x, y, _TILE_PX, _TILE_PX, tiles.size / _TILE_PX))
        label = f"{rank}: x {x}, y {y}"
        ImageDraw.Draw(panel).text((6, 4), label, "white", load_font(), stroke_width=2, stroke_fill="black")
        panels.append(panel)
    return compose_grid(panels, 4, [*captions, "The tiles with the most attention."])


def format_geojson(tiles: TileMap, captions: Sequence[str] = (), origin_px: tuple[int, int] = (0, 0)) -> str:
    """Return every tile with its measurements, then the top tiles as annotations, in QuPath's layout.

    Positions are counted from `origin_px`, because QuPath crops a slide to its bounds.
    """

    # A template is several times as fast as `json.dumps`, and every value in it is a number.
    def format_features(indices: "Ints | slice", properties: str, property_values: "Ints") -> str:
        corners = (tiles.coords[indices] - origin_px).T
        (x, y), (right, bottom) = corners.tolist(), (corners + tiles.size).tolist()
        ring = x, y, right, y, right, bottom, x, bottom, x, y
        measurements = tiles.attention[indices].tolist(), tiles.scaled_attention[indices].tolist()
        template = _FEATURE_TEMPLATE.replace("PROPERTIES", properties)
        rows = zip(*ring, *property_values.T.tolist(), *measurements, strict=True)
        return ",".join([template % row for row in rows])

    colours, top = _COLOURS[_quantise_levels(tiles.scaled_attention)].astype(np.int64), tiles.top_indices
    tile_features = format_features(slice(None), '"objectType":"tile","color":[%d,%d,%d]', colours)
    ranks = np.arange(1, len(top) + 1)[:, None]
    annotations = format_features(top, '"objectType":"annotation","name":"Top tile %d"', ranks)
    description, features = json.dumps(" ".join(captions)), f"[{tile_features},{annotations}]"
    return f'{{"type":"FeatureCollection","description":{description},"features":{features}}}'


def _quantise_levels(levels: "Floats", colour_count: int = 256) -> NDArray[np.uint8]:
    return (levels * colour_count).clip(0, colour_count - 1).astype(np.uint8)


def _scale_size(size: Sequence[int], scale: float) -> tuple[int, int]:
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _fill_tiles(
    image: Image.Image, tiles: TileMap, scale: float, colours: Sequence[int | tuple[int, ...]]
) -> None:
    """Where tiles share a pixel, the one with the most attention is drawn last."""
    boxes = (np.hstack([tiles.coords, tiles.coords + tiles.size]) * scale).tolist()
    canvas = ImageDraw.Draw(image)
    for index in np.argsort(tiles.scaled_attention).tolist():
        canvas.rectangle(boxes[index], colours[index])


def _paste_colour_bar(page: Image.Image, colours: NDArray[np.uint8]) -> None:
    colour_bar = Image.fromarray(colours[None].repeat(LINE_HEIGHT_PX // 2, 0))
    page.paste(colour_bar, (MARGIN_PX, page.height - LINE_HEIGHT_PX))


def _infer_tile_size(coords: "Ints") -> int:
    """Return the most common step along a row or column, since CLAM's files do not state the tile size."""
    steps = np.abs(np.diff(coords, axis=0))
    steps = steps[(steps == 0).sum(1) == 1].max(1, initial=0)
    values, counts = np.unique(steps, return_counts=True)
    return int(values[counts.argmax()]) if values.size else _TILE_PX
