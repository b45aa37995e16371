"""Alarms about the running service: integrity, stalls, the clock and the feed of cases."""

import html
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from caselock.errors import IntegrityError, LockTimeoutError
from caselock.reports.formats import format_count, format_time, join_with_and
from caselock.schemas.safety import Alarm
from caselock.storage.batches import find_last_case_times
from caselock.storage.faults import read_fault_alarms
from caselock.storage.files import write_private
from caselock.storage.ledger import Ledger
from caselock.storage.outcomes import get_last_event
from caselock.storage.service_states import read_service_alarms
from caselock.storage.workspace import Workspace
from caselock.tasks.monitoring.snapshot import Snapshot
from caselock.tasks.scoring.removed_endpoints import find_removed_vetoes

_CLOCK_ALARM_DURATION = timedelta(days=7)


def find_operation_alarms(ledger: Ledger, moment: Snapshot) -> Iterator[Alarm]:
    """Yield the alarms at `moment`. Faults and the clock are reported only for the present."""
    if moment.is_current:
        yield from read_fault_alarms(ledger.workspace)
        yield from read_service_alarms(ledger.workspace)
        yield from _find_clock_alarms(ledger, moment)
    vetoes = find_removed_vetoes(moment.study, ledger, moment.controls, moment.resolve_lock_roles())
    for removed, others in vetoes.items():
        message = (
            f"{removed} has left caselock.toml, so no rule-out of {join_with_and(others)} is released. Put "
            "it back, or approve the study without it: `caselock mode suspended`, then `caselock mode live`."
        )
        yield Alarm(kind="suspended", subject=f"removed:{removed}", message=message)
    if moment.locks:
        _, accepted_at = find_last_case_times(ledger, moment.event)
        quiet = moment.time - max(filter(None, [moment.locks[0].lock.locked_at, accepted_at]))
        if quiet > timedelta(hours=moment.study.settings.monitoring.quiet_hours):
            yield Alarm(
                kind="quiet-feed", message=f"No new case for {quiet / timedelta(hours=1):,.0f} hours."
            )


def _find_clock_alarms(ledger: Ledger, moment: Snapshot) -> Iterator[Alarm]:
    timeline = ledger.timeline
    if timeline.last_step is None:
        return
    step_event = timeline.last_step + 1
    confirmed = max((change.event for change in moment.controls.changes if change.kind == "clock"), default=0)
    if step_event <= max(confirmed, get_last_event(ledger, moment.time - _CLOCK_ALARM_DURATION)):
        return
    step = timedelta(microseconds=timeline.step_us)
    size = (
        format_count(round(step / timedelta(days=1)), "day")
        if step.days
        else format_count(step.seconds // 60, "minute")
    )
    corrected_count = sum(index < moment.event for index in timeline.corrections)
    yield Alarm(
        kind="clock",
        message=(
            f"The system clock has gone back by {size}, so it is or was wrong. Times are estimated for "
            f"{format_count(corrected_count, 'event')}. Check the clock, then run `caselock confirm-clock`."
        ),
    )


@contextmanager
def report_faults(workspace: Workspace, time_zone: str = "UTC") -> Iterator[None]:
    """If the block cannot use the ledger, replace the monitoring report with the alarms that say why.

    An earlier report would otherwise go on showing its verdict. The error is raised again. The page gives
    its time in `time_zone`.
    """
    try:
        yield
    except IntegrityError, LockTimeoutError:
        with suppress(OSError):
            if alarms := read_fault_alarms(workspace):
                _write_fault_report(workspace, alarms, time_zone)
        raise


def _write_fault_report(workspace: Workspace, alarms: list[Alarm], time_zone: str) -> None:
    now = datetime.now(UTC)
    document = {"as_of": now.isoformat(), "alarms": [alarm.model_dump() for alarm in alarms]}
    items = "".join(f"<li><b>Alarm: {alarm.kind}.</b> {html.escape(alarm.message)}</li>" for alarm in alarms)
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Monitoring report</title>'
        f"<h1>The study cannot be monitored</h1><p>As of {format_time(now, time_zone)}. No case is ruled "
        f"out, so read every case.</p><ul>{items}</ul></html>"
    )
    write_private(workspace.reports / "monitoring.json", json.dumps(document, indent=1).encode())
    write_private(workspace.reports / "monitoring.html", page.encode())
