"""Several endpoints on the same slides or feature files."""

import json
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from caselock.demos.slide_data import is_malignant
from caselock.errors import CaselockError
from caselock.scorers.slides import training
from caselock.slides import embedding
from caselock.slides.formats.features import Features, write_features
from caselock.tasks import decide
from caselock.tasks.governance.audit import build_audit
from caselock.tasks.locking.train import train_model
from caselock.tasks.scoring.heatmaps import write_heatmaps
from caselock.tasks.study import Study, read_template
from tests.lab import SLIDE_CASES, Lab

FROM_FEATURES = """
    intake.settle_seconds = 0
    [scorer]
    kind = "slides"
    training = { max_epochs = 3, learning_rate = 2e-3 }
    [endpoints.mass]
    labels = { classes = ["fa", "udh", "idc"], positive_class = "idc" }
    targets = { npv = 0.9, method = "empirical" }
    [endpoints.os]
    survival.time_unit = "years"
"""


def write_feature_file(lab, name, kind, seed, width=8, encoder="uni"):
    values = np.random.default_rng(seed).normal(size=(12, width)).astype(np.float32)
    values[:4, kind] += 5
    coords = np.array([[256 * (n % 4), 256 * (n // 4)] for n in range(12)])
    write_features(lab.root / "slides" / name, Features(values, coords, encoder=encoder))


@pytest.fixture(scope="module")
def _features_ingested_once(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("features") / "study", FROM_FEATURES)
    for n in range(75):
        write_feature_file(lab, f"{n}.h5", n % 3, n)
    rows = [f"c{n},p{n},2020-01-01,{n}.h5" for n in range(75)]
    lab.ingest_cases(*rows[:60], header=SLIDE_CASES, cohort="training")
    lab.ingest_cases(*rows[60:], header=SLIDE_CASES, cohort="calibration")
    outcomes = [f"c{n},mass,{('FA', 'UDH', 'IDC')[n % 3]}," for n in range(75)]
    outcomes += [f"c{n},os,{int(n % 4 > 0)},{(9, 5, 1)[n % 3] + n / 100}" for n in range(75)]
    lab.ingest_outcomes(
        *(f"{row},2025-01-01" for row in outcomes), header="case_id,endpoint,label,time,reported_at"
    )
    return lab


@pytest.fixture
def features_lab(_features_ingested_once, tmp_path):
    return _features_ingested_once.copy(tmp_path / "study")


def test_classes_and_survival_from_feature_files(features_lab):
    lab = features_lab
    assert train_model(lab.study, "mass").macro_auc > 0.9
    assert train_model(lab.study, "os").c_index > 0.7
    lab.lock("mass"), lab.lock("os")
    for name, kind, options in [
        ("fa", 0, {}),
        ("idc", 2, {}),
        ("wide", 0, {"width": 9}),
        ("other", 0, {"encoder": "x"}),
    ]:
        write_feature_file(lab, f"{name}.h5", kind, 100, **options)
    lab.write_slide("image.tif")
    lab.ingest_slide_cases(fa="fa.h5", idc="idc.h5", wide="wide.h5", other="other.h5", image="image.tif")
    assert [(scoring.decided, scoring.unscored) for scoring in decide.score(lab.study).endpoints] == [
        (5, 3)
    ] * 2

    scored = lab.read_decisions().drop_nulls("score")
    for case, score, details in scored.filter(endpoint="mass").select("case_id", "score", "details").rows():
        classes = json.loads(details)["classes"]
        assert (max(classes, key=classes.get), classes["idc"]) == (case, score)
    assert scored.filter(endpoint="os")["risk_group"].to_list() == ["low", "high"]
    assert write_heatmaps(lab.study) == 4
    assert build_audit(lab.study).ok

    # Alone, a case gets the same score. Drawn later, without the attention in memory, it gets the same map.
    lab.ingest_slide_cases(alone="idc.h5")
    decide.score(lab.study)
    assert lab.read_decisions().filter(pl.col("case_id").is_in(["alone", "idc"]))["score"].n_unique() == 2
    drawn = {path: path.read_bytes() for path in lab.root.glob("heatmaps/*/*")}
    shutil.rmtree(lab.root / "heatmaps")
    assert (write_heatmaps(lab.study), len(drawn)) == (6, 8)
    assert {path: path.read_bytes() for path in drawn} == drawn


def test_scoring_feature_files_does_not_import_torch():
    script = "import sys, caselock.scorers.slides.model; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_cohort_too_large_for_memory_gives_the_same_model(features_lab, monkeypatch):
    features_lab.edit("max_epochs = 3", "max_epochs = 1")
    in_memory = train_model(features_lab.study, "mass").digest
    monkeypatch.setattr(training, "BAGS_IN_MEMORY_BYTES", 2_000)
    assert train_model(features_lab.study, "mass").digest == in_memory


def test_one_slide_under_two_patients_stops_training(features_lab):
    write_feature_file(features_lab, "1.h5", 0, 0)
    with pytest.raises(CaselockError, match="Patients P0 and P1 have the same slide"):
        train_model(features_lab.study, "mass")


def test_training_without_its_slides_names_the_slide_directory(slide_lab):
    with pytest.raises(CaselockError, match=r"29 of 29 cases: a slide has not arrived.\n.*slides$"):
        train_model(slide_lab.study, "malignancy")


def test_a_second_endpoint_embeds_nothing_again(slide_lab, monkeypatch):
    slide_lab.edit("[intake]", f"[intake]\nslide_folder = '{slide_lab.development}'")
    second = 'scorer = { kind = "slides", encoder.folder = "untrained-encoder", training.max_epochs = 1 }'
    slide_lab.edit("[monitoring]", f"[endpoints.er]\n{second}\n[monitoring]")
    slide_lab.ingest_outcomes(*(f"G{n:03},er,{int(not is_malignant(n))},2026-01-01" for n in range(28)))
    monkeypatch.delattr(embedding, "_compute_features")
    assert train_model(slide_lab.study, "er").training.cases == 28


@pytest.mark.parametrize(
    ("name", "endpoint"),
    [("pre-operative", "her2_status"), ("intra-operative", "margin"), ("post-operative", "tp53_mutation")],
)
def test_every_endpoint_of_a_template_reads_slides_and_has_something_to_lock(tmp_path, name, endpoint):
    study = Study.create(tmp_path / "study", read_template(name))
    assert endpoint in study.scorers
    assert {scorer.kind for scorer in study.scorers.values()} == {"slides"}
    assert all(policy.is_lockable for policy in study.policies.values())
