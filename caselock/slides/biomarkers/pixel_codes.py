"""Translate an image's integer codes, colours or palette indices to tissue classes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from caselock.errors import UnusableSlideError
from caselock.runtime.names import join_names
from caselock.slides.biomarkers.classes import Classes, ClassMap, Code, Tissue

_UNKNOWN = 255
_BYTE = range(256)


@dataclass(frozen=True)
class Palette:
    """The palette of an indexed image."""

    colours: NDArray[Any]
    """Rows of red, green and blue."""
    alpha: bytes = b""
    """The alpha of the leading entries. The others are opaque."""

    def has_code_entries(self, classes: ClassMap) -> bool:
        """Return whether the palette's colours, rather than its indices, are the codes in `classes`."""
        entries = _to_colour_codes(_pack_colours(self.colours))
        all_grey = all(isinstance(entry, int) for entry in entries)
        names_colours = any(str(code).startswith("#") for code in classes.codes)
        return names_colours or (all_grey and any(entry and entry in classes.codes for entry in entries))

    def list_codes(self, classes: ClassMap) -> list[Code]:
        """Return the code of each of the 256 indices under `classes`. Transparent entries are background."""
        codes: list[Code] = list(_BYTE)
        if self.has_code_entries(classes):
            codes = _to_colour_codes(_pack_colours(self.colours))
            codes += ["beyond the palette"] * (256 - len(codes))
        return [
            Tissue.BACKGROUND.label if index in self._transparent_indices else code
            for index, code in enumerate(codes)
        ]

    def require_legend(self, used_indices: Collection[int]) -> None:
        """Raise `UnusableSlideError` unless the palette is a legend with entries beyond `used_indices`.

        An image editor or file optimiser lists only the colours present, in arbitrary order, and pads the
        list
        with greys. The indices of such a palette need not be class codes.
        """
        entries, occupied = (
            _to_colour_codes(_pack_colours(self.colours)),
            {*used_indices, *self._transparent_indices},
        )
        unused_indices = (index for index in range(len(entries)) if index not in occupied)
        if self.colours.any() and not any(
            index < max(used_indices) or isinstance(entries[index], str) for index in unused_indices
        ):
            hex_colours = [
                f"#{colour:06x}" for colour in _pack_colours(self.colours)[: max(used_indices) + 1].tolist()
            ]
            raise UnusableSlideError(
                f"the mask's palette ({join_names(hex_colours)}) may be in any order; give classes as "
                "colours, as in "
                f'"{hex_colours[-1]}=tumour", or as "default" if its indices are the codes'
            )

    @property
    def _transparent_indices(self) -> set[int]:
        return {index for index, alpha in enumerate(self.alpha) if not alpha}


def translate_pixels(pixels: NDArray[Any], classes: ClassMap, byte_codes: Sequence[Code] = _BYTE) -> Classes:
    """Return the `Tissue` value of every pixel.

    Args:
        pixels: Integer codes or RGB colours, with optional alpha. Zero alpha is background.
        classes: The meaning of the codes.
        byte_codes: The code of each byte value, which differs from the value only for a palette.

    Raises:
        UnusableSlideError: If a code is unknown, or colours are not 8-bit.
    """
    if pixels.ndim == 3 and pixels.shape[2] in (2, 4):
        opaque = pixels[..., -1] > 0
        return np.asarray(translate_pixels(pixels[..., :-1] * opaque[..., None], classes) * opaque, np.uint8)
    if pixels.ndim == 3 and (pixels[..., 1:] == pixels[..., :1]).all():
        pixels = pixels[..., 0]
    if pixels.ndim == 3:
        if pixels.dtype != np.uint8:
            raise UnusableSlideError("the mask's colours are not 8-bit; save it with one code for each pixel")
        values = np.unique(packed := _pack_colours(pixels))
        return _look_up_classes(np.searchsorted(values, packed), _to_colour_codes(values), classes)
    if pixels.dtype == np.uint8 or (pixels.dtype.kind != "f" and 0 <= pixels.min() <= pixels.max() <= 255):
        return _look_up_classes(pixels.astype(np.uint8, copy=False), byte_codes, classes)
    values = np.unique(pixels)
    codes = [int(value) if float(value).is_integer() else str(value) for value in values.tolist()]
    return _look_up_classes(np.searchsorted(values, pixels), codes, classes)


def _look_up_classes(indices: NDArray[Any], codes: Sequence[Code], classes: ClassMap) -> Classes:
    used_codes = codes[: int(indices.max()) + 1]
    table = np.array(
        [_UNKNOWN if tissue is None else tissue for tissue in map(classes.get_class, used_codes)], np.uint8
    )
    if indices.dtype != np.uint8:
        tissues = np.asarray(table[indices], np.uint8)
    elif np.array_equal(table, np.arange(len(table))):  # the default codes are the classes
        return indices
    else:
        tissues = np.asarray(cv2.LUT(indices, np.pad(table, (0, 256 - len(table)))), np.uint8)
    if tissues.max() == _UNKNOWN:
        unknown = (str(codes[index]) for index in np.unique(indices[tissues == _UNKNOWN]))
        raise UnusableSlideError(
            f"the mask has unknown codes ({join_names(unknown, 8)}); "
            "give classes as bcss, tiger or a map of your own"
        )
    return tissues


def _pack_colours(colours: NDArray[Any]) -> NDArray[np.int32]:
    red, green, blue = np.moveaxis(colours, -1, 0).astype(np.int32)
    return np.asarray(red << 16 | green << 8 | blue)


def _to_colour_codes(packed: NDArray[np.int32]) -> list[Code]:
    return [colour & 255 if colour % 0x010101 == 0 else f"#{colour:06x}" for colour in packed.tolist()]
