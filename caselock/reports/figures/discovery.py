"""Volcano plots and clustered heatmaps."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path
from scipy.cluster.hierarchy import dendrogram, linkage

from caselock.reports.figures.axes import create_axes
from caselock.reports.figures.style import BLUE, INK, MUTED, RED, RULE
from caselock.reports.formats import shorten_label
from caselock.schemas.discovery import Heatmap, LayerDifferences
from caselock.stats.arrays import Floats, Ints

_MAX_LABELS, _MAX_POINTS = 8, 1500
_SHADES, _Z_LIMIT = 15, 2.5
_GREY = "#b4bcc6"


def draw_volcano(layer: LayerDifferences) -> Figure:
    """Draw each feature's effect against its p-value in `layer`, colouring the discoveries."""
    figure, axes = create_axes()
    rows = layer.strongest
    x, p_values = np.array([*((row.effect, row.p_value) for row in rows), *layer.background]).T
    y, is_discovery = -np.log10(p_values.clip(1e-300)), np.arange(x.size) < layer.discoveries
    axes.plot(x[~is_discovery], y[~is_discovery], "o", color=_GREY, markersize=2.5, markeredgewidth=0)
    is_plotted = is_discovery & (np.arange(x.size) % -(-max(layer.discoveries, 1) // _MAX_POINTS) == 0)
    for side, colour in ((x > 0, RED), (x <= 0, BLUE)):
        axes.plot(
            x[is_plotted & side], y[is_plotted & side], "o", color=colour, markersize=3.5, markeredgewidth=0
        )
    ringed = [index for index, row in enumerate(rows[:_MAX_POINTS]) if row.in_network]
    axes.plot(x[ringed], y[ringed], "o", color=INK, fillstyle="none", markersize=4.5, markeredgewidth=0.6)

    x_limit, y_limit = 1.35 * np.abs(x).max() or 1, max(1.1 * y.max(), 2)
    axes.set(xlim=(-x_limit, x_limit), ylim=(0, y_limit), ylabel="\u2212log10 p")
    axes.set_xlabel(f"{layer.effect[0].upper()}{layer.effect[1:]}, responders against others")
    label_positions: list[tuple[bool, float]] = []
    for row, label_x, label_y in zip(rows[:_MAX_LABELS], x, y, strict=False):
        if all(
            side != (label_x > 0) or abs(label_y - height) > 0.045 * y_limit
            for side, height in label_positions
        ):
            label_positions.append((label_x > 0, label_y))
            axes.annotate(
                shorten_label(row.feature.partition("@")[0], 14),
                (label_x, label_y),
                (4 if label_x > 0 else -4, 0),
                textcoords="offset points",
                ha="left" if label_x > 0 else "right",
                va="center",
                fontsize=7.5,
            )
    return figure


def draw_heatmap(data: Heatmap) -> Figure:
    """Draw the z-scores of `data`, with patients and features ordered by hierarchical clustering."""
    scores = np.array(data.values, np.float64)
    height = 1.35 + 0.15 * len(scores)
    figure = Figure(figsize=(9.2, height))
    bottom, cells_height = 0.5 / height, 0.15 * len(scores) / height
    cells = figure.add_axes((0.08, bottom, 0.62, cells_height))
    band = figure.add_axes((0.08, bottom + cells_height + 0.04 / height, 0.62, 0.14 / height))
    rows = _draw_dendrogram(
        figure.add_axes((0.005, bottom, 0.07, cells_height)), np.nan_to_num(scores), upright=False
    )
    above = figure.add_axes((0.08, bottom + cells_height + 0.2 / height, 0.62, 0.6 / height))
    columns = _draw_dendrogram(above, np.nan_to_num(scores).T, upright=True)

    palette = colormaps["RdBu_r"].resampled(_SHADES)
    shades = np.floor((scores[rows][:, columns] / _Z_LIMIT + 1) / 2 * _SHADES).clip(0, _SHADES - 1)
    _fill_cells(cells, np.nan_to_num(shades, nan=_SHADES), [*map(palette, range(_SHADES)), _GREY])
    _fill_cells(band, np.array([data.responded], np.float64)[:, columns], [RULE, INK])
    for position, row in enumerate(rows):
        name = data.features[row]
        gene, mark, rest = name.partition("@")
        label = gene + "".join(rest.rpartition(" (")[1:]) if mark and " (" in rest else gene
        cells.text(columns.size * 1.01, position + 0.5, shorten_label(label, 46), va="center", fontsize=7.5)
    key = figure.add_axes((0.08, 0.28 / height, 0.16, 0.1 / height))
    figure.colorbar(ScalarMappable(Normalize(-_Z_LIMIT, _Z_LIMIT), palette), key, orientation="horizontal")
    key.tick_params(labelsize=7.5)
    key.text(1.05, 0.5, "z-score", transform=key.transAxes, va="center", fontsize=8)
    named = {"Responder": INK, "Other": RULE} | ({"Not measured": _GREY} if np.isnan(scores).any() else {})
    handles = [Patch(color=colour, label=label) for label, colour in named.items()]
    figure.legend(handles=handles, loc=(0.34, 0.2 / height), ncols=3, fontsize=8)
    return figure


def _draw_dendrogram(axes: Axes, points: Floats, upright: bool) -> Ints:
    """Draw Ward's clustering of `points` by Pearson's distance, and return the order of the leaves."""
    centred = points - points.mean(1, keepdims=True)
    # Between unit vectors, the squared distance is 2 (1 - r).
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-9)
    tree = dendrogram(linkage(unit, "ward"), no_plot=True)
    positions, heights = np.array(tree["icoord"]) / 10, np.array(tree["dcoord"])
    lines = np.stack([positions, heights] if upright else [-heights, positions], axis=-1)
    axes.add_collection(LineCollection(list(lines), colors=MUTED, linewidths=0.7))
    span, depth = (0, len(points)), 1.03 * heights.max() or 1
    axes.set(xlim=span if upright else (-depth, 0), ylim=(0, depth) if upright else span)
    axes.set_axis_off()
    return np.array(tree["leaves"])


def _fill_cells(axes: Axes, shades: Floats, colours: list[object]) -> None:
    """Draw one path for each colour, because a shape for each cell would make the page ten times as large."""
    square = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    for shade, colour in enumerate(colours):
        if (corners := np.argwhere(shades.transpose() == shade)).size:
            path = Path.make_compound_path_from_polys(corners[:, None] + square)
            axes.add_artist(PathPatch(path, color=colour, linewidth=0.2))
    axes.set(xlim=(0, shades.shape[1]), ylim=(0, shades.shape[0]))
    axes.set_axis_off()
