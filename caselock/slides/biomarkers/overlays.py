"""Draw the measured regions as a PNG and as GeoJSON for QuPath. Neither shows a biomarker's value."""

import json
import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import cv2
import imagecodecs
import numpy as np
import shapely
from PIL import Image, ImageDraw
from pydantic_core import to_json

from caselock.schemas.biomarkers import Definitions
from caselock.slides.biomarkers import mitoses, shapes
from caselock.slides.biomarkers.bitmaps import Bitmap, Box, Pixels
from caselock.slides.biomarkers.classes import Tissue
from caselock.slides.biomarkers.masks import Mask
from caselock.slides.biomarkers.measuring import Measurement
from caselock.slides.figure_layout import (
    LINE_HEIGHT_PX,
    MARGIN_PX,
    compose_grid,
    compute_scale_bar,
    load_font,
)
from caselock.slides.reading import Slide

Colour = tuple[int, int, int]
# The paper's hues, in shades that remain distinct under red-green colour blindness.
COLOURS: dict[Tissue, Colour] = {
    Tissue.BACKGROUND: (255, 255, 255),
    Tissue.TUMOUR: (86, 160, 220),
    Tissue.STROMA: (240, 190, 120),
    Tissue.LYMPHOCYTES: (110, 50, 150),
    Tissue.NECROSIS: (214, 110, 170),
    Tissue.FAT: (245, 238, 130),
    Tissue.REST: (110, 190, 160),
    Tissue.UNLABELLED: (110, 190, 160),
}
_BULK, _ZONE, _COUNTED, _EXCLUDED = (0, 0, 0), (200, 30, 0), (255, 235, 0), (215, 215, 215)
_PALETTE = [*COLOURS.values(), _BULK, _ZONE, _EXCLUDED]
_PICTURE_MPP, _MIN_SIDE_PX, _MAX_SIDE_PX = 4, 1200, 3000
_OUTLINE_MPP, _MAX_OUTLINED_PX = 2, 25_000_000
_SWATCH = 14


def write_overlays(
    stem: Path,
    measurement: Measurement,
    definitions: Definitions,
    slide: Slide | None = None,
    captions: Sequence[str] = (),
) -> list[Path]:
    """Write `stem`.png and `stem`.geojson, and return their paths.

    GeoJSON positions are in the pixels of `slide` if it is given, and otherwise in those of the mask. They
    start at the corner of the slide's bounds, as QuPath's do.
    """
    image_path, geojson_path = Path(f"{stem}.png"), Path(f"{stem}.geojson")
    pixels = np.asarray(draw_overlay(measurement, definitions, slide, captions))
    # Pillow would try every row filter, which takes longer than the compression.
    image_path.write_bytes(imagecodecs.png_encode(pixels, level=1, filter=imagecodecs.PNG.FILTER.UP))
    mpp, origin_px = (slide.mpp, slide.bounds_offset_px) if slide else (measurement.mask.mpp, (0, 0))
    geojson_path.write_text(to_geojson(measurement, mpp, captions, origin_px))
    return [image_path, geojson_path]


def draw_overlay(
    measurement: Measurement,
    definitions: Definitions,
    slide: Slide | None = None,
    captions: Sequence[str] = (),
) -> Image.Image:
    """Draw `measurement` with a legend and `captions`, cropped to the tissue and next to any `slide`."""
    mask = measurement.mask
    box = _get_crop_box(mask)
    side = max(box.width, box.height)
    target_side_px = min(max(side * mask.mpp / _PICTURE_MPP, _MIN_SIDE_PX), _MAX_SIDE_PX)
    step, zoom = math.ceil(side / target_side_px), max(int(target_side_px / side), 1)
    mpp = mask.mpp * step / zoom

    def resample_region(region: Mask | Bitmap) -> Any:
        return region.subsample_pixels(step, box).repeat(zoom, 0).repeat(zoom, 1)

    indices = resample_region(mask)
    indices[(indices > 0) & ~resample_region(measurement.cores)] = _PALETTE.index(_EXCLUDED)
    for region, colour in ((measurement.zone, _ZONE), (measurement.bulk, _BULK)):
        inside = resample_region(region).view(np.uint8)
        border = inside > cv2.erode(
            inside, np.ones((3, 3), np.uint8), iterations=2 if mpp < _PICTURE_MPP else 1
        )
        indices[border] = _PALETTE.index(colour)
    image = Image.fromarray(np.array(_PALETTE, np.uint8).take(indices, 0))
    canvas = ImageDraw.Draw(image)
    for points, colour in (
        (measurement.excluded_mitoses, _EXCLUDED),
        (measurement.counted_mitoses, _COUNTED),
    ):
        for centre in ((points - box[:2]) * mask.mpp / mpp).tolist():
            canvas.circle(centre, 4, colour, "black")

    panels = [image]
    if slide:
        x, y = (round(offset * mask.mpp / slide.mpp) for offset in box[:2])
        panels.insert(0, Image.fromarray(slide.read(x, y, *image.size, mpp)))
    page = compose_grid(panels, 2 if image.width < 2 * image.height else 1, [*captions, "", "", ""])
    _draw_legend(page, definitions, mpp)
    return page


def _get_crop_box(mask: Mask) -> Box:
    return mask.tissue.find_bounds() or Box(0, 0, mask.grid.width, mask.grid.height)


def _draw_legend(page: Image.Image, definitions: Definitions, mpp: float) -> None:
    canvas, (bar_px, bar_label) = ImageDraw.Draw(page), compute_scale_bar(mpp)
    rows = [
        [(tissue.label.capitalize(), COLOURS[tissue], "area") for tissue in tuple(Tissue)[1:7]],
        [
            ("Tumour bulk", _BULK, "line"),
            (f"Within {definitions.inflamed_um:g} µm of lymphocytes", _ZONE, "line"),
            ("Core without tumour", _EXCLUDED, "area"),
        ],
        [
            (mitoses.COUNTED, _COUNTED, "point"),
            (mitoses.EXCLUDED, _EXCLUDED, "point"),
            (bar_label, _BULK, "scale"),
        ],
    ]
    for row_index, row in enumerate(rows):
        x, y = float(MARGIN_PX), page.height - (len(rows) - row_index) * LINE_HEIGHT_PX + 4
        for label, colour, kind in row:
            length = bar_px if kind == "scale" else _SWATCH
            if kind == "point":
                canvas.circle((x + _SWATCH / 2, y), 4, colour, "black")
            else:
                canvas.line((x, y, x + length, y), colour, {"area": _SWATCH, "line": 2, "scale": 5}[kind])
            canvas.text((x + length + 6, y), label, "black", load_font(), "lm")
            x += length + 24 + canvas.textlength(label, load_font())


def to_geojson(
    measurement: Measurement, mpp: float, captions: Sequence[str] = (), origin_px: tuple[int, int] = (0, 0)
) -> str:
    """Return `measurement` as GeoJSON in pixels of `mpp` microns, counted from `origin_px`.

    Outlines follow the mask to about 2 um, or more coarsely if the tissue exceeds `_MAX_OUTLINED_PX`.
    """
    mask = measurement.mask
    box = _get_crop_box(mask)
    min_step = math.sqrt(box.width * box.height / _MAX_OUTLINED_PX)
    step, scale = max(round(_OUTLINE_MPP / mask.mpp), math.ceil(min_step)), mask.mpp / mpp
    regions = [(tissue.label.capitalize(), COLOURS[tissue], layer) for tissue, layer in mask.layers.items()]
    regions += [(shapes.BULK, _BULK, measurement.bulk), (shapes.ZONE, _ZONE, measurement.zone)]

    def trace_region(region: Bitmap) -> shapely.Geometry:
        return shapely.transform(
            _trace_outlines(region.subsample_pixels(step, box)), lambda xy: xy * step + box[:2]
        )

    layers = [(name, colour, trace_region(region)) for name, colour, region in regions if region.blocks]
    layers += [
        (mitoses.COUNTED, _COUNTED, shapely.MultiPoint(measurement.counted_mitoses)),
        (mitoses.EXCLUDED, _EXCLUDED, shapely.MultiPoint(measurement.excluded_mitoses)),
    ]
    features = ",".join(
        _format_feature(*layer_entry, scale, origin_px)
        for layer_entry in layers
        if not shapely.is_empty(layer_entry[2])
    )
    description = json.dumps(" ".join(captions))
    return f'{{"type":"FeatureCollection","description":{description},"features":[{features}]}}'


def _format_feature(
    name: str, colour: Colour, geometry: shapely.Geometry, scale: float, origin_px: tuple[int, int]
) -> str:
    """Format a feature as text, several times faster than shapely's own JSON writer."""
    _, points, offsets = shapely.to_ragged_array([geometry])
    coordinates = (points * scale - origin_px).round(2).tolist()
    for level_offsets in offsets:  # rings, polygons, and the collection
        coordinates = [coordinates[start:end] for start, end in pairwise(level_offsets.tolist())]
    feature = {
        "type": "Feature",
        "geometry": {"type": type(geometry).__name__, "coordinates": coordinates[0]},
        "properties": {"objectType": "annotation", "classification": {"name": name, "color": colour}},
    }
    return to_json(feature).decode()


def _trace_outlines(pixels: Pixels) -> shapely.MultiPolygon:
    """Trace along pixel edges. OpenCV traces through pixel centres, so the image is enlarged by 2 first."""
    doubled = (pixels * np.uint16(0x0101)).view(np.uint8).repeat(2, 0)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return shapely.MultiPolygon()
    ring_indices = np.arange(len(contours))
    rings = shapely.linearrings(
        (np.concatenate(contours).reshape(-1, 2) + 1) // 2,
        indices=ring_indices.repeat(list(map(len, contours))),
    )
    parents = hierarchy[0, :, 3]
    shell_indices = np.unique(np.where(parents < 0, ring_indices, parents), return_inverse=True)[1]
    order = np.lexsort((parents, shell_indices))  # each shell precedes its holes
    polygons = np.asarray(shapely.polygons(np.asarray(rings)[order], indices=shell_indices[order]))
    # Pixels that touch at a corner give a ring that touches itself, which QuPath would refuse.
    is_invalid = ~shapely.is_valid(polygons)
    repaired = shapely.buffer(polygons[is_invalid], 0)  # several times faster than make_valid, but heuristic
    is_changed = shapely.area(repaired) != shapely.area(polygons[is_invalid])
    repaired[is_changed] = shapely.make_valid(
        polygons[is_invalid][is_changed], method="structure", keep_collapsed=False
    )
    polygons[is_invalid] = repaired
    return cast(shapely.MultiPolygon, shapely.multipolygons(shapely.get_parts(polygons)))
