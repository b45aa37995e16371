"""Figures across the subtypes: the map of patients, box plots of a feature, and the pathways' dot plot."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from caselock.reports.figures.axes import create_axes
from caselock.reports.figures.patient_tracks import assign_subtype_colours
from caselock.reports.figures.style import BLUE, INK, MUTED, RED
from caselock.reports.formats import format_p_clause, shorten_label
from caselock.schemas.discovery_figures import Embedding, FeatureDistribution
from caselock.stats.arrays import Floats

PathwayDot = tuple[str, str, float, float, bool]
"""A pathway, its column's label, its p-value, its direction or 0, and whether it is a discovery."""
_MAX_LEGEND_SUBTYPES, _MAX_BOX_SUBTYPES, _MAX_LOG_P = 6, 6, 4
_GOLDEN_RATIO = 0.618


def draw_embedding(data: Embedding) -> Figure:
    """Draw the patients of `data`, coloured by subtype. A responder's point is filled."""
    colours = assign_subtype_colours(data.subtypes)
    named = list(colours)[: _MAX_LEGEND_SUBTYPES * (len(colours) > 1)]
    figure, axes = create_axes(3.9, 0.2 * -(-(len(named) + 2) // 3))
    points, responded, subtypes = np.array(data.points), np.array(data.responded), np.array(data.subtypes)
    size = 5 if len(points) < 500 else 2.5
    for subtype, colour in colours.items():
        for is_responder in (False, True):
            x, y = points[(subtypes == subtype) & (responded == is_responder)].T
            axes.plot(x, y, "o", color=colour, fillstyle="full" if is_responder else "none", markersize=size)
    axes.set(xlabel="t-SNE 1", ylabel="t-SNE 2")
    handles = [_build_marker(shorten_label(name, 16), colours[name], "s") for name in named]
    handles += [_build_marker("Responder", INK), _build_marker("Other", INK, is_filled=False)]
    figure.legend(handles=handles, loc="lower center", ncols=3, handletextpad=0, labelspacing=0.3)
    return figure


def draw_distribution(data: FeatureDistribution) -> Figure:
    """Draw a box and the points of `data` for the responders and for the others of each subtype."""
    figure, axes = create_axes(3.1, 0.25)
    groups = data.groups[:_MAX_BOX_SUBTYPES]
    for index, group in enumerate(groups):
        for position, values, colour in (
            (index - 0.2, group.responders, RED),
            (index + 0.2, group.others, BLUE),
        ):
            axes.boxplot(
                values, positions=[position], widths=0.32, showfliers=False, medianprops={"color": INK}
            )
            offsets = np.arange(len(values)) * _GOLDEN_RATIO % 1 - 0.5
            axes.plot(position + 0.24 * offsets, values, "o", color=colour, markersize=3, markeredgewidth=0)
    labels = [
        f"{shorten_label(group.subtype, 50 // len(groups))}\n{format_p_clause(group.p_value)}"
        for group in groups
    ]
    axes.set_xticks(range(len(groups)), labels, fontsize=8)
    axes.set(xlim=(-0.6, len(groups) - 0.4), ylabel=shorten_label(data.feature.partition("@")[0], 34))
    axes.xaxis.grid(False)
    handles = [_build_marker("Responders", RED), _build_marker("Others", BLUE)]
    figure.legend(handles=handles, loc="lower center", ncols=2, handletextpad=0)
    return figure


def draw_pathway_dots(dots: Sequence[PathwayDot]) -> Figure:
    """Draw a grid of `dots` by pathway and column, whose areas grow as their p-values fall."""
    pathways, labels, p_values, directions, discoveries = zip(*dots, strict=True)
    rows, columns = list(dict.fromkeys(pathways)), sorted(set(labels))
    height = 1.25 + 0.2 * len(rows)
    figure = Figure(figsize=(9.2, height))
    axes = figure.add_axes((0.34, 0.5 / height, min(0.64, 0.11 * len(columns)), 0.2 * len(rows) / height))
    axes.scatter(
        list(map(columns.index, labels)),
        list(map(rows.index, pathways)),
        _compute_diameters(p_values) ** 2,
        [RED if direction > 0 else BLUE if direction < 0 else MUTED for direction in directions],
        edgecolors=[INK if is_discovery else "none" for is_discovery in discoveries],
        linewidths=1.6,
    )
    axes.set_yticks(range(len(rows)), [shorten_label(name, 44) for name in rows], fontsize=7.5, color=INK)
    axes.set_xticks(range(len(columns)), columns, fontsize=7.5 if len(columns) <= 7 else 5.5, color=INK)
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(top=False, labeltop=True, labelbottom=False)
    examples = (0.05, 0.01, 0.001)
    handles = [
        _build_marker(f"p = {p_value}", MUTED, size=diameter)
        for p_value, diameter in zip(examples, _compute_diameters(examples), strict=True)
    ]
    handles += [_build_marker("Up in responders", RED), _build_marker("Down", BLUE)]
    figure.legend(handles=handles, loc="lower center", ncols=len(handles), handletextpad=0.1)
    return figure


def _compute_diameters(p_values: Sequence[float]) -> Floats:
    diameters: Floats = 6 * np.sqrt((-np.log10(p_values)).clip(0.05, _MAX_LOG_P))
    return diameters


def _build_marker(
    label: str, colour: str, shape: str = "o", is_filled: bool = True, size: float = 6
) -> Line2D:
    fill = colour if is_filled else "none"
    return Line2D(
        [], [], linestyle="", marker=shape, color=colour, markerfacecolor=fill, markersize=size, label=label
    )
