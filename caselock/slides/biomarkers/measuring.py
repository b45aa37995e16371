"""Compute the four biomarkers from a mask and its mitoses."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from caselock.errors import UnusableSlideError
from caselock.schemas.biomarkers import Biomarker, Biomarkers, Definitions, TissueTotals
from caselock.slides.biomarkers.bitmaps import Bitmap, Points
from caselock.slides.biomarkers.classes import Tissue
from caselock.slides.biomarkers.masks import Mask
from caselock.slides.biomarkers.morphology import apply_morphology, dilate_bits, erode_bits
from caselock.slides.biomarkers.regions import Selection, select_regions
from caselock.slides.formats.source import MAX_SIDE_PX


@dataclass(frozen=True)
class Measurement:
    """One slide's biomarkers, with the regions that they were computed from."""

    biomarkers: Biomarkers
    mask: Mask
    cores: Bitmap
    bulk: Bitmap
    zone: Bitmap
    """The tissue near lymphocytes. Like `bulk`, it is clipped to the counted cores."""
    counted_mitoses: Points
    excluded_mitoses: Points

    @property
    def size_bytes(self) -> int:
        """The compressed size of all its bitmaps."""
        bitmaps = self.mask.tissue, *self.mask.layers.values(), self.cores, self.bulk, self.zone
        return sum(len(block.data) for bitmap in bitmaps for block in bitmap.blocks.values())


def measure(
    mask: Mask, mitoses: ArrayLike | None = None, definitions: Definitions | None = None
) -> Measurement:
    """Measure cTILs, LTR, ITR and MTR on one slide's mask.

    Args:
        mask: The slide's tissue classes.
        mitoses: Rows of x and y in the mask's pixels. An empty list means that there are none, and None that
            they are unknown.
        definitions: The distances and areas. None selects the paper's.

    Returns:
        The biomarkers and their regions. A biomarker that is not evaluable is None.

    Raises:
        UnusableSlideError: If `mitoses` is malformed or lies outside the mask.
    """
    settings, mpp = definitions or Definitions(), mask.mpp
    points = _validate_mitoses(mask, [] if mitoses is None else mitoses)
    tumour = mask.layers[Tissue.TUMOUR]
    cores = _select_cores(mask, settings)
    counted_layers = {
        tissue_class: layer & cores.bitmap if cores.rejected_count else layer
        for tissue_class, layer in mask.layers.items()
    }
    lymphocytes, stroma = counted_layers[Tissue.LYMPHOCYTES], counted_layers[Tissue.STROMA]

    large_regions = select_regions(tumour, tumour, math.ceil(settings.min_region_mm2 * 1e6 / mpp**2 - 1e-6))
    transform = partial(apply_morphology, empty_beyond=mask.from_outlines)
    closing_px, margin_px = settings.closing_um / mpp, settings.margin_um / mpp
    steps = [(dilate_bits, closing_px), (erode_bits, closing_px), (dilate_bits, margin_px)]
    bulk = transform(large_regions.bitmap, steps, cores.bitmap.blocks) & cores.bitmap
    zone = (
        transform(lymphocytes, [(dilate_bits, settings.inflamed_um / mpp)], cores.bitmap.blocks)
        & cores.bitmap
    )

    pixels = np.floor(points).astype(np.int64)
    blocks = {(row, column) for column, row in (pixels // mask.grid.side).tolist()} & tumour.blocks.keys()
    is_counted = transform(tumour, [(erode_bits, settings.mitosis_tumour_um / mpp)], blocks).contains_points(
        pixels
    )

    def sum_area_mm2(*bitmaps: Bitmap) -> float:
        return sum(bitmap.area_px for bitmap in bitmaps) * mpp**2 / 1e6

    tally = TissueTotals(
        tumour_mm2=sum_area_mm2(tumour),
        stroma_mm2=sum_area_mm2(stroma),
        lymphocytes_mm2=sum_area_mm2(lymphocytes),
        necrosis_mm2=sum_area_mm2(counted_layers[Tissue.NECROSIS]),
        fat_mm2=sum_area_mm2(counted_layers[Tissue.FAT]),
        rest_mm2=sum_area_mm2(counted_layers[Tissue.REST], counted_layers[Tissue.UNLABELLED]),
        bulk_lymphocytes_mm2=sum_area_mm2(lymphocytes & bulk),
        bulk_stroma_mm2=sum_area_mm2(stroma & bulk),
        inflamed_tumour_mm2=sum_area_mm2(tumour & zone),
        cores=cores.selected_count,
        excluded_cores=cores.rejected_count,
        excluded_mm2=sum_area_mm2(mask.tissue) - sum_area_mm2(cores.bitmap),
        mitoses=None if mitoses is None else is_counted.sum(),
        excluded_mitoses=None if mitoses is None else (~is_counted).sum(),
        lymphocytes_labelled=Tissue.LYMPHOCYTES not in mask.missing_classes,
        stroma_labelled=Tissue.STROMA not in mask.missing_classes,
        caution=mask.caution,
        caution_version=mask.caution_version,
        unused_objects=mask.unused_objects,
    )
    return Measurement(
        pool([tally], settings), mask, cores.bitmap, bulk, zone, points[is_counted], points[~is_counted]
    )


def _select_cores(mask: Mask, definitions: Definitions) -> Selection:
    tumour, min_tumour_px = mask.layers[Tissue.TUMOUR], 0 if definitions.all_tissue else 1
    if not mask.from_outlines:
        return select_regions(mask.tissue, tumour, min_tumour_px)
    dilated = apply_morphology(
        mask.tissue, [(dilate_bits, definitions.outline_gap_um / 2 / mask.mpp)], mask.grid.list_keys()
    )
    selection = select_regions(dilated, tumour, min_tumour_px)
    return selection._replace(bitmap=selection.bitmap & mask.tissue)


def pool(slides: Iterable[TissueTotals], definitions: Definitions | None = None) -> Biomarkers:
    """Combine a case's slides by adding their areas and counts before taking any ratio.

    Args:
        slides: The `biomarkers` of each slide's measurement.
        definitions: The definitions that they were measured with. None selects the paper's.

    Returns:
        The case's biomarkers. `not_evaluable` gives the reason for each that is None.
    """
    settings, slides = definitions or Definitions(), list(slides)
    additive_fields = TissueTotals.model_fields.keys() - {"caution", "caution_version"}
    sums = {name: math.fsum(getattr(slide, name) or 0 for slide in slides) for name in additive_fields}
    # The oldest check takes precedence, so that stored decisions keep their reason.
    cautioned = sorted((slide for slide in slides if slide.caution), key=lambda slide: slide.caution_version)
    caution = cautioned[0].model_dump(include={"caution", "caution_version"}) if cautioned else {}
    has_mitoses = [
        slide.mitoses is not None for slide in slides if slide.tumour_mm2 or slide.mitoses is not None
    ]
    unknown = {} if has_mitoses and all(has_mitoses) else {"mitoses": None, "excluded_mitoses": None}
    labelled = {name: sums[name] == len(slides) for name in ("lymphocytes_labelled", "stroma_labelled")}
    total = TissueTotals.model_validate(sums | unknown | labelled | caution)

    fractions: dict[Biomarker, tuple[float | None, float]] = {
        "ctils": (total.bulk_lymphocytes_mm2, total.bulk_lymphocytes_mm2 + total.bulk_stroma_mm2),
        "ltr": (total.lymphocytes_mm2, total.lymphocytes_mm2 + total.tumour_mm2),
        "itr": (total.inflamed_tumour_mm2, total.tumour_mm2),
        "mtr": (total.mitoses, total.tumour_mm2),
    }
    values: dict[str, float | None] = dict.fromkeys(fractions)
    reasons: dict[Biomarker, str] = {}
    for name, (numerator, denominator) in fractions.items():
        if not total.tumour_mm2:
            reasons[name] = "there is no tumour"
        elif name != "mtr" and not total.lymphocytes_labelled:
            reasons[name] = "the mask's classes have no code for lymphocytes"
        elif name == "ctils" and not total.stroma_labelled:
            reasons[name] = "the mask's classes have no code for stroma"
        elif numerator is None:
            reasons[name] = "mitoses were not given" + (" for every slide" if any(has_mitoses) else "")
        elif not denominator:
            reasons[name] = (
                f"no stroma or lymphocytes lie by a tumour region of {settings.min_region_mm2:g} mm2 or more"
            )
        else:
            values[name] = numerator / denominator
    scant = total.tumour_mm2 < settings.scant_mm2
    return Biomarkers.model_validate(dict(total) | values | {"not_evaluable": reasons, "scant_tumour": scant})


def _validate_mitoses(mask: Mask, mitoses: ArrayLike) -> Points:
    """Return the distinct positions. One outside the mask indicates that they are in other units."""
    points = np.asarray(mitoses, np.float64)
    if points.size and (points.ndim != 2 or points.shape[1] != 2 or not np.isfinite(points).all()):
        raise UnusableSlideError("each mitosis needs an x and a y")
    points = np.unique(points.reshape(-1, 2), axis=0)
    width, height = mask.grid.width, mask.grid.height
    is_outside = (points > (width, height)).any(1)
    if mask.from_outlines and 2 * is_outside.sum() <= len(points):  # the slide extends past its outlines
        is_outside = (points > MAX_SIDE_PX).any(1)
    if outside_count := int((is_outside | (points < 0).any(1)).sum()):
        raise UnusableSlideError(
            f"{outside_count:,} of {len(points):,} mitoses lie outside the mask's {width:,} x {height:,} px; "
            "if they are in other pixels, give those pixels' mpp"
        )
    return points
