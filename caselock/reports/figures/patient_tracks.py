"""Figures with a column for each patient: the oncoprint, and exposures to mutational signatures."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from caselock.reports.figures.style import BLUE, GREEN, INK, MUTED, ORANGE, PINK, RULE
from caselock.reports.formats import shorten_label
from caselock.schemas.discovery_figures import DrawnPatients, Exposures, Oncoprint

_WIDTH_INCHES, _LEFT, _TRACK_WIDTH = 9.2, 0.11, 0.76
_ROW_INCHES, _LEGEND_ROW_INCHES, _LEGEND_COLUMNS = 0.17, 0.2, 5
_COLOURS = (
    BLUE,
    ORANGE,
    GREEN,
    PINK,
    "#e6b422",
    "#4a3b5c",
    "#56b4e9",
    "#8c6d31",
    "#7b4fa3",
    "#9ccb3b",
    "#8b1a1a",
)
_SUBTYPE_COLOURS = ("#7b4fa3", "#2a9d8f", "#d9a21b", "#a34f4f", "#4f7ba3", "#7ba34f")
_GREY = "#b4bcc6"


def assign_subtype_colours(subtypes: Sequence[str]) -> dict[str, str]:
    """Return a colour for each distinct member of `subtypes`. Those beyond the sixth are grey."""
    names = sorted(set(subtypes))
    return dict.fromkeys(names, _GREY) | dict(zip(names, _SUBTYPE_COLOURS, strict=False))


class _Tracks:
    """A figure of axes stacked from the top, which share the patients' axis, above rows of legends."""

    def __init__(self, patients: DrawnPatients, tracks_inches: float, legend: Mapping[str, str]) -> None:
        self._patients, self._subtype_colours = patients, assign_subtype_colours(patients.subtypes)
        self._has_subtypes = len(self._subtype_colours) > 1
        subtype_legend = dict(
            list(self._subtype_colours.items())[: len(_SUBTYPE_COLOURS) * self._has_subtypes]
        )
        legends = [legend, {"Responder": INK, "Other": RULE} | subtype_legend]
        legend_inches = [_LEGEND_ROW_INCHES * -(-len(entries) // _LEGEND_COLUMNS) for entries in legends]
        self._height = tracks_inches + _ROW_INCHES * (1 + self._has_subtypes) + sum(legend_inches) + 0.6
        self._top = self._height - 0.1
        self.figure = Figure(figsize=(_WIDTH_INCHES, self._height))
        for entries, top in zip(legends, (sum(legend_inches) + 0.15, legend_inches[1] + 0.1), strict=True):
            self.figure.legend(
                [Patch(facecolor=colour, edgecolor=MUTED, linewidth=0.3) for colour in entries.values()],
                [shorten_label(label, 24) for label in entries],
                loc="upper left",
                bbox_to_anchor=(_LEFT - 0.01, top / self._height),
                ncols=_LEGEND_COLUMNS,
                fontsize=8,
                labelspacing=0.3,
            )

    def add_track(self, height_inches: float, labels: Sequence[str] = ()) -> Axes:
        """Add axes below the previous ones. With `labels` they have a row for each, and no scale."""
        self._top -= height_inches
        axes = self.figure.add_axes(
            (_LEFT, self._top / self._height, _TRACK_WIDTH, height_inches / self._height)
        )
        self._top -= 0.06 if labels else 0.12
        axes.set(xlim=(0, len(self._patients.responded)), xticks=[])
        axes.tick_params(labelsize=7.5)
        if labels:
            axes.set(ylim=(len(labels), 0))
            axes.set_axis_off()
        for row, label in enumerate(labels):
            _add_row_text(axes, -0.008, row, shorten_label(label, 14))
        return axes

    def add_patient_labels(self) -> None:
        """Add the rows that show each patient's response and subtype."""
        rows = {"Response": [INK if value else RULE for value in self._patients.responded]}
        if self._has_subtypes:
            rows["Subtype"] = [self._subtype_colours[name] for name in self._patients.subtypes]
        _draw_cells(self.add_track(_ROW_INCHES * len(rows), list(rows)), list(rows.values()))


def draw_oncoprint(data: Oncoprint) -> Figure:
    """Draw the mutations of `data` by gene and patient, with each gene's frequency by response."""
    colours: dict[int | None, str] = {0: "#eef0f3", None: "#ffffff"} | dict(enumerate(_COLOURS, 1))
    codes = {code for row in data.values for code in row}
    legend = {name: colours[code] for code, name in enumerate(data.classes, 1) if code in codes}
    legend |= {"Not sequenced": colours[None]} if None in codes else {}
    tracks = _Tracks(data, 0.8 + _ROW_INCHES * len(data.genes), legend)
    burden = tracks.add_track(0.7)
    _draw_bars(burden, np.arange(len(data.responded)), 0, data.mutated_genes, MUTED)
    burden.set_ylim(0, max(data.mutated_genes) or 1)
    burden.set_ylabel("Mutated\ngenes", fontsize=8)
    burden.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    tracks.add_patient_labels()
    cells = tracks.add_track(_ROW_INCHES * len(data.genes), [gene.gene for gene in data.genes])
    _draw_cells(cells, [[colours[code] for code in row] for row in data.values])
    cells.axvline(sum(data.responded), color=INK, linewidth=0.8)
    frequencies = [
        [
            f"{mutated / total:.0%}" if total else "n/a"
            for mutated, total in (
                (gene.mutated_responders, gene.responders),
                (gene.mutated_others, gene.others),
            )
        ]
        for gene in data.genes
    ]
    for row, texts in enumerate([["Responders", "Others"], *frequencies], -1):
        for x, text in zip((1.095, 1.16), texts, strict=True):
            _add_row_text(cells, x, row, text)
    return tracks.figure


def draw_exposures(data: Exposures) -> Figure:
    """Draw each patient's substitutions by signature as counts and as fractions. Rare ones are merged."""
    ranked = np.argsort([-row.mean_fraction for row in data.signatures], kind="stable")
    named, merged = np.sort(ranked[: len(_COLOURS)]), ranked[len(_COLOURS) :]
    legend = {
        data.signatures[index].signature: colour for index, colour in zip(named, _COLOURS, strict=False)
    }
    values = np.array(data.values)
    counts = values[:, named]
    if merged.size:
        legend[f"{merged.size} other signatures"] = _GREY
        counts = np.column_stack([counts, values[:, merged].sum(1)])
    tracks = _Tracks(data, 3.1, legend)
    fractions = counts / counts.sum(1, keepdims=True).clip(1e-12)
    for heights, label, inches in ((counts, "Substitutions", 1.3), (fractions, "Fraction", 1.6)):
        axes, tops = tracks.add_track(inches), heights.cumsum(1)
        for top, height, colour in zip(tops.T, heights.T, legend.values(), strict=True):
            columns = np.flatnonzero(height)
            _draw_bars(axes, columns, (top - height)[columns], top[columns], colour)
        axes.set_ylim(0, tops.max() or 1)
        axes.set_ylabel(label, fontsize=8)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    tracks.add_patient_labels()
    return tracks.figure


def _add_row_text(axes: Axes, x: float, row: int, text: str) -> None:
    axes.text(x, row + 0.5, text, transform=axes.get_yaxis_transform(), ha="right", va="center", fontsize=7.5)


def _draw_cells(axes: Axes, colours: Sequence[Sequence[str]]) -> None:
    cells = np.array(colours)
    for colour in np.unique(cells):
        rows, columns = np.nonzero(cells == colour)
        _draw_bars(axes, columns, rows + 0.07, rows + 0.93, str(colour))


def _draw_bars(axes: Axes, columns: ArrayLike, bottom: ArrayLike, top: ArrayLike, colour: str) -> None:
    """Draw a rectangle in each of `columns`, as one path to keep the page small."""
    left, bottom, top = np.broadcast_arrays(np.add(columns, 0.06), bottom, top)
    right = left + 0.88
    corners = np.array([[left, bottom], [right, bottom], [right, top], [left, top]]).transpose(2, 0, 1)
    axes.add_artist(PathPatch(Path.make_compound_path_from_polys(corners), color=colour, linewidth=0))
