"""The tissue classes, and the mapping from a mask's codes, colours or names to them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from caselock.errors import CaselockError

Classes = NDArray[np.uint8]
Code = int | str
"""A number, a colour as "#rrggbb", or the name of an outline's class."""


class Tissue(IntEnum):
    """A tissue class. The values are the default mask codes."""

    BACKGROUND = 0
    TUMOUR = 1
    STROMA = 2
    LYMPHOCYTES = 3
    NECROSIS = 4
    FAT = 5
    REST = 6
    UNLABELLED = 7
    """Tissue with no class. It is measured as rest, and ignored in training."""

    @property
    def label(self) -> str:
        """The lower-case name that users see."""
        return self.name.lower()


SEGMENTED_CLASSES = tuple(Tissue)[1:7]
REQUIRED_CLASSES = frozenset(SEGMENTED_CLASSES[:3])
"""The classes that the biomarkers are computed from."""
_NAMES = {
    Tissue.BACKGROUND: "background, ignore, glass, whitespace, outside roi",
    Tissue.TUMOUR: "tumour, tumor, invasive tumour, invasive tumor, angioinvasion",
    Tissue.STROMA: "stroma, tumour associated stroma, tumor associated stroma",
    Tissue.LYMPHOCYTES: "lymphocytes, lymphocyte, immune cells, tils, lymphocytic infiltrate, plasma cells, "
    "inflamed stroma",
    Tissue.NECROSIS: "necrosis, necrosis or debris, necrosis not in situ",
    Tissue.FAT: "fat, adipose, fatty tissue",
    Tissue.REST: "rest, other, normal, healthy glands, dcis, in situ tumour, in situ tumor, "
    "glandular secretions, blood, metaplasia nos, other immune infiltrate, mucoid material, "
    "normal acinus or duct, lymphatics, nerve, skin adnexa, blood vessel",
    Tissue.UNLABELLED: "unlabelled, unlabeled, region, tissue, roi, exclude, undetermined",
}
_BY_NAME = {name: tissue for tissue, names in _NAMES.items() for name in names.split(", ")}
PRESETS: dict[str, dict[Code, Tissue]] = {
    "default": {int(tissue): tissue for tissue in (Tissue.BACKGROUND, *SEGMENTED_CLASSES)},
    "bcss": {
        **dict.fromkeys(range(5, 22), Tissue.REST),
        **{code: Tissue(code) for code in range(5)},
        7: Tissue.UNLABELLED,
        9: Tissue.FAT,
        10: Tissue.LYMPHOCYTES,
        15: Tissue.UNLABELLED,
        19: Tissue.TUMOUR,
    },
    "tiger": {
        **dict.fromkeys((3, 4, 7), Tissue.REST),
        **{code: Tissue(code) for code in range(3)},
        5: Tissue.NECROSIS,
        6: Tissue.LYMPHOCYTES,
    },
}
CLASS_MAP_REMEDY = 'Give bcss, tiger, pairs such as "1=tumour,2=stroma", or a file of such pairs.'


def normalise_name(name: str) -> str:
    """Normalise the case and punctuation of `name`: QuPath's "Ignore*" becomes "ignore"."""
    return " ".join(re.sub(r"[_*\"'-]", " ", name.casefold()).split())


def parse_code(text: str) -> Code:
    """Parse `text` as an integer code, or else as a normalised colour or name."""
    number = re.fullmatch(r"(-?\d{1,10})(\.0+)?", text.strip().strip("\"'"))
    return int(number[1]) if number else normalise_name(text)


def is_code(text: str) -> bool:
    """Return whether `text` is an integer or a "#rrggbb" colour."""
    return bool(re.fullmatch(r"-?\d+|#[0-9a-f]{6}", str(parse_code(text))))


def is_class(name: str) -> bool:
    """Return whether `name` is a known name of a tissue class."""
    return normalise_name(name) in _BY_NAME


@dataclass(frozen=True)
class ClassMap:
    """A mapping from the codes of a mask to tissue classes."""

    codes: Mapping[Code, Tissue]
    assumed: bool = False
    """True if the user gave no class map, so that the default codes apply."""

    @classmethod
    def from_spec(cls, spec: str | Mapping[Any, Any] | None = None) -> Self:
        """Parse a class map.

        Args:
            spec: A preset, CODE=CLASS pairs, a preset followed by pairs that override it, or a mapping. None
                selects the default codes.

        Raises:
            CaselockError: If the preset is unknown or a pair is invalid.
        """
        if not spec:
            return cls(PRESETS["default"], assumed=True)
        if isinstance(spec, Mapping):
            return cls.from_pairs(spec.items())
        entries = [entry.strip() for entry in re.split("[,;]", spec) if entry.strip()]
        preset = PRESETS[entries.pop(0).lower()] if entries and entries[0].lower() in PRESETS else {}
        if not (preset or "=" in spec):
            raise CaselockError(f'There is no class map "{spec}".\n{CLASS_MAP_REMEDY}')
        return cls({**preset, **cls.from_pairs(entry.partition("=")[::2] for entry in entries).codes})

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[Any, Any]]) -> Self:
        """Build a map from `pairs` in either order: (1, "tumour"), ("tumour", 1) or ("tumour", [1, 19]).

        Raises:
            CaselockError: If a pair names no known class, or a code has two classes.
        """
        codes: dict[Code, Tissue] = {}
        for left, right in pairs:
            name, raw_codes = (right, left) if isinstance(right, str) and is_class(right) else (left, right)
            parsed_codes = [
                parse_code(str(raw_code))
                for raw_code in (raw_codes if isinstance(raw_codes, list) else [raw_codes])
            ]
            tissue = _BY_NAME.get(normalise_name(str(name)))
            # In "dcis=tumuor", the misspelt class must not be parsed as the name of an outline.
            misspelt = raw_codes is right and isinstance(raw_codes, str) and not is_code(raw_codes)
            if tissue is None or misspelt or "" in parsed_codes:
                raise CaselockError(
                    f'In the class map, "{left!s:.80}={right!s:.80}" does not pair a code with a class.\n'
                    f"The classes are {', '.join(tissue.label for tissue in Tissue)}."
                )
            for code in parsed_codes:
                if codes.setdefault(code, tissue) != tissue:
                    raise CaselockError(f"The class map gives {code} two classes.\nKeep one.")
        return cls(codes)

    @property
    def missing_classes(self) -> frozenset[Tissue]:
        """The classes that the biomarkers require and that no code maps to."""
        return REQUIRED_CLASSES.difference(self.codes.values())

    def get_class(self, code: Code) -> Tissue | None:
        """Return the class of `code`, or None if it is unknown.

        A grey colour is equivalent to its integer level. Zero is background unless the map overrides it.
        """
        if isinstance(code, str):
            return self.codes.get(code, _BY_NAME.get(code))
        as_grey = self.codes.get("#" + f"{code:02x}" * 3, None if code else Tissue.BACKGROUND)
        return self.codes.get(code, as_grey)
