"""The HTML and the figures of each type of result."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from itertools import count, groupby
from pathlib import Path
from typing import Any

from caselock.intake.table import format_file_name
from caselock.reports.page import Drawable
from caselock.reports.terminal import Line, replace_surrogates
from caselock.schemas.agreement import AgreementStudy
from caselock.schemas.audit import Audit
from caselock.schemas.change_attribution import ChangeAttribution
from caselock.schemas.evidence.report import Report
from caselock.schemas.lock import StoredLock
from caselock.schemas.monitoring import Monitoring
from caselock.schemas.readers import ReaderStudy
from caselock.schemas.therapy import BoardPage


def name_after_source[Analysis: (ReaderStudy, AgreementStudy)](
    study: Analysis, source: Path | None
) -> Analysis:
    """Return the reader `study` with the name of the table `source`, which is its page's title."""
    return study.model_copy(update={"name": format_file_name(source.resolve())}) if source else study


def render_report(result: Any, source: Path | None = None) -> str:
    """Return the page that the command writes for `result` of the table `source`, or "" if it writes none."""
    match result:
        case Report():
            from caselock.reports.evidence import render_page
            from caselock.tasks.evidence import build_report_page

            return render_page(result, build_report_page(result))
        case ReaderStudy():
            from caselock.reports.readers.pages import render_readers

            return render_readers(name_after_source(result, source))
        case AgreementStudy():
            from caselock.reports.readers.pages import render_agreement

            return render_agreement(name_after_source(result, source))
        case Monitoring():
            from caselock.reports.monitoring import render_audit, render_monitoring

            return render_audit(result) if isinstance(result, Audit) else render_monitoring(result)
        case ChangeAttribution():
            from caselock.reports.change_attribution import render_attribution

            return render_attribution(result)
        case BoardPage():
            from caselock.reports.therapy.board import render_board

            return render_board(result)
    return ""


def list_figures(result: Any) -> list[Drawable]:
    """Return the figures of the page of `result`."""
    match result:
        case Report():
            from caselock.tasks.evidence import build_report_page

            return build_report_page(result).figures
        case ReaderStudy():
            from caselock.reports.readers.pages import list_reader_figures

            return list_reader_figures(result)
        case AgreementStudy():
            from caselock.reports.readers.pages import build_agreement_forest

            return [build_agreement_forest(result)]
        case StoredLock() if result.lock.trade_off:
            from caselock.reports.figures.trade_off import build_selection_charts

            return [*build_selection_charts(result.lock.trade_off, result.lock.thresholds)]
        case Monitoring():
            from caselock.reports.figures.trade_off import build_trade_off_charts

            periods = (period for endpoint in result.endpoints for period in endpoint.periods)
            return [
                chart
                for period in periods
                if period.lock.trade_off
                for chart in build_trade_off_charts(period)
            ]
    return []


def index_figures(figures: Iterable[Drawable]) -> dict[str, Drawable]:
    """Return `figures` by name, in lower case with hyphens. A repeated name is numbered from 2."""
    by_name: dict[str, Drawable] = {}
    for figure in figures:
        stem = re.sub(r"\W+", "-", (figure.name or figure.caption).lower()).strip("-")
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        by_name[next(name for name in names if name not in by_name)] = figure
    return by_name


def embed_page(page: str, title: str) -> str:
    """Return `page` in a sandboxed inline frame, which isolates its styles from a notebook's."""
    return (
        '<div style="height:40rem;resize:vertical;overflow:hidden;border:1px solid #8884;'
        'padding-bottom:.8rem">'
        f'<iframe sandbox title="{escape(title)} report" style="width:100%;height:100%;border:0" '
        f'srcdoc="{escape(replace_surrogates(page))}"></iframe></div>'
    )


def render_summary_fragment(lines: Sequence[Line], data_note: str | None = None) -> str:
    """Return `lines` as escaped HTML that has only inline styles, and takes its colours from the notebook."""
    # Both classes stop MathJax from typesetting the text between two dollar signs.
    parts = [
        '<div class="tex2jax_ignore mathjax_ignore" '
        'style="max-width:58rem;line-height:1.5;overflow-wrap:anywhere">'
    ]
    if data_note:
        parts.append(
            f'<p style="margin:.3rem 0;padding:.3rem .6rem;background:#c98a0030">{escape(data_note)}</p>'
        )
    for is_sentence, group in groupby(lines, lambda line: isinstance(line, str)):
        if is_sentence:
            parts += [
                f'<p style="margin:.3rem 0;white-space:pre-wrap">{escape(str(line))}</p>' for line in group
            ]
        else:
            parts.append(
                '<div style="display:grid;grid-template-columns:8.5rem 1fr;gap:.2rem 1rem;margin-left:1rem">'
            )
            parts += [
                f'<span style="opacity:.7">{escape(line[0])}</span><span>{escape(line[1])}</span>'
                for line in group
            ]
            parts.append("</div>")
    fragment: str = replace_surrogates("".join([*parts, "</div>"]))
    return fragment


def render_summary_page(
    kind: str, lines: Sequence[Line], figures: Sequence[Drawable], data_note: str | None, source: Path | None
) -> str:
    """Return a page with the summary `lines` and the `figures` of a result whose command writes no page."""
    from markupsafe import Markup

    from caselock.reports.frame import render_template

    return render_template(
        "summary.html",
        report={"data_note": data_note},
        title=kind.replace("-", " ").capitalize(),
        origin=format_file_name(source) if source else "a workspace",
        summary=Markup(render_summary_fragment(lines)),
        figures=figures,
    )
