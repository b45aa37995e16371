"""The state of a study at a given time."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import polars as pl

from caselock.errors import CaselockError
from caselock.intake.times import parse_times
from caselock.reports.formats import format_time
from caselock.schemas.lock import StoredLock
from caselock.storage.controls import Controls, read_controls, read_settings_history, record_settings
from caselock.storage.ledger import Ledger
from caselock.storage.locks import EndpointLocks, read_all_locks, resolve_locks
from caselock.storage.outcomes import get_event_time, get_last_event
from caselock.tasks.study import Study

_MAX_TIME = datetime.max.replace(tzinfo=UTC)
_TICK = timedelta(microseconds=1)


@dataclass
class Expiry:
    """The earliest time at which a figure can change without a new event.

    Whatever compares a stored time with the present calls `limit_to`, or a cached report would be outdated.
    """

    _limits: list[datetime] = field(default_factory=list)

    @property
    def time(self) -> datetime:
        """The earliest limit so far."""
        return min(self._limits, default=_MAX_TIME)

    def limit_to(self, start: datetime | None, duration: timedelta) -> None:
        """Make `time` no later than `duration` after `start`, unless that is None. Any thread may call it."""
        if start is not None and duration < self.time - start:
            self._limits.append(start.astimezone(UTC) + duration)


@dataclass(frozen=True)
class Snapshot:
    """The settings, controls and locks that applied at `time`."""

    time: datetime
    event: int
    """The last one recorded by then."""
    study: Study
    """With the settings of that time."""
    controls: Controls
    locks: list[StoredLock]
    is_current: bool = False
    """Whether it is the present, to which faults outside the ledger apply."""
    expiry: Expiry = field(default_factory=Expiry, compare=False)
    """Of the figures that have been computed from this snapshot."""

    def resolve_lock_roles(self) -> dict[str, EndpointLocks]:
        """Return the roles of the locks of each endpoint, including those that have none."""
        return dict.fromkeys(self.study.settings.endpoints, EndpointLocks()) | resolve_locks(
            self.locks, self.controls
        )

    def group_locks_by_endpoint(self) -> dict[str, list[StoredLock]]:
        """Return the locks of each endpoint, oldest first, whatever their roles."""
        names = dict.fromkeys(
            [*self.study.settings.endpoints, *(stored.lock.endpoint for stored in self.locks)]
        )
        return {name: [stored for stored in self.locks if stored.lock.endpoint == name] for name in names}


def take_snapshot(study: Study, ledger: Ledger, as_of: datetime | None) -> Snapshot:
    """Return the state of `study` at `as_of`. With None it is the present, and changed settings are recorded.

    Raises:
        CaselockError: `as_of` precedes the ledger's first event.
    """
    if as_of is None and not (ledger.problems or ledger.read_only):
        record_settings(ledger, study.settings)
    now = max(datetime.now(UTC), ledger.get_current_time())
    event = get_last_event(ledger, as_of)
    if as_of is not None and event == 0:
        raise CaselockError(
            f"The ledger begins after {format_time(as_of, study.settings.study.time_zone)}.\nGive a later "
            "time."
        )
    if as_of is not None and as_of < now and (history := read_settings_history(ledger, event)):
        study = Study.from_settings(study.workspace, history[-1][1])
    time = min(as_of, now).astimezone(UTC) if as_of else now
    is_current = as_of is None or as_of >= now
    return Snapshot(
        time, event, study, read_controls(ledger, event), read_all_locks(ledger, event), is_current
    )


def find_event_span(
    ledger: Ledger, start: datetime | None, end: datetime | None, last: int
) -> tuple[int, int]:
    """Return the last event before `start`, and the last one before `end` but no later than the event
    `last`.
    """
    after = get_last_event(ledger, start - _TICK) if start else 0
    return after, min(get_last_event(ledger, end - _TICK), last) if end else last


def find_event_before(ledger: Ledger, moment: Snapshot, age: timedelta) -> int:
    """Return the last event that is at least `age` old at `moment`, whose expiry is limited accordingly."""
    event = get_last_event(ledger, moment.time - age)
    moment.expiry.limit_to(get_event_time(ledger, event + 1), age)
    return event


def find_recent_event(study: Study, ledger: Ledger) -> int:
    """Return the last event that is older than `overdue_days`. Later decisions may still be acted on."""
    return get_last_event(
        ledger, ledger.get_current_time() - timedelta(study.settings.monitoring.overdue_days)
    )


def parse_time(study: Study, text: str | None) -> datetime | None:
    """Parse `text` as a case file's time, or return None if it is empty. A date means the start of that day.

    Raises:
        CaselockError: It is invalid or ambiguous.
    """
    if not text:
        return None
    zone, order = study.settings.study.time_zone, study.settings.intake.date_order
    value, complaint, _ = parse_times(pl.Series([text.strip()]), zone, order).row(0)
    if not isinstance(value, datetime):
        raise CaselockError(f'"{text}" {complaint}.\nWrite it like 2027-01-31 or 2027-01-31T18:00.')
    return value


def format_timestamp(time: datetime) -> str:
    """Format `time` in UTC for a file name."""
    return time.astimezone(UTC).strftime("%Y%m%dT%H%M%SZ")
