"""The figures over time, against counting the exported cases."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import caselock
from caselock.reports.figures.time_chart import TimeChart, TimeChartLayout, TimeLine, TimeValue
from caselock.schemas.safety import Stratum
from caselock.stats.surveillance import ZoneHistory, monitor_zone, trace_zone
from caselock.tasks.governance.audit import write_audit
from caselock.tasks.governance.export import list_cases
from caselock.tasks.monitoring.calendar_axis import CalendarAxis
from caselock.tasks.monitoring.report import write_monitoring
from caselock.tasks.monitoring.status import read_status
from tests import two_scanners
from tests.lab import CASES

ZONE = ZoneInfo("Pacific/Auckland")
SCANNER_B = Stratum(column="scanner", name="B")


@pytest.fixture(scope="module")
def study(shared_directory, tmp_path_factory):
    return two_scanners.copy_study(shared_directory, tmp_path_factory.mktemp("timeline") / "study")


@pytest.fixture(scope="module")
def monitoring(study):
    return write_monitoring(study.study)


def get_timeline(lab):
    return lab.monitor(with_timeline=True).endpoints[0].timeline


def test_every_point_agrees_with_counting_the_exported_cases(study, monitoring):
    [endpoint] = monitoring[0].endpoints
    cases = list_cases(study.study).to_dicts()
    points = endpoint.timeline.series[0].points
    assert sum(point.cases for point in points) == len(cases) == 2700
    assert sum(point.missed_positives for point in points) == endpoint.periods[0].missed_positives > 10
    for point in points:
        rows = [
            row for row in cases if point.start <= row["accessioned_at"].astimezone(ZONE).date() < point.end
        ]
        ruled_out = [row for row in rows if row["zone"] == "rule_out"]
        read = [row for row in rows if row["audited"] is not False]
        weights = {
            key: sum(row["weight"] for row in read if (row["zone"] == "rule_out", row["label"]) == key)
            for key in [(True, True), (True, False), (False, True)]
        }
        missed = weights[True, True]
        assert point.npv.estimate == pytest.approx(1 - missed / (missed + weights[True, False]))
        assert point.sensitivity.estimate == pytest.approx(1 - missed / (missed + weights[False, True]))
        assert point.to_read == len(rows) - sum(not row["audited"] for row in ruled_out)
        expected = binomtest(len(ruled_out), len(rows)).proportion_ci()
        assert (point.coverage.lower, point.coverage.upper) == pytest.approx(expected)


def test_the_evidence_passes_its_limit_on_the_bad_scanner_just_before_its_suspension(monitoring):
    [endpoint] = monitoring[0].endpoints
    timeline, today = endpoint.timeline, datetime.now(ZONE)
    evidence = {series.stratum: series.evidence for series in timeline.series}
    alarming = [point for point in evidence[SCANNER_B] if point.evidence >= timeline.evidence_needed]
    assert alarming[0].end > (today - timedelta(91)).date()
    assert max(point.evidence for point in evidence[Stratum(column="scanner", name="A")]) < 1
    assert [
        (marker.kind, round((today - marker.position) / timedelta(30))) for marker in timeline.markers
    ] == [
        ("lock", 9),
        ("mode", 5),
        ("suspension", 2),
        ("lock", 2),
    ]


def test_the_pages_draw_the_changes_and_name_no_patient(study, monitoring):
    for _, path in (monitoring, write_audit(study.study)):
        page = path.read_text("utf-8")
        assert page.count("over time.") == 21  # seven charts for all cases, by site and by scanner
        for expected in ("Suspended rule-out for malignancy, scanner B", "Moves between zones", "scanner C"):
            assert expected in page
        for text in (page, path.with_suffix(".json").read_text("utf-8")):
            assert not any(cell in text for cell in (two_scanners.RARE_SCANNER, "CASE-", "PATIENT-"))
        assert "UTC" not in page


def test_an_audit_draws_only_its_period(study, monitoring):
    suspended_at = monitoring[0].endpoints[0].suspensions[0].at
    timeline = write_audit(study.study, start=suspended_at)[0].endpoints[0].timeline
    assert (timeline.interval, sum(point.cases for point in timeline.series[0].points)) == ("week", 600)
    assert [marker.kind for marker in timeline.markers] == ["suspension", "lock"]


def test_the_points_are_a_table_in_python(monitoring):
    frame = caselock.Result("monitoring", dict(monitoring[0]), []).to_frame("timeline")
    assert frame.groupby("stratum_column")["missed_positives"].sum()["site"] == monitoring[0].missed_positives


def test_status_does_not_compute_the_timeline(study):
    assert read_status(study.study)[1].endpoints[0].timeline is None


def test_no_point_has_few_patients_and_spellings_of_a_scanner_are_one(locked):
    months = [1] * 12 + [2] * 3 + [3] * 12 + [4] * 12 + [5] * 2
    scanners = ["Scan A", "scan  a", "B"]
    rows = (f"c-{n},p-{n},2026-{month:02}-15,0.1,{scanners[n % 3]}" for n, month in enumerate(months))
    locked.ingest_cases(*rows, header=CASES + ",scanner")
    locked.score()
    overall, first_scanner, _ = get_timeline(locked).series
    assert [(point.start.month, point.end.month, point.cases) for point in overall.points] == [
        (1, 2, 12),
        (2, 4, 15),
        (4, 6, 14),
    ]
    assert (first_scanner.stratum.name, sum(point.cases for point in first_scanner.points)) == ("Scan A", 28)


def test_the_trace_equals_the_test_repeated_after_each_interval():
    random = np.random.default_rng(0)
    scanner, positive = random.integers(0, 2, 900), random.random(900) < 0.3
    in_zone = np.where(positive, random.random(900) < 0.03 + 0.15 * scanner, True)
    sampled, nobody = ~in_zone | (random.random(900) < 0.5), np.zeros(900, dtype=bool)
    probability = np.where(in_zone, 0.5, np.nan)
    history = ZoneHistory(in_zone, in_zone & positive, nobody, nobody, ~in_zone, sampled, probability)
    traces = trace_zone(history, np.arange(900) // 100, 0.02, 0.95, {"scanner": (scanner, ["A", "B"])})
    compared = 0
    for count in range(1, 10):
        strata = {"scanner": (scanner[: 100 * count], ["A", "B"])}
        tests = monitor_zone(history[: 100 * count], 0.02, 0.95, strata=strata).tests
        for stratum in (None, SCANNER_B):
            if (expected := max((t.evidence for t in tests if t.stratum == stratum), default=0)) > 1:
                assert max(traces[stratum][index] for index in range(count)) == pytest.approx(expected)
                compared += 1
    assert compared > 8


def test_a_mistyped_year_does_not_stretch_the_axis():
    times = [datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=6 * n) for n in range(1400)]
    axis = CalendarAxis.from_times(pl.Series([datetime(1926, 3, 1, tzinfo=UTC), *times]), "UTC")
    assert (axis.interval, axis.edges[0], axis.edges[-1]) == ("month", date(2026, 1, 1), date(2027, 1, 1))


@given(
    st.lists(
        st.integers(0, 4 * 10**9).map(lambda s: datetime.fromtimestamp(s, UTC)), min_size=1, max_size=15
    ),
    st.sampled_from(["UTC", "Pacific/Auckland", "America/Sao_Paulo"]),
    st.sampled_from(["high", "fraction", "count", "log"]),
    st.floats(0, 1),
)
def test_any_times_fall_in_their_local_interval_and_inside_the_chart(times, zone, scale, value):
    axis = CalendarAxis.from_times(pl.Series(times), zone)
    values = []
    for time, index in zip(times, axis.find_intervals(pl.Series(times)), strict=True):
        assert axis.edges[index] <= time.astimezone(ZoneInfo(zone)).date() < axis.edges[index + 1]
        values.append(TimeValue(axis.edges[index], axis.edges[index + 1], value, ""))
    line = TimeLine("", ("", ()), [values])
    layout = TimeChartLayout(TimeChart("", "", scale, axis.edges[0], axis.edges[-1], [line]))
    assert 1 <= len(layout.list_x_ticks()) <= 7
    assert layout.top <= layout.find_y(value) <= layout.bottom
    assert all(layout.left <= layout.find_centre(point) <= layout.right for point in values)
