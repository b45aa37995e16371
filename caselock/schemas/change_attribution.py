"""Why the monitoring figures differ between two moments. It holds no identifier."""

from typing import Literal

from pydantic import AwareDatetime

from caselock.schemas.frozen import Frozen
from caselock.schemas.monitoring import Evidence
from caselock.schemas.safety import Change, Mode, Verdict
from caselock.schemas.thresholds import Proportion

Cause = Literal[
    "amended_outcomes", "outcomes_in_doubt", "late_outcomes", "decided_again", "withdrawals", "new_cases"
]


class Rates(Frozen):
    """The rates of one kind of evidence."""

    npv: Proportion | None
    ppv: Proportion | None
    sensitivity: Proportion | None
    specificity: Proportion | None = None
    coverage: Proportion | None


class Figures(Frozen):
    """The monitoring figures of one lock, at one stage."""

    cases: int
    pending: int
    missed_positives: int
    rates: dict[Evidence, Rates]


class Step(Frozen):
    """The figures after the cases of one cause have been brought up to date."""

    cause: Cause
    cases: int
    figures: Figures
    """With this cause's cases, and those of the steps before it, brought up to date."""


class LockAttribution(Frozen):
    """The figures of one lock at the two times, and the steps between them."""

    lock_id: str
    before: Figures | None
    """None for a lock that was made since."""
    steps: tuple[Step, ...]
    after: Figures


class EndpointAttribution(Frozen):
    """The verdict of one endpoint at the two times, and the steps of each of its locks."""

    endpoint: str
    verdict_before: Verdict | None
    verdict: Verdict
    locks: tuple[LockAttribution, ...]
    """Oldest first."""

    @property
    def missed_before(self) -> int:
        """The missed positives at the earlier time."""
        return sum(lock.before.missed_positives for lock in self.locks if lock.before)

    @property
    def missed_positives(self) -> int:
        """The missed positives at the later time."""
        return sum(lock.after.missed_positives for lock in self.locks)


class ChangeAttribution(Frozen):
    """Which amendments, late outcomes and new cases changed the figures between `since` and `as_of`."""

    study: str
    data_note: str | None
    time_zone: str
    mode: Mode
    since: AwareDatetime
    as_of: AwareDatetime
    ledger_head: str
    start: AwareDatetime | None
    end: AwareDatetime | None
    """The figures are for the decisions from `start` until just before `end`."""
    endpoints: tuple[EndpointAttribution, ...]
    changes: tuple[Change, ...]
    """Between the two moments."""
