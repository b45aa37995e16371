"""The analysis functions agree with their commands, and refuse what the commands refuse."""

import pickle
import re

import numpy as np
import polars as pl
import pytest

import caselock
from caselock.cli import caselock as command_line
from tests.api.cohorts import build_flags, simulate_genes, simulate_patients, simulate_reads

# The command, its function, its table, its options, and a column of its main table.
ANALYSES = [
    ("analyze thresholds", "analyze_thresholds", simulate_patients, {"ppv": 0.8, "npv": 0.85}, "threshold"),
    ("analyze second-review", "analyze_second_review", simulate_patients, {"max_burden": 0.5}, "rescue_rate"),
    (
        "analyze validation",
        "analyze_validation",
        simulate_patients,
        {"bootstraps": 100, "rule_out": 0.1},
        "auc_lower",
    ),
    (
        "analyze subgroups",
        "analyze_subgroups",
        simulate_patients,
        {"subgroup": "histology"},
        "auc_difference",
    ),
    ("analyze concordance", "analyze_concordance", simulate_patients, {"threshold": 0.5}, "estimate"),
    (
        "analyze prioritization",
        "analyze_prioritization",
        simulate_patients,
        {"clinical": "age", "rate": 0.2},
        "ppv",
    ),
    (
        "analyze association",
        "analyze_association",
        simulate_patients,
        {"adjust": ["age", "histology"], "correlate": "age"},
        "estimate",
    ),
    ("analyze compare", "analyze_compare", simulate_patients, {"model": ["score", "other_score"]}, "auc"),
    (
        "analyze survival",
        "analyze_survival",
        simulate_patients,
        {"adjust": "age", "at": [12, 24], "bootstraps": 100},
        "hazard_ratio",
    ),
    (
        "analyze policy",
        "analyze_policy",
        simulate_patients,
        {"adjust": "age", "randomised": True},
        "pcr_value",
    ),
    ("analyze biomarkers", "analyze_biomarkers", simulate_patients, {"adjust": "age"}, "auc"),
    (
        "analyze characteristics",
        "analyze_characteristics",
        simulate_patients,
        {"variable": "age", "by": "histology"},
        "median",
    ),
    ("analyze readers", "analyze_readers", simulate_reads, {"resamples": 100, "margin": 0.05}, "estimate"),
    ("analyze agreement", "analyze_agreement", simulate_reads, {"resamples": 100}, "fleiss_kappa"),
    (
        "omics evaluate",
        "evaluate_response",
        simulate_genes,
        {"outcome": "pCR", "repeats": 1, "beside": "none"},
        "auc",
    ),
    ("omics discover", "discover_features", simulate_genes, {"pooled": True}, "p_value"),
    (
        "therapy evaluate",
        "evaluate_therapy",
        simulate_patients,
        {"plan": ["A", "B"], "feature": "age", "learner": "linear", "folds": 2, "repeats": 1},
        "pcr_value",
    ),
]


@pytest.fixture
def patients():
    return simulate_patients()


@pytest.fixture
def write_csv(tmp_path):
    def write(frame, name="table.csv"):
        frame.to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return write


def test_every_kind_is_compared_with_its_command():
    kinds = {f"analyze {kind}" for kind in command_line.commands["analyze"].commands}
    assert kinds <= {analysis[0] for analysis in ANALYSES}


@pytest.mark.parametrize(
    ("command", "function_name", "simulate", "options", "column"),
    ANALYSES,
    ids=[analysis[1] for analysis in ANALYSES],
)
def test_a_frame_gives_the_json_of_the_command(
    cli, write_csv, pyplot, command, function_name, simulate, options, column
):
    frame = simulate()
    expected = cli(*command.split(), write_csv(frame), *build_flags(options), "--json")
    result = getattr(caselock, function_name)(frame, **options)

    assert result.to_dict() == expected | ({"source": "DataFrame"} if "source" in expected else {})
    assert not expected.keys() & set(dir(caselock.Result))
    assert {key: getattr(result, key) for key in expected} == result.to_dict()
    assert np.isfinite(result.to_frame()[column].astype(float)).any()
    for name in result.table_names:
        assert not result.to_frame(name).map(lambda cell: isinstance(cell, dict | list)).any(axis=None)
    if function_name == "analyze_characteristics":
        with pytest.raises(caselock.CaselockError, match="no figure"):
            result.plot()
    else:
        assert result.plot().has_data()
    assert pickle.loads(pickle.dumps(result)).summary() == result.summary()


def test_the_summary_and_the_page_are_those_of_the_command(cli, write_csv, patients, tmp_path):
    path = write_csv(patients)
    result = caselock.analyze_compare(str(path), model=["score", "other_score"])
    arguments = ("analyze", "compare", path, "--model", "score", "--model", "other_score")
    assert cli(*arguments) == f"{result.summary()}\n" == f"{result!r}\n" == f"{result.summary()!r}\n"
    cli(*arguments, "--report", tmp_path / "command.html")
    result.save_report(tmp_path / "python.html")
    for suffix in ("html", "json"):
        assert (tmp_path / f"python.{suffix}").read_bytes() == (tmp_path / f"command.{suffix}").read_bytes()


def test_column_names_labels_and_frame_types_do_not_change_the_result(patients):
    expected = caselock.analyze_thresholds(patients, npv=0.85).to_dict()
    renamed = patients.rename(columns={"truth": "grade"}).set_index("patient_id")
    renamed["grade"] += 2.0
    options = {
        "columns": {"truth": "grade"},
        "positive": np.int64(3),
        "negative": [2.0],
        "npv": np.float64(0.85),
    }
    assert expected["rule_out"]
    assert caselock.analyze_thresholds(renamed, **options).to_dict() == expected
    assert caselock.analyze_thresholds(pl.from_pandas(patients).lazy(), npv=0.85).to_dict() == expected


def test_a_frame_can_be_joined(patients):
    ages = patients[["patient_id", "age"]].rename(columns={"patient_id": "id"}).iloc[::-1]
    joined = caselock.analyze_association(
        patients.drop(columns="age"), adjust="age", join=ages, on="patient_id=id"
    )
    assert joined.logistic == caselock.analyze_association(patients, adjust=patients.columns[[6]]).logistic


def test_a_matrix_can_be_a_frame_with_an_unnamed_index():
    table = simulate_genes()
    matrix = table.set_index("patient_id").filter(like="rna_").rename(columns=lambda name: name[4:]).T
    result = caselock.discover_features(table[["patient_id", "pCR"]], matrix={"rna": matrix}, pooled=True)
    assert result.to_frame().sort_values("p_value")["feature"].iloc[0] == "G0"


def test_a_training_patient_is_removed_from_an_external_cohort(cli, write_csv, patients):
    patients.loc[1, "patient_id"] = patients.loc[0, "patient_id"]
    result = caselock.analyze_validation(patients, bootstraps=0)
    assert (result.dropped_rows, result.cases) == (1, 159)
    assert (
        result.dropped
        == cli("analyze", "validation", write_csv(patients), "--bootstraps", 0, "--json")["dropped"]
    )


def test_a_training_patient_is_removed_from_an_external_therapy_frame(patients):
    external = simulate_patients(seed=1)
    external.iloc[:7] = patients.iloc[:7]
    result = caselock.evaluate_therapy(
        patients, external=external, plan=["A", "B"], feature="age", learner="linear", folds=2, repeats=1
    )
    assert result.external.patients == 233


@pytest.mark.parametrize(
    ("command", "function_name", "options", "leaking_name"),
    [
        ("analyze policy", "analyze_policy", {"adjust": "marker"}, "marker"),
        ("analyze policy", "analyze_policy", {"adjust": "rcb_class"}, "rcb_class"),
        (
            "therapy evaluate",
            "evaluate_therapy",
            {"plan": ["A", "B"], "feature": "marker", "learner": "linear"},
            "marker",
        ),
    ],
)
def test_a_leaking_column_is_refused_as_by_the_command(
    cli, write_csv, patients, command, function_name, options, leaking_name
):
    table = patients.assign(marker=patients["response"], rcb_class=patients["age"] % 4)
    with pytest.raises(caselock.CaselockError, match=leaking_name) as caught:
        getattr(caselock, function_name)(table, **options)
    output = cli(*command.split(), write_csv(table), *build_flags(options), exit_code=1)
    assert output.strip() == str(caught.value).replace("DataFrame", "table.csv")


def test_a_copy_of_the_outcome_is_no_feature_of_a_response_model():
    table = simulate_genes()
    result = caselock.evaluate_response(
        table.assign(marker=table["pCR"]), outcome="pCR", repeats=1, beside="none"
    )
    assert result.features_by_layer == {"rna": 8}
    assert any("marker" in remark and "copy the outcome" in remark for remark in result.remarks)


def test_an_external_frame_of_training_patients_is_refused():
    table = simulate_genes()
    with pytest.raises(caselock.CaselockError, match="training"):
        caselock.evaluate_response(table, outcome="pCR", external=table.copy(), repeats=1, beside="none")


def test_an_unknown_keyword_gets_a_suggestion(patients):
    with pytest.raises(TypeError, match=re.escape("""'column' (did you mean "columns"?)""")):
        caselock.analyze_thresholds(patients, column={"truth": "label"})


def test_an_error_that_names_a_flag_gives_its_keyword(patients):
    with pytest.raises(caselock.FileError) as caught:
        caselock.analyze_thresholds(patients.rename(columns={"truth": "diagnosis"}))
    assert caught.value.__notes__ == ["In Python, --column is columns="]


@pytest.mark.parametrize(
    ("function_name", "options", "message"),
    [
        ("analyze_thresholds", {"npv": 98}, "npv: Input should be less than or equal to 1"),
        ("analyze_thresholds", {"columns": "truth=label"}, "Pass a mapping"),
        ("analyze_validation", {"cohort": "absent"}, "absent"),
        ("discover_features", {"matrix": {"RNA-seq": "counts.csv"}}, "Choose one of: rna"),
        ("discover_features", {"matrix": "counts.csv"}, "Pass a mapping"),
        ("discover_features", {"steps": -1}, "steps is -1"),
    ],
)
def test_an_invalid_option_is_refused(patients, function_name, options, message):
    with pytest.raises(caselock.CaselockError, match=message):
        getattr(caselock, function_name)(patients, **options)
