"""The flow that writes the scheduled backups."""

from pathlib import Path

from prefect import flow

from caselock.flows.alarms import emit_service_alarms
from caselock.flows.redaction import redact_exceptions
from caselock.flows.study import format_run_name
from caselock.storage.workspace import Workspace
from caselock.tasks.governance.backup_schedule import create_scheduled_backup
from caselock.tasks.notifications.delivery import notify_if_configured
from caselock.tasks.study import Study

BACKUP_FLOW = "caselock-backup"


@flow(name=BACKUP_FLOW, flow_run_name=format_run_name, persist_result=False)
def backup(workspace: str) -> None:
    """Write a backup to the directory under [backup], and delete the expired ones."""

    def write_backup(study: Study) -> None:
        try:
            create_scheduled_backup(study)
        except Exception:
            notify_if_configured(study)
            raise

    try:
        redact_exceptions(workspace, write_backup)
    finally:
        emit_service_alarms(Workspace(Path(workspace)))
