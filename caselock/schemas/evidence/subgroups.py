"""Results of the subgroup analysis."""

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.validation import ThresholdPerformance, Thresholds
from caselock.schemas.frozen import Frozen
from caselock.schemas.thresholds import Proportion


class DistributionShift(Frozen):
    """A Kolmogorov-Smirnov test of one class's scores: the subgroup against the rest."""

    label: str
    patients: int
    other_patients: int
    statistic: float
    p_value: float
    p_value_holm: float
    """Adjusted for all such tests in the report."""
    p_value_against_whole: float
    """BRAVE's test against the full cohort. It is too large, since the cohort contains the subgroup."""


class Subgroup(Frozen):
    """One subgroup compared with the rest of the cohort."""

    name: str
    cases: int
    positives: int | None
    other_cases: int
    unknown: int
    """The number of cases of unknown membership, which are on neither side."""
    auc: Estimate
    auc_rest: Estimate
    auc_difference: Estimate
    """The subgroup minus the rest."""
    p_value_holm: float | None
    ks_tests: tuple[DistributionShift, ...]
    at_thresholds: ThresholdPerformance | None


class DeferredCases(Frozen):
    """What the rule-out threshold would have done with the cases that a pathologist deferred."""

    cases: int
    positives: int
    safe_rescues: int
    unsafe_rule_outs: int
    still_in_review: int
    npv: Proportion | None


class Subgroups(Frozen):
    """The result of `caselock.stats.compare_subgroups`."""

    cases: int
    patients: int
    auc: Estimate
    thresholds: Thresholds | None
    subgroups: tuple[Subgroup, ...]
    subgroups_not_shown: int
    deferred: DeferredCases | None
