"""The study's current status."""

from datetime import UTC, datetime
from typing import get_args

from caselock.errors import IntegrityError, LockTimeoutError
from caselock.runtime.step_logging import log_step
from caselock.schemas.monitoring import Monitoring
from caselock.schemas.records import EndpointStatus, Status
from caselock.schemas.safety import Alarm, Mode
from caselock.storage.audit import read_head
from caselock.storage.faults import read_fault_alarms, read_suspension_requests
from caselock.storage.service_states import read_service_states
from caselock.tasks.ingestion.inbox import list_inbox_files
from caselock.tasks.monitoring.endpoint_cache import Detail
from caselock.tasks.monitoring.report import build_monitoring
from caselock.tasks.monitoring.snapshot import take_snapshot
from caselock.tasks.study import Study

_MAX_WAIT_S = 20


@log_step("read status", "mode", "verdict")
def read_status(study: Study) -> tuple[Status, Monitoring | None]:
    """Return the status, and the monitoring report that it summarizes. Nothing is recorded.

    If the ledger is locked or fails verification there is no report, and the status has only the alarms
    that say why, with the last known mode and head.
    """
    workspace = study.workspace
    try:
        with workspace.ledger(read_only=True, max_wait_s=_MAX_WAIT_S) as ledger:
            moment = take_snapshot(study, ledger, datetime.max.replace(tzinfo=UTC))
            report = build_monitoring(ledger, moment, detail=Detail.SUMMARY)
    except (IntegrityError, LockTimeoutError) as error:
        return _build_fault_status(study, error), None
    endpoints = tuple(
        EndpointStatus(
            endpoint=endpoint.endpoint,
            lock_id=endpoint.periods[0].lock_id if endpoint.periods else None,
            verdict=endpoint.verdict,
            suspended_zones=endpoint.suspended_zones,
            suspensions=endpoint.suspensions,
            shadow_lock_id=endpoint.shadow.lock_id if endpoint.shadow else None,
            decided=endpoint.decided,
            not_applicable=endpoint.not_applicable,
            waiting=endpoint.waiting,
            pending=sum(period.pending for period in endpoint.periods),
            overdue=sum(period.overdue for period in endpoint.periods),
        )
        for endpoint in report.endpoints
    )
    if read_suspension_requests(workspace):
        report = report.model_copy(update={"mode": "suspended"})
    status = Status(
        mode=report.mode,
        verdict=report.verdict,
        alarms=report.alarms,
        endpoints=endpoints,
        quarantined=report.cases.still_quarantined + report.outcomes.still_quarantined,
        inbox_files=len(list_inbox_files(workspace.inbox)),
        head=report.ledger_head,
        services=read_service_states(workspace),
    )
    return status, report


def _build_fault_status(study: Study, error: IntegrityError | LockTimeoutError) -> Status:
    workspace, cause = study.workspace, str(error).splitlines()[0]
    alarms = read_fault_alarms(workspace)
    if isinstance(error, LockTimeoutError):
        alarms = [alarm for alarm in alarms if alarm.subject != "ledger-lock"]
        alarms.insert(0, Alarm(kind="stalled", subject="ledger-lock", message=cause))
    elif not any(alarm.kind == "integrity" for alarm in alarms):
        alarms.insert(0, Alarm(kind="integrity", subject="damaged-ledger", message=cause))
    mode: Mode = "live" if any(workspace.outbox.glob("*.csv")) else "silent"
    stored_mode = workspace.mode_file.read_text().strip() if workspace.mode_file.exists() else None
    mode = next((known for known in get_args(Mode) if known == stored_mode), mode)
    return Status(
        mode="suspended" if read_suspension_requests(workspace) else mode,
        verdict="insufficient_evidence",
        alarms=tuple(alarms),
        endpoints=(),
        quarantined=0,
        inbox_files=len(list_inbox_files(workspace.inbox)),
        head=read_head(workspace.head_file) or "",
        services=read_service_states(workspace),
    )
