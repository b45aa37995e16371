"""The audit report: what was decided in a period, by which lock, and the verification of that record."""

from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import polars as pl

from caselock.errors import CaselockError
from caselock.runtime.step_logging import log_step
from caselock.schemas.audit import Amendments, Audit
from caselock.schemas.monitoring import Monitoring
from caselock.schemas.safety import Change
from caselock.storage import history
from caselock.storage.audit import verify_ledger
from caselock.storage.batches import read_batch_history
from caselock.storage.controls import read_settings_history
from caselock.storage.erasures import count_erasure_deviations
from caselock.storage.ledger import Ledger
from caselock.storage.ledger_copy import read_copy_of_ledger
from caselock.tasks.governance.recompute import StoredDecisions, read_stored_decisions, recompute_decisions
from caselock.tasks.monitoring.endpoint_cache import Detail
from caselock.tasks.monitoring.report import build_monitoring
from caselock.tasks.monitoring.snapshot import Snapshot, find_event_span, format_timestamp, take_snapshot
from caselock.tasks.monitoring.strata import hide_rare_values
from caselock.tasks.report_files import publish_report
from caselock.tasks.study import Study


def build_audit(
    study: Study,
    start: datetime | None = None,
    end: datetime | None = None,
    as_of: datetime | None = None,
    report_progress: Callable[[str, float], None] = lambda *_: None,
) -> Audit:
    """Verify the ledger, recompute the period's decisions, and reconcile its batches.

    It reads a copy of the ledger, so other commands do not wait, and it uses no derived file.

    Args:
        study: The study.
        start: The start of the period. Default: the start of the study.
        end: The exclusive end of the period. Default: now.
        as_of: Use only what had been recorded by this time. Default: now.
        report_progress: Called with the name of each step, and the fraction of the steps that is done.

    Raises:
        CaselockError: `end` is not after `start`.
    """
    if start and end and start >= end:
        raise CaselockError("The period ends before it starts.\nCheck --from and --to.")
    report_progress("Verifying the ledger", 0.1)
    with study.workspace.ledger(allow_damaged=True) as ledger:
        moment = take_snapshot(study, ledger, as_of)

    def check_record(ledger: Ledger) -> tuple[Audit, list[StoredDecisions]]:
        ledger.reads_derived_files = False
        span = find_event_span(ledger, start, end, moment.event)
        verification = verify_ledger(ledger, until=moment.event)
        report_progress("Computing the period's figures", 0.3)
        figures = _remove_case_details(build_monitoring(ledger, moment, span=span, detail=Detail.TIMELINE))
        unreconciled = _find_unreconciled_batches(ledger, span)
        changes = tuple(change for change in moment.controls.changes if span[0] < change.event <= span[1])
        report = Audit(
            **dict(figures),
            ok=verification.ok and not unreconciled,
            start=start,
            end=min(end, moment.time) if end else moment.time,
            changes=changes,
            unreconciled_batches=unreconciled,
            amendments=Amendments(**history.count_amendments(ledger, *span)),
            deviations=_count_deviations(ledger, moment, figures, changes, span),
            verification=verification,
            recomputation=(),
        )
        return report, [read_stored_decisions(study, ledger, moment, stored, span) for stored in moment.locks]

    report, decisions = read_copy_of_ledger(study.workspace, check_record, allow_damaged=True)
    report_progress("Recomputing the decisions", 0.5)
    recomputation = tuple(recompute_decisions(study, moment, stored) for stored in decisions)
    deviations = dict(report.deviations)
    if unavailable := sum(result.unavailable for result in recomputation):
        deviations["Decisions not made again, because their files are gone or changed"] = unavailable
    is_ok = report.ok and not any(result.differing or result.failure for result in recomputation)
    return report.model_copy(update={"ok": is_ok, "deviations": deviations, "recomputation": recomputation})


@log_step("report audit", "ok", "verdict", "missed_positives")
def write_audit(
    study: Study,
    start: datetime | None = None,
    end: datetime | None = None,
    as_of: datetime | None = None,
    report_progress: Callable[[str, float], None] = lambda *_: None,
) -> tuple[Audit, Path]:
    """Write the report of `build_audit`, which has the same arguments, to a new file.

    Returns:
        The report and its path.
    """
    from caselock.reports.monitoring import render_audit

    report = build_audit(study, start, end, as_of, report_progress)
    report_progress("Writing the page", 0.9)
    period = "".join(
        f"-{label}-{format_timestamp(time)}" for label, time in (("from", start), ("to", end)) if time
    )
    page = study.workspace.reports / f"audit{period}-as-of-{format_timestamp(report.as_of)}.html"
    return report, publish_report(page, report, render_audit(report))


def _remove_case_details(report: Monitoring) -> Monitoring:
    endpoints = tuple(
        endpoint.model_copy(
            update={"periods": tuple(period.model_copy(update={"missed": ()}) for period in endpoint.periods)}
        )
        for endpoint in report.endpoints
    )
    return hide_rare_values(report.model_copy(update={"endpoints": endpoints}))


def _find_unreconciled_batches(ledger: Ledger, span: tuple[int, int]) -> tuple[int, ...]:
    """Batches whose recorded counts do not add up, or differ from the rows that are stored."""
    recorded = read_batch_history(ledger, span[1]).filter(pl.col("event") > span[0])
    compared = recorded.join(history.count_stored_rows(ledger, *span), on="event", how="full", coalesce=True)
    mismatched = compared.fill_null(0).filter(
        (pl.col("received") != pl.sum_horizontal("accepted", "repeated", "quarantined"))
        | (pl.col("accepted") != pl.col("stored_accepted"))
        | (pl.col("quarantined") != pl.col("stored_quarantined"))
    )
    return tuple(mismatched["event"].sort())


def _count_deviations(
    ledger: Ledger, moment: Snapshot, figures: Monitoring, changes: tuple[Change, ...], span: tuple[int, int]
) -> dict[str, int]:
    periods = [period for endpoint in figures.endpoints for period in endpoint.periods]
    excluded = history.count_exclusions(ledger, *span)
    first_lock = moment.locks[0].event if moment.locks else span[1]
    relocks = [stored for locks in moment.group_locks_by_endpoint().values() for stored in locks[1:]]
    suspensions = [change for change in changes if change.kind == "suspend"]
    counts = {
        "Zones suspended by the stopping rule": sum(change.value != "all" for change in suspensions),
        "Suspensions of an endpoint by a person": sum(change.value == "all" for change in suspensions),
        "Overrides of the release gate": sum(change.overridden for change in changes),
        "Values admitted that calibration did not have": sum(change.kind == "admit" for change in changes),
        "Unblindings in silent mode": sum(change.kind == "unblinding" for change in changes),
        "Locks that replaced another": sum(change.kind == "release" for change in changes)
        + sum(span[0] < stored.event <= span[1] for stored in relocks if not stored.made_as_shadow),
        "Changes of settings after the first lock": sum(
            event > max(span[0], first_lock) for event, _ in read_settings_history(ledger, span[1])
        ),
        "Cases decided by thresholds that were not certified": sum(
            period.cases for period in periods if not period.lock.thresholds.is_certified
        ),
        "Cases of training or calibration patients": sum(period.development_patients for period in periods),
        "Cases sent to review without a score": sum(period.unscored for period in periods),
        "Overdue outcomes": sum(period.overdue for period in periods),
        "Patients withdrawn": excluded["withdrawn_patients"],
        "Rule-outs that left the analysis with them": excluded["withdrawn_rule_outs"],
        **count_erasure_deviations(ledger, *span),
        "Patient ids merged": excluded["patient_merges"],
        "Cases cancelled": excluded["cancelled_cases"],
        "Quarantined rows dismissed": excluded["dismissed_rows"],
        "Files rejected from the inbox": figures.rejected_files,
    }
    return {description: count for description, count in counts.items() if count}
