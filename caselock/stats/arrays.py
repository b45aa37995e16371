"""Conversion of callers' sequences to validated arrays."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caselock.errors import CaselockError

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
_MAX_TABLE_FACTOR = 16


def as_scores(values: ArrayLike) -> Floats:
    """Return `values` as a vector of floats. Raise `CaselockError` if it is empty or not finite."""
    scores = np.asarray(values, dtype=np.float64)
    if scores.ndim != 1 or not scores.size or not np.isfinite(scores).all():
        raise CaselockError("Scores must be a non-empty sequence of finite numbers.")
    return scores


def as_flags(values: ArrayLike, size: int, name: str) -> Flags:
    """Return `values` as `size` booleans. Raise `CaselockError`, naming the argument `name`, unless all are 0
    or 1.
    """
    flags = np.asarray(values)
    if flags.shape != (size,) or not (flags.dtype == np.bool_ or ((flags == 0) | (flags == 1)).all()):
        raise CaselockError(f"{name} must hold one 0 or 1 for each case. Leave out cases that have none.")
    return flags.astype(np.bool_)


def as_patients(values: ArrayLike | None, size: int) -> Ints:
    """Number the patients from 0. Without `values`, every case is its own patient."""
    if values is None:
        return np.arange(size)
    patients = np.asarray(values)
    if patients.shape != (size,):
        raise CaselockError("patients must name one patient for each case.")
    if (offsets := _find_offsets(patients)) is None:
        return np.unique(patients, return_inverse=True)[1]
    is_present = np.zeros(offsets.max() + 1, np.bool_)
    is_present[offsets] = True
    present, numbers = np.flatnonzero(is_present), np.empty(is_present.size, np.int64)
    numbers[present] = np.arange(present.size)
    return numbers[offsets]


def find_first_indices(values: Ints) -> Ints:
    """Return, for each of `values`, the index of its first occurrence."""
    if (offsets := _find_offsets(values)) is None:
        _, first_indices, groups = np.unique(values, return_index=True, return_inverse=True)
        return first_indices[groups]
    first_indices = np.full(offsets.max() + 1, values.size)
    np.minimum.at(first_indices, offsets, np.arange(values.size))
    return first_indices[offsets]


def mark_first_occurrences(values: Ints) -> Flags:
    """Return whether each of `values` differs from all earlier ones."""
    if (values[1:] > values[:-1]).all():
        return np.ones(values.size, np.bool_)
    return np.asarray(find_first_indices(values) == np.arange(values.size))


def _find_offsets(values: NDArray[np.generic]) -> Ints | None:
    """Return `values` minus their minimum if they are integers so dense that a table beats sorting them."""
    if not values.size or values.dtype not in (np.int64, np.int32, np.uint32):
        return None
    integers = values.astype(np.int64, copy=False)
    minimum = int(integers.min())
    return integers - minimum if int(integers.max()) - minimum < _MAX_TABLE_FACTOR * values.size else None
