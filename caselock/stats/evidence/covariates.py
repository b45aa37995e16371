"""Named columns of covariates: their group indices and missing values."""

from collections.abc import Mapping, Sized
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caselock.errors import CaselockError
from caselock.runtime.names import sort_naturally
from caselock.stats.arrays import Flags, Ints

Covariates = Mapping[str, ArrayLike]
"""Numbers enter a model as they are; text is a category. NaN or None is a missing value."""
MAX_LEVELS = 30
LARGEST_NUMBER = 1e50
"""The largest magnitude of a covariate. Its powers, and those of its inverse, do not overflow."""


def encode_groups(values: ArrayLike | None, size: int, name: str) -> tuple[list[str], Ints]:
    """Return the group names in natural order ("2" before "10"), and each case's group index.

    If `values` is None, all `size` cases form one group. `name` identifies the column in errors.

    Raises:
        CaselockError: `values` has the wrong length or a missing value.
    """
    if values is None:
        return ["all"], np.zeros(size, np.int64)
    array = np.asarray(values)
    if array.shape != (size,):
        raise CaselockError(f"{name} has shape {array.shape}.\nGive one value for each of {size:,} cases.")
    cells = array.tolist()
    distinct = set(cells)
    if any(cell is None or cell != cell for cell in distinct):
        raise CaselockError(f"{name} has missing values. Leave out the cases that have none.")
    name_by_cell = {cell: f"{cell:.15g}" if isinstance(cell, float) else str(cell) for cell in distinct}
    names = sort_naturally(set(name_by_cell.values()))
    index_by_name = {text: index for index, text in enumerate(names)}
    index_by_cell = {cell: index_by_name[text] for cell, text in name_by_cell.items()}
    return names, np.fromiter(map(index_by_cell.__getitem__, cells), np.int64, size)


def check_level_count(levels: Sized, name: str, maximum: int = MAX_LEVELS) -> None:
    """Raise `CaselockError` if the column `name` has more than `maximum` `levels`."""
    if len(levels) > maximum:
        raise CaselockError(
            f"{name} has {len(levels):,} categories, and the limit is {maximum}.\nMerge some."
        )


def find_known_values(values: ArrayLike, size: int, name: str) -> tuple[NDArray[Any], Flags]:
    """Return `values` as an array, and a mask of those that are neither NaN nor None.

    Raises:
        CaselockError: The column `name` does not have `size` values.
    """
    array = np.asarray(values)
    if array.shape != (size,):
        raise CaselockError(f"{name} has shape {array.shape}.\nGive one value for each of {size:,} cases.")
    known = (
        np.array([c is not None and c == c for c in array.tolist()])
        if array.dtype == object
        else array == array
    )
    if array.dtype == object and all(isinstance(cell, Real) for cell in array[known]):
        array = np.where(known, array, np.nan).astype(np.float64)
    return array, known


def select_complete_cases(covariates: Covariates, size: int) -> tuple[dict[str, NDArray[Any]], Flags]:
    """Return the `covariates` of the cases that have all of them, and the mask of those cases.

    Raises:
        CaselockError: A column does not have `size` values, or no case is complete.
    """
    columns = {name: find_known_values(values, size, name) for name, values in covariates.items()}
    complete = np.logical_and.reduce([np.ones(size, np.bool_), *(known for _, known in columns.values())])
    if not complete.any():
        raise CaselockError(f"No case has a value in each of {', '.join(columns)}.\nUse fewer of them.")
    return {name: array[complete] for name, (array, _) in columns.items()}, complete


def is_numeric(values: ArrayLike) -> bool:
    """Return whether `values` have a boolean, integer or floating-point dtype."""
    return np.asarray(values).dtype.kind in "biuf"
