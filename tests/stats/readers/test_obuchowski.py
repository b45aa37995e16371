"""The primary test against a plain refitting jackknife, and its error rates by simulation."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from benchmarks.reference_jackknife import compute_reader_aucs, run_obuchowski_rockette
from caselock.stats.placements import count_concordant_pairs
from caselock.stats.readers import (
    Panel,
    ReaderAnalysis,
    RoeMetz,
    Sizing,
    Task,
    analyze_readers,
    power_by_simulation,
    power_from_pilot,
    simulate_readers,
)
from caselock.stats.readers.obuchowski import Block, compute_contrast
from caselock.stats.readers.performance import compute_auc
from caselock.stats.readers.power import compute_primary_contrast, is_significant, simulate_batches

QUICK = ReaderAnalysis(resamples=100)
SIGNS = np.array([-1.0, 1.0])


def make_null_panel(reliance, missing=0.0):
    task = Task(junior_accuracy=0.885, senior_accuracy=0.885, ai_accuracy=0.885)
    return Panel(
        tasks=[task], junior_reliance=reliance, senior_reliance=reliance, follows_errors=1, missing=missing
    )


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 2, 2.5, np.inf, np.nan]), st.booleans()), min_size=1, max_size=12
    )
)
def test_concordant_pair_counts_match_brute_force(cases):
    scores, truth = (np.array(column) for column in zip(*cases, strict=True))
    scores = scores.astype(float)
    success = ((scores[:, None] > scores) + 0.5 * (scores[:, None] == scores)) * np.outer(truth, ~truth)
    assert count_concordant_pairs(scores, truth).tolist() == (success.sum(0) + success.sum(1)).tolist()


@given(st.integers(0, 10_000), st.sampled_from([0, 0.1]))
def test_the_closed_form_equals_a_jackknife_that_refits(seed, missing):
    [(ratings, truth)] = simulate_batches(RoeMetz(missing=missing), 3, 20, 1, seed)
    ratings = ratings.round()
    actual = compute_primary_contrast(ratings, truth, "auc")
    expected = run_obuchowski_rockette(ratings[0], truth, compute_reader_aucs)
    assert (actual.estimate[0], actual.variance[0], 1 / actual.df[0]) == pytest.approx(
        (expected.difference, expected.variance, 1 / expected.df), abs=1e-10
    )


@pytest.mark.parametrize(
    "model",
    [
        make_null_panel(0),
        make_null_panel(0.7),
        make_null_panel(0, 0.03),
        make_null_panel(0.7, 0.03),
        RoeMetz(),
        RoeMetz(missing=0.03, var_reader=0.03, var_condition_reader=0.03),
    ],
)
def test_a_true_null_is_rejected_in_3_to_7_percent_of_2000_studies(model):
    power = power_by_simulation(model, Sizing(readers=[8], cases=[100], studies=2_000))
    assert abs(power.effect) < 0.003
    assert 0.03 <= power.grid[0].power <= 0.07


def test_non_inferiority_at_its_margin_is_claimed_in_under_3_percent_of_studies():
    sizing = Sizing(readers=[8], cases=[100], studies=2_000, margin=0.05)
    assert 0.005 <= power_by_simulation(RoeMetz(auc=(0.85, 0.80)), sizing).grid[0].power <= 0.03


COPYING_PANEL = Panel(
    tasks=[Task(junior_accuracy=0.95, senior_accuracy=0.95, ai_accuracy=0.88)],
    junior_reliance=0.7,
    senior_reliance=0.7,
    follows_errors=1,
)


def test_non_inferiority_holds_its_level_when_readers_copy_an_ai():
    sizing = Sizing(readers=[8], cases=[40, 100, 200], studies=2_000, margin=0.048)
    power = power_by_simulation(COPYING_PANEL, sizing)
    assert power.effect == pytest.approx(-0.048, abs=0.002)
    assert all(0.005 <= point.power <= 0.03 for point in power.grid)


def test_the_two_sided_test_holds_its_level_when_few_of_the_ais_errors_are_sampled():
    task = Task(junior_accuracy=0.95, senior_accuracy=0.95, ai_accuracy=0.95)
    panel = COPYING_PANEL.model_copy(update={"tasks": (task,)})
    power = power_by_simulation(panel, Sizing(readers=[8], cases=[20, 40, 100], studies=3_000))
    assert all(point.power <= 0.07 for point in power.grid)  # 6 to 10% without the correction


def test_the_analysis_evaluates_the_variance_at_the_margin():
    # Both readers lose the same 2 of 50 cases: the binomial score test of 4% against a margin of 10%.
    rows = [
        (reader, case, condition, 1, int(condition == "unassisted" or case >= 2))
        for reader in "ab"
        for case in range(50)
        for condition in ("unassisted", "assisted")
    ]
    reads = pl.DataFrame(rows, ["reader_id", "case_id", "condition", "truth", "decision"], orient="row")
    [difference] = analyze_readers(reads, ReaderAnalysis(resamples=100, margin=0.1)).primary.differences
    assert difference.p_non_inferiority == pytest.approx(norm.sf(0.06 / np.sqrt(0.1 * 0.9 / 50)), abs=0.015)
    assert difference.lower > -0.1
    assert difference.non_inferior is False


def test_sizes_from_small_pilots_reach_the_target_power_on_average():
    model, case_counts = RoeMetz(auc=(0.85, 0.90)), [100, 200, 300, 500]
    actual = power_by_simulation(model, Sizing(readers=[10], cases=case_counts, studies=500))
    pilots = [simulate_readers(model.model_copy(update={"cases": 50}), seed) for seed in range(80)]
    sizing = Sizing(readers=[10], effect=0.05)
    sizes = [power_from_pilot(pilot, sizing).cases_needed[10] for pilot in pilots]
    plug_in = power_from_pilot(pilots[0], sizing.model_copy(update={"plug_in": True}))
    assert power_from_pilot(pilots[0], sizing).grid[-1].power < plug_in.grid[-1].power - 0.02
    sizes = [size for size in sizes if size]
    pilot = next(pilot for pilot in pilots if power_from_pilot(pilot, sizing).cases_needed[10])
    below, at = power_from_pilot(pilot, sizing.model_copy(update={"cases": [sizes[0] - 1, sizes[0]]})).grid
    assert below.power < 0.8 <= at.power
    assert len(sizes) >= 60
    assert np.interp(sizes, case_counts, [point.power for point in actual.grid]).mean() >= 0.8


@pytest.mark.parametrize("auc", [(0.85, 0.85), (0.7, 0.95), (0.95, 0.7)])
def test_without_an_effect_sizing_uses_the_confidence_limit_nearest_zero(auc):
    pilot = simulate_readers(RoeMetz(auc=auc))
    [difference] = analyze_readers(pilot, QUICK).primary.differences
    bounded, plug_in = (power_from_pilot(pilot, Sizing(readers=[8], plug_in=flag)) for flag in (False, True))
    assert bounded.effect == pytest.approx(np.clip(0, difference.lower, difference.upper))
    assert plug_in.effect == pytest.approx(difference.estimate)
    assert (bounded.cases_needed[8] is None) == (auc[0] == auc[1])


def test_non_inferiority_power_from_a_large_pilot_agrees_with_simulation():
    pilot = simulate_readers(RoeMetz(readers=40, cases=1_200))
    options = {"readers": [8], "cases": [100, 300], "margin": 0.05}
    predicted = power_from_pilot(pilot, Sizing(plug_in=True, **options))
    simulated = power_by_simulation(RoeMetz(), Sizing(studies=600, **options))
    assert [p.power for p in predicted.grid] == pytest.approx([p.power for p in simulated.grid], abs=0.08)


@pytest.mark.parametrize("design", ["split-plot", "nested readers", "a lost reader", "two tasks"])
def test_other_designs_keep_the_error_rate(design):
    read = np.ones((2, 8, 96), bool)
    if design == "split-plot":
        read[:] = np.arange(8)[:, None] % 2 == np.arange(96) // 48
    elif design == "nested readers":
        read[0, :4] = read[1, 4:] = False
    elif design == "a lost reader":
        read[1, 0] = False
    tasks = np.array_split(np.arange(96), 2 if design == "two tasks" else 1)
    rejected = []
    for ratings, truth in simulate_batches(RoeMetz(var_condition_reader=0.03), 8, 96, 2_000, seed=1):
        ratings = np.where(read, ratings, np.nan)
        blocks = [
            Block(compute_auc(ratings[..., cases], truth[cases], "jackknife"), cases) for cases in tasks
        ]
        rejected.append(is_significant(compute_contrast(blocks, SIGNS), 0.05))
    assert 0.03 <= np.concatenate(rejected).mean() <= 0.07


def test_simulation_and_table_analysis_use_the_same_test():
    reads = simulate_readers(make_null_panel(0.7, missing=0.03), seed=3)
    ratings = np.full((2, 8, 100), np.nan)
    indices = [reads[name].rank("dense").to_numpy() - 1 for name in ("condition", "reader_id", "case_id")]
    ratings[1 - indices[0], indices[1], indices[2]] = reads["decision"]
    truth = reads.unique("case_id").sort("case_id")["truth"].to_numpy() == 1
    actual = compute_primary_contrast(ratings, truth, "balanced_accuracy")
    [difference] = analyze_readers(reads, QUICK).primary.differences
    assert (difference.estimate, difference.se**2, difference.df) == pytest.approx(
        (actual.estimate, actual.variance, float(actual.df))
    )


def test_incomplete_designs_use_every_read():
    reads = simulate_readers(Panel(ratings=True, missing=0.3), seed=1)
    metrics = analyze_readers(reads, QUICK).overall.metrics
    for (reader, condition), reader_reads in reads.group_by("reader_id", "condition"):
        actual = [metrics[name].by_reader[reader][condition] for name in ("auc", "balanced_accuracy")]
        assert actual == pytest.approx(
            [
                roc_auc_score(reader_reads["truth"], reader_reads["rating"]),
                balanced_accuracy_score(reader_reads["truth"], reader_reads["decision"]),
            ]
        )


def test_a_case_in_two_tasks_counts_once():
    reads = simulate_readers(RoeMetz(), seed=1)
    twice = pl.concat(reads.with_columns(task=pl.lit(name)) for name in "ab")
    [once], [again] = (analyze_readers(table, QUICK).primary.differences for table in (reads, twice))
    assert (again.se, again.df) == pytest.approx((once.se, once.df))


def test_the_average_roc_curve_has_the_mean_auc():
    study = analyze_readers(simulate_readers(RoeMetz(auc=(0.7, 0.9))), QUICK)
    for condition, curve in study.overall.roc.items():
        curve_area = np.trapezoid(curve.sensitivity, curve.false_positive_rate)
        assert curve_area == pytest.approx(study.primary.means[condition].estimate, abs=1e-3)


@pytest.mark.parametrize("split_plot", [False, True])
def test_power_from_a_large_pilot_agrees_with_simulation(split_plot):
    model = RoeMetz(auc=(0.80, 0.87))
    pilot = simulate_readers(model.model_copy(update={"readers": 40, "cases": 1_200}))
    if split_plot:
        half = (
            pl.col(name).rank("dense") > size / 2 for name, size in (("reader_id", 40), ("case_id", 1_200))
        )
        pilot = pilot.filter(next(half) == next(half))
    sizes = {"readers": [8], "cases": [60, 200]}
    predicted = power_from_pilot(pilot, Sizing(effect=0.07, plug_in=True, **sizes))
    simulated = power_by_simulation(model, Sizing(**sizes))
    assert [p.power for p in predicted.grid] == pytest.approx([p.power for p in simulated.grid], abs=0.06)
    needed = predicted.cases_needed[8]
    around = power_from_pilot(
        pilot, Sizing(effect=0.07, plug_in=True, readers=[8], cases=[needed - 1, needed])
    ).grid
    assert around[0].power < 0.8 <= around[1].power
