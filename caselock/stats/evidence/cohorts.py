"""The rules that keep development data out of an evaluation, for the commands and Python functions alike.

A cohort is internal if the model or its thresholds were developed on it. Every other cohort is held out.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.runtime.names import join_names
from caselock.schemas.columns import normalize_category
from caselock.stats.arrays import Flags, Ints
from caselock.stats.evidence.covariates import encode_groups

INTERNAL_PREFIXES = ("train", "internal", "calibration", "development", "derivation", "discovery", "tuning")
"""By default, a cohort is internal if its name starts with one of these."""
LEAKED_PATIENT = "the patient is also in an internal cohort"


def find_cohorts(available: Sequence[str], requested: Collection[str]) -> list[str]:
    """Return the `available` cohort names that match `requested`, ignoring letter case and spacing.

    Raises:
        CaselockError: A requested name matches no cohort.
    """
    available_keys, requested_keys = (
        set(map(normalize_category, available)),
        set(map(normalize_category, requested)),
    )
    for name in requested:
        if normalize_category(name) not in available_keys:
            remedy = f"There are: {join_names(available)}." if available else "There is no cohort column."
            raise CaselockError(f'No usable case is in the cohort "{name}".\n{remedy}')
    return [name for name in available if normalize_category(name) in requested_keys]


def find_internal_cohorts(available: Sequence[str], requested: Collection[str] | None) -> list[str]:
    """Return the internal cohorts: those `requested`, or if that is None, those with `INTERNAL_PREFIXES`.

    Raises:
        CaselockError: A requested name matches no cohort. Ignoring it would evaluate on development data.
    """
    if requested is None:
        return [name for name in available if normalize_category(name).startswith(INTERNAL_PREFIXES)]
    return find_cohorts(available, [requested] if isinstance(requested, str) else requested)


def find_leaked_cases(patients: Ints, is_internal: Flags) -> Flags:
    """Return a mask of the held-out cases whose patient also has a case in an internal cohort."""
    return np.isin(patients, patients[is_internal]) & ~is_internal


@dataclass(frozen=True)
class CohortSplit:
    """The cohort of each case, and which cases may be used to evaluate a model."""

    names: list[str]
    indices: Ints
    """For each case, the index of its cohort in `names`."""
    internal_names: list[str]
    is_internal: Flags
    is_leaked: Flags

    @classmethod
    def from_labels(
        cls,
        cohorts: ArrayLike | None,
        internal: Collection[str] | None,
        case_count: int,
        patients: Ints | None = None,
    ) -> Self:
        """Split cases by their cohort labels.

        Args:
            cohorts: The cohort name of each case, or None for a single cohort.
            internal: The names of the internal cohorts, or None to recognise them by `INTERNAL_PREFIXES`.
            case_count: The number of cases.
            patients: The patient index of each case, or None if each case is a different patient's.

        Raises:
            CaselockError: `cohorts` has the wrong length or a missing value, or `internal` is not among them.
        """
        names, indices = encode_groups(cohorts, case_count, "cohorts")
        internal_names = find_internal_cohorts([] if cohorts is None else names, internal)
        is_internal = np.isin(names, internal_names)[indices]
        is_leaked = (
            np.zeros_like(is_internal) if patients is None else find_leaked_cases(patients, is_internal)
        )
        return cls(names, indices, internal_names, is_internal, is_leaked)

    @property
    def is_evaluated(self) -> Flags:
        """The held-out cases of new patients, or the internal cases if there are no such cases."""
        held_out = ~self.is_internal & ~self.is_leaked
        return held_out if held_out.any() else self.is_internal

    def get_masks(self, selected: Flags) -> dict[str, Flags]:
        """Return, for each cohort with a case in `selected`, the mask of those cases."""
        return {
            self.names[index]: selected & (self.indices == index)
            for index in np.unique(self.indices[selected])
        }

    def describe_leaked_cases(self) -> list[str]:
        """Return a note that counts the leaked cases, or no note if there are none."""
        leaked_count = int(self.is_leaked.sum())
        return [f"Left out: {leaked_count:,} because {LEAKED_PATIENT}."] if leaked_count else []

    def describe_unevaluated_cases(self) -> list[str]:
        """Return a note that counts the internal cases that are not evaluated, or none if all are."""
        excluded_count = int((self.is_internal & ~self.is_evaluated).sum())
        names = join_names(self.internal_names)
        return [f"Left out: {excluded_count:,} in internal cohorts ({names})."] if excluded_count else []
