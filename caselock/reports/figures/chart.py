"""Line, step and point charts, with the legend below the axes."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter
from matplotlib.transforms import blended_transform_factory

from caselock.reports.figures.axes import create_axes
from caselock.reports.figures.style import MUTED, RED, SMALL_FONT, WIDTH, LineStyle, cycle_line_styles
from caselock.reports.formats import shorten_label
from caselock.reports.page import Chart, Series

PlottedSeries = Sequence[tuple[Series, Line2D]]
_GUIDES: dict[str, LineStyle] = {"reference": (MUTED, (4, 2)), "target": (RED, (4, 2))}
_LEFT_MARGIN_PT, _ROW_HEIGHT_PT, _MAX_LABEL_LENGTH = 50, 12, 48


def draw_chart(chart: Chart) -> Figure:
    """Draw `chart` as a Matplotlib figure."""
    labels = [shorten_label(series.label, _MAX_LABEL_LENGTH) for series in chart.series if series.label]
    columns = max((WIDTH - _LEFT_MARGIN_PT) // (28 + 5 * max(map(len, labels), default=0)), 1)
    legend_rows, at_risk_rows = (
        -(-len(labels) // columns),
        sum(bool(series.at_risk) for series in chart.series),
    )
    footer_height_pt = _ROW_HEIGHT_PT * (legend_rows + at_risk_rows + bool(at_risk_rows)) + 4
    figure, axes = create_axes(3.2, footer_height_pt / 72)

    plotted = plot_chart(axes, chart)
    max_tick_length = max(map(len, axes.yaxis.get_major_formatter().format_ticks(list(axes.get_yticks()))))
    figure.subplots_adjust(left=min(max(_LEFT_MARGIN_PT, 20 + 6 * max_tick_length) / WIDTH, 0.5))
    if labels:
        figure.legend(
            [line for series, line in plotted if series.label],
            labels,
            loc="upper left",
            bbox_to_anchor=(_LEFT_MARGIN_PT / WIDTH, footer_height_pt / 72 / figure.get_figheight()),
            ncols=columns,
            borderpad=0,
            borderaxespad=0,
            labelspacing=0.35,
            columnspacing=0.8,
            handletextpad=0.4,
        )
    if at_risk_rows:
        _add_numbers_at_risk(figure, axes, [pair for pair in plotted if pair[0].at_risk])
    return figure


def plot_chart(axes: Axes, chart: Chart) -> PlottedSeries:
    """Draw the series and axis labels of `chart` on `axes`, and return each series with its line."""
    line_styles = cycle_line_styles()
    plotted = [
        (series, _plot_series(axes, series, _GUIDES.get(series.style) or next(line_styles)))
        for series in chart.series
    ]
    axes.set(xlabel=shorten_label(chart.x_label, _MAX_LABEL_LENGTH), ylabel=shorten_label(chart.y_label, 30))
    for limits, set_limits in ((chart.x_range, axes.set_xlim), (chart.y_range, axes.set_ylim)):
        if limits and (margin := 0.025 * (limits[1] - limits[0])):
            set_limits(limits[0] - margin, limits[1] + margin)
    if chart.x_ticks:
        axes.set_xticks(chart.x_ticks, [f"{tick:g}" for tick in chart.x_ticks])
    axes.ticklabel_format(axis="y", style="plain")
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        if name in chart.percent:
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return plotted


def _plot_series(axes: Axes, series: Series, line_style: LineStyle) -> Line2D:
    colour, dashes = line_style
    steps, points = series.style == "steps", series.style == "points"
    x, lower, upper = series.x, series.lower, series.upper
    if lower and points:
        axes.vlines(x, lower, upper, color=colour, linewidth=0.7)
    elif lower:
        axes.fill_between(
            x, lower, upper, step="post" if steps else None, color=colour, alpha=0.14, linewidth=0
        )
    if series.ticks:
        tick_x, tick_y = zip(*series.ticks, strict=True)
        axes.plot(tick_x, tick_y, "|", color=colour, markersize=4, markeredgewidth=0.5)
    [line] = axes.plot(
        x,
        series.y,
        color=colour,
        linestyle=(0, dashes),
        linewidth=1 if series.style in _GUIDES else 1.6,
        drawstyle="steps-post" if steps else "default",
        marker="o" if points or series.marked else "",
        markevery=None if points else [],  # a marked curve's legend entry still gets a marker
        markersize=5.6,
        markeredgecolor="white",
    )
    for point in series.marked:
        axes.plot(*point, "o", color=colour, markersize=8, markeredgecolor="white", zorder=3)
    return line


def _add_numbers_at_risk(figure: Figure, axes: Axes, plotted: PlottedSeries) -> None:
    """Add a row of counts for each curve below the legend, labelled with a sample of its line."""
    heading, *heights = (_ROW_HEIGHT_PT * np.arange(len(plotted), -1, -1) + 6) / (72 * figure.get_figheight())
    figure.text(0, heading, "Number at risk", color=MUTED, fontsize=SMALL_FONT, va="center")
    footer_transform = blended_transform_factory(axes.transData, figure.transFigure)
    for (series, line), y in zip(plotted, heights, strict=True):
        figure.add_artist(sample := Line2D([0, 0.05], [y, y]))
        sample.update_from(line)
        sample.set(transform=figure.transFigure, clip_on=False)
        for time, number in series.at_risk:
            figure.text(
                time,
                y,
                f"{number:,}",
                transform=footer_transform,
                fontsize=SMALL_FONT,
                ha="center",
                va="center",
            )
