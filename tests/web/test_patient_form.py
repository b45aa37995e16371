"""The form for one patient, against the decisions that the same values get from a file."""

import html
import json
import re

import polars as pl
import pytest
from playwright.sync_api import expect

from caselock.errors import CaselockError, LockTimeoutError
from caselock.reports.formats import format_percent
from caselock.schemas.safety import Scope
from caselock.storage import faults
from caselock.storage.controls import read_controls
from caselock.tasks.governance.release import suspend_endpoint
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.outcomes import ingest_outcomes
from caselock.tasks.locking.train import train_model
from caselock.tasks.omics.ingest import ingest_matrix
from caselock.tasks.patient.assessment import assess_patient
from caselock.tasks.patient.entries import InvalidInputsError, Upload
from caselock.tasks.patient.models import read_patient_model
from tests.lab import Lab
from tests.tabular.cohorts import simulate_patients, write_matrix, write_sets
from tests.tasks.therapy.cohorts import simulate_table
from tests.web.harness import assert_accessible

SETTINGS = """
    [intake]
    undated = true

    [endpoints.therapy]
    eligibility.specimen = ["biopsy"]

    [endpoints.therapy.scorer]
    kind = "therapy"
    learner = "shrinkage"
    features = ["x1", "x2", "x3"]
    refits = 10
    repeats = 1
    plans.TP1 = { requires = { her2_status = "positive" } }
    plans.TP2 = { requires = { her2_status = "negative" } }
    plans.TP3 = { requires = { her2_status = "positive" } }
    plans.TP4 = { requires = { her2_status = "negative" } }

    [endpoints.pcr]
    eligibility.specimen = ["profiled"]
    targets = { method = "empirical", npv = 0.9 }

    [endpoints.pcr.scorer]
    kind = "response"
    subtype = ["er"]
    clinical = ["grade"]
    layers.protein = ["rna_growth"]
    matrices = ["rna"]
    gene_sets = "hallmark.gmt"
    repeats = 1
    beside = []

    [endpoints.nodes]
    eligibility.specimen = ["profiled"]
    scorer = { kind = "tabular", features = ["rna_growth", "rna_immune"] }
    targets = { method = "empirical", ppv = 0.8 }
"""
NEW = simulate_patients(2, 3, "N")
FIRST = NEW.table.row(0, named=True)
THERAPY = {"specimen": "biopsy", "her2_status": "positive", "x1": "0.5", "x2": "-0.25", "x3": "0"}
PROFILED = {"specimen": "profiled"} | {n: str(FIRST[n]) for n in ("er", "grade", "rna_growth", "rna_immune")}


@pytest.fixture(scope="module")
def _decided(tmp_path_factory):
    """A live workspace that has decided THERAPY and PROFILED from a file."""
    lab = Lab(tmp_path_factory.mktemp("patient") / "study", SETTINGS)
    write_sets(lab.root / "hallmark.gmt")
    treated = simulate_table(300).with_columns(specimen=pl.lit("biopsy"), endpoint=pl.lit("therapy"))
    outcomes = [treated.select("case_id", "endpoint", "received", "rcb", label="response")]
    cohorts = {"training": simulate_patients(100, 1, "T"), "calibration": simulate_patients(120, 2, "C")}
    for cohort, patients in cohorts.items():
        cases = patients.table.with_columns(case_id="id", patient_id="id", specimen=pl.lit("profiled"))
        outcomes += [cases.select("case_id", endpoint=pl.lit(name), label="pCR") for name in ("pcr", "nodes")]
        parts = [cases, treated] if cohort == "training" else [cases]
        inputs = pl.concat(parts, how="diagonal").select(
            pl.selectors.by_name("case_id", "patient_id", *(THERAPY | PROFILED), require_all=False)
        )
        ingest_cases(lab.study, inputs, cohort)
        ingest_matrix(lab.study, write_matrix(lab.write_file(), patients.rna), "rna")
    ingest_outcomes(lab.study, pl.concat(outcomes, how="diagonal_relaxed"))
    for endpoint in lab.study.scorers:
        train_model(lab.study, endpoint)
        lab.lock(endpoint)
    lab.record_change("mode", "live")
    rows = [{"case_id": name, "patient_id": name} | row for name, row in (("A", THERAPY), ("N0", PROFILED))]
    ingest_cases(lab.study, pl.DataFrame(rows))
    ingest_matrix(lab.study, write_matrix(lab.root / "two.csv", NEW.rna), "rna")
    write_matrix(lab.root / "one.csv", NEW.rna.select_samples(["N0"]))
    lab.score()
    lab.decisions = {row["endpoint"]: row for row in lab.read_decisions().iter_rows(named=True)}
    return lab


@pytest.fixture
def lab(_decided, tmp_path):
    return _decided.copy(tmp_path / "study")


def assess(lab, endpoint, texts, **files):
    uploads = {layer: Upload(name, (lab.root / name).read_bytes()) for layer, name in files.items()}
    _, model = read_patient_model(lab.study, endpoint)
    return assess_patient(lab.study, model, texts, uploads, "clinical lead", is_blinded=False)


def post_form(client, lab, endpoint="therapy", texts=THERAPY, **fields):
    lock_id = read_patient_model(lab.study, endpoint)[1].stored.lock_id
    inputs = {f"input-{name}": text for name, text in texts.items()}
    return client.post("/patient", data={"endpoint": endpoint, "lock_id": lock_id, **inputs, **fields})


def has_sheet(response):
    return 'id="sheet"' in response.text


def test_the_form_gives_what_a_file_gives_and_stores_nothing(_decided, lab):
    paths = sorted(lab.study.workspace.profiles.rglob("*")), lab.study.workspace.head_file.read_bytes()
    advice = assess(lab, "therapy", THERAPY | {"x1": " 0,5 ", "her2_status": "POS"}).therapy.advice
    stored = json.loads(_decided.decisions["therapy"]["details"])
    assert advice.model_dump(mode="json", exclude_defaults=True) == stored
    assert [plan.plan for plan in advice.plans if plan.excluded == "ineligible"] == ["TP2", "TP4"]

    response = assess(lab, "pcr", PROFILED, rna="one.csv")
    assert response.probability.value == pytest.approx(_decided.decisions["pcr"]["score"], abs=1e-12)
    shap = json.loads(_decided.decisions["pcr"]["details"])["shap"]
    assert (response.drivers[0].name, response.drivers[0].effect) == next(iter(shap.items()))
    assert response.probability.subtype == json.loads(_decided.decisions["pcr"]["details"])["subtype"]
    assert response.probability.calibration_patients < 120

    tabular = assess(lab, "nodes", PROFILED)
    assert tabular.probability.value == pytest.approx(_decided.decisions["nodes"]["score"], abs=1e-12)
    assert tabular.probability.calibration_patients == 120
    assert paths == (
        sorted(lab.study.workspace.profiles.rglob("*")),
        lab.study.workspace.head_file.read_bytes(),
    )
    assert not list(lab.study.workspace.cache.glob(".patient-*"))


def test_a_driver_is_the_change_from_the_typical_value(lab):
    def predict_leading(texts, plan):
        return next(p for p in assess(lab, "therapy", texts).therapy.advice.plans if p.plan == plan).predicted

    tabular, therapy = assess(lab, "nodes", PROFILED), assess(lab, "therapy", THERAPY)
    driver = tabular.drivers[0]
    typical = assess(lab, "nodes", PROFILED | {driver.name: str(driver.reference)})
    assert driver.effect == pytest.approx(tabular.probability.value - typical.probability.value)
    driver, plan = therapy.drivers[0], therapy.therapy.advice.leading
    own, typical = (predict_leading(THERAPY | c, plan) for c in ({}, {driver.name: str(driver.reference)}))
    assert driver.effect == pytest.approx(own.estimate - typical.estimate)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("x1", "", "x1 is missing"),
        ("x1", "high", '"high" in x1'),
        ("x1", "inf", "x1"),
        ("x1", "1,234", '"1,234" in x1'),
        ("x1", "500", "outside its range"),
        ("specimen", "skin", "applies only if specimen is biopsy"),
        ("specimen", "unknown", "specimen is missing"),
    ],
)
def test_an_invalid_value_is_refused_and_kept(_decided, open_site, name, text, message):
    response = post_form(
        open_site(_decided).create_client("pathologist"), _decided, texts=THERAPY | {name: text}
    )
    assert (response.status_code, has_sheet(response)) == (422, False)
    assert message in html.unescape(
        re.search(r'class="(field-error|notice danger)[^>]*>.*', response.text, re.S)[0]
    )
    assert 'value="-0.25"' in response.text


def test_a_profile_must_be_one_readable_sample(lab):
    (lab.root / "empty.csv").touch()
    for files, message in (
        ({}, "needs this file"),
        ({"rna": "two.csv"}, "has 2 samples"),
        ({"rna": "empty.csv"}, "it is empty"),
    ):
        with pytest.raises(InvalidInputsError) as raised:
            assess(lab, "pcr", PROFILED, **files)
        assert message in raised.value.field_errors["rna"]


def test_a_wide_layer_is_uploaded_as_a_table(_decided, lab, monkeypatch):
    monkeypatch.setattr("caselock.tasks.patient.fields.MAX_TYPED_LAYER_COLUMNS", 0)
    files = {"rna": "one.csv", "protein values": "layer.csv"}
    (lab.root / "layer.csv").write_text(f"\ufeffid;RNA growth\r\nN0;{PROFILED['rna_growth']}\r\n")
    probability = assess(lab, "pcr", PROFILED | {"rna_growth": ""}, **files).probability
    assert probability.value == pytest.approx(_decided.decisions["pcr"]["score"], abs=1e-12)
    (lab.root / "layer.csv").write_text("id,rna_growth\nN0,1000\n")
    with pytest.raises(CaselockError, match="rna_growth is outside what the model has seen"):
        assess(lab, "pcr", PROFILED, **files)


def test_a_pathologist_gets_no_score_that_would_show_the_audit_sample(_decided, open_site):
    client = open_site(_decided).create_client("pathologist")
    response = post_form(client, _decided, "pcr", PROFILED)
    assert (response.status_code, "audit sample" in response.text) == (422, True)
    assert has_sheet(post_form(client, _decided, "nodes", PROFILED))
    assert "Expected RCB" in post_form(client, _decided).text


def test_silent_mode_needs_a_clinical_lead_and_a_reason_and_is_an_unblinding(lab, open_site):
    lab.set_mode("silent")
    site = open_site(lab)
    assert not has_sheet(post_form(site.create_client("pathologist"), lab, reason="curiosity"))
    client = site.create_client("clinical_lead")
    assert not has_sheet(post_form(client, lab))
    assert "not released for care" in post_form(client, lab, reason="validation").text
    with lab.study.workspace.ledger(read_only=True) as ledger:
        unblindings = [(c.by, c.reason) for c in read_controls(ledger).changes if c.kind == "unblinding"]
    assert unblindings == [("clinical_lead", "validation")]


def test_a_suspension_withholds_the_prediction(lab, open_site):
    client = open_site(lab).create_client("clinical_lead")
    lab.ingest_cases("S,S,skin,North", header="case_id,patient_id,specimen,site")
    suspend_endpoint(lab.study, "therapy", Scope(site="North"), "clinical lead", "a fault")
    sites = ("north", "", "unknown", "South")
    sheets = [has_sheet(post_form(client, lab, texts=THERAPY | {"site": site})) for site in sites]
    assert sheets == [False, False, False, True]
    faults.write_suspension_request(lab.study.workspace, faults.SuspensionRequest())
    assert "This model is suspended" in post_form(client, lab, "nodes", PROFILED).text
    lab.set_mode("suspended")
    assert "This model is suspended" in post_form(client, lab, "nodes", PROFILED).text


def test_a_shadow_lock_is_never_used_and_a_replaced_lock_is_a_conflict(lab, open_site):
    released = read_patient_model(lab.study, "nodes")[1].stored.lock_id
    lab.edit("ppv = 0.8", "ppv = 0.85")
    shadow = lab.lock("nodes").lock_id
    client = open_site(lab).create_client("clinical_lead")
    assert released[:12] in post_form(client, lab, "nodes", PROFILED).text
    response = post_form(client, lab, "nodes", PROFILED, lock_id=shadow)
    assert (response.status_code, has_sheet(response)) == (409, False)


def test_a_busy_ledger_keeps_what_was_typed(_decided, open_site, monkeypatch):
    def raise_timeout(*_):
        raise LockTimeoutError("The ledger is busy.")

    client = open_site(_decided).create_client("pathologist")
    assert client.get("/patient?endpoint=absent").status_code == 404
    client.get("/patient")
    monkeypatch.setattr("caselock.tasks.patient.models.read_patient_model", raise_timeout)
    response = post_form(client, _decided)
    assert (response.status_code, 'value="-0.25"' in response.text) == (503, True)


def test_a_study_without_such_a_model_has_an_empty_state(site):
    assert "No model has a form yet" in site.create_client("pathologist").get("/patient").text


def test_a_clinical_lead_corrects_a_value_and_prints_the_sheet(_decided, lab, open_site, assert_log_omits):
    site, label = open_site(lab), "<b>CASE-77</b>"
    (abandoned := site.workspace.cache / ".patient-abandoned").mkdir(parents=True)
    page = site.open_page("clinical_lead", "/patient?endpoint=pcr")
    assert not abandoned.exists()
    page.get_by_label("Specimen").select_option("profiled")
    page.get_by_label("ER", exact=True).select_option(PROFILED["er"].lower())
    page.get_by_label("Grade").fill("300")
    page.get_by_label("Rna growth").fill(PROFILED["rna_growth"])
    page.get_by_label("Rna", exact=True).set_input_files(lab.root / "one.csv")
    page.get_by_label("Patient or case").fill(label)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Grade")).to_be_focused()
    expect(page.locator(".field-error")).to_contain_text("outside its range")

    page.get_by_label("Grade").fill(PROFILED["grade"])
    page.keyboard.press("Enter")  # the file is still chosen
    sheet = page.locator("#sheet")
    expect(sheet).to_be_focused()
    expect(sheet).to_contain_text(f"a probability of {format_percent(_decided.decisions['pcr']['score'])}")
    expect(sheet).to_contain_text("95% CI")
    expect(sheet).to_contain_text(label)
    assert_accessible(page)
    page.emulate_media(media="print")
    expect(page.locator("#patient-form")).to_be_hidden()
    expect(sheet.get_by_text("The board's decision")).to_be_visible()
    page.emulate_media(media="screen")
    page.get_by_label("Grade").fill("1")
    expect(sheet).to_be_hidden()

    assert page.url.endswith("/patient?endpoint=pcr")
    assert "predict for one patient" in repr(site.read_access_log())
    assert "CASE-77" not in repr(site.read_access_log())
    assert_log_omits("assess patient", "CASE-77", "one.csv")
