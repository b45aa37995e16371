"""The charts and the table of a timeline, for the monitoring report, the audit report and the dashboard."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

from caselock.reports.figures.style import BLUE, GREEN, INK, MUTED, RED, LineStyle, cycle_line_styles
from caselock.reports.figures.time_chart import TimeChart, TimeLine, TimeMark, TimeValue
from caselock.reports.formats import (
    format_count,
    format_evidence,
    format_percent,
    format_score,
    format_target,
    shorten_label,
)
from caselock.reports.harm import capitalize_clause, name_stratum
from caselock.reports.names import ZONES
from caselock.reports.page import Cell, Table, format_proportion_cell
from caselock.schemas.safety import ActingZone
from caselock.schemas.timeline import Timeline, TimePoint, TimeSeries

_MAX_LINES = 5
_MARK_COLOURS = {"lock": INK, "suspension": RED, "resumption": GREEN, "mode": MUTED}
_RATES = {
    "npv": ("NPV", "Ruled-out cases that were negative"),
    "sensitivity": ("Sensitivity", "Positive cases that were not ruled out"),
    "specificity": ("Specificity", "Negative cases that were ruled out"),
    "ppv": ("PPV", "Ruled-in cases that were positive"),
    "coverage": ("Coverage", "Cases that were ruled out"),
    "workload": ("Workload", "Cases that a person reads"),
}


@dataclass(frozen=True)
class TimelineView:
    """A timeline by the values of `column`, or for all cases if that is None.

    Attributes:
        legend: The label and style of each line.
        undrawn_count: The number of further strata, which only `table` has.
    """

    column: str | None
    charts: Sequence[TimeChart]
    table: Table
    legend: Sequence[tuple[str, LineStyle]]
    undrawn_count: int


def list_view_columns(timeline: Timeline) -> list[str]:
    """Return the columns, of site and scanner, by which `timeline` has series."""
    return list(dict.fromkeys(series.stratum.column for series in timeline.series if series.stratum))


def build_view(timeline: Timeline, column: str | None = None) -> TimelineView:
    """Return the charts and table of `timeline` by `column`, or for all cases.

    Of many strata, those whose evidence of harm has reached its limit are drawn, and then the largest.
    """
    series = [s for s in timeline.series if (s.stratum and s.stratum.column) == column]
    harmful = [s for s in series if any(p.evidence >= timeline.evidence_needed for p in s.evidence)]
    chosen = [*harmful, *(s for s in series if s not in harmful)][:_MAX_LINES]
    styled = list(
        zip(sorted(chosen, key=_get_label), cycle_line_styles() if column else [(BLUE, ())], strict=False)
    )
    return TimelineView(
        column=column,
        charts=list(_build_charts(timeline, styled)),
        table=_build_table(timeline, series, column),
        legend=[(_name_series(drawn), style) for drawn, style in styled if column],
        undrawn_count=len(series) - len(chosen),
    )


def find_harmful_column(timeline: Timeline) -> str | None:
    """Return the column of the stratum with the most evidence of harm, if that has reached its limit."""
    peaks = {
        point.evidence: series.stratum.column
        for series in timeline.series
        for point in series.evidence
        if series.stratum and point.evidence >= timeline.evidence_needed
    }
    return peaks[max(peaks)] if peaks else None


def build_overview(timeline: Timeline) -> TimelineView:
    """Return the first three charts of `timeline`, by `find_harmful_column`."""
    view = build_view(timeline, find_harmful_column(timeline))
    # Specificity has its key figure above the charts, and must not displace the evidence of harm.
    return replace(
        view, charts=[chart for chart in view.charts if chart.title != _RATES["specificity"][0]][:3]
    )


def format_period(start: date, end: date) -> str:
    """Return the days from `start` until just before `end`: "Mar 2026", or "2 Mar to 8 Mar 2026"."""
    last = end - timedelta(1)
    if start.day == end.day == 1:
        first_text, last_text = f"{start:%b}", f"{last:%b}"
    else:
        first_text, last_text = f"{start.day} {start:%b}", f"{last.day} {last:%b}"
    if start.year != last.year:
        first_text += f" {start.year}"
    return " to ".join(dict.fromkeys([first_text, last_text])) + f" {last.year}"


def _get_label(series: TimeSeries) -> str:
    return shorten_label(series.stratum.name, 40) if series.stratum else ""


def _name_series(series: TimeSeries) -> str:
    stratum = series.stratum
    return capitalize_clause(name_stratum(stratum.column, stratum.name, [stratum])) if stratum else ""


def _list_rates(timeline: Timeline) -> list[str]:
    """A rate is shown if the current lock has its zone, or an earlier one had."""
    points = timeline.series[0].points
    rules_out = "npv" in timeline.targets or any(point.ruled_out for point in points)
    rules_in = "ppv" in timeline.targets or any(point.ppv for point in points)
    return [*["npv", "sensitivity", "specificity"] * rules_out, "coverage", "workload", *["ppv"] * rules_in]


def _build_charts(timeline: Timeline, styled: Sequence[tuple[TimeSeries, LineStyle]]) -> Iterator[TimeChart]:
    zone = ZoneInfo(timeline.time_zone)
    marks = [
        TimeMark(
            number,
            marker.position.astimezone(zone).replace(tzinfo=None),
            _MARK_COLOURS[marker.kind],
            f"{number}. {marker.description}",
        )
        for number, marker in enumerate(timeline.markers, 1)
    ]

    def build_chart(
        names: tuple[str, str],
        scale: Literal["high", "fraction", "count", "log"],
        list_values: Callable[[TimeSeries], Iterable[tuple[object, TimeValue]]],
        limit: float | None = None,
        limit_label: str = "",
    ) -> TimeChart:
        lines = [TimeLine(_get_label(s), style, _split_segments(list_values(s))) for s, style in styled]
        return TimeChart(*names, scale, timeline.start, timeline.end, lines, marks, limit, limit_label)

    def build_evidence_chart(acting_zone: ActingZone) -> TimeChart:
        needed = timeline.evidence_needed
        return build_chart(
            ("Evidence of harm", f"{ZONES[acting_zone]}: it rises with each error"),
            "log",
            lambda series: _list_evidence(series, acting_zone, needed),
            needed,
            f"Limit {format_score(needed)}",
        )

    for rate in _list_rates(timeline):
        target = timeline.targets.get(rate)
        yield build_chart(
            _RATES[rate],
            "fraction" if rate in ("specificity", "coverage", "workload") else "high",
            lambda series, rate=rate: _list_rate_values(series, rate),  # type: ignore[misc]
            target,
            "" if target is None else f"Limit {format_target(round(target, 3))}",
        )
        if rate == "specificity":
            yield build_evidence_chart("rule_out")
            yield build_chart(
                ("Missed positives", "Ruled out, and then found positive"), "count", _list_misses
            )
        elif rate == "ppv":
            yield build_evidence_chart("rule_in")


def _split_segments(values: Iterable[tuple[object, TimeValue]]) -> list[list[TimeValue]]:
    segments: dict[object, list[TimeValue]] = {}
    for key, value in values:
        segments.setdefault(key, []).append(value)
    return list(segments.values())


def _describe_value(series: TimeSeries, start: date, end: date, text: str) -> str:
    return ", ".join(filter(None, [_get_label(series), format_period(start, end)])) + f": {text}"


def _list_rate_values(series: TimeSeries, rate: str) -> Iterator[tuple[str, TimeValue]]:
    for point in series.points:
        if value := getattr(point, rate):
            tooltip = _describe_value(
                series, point.start, point.end, ", ".join(format_proportion_cell(value))
            )
            limits = (None, None) if series.stratum else (value.lower, value.upper)
            yield point.lock_id, TimeValue(point.start, point.end, value.estimate, tooltip, *limits)


def _list_misses(series: TimeSeries) -> Iterator[tuple[str, TimeValue]]:
    for point in series.points:
        tooltip = _describe_value(series, point.start, point.end, format_count(point.missed_positives))
        yield point.lock_id, TimeValue(point.start, point.end, point.missed_positives, tooltip)


def _list_evidence(series: TimeSeries, zone: ActingZone, needed: float) -> Iterator[tuple[int, TimeValue]]:
    for point in series.evidence:
        if point.zone == zone:
            tooltip = _describe_value(series, point.start, point.end, format_evidence(point.evidence))
            is_alarming = point.evidence >= needed and not series.stratum
            yield (
                point.since_event,
                TimeValue(point.start, point.end, point.evidence, tooltip, is_alarming=is_alarming),
            )


def _build_table(timeline: Timeline, all_series: Sequence[TimeSeries], column: str | None) -> Table:
    rates = _list_rates(timeline)
    has_several_locks = len({point.lock_id for series in all_series for point in series.points}) > 1

    def build_row(series: TimeSeries, point: TimePoint) -> list[Cell]:
        period = format_period(point.start, point.end)
        evidence = [p.evidence for p in series.evidence if point.start <= p.start < point.end]
        return [
            *([series.stratum.name] if series.stratum else []),
            (period, f"lock {point.lock_id[:12]}") if has_several_locks else period,
            *map(format_count, (point.cases, point.pending, point.missed_positives)),
            *(_format_rate(point, rate) for rate in rates),
            format_evidence(max(evidence)) if evidence else "n/a",
        ]

    labels = [*([column.capitalize()] if column else []), "Accessioned"]
    return Table(
        [*labels, "Cases", "Pending", "Missed", *(_RATES[rate][0] for rate in rates), "Evidence of harm"],
        [
            build_row(series, point)
            for series in sorted(all_series, key=_get_label)
            for point in series.points
        ],
        len(labels),
    )


def _format_rate(point: TimePoint, rate: str) -> Cell:
    value = getattr(point, rate)
    if value and rate in ("coverage", "workload"):
        return format_percent(value.estimate), format_count(value.count, "case")
    return format_proportion_cell(value)
