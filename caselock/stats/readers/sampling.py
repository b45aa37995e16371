"""Choosing a reader study's cases."""

from collections.abc import Mapping

import numpy as np
import polars as pl
from numpy.random import Generator

from caselock.errors import CaselockError


def sample_one_case_per_patient(cases: pl.DataFrame, random: Generator) -> pl.DataFrame:
    """Shuffle `cases` and keep one per patient, so that the sampled cases are independent."""
    shuffled = cases.sort("case_id")[random.permutation(cases.height)]
    if "patient_id" not in cases.columns:
        return shuffled
    patient = pl.col("patient_id").cast(pl.String).str.to_uppercase()
    return shuffled.filter(patient.is_first_distinct() | patient.is_null())


def take_cases_by_class(
    cases: pl.DataFrame, sample_sizes: Mapping[str, int], task_suffix: str = ""
) -> pl.DataFrame:
    """Return the first `sample_sizes[label]` cases of each class of `truth`.

    Raises:
        CaselockError: A class has too few cases. `task_suffix` names the task in the message.
    """
    available = dict(cases["truth"].value_counts().iter_rows())
    for name, number in sample_sizes.items():
        if available.get(name, 0) < number:
            raise CaselockError(
                f'The study needs {number:,} cases with truth "{name}"{task_suffix}, '
                "from different patients, and "
                f"there are {available.get(name, 0):,}.\nAsk for fewer with --cases."
            )
    index_in_class = pl.int_range(pl.len()).over("truth")
    return cases.filter(index_in_class < pl.col("truth").replace_strict(sample_sizes, default=0))


def allocate_balanced_sizes(classes: Mapping[str, int], total: int | None) -> dict[str, int]:
    """Divide `total` equally among `classes` (label to case count), giving any remainder to the largest.

    If `total` is None, every class gets the size of the smallest.
    """
    total = total or len(classes) * min(classes.values())
    by_frequency = sorted(classes, key=lambda name: (-classes[name], name))
    return dict(zip(by_frequency, map(len, np.array_split(range(total), len(classes))), strict=True))
