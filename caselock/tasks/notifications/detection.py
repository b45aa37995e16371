"""Finding the alarms to send, whether or not the ledger can be read."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from caselock.errors import CaselockError, LockTimeoutError
from caselock.schemas.safety import Alarm
from caselock.storage.controls import Controls
from caselock.storage.faults import read_fault_alarms
from caselock.storage.service_states import read_service_alarms
from caselock.tasks.monitoring.endpoint_cache import Detail
from caselock.tasks.monitoring.report import build_monitoring
from caselock.tasks.monitoring.snapshot import take_snapshot
from caselock.tasks.study import Study

LEDGER_WAIT_S = 3.0


@dataclass(frozen=True)
class DetectedAlarms:
    """The active alarms, each with the `resumed_event` of its `AlarmRecord`.

    `is_complete` is false if the ledger could not be read, so that further alarms may be active.
    """

    alarms: dict[Alarm, int]
    is_complete: bool
    detected_at: datetime


def detect_alarms(study: Study) -> DetectedAlarms:
    """Return the alarms that `status` shows or, without the ledger, those of faults and services."""
    workspace, alarms = study.workspace, []
    try:
        with workspace.ledger(read_only=True, max_wait_s=LEDGER_WAIT_S) as ledger:
            snapshot = take_snapshot(study, ledger, datetime.max.replace(tzinfo=UTC))
            events = {
                alarm: get_resumed_event(alarm, snapshot.controls)
                for alarm in build_monitoring(ledger, snapshot, detail=Detail.SUMMARY).alarms
            }
            return DetectedAlarms(events, True, datetime.now(UTC))
    except LockTimeoutError:
        # The holder may be at work. A writer or the watchdog records a fault if it is not.
        pass
    except Exception as error:  # whatever stops the monitoring must itself reach a person
        cause = "" if isinstance(error, CaselockError) else f" ({type(error).__name__})"
        message = f"The study cannot be monitored{cause}, so harm would go unseen. Run `caselock status`."
        alarms.append(Alarm(kind="stalled", subject="monitoring", message=message))
    with suppress(OSError, ValueError):
        faults = read_fault_alarms(workspace)
        alarms = faults if any(alarm.kind == "integrity" for alarm in faults) else [*faults, *alarms]
        alarms += read_service_alarms(workspace)
    return DetectedAlarms(dict.fromkeys(alarms, 0), False, datetime.now(UTC))


def get_resumed_event(alarm: Alarm, controls: Controls) -> int:
    """Return the event that last resumed the zone of the harm alarm `alarm`, or 0.

    It distinguishes two suspensions of one zone, even if no check ran between them.
    """
    if alarm.kind != "harm":
        return 0
    # The subject of a site's or a scanner's suspension is not a plain zone, and is unique already.
    return max(controls.get_resumption_events(str(alarm.endpoint), str(alarm.subject)).values(), default=0)
