"""Which pages of a TIFF are the scan and its levels, and which are labels or other scans."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tifffile import RESUNIT, TiffPage

from caselock.errors import UnusableSlideError
from caselock.slides.formats.levels import (
    MIN_DOWNSAMPLE,
    Extent,
    find_downsample,
    find_size_downsample,
    may_be_padded,
)
from caselock.slides.formats.ome import OmeImage
from caselock.slides.formats.source import SEVERAL_SCANS

UM_PER_TIFF_UNIT: dict[int, float] = {RESUNIT.INCH: 25_400, RESUNIT.CENTIMETER: 10_000}
_AUXILIARY_WORDS = ("label", "macro", "overview", "thumbnail", "preview", "barcode")
_AUXILIARY_DESCRIPTION = re.compile(
    rf"(?:^\s*|<ImageType>)({'|'.join(_AUXILIARY_WORDS)})", re.IGNORECASE | re.MULTILINE
)
_NAME_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+")
_MAX_PHOTOGRAPH_PX = 4096
_COARSEST_SCAN_MPP = 4.0  # a photograph of the whole slide has about 10 um/px or more


@dataclass(frozen=True)
class Pyramid:
    """The scan in a TIFF.

    Attributes:
        levels: Each level's downsample and pages: one RGB page, or a red, a green and a blue one.
        unconfirmed_pages: The levels that only their pixels can tell from another scan.
        ome_image: The scan's OME metadata.
        is_corrected: Whether the sizes and the order of the pages alone would give other levels.
    """

    levels: list[tuple[float, Sequence[TiffPage]]]
    unconfirmed_pages: list[TiffPage]
    ome_image: OmeImage | None
    is_corrected: bool


def select_pyramid(page_groups: list[list[TiffPage]], ome_images: Sequence[OmeImage]) -> Pyramid:
    """Return the largest scan of a TIFF, with its reductions.

    Args:
        page_groups: Each top-level page, followed by its sub-pages.
        ome_images: The images of the file's OME metadata, if it has any.

    Raises:
        UnusableSlideError: If the file holds another scan, or its channels are not red, green and blue.
    """
    page_groups = sorted(page_groups, key=lambda group: -group[0].imagewidth * group[0].imagelength)
    base_group = _find_base_group(page_groups, ome_images)
    base, is_corrected = base_group[0], base_group is not page_groups[0]
    ome_image = _find_ome_image(base, ome_images)
    channel_groups = [base_group]
    if ome_image and ome_image.channel_count == 3:
        components = ome_image.find_components()
        same_shape_groups = [group for group in page_groups if group[0].shape == base.shape]
        if base.samplesperpixel == 1 and len(same_shape_groups) == 3:
            channel_groups = [same_shape_groups[components.index(component)] for component in range(3)]
        elif base.samplesperpixel == 3 and components != [0, 1, 2]:
            raise UnusableSlideError(
                "the TIFF tags and the OME metadata give different channel orders; save the slide as RGB"
            )
        is_corrected |= components != [0, 1, 2]
    other_groups = [group for group in page_groups if all(group is not other for other in channel_groups)]
    is_colour = base.samplesperpixel >= 3 or len(channel_groups) == 3
    other_scans = [
        group[0]
        for group in other_groups
        if is_colour and not base.is_svs and _may_be_another_scan(group[0], base, ome_images)
    ]
    base_pages, *candidates = zip(*channel_groups, strict=True)
    if not (ome_images or base.subifds):
        candidates = [(group[0],) for group in other_groups]
    levels: list[tuple[float, Sequence[TiffPage]]] = [(1.0, base_pages)]
    for pages in candidates:
        page = pages[0]
        # Aperio leaves chunks out of some reductions of areas that it did scan.
        is_complete = all(page.databytecounts) or not all(base.databytecounts)
        is_marked = page.is_tiled or (page.is_reduced and not base.is_svs)
        if not (is_complete and is_marked and page.samplesperpixel == base.samplesperpixel):
            continue
        downsample = find_downsample(get_extent(page), get_extent(base), _compute_tag_ratio(page, base))
        if _list_auxiliary_words(page, ()) - _list_auxiliary_words(base, ()) - {"thumbnail"}:
            downsample = None
        is_corrected |= downsample != find_size_downsample(get_extent(page), get_extent(base))
        if downsample and downsample > levels[-1][0]:
            levels.append((downsample, pages))
    # Some writers repeat level 0's resolution tags on every page, and mark none as reduced.
    level_offsets = {pages[0].offset for _, pages in levels}
    if any(page.offset not in level_offsets for page in other_scans):
        raise UnusableSlideError(SEVERAL_SCANS)
    return Pyramid(levels, other_scans, ome_image, is_corrected or bool(other_scans))


def get_extent(page: TiffPage) -> Extent:
    """Return the size of `page` and of its tiles."""
    return Extent(page.imagewidth, page.imagelength, page.tilewidth or 1, page.tilelength or 1)


def _find_base_group(page_groups: list[list[TiffPage]], ome_images: Sequence[OmeImage]) -> list[TiffPage]:
    """The macro photograph can be larger than the scan of a small biopsy."""
    largest = page_groups[0][0]
    largest_words = _list_auxiliary_words(largest, ome_images)
    if largest_words and max(largest.imagewidth, largest.imagelength) <= _MAX_PHOTOGRAPH_PX:
        for group in page_groups:
            page = group[0]
            is_reduction = page.is_reduced or find_size_downsample(get_extent(page), get_extent(largest))
            if not (is_reduction or page.shape == largest.shape or _list_auxiliary_words(page, ome_images)):
                return group
    return page_groups[0]


def _find_ome_image(page: TiffPage, ome_images: Sequence[OmeImage]) -> OmeImage | None:
    return next((image for image in ome_images if image.size == (page.imagewidth, page.imagelength)), None)


def _list_auxiliary_words(page: TiffPage, ome_images: Sequence[OmeImage]) -> set[str]:
    image = _find_ome_image(page, ome_images)
    name = f"{image.name if image else ''} {page.tags.valueof('PageName', '')}"
    described = [] if page.is_ome else _AUXILIARY_DESCRIPTION.findall(page.description)
    return {word.lower() for word in _NAME_WORD.findall(name) + described}.intersection(_AUXILIARY_WORDS)


def _compute_tag_mpp(page: TiffPage) -> float | None:
    unit = UM_PER_TIFF_UNIT.get(page.resolutionunit)
    return unit / page.resolution[0] if unit and page.resolution[0] > 1 else None


def _compute_tag_ratio(page: TiffPage, base: TiffPage) -> float | None:
    mpp, base_mpp = _compute_tag_mpp(page), _compute_tag_mpp(base)
    return mpp / base_mpp if mpp and base_mpp else None


def _may_be_another_scan(page: TiffPage, base: TiffPage, ome_images: Sequence[OmeImage]) -> bool:
    """Reading one of two scans could leave out the tumour, so a page is a scan unless shown otherwise."""
    if page.shape == base.shape:
        return True
    # A word that the scan's name also has comes from the name of the file.
    if page.is_reduced or _list_auxiliary_words(page, ome_images) - _list_auxiliary_words(base, ome_images):
        return False
    if page.is_mask:
        return False
    image, base_image = _find_ome_image(page, ome_images), _find_ome_image(base, ome_images)
    mpp = (image.mpp[0] if image else 0) or _compute_tag_mpp(page)
    base_mpp = (base_image.mpp[0] if base_image else 0) or _compute_tag_mpp(base)
    extent, base_extent = get_extent(page), get_extent(base)
    is_large = max(extent.width, extent.height) > _MAX_PHOTOGRAPH_PX
    is_stored_alike = page.is_tiled == base.is_tiled
    if not (mpp and base_mpp and base_mpp <= _COARSEST_SCAN_MPP):
        is_reduction = find_size_downsample(extent, base_extent) or may_be_padded(extent, base_extent)
        return not is_reduction and (is_large or is_stored_alike)
    stated = mpp / base_mpp
    downsample = find_downsample(extent, base_extent, stated)
    if downsample and math.isclose(downsample, stated, rel_tol=0.05):
        return False
    if mpp > max(_COARSEST_SCAN_MPP, MIN_DOWNSAMPLE * base_mpp):
        return is_large and not downsample
    return bool(image and image.mpp[0]) or is_large or is_stored_alike or page.is_tiled
