"""The Kaplan-Meier and cumulative incidence curves of the survival report, with their tables."""

import math
from collections.abc import Iterator, Sequence

from caselock.reports.formats import format_count, format_p_clause, format_percent
from caselock.reports.page import Cell, Chart, Panels, Part, Series, Table
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.association import ChiSquare
from caselock.schemas.evidence.survival import (
    CompetingRisks,
    IncidenceCurve,
    IncidenceGroup,
    Survival,
    SurvivalGroup,
)

_MAX_BANDS = 3
_SURVIVAL_LABEL = "Share without the event"


def format_time_point(result: Survival, time: float) -> str:
    """Return `time` in the unit of the axis if it is a whole number of those, and otherwise as given."""
    count, unit = time / result.time_axis.unit_length, result.time_axis.unit
    if not math.isclose(count, round(count), rel_tol=3e-4):
        count, unit = time, result.time_unit
    else:
        count = round(count)
    if not unit:
        return f"time {count:,g}"
    return f"{count:,g} {unit.removesuffix('s') if count == 1 else unit}"


def format_duration(result: Survival, time: float) -> str:
    """Return `time` with its unit, followed by its value in the unit of the axis if that differs."""
    axis = result.time_axis
    converted = f" ({time / axis.unit_length:.1f} {axis.unit})" if axis.unit_length != 1 else ""
    return f"{time:,g} {result.time_unit or ''}".strip() + converted


def format_probability(value: Estimate) -> str:
    """Return "37.3% (95% CI 35.5% to 39.1%)" for `value`."""
    percent, interval = _format_probability_cell(value)
    return f"{percent} (95% CI {interval})" if interval else percent


def build_curves_section(result: Survival) -> Iterator[Part]:
    """Yield the Kaplan-Meier curves of `result`, and the table of survival at each landmark."""
    label = "Share without either event" if result.competing_risks else _SURVIVAL_LABEL
    charts = []
    for number, grouping in enumerate(result.kaplan_meier[:-1] or result.kaplan_meier, 1):
        series = [
            _build_series(
                result,
                "" if grouping.by == "all" else group.name,
                (group.curve.time, group.curve.survival, group.curve.lower, group.curve.upper),
                len(grouping.groups),
                group.at_risk,
                list(zip(group.censored.time, group.censored.survival, strict=True)),
            )
            for group in grouping.groups
        ]
        caption = "Kaplan-Meier curve."
        if grouping.log_rank:
            caption = f"Kaplan-Meier curves by {grouping.by}.{_format_test('Log-rank', grouping.log_rank)}"
        charts.append(_build_chart(result, _number_name("kaplan-meier", number), caption, label, series))
    if result.risk_groups and (adjusted := result.risk_groups.adjusted_curves):
        series = [
            _build_series(result, name, (c.time, c.survival, (), ()), 2) for name, c in adjusted.items()
        ]
        caption = "Curves by risk group, adjusted for the covariates."
        charts.insert(1, _build_chart(result, "adjusted", caption, label, series))
    yield Panels(charts)
    rows: list[list[Cell]] = [
        [
            *_build_group_cells(grouping.by, group),
            _format_median_cell(result, group.median_survival),
            *(_format_probability_cell(landmark.survival) for landmark in group.landmarks if landmark.time),
        ]
        for grouping in result.kaplan_meier
        for group in grouping.groups
    ]
    yield Table(["Group", "Events", "Median", *_list_landmark_headers(result)], rows)
    if result.median_follow_up is not None:
        yield (
            f"The median follow-up is {format_duration(result, result.median_follow_up)}, by reverse "
            "Kaplan-Meier."
        )


def build_incidence_section(result: Survival, risks: CompetingRisks) -> Iterator[Part]:
    """Yield the cumulative incidence curves of `risks`, and the tables of the incidence at each landmark."""

    def build_series(label: str, curve: IncidenceCurve, group_count: int, at_risk: Sequence[int]) -> Series:
        return _build_series(
            result, label, (curve.time, curve.incidence, curve.lower, curve.upper), group_count, at_risk
        )

    *groupings, overall = risks.cumulative_incidence
    [everyone] = overall.groups
    figures = {
        "cumulative-incidence": (
            "Cumulative incidence in all patients.",
            [
                build_series("Event", everyone.curve, 2, everyone.at_risk),
                build_series("Competing event", everyone.competing_curve, 2, ()),
            ],
        )
    }
    for number, grouping in enumerate(groupings, 1):
        group_count = len(grouping.groups)
        figures[f"cumulative-incidence-{number + 1}"] = (
            f"The event, by {grouping.by}.{_format_test("Gray's", grouping.gray_test)}",
            [build_series(group.name, group.curve, group_count, group.at_risk) for group in grouping.groups],
        )
        figures[_number_name("competing-incidence", number)] = (
            f"The competing event, by {grouping.by}.{_format_test("Gray's", grouping.competing_gray_test)}",
            [
                build_series(group.name, group.competing_curve, group_count, group.at_risk)
                for group in grouping.groups
            ],
        )
    yield Panels(
        [
            _build_chart(result, name, caption, "Cumulative incidence", series)
            for name, (caption, series) in figures.items()
        ]
    )

    groups = [(grouping.by, group) for grouping in risks.cumulative_incidence for group in grouping.groups]
    rows: list[list[Cell]] = [
        [
            *_build_group_cells(by, group),
            *(
                _format_probability_cell(point.cumulative_incidence)
                for point in group.landmarks
                if point.time
            ),
        ]
        for by, group in groups
    ]
    naive = [format_percent(point.one_minus_kaplan_meier) for point in everyone.landmarks if point.time]
    rows.append([("all, by one minus Kaplan-Meier", "too high; for comparison only"), "", *naive])
    yield Table(["Incidence of the event", "Events", *_list_landmark_headers(result)], rows)
    rows = [
        [
            *_build_group_cells(by, group, group.competing_events),
            *(_format_probability_cell(point.competing_incidence) for point in group.landmarks if point.time),
        ]
        for by, group in groups
    ]
    yield Table(["Incidence of the competing event", "Events", *_list_landmark_headers(result)], rows)


def _format_median_cell(result: Survival, median: float | None) -> Cell:
    if median is None:
        return "not reached"
    return f"{median / result.time_axis.unit_length:,.1f}", result.time_axis.unit or ""


def _format_probability_cell(value: Estimate) -> tuple[str, str]:
    interval = (
        "" if value.lower is None else f"{format_percent(value.lower)} to {format_percent(value.upper)}"
    )
    return format_percent(value.estimate), interval


def _format_test(name: str, test: ChiSquare | None) -> str:
    return f" {name} {format_p_clause(test.p_value)}." if test else ""


def _number_name(name: str, number: int) -> str:
    return f"{name}-{number}" if number > 1 else name


def _list_landmark_headers(result: Survival) -> list[str]:
    landmarks = result.kaplan_meier[-1].groups[0].landmarks
    return [f"At {format_time_point(result, landmark.time)}" for landmark in landmarks if landmark.time]


def _build_group_cells(
    by: str, group: SurvivalGroup | IncidenceGroup, event_count: int | None = None
) -> list[Cell]:
    return [
        group.name if by in ("all", "risk group") else f"{by}: {group.name}",
        (format_count(group.events if event_count is None else event_count), f"of {group.cases:,}"),
    ]


def _build_series(
    result: Survival,
    label: str,
    curve: tuple[Sequence[float], ...],
    series_count: int,
    at_risk: Sequence[int] = (),
    censored: Sequence[tuple[float, float]] = (),
) -> Series:
    """Return `curve`, which holds times, probabilities and both limits, in the unit of the axis."""
    length, (times, probabilities, lower, upper) = result.time_axis.unit_length, curve
    has_band = series_count <= _MAX_BANDS
    return Series(
        label,
        [time / length for time in times],
        probabilities,
        "steps",
        lower if has_band else (),
        upper if has_band else (),
        [(time / length, count) for time, count in zip(result.time_axis.ticks, at_risk, strict=False)],
        [(time / length, probability) for time, probability in censored],
    )


def _build_chart(result: Survival, name: str, caption: str, y_label: str, series: Sequence[Series]) -> Chart:
    axis = result.time_axis
    max_time = result.kaplan_meier[-1].groups[0].curve.time[-1] / axis.unit_length
    ticks = [time / axis.unit_length for time in axis.ticks]
    x_label = f"Time ({axis.unit})" if axis.unit else "Time"
    return Chart(name, caption, x_label, y_label, series, (0, max_time), percent="y", x_ticks=ticks)
