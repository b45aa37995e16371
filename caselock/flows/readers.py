"""The flows of a reader study. Only the paths, the options and the summary pass through Prefect."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE

from caselock.flows.redaction import redact_exceptions
from caselock.schemas.readers import ReaderAnalysis, ReaderStudy
from caselock.tasks.study import Study


@flow(name="caselock-reader-study", flow_run_name="reader study", persist_result=False)
def reader_study(
    workspace: str,
    file: str = "",
    name: str = "study",
    columns: dict[str, str] | None = None,
    analysis: ReaderAnalysis | None = None,
) -> str:
    """Store a reader study in the ledger and report it.

    Args:
        workspace: The workspace's directory.
        file: The reads, or a plan's directory, from the workspace. Empty: report the stored study again.
        name: The study's name in the ledger.
        columns: The file's header for each standard column name.
        analysis: The primary metric, a non-inferiority margin, and so on.
    """
    return store_and_report(workspace, file, name, columns or {}, analysis or ReaderAnalysis())


@flow(name="caselock-reader-simulation", flow_run_name="simulated reader study", persist_result=False)
def reader_simulation(
    workspace: str,
    name: str = "simulated",
    endpoint: str = "",
    preset: str = "",
    settings: dict[str, Any] | None = None,
    seed: int = 0,
) -> str:
    """Have simulated readers read the workspace's scored cases, and store and report the study.

    Args:
        workspace: The workspace's directory.
        name: The study's name in the ledger.
        endpoint: The endpoint whose cases are read, if several are locked.
        preset: For generated cases instead: brave, panel or roe-metz.
        settings: Changes to the model, such as {"readers": 12}.
        seed: The same seed gives the same study.
    """
    return simulate_and_report(workspace, name, endpoint, preset, settings or {}, seed)


@task(name="store and report reads", cache_policy=NO_CACHE, persist_result=False)
def store_and_report(
    workspace: str, file: str, name: str, columns: dict[str, str], analysis: ReaderAnalysis
) -> str:
    """Store and report the reads in `file`, or with no `file` the stored study. Return the report's path."""
    from caselock.tasks.ingestion.source import Source
    from caselock.tasks.readers.studies import ingest_reads, report_reader_study

    if not file:
        return _run_with_artifact(workspace, lambda study: report_reader_study(study, name))
    source = Source(Path(workspace, file), columns, analysis.labels)
    return _run_with_artifact(workspace, lambda study: ingest_reads(study, source, name, analysis=analysis))


@task(name="simulate and report reads", cache_policy=NO_CACHE, persist_result=False)
def simulate_and_report(
    workspace: str, name: str, endpoint: str, preset: str, settings: dict[str, Any], seed: int
) -> str:
    """Simulate, store and report a study. Return the report's path."""
    from caselock.tasks.readers.case_pool import simulate_in_workspace

    return _run_with_artifact(
        workspace, lambda study: simulate_in_workspace(study, name, endpoint or None, preset, settings, seed)
    )


def _run_with_artifact(workspace: str, step: Callable[[Study], tuple[ReaderStudy, Path]]) -> str:
    """Run `step`, and publish only numbers: a mis-mapped column could put ids in condition names."""
    from caselock.reports.readers.messages import METRICS, format_with_p_value

    study, page = redact_exceptions(workspace, step)
    overall, primary = study.overall, study.primary
    lines = [
        f"## {'Simulated reader' if study.simulated else 'Reader'} study",
        f"{overall.readers:,} readers, {overall.cases:,} cases, {overall.reads:,} reads.",
        *(
            f"{METRICS[primary.metric]}, difference: {format_with_p_value(difference)}."
            for difference in primary.differences
        ),
        f"`reports/{page.name}`",
    ]
    create_markdown_artifact("\n\n".join(lines), key="reader-study", description=lines[0].removeprefix("## "))
    return str(page)
