"""The Prefect tasks. Only the workspace's path, counts and verdicts pass through them."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path

from prefect import task
from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run

from caselock.errors import IntegrityError
from caselock.flows.alarms import check_dropped_ticks, emit_alarms, emit_fault_alarms
from caselock.flows.cluster import attach_cluster
from caselock.flows.redaction import StepFailedError, redact_exceptions
from caselock.reports.names import VERDICTS
from caselock.schemas.records import InboxSummary, SafetySummary, Scoring
from caselock.storage.workspace import Workspace
from caselock.tasks.decide import score
from caselock.tasks.governance.audit import write_audit
from caselock.tasks.governance.retention import apply_retention, is_retention_due
from caselock.tasks.governance.verify import is_verification_due, verify_workspace
from caselock.tasks.ingestion.inbox import ingest_inbox
from caselock.tasks.ingestion.watcher import InboxWatcher
from caselock.tasks.monitoring.operation_alarms import report_faults
from caselock.tasks.monitoring.report import redact_strata, summarise_safety, write_monitoring
from caselock.tasks.monitoring.snapshot import parse_time
from caselock.tasks.notifications.delivery import notify_if_configured
from caselock.tasks.scoring.heatmaps import write_heatmaps
from caselock.tasks.study import Study

INBOX_WATCHER: ContextVar[InboxWatcher | None] = ContextVar("inbox_watcher", default=None)
"""Set by the worker of `serve`. It is no parameter of the flow, since Prefect must not see file names."""


@task(name="validate inbox", task_run_name="validate inbox", cache_policy=NO_CACHE, persist_result=False)
def validate_inbox(workspace: str) -> InboxSummary:
    """Ingest the files in the inbox of `workspace`, and publish the counts as artifacts."""

    def ingest_files(study: Study) -> InboxSummary:
        watcher = INBOX_WATCHER.get()
        if watcher and watcher.inbox == study.workspace.inbox:
            return ingest_inbox(study, watcher.take_settled_files(study.settings.intake.settle_seconds))
        return ingest_inbox(study)

    summary = _run_step(workspace, ingest_files)
    counts = [
        {"what": name.replace("_", " "), "count": value} for name, value in summary if isinstance(value, int)
    ]
    create_table_artifact(counts, key="inbox", description="Files and rows taken in")
    if summary.checks:
        checks = [check.model_dump() for check in summary.checks]
        create_table_artifact(checks, key="validation", description="Rows that failed each check")
    return summary


@task(name="score and decide", task_run_name="score and decide", cache_policy=NO_CACHE, persist_result=False)
def score_and_decide(workspace: str) -> Scoring:
    """Decide the waiting cases of `workspace`. Each model is loaded once; slides may be embedded on a
    cluster.
    """

    def score_cases(study: Study) -> Scoring:
        with attach_cluster(study) as distributed_study:
            return score(distributed_study, require_lock=False)

    scoring = _run_step(workspace, score_cases)
    published_fields = {"endpoint", "decided", "rule_out", "review", "rule_in", "second_review", "unscored"}
    zones = [
        endpoint.model_dump(include=published_fields) | {"waiting": sum(endpoint.waiting.values())}
        for endpoint in scoring.endpoints
    ]
    create_table_artifact(zones, key="zones", description=f"Cases decided in {scoring.mode} mode")
    return scoring


@task(name="draw heatmaps", task_run_name="draw heatmaps", cache_policy=NO_CACHE, persist_result=False)
def draw_heatmaps(workspace: str) -> int:
    """Write the missing heatmaps of `workspace`, and return how many."""
    return _run_step(workspace, write_heatmaps)


@task(name="verify", task_run_name="verify the ledger", cache_policy=NO_CACHE, persist_result=False)
def verify_ledger(workspace: str) -> None:
    """Recompute every digest in `workspace`, and fail if any differs."""
    _run_step(workspace, _require_verification)


@task(name="monitor", task_run_name="monitor and report", cache_policy=NO_CACHE, persist_result=False)
def monitor_and_report(workspace: str, repeat_alarms: bool) -> SafetySummary:
    """Write the monitoring report and emit its alarms: all of them with `repeat_alarms`, or else new ones."""

    def write_report(study: Study) -> tuple[SafetySummary, SafetySummary]:
        if not repeat_alarms and is_verification_due(study):  # the monitoring schedule is off
            verify_workspace(study)
        report, page = write_monitoring(study)
        summary = summarise_safety(report, page)
        notify_if_configured(study)
        return summary, redact_strata(summary, report)

    # A triage run has just done the work of every tick that was due before it.
    check_dropped_ticks(Workspace(Path(workspace)), None if repeat_alarms else flow_run.scheduled_start_time)
    summary, redacted = _run_step(workspace, write_report, repeat_alarms)
    _publish_summary("safety", redacted)
    emit_alarms(Workspace(Path(workspace)), redacted.alarms, repeat_alarms)
    if is_retention_due(Workspace(Path(workspace))):
        redact_exceptions(workspace, apply_retention)
    return summary


@task(name="audit", task_run_name="audit the ledger", cache_policy=NO_CACHE, persist_result=False)
def audit_ledger(workspace: str, start: str, end: str, as_of: str) -> SafetySummary:
    """Write an audit report for the period from `start` to `end` as of `as_of`, and fail if it finds a
    problem.
    """

    def write_report(study: Study) -> tuple[bool, SafetySummary]:
        report, page = write_audit(
            study, parse_time(study, start), parse_time(study, end), parse_time(study, as_of)
        )
        return report.ok, redact_strata(summarise_safety(report, page), report)

    ok, summary = _run_step(workspace, write_report)
    _publish_summary("audit", summary)
    if not ok:
        raise RuntimeError(f"The record does not check out. See {summary.report}")
    return summary


def _run_step[Result](workspace: str, step: Callable[[Study], Result], repeat_alarms: bool = False) -> Result:
    """Run `step` with its exceptions redacted. A fault that stops it is still reported and emitted."""

    def run_reporting_faults(study: Study) -> Result:
        try:
            with report_faults(study.workspace, study.settings.study.time_zone):
                return step(study)
        except Exception:
            notify_if_configured(study)
            raise

    try:
        return redact_exceptions(workspace, run_reporting_faults)
    except StepFailedError:
        emit_fault_alarms(Workspace(Path(workspace)), repeat_alarms)
        raise


def _require_verification(study: Study) -> None:
    if problems := verify_workspace(study).problems:
        raise IntegrityError(f"The workspace fails verification: {problems[0]}\nRun `caselock verify`.")


def _escape_markdown(text: str) -> str:
    """Sentences quote the names of sites and scanners, which must not become links, images or HTML."""
    return re.sub(r"[\\*\[\]<>&~|]", r"\\\g<0>", text)


def _publish_summary(key: str, summary: SafetySummary) -> None:
    lines = [
        *map(_escape_markdown, summary.sentences),
        *(f"**{_escape_markdown(alarm.message)}**" for alarm in summary.alarms),
        f"`reports/{Path(summary.report).name}`",
    ]
    verdict = f"Verdict: {VERDICTS[summary.verdict].lower()}"
    create_markdown_artifact("\n\n".join([f"## {verdict}", *lines]), key=key, description=verdict)
