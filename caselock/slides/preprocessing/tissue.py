"""Detection of tissue and ink from the hue and saturation of an overview at about 8 um/px.

The saturation threshold is low and fixed. One fitted to the slide, as Otsu's is, loses fat and pale stroma.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from caselock.slides.formats.source import WHITE, Pixels

Mask = NDArray[np.bool_]
_MIN_SATURATION = 7
_MAX_GLASS_SATURATION = 14
_FAT_CELL_UM, _INK_STROKE_UM, _INK_FRINGE_UM = 90, 24, 120
_MARGIN_DYE_UM, _INK_HALO_UM, _COARSE_MPP = 100, 60, 24
_TEXTURE_WINDOW_UM, _MIN_TEXTURE = 56, 2
_MIN_TRANSLUCENT_VALUE, _MAX_PADDING_VALUE = 50, 3
_JPEG_BLOCK_PX, _MAX_STROKE_UM = 8, 3000


@dataclass(frozen=True)
class HsvRange:
    """A range of colours. Hue is in degrees and may wrap past 360; saturation and value run from 0 to 255."""

    hue: tuple[int, int] = (0, 359)
    saturation: tuple[int, int] = (0, 255)
    value: tuple[int, int] = (0, 255)

    def select_pixels(self, hsv: Pixels) -> Mask:
        """Return the mask of the pixels of `hsv`, in OpenCV's encoding, that lie in this range."""

        def select_hues(low: int, high: int) -> Mask:
            minimum, maximum = np.array([(low // 2, high // 2), self.saturation, self.value]).T.copy()
            return np.asarray(cv2.inRange(hsv, minimum, maximum) > 0)

        low, high = self.hue
        return select_hues(low, high) if high < 360 else select_hues(low, 359) | select_hues(0, high - 360)


# Crowded nuclei in a thick or overstained section are as dark, but deep purple.
_NEARLY_BLACK = [
    HsvRange(value=(0, 10)),
    HsvRange((10, 245), value=(0, 45)),
    HsvRange((0, 359), (0, 150), (0, 45)),
]
# Each pen has a core of colours that H&E does not reach, and a fringe that counts only beside a core.
_PENS = {
    "green": ([HsvRange((70, 205), (30, 255))], [HsvRange((60, 235))]),
    "blue": ([HsvRange((206, 225), (110, 255)), HsvRange((226, 243), (180, 255))], [HsvRange((180, 243))]),
    "red": ([HsvRange((352, 372), (195, 255))], [HsvRange((352, 380))]),
    "black": (
        [*_NEARLY_BLACK, HsvRange(saturation=(0, 35), value=(0, 110))],
        [HsvRange(saturation=(0, 150), value=(0, 70)), HsvRange(saturation=(0, 25), value=(0, 200))],
    ),
}
# Blood and strongly eosinophilic tissue reach these colours too, but seldom as a wide and even area.
_DARK_RED, _MEDIUM_RED = (
    HsvRange((344, 375), (140, 255), (0, 150)),
    HsvRange((350, 372), (150, 255), (0, 200)),
)
_RED_FRINGE = HsvRange((344, 380))
_DUST = HsvRange((16, 225), (0, 19))
_HAEMATOXYLIN_AND_EOSIN = HsvRange((246, 365))


@dataclass(frozen=True)
class TissueMask:
    """The tissue and ink of an overview, and the measures that show whether its stain is H&E."""

    tissue: Mask
    ink: Mask
    h_and_e_fraction: float  # of the stain, weighted by saturation
    dark_field: bool


def find_tissue(overview: Pixels, mpp: float, version: int = 2) -> TissueMask:
    """Segment the RGB `overview`, of `mpp` um/px, into tissue, ink and glass.

    `version` is `Tiling.tissue_version`.
    """
    hsv = _convert_to_hsv(_balance_white(overview))
    dark, light = HsvRange(value=(0, 60)), HsvRange(saturation=(0, 150), value=(150, 255))
    dark_field = bool(dark.select_pixels(hsv).mean() > 0.5 and light.select_pixels(hsv).mean() < 0.005)
    if version > 1:
        hsv[_find_black_padding(hsv, mpp)] = (0, 0, WHITE)
    ink = np.zeros(hsv.shape[:2], bool)
    for core, fringes in _find_ink_cores(hsv, mpp, version):
        if core.any():
            ink |= core | (
                _apply_morphology(core, cv2.MORPH_DILATE, 2 * _INK_FRINGE_UM / mpp)
                & _select_any(fringes, hsv)
            )
    stained = HsvRange(saturation=(_MIN_SATURATION, 255)).select_pixels(hsv)
    ink &= stained | HsvRange(value=(0, 200)).select_pixels(hsv)
    stained &= ~ink & ~_DUST.select_pixels(hsv)
    stain = np.where(stained, hsv[..., 1], 0)
    h_and_e = stain.sum(where=_HAEMATOXYLIN_AND_EOSIN.select_pixels(hsv)) / max(stain.sum(), 1)
    return TissueMask(
        tissue=_apply_morphology(stained, cv2.MORPH_CLOSE, _FAT_CELL_UM / mpp) & ~ink,
        ink=ink,
        h_and_e_fraction=float(h_and_e),
        dark_field=dark_field,
    )


def measure_inked_fraction(mask: TissueMask, mpp: float) -> float:
    """Return the fraction of all tissue that lies under ink drawn across visible tissue."""
    step = _get_coarse_step(mpp)
    hidden = int(_find_ink_strokes(mask, mpp)[1].sum())
    return hidden / max(hidden + int(mask.tissue[::step, ::step].sum()), 1)


def find_hidden_tissue(overview: Pixels, mask: TissueMask, mpp: float) -> tuple[Mask, float]:
    """Find the ink that lies on tissue, or is too dark to show that it does not.

    A pen marks the coverslip, above the focal plane, so its ink is smooth where it lies on glass. Fine
    texture within a stroke is therefore tissue that shows through it.

    Args:
        overview: The image from which `mask` was computed.
        mask: Its tissue and ink.
        mpp: Its resolution, in um/px.

    Returns:
        A mask at about 24 um/px, and its resolution in um/px.
    """
    step = _get_coarse_step(mpp)
    strokes, hidden = _find_ink_strokes(mask, mpp)
    if strokes.any():
        brightness = np.maximum(np.maximum(overview[..., 0], overview[..., 1]), overview[..., 2])
        detail = cv2.absdiff(brightness, cv2.medianBlur(brightness, 3))  # a median keeps a stroke's edge
        interior = _apply_morphology(mask.ink, cv2.MORPH_ERODE, 2 * _INK_STROKE_UM / mpp)
        window = (int(_TEXTURE_WINDOW_UM / mpp) | 1,) * 2
        textured = cv2.blur(detail * interior, window)[::step, ::step] >= _MIN_TEXTURE
        opaque = brightness[::step, ::step] < _MIN_TRANSLUCENT_VALUE
        hidden |= strokes & (textured | opaque)
    return hidden, mpp * step


def _find_ink_cores(hsv: Pixels, mpp: float, version: int) -> Iterator[tuple[Mask, list[HsvRange]]]:
    """Yield each pen's mask of certain ink, and the colours of its fringe."""
    for cores, fringes in _PENS.values():
        yield _apply_morphology(_select_any(cores, hsv), cv2.MORPH_OPEN, _INK_STROKE_UM / mpp), fringes
    if version == 1:
        return
    red = _apply_morphology(_select_any([_DARK_RED, _MEDIUM_RED], hsv), cv2.MORPH_OPEN, _MARGIN_DYE_UM / mpp)
    if red.any():
        brightness = np.ascontiguousarray(hsv[..., 2])
        detail = cv2.absdiff(brightness, cv2.medianBlur(brightness, 3))
        is_even = cv2.blur(detail, (int(_TEXTURE_WINDOW_UM / mpp) | 1,) * 2) < _MIN_TEXTURE
        certain = red & (is_even | _DARK_RED.select_pixels(hsv))
        _, labels = cv2.connectedComponents(red.view(np.uint8))
        stroke_labels = np.unique(labels[_apply_morphology(certain, cv2.MORPH_OPEN, _MARGIN_DYE_UM / mpp)])
        yield np.isin(labels, stroke_labels), [_RED_FRINGE]


def _get_coarse_step(mpp: float) -> int:
    return max(round(_COARSE_MPP / mpp), 1)


def _find_ink_strokes(mask: TissueMask, mpp: float) -> tuple[Mask, Mask]:
    """Return coarse masks of the strokes, and of their parts that are nearer to tissue than to glass.

    The thin dye of a surgical margin is no stroke, and the pale halo of a stroke is not taken for tissue.
    """
    step = _get_coarse_step(mpp)
    tissue, ink = (np.ascontiguousarray(layer[::step, ::step]) for layer in (mask.tissue, mask.ink))
    strokes = _apply_morphology(ink, cv2.MORPH_OPEN, _MARGIN_DYE_UM / (mpp * step))
    if not strokes.any():
        return strokes, strokes
    halo = _apply_morphology(ink, cv2.MORPH_DILATE, 2 * _INK_HALO_UM / (mpp * step))
    to_tissue, to_glass = (
        cv2.distanceTransform((halo | ~layer).view(np.uint8), cv2.DIST_L2, 3) for layer in (tissue, ~tissue)
    )
    return strokes, strokes & (to_tissue <= to_glass)


def _find_black_padding(hsv: Pixels, mpp: float) -> Mask:
    """Find pure black regions that touch the image's border, which scanners write for unscanned areas.

    Black that has tissue directly on opposite sides is excluded, because it hides tissue as ink does.
    """
    black = HsvRange(value=(0, _MAX_PADDING_VALUE)).select_pixels(hsv)
    if not (black[[0, -1]].any() or black[:, [0, -1]].any()):
        return np.zeros_like(black)
    _, labels = cv2.connectedComponents(np.pad(black, 1, constant_values=True).view(np.uint8))
    padding = labels[1:-1, 1:-1] == labels[0, 0]
    # Compression leaves the black beside an edge impure, and the edge's own pixels are a mixture.
    padding = _apply_morphology(padding, cv2.MORPH_DILATE, 2 * _JPEG_BLOCK_PX)
    padding &= HsvRange(value=(0, _MIN_TRANSLUCENT_VALUE)).select_pixels(hsv)
    padding = _apply_morphology(padding, cv2.MORPH_DILATE, 3)
    stained = HsvRange(_HAEMATOXYLIN_AND_EOSIN.hue, (2 * _MAX_GLASS_SATURATION, 255)).select_pixels(hsv)
    cut_tissue = stained & ~padding & _apply_morphology(padding, cv2.MORPH_DILATE, 5)
    if not cut_tissue.any():
        return padding
    margin = int(_MAX_STROKE_UM / mpp) + 1
    between = _apply_morphology(np.pad(cut_tissue, margin), cv2.MORPH_CLOSE, margin)
    return padding & ~between[margin:-margin, margin:-margin]


def _balance_white(overview: Pixels) -> Pixels:
    """Divide out the colour of the glass: bright, grey, flat pixels, other than pure white padding."""
    step = max(min(overview.shape[:2]) // 256, 1)
    pixels, neighbours = overview[::step, :-1:step], overview[::step, 1::step]
    if not pixels.size:
        return overview
    flat = np.abs(pixels.astype(int) - neighbours).max(axis=2) <= 1
    grey = HsvRange(saturation=(0, _MAX_GLASS_SATURATION), value=(180, 255)).select_pixels(
        _convert_to_hsv(pixels)
    )
    glass = pixels[flat & grey & (pixels.min(axis=2) < WHITE)]
    if len(glass) < 0.02 * flat.size:
        return overview
    lookup_table = np.arange(256)[:, None] * WHITE / np.median(glass, axis=0)
    return np.asarray(
        cv2.LUT(overview, lookup_table.round().clip(0, WHITE).astype(np.uint8)[:, None]), np.uint8
    )


def _convert_to_hsv(pixels: Pixels) -> Pixels:
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), np.uint8)


def _select_any(ranges: list[HsvRange], hsv: Pixels) -> Mask:
    return np.asarray(np.logical_or.reduce([colour_range.select_pixels(hsv) for colour_range in ranges]))


def _apply_morphology(mask: Mask, operation: int, width_px: float) -> Mask:
    kernel = np.ones((int(width_px) | 1,) * 2, np.uint8)
    return np.asarray(cv2.morphologyEx(mask.view(np.uint8), operation, kernel)).view(bool)
