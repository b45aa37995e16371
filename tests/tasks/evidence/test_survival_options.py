"""`analyze survival` and `analyze association` without a score, with event codes, and with model options."""

import numpy as np
import pytest

import caselock
from caselock.stats import associate
from caselock.stats.evidence.time_axis import choose_time_axis
from tests.samples import write_table
from tests.stats.evidence.test_r_reference import COHORT, DIRECTORY, EXPECTED

FILE = DIRECTORY / "cohort.csv"
FORMULA = "--adjust", "age", "--per", "age=10", "--interaction", "arm:grade"
REFERENCES = "--reference", "arm=control", "--reference", "grade=1"


@pytest.fixture
def write_events(tmp_path):
    def write_with_codes(codes, **columns):
        event = np.array(codes.split(","))[COHORT["status"]]
        return write_table(tmp_path / "a.csv", time=COHORT["time"], event=event, **columns)

    return write_with_codes


@pytest.mark.parametrize(
    ("codes", "options"),
    [
        ("0,1,2", "--competing-event 2"),
        ("0.0,2.0,1.0", "--competing-event 1"),
        ("Censored,Relapse,Death", "--competing-event death"),
        ("alive,relapsed,DECEASED", "--competing-event died"),
        ("none,metastasis,other_death", "--competing-event other_death"),
        ("0:Living,1:Dead of disease,2:Dead", "--competing-event 2"),
        ("3,1,2", "--competing-event 2 --negative 3"),
    ],
)
def test_event_codes_may_be_numbers_or_words(cli, write_events, codes, options):
    result = cli("analyze", "survival", write_events(codes), *options.split(), "--horizon", 10, "--json")
    at_horizon = result["competing_risks"]["at_horizon"]
    actual = [at_horizon[name]["estimate"] for name in ("cumulative_incidence", "competing_incidence")]
    assert actual == pytest.approx(EXPECTED["incidence"][1::3])
    assert at_horizon["one_minus_kaplan_meier"] > actual[0]
    assert result["c_index"] is None


@pytest.mark.parametrize(
    ("codes", "options", "message"),
    [
        ("0,1,2", "", "--competing-event"),
        ("censored,relapsed,died", "", "several types of event: died, relapsed"),
        ("0,1,death", "", "several types of event"),
        ("0:alive,1:relapsed,2:progressed", "", "--competing-event"),
        ("censored,relapse,death", "--competing-event deth", "no row has the competing event"),
        ("3,1,2", "--competing-event 2", '"3" in event is neither'),
        ("0,1,2", "--competing-event 0", "both the competing event and censoring"),
        ("0,1,1", "--horizon 365", "the longest follow-up is"),
        ("0,1,1", "--cutoff 1", "needs a score"),
        ("0,1,1", "--per age=10", "not a variable of the model"),
        ("0,1,1", "--adjust age --per age=-1", "positive number"),
        ("0,1,1", "--adjust arm --per arm=2", "has no unit"),
        ("0,1,1", "--adjust arm --reference arm=placebo", "There are: control, drug"),
        ("0,1,1", "--interaction arm", "does not name two columns"),
        ("0,1,1", "--interaction arm:age --interaction age:arm", "each pair once"),
        ("0,1,1", "--entry age", "from one origin"),
    ],
)
def test_ambiguous_codes_and_invalid_options_are_errors(cli, write_events, codes, options, message):
    file = write_events(codes, age=COHORT["age"], arm=COHORT["arm"])
    assert message in cli("analyze", "survival", file, *options.split(), exit_code=1)


def test_a_third_code_is_merged_only_as_declared(cli, write_events):
    file = write_events("0,1,2")
    composite = cli("analyze", "survival", file, "--positive", 1, "--positive", 2, "--json")
    assert composite["events"] == (COHORT["status"] > 0).sum()
    assert "overstate the risk" in cli("analyze", "survival", file, "--negative", 0, "--negative", 2)


def test_a_group_column_is_compared_by_default_and_the_score_keeps_its_curves(cli, write_events):
    file = write_events("0,1,2", group=COHORT["grade"], score=COHORT["score"])
    result = cli("analyze", "survival", file, "--competing-event", 2, "--bootstraps", 0, "--json")
    by_score, by_group, _ = result["competing_risks"]["cumulative_incidence"]
    assert by_score["by"] == "third of the score"
    assert by_group["gray_test"]["chi_square"] == pytest.approx(EXPECTED["gray"][0])


def test_the_flags_give_the_models_of_r_and_a_page(cli, tmp_path):
    options = "--column", "event=status", "--competing-event", 2, "--entry", "entry", "--strata", "site"
    page = tmp_path / "page.html"
    result = cli(
        "analyze",
        "survival",
        FILE,
        *options,
        *FORMULA,
        *REFERENCES,
        "--bootstraps",
        0,
        "--report",
        page,
        "--json",
    )
    terms = result["competing_risks"]["fine_gray"]["multivariable"]["terms"]
    assert [term["coefficient"] for term in terms] == pytest.approx(
        EXPECTED["fine-gray, entry, strata"][:7], abs=1e-5
    )
    assert all(text in page.read_text() for text in ("age, per 10", "Number at risk", "grade = 3"))


def test_python_takes_mappings_and_needs_no_score(tmp_path):
    file = write_table(
        tmp_path / "a.csv", **{name: COHORT[name] for name in ("truth", "age", "arm", "grade")}
    )
    result = caselock.analyze_association(
        file, adjust="age", per={"age": 10}, interaction="arm:grade", reference={"grade": 1}
    )
    per_year = caselock.analyze_association(
        file, adjust=["age", "arm"], interaction="grade:arm", categorical="grade"
    )
    assert result.to_frame()["estimate"][0] == pytest.approx(per_year.to_frame()["estimate"][0] ** 10)
    assert list(result.to_frame("interactions")["modifier_value"]) == ["1", "2", "3"]
    assert "age, per 10: odds ratio" in result.summary()


def test_an_effect_in_a_level_with_one_arm_is_not_estimated():
    arm = np.where(COHORT["grade"] == 1, "control", COHORT["arm"])
    frame = {"arm": arm, "grade": COHORT["grade"]}
    options = {"reference": {"grade": "1", "arm": "control"}, "interactions": [("arm", "grade")]}
    model = associate(None, COHORT["truth"], adjust=frame, **options).logistic
    in_grade_3 = COHORT["grade"] == 3
    alone = associate(arm[in_grade_3] == "drug", COHORT["truth"][in_grade_3]).logistic
    first, _, third = model.interactions[0].ratios
    assert first.ratio.estimate is None
    assert third.ratio.model_dump() == pytest.approx(alone.terms[0].odds_ratio.model_dump())


@pytest.mark.parametrize(
    ("max_time", "unit", "axis_unit", "step"),
    [
        (7043, "days", "years", 5 * 365.25),
        (2659, "Days", "years", 2 * 365.25),
        (400, "days", "months", 2 * 365.25 / 12),
        (282, "months", "years", 60),
        (30, "months", "months", 6),
        (1.6, "years", "months", 0.25),
        (130, None, None, 24),
        (9, None, None, 2),
    ],
)
def test_ticks_fall_on_whole_years_or_months(max_time, unit, axis_unit, step):
    axis = choose_time_axis(max_time, unit)
    assert axis.unit == axis_unit
    assert axis.ticks == pytest.approx(np.arange(0, max_time + 1e-9, step))


def test_the_unit_comes_from_the_header_and_the_ticks_ignore_the_landmarks(tmp_path):
    file = write_table(tmp_path / "a.csv", OS_MONTHS=COHORT["time"] * 2, event=COHORT["status"] > 0)
    result = caselock.analyze_survival(file, columns={"time": "OS_MONTHS"}, at=7, horizon=24)
    assert result.time_axis.ticks == [0, 12, 24, 36, 48, 60]
    assert result.kaplan_meier[0].groups[0].at_risk[1] == (COHORT["time"] >= 6).sum()
    assert result.summary().startswith("Survival without the event at 2 years")
