"""The evidence pages. Each module turns a result into a `Page`, and this one a `Page` into HTML and SVG."""

from collections.abc import Iterator

from caselock.reports.formats import format_count
from caselock.reports.page import Page
from caselock.schemas.evidence.report import Report


def describe_row_counts(report: Report) -> list[str]:
    """Return a sentence that accounts for every row of `report`, followed by its remarks."""
    noun = "case" if report.ledger else "row"
    cohort_names = f" ({', '.join(report.analysed_cohorts)})" if 0 < len(report.analysed_cohorts) <= 6 else ""
    parts = [f"{row_count:,} because {cause}" for cause, row_count in report.dropped.items()]
    if report.other_cohort_rows:
        parts.append(f"{report.other_cohort_rows:,} in other cohorts")
    left_out = f" Left out: {'; '.join(parts)}." if parts else ""
    return [
        f"Analysed {report.analysed_rows:,} of {format_count(report.rows, noun)}{cohort_names}.{left_out}",
        *report.remarks,
    ]


def render_page(report: Report, page: Page) -> str:
    """Return `page` as a self-contained HTML document, with the origin and row counts of `report`."""
    from caselock.reports.frame import render_template

    time_zone = report.ledger.time_zone if report.ledger else "UTC"
    return render_template(
        "page.html", time_zone, report=report, page=page, account=describe_row_counts(report)
    )


def render_svg_files(report: Report, page: Page) -> Iterator[tuple[str, bytes]]:
    """Return the name and SVG content of each figure of `page`, with the data note of `report`."""
    from caselock.reports.frame import render_svg_file

    return ((figure.name, render_svg_file(figure, report.data_note)) for figure in page.figures)
