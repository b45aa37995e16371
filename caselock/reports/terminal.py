"""A result as text for a person, or as one JSON document. The commands and the Python API share both."""

import re
import shutil
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

Line = str | tuple[str, str]
"""A sentence, or a label with its text."""

_LABEL_WIDTH, _MAX_WIDTH = 18, 110
_SURROGATE = re.compile("[\ud800-\udfff]")


def format_lines(lines: Iterable[Line], data_note: str | None = None, width: int | None = None) -> str:
    """Return `lines` below `data_note`, with labelled text wrapped to `width` or to the terminal's width."""
    width = width or min(shutil.get_terminal_size().columns, _MAX_WIDTH)

    def format_line(line: Line) -> str:
        if isinstance(line, str):
            return line
        label, indent = f"  {line[0]} ".ljust(_LABEL_WIDTH), " " * _LABEL_WIDTH
        wrapper = textwrap.TextWrapper(width, label, indent, break_long_words=False, break_on_hyphens=False)
        return wrapper.fill(line[1])

    text: str = replace_surrogates(
        "\n".join(map(format_line, [*([f"[{data_note}]"] if data_note else []), *lines]))
    )
    return text


def encode_json(document: Mapping[str, Any]) -> bytes:
    """Return `document` as indented JSON, in which a non-finite number is null."""
    from pydantic_core import PydanticSerializationError, to_json

    try:
        return to_json(document, indent=2, inf_nan_mode="null")
    except PydanticSerializationError:  # converting every document first would slow the large ones
        return to_json(replace_surrogates(document), indent=2, inf_nan_mode="null")


def replace_surrogates(value: Any) -> Any:
    """Return `value` with U+FFFD for each surrogate in its strings and paths, which UTF-8 cannot encode.

    Python decodes a file name that is not valid UTF-8 to lone surrogates. Mappings, lists and tuples are
    converted recursively. Any other value is returned unchanged.
    """
    if isinstance(value, str | PurePath):
        return _SURROGATE.sub("\ufffd", str(value))
    if isinstance(value, Mapping):
        return {replace_surrogates(key): replace_surrogates(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        converted = map(replace_surrogates, value)
        return list(converted) if isinstance(value, list) else tuple(converted)
    return value
