"""The rules of the analysis, and degenerate studies."""

import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ttest_ind
from sklearn.metrics import balanced_accuracy_score
from statsmodels.genmod.cov_struct import Exchangeable, Independence
from statsmodels.genmod.families import Binomial, Gaussian
from statsmodels.genmod.generalized_estimating_equations import GEE

from caselock.errors import CaselockError
from caselock.reports.readers.messages import format_headline, format_summary
from caselock.reports.readers.pages import render_readers
from caselock.stats.readers import (
    BRAVE,
    Panel,
    ReaderAnalysis,
    RoeMetz,
    Task,
    analyze_readers,
    simulate_readers,
)


def analyze_reads(reads, **options):
    return analyze_readers(reads, ReaderAnalysis(resamples=100, **options))


def make_reads(truth, **answers):
    """A keyword is a reader and a condition, such as r1_assisted, with an answer for each case.

    T is a timeout and . a read that was not made.
    """
    return pl.DataFrame(
        [
            {
                "reader_id": name.split("_")[0],
                "condition": name.split("_")[1],
                "case_id": f"c{index}",
                "truth": truth[index],
                "decision": None if answer == "T" else answer,
                "timed_out": answer == "T",
                "seconds": 600 if answer == "T" else 60,
                "confidence": None if answer == "T" else index + 1,
            }
            for name, row in answers.items()
            for index, answer in enumerate(row)
            if answer != "."
        ]
    )


@pytest.fixture(scope="module")
def reads():
    return simulate_readers(Panel(readers=6, tasks=[Task(cases=40)]), seed=2)


def test_the_timeout_rules():
    study = analyze_reads(
        make_reads("1100", a_unassisted="1100", a_assisted="T100", b_unassisted="1100", b_assisted="1100")
    )
    metrics = study.overall.metrics
    assert metrics["sensitivity"].by_reader["a"] == {"unassisted": 1, "assisted": 0.5}
    assert metrics["seconds"].by_reader["a"]["assisted"] == (600 + 3 * 60) / 4
    assert metrics["confidence"].by_reader == {
        "a": {"unassisted": 3, "assisted": 3},
        "b": {"unassisted": 2.5, "assisted": 2.5},
    }
    chance = (1 + 3**2 + 4**2) / 8**2  # of timeout, 1 and 0
    assert study.overall.agreement[1].fleiss_kappa.estimate == pytest.approx((0.75 - chance) / (1 - chance))
    assert study.overall.trajectories[0].introduced == {"timed_out": 1}


def test_a_timeout_overrides_a_correct_answer():
    reads = make_reads("1100", a_x="1100", b_x="1100").with_columns(rating=pl.col("truth").cast(int) * 5)
    late = reads.with_columns(timed_out=(pl.col("reader_id") == "a") & pl.col("case_id").is_in(["c0", "c3"]))
    metrics = analyze_reads(late).overall.metrics
    assert (metrics["balanced_accuracy"].by_reader["a"], metrics["auc"].by_reader["a"]) == (
        {"x": 0.5},
        {"x": 0.25},
    )


def test_trajectories_count_each_direction():
    reads = make_reads(
        "111000", a_unassisted="001100", a_assisted="100001", b_unassisted="11100.", b_assisted="111001"
    )
    [path] = analyze_reads(reads.with_columns(ai_decision=pl.lit(1))).overall.trajectories
    assert (path.pairs, path.errors_before, path.errors_after) == (11, 3, 3)
    assert path.corrected == path.introduced == {"missed_positive": 1, "false_positive": 1}
    assert path.introduced_with_ai == 1


def test_several_classes():
    study = analyze_reads(make_reads("aabbcc", p_x="abbbca", p_y="aabbcd", q_x="aabccc", q_y="aabbcc"))
    assert study.overall.metrics["balanced_accuracy"].by_reader["p"]["x"] == balanced_accuracy_score(
        list("aabbcc"), list("abbbca")
    )
    assert "sensitivity" not in study.overall.metrics
    assert any("count as wrong: d" in note for note in study.notes)


def test_perfect_readers_get_an_explanation():
    study = analyze_reads(
        make_reads("110100", **dict.fromkeys(["a_x", "a_y", "b_x", "b_y"], "110100")), margin=0.1
    )
    [difference] = study.primary.differences
    assert (difference.estimate, difference.p_value, difference.non_inferior) == (0, None, False)
    assert "no variation" in difference.note
    assert "same result" in study.overall.gee["accuracy"].notes[0]
    assert "no variation" in render_readers(study)


def test_one_category_has_no_kappa_and_says_so():
    study = analyze_reads(make_reads("1100", a_x="1111", b_x="1111"))
    assert "same category" in study.overall.agreement[0].fleiss_kappa.note


def test_a_single_reader_gets_a_fixed_reader_interval():
    [difference] = analyze_reads(make_reads("11110000", a_x="11000011", a_y="11100000")).primary.differences
    assert difference.lower < difference.estimate == 0.375
    assert "these readers only" in difference.note


def test_the_gee_drops_an_experience_level_without_errors(reads):
    senior = pl.col("experience") == "senior"
    perfect = reads.with_columns(decision=pl.when(senior).then("truth").otherwise("decision"))
    actual, expected = (
        analyze_reads(table).overall.gee["accuracy"] for table in (perfect, reads.filter(~senior))
    )
    assert actual.effects == expected.effects != ()
    assert "left out" in actual.notes[0]


@pytest.mark.parametrize("structure", [Exchangeable, Independence])
@pytest.mark.parametrize(("outcome", "family"), [("accuracy", Binomial), ("confidence", Gaussian)])
def test_the_gee_and_its_correction_are_those_of_statsmodels(reads, structure, outcome, family):
    reads = reads.filter(pl.col("case_id").rank("dense") > 3 * pl.col("reader_id").rank("dense"))  # unequal
    frame = reads.with_columns(
        accuracy=(pl.col("decision") == pl.col("truth")).cast(int), x=pl.col("condition") == "assisted"
    )
    formula = f"{outcome} ~ x + period + experience"
    model = GEE.from_formula(formula, "reader_id", frame.to_pandas(), family=family(), cov_struct=structure())
    expected = model.fit(cov_type="bias_reduced", ddof_scale=0)
    [actual] = analyze_reads(reads, correlation=structure.__name__.lower()).overall.gee[outcome].effects
    index = list(expected.params.index).index("x[T.True]")
    assert actual.published.se == pytest.approx(expected.cov_robust[index, index] ** 0.5, rel=1e-5)
    assert actual.corrected.se == pytest.approx(expected.bse.iloc[index], rel=1e-5)


def test_an_exchangeable_fit_that_cannot_converge_falls_back_and_says_so():
    # Equal totals put the working correlation at its lower limit.
    fit = analyze_reads(
        make_reads("11110000", a_x="00110000", a_y="11110001", b_x="11110011", b_y="01110000")
    ).overall.gee["accuracy"]
    assert fit.correlation == "independence"
    assert "did not converge" in fit.notes[0]
    assert fit.effects[0].published.estimate == pytest.approx(7 / 3)


def test_a_single_sequence_gets_a_note(reads):
    study = analyze_reads(reads.drop("sequence").with_columns(period=pl.col("condition") == "assisted"))
    assert "practice" in " ".join(study.notes)
    assert "period" not in study.overall.gee["time"].adjusted_for


def test_the_sequence_test_is_grizzles_and_needs_no_sequence_column(reads):
    totals = reads.group_by("reader_id", "sequence").agg(pl.col("confidence").mean())
    expected = ttest_ind(*(group["confidence"] for group in totals.partition_by("sequence")))
    [actual] = (
        analyze_reads(reads.drop("experience", "sequence"))
        .overall.sequence_effects["confidence"]
        .differences.values()
    )
    assert actual.p_value == pytest.approx(expected.pvalue)


def test_three_conditions_get_holms_adjustment():
    study = analyze_reads(simulate_readers(RoeMetz(auc=(0.7, 0.7, 0.95), cases=150)))
    assert [difference.conclusion for difference in study.primary.differences] == [
        "not shown",
        "higher",
        "higher",
    ]
    smallest = min(study.primary.differences, key=lambda difference: difference.p_value)
    assert smallest.p_adjusted == pytest.approx(3 * smallest.p_value)
    assert "2 of 3 pairs" in render_readers(study)


def test_order_spelling_and_repeats_change_nothing(reads):
    shuffled = pl.concat([reads, reads.head(5)]).sample(fraction=1, shuffle=True, seed=1)
    respelled = shuffled.with_columns(
        pl.col("truth").replace_strict({0: "Benign", 1: "MALIGNANT "}),
        pl.when(pl.int_range(pl.len()) % 9 == 0)
        .then(pl.col("condition").str.to_uppercase())
        .otherwise("condition"),
    )
    actual = analyze_reads(respelled.to_pandas())
    assert (actual.overall, actual.design.repeated_rows) == (analyze_reads(reads).overall, 5)


@pytest.mark.parametrize(
    "names",
    [
        ("unassisted", "assisted"),
        ("Without AI", "With AI"),
        ("no_ai", "ai"),
        ("manual", "CAD"),
        ("glass", "AI-aided"),
        ("AI-", "AI+"),
        ("Pathologist only", "AI, no heatmap"),
        ("2", "10"),
        ("standard of care", "standard + AI"),
        ("manual", "AI + manual"),
        ("Reader", "AI only"),
        ("before AI", "after AI"),
        ("AI off", "AI enabled"),
    ],
)
def test_the_reference_is_the_unassisted_condition(names):
    reads = make_reads("1100", a_x="1100", a_y="1101").with_columns(
        pl.col("condition").replace(["y", "x"], names)
    )
    assert analyze_reads(reads).design.conditions == names


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("case_id", "c1", "Row 2: reader a read case c1 twice under x"),
        ("truth", "0", 'Row 5: case c0 has truth "1" here and "0" in row 1'),
        ("decision", "maybe", 'Row 1: "maybe" in decision'),
        ("reader_id", None, "Row 1: reader_id is empty"),
        ("seconds", -1, "Row 1: seconds is negative"),
    ],
)
def test_a_bad_row_is_named(column, value, message):
    reads = make_reads("1100", a_x="1100", b_x="1101")
    reads[0, column] = value
    with pytest.raises(CaselockError, match=message):
        analyze_reads(reads)


def test_a_misspelt_reader_is_refused_and_one_who_dropped_out_is_not(reads):
    first = reads.head(3).with_columns(reader_id=pl.lit("simulated-7"))
    assert analyze_reads(pl.concat([first, reads])).overall.readers == 7
    with pytest.raises(CaselockError, match=f'Row 1: .*\nThey are missing from "{reads["reader_id"][0]}"'):
        analyze_reads(pl.concat([first, reads.slice(3)]))


def test_an_unknown_truth_is_not_a_third_class():
    with pytest.raises(CaselockError, match='"u" in truth is not a known label'):
        analyze_reads(make_reads("110u0", a_x="11000", b_x="11010"))


def test_a_reversed_scale_gets_a_note():
    reversed_scale = simulate_readers(RoeMetz()).with_columns(-pl.col("rating"))
    assert "worse than chance" in analyze_reads(reversed_scale).notes[-1]


@given(st.data())
@settings(max_examples=25)
def test_any_small_study_gets_numbers_or_an_explanation(data):
    cases = data.draw(st.integers(2, 6))
    truth = data.draw(st.text("01", min_size=cases, max_size=cases))
    names = st.sampled_from([f"{reader}_{condition}" for reader in "abc" for condition in "xyz"])
    answers = data.draw(
        st.dictionaries(
            names,
            st.text("0011T.", min_size=cases, max_size=cases).filter(lambda row: row.strip(".")),
            min_size=1,
        )
    )
    reads = make_reads(truth, **answers).with_columns(
        task=pl.col("case_id") > "c2" if data.draw(st.booleans()) else None,
        period=pl.col("condition").rank("dense") % 2 == pl.col("reader_id").rank("dense") % 2,
        experience=pl.col("reader_id") == "a",
        ai_decision=pl.col("case_id") > "c0",
    )
    try:
        study = analyze_reads(reads, margin=0.1)
    except CaselockError as error:
        assert "No measure of accuracy" in str(error)  # noqa: PT017
    else:
        json.loads(study.model_dump_json(), parse_constant=pytest.fail)
        assert (
            "nan"
            not in " ".join([format_headline(study), *(text for _, text in format_summary(study))]).split()
        )


def test_the_preset_matches_the_papers_design_and_results():
    reads = simulate_readers(BRAVE, seed=7)
    study = analyze_reads(reads)
    assert (reads.height, study.overall.readers) == (3_824, 8)
    assert [task.cases for task in study.tasks.values()] == [100, 100, 39]
    assert [mean.estimate for mean in study.primary.means.values()] == pytest.approx(
        [0.885, 0.951], abs=0.015
    )
    kappas = [[group.fleiss_kappa.estimate for group in task.agreement] for task in study.tasks.values()]
    assert np.mean(kappas, 0) == pytest.approx([0.56, 0.85], abs=0.06)
    assert study.overall.gee["time"].effects[0].published.estimate == pytest.approx(0.83, abs=0.02)
    assert reads.equals(simulate_readers(BRAVE, seed=7))
    assert not reads.equals(simulate_readers(BRAVE, seed=8))

    page = render_readers(study)
    assert page.count('role="img"') == page.count(">SIMULATED<") > 10
    assert page.count("<table") == page.count("<caption>Simulated") > 10


def test_user_text_is_escaped_in_the_report(reads):
    hostile = "<script>$x^$ {0} & _"
    marked = reads.with_columns(
        (hostile + pl.col(name)).alias(name)
        for name in ("reader_id", "condition", "experience", "task", "sequence")
    )
    page = render_readers(analyze_reads(marked))
    assert "<script" not in page
    assert "&lt;script&gt;$x^$" in page


def test_reader_dropout_does_not_bias_the_difference():
    answers = {"a": "11110000", "b": "11100000", "c": "11110001", "d": "10000011"}
    study = analyze_reads(
        make_reads(
            "11110000", **{f"{r}_{c}": row for r, row in answers.items() for c in "xy" if r + c != "dy"}
        )
    )
    assert study.primary.differences[0].estimate == 0
    assert any("no result under some condition: d" in note for note in study.notes)


def test_cases_are_clustered_by_patient(reads):
    copies = pl.concat(reads.with_columns(pl.col("case_id") + copy, patient_id="case_id") for copy in "abc")
    [once], [thrice] = (
        analyze_reads(table, covariance="delong").primary.differences for table in (reads, copies)
    )
    assert thrice.se == pytest.approx(once.se, rel=0.02)


def test_ratings_of_only_some_reads_do_not_make_auc_primary(reads):
    study = analyze_reads(reads.with_columns(rating=pl.when(decision=1).then("confidence")))
    assert study.primary == analyze_reads(reads).primary
    assert any("Reads with no rating" in note for note in study.notes)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [("condition", "unasisted", 'If it is "unassisted"'), ("reader_id", "0simulated-1", "leading zeros")],
)
def test_a_misspelt_condition_or_reader_is_rejected(reads, column, value, message):
    misspelt = reads.clone()
    misspelt[0, column] = value
    with pytest.raises(CaselockError, match=message):
        analyze_reads(misspelt)


def test_a_misspelt_class_is_refused_and_a_pending_one_left_out():
    reads = make_reads("aabbccx", p_x="aabbccc", q_x="abbbcca")
    with pytest.raises(CaselockError, match='"x" is an answer that no reader ever gave'):
        analyze_reads(reads)
    study = analyze_reads(reads.with_columns(pl.col("truth").replace("x", "Pending")))
    assert study.overall.confusion["x"]["a"] == {"a": 3, "b": 1, "c": 0}
    assert "75.0%" in render_readers(study)
