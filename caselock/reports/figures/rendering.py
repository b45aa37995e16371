"""Rendering of a chart or picture, for embedding in a page or as a file."""

import io
import re
import textwrap

from markupsafe import Markup

from caselock.reports.figures.axes import use_report_style
from caselock.reports.figures.chart import draw_chart
from caselock.reports.figures.style import MUTED
from caselock.reports.formats import replace_unprintable
from caselock.reports.page import Chart, Picture


def render_inline_svg(drawable: Chart | Picture) -> Markup:
    """Return `drawable` as an `<svg>` element whose accessible label is its caption."""
    svg = render_figure(drawable, "svg").decode()
    width, height, body = re.split(r'<svg[^>]* viewBox="0 0 (\S+) (\S+)"[^>]*>', svg, maxsplit=1)[1:]
    # Matplotlib's style sheet would apply to the whole page.
    body = re.sub(r"<(style|metadata|title).*?</\1>", "", body, flags=re.DOTALL)
    opening = Markup('<svg role="img" aria-label="{0}" viewBox="0 0 {1} {2}" style="--width: {1}">')
    return opening.format(drawable.caption, width, height) + Markup(body)


def render_figure(drawable: Chart | Picture, file_format: str, data_note: str | None = None) -> bytes:
    """Return `drawable` as a file in `file_format`, such as "svg" or "png", with `data_note` below it.

    Text in an SVG file remains editable, so that a journal's fonts can be applied.
    """
    with use_report_style():
        figure = draw_chart(drawable) if isinstance(drawable, Chart) else drawable.draw()
        if data_note:
            note = textwrap.fill(replace_unprintable(data_note), int(16 * figure.get_figwidth()))
            figure.text(0.01, 0, note, va="top", fontsize=7.5, color=MUTED)
        figure.savefig(
            buffer := io.BytesIO(),
            format=file_format,
            dpi=240,
            bbox_inches="tight" if data_note else None,
            metadata={"Title": replace_unprintable(drawable.caption), "Date": None}
            if file_format == "svg"
            else None,
        )
    return buffer.getvalue()
