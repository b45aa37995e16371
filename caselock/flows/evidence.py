"""The Prefect flow that writes an evidence report on demand."""

from typing import Annotated, Any

from prefect import flow, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from pydantic import Field

from caselock.flows.cluster import attach_cluster
from caselock.flows.redaction import redact_exceptions
from caselock.tasks.evidence import build_report_page, report_on_study, write_report
from caselock.tasks.evidence.kinds import KIND_NAMES
from caselock.tasks.monitoring.snapshot import parse_time
from caselock.tasks.study import Study

_Kind = Annotated[str, Field(json_schema_extra={"enum": list(KIND_NAMES)})]
"""A drop-down list in the Prefect UI."""


@task(name="analyse", task_run_name="analyse and report", cache_policy=NO_CACHE, persist_result=False)
def analyse_and_report(
    workspace: str, kind: str, options: dict[str, Any], endpoint: str, lock: str, as_of: str
) -> str:
    """Write the report, publish its headline and counts as an artifact, and return the page's path.

    The parameters are those of the `evidence` flow.
    """

    def write_study_report(study: Study) -> tuple[list[str], str]:
        as_of_time = parse_time(study, as_of)
        with attach_cluster(study) as cluster_study:
            report, page = report_on_study(
                cluster_study, kind, options, endpoint or None, lock or None, as_of_time
            )
        write_report(report, page, page.with_name(f"{page.stem}-figures"))
        counts = (
            f"Cases analysed: {report.analysed_rows:,}. Left out: {report.rows - report.analysed_rows:,}."
        )
        return [
            report.data_note or "",
            build_report_page(report).headline,
            counts,
            f"`reports/{page.name}`",
        ], str(page)

    lines, page = redact_exceptions(workspace, write_study_report)
    create_markdown_artifact("\n\n".join(filter(None, lines)), key=kind, description=f"The {kind} report")
    return page


@flow(name="caselock-evidence", flow_run_name="{kind} report", persist_result=False)
def evidence(
    workspace: str,
    kind: _Kind = "validation",
    options: dict[str, Any] | None = None,
    endpoint: str = "",
    lock: str = "",
    as_of: str = "",
) -> str:
    """Write an evidence report with its figures, and return the page's path.

    Args:
        workspace: The workspace's directory.
        kind: The kind of report.
        options: The options of `caselock report KIND`, such as {"adjust": ["age", "grade"]}.
        endpoint: The endpoint, if several are locked.
        lock: A prefix of the lock's id. Default: the latest.
        as_of: Use only what had been recorded by this time. Default: now.
    """
    return analyse_and_report(workspace, kind, options or {}, endpoint, lock, as_of)
