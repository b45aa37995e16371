"""The flows of a running study."""

from datetime import datetime
from pathlib import Path
from typing import cast
from uuid import UUID
from zoneinfo import ZoneInfo

from prefect import flow
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.runtime import flow_run

from caselock.flows.alarms import TRIAGE_FLOW, read_time_zone
from caselock.flows.steps import (
    audit_ledger,
    draw_heatmaps,
    monitor_and_report,
    score_and_decide,
    validate_inbox,
    verify_ledger,
)
from caselock.schemas.records import RunSummary, SafetySummary
from caselock.storage.workspace import Workspace
from caselock.tasks.scoring.outbox_deferral import defer_outbox_refresh


def format_run_name() -> str:
    """Return the name of the current flow run: its flow, and the time in the study's time zone."""
    now = datetime.now(ZoneInfo(read_time_zone(flow_run.parameters["workspace"])))
    return f"{str(flow_run.flow_name).removeprefix('caselock-')} {now:%Y-%m-%d %H:%M:%S}"


@flow(name=TRIAGE_FLOW, flow_run_name=format_run_name, persist_result=False)
def triage(workspace: str) -> RunSummary:
    """Validate what is in the inbox, decide it under the current locks, and report."""
    progress = cast(UUID, create_progress_artifact(0, description="Progress"))
    with defer_outbox_refresh(Workspace(Path(workspace).resolve())):  # scoring writes the outbox anyway
        inbox = validate_inbox(workspace)
        update_progress_artifact(progress, 40)
        scoring = score_and_decide(workspace)
    update_progress_artifact(progress, 70)
    safety = monitor_and_report(workspace, repeat_alarms=False)
    if any(endpoint.explains for endpoint in scoring.endpoints):
        draw_heatmaps(workspace)
    update_progress_artifact(progress, 100)
    return RunSummary(inbox=inbox, scoring=scoring, **dict(safety))


@flow(name="caselock-monitoring", flow_run_name=format_run_name, persist_result=False)
def monitoring(workspace: str) -> SafetySummary:
    """Verify the workspace, apply the stopping rule, write the report, and emit every active alarm."""
    try:
        verify_ledger(workspace)
    finally:  # a damaged model file must not stop the monitoring of earlier decisions
        summary = monitor_and_report(workspace, repeat_alarms=True)
    return summary


@flow(name="caselock-audit", flow_run_name=format_run_name, persist_result=False)
def audit(workspace: str, start: str = "", end: str = "", as_of: str = "") -> SafetySummary:
    """Write an audit report.

    Args:
        workspace: The workspace's directory.
        start: The first day of the period, such as 2027-01-01. Default: the start of the study.
        end: The day after the period. Default: now.
        as_of: Use only what had been recorded by this moment. Default: now.
    """
    return audit_ledger(workspace, start, end, as_of)
