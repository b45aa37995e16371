"""An endpoint's figures over time, overall and by site and scanner."""

from datetime import date
from typing import Literal

from pydantic import AwareDatetime

from caselock.schemas.frozen import Frozen
from caselock.schemas.safety import ActingZone, Stratum
from caselock.schemas.thresholds import Proportion

Interval = Literal["day", "week", "month", "quarter", "year"]


class TimePoint(Frozen):
    """The cases that one lock decided, of those accessioned from `start` until just before `end`.

    It covers several intervals where one has too few patients. Dates are in the study's time zone.

    Attributes:
        ruled_out: The cases that the lock ruled out, those of the audit sample included.
        to_read: The cases that a person reads: those not ruled out, the audit sample and second reviews.
        pending: The cases whose outcome is awaited.
        coverage: `ruled_out` among `cases`.
        workload: `to_read` among `cases`.
    """

    start: date
    end: date
    lock_id: str
    cases: int
    ruled_out: int
    to_read: int
    pending: int
    missed_positives: int
    npv: Proportion | None
    sensitivity: Proportion | None
    specificity: Proportion | None = None
    ppv: Proportion | None
    coverage: Proportion | None
    workload: Proportion | None


class EvidencePoint(Frozen):
    """The highest evidence of harm of a zone's tests from `start` until just before `end`.

    `since_event` changes with each lock, suspension and resumption, which change the cases that are tested.
    """

    start: date
    end: date
    zone: ActingZone
    since_event: int
    evidence: float


class TimeSeries(Frozen):
    """The figures of one site or scanner, or of all cases if `stratum` is None."""

    stratum: Stratum | None
    points: tuple[TimePoint, ...]
    evidence: tuple[EvidencePoint, ...]


class Marker(Frozen):
    """A lock, suspension or other change that happened at `at`.

    `position` is its position among the accession times. It differs from `at` in a replay or a simulation.
    """

    at: AwareDatetime
    position: AwareDatetime
    kind: Literal["lock", "suspension", "resumption", "mode"]
    description: str
    by: str


class Timeline(Frozen):
    """The study's own cases, from `start` until just before `end`. External cohorts are left out.

    Attributes:
        series: All cases first, then each site and scanner that has enough patients.
        markers: Oldest first.
        targets: The current lock's limit for `npv`, `sensitivity` and `ppv`, where it has that zone.
        evidence_needed: The evidence of harm at which a zone is suspended.
    """

    interval: Interval
    start: date
    end: date
    time_zone: str
    series: tuple[TimeSeries, ...]
    markers: tuple[Marker, ...]
    targets: dict[str, float]
    evidence_needed: float
