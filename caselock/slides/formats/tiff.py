"""Aperio, OME and plain TIFF files: their pages and resolution metadata."""

import logging
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
from tifffile import TiffFile, TiffFileError, TiffPage, TiffPages

from caselock.errors import UnusableSlideError
from caselock.slides.formats.levels import crop_level
from caselock.slides.formats.ome import parse_ome_images
from caselock.slides.formats.resolution import UM_PER_UNIT, parse_positive_number
from caselock.slides.formats.source import TRUNCATED, Source, StatedResolution, open_range_reader
from caselock.slides.formats.tiff_chunks import ChunkDecoder
from caselock.slides.formats.tiff_pages import UM_PER_TIFF_UNIT, get_extent, select_pyramid

# tifffile's log lines name the file. What they report is raised here as a reason for review.
logging.getLogger("tifffile").disabled = True

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
SOFTWARE = "caselock"
_MAX_PAGES = 1000


@contextmanager
def open_tiff(path: Path) -> Iterator[Source]:
    """Open the TIFF file `path` as a source.

    Raises:
        UnusableSlideError: If it is truncated, is not RGB, or holds several scans.
    """
    with open_range_reader(path) as read:
        yield _build_source(path, read)


def _build_source(path: Path, read: Callable[[int, int], bytes]) -> Source:
    with _parse_file(path) as tiff:
        pyramid = select_pyramid(_read_page_groups(tiff), parse_ome_images(tiff.ome_metadata))
        base = pyramid.levels[0][1][0]
        ome_bits = pyramid.ome_image.significant_bits if pyramid.ome_image else None
        stated_bits = ome_bits or int(np.max(base.tags.valueof("MaxSampleValue", 0))).bit_length()
        decoders = [ChunkDecoder(pages, read, stated_bits) for _, pages in pyramid.levels]
        parts = (part.partition("=") for part in base.description.split("|")[1:] if base.is_svs)
        aperio = {key.strip(): value for key, _, value in parts}
        return Source(
            format="aperio" if base.is_svs else "ome-tiff" if tiff.is_ome else "tiff",
            reader="direct",
            levels=[
                replace(
                    crop_level(decoder.build_level(), get_extent(base), downsample),
                    may_be_another_scan=any(page is decoder.page for page in pyramid.unconfirmed_pages),
                )
                for decoder, (downsample, _) in zip(decoders, pyramid.levels, strict=True)
            ],
            resolutions=list(read_resolutions(tiff, base, parse_positive_number(aperio.get("MPP")))),
            magnification=parse_positive_number(aperio.get("AppMag")),
            data_note=(base.description or None) if base.software == SOFTWARE else None,
            is_corrected=pyramid.is_corrected or any(decoder.is_corrected() for decoder in decoders),
        )


def refuse_truncated(path: Path) -> None:
    """Raise `UnusableSlideError` if the TIFF `path` is truncated, which OpenSlide detects late."""
    with _parse_file(path) as tiff:
        _read_page_groups(tiff)


def _parse_file(path: Path) -> TiffFile:
    try:
        return TiffFile(path)
    except (TiffFileError, struct.error):
        raise UnusableSlideError("the slide file is truncated, or its header is damaged") from None


def _read_page_groups(tiff: TiffFile) -> list[list[TiffPage]]:
    """Return each page with its sub-pages, refusing truncation. tifffile silently stops at a missing page."""
    file = tiff.filehandle
    try:
        page_groups = [[page.aspage()] for page in islice(tiff.pages, _MAX_PAGES + 1)]
        if sum(1 + len(page.subifds or ()) for [page] in page_groups) > _MAX_PAGES:
            raise UnusableSlideError(f"the file is over the limit of {_MAX_PAGES:,} images and levels")
        file.seek(tiff.pages.next_page_offset or 0)
        is_complete = bool(page_groups) and file.read(tiff.tiff.offsetsize) == bytes(tiff.tiff.offsetsize)
        for group in page_groups:
            if offsets := group[0].subifds:
                group += [subpage.aspage() for subpage in TiffPages(group[0])]
                is_complete &= len(group) > len(offsets)
        for page in chain(*page_groups):
            is_complete &= max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) <= file.size
    except (ValueError, struct.error):
        is_complete = False
    if not is_complete:
        raise UnusableSlideError(TRUNCATED)
    return page_groups


def read_resolutions(tiff: TiffFile, base: TiffPage, aperio_mpp: float | None) -> Iterator[StatedResolution]:
    """Yield each resolution stated for the page `base` of `tiff`, starting with `aperio_mpp` if given."""
    if aperio_mpp:
        yield StatedResolution("the Aperio description", aperio_mpp, aperio_mpp)
    for image in parse_ome_images(tiff.ome_metadata):
        if image.size == (base.imagewidth, base.imagelength):
            yield StatedResolution("the OME metadata", *image.mpp)
    imagej_unit = (tiff.imagej_metadata or {}).get("unit", "").replace("\\u00B5", "µ")
    unit = UM_PER_UNIT.get(imagej_unit) or UM_PER_TIFF_UNIT.get(base.resolutionunit)
    if unit and all(base.resolution):
        yield StatedResolution("the TIFF tags", unit / base.resolution[0], unit / base.resolution[1])
