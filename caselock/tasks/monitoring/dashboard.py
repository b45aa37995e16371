"""Computing the snapshot of the safety dashboard."""

import hashlib
from datetime import UTC, datetime

from caselock.errors import CaselockError
from caselock.reports import findings
from caselock.reports.harm import list_harms
from caselock.schemas.dashboard import DashboardSnapshot, EndpointSummary, LockSummary
from caselock.schemas.monitoring import EndpointMonitoring, Monitoring
from caselock.storage.decisions import read_decisions_by_id
from caselock.storage.ledger import Ledger
from caselock.storage.ledger_copy import read_copy_of_ledger
from caselock.storage.workspace import Workspace
from caselock.tasks.governance.export import log_access
from caselock.tasks.monitoring.endpoint_cache import Detail
from caselock.tasks.monitoring.report import build_monitoring
from caselock.tasks.monitoring.snapshot import Snapshot, take_snapshot
from caselock.tasks.notifications.detection import get_resumed_event
from caselock.tasks.study import Study

_LEDGER_WAIT_S = 2.0
_MAX_LISTED = 50
_MAX_CHANGES = 20


def compute_dashboard_snapshot(workspace: Workspace) -> DashboardSnapshot:
    """Return the present state of the study in `workspace`, and record nothing.

    Raises:
        LockTimeoutError: Another process holds the ledger.
        CaselockError: The settings are invalid, or the ledger fails verification.
    """
    settings_digest = compute_settings_digest(workspace)  # first, so that a later edit makes it differ
    study = Study.open(workspace.root)

    def monitor_present(ledger: Ledger) -> tuple[Snapshot, Monitoring]:
        moment = take_snapshot(study, ledger, datetime.max.replace(tzinfo=UTC))
        return moment, build_monitoring(ledger, moment, detail=Detail.TIMELINE)

    moment, report = read_copy_of_ledger(workspace, monitor_present, False, _LEDGER_WAIT_S)
    changes = [change for change in moment.controls.changes if change.kind != "unblinding"]
    return DashboardSnapshot(
        computed_at=datetime.now(UTC),
        head=report.ledger_head,
        settings_digest=settings_digest,
        mode=report.mode,
        headline=findings.summarise_endpoints(report.endpoints),
        endpoints=tuple(map(_summarise_endpoint, report.endpoints)),
        alarms=tuple((alarm, get_resumed_event(alarm, moment.controls)) for alarm in report.alarms),
        changes=tuple(changes[::-1][:_MAX_CHANGES]),
    )


def compute_settings_digest(workspace: Workspace) -> str:
    """Return the SHA-256 of the caselock.toml of `workspace`, or "" if it cannot be read."""
    try:
        return hashlib.sha256(workspace.settings_file.read_bytes()).hexdigest()
    except OSError:
        return ""


def identify_missed_case(study: Study, snapshot: DashboardSnapshot | None, decision_id: int, by: str) -> str:
    """Return the case id of the missed positive `decision_id` of `snapshot`. The access is logged under `by`.

    Raises:
        CaselockError: `snapshot` lists no such missed positive, or its case is no longer stored.
    """
    endpoints = snapshot.endpoints if snapshot else ()
    if any(miss.decision_id == decision_id for endpoint in endpoints for miss in endpoint.missed):
        # A writer that times out recalls every release, so a reader tests the lock first.
        with study.workspace.ledger(read_only=True, max_wait_s=_LEDGER_WAIT_S) as ledger:
            case_ids = read_decisions_by_id(ledger, [decision_id], [])["case_id"]
        if case_ids.len():
            with study.workspace.ledger() as ledger:
                log_access(ledger, "missed positives by case id", by)
            return str(case_ids[0])
    raise CaselockError("That decision is not a listed missed positive.\nReload the dashboard.")


def _summarise_endpoint(endpoint: EndpointMonitoring) -> EndpointSummary:
    performances = [performance for period in endpoint.periods[:1] for performance in period.performance]
    missed = [miss for period in endpoint.periods for miss in period.missed[-_MAX_LISTED:]]
    return EndpointSummary(
        endpoint=endpoint.endpoint,
        state=findings.classify_endpoint(endpoint)[0],
        headline=findings.summarise_endpoints([endpoint]),
        sentences=tuple(findings.describe_endpoint(endpoint)[len(list_harms(endpoint)) :]),
        performance=performances[0].model_copy(update={"trade_off": None, "slices": ()})
        if performances
        else None,
        locks=tuple(
            LockSummary(
                **period.model_dump(
                    include={"lock_id", "ended_at", "cases", "pending", "overdue", "missed_positives"}
                ),
                locked_at=period.lock.locked_at,
                locked_by=period.lock.locked_by,
                rules_out=period.lock.thresholds.rule_out is not None,
                ruled_out=period.zones[0].cases,
            )
            for period in endpoint.periods
        ),
        missed=tuple(sorted(missed, key=lambda miss: -miss.decision_id)[:_MAX_LISTED]),
        not_applicable=endpoint.not_applicable,
        timeline=endpoint.timeline,
        strata=endpoint.named_strata,
        suspensions=endpoint.suspensions,
        new_values=endpoint.new_values[:_MAX_LISTED],
        drift=endpoint.drift[:_MAX_LISTED],
        shadow=endpoint.shadow,
    )
