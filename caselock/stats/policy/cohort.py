"""A cohort of treated patients, as arrays."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from caselock.schemas.policy import Outcome
from caselock.stats.arrays import Flags, Floats, Ints

NO_PLAN = -1
"""In a policy: no recommendation, so the patient's care stays as it was."""


@dataclass(frozen=True)
class Cohort:
    """One row for each patient. A plan is identified by its index in `plans`."""

    plans: tuple[str, ...]
    received: Ints
    outcomes: dict[Outcome, Floats]
    features: Floats
    """Known before treatment. Estimates assume that they include every confounder."""
    feature_names: tuple[str, ...]
    eligible: Flags | None = None
    """For each patient and plan, where there are rules."""
    groups: dict[str, Flags] = field(default_factory=dict)
    """Row masks that partition the patients by the values of `grouped_by`."""
    grouped_by: str = "group"

    def __len__(self) -> int:
        return self.received.size

    def __getitem__(self, rows: Flags | Ints) -> Self:
        return replace(
            self,
            received=self.received[rows],
            outcomes={name: values[rows] for name, values in self.outcomes.items()},
            features=self.features[rows],
            eligible=None if self.eligible is None else self.eligible[rows],
            groups={name: mask[rows] for name, mask in self.groups.items()},
        )

    def append_patients(self, other: Self) -> Self:
        """Return these patients and then those of `other`, with the outcomes and groups that both have."""
        has_same_groups = self.groups.keys() == other.groups.keys()
        return replace(
            self,
            received=np.concatenate([self.received, other.received]),
            outcomes={
                name: np.concatenate([values, other.outcomes[name]])
                for name, values in self.outcomes.items()
                if name in other.outcomes
            },
            features=np.vstack([self.features, other.features]),
            eligible=np.vstack([self.allowed, other.allowed]),
            groups={
                name: np.concatenate([mask, other.groups[name]])
                for name, mask in self.groups.items()
                if has_same_groups
            },
        )

    @property
    def allowed(self) -> Flags:
        """Eligibility by patient and plan. Without rules, every plan is allowed."""
        return np.ones((len(self), len(self.plans)), np.bool_) if self.eligible is None else self.eligible

    @cached_property
    def strata(self) -> Ints:
        """Each patient's stratum index. A stratum shares one group and one set of eligible plans."""
        return np.unique(np.column_stack([self.allowed, *self.groups.values()]), axis=0, return_inverse=True)[
            1
        ]

    def assign_folds(self, fold_count: int, rng: np.random.Generator) -> Ints:
        """Return each patient's fold index, stratified by plan and independent of the order of the rows."""
        order = np.lexsort((*self.outcomes.values(), *self.features.T, self.received))
        order = order[np.lexsort((rng.random(len(self)), self.received[order]))]
        return (np.argsort(order) + rng.integers(fold_count)) % fold_count


def encode_one_hot(codes: Ints, column_count: int) -> Floats:
    """Return `codes` as `column_count` indicator columns. `NO_PLAN` gives a row of zeros."""
    return np.asarray(codes[:, None] == np.arange(column_count), np.float64)
