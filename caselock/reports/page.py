"""The components of a page. Figures are described here, and drawn only when a page is written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from caselock.reports.formats import (
    format_fixed,
    format_interval,
    format_limits,
    format_percent,
    is_reweighted,
)
from caselock.schemas.estimates import Estimate
from caselock.schemas.thresholds import Proportion

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Cell = str | tuple[str, str]
"""Text, or text with a smaller line beneath."""


def format_proportion_cell(value: Proportion | None) -> Cell:
    """Return a cell with the percentage and counts of `value`, above its interval.

    Where weights make the percentage differ from the counts, it is marked, and the counts stand apart.
    """
    if value is None:
        return "n/a"
    percent, counts = format_percent(value.estimate), f"{value.count:,}/{value.total:,}"
    if is_reweighted(value):
        return f"{percent} (weighted)", f"{format_interval(value)}; unweighted {counts}"
    return f"{percent} ({counts})", format_interval(value)


def format_estimate_cell(value: Estimate | None, digits: int = 3) -> Cell:
    """Return a cell with `value` to `digits` decimal places, above its interval."""
    return "" if value is None else (format_fixed(value.estimate, digits), format_limits(value, digits))


@dataclass(frozen=True)
class Series:
    """One curve or set of points. `at_risk` holds (time, count) pairs, and `ticks` censoring points."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    style: Literal["line", "steps", "points", "reference", "target"] = "line"
    lower: Sequence[float] = ()
    upper: Sequence[float] = ()
    """With `lower`, drawn as error bars on points, and otherwise as a band."""
    at_risk: Sequence[tuple[float, int]] = ()
    ticks: Sequence[tuple[float, float]] = ()
    marked: Sequence[tuple[float, float]] = ()


@dataclass(frozen=True)
class Chart:
    """Series on two axes. `name` is used in the SVG file's name, and a range of None is automatic."""

    name: str
    caption: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    x_range: tuple[float, float] | None = (0, 1)
    y_range: tuple[float, float] | None = (0, 1)
    percent: Literal["", "y", "xy"] = ""
    """The axes that are labelled in percent."""
    x_ticks: Sequence[float] = ()
    """The default is round numbers."""


@dataclass(frozen=True)
class Forest:
    """A forest plot. `ratio` makes the axis logarithmic; `reference` and `margin` are vertical lines."""

    name: str
    caption: str
    axis_label: str
    rows: Sequence[tuple[str, Estimate | None]]
    """A row without an estimate is a heading."""
    reference: float | None = None
    ratio: bool = False
    margin: float | None = None
    digits: int = 3


@dataclass(frozen=True)
class Picture:
    """Any other figure. `draw` imports Matplotlib, so that a command that writes no page need not."""

    name: str
    caption: str
    draw: Callable[[], Figure]


Drawable = Chart | Forest | Picture


@dataclass(frozen=True)
class Table:
    """A table with a header row."""

    head: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    labels: int = 1
    """The number of leading columns that hold text. The others hold numbers, and do not wrap."""


@dataclass(frozen=True)
class Panels:
    """Figures side by side."""

    charts: Sequence[Chart | Picture]


@dataclass(frozen=True)
class Facts:
    """A list of labels, each with its text."""

    lines: Sequence[tuple[str, str]]


Part = str | Table | Panels | Forest | Picture | Facts


@dataclass(frozen=True)
class Page:
    """A report's answer (`headline` and `sentences`), its evidence (`sections`) and its `method`."""

    title: str
    headline: str
    """It must quote no cell of the user's data, because it is sent to Prefect."""
    sentences: Sequence[str]
    sections: dict[str, Sequence[Part]]
    """The parts of each section, by title. An empty section is omitted."""
    method: Sequence[str]
    missed: bool = False
    """Whether the headline reports positives that were ruled out."""

    @property
    def figures(self) -> list[Drawable]:
        """Every chart, picture and forest plot in the sections."""
        parts = [part for section in self.sections.values() for part in section]
        charts = [chart for part in parts if isinstance(part, Panels) for chart in part.charts]
        return [*charts, *(part for part in parts if isinstance(part, Forest | Picture))]
