"""Results of a policy analysis. Intervals are two-sided at 95%."""

from typing import Literal

from caselock.schemas.estimates import Estimate
from caselock.schemas.frozen import Frozen

Outcome = Literal["pcr", "rcb"]
"""The chance of pathological complete response (higher is better), or the RCB score (lower is)."""
PolicyVerdict = Literal["better", "worse", "inconclusive", "cannot_answer"]
POWER = 0.8
"""Of the test for which a `PlanComparison` gives numbers of patients."""


class Group(Frozen):
    """The size and outcomes of a group of patients."""

    patients: float
    """A mean, where there are several runs."""
    pcr: Estimate
    rcb: Estimate | None


class Following(Frozen):
    """Patients by whether they received the recommended plan. The groups differ in prognosis too."""

    following: Group
    not_following: Group
    no_recommendation: Group
    cau: Estimate
    """Coverage-adjusted uplift: the difference in pCR, times the share of all patients who followed."""
    recovery_ratio: Estimate


class Value(Frozen):
    """The mean outcome if everyone were treated by a policy. With no plan, care stays as it was."""

    value: Estimate
    minus_observed: Estimate
    minus_recommended: Estimate
    run_range: tuple[float, float] | None = None
    """The lowest and highest `minus_observed` of a single run, if there are several."""


class Policy(Frozen):
    """One policy's value, and how well the data support it."""

    name: str
    simple: bool
    """Whether the policy needs no model."""
    pcr: Value
    rcb: Value | None
    cau: Estimate
    changed_share: float
    """The fraction of patients for whom it names a plan other than the one received."""
    unsupported_share: float
    """The fraction of patients for whom it names a plan without support."""
    ineligible_share: float | None
    effective_patients: float
    """The effective sample size of the weighted patients who followed it."""
    cannot_answer: str | None
    """Why the estimates are extrapolations, which then have no interval."""

    def get_value(self, outcome: Outcome) -> Value:
        """Return the value on `outcome`, which must have been analysed."""
        value: Value = getattr(self, outcome)
        return value


class Overlap(Frozen):
    """Histograms of the estimated chance of receiving the recommended plan."""

    edges: tuple[float, ...]
    following: tuple[int, ...]
    not_following: tuple[int, ...]


class Balance(Frozen):
    """A feature's mean in followers minus its mean in all advised patients, in standard deviations."""

    feature: str
    unweighted: float
    weighted: float


class PlanCount(Frozen):
    """How many patients of a group received a plan, and for how many it was recommended."""

    group: str
    plan: str
    received: float
    recommended: float


class PlanComparison(Frozen):
    """The overlap of two eligible plans in one group, and the patients that comparing them would take."""

    group: str | None
    usual_plan: str
    other_plan: str
    patients: int
    usual_recipients: int
    other_recipients: int
    overlap_share: float
    """The fraction of the group for whom both plans have support."""
    lacks_overlap: bool
    effect: float
    """The difference in the mean outcome that the two sizes would show, with `POWER`."""
    patients_needed: int | None
    """Patients of this group under the present practice, or None if `other_plan` is too rare."""
    trial_patients_needed: int
    """Patients of this group, if they were randomised equally between the two plans."""


class PolicyAnalysis(Following):
    """The recommendations compared with observed care and with other policies."""

    verdict: PolicyVerdict
    """The recommendations compared with observed care, on `outcome`."""
    outcome: Outcome
    cautions: tuple[str, ...]
    policy_value: Estimate
    observed_value: Estimate
    difference: Estimate
    patients: float
    runs: int
    randomised: bool
    adjusted_for: tuple[str, ...]
    policies: tuple[Policy, ...]
    """The recommendations, then the others."""
    grouped_by: str | None
    plans: tuple[PlanCount, ...]
    overlap: Overlap
    balance: tuple[Balance, ...]
    comparisons: tuple[PlanComparison, ...]
