"""The table of cohort characteristics, against SciPy and R's `fisher.test`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import caselock
from caselock.stats import describe_characteristics
from caselock.stats.evidence.contingency import run_independence_test, suppress_small_cells
from tests.samples import write_table
from tests.stats.evidence.test_r_reference import COHORT, EXPECTED


def test_summaries_differences_and_tests_match_their_references():
    age = np.where(np.arange(300) % 10, COHORT["age"], np.nan)
    variables = {"age": age, "grade": COHORT["grade"], "truth": COHORT["truth"]}
    number, grade, binary = describe_characteristics(variables, COHORT["arm"]).variables
    arms = [COHORT["arm"] == name for name in ("control", "drug")]
    ages = [age[in_arm & ~np.isnan(age)] for in_arm in arms]
    summary = number.summaries[2]
    assert [summary.lower_quartile, summary.median, summary.upper_quartile] == [
        *np.percentile(ages[1], [25, 50, 75])
    ]
    assert (number.summaries[0].missing, summary.known) == (30, ages[1].size)
    assert number.p_value == pytest.approx(stats.kruskal(*ages).pvalue)
    pooled_sd = np.sqrt((ages[0].var(ddof=1) + ages[1].var(ddof=1)) / 2)
    assert number.standardised_difference == pytest.approx(abs(ages[0].mean() - ages[1].mean()) / pooled_sd)

    counts = [np.bincount(COHORT["grade"][in_arm])[1:] for in_arm in arms]
    assert [level.count for level in grade.summaries[1].levels] == counts[0].tolist()
    assert grade.p_value == pytest.approx(stats.chi2_contingency(counts).pvalue)
    rates = np.array([COHORT["truth"][in_arm].mean() for in_arm in arms])
    assert binary.summaries[1].levels[1].fraction == pytest.approx(rates[0])
    assert binary.standardised_difference == pytest.approx(
        np.ptp(rates) / np.sqrt((rates * (1 - rates)).mean())
    )


def test_sparse_tables_get_fishers_test():
    table = np.array([[1, 9], [7, 3]])
    assert run_independence_test(table) == ("Fisher", pytest.approx(stats.fisher_exact(table).pvalue))
    name, p_value = run_independence_test(np.array([[1, 6, 2], [5, 1, 3], [2, 2, 4]]))
    assert (name, [p_value]) == ("Fisher, Monte Carlo", pytest.approx(EXPECTED["fisher"], abs=0.01))


@given(st.lists(st.lists(st.integers(0, 14), min_size=3, max_size=3), min_size=1, max_size=4))
def test_no_small_cell_is_shown_or_follows_by_subtraction(rows):
    counts = np.column_stack([np.sum(rows, axis=1), rows])
    suppressed = suppress_small_cells(counts, 5)
    assert not ((counts > 0) & (counts < 5) & ~suppressed).any()
    for cells, hidden in (*zip(counts, suppressed, strict=True), *zip(counts.T, suppressed.T, strict=True)):
        assert hidden.sum() != 1 or np.count_nonzero(cells) == 1


def test_a_table_is_described_without_its_identifiers_and_small_cells(tmp_path):
    file = write_table(
        tmp_path / "a.csv",
        pid=range(300),
        comment=[f"note {index}" for index in range(300)],
        cohort=["training", "external"] * 150,
        age=COHORT["age"],
        histology=["MARKER", "lobular", "lobular", *["ductal"] * 197, *["lobular"] * 100],
        nodes=[*["positive"] * 3, *["negative", "positive"] * 148, "positive"],
    )
    result = caselock.analyze_characteristics(file, min_group_size=5)
    assert [(group.name, group.patients) for group in result.groups] == [
        ("All", 300),
        ("external", 150),
        ("training", 150),
    ]
    age, histology, nodes = result.variables
    assert (age.variable, age.summaries[0].median) == ("age", np.median(COHORT["age"]))
    assert [level.level for level in histology.summaries[0].levels] == ["ductal", "lobular or rarer"]
    assert (nodes.suppressed, nodes.p_value, nodes.summaries[1].levels[0].count) == (True, None, None)
    assert "MARKER" not in result.to_json() + result.to_html()
    assert len(result.to_frame()) == 3 + 2 * 6
