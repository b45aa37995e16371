"""Format detection by file content, and the list of files that make up a slide."""

import configparser
import errno
from contextlib import ExitStack, suppress
from pathlib import Path

import openslide

from caselock.errors import UnusableSlideError
from caselock.slides.formats import images, tiff
from caselock.slides.formats.source import Source
from caselock.slides.formats.vendors import open_with_openslide

_DIRECT_TIFF_VENDORS = (None, "aperio", "generic-tiff")
_DICOM_MAGIC_RANGE = slice(128, 132)


def open_source(path: Path, stack: ExitStack) -> Source:
    """Open the slide `path` with the reader for its format, and register the reader with `stack`.

    Raises:
        UnusableSlideError: If the file is missing, truncated or in no known format.
    """
    path = _find_main_file(path)
    header = _read_header(path)
    if _is_dicom(path, header):
        from caselock.slides.formats.dicom import open_dicom  # pydicom takes 0.3 s to import

        return stack.enter_context(open_dicom(path))
    vendor = openslide.OpenSlide.detect_format(path)
    if header.startswith(tiff.SIGNATURES):
        if vendor in _DIRECT_TIFF_VENDORS:
            return stack.enter_context(tiff.open_tiff(path))
        tiff.refuse_truncated(path)
    if vendor is not None:
        return stack.enter_context(open_with_openslide(path))
    if path.suffix.lower() == ".mrxs":  # the file itself is only a thumbnail, in JPEG
        raise UnusableSlideError("the MIRAX slide is incomplete: its directory of data files is missing")
    if header.startswith(images.SIGNATURES):
        return images.open_flat_image(path, header)
    raise UnusableSlideError("the file is not a slide in a known format")


def is_reading_corrected(path: Path) -> bool:
    """Return whether caselock 0.1.0 may have misread the slide `path`, so that its cached results are void.

    Only headers are parsed. A TIFF or DICOM slide that is refused counts as corrected.

    Raises:
        OSError: If a file cannot be read.
    """
    path = _find_main_file(path)
    header = _read_header(path)
    if not _is_dicom(path, header) and not (
        header.startswith(tiff.SIGNATURES) and openslide.OpenSlide.detect_format(path) in _DIRECT_TIFF_VENDORS
    ):
        return False
    try:
        with ExitStack() as stack:
            return open_source(path, stack).is_corrected
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # parsers fail in many ways on damaged files, some with a bare OSError
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        return True


def list_slide_files(path: Path) -> list[Path]:
    """Return every file whose content can change the pixels of the slide `path`."""
    path = _find_main_file(path)
    if _read_header(path)[_DICOM_MAGIC_RANGE] == b"DICM":
        from caselock.slides.formats.dicom_series import list_series_files

        return list_series_files(path)
    companions: list[Path] = []
    if path.suffix.lower() == ".mrxs":
        companions = list(path.with_suffix("").glob("*"))
    elif path.suffix.lower() in (".vms", ".vmu"):
        index = configparser.ConfigParser(interpolation=None, strict=False)
        with suppress(configparser.Error):
            index.read(path, encoding="latin-1")
        companions = [
            path.parent / value
            for section in index.values()
            for key, value in section.items()
            if "file" in key
        ]
    return [path, *(file for file in companions if file.is_file())]


def get_slide_name(path: Path) -> str:
    """Return the stem for the output files of `path`. A DICOM directory keeps its dotted name."""
    return path.resolve().name if path.is_dir() else path.stem


def _is_dicom(path: Path, header: bytes) -> bool:
    """A file can be both DICOM and TIFF. It is read as a TIFF if that has a vendor's metadata."""
    return header[_DICOM_MAGIC_RANGE] == b"DICM" and (
        not header.startswith(tiff.SIGNATURES)
        or openslide.OpenSlide.detect_format(path) in (None, "dicom", "generic-tiff")
    )


def _find_main_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    from caselock.slides.formats.dicom_series import find_only_series

    return find_only_series(path)


def _read_header(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise UnusableSlideError(
                "the slide is not a file" if path.exists() else "the slide file is missing"
            )
        with path.open("rb") as file:
            header = file.read(_DICOM_MAGIC_RANGE.stop)
    except OSError as error:
        raise UnusableSlideError(f"the slide file cannot be read: {error.strerror}") from None
    if not header:
        raise UnusableSlideError("the slide file is empty")
    return header
