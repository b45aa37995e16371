"""Evidence reports, from a table or from the ledger."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from caselock.errors import CaselockError
from caselock.reports.evidence import render_page, render_svg_files
from caselock.reports.evidence.characteristics import SECTION_TITLE, build_characteristics_section
from caselock.reports.page import Page
from caselock.runtime.step_logging import log_step
from caselock.schemas.evidence.report import Report
from caselock.storage.files import write_private
from caselock.tasks.evidence.characteristics import describe_study_cohorts
from caselock.tasks.evidence.kinds import load_kind
from caselock.tasks.evidence.rows import Data
from caselock.tasks.report_files import publish_report

if TYPE_CHECKING:
    from caselock.tasks.study import Study


@log_step("analyze", "kind", "rows", "analysed_rows")
def run_analysis(name: str, data: Data, options: Mapping[str, Any] | None = None) -> Report:
    """Run the analysis `name` on `data`, with the `options` of its command.

    Raises:
        CaselockError: The name or an option is unknown, or the data do not allow the analysis.
    """
    kind = load_kind(name)
    kind_options = kind.options.from_user(options or {}, "options")
    result, rows = kind.run(data, kind_options)
    characteristics = describe_study_cohorts(data, kind_options.cohort) if kind.describes_cohorts else None
    return Report(
        kind=name,
        result=result,
        characteristics=characteristics,
        **data.get_origin(),
        **rows.summarise_counts(),
    )


def build_report_page(report: Report) -> Page:
    """Describe the page of `report`, which may also come from an `omics` or `therapy` command."""
    result: Any = report.result
    match report.kind:
        case "discovery":
            from caselock.reports.evidence import discovery

            return discovery.build_page(result)
        case "response":
            from caselock.reports.evidence import response

            return response.build_page(result)
        case "therapy":
            from caselock.reports.evidence import therapy

            return therapy.build_page(result)
        case "therapy-comparison":
            from caselock.reports.evidence import therapy_comparison

            return therapy_comparison.build_page(result)
        case "predictions":
            from caselock.reports.evidence import predictions

            return predictions.build_page(result)
        case "thresholds" | "second-review":
            from caselock.reports.evidence.thresholds import build_second_review_page, build_thresholds_page

            return (build_thresholds_page if report.kind == "thresholds" else build_second_review_page)(
                result
            )
        case _:
            page = load_kind(report.kind).page(result)
            section = build_characteristics_section(report.characteristics) if report.characteristics else []
            return replace(page, sections={**page.sections, SECTION_TITLE: section}) if section else page


@log_step("write report", count_name="files")
def write_report(
    report: Report, page: Path | None, figures: Path | None = None, source: Path | None = None
) -> list[Path]:
    """Write a report's HTML page with its JSON, and each figure as an SVG file.

    Args:
        report: The report to write.
        page: The path of the HTML file, or None to write no page.
        figures: The directory for the figures, or None to write none.
        source: The analysed table, if any. The user's files are then protected from being overwritten.

    Returns:
        The paths of the figures.

    Raises:
        CaselockError: `page` is not an HTML path or would overwrite a user's file, or `figures` is a file.
    """
    content = build_report_page(report)
    if page:
        publish_report(page, report, render_page(report, content), source)
    if figures is None:
        return []
    if figures.is_file():
        raise CaselockError(f"{figures} is a file.\nName a directory for the figures.")
    svg_by_path = {
        figures / f"{report.kind}-{name}.svg": svg for name, svg in render_svg_files(report, content)
    }
    for path, svg in svg_by_path.items():
        write_private(path, svg)
    return list(svg_by_path)


def report_on_study(
    study: Study,
    name: str,
    options: Mapping[str, Any] | None = None,
    endpoint: str | None = None,
    lock: str | None = None,
    as_of: datetime | None = None,
) -> tuple[Report, Path]:
    """Run an analysis on a lock's cases in the ledger. `write_report` writes the result.

    Args:
        study: The open workspace.
        name: The kind of report, such as "validation" or "model-card".
        options: The options of `caselock report NAME`, such as {"adjust": ["age"]}.
        endpoint: The endpoint, if several are locked.
        lock: A prefix of the lock's id. The default is the latest lock.
        as_of: Use only what had been recorded by this time. The default is now.

    Returns:
        The report, and the path in the workspace for its page.

    Raises:
        CaselockError: No single lock matches, an option is invalid, or no case can be analysed.
    """
    from caselock.tasks.evidence.ledger_data import LedgerData
    from caselock.tasks.monitoring.snapshot import format_timestamp

    kind = load_kind(name)
    data = LedgerData(study, endpoint, lock, as_of, kind.outcome)
    parts = [
        name,
        data.lock.endpoint if len(data.moment.group_locks_by_endpoint()) > 1 else "",
        data.stored.lock_id[:12] if lock or kind.page_per_lock else "",
        f"as-of-{format_timestamp(as_of)}" if as_of else "",
    ]
    return run_analysis(
        name, data, options
    ), study.workspace.reports / f"{'-'.join(filter(None, parts))}.html"
