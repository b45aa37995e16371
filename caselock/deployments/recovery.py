"""Cleaning up Prefect's runs after a kill or an outage."""

from collections.abc import Iterator
from datetime import UTC, datetime
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas import FlowRun, StateType
from prefect.client.schemas.filters import FlowRunFilter
from prefect.states import Crashed

_IN_PROGRESS = [StateType.RUNNING, StateType.PENDING, StateType.CANCELLING]


def recover_runs(tag: str | None = None) -> None:
    """Mark the runs that an earlier process left in progress as crashed, and delete the ticks that it missed.

    A run left as running would hold its deployment's only slot for minutes. Every run processes all pending
    work, so one run replaces any number of ticks.

    Args:
        tag: On a shared server, the tag that selects this workspace's runs.
    """
    with get_client(sync_client=True) as client:
        crash_unfinished_runs(client, tag)
        for run in list(_read_runs(client, [StateType.SCHEDULED], tag)):
            if run.auto_scheduled and run.expected_start_time and run.expected_start_time < datetime.now(UTC):
                client.delete_flow_run(run.id)


def crash_unfinished_runs(
    client: SyncPrefectClient, tag: str | None = None, deployment_id: UUID | None = None
) -> int:
    """Mark the runs in progress that have `tag` and `deployment_id` as crashed, and return their count."""
    runs = list(_read_runs(client, _IN_PROGRESS, tag, deployment_id))
    for run in runs:
        client.set_flow_run_state(run.id, Crashed(message="Its process ended without a result."), force=True)
    return len(runs)


def _read_runs(
    client: SyncPrefectClient, states: list[StateType], tag: str | None, deployment_id: UUID | None = None
) -> Iterator[FlowRun]:
    run_filter = FlowRunFilter.model_validate(
        {
            "state": {"type": {"any_": states}},
            "tags": tag and {"all_": [tag]},
            "deployment_id": deployment_id and {"any_": [deployment_id]},
        }
    )
    offset = 0
    while page := client.read_flow_runs(flow_run_filter=run_filter, offset=offset):
        yield from page
        offset += len(page)
