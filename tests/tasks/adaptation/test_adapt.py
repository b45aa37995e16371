"""Adapt, compare, train and lock in a workspace."""

import shutil

import pytest

from caselock.demos.slide_data import SETTINGS
from caselock.errors import IntegrityError
from caselock.flows import adapt as flows
from caselock.schemas.adapt import AdaptSettings
from caselock.scorers.slides import jobs
from caselock.slides.digests import digest_files
from caselock.slides.generated import generate_slide
from caselock.slides.inference.adapters import Adapter
from caselock.tasks.adaptation.adapt import resolve_encoder
from tests.lab import SLIDE_CASES, Lab, format_now

STUDY = (
    SETTINGS[: SETTINGS.index("[endpoints")]
    + """
[scorer]
kind = "slides"
encoder.folder = "small"
tiling.tile_px = 128
training.max_epochs = 2

[endpoints.malignancy]
targets = { npv = 1.0, method = "empirical" }

[endpoints.kind]
labels.classes = { none = [], some = [], much = [] }
labels.positive_class = "much"
targets.npv = 0.9

[endpoints.rare]
targets.npv = 0.9

[endpoints.relapse]
survival.time_unit = "months"
"""
)
SMALL = {"steps": 10, "batch": 4, "local_views": 0, "prototypes": 64, "head_width": 32}
OPTIONS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
HELD_OUT = "the slide is of a calibration, external or prospective patient"


@pytest.fixture(scope="module")
def _study_once(tmp_path_factory, base):
    lab = Lab(tmp_path_factory.mktemp("adapt") / "study", STUDY)
    shutil.copytree(base, lab.root / "small")
    for n in range(30):
        generate_slide(lab.root / "slides" / f"{n}.tif", n, 0.3 * (n % 3), size_px=640)
    rows = [f"c{n},p{n},{format_now()},{n}.tif" for n in range(30)]
    lab.ingest_cases(*rows[:21], header=SLIDE_CASES, cohort="training")
    lab.ingest_cases(*rows[21:], header=SLIDE_CASES, cohort="calibration")
    lab.ingest_labels(**{f"c{n}": int(n % 3 > 0) for n in range(30)})
    lab.ingest_outcomes(*(f"c{n},kind,{('none', 'some', 'much')[n % 3]},{format_now()}" for n in range(30)))
    lab.ingest_outcomes(*(f"c{n},rare,{int(n < 3)},{format_now()}" for n in range(30)))
    return lab


@pytest.fixture
def study(_study_once, tmp_path):
    return _study_once.copy(tmp_path / "study")


def test_slides_of_held_out_patients_are_excluded(study, cli):
    directory = study.root / "slides"
    shutil.copy(directory / "1.tif", directory / "copy.tif")
    study.ingest_cases(f"later,P0,{format_now()},not-yet.tif", header=SLIDE_CASES)
    study.ingest_cases(f"twin,twin,{format_now()},copy.tif", header=SLIDE_CASES, cohort="external")
    allowed = {digest_files([directory / f"{n}.tif"]) for n in range(2, 21)}
    for name, files, excluded_count in (("a", [], 2), ("b", sorted(directory.iterdir()), 12)):
        out = study.root / f"{name}.safetensors"
        result = cli("-w", study.root, "slides", "adapt", *files, "-o", out, *OPTIONS, "--json")
        assert result["left_out"] == {HELD_OUT: excluded_count}
        assert set(Adapter.read(out).provenance.slides) == allowed


def test_an_adapter_is_compared_locked_and_pinned(study, cli):
    generate_slide(study.root / "slides" / "unlabelled.tif", 99, size_px=640)
    study.ingest_cases(f"u,u,{format_now()},unlabelled.tif", header=SLIDE_CASES, cohort="training")
    adaptation = cli("-w", study.root, "slides", "adapt", *OPTIONS, "--json")
    assert adaptation["slides"] == 22

    compared = cli("-w", study.root, "slides", "compare", "adapter.safetensors", "--json")
    assert [model["model"] for model in compared["models"]] == ["adapter.safetensors", "small"]
    assert [cohort["name"] for cohort in compared["cohorts"]] == [
        *(f"kind: calibration, {name}" for name in ("much", "none", "some")),
        "malignancy: calibration",
    ]
    assert (compared["tasks"], compared["analysed_rows"]) == (2, 18)
    assert "5 training patients in each class: rare" in compared["remarks"][-2]
    assert "survival endpoint has no AUC: relapse" in compared["remarks"][-1]
    assert "Model comparison" in (study.root / "reports" / "compare-encoders.html").read_text()

    study.edit('encoder.folder = "small"', 'encoder.name = "models/adapters/adapter.safetensors"')
    cli("-w", study.root, "train", "malignancy")
    locked = study.lock().lock
    assert locked.model.fixed["identity"]["digest"] == adaptation["digest"]
    assert locked.thresholds.auc == pytest.approx(compared["cohorts"][-1]["models"][0]["auc"]["estimate"])
    assert study.verify().ok

    study.ingest_cases(
        f"u,u,{format_now()},unlabelled.tif", header=SLIDE_CASES, cohort="calibration", move=True
    )
    assert "was trained on" in cli("-w", study.root, "lock", "malignancy", "--by", "me", exit_code=1)

    path = study.study.workspace.adapters / "adapter.safetensors"
    adapter = Adapter.read(path)
    Adapter({name: 2 * weight for name, weight in adapter.weights.items()}, adapter.provenance).write(path)
    jobs._loaded_encoders.clear()
    study.write_slide("new.tif")
    study.ingest_slide_cases(new="new.tif")
    with pytest.raises(IntegrityError, match="digest"):
        study.score()


def test_one_encoder_under_two_names_ties_because_splits_and_training_are_identical(study, cli):
    shutil.copytree(study.root / "small", study.root / "same")
    options = "--endpoint", "malignancy", "--json"
    result = cli("-w", study.root, "slides", "compare", "small", "same", *options)
    [cohort] = result["cohorts"]
    gap = cohort["models"][1]["auc_difference"]
    assert (cohort["cases"], gap["estimate"], gap["se"] or 0) == (21, 0, 0)


def test_named_encoder_keeps_its_workspace_settings(study):
    study.edit("encoder.folder", 'encoder.name = "uni"\nencoder.precision = "float32"\nencoder.folder')
    named = resolve_encoder(study.study, "uni")
    assert (named.folder, named.precision) == (str(study.root / "small"), "float32")
    assert resolve_encoder(study.study, "virchow2").folder is None


def test_the_flows_task_publishes_progress_and_the_loss_curve(study, monkeypatch):
    bars, pages = [], []
    monkeypatch.setattr(flows, "create_progress_artifact", lambda *_, **__: None)
    monkeypatch.setattr(flows, "update_progress_artifact", lambda _, percent: bars.append(percent))
    monkeypatch.setattr(flows, "create_markdown_artifact", lambda text, **_: pages.append(text))
    path = flows.train_adapter.fn(str(study.root), "mine", "", AdaptSettings(**SMALL), None, False)
    assert path == str(study.study.workspace.adapters / "mine.safetensors")
    assert bars == list(range(10, 101, 10))
    assert "█" in pages[-1]
    assert ".tif" not in "".join(pages)
