"""The policies of one split into folds, and the number of splits over which results are averaged."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from caselock.schemas.therapy import OTHER_PLAN
from caselock.stats.arrays import Flags, Ints
from caselock.stats.policy.cohort import NO_PLAN, Cohort

RECOMMENDED = "The recommendations"
_SMALL_COHORT_PATIENTS = 300


@dataclass(frozen=True)
class Run:
    """One plan, or `NO_PLAN`, for each patient, chosen without their own outcome."""

    cohort: Cohort
    recommended: Ints
    others: dict[str, Ints] = field(default_factory=dict)
    """Further policies to evaluate, by name."""
    learnt: dict[str, Flags] = field(default_factory=dict)
    """By policy, in cross-validation: the patients whose plan depended on the other patients' outcomes."""
    available: Flags | None = None
    """By patient and plan, the recommender's own support, if it was learnt from this cohort."""

    @cached_property
    def policies(self) -> dict[str, Ints]:
        """Every policy to evaluate, by name: the recommendations, `others`, then the simple policies."""
        cohort = self.cohort
        simple = {
            f"{plan} for all": np.full(len(cohort), index)
            for index, plan in enumerate(cohort.plans)
            if plan != OTHER_PLAN
        }
        if len(cohort.groups) > 1:
            usual = np.full(len(cohort), NO_PLAN)
            for mask in cohort.groups.values():
                usual[mask] = np.bincount(cohort.received[mask], minlength=1).argmax()
            simple = {f"The usual plan by {cohort.grouped_by}": usual} | simple
        return {RECOMMENDED: self.recommended} | self.others | simple


def count_splits(patient_count: int, maximum: int) -> int:
    """Return how many random splits to average, up to `maximum`.

    The variance between splits falls with `patient_count`, so fewer splits leave a larger cohort's estimate
    equally independent of the seed.
    """
    return min(maximum, math.ceil(maximum * _SMALL_COHORT_PATIENTS / max(patient_count, 1)))
