import json
import pickle
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caselock
from caselock.errors import CaselockError, FileError, IntegrityError
from caselock.storage import model_container
from caselock.storage.model_container import Container, read_container, write_container
from tests.tasks.therapy.cohorts import (
    build_settings,
    simulate_table,
    single_cross_fit,  # noqa: F401 (an autouse fixture)
    write_table,
)

EXAMPLE = Path(__file__).with_name("format-1.caselock")
"""A model of 60 simulated patients, saved by the first version of the format. It is never rewritten."""
PATIENT = {"her2_status": "negative", "x1": 0.25, "x2": -0.5, "x3": 1.125}


@pytest.fixture(scope="module")
def model():
    return caselock.load_model(EXAMPLE)


def list_value_options(values):
    return [word for name, value in values.items() for word in ("--value", f"{name}={value}")]


def test_the_frozen_example_keeps_its_digest_and_its_prediction(model, cli):
    description = cli("model", "show", EXAMPLE, "--json")
    assert (description["format_version"], description["sha256"][:12]) == (1, "e25610b4dae6")
    assert (description["contains_patient_data"], description["training_rows"]) == (True, 60)
    assert "the rows of 60 training patients" in model.describe().summary(width=200)
    (patient,) = model.predict(PATIENT).patients
    assert (patient.score, patient.advice.basis) == (
        pytest.approx(-0.000000, abs=1e-6),
        "no_clear_preference",
    )


def test_every_form_of_input_gives_the_same_result(model, cli, tmp_path):
    expected = model.predict(PATIENT).patients[0].advice
    (tmp_path / "excel.csv").write_text(
        "\ufeffTumour board;;;;\r\nID;X3;x2;x1;HER2 status\r\n007;1,125;-0,5;0,25; NEG \r\n;;;;\r\n",
        newline="",
    )
    numpy_values = PATIENT | {"x3": np.float64(1.125), "comment": None}
    for data in (numpy_values, pd.Series(PATIENT), pd.DataFrame([PATIENT]), pl.DataFrame([PATIENT])):
        assert model.predict(data).patients[0].advice == expected
    for arguments in (list_value_options(PATIENT), [tmp_path / "excel.csv", "--column", "case_id=ID"]):
        (patient,) = cli("model", "predict", EXAMPLE, *arguments, "--json")["patients"]
        assert patient["advice"] == expected
    assert patient["id"] == "007"


def test_an_invalid_input_withholds_only_its_own_row(model, tmp_path, assert_log_omits):
    rows = ["a,negative,0,0,0", "b,negative,,0,0", "c,negative,99,0,0", "d,equivocal,0,0,0"]
    rows += ["=e,negative,<i>high,0,0", "f,[Not Available],0,0,0"]
    (tmp_path / "new.csv").write_text("\n".join(["case_id,her2_status,x1,x2,x3", *rows, ""]))
    result = model.predict(tmp_path / "new.csv", patients=tmp_path / "out.csv", report=tmp_path / "page.html")
    failures = [patient.failure for patient in result.patients]
    assert failures[:4] == [
        None,
        "x1 is missing",
        "x1 is above the model's range",
        "her2_status is neither positive nor negative",
    ]
    assert (failures[4].startswith('"<i>high" in x1'), failures[5]) == (True, "her2_status is missing")
    assert result.to_frame()["score"].notna().tolist() == [True] + [False] * 5
    assert (result.rows, result.analysed_rows, result.error) == (6, 1, None)
    assert "'=e" in (tmp_path / "out.csv").read_text()
    assert "<i>" not in (tmp_path / "page.html").read_text()
    assert_log_omits("predict with a saved model", "equivocal", "high")


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (list_value_options(PATIENT | {"x1": -999}), 1, "x1 is below the model's range"),
        (list_value_options(PATIENT)[:-2], 1, "no column x3"),
        ([], 2, "give --value NAME=VALUE for each of: her2_status, x1, x2, x3"),
        (["--value", "x1=1", "--value", "x1=2"], 2, "once for each name"),
        ([*list_value_options(PATIENT), "--matrix", f"rna={EXAMPLE}"], 2, "reads no omics matrix"),
    ],
)
def test_a_mistake_names_its_cause(cli, arguments, exit_code, message):
    assert message in cli("model", "predict", EXAMPLE, *arguments, exit_code=exit_code)


def test_a_foreign_later_or_oversized_file_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "model.caselock"
    for content, message in (
        (pickle.dumps(PATIENT), "not a caselock model file"),
        (b"", "not a caselock model file"),
        (EXAMPLE.read_bytes().replace(b"model 1 ", b"model 2 ", 1), "format version 2"),
    ):
        path.write_bytes(content)
        with pytest.raises(FileError, match=message):
            caselock.load_model(path)
    monkeypatch.setattr(model_container, "MAX_FILE_BYTES", 1_000)
    with pytest.raises(FileError, match="exceeds the limit"):
        caselock.load_model(EXAMPLE)


@settings(max_examples=60, derandomize=True)
@given(st.integers(0, EXAMPLE.stat().st_size - 2), st.integers(0, 255))
def test_any_changed_byte_or_truncation_is_refused(tmp_path_factory, index, mask):
    content, path = bytearray(EXAMPLE.read_bytes()), tmp_path_factory.getbasetemp() / "damaged.caselock"
    content[index] ^= mask
    path.write_bytes(content if mask else content[:index])
    with pytest.raises((FileError, IntegrityError)):
        caselock.load_model(path)


def test_converted_line_endings_are_accepted(tmp_path):
    (tmp_path / "windows.caselock").write_bytes(
        b"\xef\xbb\xbf" + EXAMPLE.read_bytes().replace(b"\n", b"\r\n")
    )
    assert read_container(tmp_path / "windows.caselock") == read_container(EXAMPLE)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("manifest", {"kind": "slides"}),
        ("manifest", {"scorer": {"kind": "therapy"}}),
        ("model_file", {"received": [9] * 60}),
        ("model_file", {"features": {"a": 1}}),
        ("model_file", {"revision": 99}),
    ],
)
def test_an_intact_file_with_invalid_content_is_refused(tmp_path, part, change):
    parts = vars(read_container(EXAMPLE))
    changed = json.dumps(json.loads(parts[part]) | change).encode()
    write_container(tmp_path / "model.caselock", Container(**parts | {part: changed}))
    with pytest.raises(FileError, match="does not hold a model"):
        caselock.load_model(tmp_path / "model.caselock")


def test_a_saved_recommender_repeats_its_external_predictions(tmp_path):
    training, external = (simulate_table(70, seed).rename({"x1": "marker"}) for seed in (0, 1))
    (tmp_path / "caselock.toml").write_text(build_settings())
    options = {"settings": tmp_path / "caselock.toml", "columns": {"x1": "marker"}, "folds": 2}
    path = write_table(training, tmp_path / "patients.caselock")
    with pytest.raises(CaselockError, match="is not a model file"):
        caselock.evaluate_therapy(training, save_model=path, **options)
    path = tmp_path / "model.caselock"
    evaluated = caselock.evaluate_therapy(training, external=external, save_model=path, **options)
    expected, predicted = evaluated.to_frame("patients").tail(70), caselock.load_model(path).predict(external)
    columns = ["recommended", "basis", "TP2_estimate", "TP4_upper", "TP3_excluded"]
    pd.testing.assert_frame_equal(predicted.to_frame()[columns], expected[columns].reset_index(drop=True))
    assert (stat.S_IMODE(path.stat().st_mode), b'"P17"' in path.read_bytes()) == (0o600, False)


def test_a_tabular_model_is_exported_with_its_eligibility_and_without_rows(tmp_path):
    scorer = 'scorer = { kind = "tabular", features = ["x1", "x2"] }\neligibility.her2_status = ["negative"]'
    study = caselock.Study.create(tmp_path / "study")
    study.workspace.settings_file.write_text(f"[intake]\nundated = true\n[endpoints.pcr]\n{scorer}\n")
    table = simulate_table(150).rename({"response": "label"}).drop("received", "rcb")
    with pytest.raises(CaselockError, match="has no trained model"):
        study.export_model(tmp_path / "model.caselock")
    study.ingest_cases(table, "training")
    study.ingest_outcomes(table)
    study.train("pcr")
    assert not study.export_model(tmp_path / "model.caselock").contains_patient_data
    eligible, ineligible = (
        caselock.load_model(tmp_path / "model.caselock")
        .predict(PATIENT | {"her2_status": status})
        .patients[0]
        for status in ("Negative", "positive")
    )
    assert 0 < eligible.score < 1
    assert (ineligible.score, ineligible.failure) == (
        None,
        "the model applies only if her2_status is negative",
    )


def test_an_undecided_patient_is_told_what_a_choice_would_take(model):
    assert "roughly 360 training patients, instead of 60" in model.predict(PATIENT).summary()
    assert "Every comparison lacks overlap" in model.predict(PATIENT | {"x1": 8, "x2": -8}).summary()
