"""Matplotlib axes in the report style. Margins are fixed, since a layout engine draws a figure twice."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from caselock.reports.figures.style import FONT, INK, MUTED, RULE, SMALL_FONT, WIDTH


def create_axes(height_inches: float = 3.3, legend_inches: float = 0) -> tuple[Figure, Axes]:
    """Create a figure `height_inches` high with one axes, and `legend_inches` of extra space below."""
    height = height_inches + legend_inches
    figure = Figure(figsize=(WIDTH / 72, height))
    figure.subplots_adjust(
        left=0.15, right=0.95, top=1 - 0.13 / height, bottom=(0.5 + legend_inches) / height
    )
    axes = figure.subplots()
    axes.locator_params(nbins=7, steps=[1, 2, 5, 10])
    return figure, axes


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the reports' Matplotlib settings within the context."""
    with (
        matplotlib.rc_context(
            {
                "svg.fonttype": "none",
                "svg.hashsalt": "caselock",
                "text.parse_math": False,  # labels are users' text
                "text.color": INK,
                "font.size": FONT,
                "font.sans-serif": ["DejaVu Sans"],  # the list is repeated for each label
                "lines.scale_dashes": False,
                "axes.titley": 1,  # or all the ticks are measured again, to place a title
                "axes.labelcolor": INK,
                "axes.edgecolor": MUTED,
                "axes.spines.top": False,
                "axes.spines.right": False,
                "axes.formatter.useoffset": False,
                "axes.grid": True,
                "axes.axisbelow": True,
                "grid.color": RULE,
                "xtick.color": MUTED,
                "ytick.color": MUTED,
                "xtick.bottom": False,
                "ytick.left": False,
                "xtick.major.pad": 1,
                "ytick.major.pad": 0,
                "legend.frameon": False,
                "legend.fontsize": SMALL_FONT,
            }
        ),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the reader's fonts draw the text
        yield
