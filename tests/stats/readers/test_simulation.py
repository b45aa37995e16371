import polars as pl
import pytest

from caselock.errors import CaselockError
from caselock.stats.readers import RoeMetz, ScoredCases, analyze_readers, simulate_readers
from caselock.stats.readers.presets import make_model

ACCURACY = (pl.col("decision") == pl.col("truth")).mean()


def simulate_panel(**changes):
    return simulate_readers(make_model("panel", {"readers": 60, "cases": 600, "carry_over": 0, **changes}))


def aggregate_by(reads, name, value):
    return dict(reads.group_by(name).agg(value).iter_rows())


def test_accuracy_and_reliance_match_the_settings():
    reads = simulate_panel(junior_reliance=1, senior_reliance=0, follows_errors=1)
    alone, assisted = (reads.filter(condition=name) for name in ("unassisted", "assisted"))
    assert aggregate_by(alone, "experience", ACCURACY) == pytest.approx(
        {"junior": 0.83, "senior": 0.94}, abs=0.02
    )
    copied = aggregate_by(assisted, "experience", (pl.col("decision") == pl.col("ai_decision")).mean())
    assert copied["junior"] == 1 > 0.93 > copied["senior"]


def test_readers_follow_the_ais_errors_only_if_set_to():
    def compute_accuracy_on_ai_errors(fraction):
        reads = simulate_panel(follows_errors=fraction, ai_accuracy=0.7).filter(
            pl.col("ai_decision") != pl.col("truth")
        )
        return aggregate_by(reads, "condition", ACCURACY)

    never, always = compute_accuracy_on_ai_errors(0), compute_accuracy_on_ai_errors(1)
    assert never["assisted"] == pytest.approx(never["unassisted"], abs=0.02)
    assert always["assisted"] < 0.3 * always["unassisted"]


def test_learning_carry_over_and_timeouts():
    periods = aggregate_by(simulate_panel(learning=0.6), "period", ACCURACY)
    assert periods[2] > periods[1] + 0.04
    assert (
        simulate_panel(carry_over=1)
        .select(pl.col("decision").n_unique().over("reader_id", "case_id").max())
        .item()
        == 1
    )
    late = simulate_panel(time_limit=200).filter(timed_out=1)
    assert (set(late["seconds"]), late["decision"].count(), late["confidence"].count()) == ({200}, 0, 0)


def test_roe_metz_auc_matches_the_settings():
    study = analyze_readers(simulate_readers(RoeMetz(readers=30, cases=1_500, auc=(0.7, 0.9))))
    assert [mean.estimate for mean in study.primary.means.values()] == pytest.approx([0.7, 0.9], abs=0.03)


def test_real_cases_keep_their_truth_and_score_and_give_one_case_a_patient():
    cases = pl.DataFrame({"case_id": range(90)}).with_columns(
        patient_id=pl.col("case_id") // 2, truth=pl.col("case_id") >= 40, score=pl.col("case_id") * 10.0
    )
    reads = simulate_readers(make_model("panel", {"cases": 40}), cases=ScoredCases(cases, threshold=300))
    read = reads.select(pl.col("case_id").cast(int), "truth", "ai_score", "ai_decision").unique()
    assert (read.height, read["truth"].sum(), (read["case_id"] // 2).n_unique()) == (40, 20, 40)
    assert (read["ai_score"] == read["case_id"] * 10).all()
    assert (read["ai_decision"] == (read["case_id"] >= 30).cast(int)).all()
    with pytest.raises(CaselockError, match="there are 20"):
        simulate_readers(make_model("panel", {"cases": 44}), cases=ScoredCases(cases))


def test_a_misspelt_setting_gets_a_suggestion():
    with pytest.raises(CaselockError, match='did you mean "junior_reliance"'):
        make_model("brave", {"junior_relience": 0.5})
