"""The process in which `serve` runs the triage flow, with its libraries already imported.

python -m caselock.deployments.triage_worker WORKSPACE DEPLOYMENT_ID

It executes the deployment's runs one at a time, so they never overlap. A file that settles in the inbox
creates one more run of that deployment.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas import FlowRun
from prefect.exceptions import Abort, ObjectNotFound, Pause
from prefect.flow_engine import run_flow
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Pending

from caselock.deployments.heartbeat import RECYCLE_STATUS, Heartbeat, run_as_child
from caselock.deployments.recovery import crash_unfinished_runs
from caselock.deployments.settings_changes import SettingsMonitor
from caselock.deployments.supervisor import ChildService, supervise_child
from caselock.flows.steps import INBOX_WATCHER
from caselock.flows.study import triage
from caselock.schemas.settings import Settings
from caselock.storage.file_lock import get_timeouts
from caselock.storage.workspace import Workspace
from caselock.tasks.ingestion.preload import preload_ingestion
from caselock.tasks.ingestion.watcher import InboxWatcher

POLL_INTERVAL_S = 2
"""How often the server is asked for due runs."""
_LOG_NAME = "triage worker"
_MIN_STALL_TIMEOUT_S = 600


@contextmanager
def supervise_triage_worker(workspace: Workspace, deployment_id: UUID) -> Iterator[None]:
    """Serve the triage deployment `deployment_id` until the block ends, and then pause its schedule."""
    service = ChildService(
        name="triage-worker",
        title="Scoring worker",
        log_name=_LOG_NAME,
        summary="Running.",
        module=__name__,
        arguments=[str(deployment_id)],
        environment=get_current_settings().to_environment_variables(exclude_unset=True),
    )
    try:
        with supervise_child(workspace, service):
            yield
    finally:
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            client.pause_deployment(deployment_id)


class _TriageWorker:
    def __init__(
        self, workspace: Workspace, deployment_id: UUID, client: SyncPrefectClient, heartbeat: Heartbeat
    ) -> None:
        self.deployment_id, self.client, self.heartbeat = deployment_id, client, heartbeat
        self.monitor = SettingsMonitor(workspace)
        self.settings: Settings | None = None  # the last valid ones
        self.watcher = InboxWatcher(workspace.inbox, settle_s=0)
        self._reload_settings()

    def run_until_recycled(self) -> None:
        INBOX_WATCHER.set(self.watcher)
        with self.watcher.poll_in_thread():
            preload_ingestion()
            self.heartbeat.finish_startup()
            # A killed run may have ingested a file without deciding its cases.
            if crash_unfinished_runs(self.client, deployment_id=self.deployment_id):
                self._execute_run(self.client.create_flow_run_from_deployment(self.deployment_id))
            while not self.heartbeat.is_recycling_due():
                self._reload_settings()
                self.heartbeat.expect_progress(self._get_stall_timeout_s())
                if run := self._find_due_run():
                    self._execute_run(run)
                elif not self._is_watching():
                    time.sleep(POLL_INTERVAL_S)
                elif self.watcher.has_new_files.wait(POLL_INTERVAL_S):
                    self._run_for_new_files()

    def _reload_settings(self) -> None:
        if study := self.monitor.read_if_changed():
            self.settings = study.settings
            self.watcher.settle_s = study.settings.intake.settle_seconds
            self.watcher.retry_files()

    def _is_watching(self) -> bool:
        return bool(self.settings and self.settings.schedule.scoring and self.settings.schedule.watch_inbox)

    def _get_stall_timeout_s(self) -> float:
        """Exceed every wait that has its own timeout. The wait for a cluster's job has none."""
        if self.settings and self.settings.compute.cluster:
            return math.inf
        return max(get_timeouts().busy_s, _MIN_STALL_TIMEOUT_S) + self.watcher.settle_s

    def _find_due_run(self) -> FlowRun | None:
        """Return the earliest due run. Of the due ticks only the latest is kept, since it does their work."""
        runs = self.client.get_scheduled_flow_runs_for_deployments([self.deployment_id], datetime.now(UTC))
        with suppress(ObjectNotFound):  # a change of the schedule deletes ticks too
            for tick in [run for run in runs if run.auto_scheduled][:-1]:
                self.client.delete_flow_run(tick.id)
                runs.remove(tick)
            return self.client.read_flow_run(runs[0].id) if runs else None
        return None

    def _run_for_new_files(self) -> None:
        self._reload_settings()
        deployment = self.client.read_deployment(self.deployment_id)
        if deployment.paused or not any(schedule.active for schedule in deployment.schedules):
            time.sleep(POLL_INTERVAL_S)
        elif self._is_watching():
            self.watcher.claim_new_files()  # even if the run fails, which the next tick then repeats
            self._execute_run(self.client.create_flow_run_from_deployment(self.deployment_id, tags=["inbox"]))

    def _execute_run(self, run: FlowRun) -> None:
        """Claim `run`, and execute it unless the server refuses, as it does for a cancelled run."""
        run.state = self.client.set_flow_run_state(run.id, Pending()).state
        if run.state and run.state.is_pending():
            with suppress(Abort, Pause), self._exit_if_cancelled(run.id):
                run_flow(triage, run, return_type="state")
        else:
            time.sleep(POLL_INTERVAL_S)

    @contextmanager
    def _exit_if_cancelled(self, run_id: UUID) -> Iterator[None]:
        """End this process if a person cancels the run. As with any kill, nothing recorded is lost."""
        finished = threading.Event()

        def poll_state() -> None:
            while not finished.wait(POLL_INTERVAL_S):
                with suppress(httpx.HTTPError):
                    state = self.client.read_flow_run(run_id).state
                    if state and state.is_cancelling():
                        self.client.set_flow_run_state(run_id, Cancelled(), force=True)
                        os._exit(RECYCLE_STATUS)

        threading.Thread(target=copy_context().run, args=(poll_state,), daemon=True).start()
        try:
            yield
        finally:
            finished.set()


def _serve_deployment(workspace: Workspace, deployment_id: UUID) -> None:
    with run_as_child(workspace.root, _LOG_NAME) as heartbeat, get_client(sync_client=True) as client:
        _TriageWorker(workspace, deployment_id, client, heartbeat).run_until_recycled()
    sys.exit(RECYCLE_STATUS)


if __name__ == "__main__":
    _serve_deployment(Workspace(Path(sys.argv[1])), UUID(sys.argv[2]))
