"""The scale and the preprocessing that a model was trained with are those that it scores with."""

import json
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

from caselock.errors import IntegrityError
from caselock.schemas.slides import EncoderSettings, FeatureOrigin, Tiling
from caselock.scorers.slides import SlideScorer, bags
from caselock.slides.cache import FeatureCache
from caselock.slides.encoders import load_encoder
from caselock.slides.formats.features import read_origin
from caselock.slides.generated import generate_slide
from caselock.slides.inference.presets import PRESETS
from caselock.slides.mil.model import MilModel
from caselock.tasks.governance.audit import build_audit
from caselock.tasks.locking.train import train_model
from tests.lab import SLIDE_CASES, Lab
from tests.native_faults import read_faulty_features
from tests.slides.models import save_small_encoder

SETTINGS = """
intake.settle_seconds = 0
[scorer]
kind = "slides"
training = { max_epochs = 2, learning_rate = 1e-3 }
[endpoints.malignancy]
targets = { npv = 0.9, method = "empirical" }
"""
TRIDENT = {"target_magnification": 20, "patch_size": 256, "level0_magnification": 40, "encoder": "uni_v1"}


def write_feature_file(path, attributes, seed=0):
    values = np.random.default_rng(seed).normal(size=(6, 8)).astype(np.float32) + 3 * (seed % 2)
    with h5py.File(path, "w") as file:
        file["features"], file["coords"] = values, np.arange(12).reshape(6, 2)
        file["coords"].attrs.update(attributes)
    return path


def create_lab(tmp_path, settings, suffix):
    lab = Lab(tmp_path / "study", settings)
    rows = [f"c{index},p{index},2020-01-01,{index}{suffix}" for index in range(24)]
    lab.ingest_cases(*rows[:18], header=SLIDE_CASES, cohort="training")
    lab.ingest_cases(*rows[18:], header=SLIDE_CASES, cohort="calibration")
    lab.ingest_labels(**{f"c{index}": index % 2 for index in range(24)})
    return lab


def store_as_first_release(patch):
    """Make training and locking store what caselock 0.1 stored."""
    to_bytes, model_dump = MilModel.to_bytes, SlideScorer.model_dump

    def serialise_model(model):
        notes = {
            name: value for name, value in model.notes.items() if name not in ("origin", "tissue_version")
        }
        return to_bytes(replace(model, notes=notes, precision="float64"))

    def serialise_scorer(scorer, **options):
        return model_dump(scorer, **options) | {"tiling": scorer.tiling.model_dump()}

    patch.setattr(MilModel, "to_bytes", serialise_model)
    patch.setattr(SlideScorer, "model_dump", serialise_scorer)
    patch.setattr(Tiling, "apply_default_size", lambda tiling, _: tiling)


@pytest.mark.parametrize(
    ("trained", "changes", "expected"),
    [
        (TRIDENT, {"level0_magnification": 20, "patch_size_level0": 256}, None),
        (TRIDENT, {"target_magnification": "20x"}, None),
        (TRIDENT, {"target_magnification": [5]}, "at 2 um/px, and the model's are at 0.5 um/px"),
        (TRIDENT, {"patch_size": 512}, "512 px a side"),
        (TRIDENT, {"encoder": "uni_v2"}, "another encoder"),
        (
            {"level0_magnification": 40, "patch_size_level0": 512},
            {"level0_magnification": 20},
            "256 um a side",
        ),
        ({"tile_size_um": 256.0, "tile_size_px": 224}, {"tile_size_um": 128.0}, "at 0.571 um/px"),
        ({"tile_size": 256, "unit": "um"}, {"tile_size": 128}, "128 um a side"),
        ({"patch_size": 256, "patch_level": 0}, {"patch_level": 1}, "pyramid level 1"),
        ({"tile_px": 224, "mpp": 0.5}, {"mpp": 0.499}, None),
        ({"tile_px": 224, "mpp": 0.5}, {"mpp": 1.0}, "at 1 um/px"),
        ({"encoder": "midnight", "digest": "a"}, {"digest": "b"}, "another encoder"),
        ({}, TRIDENT, None),
    ],
)
def test_each_tools_attributes_are_compared(tmp_path, trained, changes, expected):
    model_origin = read_origin(write_feature_file(tmp_path / "a.h5", trained))
    origin = read_origin(write_feature_file(tmp_path / "b.h5", trained | changes))
    conflict = origin.describe_conflict(model_origin)
    assert conflict is None if expected is None else expected in conflict


def test_another_scale_or_a_crash_is_excluded_from_training_and_goes_to_review(tmp_path, monkeypatch):
    lab, other_scale = create_lab(tmp_path, SETTINGS, ".h5"), TRIDENT | {"target_magnification": 5}
    directory = lab.root / "slides"
    for index in range(24):  # most files state nothing, which must not hide the conflict among the rest
        attributes = other_scale if index == 0 else TRIDENT if index > 13 else {}
        write_feature_file(directory / f"{index}.h5", attributes, index)
    reason = "its tiles are at 2 um/px, and the model's are at 0.5 um/px"
    assert train_model(lab.study, "malignancy").training.unusable == {reason: 1}
    assert FeatureOrigin(**lab.lock().lock.model.fixed["origin"]).mpp == 0.5

    for seed, (name, attributes) in enumerate({"same": TRIDENT, "other": other_scale, "crash": {}}.items()):
        write_feature_file(directory / f"{name}.h5", attributes, 100 + seed)
    lab.ingest_slide_cases(crash="crash.h5", other="other.h5", same="same.h5")
    monkeypatch.setattr(bags, "read_features", read_faulty_features)
    assert (lab.score().unscored, lab.read_zones()["other"]) == (2, "review")
    reasons = dict(lab.read_decisions().select("case_id", "reason").rows())
    assert (reason in reasons["other"], "SIGSEGV" in reasons["crash"]) == (True, True)


def test_no_preset_resizes_its_tiles():
    assert {name: preset.tile_px for name, preset in PRESETS.items()} == dict.fromkeys(PRESETS, 224) | {
        "gigapath": 256
    }


def test_the_new_default_size_is_refused_by_an_earlier_model_of_feature_files(tmp_path, monkeypatch, cli):
    lab = create_lab(tmp_path, SETTINGS, ".h5")
    save_small_encoder(tmp_path / "model", embed_dim=4)
    for index in range(24):
        write_feature_file(lab.root / "slides" / f"{index}.h5", {}, index)
    with monkeypatch.context() as patch:
        store_as_first_release(patch)
        train_model(lab.study, "malignancy")
        lab.lock()
    generate_slide(tmp_path / "a.tif", 0, size_px=768)
    for name, options, tile_px in (("default", [], 224), ("explicit", ["--tile-px", 256], 256)):
        options = [*options, "--encoder", "midnight", "--folder", tmp_path / "model", "--json"]
        result = cli("slides", "embed", tmp_path / "a.tif", "-o", lab.root / "slides" / name, *options)
        assert result["tiling"]["tile_px"] == read_origin(result["slides"][0]["features"]).tile_px == tile_px
    lab.ingest_slide_cases(default="default/a.h5", explicit="explicit/a.h5")
    assert lab.score().unscored == 1
    assert "--tile-px" in lab.read_decisions().filter(case_id="default")["reason"].item()


@pytest.fixture(scope="module")
def small_slides(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    for index in range(25):
        generate_slide(directory / f"{index}.tif", index, index % 2, size_px=640)
    return directory


@pytest.mark.parametrize(("is_earlier", "expected"), [(False, (224, 2)), (True, (256, 1))])
def test_a_lock_keeps_its_own_tiling_without_an_edit(
    tmp_path, monkeypatch, small_slides, is_earlier, expected
):
    lab = create_lab(
        tmp_path,
        SETTINGS.replace("training =", 'encoder.name = "midnight"\nencoder.folder = "model"\ntraining ='),
        ".tif",
    )
    save_small_encoder(lab.root / "model")
    shutil.copytree(small_slides, lab.root / "slides", dirs_exist_ok=True)
    with monkeypatch.context() as patch:
        if is_earlier:
            store_as_first_release(patch)
        train_model(lab.study, "malignancy")
        lab.lock()

    lab.ingest_slide_cases(a="24.tif")
    assert lab.score().unscored == 0
    [record] = json.loads(lab.read_decisions()["details"].item())["slides"]
    cache = FeatureCache(lab.root / "cache" / "features")
    identity = load_encoder(EncoderSettings(name="midnight", folder=str(lab.root / "model"))).identity
    tiling = Tiling(tile_px=expected[0], tissue_version=expected[1])
    assert record["features"] == cache.compute_key(lab.root / "slides" / "24.tif", identity, tiling)
    assert cache.get(record["features"]).tile_size_level0 == expected[0]
    shutil.rmtree(lab.root / "cache")
    assert build_audit(lab.study).ok
    lab.edit("training =", "tiling.tile_px = 128\ntraining =")
    with pytest.raises(IntegrityError, match="tile_px"):
        lab.score()
