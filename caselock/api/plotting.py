"""A report's figures as pyplot figures, which a notebook displays and a user can restyle."""

import textwrap

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from caselock.errors import CaselockError
from caselock.reports.figures.axes import use_report_style
from caselock.reports.figures.chart import draw_chart, plot_chart
from caselock.reports.figures.forest import ForestScale
from caselock.reports.figures.style import BLUE, FONT, INK, MUTED, RED
from caselock.reports.formats import format_with_interval, replace_unprintable, shorten_label
from caselock.reports.page import Chart, Drawable, Forest, Picture

_FOREST_WIDTH_INCHES, _FOREST_ROW_INCHES = 8, 0.26
_NOTE_FONT_SIZE = 7.5


def plot_figure(drawable: Drawable, axes: Axes | None, data_note: str | None) -> Axes:
    """Draw `drawable` with any `data_note` on `axes`, or else on a new pyplot figure, and return the axes.

    Raises:
        CaselockError: `axes` were given for a picture, which has its own layout.
    """
    if axes is None:
        with use_report_style():
            figure = _draw_figure(drawable)
            if data_note:
                _add_figure_note(figure, data_note)
            figure.draw_without_rendering()  # ticks are created lazily, in the style of that time
        pyplot.figure(figure)
        return figure.axes[0]
    if isinstance(drawable, Picture):
        raise CaselockError("This figure has its own layout.\nCall plot() without ax.")
    with use_report_style():
        if isinstance(drawable, Forest):
            _plot_forest(axes, drawable)
        elif lines := [(line, series.label) for series, line in plot_chart(axes, drawable) if series.label]:
            axes.legend([line for line, _ in lines], [replace_unprintable(label) for _, label in lines])
        if data_note:
            axes.set_title(
                _wrap_note(data_note, axes.bbox.width / axes.figure.dpi),
                loc="left",
                fontsize=_NOTE_FONT_SIZE,
                color=MUTED,
            )
    return axes


def _draw_figure(drawable: Drawable) -> Figure:
    if isinstance(drawable, Chart):
        return draw_chart(drawable)
    if isinstance(drawable, Picture):
        return drawable.draw()
    height = _FOREST_ROW_INCHES * len(drawable.rows) + 0.7
    figure = Figure(figsize=(_FOREST_WIDTH_INCHES, height))
    longest_label = max((len(shorten_label(label, 40)) for label, _ in drawable.rows), default=0)
    left = (0.2 + 0.085 * longest_label) / _FOREST_WIDTH_INCHES
    figure.subplots_adjust(left=left, right=0.74, bottom=0.55 / height, top=1 - 0.15 / height)
    _plot_forest(figure.subplots(), drawable)
    return figure


def _plot_forest(axes: Axes, forest: Forest) -> None:
    scale = ForestScale(forest)
    if forest.ratio:
        axes.set_xscale("log")
    for position, colour, style in ((forest.reference, MUTED, "-"), (forest.margin, RED, ":")):
        if position is not None:
            axes.axvline(position, color=colour, linestyle=style, linewidth=1)
    for row, (_, value) in enumerate(forest.rows):
        if value is None:
            continue
        if value.lower is not None and value.upper is not None:
            axes.plot([value.lower, value.upper], [row, row], color=BLUE, linewidth=1.4)
        if value.estimate is not None:
            axes.plot(value.estimate, row, "o", color=BLUE, markersize=5.6)
        text = format_with_interval(value, forest.digits)
        axes.text(1.03, row, text, transform=axes.get_yaxis_transform(), va="center", fontsize=FONT)
    axes.set_xticks([tick for tick, _ in scale.ticks], [label for _, label in scale.ticks])
    axes.minorticks_off()
    axes.set_yticks(
        range(len(forest.rows)),
        [shorten_label(label, 40) for label, _ in forest.rows],
        color=INK,
        parse_math=False,
    )
    for tick_label, (_, value) in zip(axes.get_yticklabels(), forest.rows, strict=True):
        tick_label.set_fontweight("bold" if value is None else "normal")
    axes.set_ylim(len(forest.rows) - 0.5, -0.5)
    axes.set_xlabel(replace_unprintable(forest.axis_label), parse_math=False)
    axes.grid(visible=False, axis="y")
    axes.tick_params(axis="y", left=False, pad=6)
    axes.spines[["left", "top", "right"]].set_visible(False)


def _add_figure_note(figure: Figure, data_note: str) -> None:
    """Heighten `figure` and write `data_note` above its axes, where an uncropped `savefig` includes it."""
    note = _wrap_note(data_note, figure.get_figwidth())
    note_inches = 0.13 * len(note.splitlines()) + 0.1
    figure.set_figheight(figure.get_figheight() + note_inches)
    boxes = [axes.get_position(original=True) for axes in figure.axes]
    bottom, top = min(box.y0 for box in boxes), max(box.y1 for box in boxes)
    ratio = 1 - note_inches / figure.get_figheight() / (top - bottom)
    for axes, box in zip(figure.axes, boxes, strict=True):
        axes.set_position((box.x0, bottom + (box.y0 - bottom) * ratio, box.width, box.height * ratio))
    figure.text(
        0.01, 1 - 0.05 / figure.get_figheight(), note, va="top", fontsize=_NOTE_FONT_SIZE, color=MUTED
    )


def _wrap_note(data_note: str, width_inches: float) -> str:
    return textwrap.fill(replace_unprintable(data_note), max(int(16 * width_inches), 20))
