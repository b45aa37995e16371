"""The monitoring report, as of now or of any past moment."""

import json
import re
from collections import Counter
from datetime import datetime
from pathlib import Path

import polars as pl

from caselock.reports.findings import describe_named_endpoint
from caselock.reports.harm import name_stratum
from caselock.runtime.step_logging import log_step
from caselock.schemas.monitoring import CheckTotal, EndpointMonitoring, Monitoring, RowFlow
from caselock.schemas.records import SafetySummary
from caselock.storage import batches
from caselock.storage.audit import get_head_after
from caselock.storage.ledger import Ledger
from caselock.tasks.governance.export import log_access
from caselock.tasks.monitoring.alarms import find_alarms
from caselock.tasks.monitoring.endpoint import monitor_endpoint
from caselock.tasks.monitoring.endpoint_cache import Detail, read_or_compute_endpoints
from caselock.tasks.monitoring.operation_alarms import report_faults
from caselock.tasks.monitoring.snapshot import Snapshot, format_timestamp, take_snapshot
from caselock.tasks.monitoring.stopping_rule import (
    apply_stopping_rule,
    has_elevated_evidence,
    list_harmful_zones,
    requires_suspension,
    select_worst_verdict,
)
from caselock.tasks.monitoring.strata import hide_rare_values
from caselock.tasks.report_files import publish_report
from caselock.tasks.scoring.worklist import refresh_outbox
from caselock.tasks.study import Study


def monitor_study(
    study: Study, as_of: datetime | None = None, identifiers: bool = False, with_timeline: bool = False
) -> Monitoring:
    """Return the monitoring report.

    Args:
        study: The study.
        as_of: Use only what had been recorded by then, so that one time always gives the same figures.
            Without it, the stopping rule is applied too.
        identifiers: Name the missed positives by case id. That access is logged.
        with_timeline: Also compute each endpoint's figures over time.

    Raises:
        CaselockError: The ledger begins after `as_of`, or the wait for it timed out.
        IntegrityError: The ledger fails verification.
    """
    with study.workspace.ledger(read_only=as_of is not None and not identifiers) as ledger:
        if identifiers:
            log_access(ledger, "missed positives by case id")
        detail = Detail.TIMELINE if with_timeline else Detail.BREAKDOWNS
        moment = take_snapshot(study, ledger, as_of)
        report = build_monitoring(ledger, moment, identifiers, detail=detail)
        if as_of is None and _apply_due_changes(ledger, moment, report):
            moment = take_snapshot(study, ledger, None)
            report = build_monitoring(ledger, moment, identifiers, detail=detail)
        return report


@log_step("report monitoring", "verdict", "missed_positives")
def write_monitoring(
    study: Study, as_of: datetime | None = None, identifiers: bool = False
) -> tuple[Monitoring, Path]:
    """Write `monitor_study`'s report as a page with its JSON beside it. Return the report and the page."""
    from caselock.reports.monitoring import render_monitoring

    with report_faults(study.workspace, study.settings.study.time_zone):
        report = monitor_study(study, as_of, identifiers, with_timeline=True)
    if not identifiers:
        report = hide_rare_values(report)
    stem = (
        "monitoring"
        + (f"-as-of-{format_timestamp(as_of)}" if as_of else "")
        + ("-identified" if identifiers else "")
    )
    page = study.workspace.reports / f"{stem}.html"
    return report, publish_report(page, report, render_monitoring(report))


def summarise_safety(report: Monitoring, page: Path) -> SafetySummary:
    """Return the verdict, sentences and alarms of `report`, with the path of its `page`."""
    note = [report.data_note] if report.data_note else []
    return SafetySummary(
        verdict=report.verdict,
        missed_positives=report.missed_positives,
        sentences=(
            *note,
            *(sentence for endpoint in report.endpoints for sentence in describe_named_endpoint(endpoint)),
        ),
        alarms=report.alarms,
        report=str(page),
    )


def redact_strata(summary: SafetySummary, report: Monitoring) -> SafetySummary:
    """Return the `summary` of `report` without the name of any site or scanner, since Prefect stores no
    cell.
    """
    strata = [stratum for endpoint in report.endpoints for stratum in endpoint.named_strata]
    replacements = {name_stratum(s.column, s.name, [s]): f"one {s.column}" for s in strata}

    def redact_text(text: str) -> str:
        for name in sorted(replacements, key=len, reverse=True):
            text = re.sub(re.escape(name), replacements[name], text, flags=re.IGNORECASE)
        return text

    alarms = tuple(
        alarm.model_copy(update={"message": redact_text(alarm.message)}) for alarm in summary.alarms
    )
    return summary.model_copy(
        update={"sentences": tuple(map(redact_text, summary.sentences)), "alarms": alarms}
    )


def _apply_due_changes(ledger: Ledger, moment: Snapshot, report: Monitoring) -> bool:
    """Apply the stopping rule where `report` shows that it would change something; return whether it did."""
    changes = []
    for endpoint in report.endpoints:
        tests = [test for period in endpoint.periods for test in period.safety]
        is_elevated = any(has_elevated_evidence(period.safety) for period in endpoint.periods[:1])
        if any(
            requires_suspension(test, list_harmful_zones(moment.controls, endpoint.endpoint))
            for test in tests
        ) or (report.mode == "live" and is_elevated != moment.controls.is_audit_raised(endpoint.endpoint)):
            changes.append(apply_stopping_rule(moment.study, ledger, endpoint.endpoint))
    if any(changes):
        refresh_outbox(moment.study, ledger)
    return any(changes)


def build_monitoring(
    ledger: Ledger,
    moment: Snapshot,
    identifiers: bool = False,
    span: tuple[int, int] | None = None,
    detail: Detail = Detail.BREAKDOWNS,
) -> Monitoring:
    """Return the report at `moment`, and change nothing.

    With `span`, the figures cover the events after its first up to its second. Verdicts always cover all
    events. `identifiers` names the missed positives by case id, and `detail` selects the optional figures.
    """

    def compute_endpoints() -> tuple[EndpointMonitoring, ...]:
        return tuple(
            monitor_endpoint(ledger, moment, name, roles, identifiers, span, detail)
            for name, roles in moment.resolve_lock_roles().items()
        )

    if identifiers or span:
        endpoints = compute_endpoints()
    else:
        endpoints = read_or_compute_endpoints(ledger, moment, detail, compute_endpoints)
    history = batches.sum_batches(ledger, *span or (0, moment.event))
    still_open = batches.count_open_quarantine(ledger, moment.event)
    settings = moment.study.settings.study
    return Monitoring(
        verdict=select_worst_verdict(
            endpoint.verdict for endpoint in endpoints if endpoint.periods and endpoint.has_verdict
        ),
        mode=moment.controls.mode,
        alarms=tuple(find_alarms(ledger, moment, endpoints)),
        study=settings.name,
        data_note=settings.data_note,
        time_zone=settings.time_zone,
        as_of=moment.time,
        ledger_head=get_head_after(ledger, moment.event),
        endpoints=endpoints,
        cases=_build_row_flow(history.filter(kind="cases"), still_open.get("cases", 0)),
        outcomes=_build_row_flow(history.filter(kind="outcomes"), still_open.get("outcomes", 0)),
        last_cases_at=batches.find_last_case_times(ledger, moment.event)[0],
        rejected_files=int(history["rejected"].sum()),
        checks=_sum_check_failures(history),
    )


def _build_row_flow(history: pl.DataFrame, still_quarantined: int) -> RowFlow:
    totals = history.select(pl.col("batches", "received", "accepted", "repeated", "quarantined").sum())
    return RowFlow(still_quarantined=still_quarantined, **totals.row(0, named=True))


def _sum_check_failures(history: pl.DataFrame) -> tuple[CheckTotal, ...]:
    ran: Counter[tuple[str, str]] = Counter()
    failed: Counter[tuple[str, str]] = Counter()
    for kind, checks, batch_count in history.select("kind", "checks", "batches").iter_rows():
        for check, rows in json.loads(checks).items():
            ran[kind, check] += batch_count
            failed[kind, check] += rows * batch_count
    return tuple(
        CheckTotal(kind=kind, check=check, batches=ran[kind, check], failed_rows=rows)
        for (kind, check), rows in failed.most_common()
    )
