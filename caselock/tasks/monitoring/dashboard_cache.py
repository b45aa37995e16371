"""Serving the safety dashboard without the ledger, and refreshing its snapshot in the background."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import get_args

from caselock.errors import CaselockError, LockTimeoutError
from caselock.runtime.step_logging import describe_error, log_event
from caselock.schemas.dashboard import Dashboard, DashboardSnapshot
from caselock.schemas.notifications import AlarmRecord
from caselock.schemas.safety import Alarm, Mode
from caselock.storage import faults, notifications
from caselock.storage.audit import read_head
from caselock.storage.dashboard import read_dashboard_snapshot, write_dashboard_snapshot
from caselock.storage.service_states import read_service_alarms, read_service_states
from caselock.storage.workspace import Workspace
from caselock.tasks.monitoring.dashboard import compute_dashboard_snapshot, compute_settings_digest
from caselock.tasks.scoring.worklist import refresh_outbox
from caselock.tasks.study import Study

REFRESH_AGE = timedelta(minutes=5)
"""Outcomes become overdue, and a feed quiet, without any change to the ledger."""
MAX_AGE = timedelta(minutes=15)
_POLL_INTERVAL_S = 1.0
_RETRY_DELAY_S = 10.0
_PAUSE_FACTOR = 4
"""A refresh shares the ledger with no writer, so it pauses this many times as long as it took."""
_ALARM_ORDER = ("integrity", "harm", "stalled", "second-review", "warning", "late-miss", "suspended")


class DashboardCache:
    """The dashboard of `workspace`. Only `refresh` opens the ledger, and any thread may call any method."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.snapshot = read_dashboard_snapshot(workspace)
        self._failure: str | None = None
        self._is_running = False
        self._wake = threading.Event()
        self._refreshed = threading.Condition()

    def read(self) -> Dashboard:
        """Return the latest snapshot, with the present mode, faults, services and acknowledgements."""
        workspace, snapshot = self.workspace, self.snapshot
        is_pending = bool(faults.read_suspension_requests(workspace))
        is_current = self._is_unchanged(snapshot, MAX_AGE) and not is_pending
        stored = dict(snapshot.alarms) if snapshot else {}
        fault_alarms = faults.read_fault_alarms(workspace)
        alarms = [
            *fault_alarms,
            *(alarm for alarm in stored if alarm.kind not in ("integrity", "stalled", "service")),
            *read_service_alarms(workspace),
        ]
        alarms.sort(key=lambda alarm: (*_ALARM_ORDER, alarm.kind).index(alarm.kind))
        acknowledged = self._read_acknowledgements(stored)
        failure = next((alarm.message for alarm in fault_alarms if alarm.kind == "integrity"), self._failure)
        return Dashboard(
            snapshot=snapshot,
            is_current=is_current and not failure,
            failure=failure,
            mode="suspended"
            if is_pending
            else snapshot.mode
            if snapshot and is_current
            else self._read_mode(),
            is_suspension_pending=is_pending,
            alarms=tuple((alarm, acknowledged.get(alarm)) for alarm in alarms),
            services=read_service_states(workspace),
        )

    def refresh(self) -> bool:
        """Compute and store a snapshot. Return False, with the earlier one kept, if the ledger is locked."""
        try:
            self._record_pending_suspensions()
            snapshot = compute_dashboard_snapshot(self.workspace)
            write_dashboard_snapshot(self.workspace, snapshot)
            self.snapshot, self._failure = snapshot, None
        except LockTimeoutError:
            return False
        except CaselockError as error:
            self._failure = str(error)
        except Exception as error:  # the page must say that its figures have stopped, whatever the cause
            log_event("dashboard refresh failed", logging.ERROR, error=describe_error(error))
            self._failure = (
                f"The figures could not be computed ({type(error).__name__}). Run `caselock status`."
            )
        with self._refreshed:
            self._refreshed.notify_all()
        return True

    def wait_for_refresh(self, timeout_s: float) -> None:
        """End the background thread's pause, and wait up to `timeout_s` for a current snapshot."""
        self._wake.set()
        with self._refreshed:
            self._refreshed.wait_for(
                lambda: not self._is_running or self._is_unchanged(self.snapshot, MAX_AGE), timeout_s
            )

    @contextmanager
    def refresh_in_background(self) -> Iterator[None]:
        """Within the block, refresh the snapshot when the ledger or the settings change, or it grows old."""
        thread = threading.Thread(target=self._refresh_until_stopped, name="dashboard", daemon=True)
        self._is_running = True
        thread.start()
        try:
            yield
        finally:
            self._is_running = False
            self._wake.set()
            thread.join()

    def _refresh_until_stopped(self) -> None:
        is_first = True  # the files may have been changed or damaged while no server ran
        while self._is_running:
            pause_s, start = _POLL_INTERVAL_S, time.monotonic()
            is_due = is_first or self._failure or faults.read_suspension_requests(self.workspace)
            if (is_due or not self._is_unchanged(self.snapshot, REFRESH_AGE)) and self.refresh():
                minimum_s = _RETRY_DELAY_S if self._failure else _POLL_INTERVAL_S
                pause_s, is_first = max(minimum_s, _PAUSE_FACTOR * (time.monotonic() - start)), False
            if self._wake.wait(pause_s):
                self._wake.clear()

    def _is_unchanged(self, snapshot: DashboardSnapshot | None, max_age: timedelta) -> bool:
        try:
            return (
                snapshot is not None
                and abs(datetime.now(UTC) - snapshot.computed_at) < max_age
                and snapshot.head == read_head(self.workspace.head_file)
                and snapshot.settings_digest == compute_settings_digest(self.workspace)
            )
        except OSError:
            return False

    def _record_pending_suspensions(self) -> None:
        """Until the ledger records a suspension, even that of one scanner, nothing at all is released."""
        if faults.read_suspension_requests(self.workspace):
            study = Study.open(self.workspace.root)
            # A writer that times out records a fault, so a reader tests the lock first.
            with self.workspace.ledger(read_only=True, max_wait_s=_POLL_INTERVAL_S):
                pass
            with self.workspace.ledger() as ledger:
                refresh_outbox(study, ledger)

    def _read_mode(self) -> Mode:
        stored_mode = ""
        with suppress(OSError, ValueError):
            stored_mode = self.workspace.mode_file.read_text().strip()
        default = self.snapshot.mode if self.snapshot else "silent"
        return next((mode for mode in get_args(Mode) if mode == stored_mode), default)

    def _read_acknowledgements(self, resumed_events: dict[Alarm, int]) -> dict[Alarm, AlarmRecord]:
        """Unlike `read_acknowledgements`, this takes the resumptions from the snapshot, not the ledger."""
        alarms = {
            (a.endpoint, a.subject, event): a for a, event in resumed_events.items() if a.kind == "harm"
        }
        if not alarms or not notifications.get_database_file(self.workspace).exists():
            return {}
        with notifications.open_store(self.workspace) as store:
            records = [r for r in store.read_active_alarms() if r.acknowledged_by and r.alarm.kind == "harm"]
        keyed = (((r.alarm.endpoint, r.alarm.subject, r.resumed_event), r) for r in records)
        return {alarms[key]: record for key, record in keyed if key in alarms}
