"""SHA-256 digests of rows and of audit events. These definitions are part of the stored format."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

GENESIS = "0" * 64
_THREADS_FROM_ROWS = 50_000
_MIN_GROUPS_FOR_SHORTCUT = 100
_encode_json = json.JSONEncoder(separators=(",", ":")).encode


def digest_rows(rows: pl.DataFrame) -> str:
    """Return a digest of the values of `rows`, independent of any library's text or memory format.

    All-null columns are omitted, so that a column added to a table later changes no earlier digest.
    """
    return digest_row_groups(rows, [rows.height])[0]


def digest_row_groups(rows: pl.DataFrame, row_counts: Sequence[int]) -> list[str]:
    """Return `digest_rows` of each group of consecutive `rows`. The groups have the sizes `row_counts`."""
    columns = [rows[name] for name in sorted(rows.columns) if rows[name].null_count() < rows.height]
    digest_column = partial(_digest_column, boundaries=np.cumsum([0, *row_counts]))
    # hashlib releases the GIL only for large buffers.
    if rows.height < _THREADS_FROM_ROWS * max(len(row_counts), 1):
        digests = list(map(digest_column, columns))
    else:
        with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
            digests = list(pool.map(digest_column, columns))
    elements = zip([f"[{row_count}" for row_count in row_counts], *digests, strict=True)
    return [hashlib.sha256(f"{text}]".encode()).hexdigest() for text in map("".join, elements)]


def _digest_column(column: pl.Series, boundaries: NDArray[np.int64]) -> list[str]:
    """Return, for each group, the JSON `,[NAME,DIGEST]`, or "" if all its values are null."""
    if boundaries.size < _MIN_GROUPS_FOR_SHORTCUT or not _is_constant(column):
        return _digest_groups(column, boundaries)
    # Half of a ledger's columns have one value, so groups of the same size have the same digest.
    sizes, indices = np.unique(np.diff(boundaries), return_inverse=True)
    elements = _digest_groups(column.head(sizes.sum()), np.append(0, sizes.cumsum()))
    return list(map(elements.__getitem__, indices.tolist()))


def _is_constant(column: pl.Series) -> bool:
    return not (column.has_nulls() or column.dtype.is_float()) and (column == column.head(1)).all()


def _digest_groups(column: pl.Series, boundaries: NDArray[np.int64]) -> list[str]:
    # Buffers are read directly: a polars operation on a few rows costs more than hashing them.
    row_counts, value_boundaries = np.diff(boundaries), boundaries
    mask_boundaries = np.append(0, ((row_counts + 7) // 8).cumsum())
    mask_bits = np.zeros(8 * mask_boundaries[-1], np.bool_)
    if column.has_nulls():
        null_indices, column = column.is_null().arg_true().to_numpy(), column.drop_nulls()
        null_boundaries = null_indices.searchsorted(boundaries)
        padding = (8 * mask_boundaries - boundaries)[:-1]
        mask_bits[null_indices + padding.repeat(np.diff(null_boundaries))] = True
        value_boundaries = boundaries - null_boundaries
    masks = _split_bytes(np.packbits(mask_bits).tobytes(), mask_boundaries)
    payloads = list(map(b"".join, zip(masks, *_encode_values(column, value_boundaries), strict=True)))
    for index in np.flatnonzero(np.diff(value_boundaries) == 0).tolist():
        payloads[index] = b""
    # Most columns have the same few values in many groups.
    name = _encode_json(column.name)
    elements = {
        payload: f',[{name},"{hashlib.sha256(payload).hexdigest()}"]' if payload else ""
        for payload in set(payloads)
    }
    return list(map(elements.__getitem__, payloads))


def _encode_values(values: pl.Series, boundaries: NDArray[np.int64]) -> list[list[bytes]]:
    """Return each buffer of the `values`, none of which is null, split at the indices `boundaries`."""
    if values.dtype == pl.String:
        text = values.to_arrow(compat_level=pl.CompatLevel.oldest())
        _, offset_buffer, data = text.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64)[text.offset : text.offset + len(text) + 1]
        lengths = np.diff(offsets).astype("<u4").tobytes()
        return [_split_bytes(lengths, 4 * boundaries), _split_bytes(bytes(data), offsets[boundaries])]
    array = values.to_numpy()
    if values.dtype.is_float():
        numbers = (array + 0.0).astype("<f8")  # -0.0 is 0.0
    else:
        numbers = (array.astype("datetime64[us]") if values.dtype.is_temporal() else array).astype("<i8")
    return [_split_bytes(numbers.tobytes(), 8 * boundaries)]


def _split_bytes(data: bytes, boundaries: NDArray[np.int64]) -> list[bytes]:
    return [data[start:end] for start, end in pairwise(boundaries.tolist())]


def digest_event(
    previous: str, event: int, recorded_at: datetime, actor: str, action: str, seals: str, uptime: str | None
) -> str:
    """Return the digest of an audit row, chained to the digest `previous`. `uptime` dates from format 7."""
    # The text is the compact JSON of a list. Encoding it as one takes three times as long.
    timestamp = recorded_at.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "+0000")
    texts = ",".join(map(_encode_json, (timestamp, actor, action, seals, *filter(None, [uptime]))))
    return hashlib.sha256(f"[{_encode_json(previous)},{event},{texts}]".encode()).hexdigest()
