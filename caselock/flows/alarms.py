"""Alarms as Prefect events, for an automation to forward, and the alarm that only Prefect can detect."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from prefect.client.orchestration import get_client
from prefect.client.schemas import FlowRun, StateType
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.events import emit_event

from caselock.errors import CaselockError
from caselock.reports.formats import format_time
from caselock.schemas.safety import Alarm
from caselock.storage import faults
from caselock.storage.files import write_private
from caselock.storage.service_states import read_service_alarms
from caselock.storage.workspace import Workspace
from caselock.tasks.study import Study

TRIAGE_FLOW = "caselock-triage"
_EPOCH = datetime.fromtimestamp(0, UTC)


def emit_alarms(
    workspace: Workspace, alarms: Sequence[Alarm], repeat: bool, is_complete: bool = True
) -> None:
    """Emit a `caselock.alarm.KIND` event for each alarm.

    Args:
        workspace: The workspace, which stores the alarms already emitted.
        alarms: The active alarms.
        repeat: Also emit those already emitted. Scoring runs many times a day, so it does not.
        is_complete: `alarms` has every active alarm, so any other has ended.
    """
    record_file = workspace.prefect_home / "alarms.json"
    emitted = json.loads(record_file.read_bytes()) if record_file.exists() else []
    identities = [[alarm.kind, alarm.endpoint, alarm.subject] for alarm in alarms]
    for alarm, identity in zip(alarms, identities, strict=True):
        if repeat or identity not in emitted:
            emit_event(
                f"caselock.alarm.{alarm.kind}",
                resource={
                    "prefect.resource.id": f"caselock.workspace.{workspace.slug}",
                    "prefect.resource.name": workspace.root.name,
                },
                payload=alarm.model_dump(),
            )
    if not is_complete:
        identities = [*emitted, *(identity for identity in identities if identity not in emitted)]
    if identities != emitted:
        with suppress(OSError):  # on a full disk the alarms are emitted again
            write_private(record_file, json.dumps(identities).encode())


def emit_fault_alarms(workspace: Workspace, repeat: bool = False) -> None:
    """Emit the alarms that need no ledger: the new ones, or with `repeat` all of them."""
    emit_alarms(workspace, faults.read_fault_alarms(workspace), repeat, is_complete=False)


def emit_service_alarms(workspace: Workspace) -> None:
    """Emit the new alarms of the services, such as a worker that was restarted."""
    emit_alarms(workspace, read_service_alarms(workspace), repeat=False, is_complete=False)


def check_dropped_ticks(workspace: Workspace, since: datetime | None = None) -> None:
    """Record a fault if scheduled triage runs were cancelled, and otherwise clear it.

    Args:
        workspace: The workspace, whose slug tags its runs.
        since: Ignore ticks due before this time. Default: the start of the last completed triage run.
    """
    if since is None:
        completed = _read_triage_runs(workspace, [StateType.COMPLETED], _EPOCH, limit=1)
        since = (completed[0].start_time if completed else None) or _EPOCH
    dropped = [
        run for run in _read_triage_runs(workspace, [StateType.CANCELLED], since) if run.auto_scheduled
    ]
    if dropped:
        due = format_time(dropped[0].expected_start_time or since, read_time_zone(workspace.root))
        faults.record_fault(workspace, "dropped-ticks", f"The latest was due on {due}.")
    else:
        faults.clear_fault(workspace, "dropped-ticks")


def read_time_zone(directory: str | Path) -> str:
    """Return the time zone of the study in `directory`, or UTC if its settings cannot be read."""
    try:
        return Study.open(directory).settings.study.time_zone
    except CaselockError, OSError:
        return "UTC"


def _read_triage_runs(
    workspace: Workspace, states: list[StateType], since: datetime, limit: int = 20
) -> list[FlowRun]:
    """Return the runs in `states` that were due after `since`, newest first."""
    run_filter = {
        "state": {"type": {"any_": states}},
        "tags": {"all_": [workspace.slug]},
        "expected_start_time": {"after_": since, "before_": datetime.now(UTC)},
    }
    with get_client(sync_client=True) as client:
        return client.read_flow_runs(
            flow_filter=FlowFilter.model_validate({"name": {"any_": [TRIAGE_FLOW]}}),
            flow_run_filter=FlowRunFilter.model_validate(run_filter),
            sort=FlowRunSort.EXPECTED_START_TIME_DESC,
            limit=limit,
        )
