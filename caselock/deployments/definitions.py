"""The deployments, whether `serve` runs them or the workers of a work pool do."""

from datetime import timedelta
from typing import Any

from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.client.schemas import StateType
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import RunnerDeployment
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from caselock.errors import CaselockError
from caselock.flows import NO_TELEMETRY
from caselock.flows.adapt import adapt, run_encoder_comparison
from caselock.flows.backup import backup
from caselock.flows.evidence import evidence
from caselock.flows.readers import reader_simulation, reader_study
from caselock.flows.study import audit, monitoring, triage
from caselock.tasks.governance.backup_schedule import initialize_backup_state
from caselock.tasks.study import Study

HEARTBEATS = {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": "30"}
_ON_DEMAND: tuple[Flow[..., Any], ...] = (
    audit,
    evidence,
    reader_study,
    reader_simulation,
    adapt,
    run_encoder_comparison,
)
_HEARTBEAT_TIMEOUT = timedelta(seconds=120)


def build_deployments(study: Study, name: str) -> list[RunnerDeployment]:
    """Return every deployment of `study` under the deployment name `name`, with triage first."""
    schedule, backups = study.settings.schedule, study.settings.backup
    return [
        _build_deployment(study, name, triage, schedule.scoring),
        _build_deployment(study, name, monitoring, schedule.monitoring),
        *([_build_deployment(study, name, backup, backups.schedule)] if backups.directory else []),
        *(_build_deployment(study, name, flow, "") for flow in _ON_DEMAND),
    ]


def deploy_to_pools(study: Study, pool: str, scoring_pool: str | None = None) -> list[str]:
    """Register the deployments with the configured server, and return their full names.

    Args:
        study: The study.
        pool: The work pool.
        scoring_pool: Another pool for the triage flow, such as one with a GPU.

    Raises:
        CaselockError: The server has no such pool.
    """
    deployments = build_deployments(study, study.workspace.slug)
    pools = [scoring_pool or pool, *[pool] * (len(deployments) - 1)]
    with get_client(sync_client=True) as client:
        for name in set(pools):
            try:
                client.read_work_pool(name)
            except ObjectNotFound:
                raise CaselockError(
                    f'The server has no work pool "{name}".\n'
                    f"Make it with `prefect work-pool create {name} --type process`."
                ) from None
    for deployment, name in zip(deployments, pools, strict=True):
        deployment.job_variables = {"env": NO_TELEMETRY | HEARTBEATS}
        deployment.apply(work_pool_name=name)
    create_heartbeat_automation(study)
    initialize_backup_state(study)
    return [deployment.full_name for deployment in deployments]


def create_heartbeat_automation(study: Study) -> None:
    """Make the server mark a run of `study` as crashed after two minutes without a heartbeat."""
    name = f"caselock: crash silent runs of {study.workspace.slug}"
    trigger = EventTrigger.model_validate(
        {
            "posture": "Proactive",
            "match": {"prefect.resource.id": "prefect.flow-run.*"},
            "match_related": {"prefect.resource.id": f"prefect.tag.{study.workspace.slug}"},
            "after": ["prefect.flow-run.heartbeat"],
            "expect": ["prefect.flow-run.*"],
            "for_each": ["prefect.resource.id"],
            "within": _HEARTBEAT_TIMEOUT,
        }
    )
    action = ChangeFlowRunState(state=StateType.CRASHED, message="Its heartbeats stopped.")
    with get_client(sync_client=True) as client:
        if not client.read_automations_by_name(name):
            client.create_automation(AutomationCore(name=name, trigger=trigger, actions=[action]))


def _build_deployment(study: Study, name: str, flow: Flow[..., Any], cron: str) -> RunnerDeployment:
    try:
        schedules = [Cron(cron, timezone=study.settings.study.time_zone)] if cron else []
    except ValueError:
        raise CaselockError(
            f'caselock.toml: schedule: "{cron}" is not a cron expression.\nHourly is "0 * * * *".'
        ) from None
    # A tick that becomes late because of a run in progress is dropped: the next one does its work.
    one_at_a_time = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
    return RunnerDeployment.from_flow(
        flow,
        name,
        schedules=schedules,
        concurrency_limit=one_at_a_time if cron else None,
        parameters={"workspace": str(study.workspace.root)},
        tags=[study.workspace.slug],
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
