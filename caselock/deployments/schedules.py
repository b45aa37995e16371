"""Serving a study's deployments: triage in a warm worker, and each other run in a new process."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.runner import Runner

from caselock.deployments.definitions import HEARTBEATS, build_deployments, create_heartbeat_automation
from caselock.deployments.recovery import recover_runs
from caselock.deployments.settings_changes import SettingsMonitor
from caselock.deployments.triage_worker import POLL_INTERVAL_S, supervise_triage_worker
from caselock.deployments.watchdog import run_watchdog
from caselock.flows.alarms import TRIAGE_FLOW
from caselock.flows.backup import BACKUP_FLOW
from caselock.runtime.log_handlers import get_logging_environment
from caselock.runtime.step_logging import log_event
from caselock.storage.workspace import Workspace
from caselock.tasks.governance.backup_schedule import initialize_backup_state, is_backup_due
from caselock.tasks.study import Study


@contextmanager
def register_deployments(study: Study, is_shared_server: bool) -> Iterator[Callable[[], None]]:
    """Register the deployments of `study`, and run the triage worker and the watchdog during the block.

    Args:
        study: The study.
        is_shared_server: The server is the user's own, which other workspaces may use too.

    Yields:
        A function that executes the runs of the other deployments until it is interrupted.
    """
    workspace = study.workspace
    name = workspace.slug if is_shared_server else "local"
    if is_shared_server:
        recover_runs(workspace.slug)
    os.environ.update(HEARTBEATS | get_logging_environment())
    runner = Runner(name="caselock", query_seconds=POLL_INTERVAL_S, prefetch_seconds=0)
    triage, *others = definitions = build_deployments(study, name)
    schedules = {definition.flow_name: definition.schedules for definition in definitions}
    monitor = SettingsMonitor(workspace)

    def update_schedules(_: Workspace) -> None:
        if changed_study := monitor.read_if_changed():
            for definition in build_deployments(changed_study, name):
                if schedules.get(definition.flow_name, definition.schedules) != definition.schedules:
                    definition.apply()
                    schedules[definition.flow_name] = definition.schedules
                    log_event("schedule changed", flow=definition.flow_name)

    triage_id = cast(UUID, triage.model_copy(update={"paused": False}).apply())
    ids = {TRIAGE_FLOW: triage_id}
    with supervise_triage_worker(workspace, triage_id):
        ids |= {cast(str, other.flow_name): cast(UUID, runner.add_deployment(other)) for other in others}
        create_heartbeat_automation(study)
        initialize_backup_state(study)
        is_due = {TRIAGE_FLOW: bool(study.settings.schedule.scoring), BACKUP_FLOW: is_backup_due(study)}
        with get_client(sync_client=True) as client:
            for flow_name in filter(is_due.get, is_due):  # one run makes up for whatever was missed
                client.create_flow_run_from_deployment(ids[flow_name])
        log_event("service ready", deployments=len(definitions))
        with run_watchdog(workspace, update_schedules):
            yield lambda: asyncio.run(runner.start())
