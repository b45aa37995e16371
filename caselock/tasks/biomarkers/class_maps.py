"""Read the value of --classes, which is a class map or the path of a file that holds one."""

import json
import re
from pathlib import Path

from caselock.errors import CaselockError, FileError
from caselock.slides.biomarkers.classes import CLASS_MAP_REMEDY, PRESETS, ClassMap, is_class, is_code

MAX_BYTES = 1 << 20
_SEPARATOR = re.compile(r"[=,;\t]|:(?!.*[=,;\t])|(?<=\d) (?!.*[=:,;\t])")
"""A colon or a space is a separator only if there is no other, because class names may contain them."""


def read_class_map(spec: str | None) -> ClassMap:
    """Return the class map of `spec`: a preset, pairs, or the path of a file.

    A file holds JSON, or one pair on each line. Lines with neither a code nor a class are skipped as headers.

    Raises:
        CaselockError: If the map is invalid, or its file exceeds `MAX_BYTES`.
    """
    if not spec or spec.lower() in PRESETS or "=" in spec or not (path := Path(spec)).is_file():
        return ClassMap.from_spec(spec)
    from caselock.intake.text import decode_text

    try:
        if path.stat().st_size > MAX_BYTES:
            raise FileError(f"it is over {MAX_BYTES >> 20} MB, which is the limit for a class map.")
        text = decode_text(path.read_bytes())
        if not (
            pairs := _parse_json_pairs(text) if text.lstrip().startswith("{") else _parse_line_pairs(text)
        ):
            raise FileError(f"it has no line with a code and a class.\n{CLASS_MAP_REMEDY}")
        return ClassMap.from_pairs(pairs)
    except CaselockError as error:
        raise FileError(f"{path.name}: {error}") from None


def _parse_json_pairs(text: str) -> list[tuple[str, object]]:
    try:
        return list(json.loads(text, object_pairs_hook=tuple))  # preserves duplicate keys
    except ValueError, RecursionError:
        raise FileError('it is not valid JSON.\nWrite it as {"1": "tumour", "2": "stroma"}.') from None


def _parse_line_pairs(text: str) -> list[tuple[str, object]]:
    lines = (re.sub(r"(^|\s)#\s.*", "", line).strip(" \t,;") for line in text.splitlines())
    rows = ([cell for cell in _SEPARATOR.split(line) if cell.strip(' "')] for line in lines)
    return [
        (row[0], row[1])
        for row in rows
        if row[1:] and any(is_class(field) or is_code(field) for field in row)
    ]
