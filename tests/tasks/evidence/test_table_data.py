"""`caselock analyze` on users' tables."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from benchmarks.evidence_coverage import simulate_binormal, simulate_follow_up
from caselock.cli import caselock
from caselock.errors import CaselockError
from caselock.stats import compute_auc
from caselock.tasks.evidence.variables import parse_variable
from tests.samples import write_table

MARKUP = "<b>$x^2$ & _y"


@pytest.fixture
def columns():
    rng = np.random.default_rng(0)
    scores, truth = simulate_binormal(rng, 120, 240, 0.9)
    time, event, _ = simulate_follow_up(rng, 360)
    return {
        "score": expit(scores - 1),
        "other": rng.random(360),
        "truth": truth * 1,
        "initial": (truth ^ (rng.random(360) < 0.1)) * 1,
        "time": time,
        "event": np.where(event, "1:DECEASED", "Living"),
        "age": rng.integers(30, 80, 360),
        "site": rng.choice([MARKUP, "North", "north "], 360),
        "deferred": rng.choice(["yes", ""], 360),
        "cohort": ["Training", "A", "B"] * 120,
    }


@pytest.mark.parametrize(
    "arguments",
    [
        "validation --rule-out 0.2 --rule-in 0.9",
        "subgroups --subgroup site --rule-out 0.2",
        "concordance",
        "prioritization --clinical age --clinical site --threshold 0.5",
        "association --adjust site --adjust age",
        "compare --model score --model other",
        "survival --adjust site --group site",
    ],
)
def test_each_report_counts_its_rows_and_escapes_markup(cli, tmp_path, columns, arguments):
    columns["truth"] = ["NA", "", *columns["truth"][2:]]
    columns["time"] = ["NA", "", *columns["time"][2:]]
    file = write_table(tmp_path / "<i>.csv", **columns, data_note=["Simulated"] * 360)
    kind, *options = arguments.split()
    page, figures = tmp_path / "out" / "page.html", tmp_path / "figures"
    result = cli("analyze", kind, file, *options, "--report", page, "--figures", figures, "--json")

    assert (result["rows"], result["dropped_rows"], result["data_note"]) == (360, 2, "Simulated")
    assert result["analysed_rows"] + result["other_cohort_rows"] == 358
    assert json.loads(page.with_suffix(".json").read_text()).items() <= result.items()
    html = page.read_text()
    assert "Left out: 2 because" in html
    assert not any(text in html for text in ("<b>$", "<i>", "None", "nan"))
    assert len(result["figures"]) == html.count("<figure>") > 0
    for path in result["figures"]:
        assert "Simulated" in "".join(ElementTree.parse(path).getroot().itertext())


def test_thresholds_and_cut_offs_come_from_the_internal_cohort_alone(cli, tmp_path, columns):
    file = write_table(tmp_path / "a.csv", **columns)
    training = write_table(tmp_path / "b.csv", **{name: values[::3] for name, values in columns.items()})
    targets = "--npv", 0.8, "--sensitivity", 0.8
    threshold = cli("analyze", "thresholds", training, *targets, "--json")["rule_out"]["threshold"]
    result = cli("analyze", "validation", file, *targets, "--json")
    assert result["thresholds"]["rule_out"] == threshold
    missed = (columns["score"] <= threshold) & (columns["truth"] == 1)
    assert [cohort["at_thresholds"]["missed_positives"] for cohort in result["cohorts"]] == [
        missed[offset::3].sum() for offset in range(3)
    ]
    assert len(result["sites"]) == 2

    result = cli("analyze", "survival", file, "--bootstraps", 0, "--json")
    assert (result["risk_groups"]["cutoff"], result["cases"]) == (np.sort(columns["score"][::3])[60], 240)
    single_cohort = cli("analyze", "survival", file, "--bootstraps", 0, "--cohort", "B", "--json")
    assert result["cohorts"][1]["c_index"] == single_cohort["c_index"] != result["c_index"]


@pytest.mark.parametrize("command", ["validation --bootstraps 0", "subgroups"])
def test_certified_thresholds_respect_the_sensitivity_and_prevalence(cli, tmp_path, columns, command):
    file = write_table(tmp_path / "a.csv", **columns)

    def analyze(*targets):
        return cli("analyze", *command.split(), file, "--npv", 0.8, *targets, "--json")

    by_default = analyze()  # the 40 internal positives cannot certify a sensitivity of 0.95
    assert by_default["thresholds"] is None
    assert "59" in " ".join(by_default["remarks"])
    in_cohort, in_use = analyze("--sensitivity", 0.6), analyze("--sensitivity", 0.6, "--prevalence", 0.4)
    assert in_use["thresholds"]["rule_out"] < in_cohort["thresholds"]["rule_out"]


def test_a_model_that_memorised_its_training_cohort_gains_nothing_by_it(cli, tmp_path, columns):
    columns["other"] = columns["score"].copy()
    columns["other"][::3] = columns["truth"][::3]
    file = write_table(tmp_path / "a.csv", **columns)
    text = cli("analyze", "compare", file, "--model", "other", "--model", "score")
    assert "In 240 cases, the AUC of other minus that of score is 0." in text


def test_without_a_truth_models_are_compared_on_survival(cli, tmp_path, columns):
    del columns["truth"]
    file = write_table(tmp_path / "a.csv", **columns)
    result = cli("analyze", "compare", file, "--model", "score", "--model", "other", "--json")
    single_model = cli("analyze", "survival", file, "--column", "score=other", "--bootstraps", 0, "--json")
    assert (result["cases"], result["models"][1]["c_index"]["estimate"]) == (
        240,
        single_model["c_index"]["estimate"],
    )
    assert [cohort["name"] for cohort in result["cohorts"]] == ["A", "B"]
    misspelt = "--model", "score", "--model", "other", "--column", "truth=lable"
    assert "lable" in cli("analyze", "compare", file, *misspelt, exit_code=1)


def test_commands_import_only_the_libraries_that_they_use(tmp_path, columns):
    script = """if True:
        import sys
        from caselock.cli import caselock
        for line in sys.argv[1:]:
            caselock(line.split(), standalone_mode=False)
            print(*sys.modules, file=sys.stderr)
    """
    write_table(
        tmp_path / "a.csv", score=columns["other"], **{n: columns[n] for n in ("truth", "age", "deferred")}
    )
    lines = ["analyze compare a.csv --model score --model age", "analyze subgroups a.csv"]
    lines += ["readers simulate r.csv --preset panel", "analyze agreement r.csv"]
    process = subprocess.run(
        [sys.executable, "-c", script, *lines], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    loaded = [set(line.split()) for line in process.stderr.splitlines()]
    assert "scipy.special" not in loaded[1]
    assert not loaded[3] & {"duckdb", "lifelines", "matplotlib", "pandas", "scipy.stats", "statsmodels"}


def test_pending_outcomes_are_dropped_and_a_patient_column_identifies_patients(cli, tmp_path, columns):
    columns["truth"] = ["Pending", "[Not Available]", *columns["truth"][2:]]
    del columns["cohort"]
    result = cli(
        "analyze",
        "validation",
        write_table(tmp_path / "a.csv", **columns, Patient=[*range(90)] * 4),
        "--json",
    )
    assert (result["dropped"], result["patients"]) == ({"truth is missing": 2}, 90)


def test_a_censoring_flag_is_not_taken_for_the_event(cli, tmp_path):
    file = write_table(tmp_path / "a.csv", time=[1, 2, 3], censorship=[0, 0, 1], score=[3, 2, 1])
    command = "analyze", "survival", file, "--column", "event=censorship"
    assert "no event" in cli(*command, exit_code=1)
    assert cli(*command, "--positive", 0, "--negative", 1, "--json")["events"] == 2


NUMBER = st.sampled_from(["0", "1", "0.5", "0.25", "2", "7", "-1", "", "1e300", "1e-300"])
FLAG, WORD = st.sampled_from("0011"), st.sampled_from(["train", "a", "a", "b", ""])
FUZZED = [
    "validation --npv 0.5 --sensitivity 0.5 --bootstraps 100",
    "validation --rule-out 0.25 --rule-in 1 --bootstraps 100",
    "subgroups --subgroup site --deferred initial --rule-out 0.25",
    "concordance",
    "prioritization --clinical age --clinical site",
    "association --adjust age --adjust site --correlate age",
    "compare --model score --model age",
    "survival --adjust age --group site --strata initial --bootstraps 100",
    "survival --column event=site --competing-event b --negative train --entry age --interaction "
    "score:initial",
    "association --interaction age:site --strata initial",
    "characteristics --min-group-size 2",
]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(
    st.lists(st.tuples(NUMBER, NUMBER, NUMBER, FLAG, FLAG, FLAG, WORD, WORD), min_size=1, max_size=30),
    st.sampled_from(FUZZED),
)
def test_any_small_table_gives_a_result_or_a_message(tmp_path_factory, rows, arguments):
    names = "score", "age", "time", "truth", "event", "initial", "site", "cohort"
    file = write_table(
        tmp_path_factory.getbasetemp() / "fuzz.csv", **dict(zip(names, zip(*rows, strict=True), strict=True))
    )
    kind, *options = arguments.split()
    result = CliRunner().invoke(caselock, ["analyze", kind, str(file), *options], catch_exceptions=False)
    assert result.stderr if result.exit_code else "Analysed" in result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such file names")
def test_file_names_that_are_not_utf8_are_printed_with_a_replacement_character(cli, tmp_path, columns):
    (directory := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    file = write_table(directory.with_suffix(".csv"), **columns)
    command = "analyze", "concordance", file, "--figures", directory
    result = cli(*command, "--json")
    assert result["source"] == "caf\ufffd.csv"
    assert result["figures"] == [f"{tmp_path}/caf\ufffd/{path.name}" for path in directory.iterdir()] != []
    assert f"Figures: {tmp_path}/caf\ufffd" in cli(*command)


def test_a_centre_column_is_read_as_the_site(cli, tmp_path, columns):
    columns["Centre"] = columns.pop("site")
    assert (
        len(cli("analyze", "validation", write_table(tmp_path / "a.csv", **columns), "--json")["sites"]) == 2
    )


def test_a_report_does_not_replace_the_users_json(cli, tmp_path, columns):
    file, user_json = write_table(tmp_path / "a.csv", **columns), tmp_path / "notes.json"
    user_json.write_text("{}")
    assert "replace" in cli("analyze", "concordance", file, "--report", tmp_path / "notes.html", exit_code=1)
    assert user_json.read_text() == "{}"


@pytest.mark.parametrize(
    ("biopsy", "surgery", "compared"),
    [("pos neg 1 pos", "Positive Negative Positive equivocal", 3), ("0 1 2 3", "0 1+ 2+ 2+", None)],
)
def test_the_two_stages_may_spell_a_result_differently(cli, tmp_path, biopsy, surgery, compared):
    file = write_table(
        tmp_path / "a.csv", biopsy=biopsy.split(), surgery=surgery.split(), score=[0.9, 0.1, 0.8, 0]
    )
    result = cli("analyze", "concordance", file, "--json")
    assert result["agreement"]["count"] == 3
    assert (result["model"] and result["model"]["cases"]) == compared


def test_a_training_patient_is_not_external_and_a_patient_counts_once(cli, tmp_path, columns):
    file = write_table(tmp_path / "a.csv", **columns, patient_id=["p", "P", "q", "r", "q", *range(355)])
    assert cli("analyze", "association", file, "--json")["dropped"] == {
        "the patient is also in an internal cohort": 1,
        "the patient has an earlier row": 1,
    }


def test_a_score_for_each_class_is_found_by_its_name(cli, tmp_path):
    scores = {"Score IDC": [3, 2, 1, 1, 2.5, 0], "score_fa": [0, 0, 5, 4, 1, 2], "p_udh": [0, 0, 0, 0, 1, 1]}
    file = write_table(tmp_path / "a.csv", truth=["idc", "IDC", "FA", "FA", "udh", "udh"], **scores)
    result = cli("analyze", "validation", file, "--column", "score_udh=p_udh", "--json")
    assert result["auc"]["estimate"] == pytest.approx((7 / 8 + 1 + 1) / 3)


def test_join_matches_ids_regardless_of_order_and_letter_case(cli, tmp_path):
    first = write_table(
        tmp_path / "a.csv", patient_id=["a-1", "b-1", "c-1", "d-1", "e-1"], score=[1, 2, 3, 4, 5]
    )
    second = write_table(tmp_path / "b.csv", id=["D", "c", "b", "a", "z"], truth=[1, 0, 1, 0, 1])
    options = ("--join", second, "--on", "patient_id=id", "--patient-id-pattern", "(.)-", "--json")
    result = cli("analyze", "validation", first, *options)
    assert result["auc"]["estimate"] == compute_auc([1, 2, 3, 4], [0, 1, 0, 1])
    assert result["dropped"] == {"b.csv has no row for it": 1}


def test_aucs_from_a_paper_can_be_ranked(cli, tmp_path):
    file = write_table(tmp_path / "a.csv", cohort=range(6), new=[0.9] * 6, old=np.arange(80, 86) / 100)
    text = cli("analyze", "compare", file, "--aucs", "--model", "new", "--model", "old")
    assert "new is higher in 6 and lower in 0 of 6 cohorts (Wilcoxon p = 0.031)" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("validation --column site=nowhere", 'no column "nowhere"'),
        ("validation --column sight=site", '"sight" is not one of'),
        ("validation --cohort C", "There are: A, B, Training"),
        ("validation --rule-out 0.5 --rule-in 0.4", "overlap"),
        ("validation --prevalence 0.3", "Add --npv"),
        ("validation --rule-out 0.1 --sensitivity 0.9", "single source"),
        ("validation --bootstraps 5", "from 100"),
        ("subgroups --subgroup site=South", 'No case has "South"'),
        ("subgroups --subgroup age", "limit is 30"),
        ("subgroups --deferred site", "not yes or no"),
        ("association --adjust score", "already a part"),
        ("association --adjust patient_id", "already a part"),
        ("association --correlate site", "holds text"),
        ("association --categorical age", "not one of the variables"),
        ("compare --model score", "two models"),
        ("survival --column event=site", "--positive and --negative"),
        ("survival --join FILE", "--on FIRST=OTHER"),
        ("survival --join FILE --on age", "is there twice"),
        ("survival --join FILE --on age=time", "no value of time"),
        ("concordance --column biopsy=site", "no result in common"),
        ("concordance --report page.pdf", ".html"),
    ],
)
def test_invalid_options_give_an_explanatory_error(cli, tmp_path, columns, arguments, message):
    file = write_table(tmp_path / "a.csv", **columns)
    kind, *options = (file if word == "FILE" else word for word in arguments.split())
    assert message in cli("analyze", kind, file, *options, exit_code=1)


@given(
    st.lists(st.integers(-9999, 9999), min_size=1),
    st.sampled_from(".,"),
    st.sampled_from([None, "-", "[Not Available]"]),
)
def test_numbers_in_a_covariate_are_parsed_with_either_decimal_mark(hundredths, mark, missing_cell):
    text = [f"{value / 100:.2f}".replace(".", mark) for value in hundredths]
    assert parse_variable(pl.Series("x", [*text, missing_cell]), set(), None).to_list() == [
        *(value / 100 for value in hundredths),
        None,
    ]


def test_spellings_of_one_result_are_one_level_and_an_unknown_measurement_is_missing():
    assert parse_variable(pl.Series("er", ["pos", "Positive", "pos", "neg"]), set(), None).n_unique() == 2
    assert parse_variable(pl.Series("age", [*map(str, range(40, 60)), "Unknown"]), set(), None).count() == 20


def test_a_measurement_with_a_stray_word_does_not_become_a_category():
    assert parse_variable(pl.Series("x", ["1", "2", "X", "x", "x"]), set(), None).to_list() == list("12xxx")
    with pytest.raises(CaselockError, match='">89" in age is not a number'):
        parse_variable(pl.Series("age", [*map(str, range(40, 60)), ">89"]), set(), None)
