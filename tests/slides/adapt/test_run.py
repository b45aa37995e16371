"""LoRA with DINO, on a very small transformer."""

import os
import signal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from caselock.demos.slide_data import write_untrained_encoder
from caselock.errors import CaselockError, IntegrityError
from caselock.schemas.adapt import AdaptSettings, CollapseCheck, Resources
from caselock.schemas.slides import EncoderSettings, Tiling
from caselock.slides.adapt import training
from caselock.slides.adapt.collapse import compute_collapse_metrics, find_collapse_cause
from caselock.slides.adapt.run import adapt_encoder
from caselock.slides.adapt.samples import Sample, sample_slides
from caselock.slides.adapt.views import TileStream
from caselock.slides.encoders import load_encoder
from caselock.slides.inference.adapters import Adapter
from caselock.slides.preprocessing.tiles import find_tiles
from caselock.slides.reading import open_slide
from tests.slides.models import Process, save_small_encoder

SMALL = {"steps": 6, "batch": 7, "local_views": 2, "prototypes": 64, "head_width": 32, "momentum": 0.995}


def run_adaptation(slides, base, out, resources=None, on_progress=None, restart=False, **settings):
    return adapt_encoder(
        slides,
        EncoderSettings(folder=str(base)),
        out,
        AdaptSettings(**SMALL | {"learning_rate": 0.002} | settings),
        resources=Resources(**{"device": "cpu"} | (resources or {})),
        on_progress=on_progress,
        restart=restart,
    )


@pytest.fixture(scope="module")
def uninterrupted(slides, base, tmp_path_factory):
    return run_adaptation(slides, base, tmp_path_factory.mktemp("unbroken") / "a.safetensors")


@pytest.fixture
def captured(monkeypatch):
    """Each run's `Dino`, with a copy of all its weights before training."""
    captures, original = [], training.make_dino

    def capture_dino(*arguments):
        dino = original(*arguments)
        captures.extend([dino, {name: weight.clone() for name, weight in dino.student.state_dict().items()}])
        return dino

    monkeypatch.setattr(training, "make_dino", capture_dino)
    return captures


def compute_relative_difference(result, expected):
    """Return the relative distance between two runs' lora_B weights, which start at zero."""
    actual_weights, expected_weights = (
        torch.cat([weight.flatten() for name, weight in sorted(weights.items()) if "lora_B" in name])
        for weights in (Adapter.read(run.adapter).weights for run in (result, expected))
    )
    return ((actual_weights - expected_weights).norm() / expected_weights.norm()).item()


def test_the_defaults_are_the_papers():
    paper = {"tiles_per_slide": 3000, "rank": 8, "alpha": 16, "momentum": 0.9995, "batch": 384}
    assert AdaptSettings().model_dump(include={*paper, "targets"}) == paper | {"targets": "query-value"}


@pytest.mark.parametrize(
    ("targets", "layers"), [("query-value", ["qkv.query", "qkv.value"]), ("qkv-proj", ["qkv", "proj"])]
)
def test_only_adapter_and_head_change_and_merging_gives_the_same_features(
    slides, base, tmp_path, captured, targets, layers
):
    result = run_adaptation(slides, base, tmp_path / "a.safetensors", targets=targets, learning_rate=0.005)
    dino, before = captured
    changed = {name for name, weight in dino.student.state_dict().items() if not weight.equal(before[name])}
    assert {name for name in changed if not name.startswith("head.")} == {
        f"network.backbone.blocks.{block}.attn.{layer}.lora_{half}.default.weight"
        for block in range(2)
        for layer in layers
        for half in "AB"
    }
    assert "head.last_layer.weight_v" in changed

    with open_slide(slides[1]) as slide:
        tiles = next(find_tiles(slide, Tiling()).read_batches(8))
    plain, merged = (
        load_encoder(settings, "cpu")
        for settings in (EncoderSettings(folder=str(base)), EncoderSettings(name=result.adapter))
    )
    with torch.no_grad():
        unmerged = dino.student.network(torch.tensor(tiles)).numpy()
    assert (
        np.abs(merged.encode(tiles) - unmerged).max()
        < 1e-4
        < 0.02
        < np.abs(plain.encode(tiles) - unmerged).max()
    )
    assert str(merged.network) == str(plain.network)
    assert merged.digest == result.digest != plain.digest


def test_the_teacher_is_the_moving_average_of_the_student(slides, base, tmp_path, captured):
    name, history = "network.backbone.blocks.0.attn.qkv.value.lora_B.default.weight", []
    result = run_adaptation(
        slides,
        base,
        tmp_path / "a.safetensors",
        on_progress=lambda _: history.append(captured[0].trained[name].detach().clone()),
        momentum=0.4,
        learning_rate=1e-6,
    )
    expected = sum(0.6 * 0.4**age * weight for age, weight in enumerate(reversed(history)))
    assert result.settings.keep == "teacher"
    saved = Adapter.read(result.adapter).weights["blocks.0.attn.qkv.value.lora_B.weight"]
    assert torch.allclose(saved, expected, atol=1e-11)


def adapt_until_killed(*arguments):
    def kill_process(progress):
        if progress.step == 4:
            os.kill(os.getpid(), signal.SIGKILL)

    run_adaptation(*arguments, {"save_every_s": 0}, kill_process)


def test_killed_run_resumes_to_identical_weights(slides, base, tmp_path, uninterrupted):
    out = tmp_path / "a.safetensors"
    process = Process(target=adapt_until_killed, args=(slides, base, out))
    process.start()
    process.join()
    assert (process.exitcode, out.exists()) == (-signal.SIGKILL, False)
    for other in ({"slides": slides[:1]}, {"slides": slides, "rank": 4}):
        with pytest.raises(CaselockError, match="--restart"):
            run_adaptation(base=base, out=out, **other)
    resumed = run_adaptation(slides[::-1], base, out)
    assert (resumed.digest, resumed.progress.checks) == (uninterrupted.digest, uninterrupted.progress.checks)
    assert (resumed.progress.resumed_from, [*tmp_path.iterdir()]) == (4, [out])


def test_two_processes_under_torchrun_agree_with_one(slides, base, tmp_path, uninterrupted):
    """The processes get 4 and 3 tiles of each batch, in two micro-batches and in one."""
    result = run_adaptation(slides, base, tmp_path / "a.safetensors", {"processes": 2, "micro_batch": 3})
    assert compute_relative_difference(result, uninterrupted) < 1e-3
    for actual, expected in zip(result.progress.checks, uninterrupted.progress.checks, strict=True):
        assert dict(actual) == pytest.approx(dict(expected), rel=1e-3)


def test_accumulation_and_recomputation_change_nothing_but_another_seed_does(
    slides, base, tmp_path, uninterrupted
):
    result = run_adaptation(slides, base, tmp_path / "a.safetensors", {"micro_batch": 2, "recompute": True})
    assert compute_relative_difference(result, uninterrupted) < 1e-3
    assert (
        compute_relative_difference(
            run_adaptation(slides, base, tmp_path / "b.safetensors", seed=1), uninterrupted
        )
        > 0.5
    )


def test_mixed_precision_follows_full_precision(slides, base, tmp_path, uninterrupted):
    result = run_adaptation(slides, base, tmp_path / "a.safetensors", precision="bfloat16")
    assert result.progress.checks[0].loss == pytest.approx(uninterrupted.progress.checks[0].loss, rel=0.02)
    assert 0 < compute_relative_difference(result, uninterrupted) < 1


def test_float16_skips_the_steps_that_overflow_and_then_learns(slides, base, tmp_path, captured):
    result = run_adaptation(
        slides, base, tmp_path / "a.safetensors", precision="float16", steps=10, local_views=0
    )
    assert captured[0].scaler.get_scale() < 2**16
    assert all(0 < weight.abs().max() < 1 for weight in Adapter.read(result.adapter).weights.values())


def test_a_collapse_stops_the_run_and_leaves_no_adapter(slides, base, tmp_path, cli):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in (SMALL | {"steps": 50}).items()]
    out = tmp_path / "a.safetensors"
    command = "slides", "adapt", *slides, "--encoder", base, "-o", out, *options, "--learning-rate=5"
    result = cli(*command, "--json", exit_code=1)
    assert result["progress"]["collapse"]
    assert (result["progress"]["step"] < 50, result["adapter"], out.exists()) == (True, None, False)
    assert "collapsed at step" in (tmp_path / "a-training.html").read_text()


@pytest.mark.parametrize(
    ("degrade", "cause"),
    [
        (lambda features, logits: (features[:1] + features / 100, logits), "alike"),
        (lambda features, logits: (features[:, :2] @ features[:2], logits), "dimensions"),
        (lambda features, logits: (features, logits / 100), "same answer"),
        (lambda features, logits: (features, logits + 30 * (torch.arange(64) == 0)), "same answer"),
    ],
)
def test_collapse_modes_are_distinguished_from_normal_training(degrade, cause):
    before, after = torch.randn(2, 2, 32, 64, generator=torch.Generator().manual_seed(0))

    def find_cause(outputs):
        metrics = (compute_collapse_metrics(*outputs) / compute_collapse_metrics(*before)).tolist()
        return find_collapse_cause(
            CollapseCheck(
                step=1, loss=1, **dict(zip(("spread", "dimensions", "information"), metrics, strict=True))
            )
        )

    assert find_cause(after) is None
    assert cause in find_cause(degrade(*after))


def test_a_sample_is_distinct_tissue_tiles_up_to_the_limit(slides, tmp_path):
    (tmp_path / "cut.tif").write_bytes(slides[0].read_bytes()[:40_000])
    listed = [(path, None) for path in (slides[0], slides[0], tmp_path / "cut.tif")]
    [sample], unusable = sample_slides(listed, Tiling(), AdaptSettings(tiles_per_slide=5), tmp_path, False)
    assert (sample.tiles, unusable) == (5, {"the slide file is truncated": 1})
    with open_slide(slides[0]) as slide:
        tissue = np.concatenate(list(find_tiles(slide, Tiling()).read_batches())).astype(int)
    errors = np.array([np.abs(tissue - sample.read_tile(index)).mean((1, 2, 3)) for index in range(5)])
    assert (len(set(errors.argmin(1))), errors.min(1).max() < 3) == (5, True)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(0, 3))
def test_an_epoch_holds_each_tile_once(counts, epoch):
    class Numbered(Sample):
        def read_tile(self, index):
            return int(self.slide_digest), index

    samples = [
        Numbered(file="", slide_digest=str(slide_index), tiles=n, data_note=None)
        for slide_index, n in enumerate(counts)
    ]
    stream, total = TileStream(samples, 0), sum(counts)
    tiles = sorted(stream.read_tile(epoch * total + index) for index in range(total))
    assert tiles == [(slide_index, number) for slide_index, n in enumerate(counts) for number in range(n)]


def test_adapter_records_provenance_and_rejects_another_base(slides, tmp_path, uninterrupted):
    provenance = Adapter.read(uninterrupted.adapter).provenance
    assert (len(provenance.slides), provenance.tiles) == (2, uninterrupted.tiles)
    assert provenance.data_note.startswith("Generated slide")
    assert slides[0].name not in provenance.model_dump_json()
    moved = EncoderSettings(name=uninterrupted.adapter, folder=str(tmp_path))
    save_small_encoder(tmp_path, depth=2, side=64, patch_size=16)
    assert load_encoder(moved, "cpu").digest == uninterrupted.digest
    save_small_encoder(tmp_path, seed=1, depth=2, side=64, patch_size=16)
    with pytest.raises(IntegrityError, match="the adapter's base"):
        load_encoder(moved, "cpu")


def test_invalid_arguments_give_actionable_errors(slides, base, tmp_path, uninterrupted, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_untrained_encoder(tmp_path / "resnet")
    expected_errors = {
        (): "Name slide files",
        (*slides, "--encoder", "resnet"): "not a plain vision transformer",
        (*slides, "--encoder", uninterrupted.adapter): "already an adapter",
        (*slides, "--encoder", base, "-o", uninterrupted.adapter): "a lock may depend on it",
        (*slides, "--encoder", base, "-o", "adapter.pt"): "End its name",
        (*slides, "--encoder", base, "--tiles-per-slide", 2): "needs 16 tiles",
        (*slides, "--rank", 0): "rank",
    }
    for arguments, message in expected_errors.items():
        assert message in cli("slides", "adapt", *arguments, exit_code=1)
    embed = "slides", "embed", slides[0], "--encoder"
    assert "not an adapter" in cli(*embed, base / "model.safetensors", exit_code=1)
    assert cli(*embed, uninterrupted.adapter, "--json")["encoder"]["digest"] == uninterrupted.digest
