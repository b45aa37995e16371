"""The monitoring report."""

from typing import Literal

from pydantic import AwareDatetime, Field

from caselock.schemas.frozen import Frozen
from caselock.schemas.lock import Lock
from caselock.schemas.policy import Following
from caselock.schemas.release import ShadowComparison
from caselock.schemas.safety import (
    Alarm,
    Drift,
    HarmTest,
    Mode,
    NewValue,
    Stratum,
    Suspension,
    Verdict,
    ZoneSafety,
)
from caselock.schemas.thresholds import Proportion, TradeOff
from caselock.schemas.timeline import Timeline

Evidence = Literal["prospective", "replay", "external"]


class MissedPositive(Frozen):
    """A rule-out whose reference outcome is positive."""

    decision_id: int
    case_id: str | None
    """Only when identifiers were asked for."""
    score: float | None
    """None if the patient has been erased."""
    decided_at: AwareDatetime
    counted_as: Evidence | Literal["development_patient", "replaced", "not_audited"]


class SecondReviewYield(Frozen):
    """What a second review has found, and at what cost in readings."""

    rescue_rate: Proportion | None
    burden: Proportion | None
    number_needed_to_review: float | None


class Slice(Frozen):
    """One subgroup or month."""

    by: str
    name: str
    cases: int
    missed_positives: int
    npv: Proportion | None
    ppv: Proportion | None
    coverage: Proportion | None


class Performance(Frozen):
    """Cases with an outcome. Intervals are two-sided at 95%."""

    evidence: Evidence
    cases: int
    patients: int
    positives: int
    missed_positives: int
    npv: Proportion | None
    sensitivity: Proportion | None
    specificity: Proportion | None = None
    coverage: Proportion | None
    ppv: Proportion | None
    second_review: SecondReviewYield | None = None
    trade_off: TradeOff | None
    weighted: bool
    """Audited rule-outs stand for those that were not drawn."""
    slices: tuple[Slice, ...]


class ZoneCounts(Frozen):
    """cases = positive + negative + censored + pending + not_audited + development_patients."""

    zone: Literal["rule_out", "review", "rule_in"]
    cases: int
    positive: int
    negative: int
    censored: int
    pending: int
    not_audited: int
    development_patients: int


class RiskGroup(Frozen):
    """cases = events + censored + pending."""

    name: Literal["high", "low"]
    cases: int
    events: int
    censored: int
    pending: int
    follow_up: float
    """Summed over the cases, in the endpoint's unit."""


class TestingYield(Frozen):
    """How many cases a test list has taken, and how many of those were positive."""

    rate: Proportion
    """Scored cases that were put on the test list."""
    ppv: Proportion | None
    """Listed cases with a result, that were positive."""


class Recommendations(Frozen):
    """Cases = those with a plan + no_clear_preference + not_advised."""

    plans: dict[str, int]
    no_clear_preference: int
    not_advised: int
    outcomes: dict[Evidence, Following]


class PrevalenceCheck(Frozen):
    """The prevalence that a lock's rule-out assumes, against the study's own cases."""

    assumed: float
    stated: bool
    """Whether the settings gave it. Otherwise it is the calibration cohort's."""
    observed: float | None
    """Among the recent patients with an outcome, weighted for the audit sample."""
    exceeded: bool


class Presentation(Frozen):
    """What an endpoint's policy says of a period, on pages and in summaries.

    Attributes:
        headline: The first sentence, unless positive cases were ruled out.
        sentences: Those that follow the rates and the verdict.
        sections: The names of further templates to include in the page.
        lock_summary: The labels and sentences that describe the lock.
        has_verdict: Whether the endpoint sorts cases for reading, and so has a safety verdict.
        drift_reference: The cohort that drift is measured from.
    """

    headline: str = ""
    sentences: tuple[str, ...] = ()
    sections: tuple[str, ...] = ()
    lock_summary: tuple[tuple[str, str], ...] = ()
    has_verdict: bool = True
    drift_reference: str = "calibration"


class Period(Frozen):
    """The cases that one lock decided, each counted once."""

    lock_id: str
    lock: Lock
    ended_at: AwareDatetime | None
    verdict: Verdict
    safety: tuple[ZoneSafety, ...]
    second_review_safety: HarmTest | None = None
    prevalence: PrevalenceCheck | None = None
    cases: int
    missed_positives: int
    missed_before_period: int
    """In an audit report: decided before its period, and reported positive during it."""
    missed: tuple[MissedPositive, ...]
    performance: tuple[Performance, ...]
    """Strongest evidence first. The kinds are never pooled."""
    zones: tuple[ZoneCounts, ...]
    risk_groups: tuple[RiskGroup, ...] = ()
    testing: TestingYield | None = None
    recommendations: Recommendations | None = None
    unscored: int
    second_reviews: int
    pending: int
    overdue: int
    longest_pending_days: int | None
    development_patients: int
    presentation: Presentation = Field(default=Presentation(), exclude=True)


class EndpointMonitoring(Frozen):
    """One endpoint's verdict, and what became of the cases.

    Accepted rows + from_matrices = development + decided + not_applicable + replaced + withdrawn +
    cancelled + waiting.
    """

    endpoint: str
    verdict: Verdict
    suspended_zones: tuple[str, ...]
    """The zones that are suspended at every site and scanner."""
    suspensions: tuple[Suspension, ...] = ()
    new_values: tuple[NewValue, ...] = ()
    shadow: ShadowComparison | None = None
    not_applicable: int = 0
    audit_probability: float
    """The probability that a live rule-out is read all the same. It is 1 while evidence of harm is raised."""
    from_matrices: int
    """Versions of cases that were made when an omics profile came."""
    development: int
    decided: int
    replaced: int
    """By a newer version, before any decision."""
    withdrawn: int
    cancelled: int = 0
    """Cancelled before any decision."""
    waiting: int
    waiting_too_long: int
    outcomes_without_case: int
    periods: tuple[Period, ...]
    """The current lock's first. A lock that has only been in shadow has none."""
    drift: tuple[Drift, ...]
    missed_after_resumption: int
    """Rule-outs from before the last resumption, found positive since and within `overdue_days`."""
    calibration_amended: int
    """Labels that have changed since the current lock was made from them."""
    timeline: Timeline | None = None
    """Only in the monitoring and audit reports."""
    named_strata: tuple[Stratum, ...] = Field(default=(), exclude=True)
    """The specimens, sites and scanners that have enough patients to be named in an alarm."""

    @property
    def has_verdict(self) -> bool:
        """False if the current lock rules nothing in or out, so that there is no safety verdict to give."""
        return all(period.presentation.has_verdict for period in self.periods[:1])


class RowFlow(Frozen):
    """What became of the received rows: received = accepted + repeated + quarantined."""

    batches: int
    received: int
    accepted: int
    repeated: int
    quarantined: int
    still_quarantined: int


class CheckTotal(Frozen):
    """How often one validation check has run, and how many rows have failed it."""

    kind: str
    check: str
    batches: int
    failed_rows: int


class Monitoring(Frozen):
    """The state of a study at the time `as_of`: verdicts, alarms, and each lock's figures."""

    verdict: Verdict
    """The worst of the endpoints'."""
    mode: Mode
    alarms: tuple[Alarm, ...]
    study: str
    data_note: str | None
    time_zone: str
    as_of: AwareDatetime
    ledger_head: str
    endpoints: tuple[EndpointMonitoring, ...]
    cases: RowFlow
    outcomes: RowFlow
    last_cases_at: AwareDatetime | None
    rejected_files: int
    checks: tuple[CheckTotal, ...]

    @property
    def missed_positives(self) -> int:
        """The positive cases that were ruled out, over all endpoints and locks."""
        return sum(period.missed_positives for endpoint in self.endpoints for period in endpoint.periods)
