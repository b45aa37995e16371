"""Results of threshold selection. Bounds are one-sided, at the targets' confidence."""

from typing import Any, Literal

from pydantic import model_validator

from caselock.schemas.frozen import Frozen
from caselock.schemas.targets import Method, SecondReviewTargets, Targets


class Proportion(Frozen):
    """An observed share with its two-sided interval."""

    count: int
    total: int
    estimate: float
    lower: float
    upper: float


class RuleOut(Frozen):
    """Cases with a score at or below `threshold`."""

    threshold: float
    cases: int
    patients: int
    coverage: float
    missed_positives: int
    npv: float
    npv_lower_bound: float
    sensitivity: float
    sensitivity_lower_bound: float
    specificity: float | None = None
    """The fraction of negative cases that are ruled out. None if there are no negative cases."""
    meets_targets: bool = True
    """False for a prespecified threshold that fails the targets."""


class RuleIn(Frozen):
    """Cases with a score at or above `threshold`."""

    threshold: float
    cases: int
    patients: int
    coverage: float
    false_positives: int
    ppv: float
    ppv_lower_bound: float
    meets_targets: bool = True
    """False for a prespecified threshold that fails the target."""


class Shortfall(Frozen):
    """Why a zone that was asked for does not exist."""

    zone: Literal["rule_out", "rule_in", "second_review"]
    reason: str
    cases_needed: int | None = None
    """The fewest cases, all correct and from different patients, that can certify the target."""
    cohort_needed: int | None = None
    """About how large a cohort with these same scores and labels would have to be."""


class Zones(Frozen):
    """The zones that meet `targets`, and a shortfall for each that does not exist."""

    targets: Targets
    rule_out: RuleOut | None
    rule_in: RuleIn | None
    shortfalls: tuple[Shortfall, ...]

    @property
    def is_certified(self) -> bool:
        """Whether any rule-out zone meets its targets with their confidence."""
        return self.targets.method == "certified" and (self.rule_out is None or self.rule_out.meets_targets)


class TradeOff(Frozen):
    """What ruling out at each of a spread of thresholds would do."""

    threshold: tuple[float, ...]
    share_ruled_out: tuple[float, ...]
    share_negative: tuple[float, ...]
    share_negative_lower_bound: tuple[float, ...]
    share_of_positives_kept: tuple[float, ...]


class ThresholdSelection(Zones):
    """The selected zones, with the cohort that they were selected on."""

    cases: int
    patients: int
    positives: int
    auc: float | None
    notes: tuple[str, ...]
    comparison: Zones | None
    """The other method on the same cases. It decides nothing."""
    assumed_prevalence: float | None = None
    """The prevalence at which the NPV and PPV targets hold. Locks of ledger format 6 do not store it."""

    @model_validator(mode="before")
    @classmethod
    def _derive_specificity(cls, values: Any) -> Any:
        """Compute the specificity of a stored lock that lacks it, so that it equals a new selection."""

        def add_specificity(zones: Any) -> Any:
            zone = zones.get("rule_out") if isinstance(zones, dict) else None
            if not isinstance(zone, dict) or "specificity" in zone or values["cases"] == values["positives"]:
                return zones
            specificity = (zone["cases"] - zone["missed_positives"]) / (values["cases"] - values["positives"])
            return zones | {"rule_out": zone | {"specificity": specificity}}

        if not isinstance(values, dict) or not {"cases", "positives", "comparison"} <= values.keys():
            return values
        return add_specificity(values) | {"comparison": add_specificity(values["comparison"])}

    @property
    def prevalence(self) -> float:
        """The prevalence at which the NPV and PPV targets hold: the stated one, or else the cohort's."""
        return self.targets.prevalence or self.positives / self.cases


class SecondReview(Frozen):
    """Initially negative cases with a score at or above `threshold`.

    Rates are None where no case lies under them."""

    method: Method
    threshold: float
    reviews: int
    rescued: int
    rescue_rate: float | None
    rescue_rate_lower_bound: float | None
    burden: float | None
    burden_upper_bound: float | None
    number_needed_to_review: float | None
    sensitivity: float
    """Share of all positive cases, whatever their first call, at or above the threshold."""
    sensitivity_lower_bound: float
    specificity: float | None = None
    """The fraction of all negative cases below the threshold. Earlier locks do not store it."""


class SecondReviewSelection(Frozen):
    """The threshold of a second review or why there is none, with the cohort that it was selected on."""

    targets: SecondReviewTargets
    initially_negative: int
    missed_positives: int
    second_review: SecondReview | None
    shortfall: Shortfall | None
    comparison: SecondReview | None
    """The other method on the same cases, where it finds a threshold. It decides nothing."""
