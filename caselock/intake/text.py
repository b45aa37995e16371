"""Decoding of text files."""

import codecs
import math

import charset_normalizer

from caselock.errors import FileError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def decode_text(data: bytes) -> str:
    """Decode `data` as UTF-8, UTF-16 or Windows-1252, without its byte-order mark.

    Raises:
        FileError: None of these encodings fits.
    """
    return str(_match_encoding(data))


def detect_encoding(data: bytes) -> str:
    """Return the codec that `decode` uses for `data`, with the byte order if it is UTF-16."""
    encoding = _match_encoding(data).encoding
    if encoding == "utf_16":
        return "utf_16_be" if data.startswith(codecs.BOM_UTF16_BE) else "utf_16_le"
    return encoding


def _match_encoding(data: bytes) -> charset_normalizer.CharsetMatch:
    # Ranked by `_ENCODINGS`: the library's language model takes a short UTF-8 "µm" for cp1252.
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not matches:
        raise FileError("it is not text in UTF-8, UTF-16 or Windows-1252.\nSave it again as CSV UTF-8.")
    return min(matches, key=lambda match: _ENCODINGS.index(match.encoding))
