"""Which comparisons of two plans lack overlap, and how many patients each would take."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from caselock.schemas.policy import POWER, Outcome, PlanComparison
from caselock.schemas.therapy import OTHER_PLAN
from caselock.stats.arrays import Flags, Floats
from caselock.stats.policy.cohort import Cohort
from caselock.stats.policy.doubly_robust import MIN_PROPENSITY, MIN_RECIPIENTS, CrossFit

EFFECTS: dict[Outcome, float] = {"pcr": 0.1, "rcb": 0.5}
"""The difference between two plans for which the numbers of patients are given."""
_MIN_OVERLAP_FRACTION = 0.5


@dataclass(frozen=True)
class SupportRule:
    """A plan has support if `min_recipients` of a patient's neighbours received it, at `min_propensity`.

    The neighbours are `neighbour_fraction` of the stratum, and at least `min_neighbours`.
    """

    min_recipients: int = MIN_RECIPIENTS
    min_propensity: float = MIN_PROPENSITY
    neighbour_fraction: float = 1
    min_neighbours: int = 0

    def count_patients(self, recipient_fraction: float) -> float:
        """Return the stratum size at which a plan of that frequency has support, or infinity if none does."""
        if recipient_fraction < self.min_propensity:
            return math.inf
        neighbour_count = self.min_recipients / recipient_fraction
        return neighbour_count / (1 if neighbour_count <= self.min_neighbours else self.neighbour_fraction)


def compute_sample_size(first: Floats, second: Floats, variance: float, effect: float) -> float:
    """Return the patients with whom a two-sided 5% test finds a constant `effect` with `POWER`.

    The test weights patients by their overlap, which is efficient for a constant effect (Crump and others
    2006). With constant propensities it is the two-sample z test. Without overlap the result is infinite.

    Args:
        first: Each patient's propensity for one plan.
        second: Their propensity for the other.
        variance: The outcome's variance, given the features and the plan.
        effect: The difference in the mean outcome.
    """
    information = float(np.mean(first * second / (first + second).clip(1e-12)))
    z = float(ndtri(0.975) + ndtri(POWER))
    return z**2 * variance / (effect**2 * information) if information else math.inf


def compare_plans(
    fits: Sequence[CrossFit], supported: Sequence[Flags], outcome: Outcome, rule: SupportRule
) -> Iterator[PlanComparison]:
    """Compare each stratum's most frequent eligible plan with every other eligible plan.

    Args:
        fits: One for each run. The counts are those of the first, and the rest is averaged.
        supported: For each run, by patient and plan, whether the plan has support.
        outcome: The outcome on which plans are compared.
        rule: The rule behind `supported`.
    """
    cohort = fits[0].cohort
    for stratum in np.unique(cohort.strata):
        first_row = int((cohort.strata == stratum).argmax())
        masks = [_select_stratum(fit.cohort, cohort, first_row) for fit in fits]
        runs = [run for run in zip(fits, supported, masks, strict=True) if run[2].any()]
        counts = np.bincount(cohort.received[masks[0]], minlength=len(cohort.plans))
        plans = [
            index
            for index in np.argsort(-counts, kind="stable")
            if cohort.allowed[first_row, index] and cohort.plans[index] != OTHER_PLAN
        ]
        propensity = np.vstack([fit.propensity[mask] for fit, _, mask in runs])
        support = np.vstack([flags[mask] for _, flags, mask in runs])
        variance = float(
            np.mean([np.square(fit.compute_residuals(outcome)[mask]).mean() for fit, _, mask in runs])
        )
        for usual, other in ((plans[0], other) for other in plans[1:]):
            overlap = float((support[:, usual] & support[:, other]).mean())
            for_power = compute_sample_size(
                propensity[:, usual], propensity[:, other], variance, EFFECTS[outcome]
            )
            needed = max(for_power, rule.count_patients(counts[other] / counts.sum()))
            equal = np.array([0.5])
            yield PlanComparison(
                group=_name_stratum(cohort, first_row),
                usual_plan=cohort.plans[usual],
                other_plan=cohort.plans[other],
                patients=int(counts.sum()),
                usual_recipients=counts[usual],
                other_recipients=counts[other],
                overlap_share=overlap,
                lacks_overlap=overlap < _MIN_OVERLAP_FRACTION,
                effect=EFFECTS[outcome],
                patients_needed=math.ceil(needed) if math.isfinite(needed) else None,
                trial_patients_needed=max(
                    math.ceil(compute_sample_size(equal, equal, variance, EFFECTS[outcome])),
                    2 * rule.min_recipients,
                ),
            )


def _select_stratum(cohort: Cohort, reference: Cohort, row: int) -> Flags:
    """Return the patients of `cohort` with the group and the eligible plans of `row` of `reference`."""
    mask = np.asarray((cohort.allowed == reference.allowed[row]).all(axis=1))
    for name, members in reference.groups.items():
        mask &= cohort.groups[name] == members[row]
    return mask


def _name_stratum(cohort: Cohort, row: int) -> str | None:
    """Name the stratum of `row` by its group, and by its eligible plans if they vary within the group."""
    name, members = next(
        ((f"{cohort.grouped_by} {name}", mask) for name, mask in cohort.groups.items() if mask[row]),
        (None, np.ones(len(cohort), np.bool_)),
    )
    if (cohort.allowed[members] == cohort.allowed[row]).all():
        return name
    eligible = ", ".join(
        plan for plan, allowed in zip(cohort.plans, cohort.allowed[row], strict=True) if allowed
    )
    return ", ".join(filter(None, [name, f"eligible for {eligible}"]))
