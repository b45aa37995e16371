"""Segment a slide into a tissue mask, and score a segmenter against annotations."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from caselock.errors import CaselockError, UnusableSlideError
from caselock.schemas.segmentation import Card, SegmentationScores
from caselock.schemas.slides import Tiling
from caselock.slides.biomarkers.bitmaps import Box, Key, Pixels
from caselock.slides.biomarkers.classes import REQUIRED_CLASSES, SEGMENTED_CLASSES, Classes, Tissue
from caselock.slides.biomarkers.masks import BlockReader, Mask
from caselock.slides.preprocessing.coverage import QUALITY_VERSION, find_unread_tissue
from caselock.slides.preprocessing.quality import check_quality, get_ink_caution
from caselock.slides.preprocessing.tiles import find_tiles
from caselock.slides.reading import Slide
from caselock.slides.segmentation.network import Network
from caselock.slides.segmentation.provenance import TrainingImage, require_held_out
from caselock.slides.segmentation.tiling import TILE_PX, Tile, make_tile_grid, run_tiles
from caselock.slides.segmentation.views import View

FOCUS_MPP = 0.5
_SHAPE_TOLERANCE = 0.01


@dataclass(frozen=True)
class AnnotatedImage(TrainingImage):
    """An image with a sparse annotation. Background and unlabelled tissue in `mask` are not annotated."""

    mask: Mask

    @classmethod
    def from_mask(cls, slide: Slide, mask: Mask, patient_id: str | None = None) -> "AnnotatedImage":
        """Align `mask` with `slide`. A raster covers it at any size, and outlines are in its pixels.

        Raises:
            UnusableSlideError: If the aspect ratios differ, or the outlines extend beyond the image.
        """
        x_scale, y_scale = slide.info.width / mask.grid.width, slide.info.height / mask.grid.height
        if (
            min(x_scale, y_scale) < 1 - _SHAPE_TOLERANCE
            if mask.from_outlines
            else abs(x_scale / y_scale - 1) > _SHAPE_TOLERANCE
        ):
            raise UnusableSlideError(
                f"the annotation's {mask.grid.width:,} x {mask.grid.height:,} px do not fit "
                f"the image's {slide.info.width:,} x {slide.info.height:,}"
            )
        scale = 1 if mask.from_outlines else (x_scale + y_scale) / 2
        return cls(slide, replace(mask, mpp=slide.mpp * scale), patient_id=patient_id)

    def read_labels(self, view: View, box: Box) -> Classes:
        """Return the annotated class of every pixel of `box` in `view`, or 0 where there is no annotation."""
        classes = view.sample_mask(self.mask, box)
        return np.asarray(classes * (classes != Tissue.UNLABELLED), np.uint8)


def segment(slide: Slide, network: Network, tile_px: int = TILE_PX, progress: bool = False) -> Mask:
    """Segment a slide's tissue. Glass and ink are background.

    Args:
        slide: An open slide.
        network: A segmenter.
        tile_px: The side of the inference tiles. It changes no result.
        progress: Show a progress bar.

    Returns:
        The mask at the network's resolution. Its `caution` is set if tissue is inked, blurred or unread.

    Raises:
        UnusableSlideError: If the slide fails the quality checks or is unreadable.
    """
    # A biomarker lock records no tissue version, so its masks must stay those of the first.
    tiling = Tiling(mpp=min(max(FOCUS_MPP, slide.mpp), 16), tissue_version=1)
    slide_tiles = find_tiles(slide, tiling)
    check_quality(slide_tiles, tiling)
    tissue = Mask.from_array(slide_tiles.mask.tissue, slide_tiles.overview_mpp)
    view = View.from_slide(slide, network.card.mpp, slide_tiles.plane)
    grid, caution = make_tile_grid(view, tile_px), get_ink_caution(slide_tiles, tiling)
    unread_tissue = None if caution else find_unread_tissue(slide_tiles, tiling)
    del slide_tiles

    def iter_block_readers() -> Iterator[tuple[Key, BlockReader]]:
        for tile in run_tiles(
            network, view, grid, lambda box: view.sample_mask(tissue, box) > 0, progress=progress
        ):
            tile_box = grid.get_box(tile.key)
            codes = np.zeros((tile_box.height, tile_box.width), np.uint8)
            codes[tile_box.get_overlap_slices(tile.box)[0]] = (
                _predict_classes(network.card, tile) * tile.selected
            )
            yield tile.key, partial(np.asarray, codes)

    note = slide.info.data_note or network.card.data_note
    mask = Mask.from_blocks(grid, iter_block_readers(), view.mpp)
    return replace(
        mask,
        data_note=note,
        missing_classes=_find_missing_classes(network.card),
        caution=caution or unread_tissue,
        caution_version=QUALITY_VERSION if unread_tissue else 1,
    )


def require_biomarker_classes(card: Card) -> None:
    """Raise `CaselockError` if the segmenter of `card` cannot output a class that the biomarkers require."""
    if missing_classes := _find_missing_classes(card):
        raise CaselockError(
            f"The segmenter has not learnt {min(missing_classes).label}, so its biomarkers would be wrong.\n"
            "Train it on annotations of tumour, stroma and lymphocytes."
        )


def _find_missing_classes(card: Card) -> frozenset[Tissue]:
    return frozenset(
        tissue
        for tissue in REQUIRED_CLASSES
        if tissue.label not in card.outputs or tissue.label in card.unseen
    )


def score_segmenter(
    network: Network, examples: Iterable[AnnotatedImage], progress: bool = False
) -> SegmentationScores:
    """Score `network` on every annotated pixel of `examples`, at its resolution and without tissue detection.

    Raises:
        CaselockError: If the network was trained on the patient of any example, or no pixel is annotated.
    """
    examples, areas = list(examples), np.zeros((len(Tissue), len(Tissue)))
    require_held_out(network.card, examples)
    for example in examples:
        view = View.from_slide(example.slide, network.card.mpp)

        def select_annotated(box: Box, example: AnnotatedImage = example, view: View = view) -> Pixels:
            return example.read_labels(view, box) > 0

        for tile in run_tiles(network, view, make_tile_grid(view), select_annotated, progress=progress):
            pairs = example.read_labels(view, tile.box) * len(Tissue) + _predict_classes(network.card, tile)
            areas += (
                np.bincount(pairs[tile.selected], minlength=areas.size).reshape(areas.shape)
                * view.mpp**2
                / 1e6
            )
    if not areas.any():
        raise CaselockError("No pixel of these images is annotated.\nCheck the annotations' classes.")
    truth, predicted = areas.sum(1), areas.sum(0)
    columns = [tissue for tissue in Tissue if tissue in SEGMENTED_CLASSES or predicted[tissue]]
    return SegmentationScores(
        images=len(examples),
        annotated_mm2=areas.sum(),
        accuracy=areas.trace() / areas.sum(),
        dice={
            tissue.label: 2 * areas[tissue, tissue] / (truth[tissue] + predicted[tissue])
            if truth[tissue]
            else None
            for tissue in SEGMENTED_CLASSES
        },
        confusion_mm2={
            row.label: {tissue.label: areas[row, tissue] for tissue in columns} for row in SEGMENTED_CLASSES
        },
    )


def _predict_classes(card: Card, tile: Tile) -> Classes:
    codes = np.array([Tissue[name.upper()] for name in card.outputs], np.uint8)
    return np.asarray(codes[tile.logits.max(0).indices.cpu().numpy()])
