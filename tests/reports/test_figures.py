"""Figures place each value at the position that their axes give it."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from caselock.reports.figures.chart import draw_chart
from caselock.reports.figures.forest import ForestScale
from caselock.reports.formats import format_aligned
from caselock.reports.frame import render_svg_file
from caselock.reports.page import Chart, Forest, Series
from caselock.schemas.estimates import Estimate


def make_svg_finder(drawable, note=None):
    root = ElementTree.fromstring(render_svg_file(drawable, note))
    return lambda tag: root.findall(f".//{{*}}{tag}")


@given(st.lists(st.integers(-(10**8), 10**8).map(lambda n: n / 10**4), max_size=4), st.booleans())
@example([0.9401, 0.9402], False)
@example([2.1, 4.9], True)
@example([1, 9.9e29], True)
def test_forest_tick_labels_match_their_values(values, ratio):
    scale = ForestScale(
        Forest("", "", "", [("", Estimate(estimate=estimate)) for estimate in values], 1, ratio)
    )
    assert 2 <= len(scale.ticks) <= 8
    assert all(float(label.replace(",", "")) == pytest.approx(value) for value, label in scale.ticks)


def test_survival_curve_steps_at_events_and_at_risk_counts_align_with_ticks():
    steps = Series("_low", [0, 20, 100], [1, 0.6, 0.2], "steps", at_risk=[(0, 1200), (20, 7)])
    survival_chart = Chart("", "", "", "", [steps], x_range=(0, 100))
    [curve] = draw_chart(survival_chart).axes[0].lines
    assert curve.get_path().vertices.tolist() == [[0, 1], [20, 1], [20, 0.6], [100, 0.6], [100, 0.2]]
    x_by_text = {text.text: text.get("x") for text in make_svg_finder(survival_chart)("text")}
    assert (x_by_text["1,200"], x_by_text["7"], "_low" in x_by_text) == (
        x_by_text["0"],
        x_by_text["20"],
        True,
    )


def test_legend_stays_above_the_at_risk_counts_in_a_file_with_a_note():
    series = [
        Series(f"A group with a long name, {index}", [0, 1], [1, 0], at_risk=[(0, 9)]) for index in range(8)
    ]
    find_elements = make_svg_finder(Chart("", "", "Time", "", series), "Simulated data. " * 20)
    y_by_text = {text.text: float(text.get("y", 0)) for text in find_elements("text")}
    rows = [y_by_text[name] for name in ("Time", series[0].label, series[-1].label, "Number at risk")]
    assert min(np.diff(rows)) > 9


def test_a_forest_of_ratios_is_logarithmic():
    find_elements = make_svg_finder(
        Forest("", "", "", [("a", Estimate(estimate=2, lower=0.5, upper=8))], 1, ratio=True)
    )
    x_by_text = {text.text: text.get("x") for text in find_elements("text")}
    [dot], [bar] = find_elements("circle"), [line for line in find_elements("line") if line.get("y1")]
    assert (dot.get("cx"), bar.get("x1")) == (x_by_text["2"], x_by_text["0.5"])
    assert (dot.get("cx"), "2.000 (0.500 to 8.000)" in x_by_text) == ("50.00%", True)


def test_non_finite_values_are_not_drawn():
    loss = Series("Loss", [1, 2, 3], [5, np.nan, np.inf])
    for drawable in (
        Chart("", "", "", "", [loss, Series("None", [], [], "steps")], None, None),
        Forest("", "", "", [("a", Estimate(estimate=None))]),
        Forest("", "", "", [("a", Estimate(estimate=1e-300, lower=0, upper=1e300))], 1, ratio=True),
    ):
        assert not re.search(rb"\b(nan|inf)\b", render_svg_file(drawable, None))


def test_twelve_curves_have_distinct_line_styles():
    find_elements = make_svg_finder(
        Chart("", "", "", "", [Series("", [0, 1], [0, index / 12]) for index in range(12)])
    )
    assert (
        len(
            {
                style
                for path in find_elements("path")
                if "stroke-width: 1.6" in (style := path.get("style", ""))
            }
        )
        == 12
    )


@pytest.mark.parametrize(
    ("scores", "shown"),
    [
        ([0.39759, 0.4205151, 0.460286], "0.397590 0.420515 0.460286"),
        ([0.1, 0.25], "0.10 0.25"),
        ([-3, 0], "-3 0"),
        ([1e-7, 1.5e-6], "0.0000001 0.0000015"),
    ],
)
def test_aligned_scores_have_equal_decimal_places(scores, shown):
    assert format_aligned(scores, like=scores[-1]) == shown.split()
