import json
import platform
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as reference

from caselock.demos.slide_data import write_untrained_encoder
from caselock.errors import CaselockError, IntegrityError
from caselock.schemas.slides import EncoderSettings
from caselock.slides.encoders import load_encoder
from caselock.slides.inference.model_files import find_model
from caselock.slides.inference.networks import Network, create_backbone
from caselock.slides.inference.presets import IMAGENET, PRESETS, EncoderConfig
from tests.slides.files import get_drawing
from tests.slides.models import save_small_encoder

ON_X86 = platform.machine() in ("x86_64", "AMD64")
TILES = np.stack([get_drawing()[y : y + 256, x : x + 256] for y in (256, 512) for x in (200, 300, 512)])


def load_on_cpu(directory=None, digest=None, **settings):
    settings = {"precision": "float32", "folder": directory and str(directory)} | settings
    return load_encoder(EncoderSettings(**settings), "cpu", digest)


def preprocess_with_pillow(tiles, mean, std, side=224):
    resized = (reference.resize(Image.fromarray(tile), [side], InterpolationMode.BICUBIC) for tile in tiles)
    cropped = (reference.to_tensor(reference.center_crop(tile, [224])) for tile in resized)
    return torch.stack([reference.normalize(tile, mean, std) for tile in cropped])


def compute_relative_error(values, expected):
    return (np.linalg.norm(values - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def test_resnet18_agrees_with_timm():
    encoder = load_on_cpu(name="resnet18.a1_in1k")
    model = timm.create_model("resnet18").eval()
    model.load_state_dict(load_file(find_model(EncoderSettings(name="timm/resnet18.a1_in1k")).weights[0]))
    model.reset_classifier(0)
    with torch.no_grad():
        expected = model(preprocess_with_pillow(TILES, **IMAGENET)).numpy()
    assert compute_relative_error(encoder.encode(TILES), expected) < 0.01
    assert (encoder.width, encoder.licence) == (512, "apache-2.0")


def test_dinov2_agrees_with_transformers():
    """The expected values are the class token from transformers 5.27's Dinov2Model, for the same input."""
    network = load_on_cpu(name="facebook/dinov2-small").network
    with torch.inference_mode():
        image = torch.arange(3 * 224 * 224).remainder(251).reshape(1, 3, 224, 224) / 125 - 1
        token = network.backbone.forward_features(image)[0, 0]
    assert token[:5].tolist() == pytest.approx([-2.5474, 0.5343, -1.0818, -3.5096, -2.8927], abs=2e-3)


def test_plip_agrees_with_the_clip_model_of_transformers(tmp_path):
    """PLIP is a CLIP model. This one is small, with random weights."""
    from transformers import CLIPConfig, CLIPModel
    from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

    tower = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = CLIPModel(CLIPConfig(text_config=tower, vision_config=tower, projection_dim=12)).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # so that no two norms or biases are equal
            parameter += 0.2 * torch.randn_like(parameter)
        images = preprocess_with_pillow(TILES, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
        expected = model.get_image_features(pixel_values=images).pooler_output.numpy()
    model.save_pretrained(tmp_path)
    encoder = load_on_cpu(tmp_path, name="plip")
    assert compute_relative_error(encoder.network.encode_images(images).numpy(), expected) < 1e-5
    assert compute_relative_error(encoder.encode(TILES), expected) < 0.01
    assert (encoder.width, load_on_cpu(tmp_path, name="plip", pooling="class").width) == (12, 16)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "facebook/dinov2-small"])
def test_default_features_are_close_to_float32s_and_do_not_depend_on_the_batch(name):
    encoder = load_on_cpu(name=name, precision="auto")
    batch_features = encoder.encode(TILES[:4])
    assert encoder.precision == ("int8" if ON_X86 else "float32")
    assert compute_relative_error(batch_features, load_on_cpu(name=name).encode(TILES[:4])) < 0.12
    assert compute_relative_error(encoder.encode(TILES[2:3]), batch_features[2:3]) < 1e-6


def test_register_tokens_are_left_out_of_the_mean(tmp_path):
    model = save_small_encoder(tmp_path)
    with torch.no_grad():
        tokens = model.forward_features(preprocess_with_pillow(TILES, [0.5] * 3, [0.25] * 3))
    expected = torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], dim=1).numpy()
    assert compute_relative_error(load_on_cpu(tmp_path, pooling="class+mean").encode(TILES), expected) < 1e-3


@pytest.mark.parametrize(
    ("name", "width", "millions", "prefix"),
    [
        ("virchow2", 2560, 631, 5),
        ("virchow", 2560, 631, 1),
        ("uni", 1024, 303, 1),
        ("uni2-h", 1536, 681, 9),
        ("h-optimus-0", 1536, 1135, 5),
        ("gigapath", 1536, 1135, 1),
    ],
)
def test_presets_have_their_published_sizes(name, width, millions, prefix):
    config = EncoderConfig(**PRESETS[name].recipe)
    with torch.device("meta"):
        backbone = create_backbone(config)
    assert round(sum(parameter.numel() for parameter in backbone.parameters()) / 1e6) == millions
    assert (backbone.num_features * len(config.pooling.split("+")), backbone.num_prefix_tokens) == (
        width,
        prefix,
    )


def test_gigapaths_border_is_cropped():
    config = EncoderConfig(**PRESETS["gigapath"].recipe | {"pooling": None})
    ours = Network(torch.nn.Identity(), config).preprocess_tiles(torch.tensor(TILES))
    assert torch.allclose(ours, preprocess_with_pillow(TILES, **IMAGENET, side=256), atol=1e-5)


def test_the_digest_pins_weights_and_preprocessing_but_not_the_directory(tmp_path):
    save_small_encoder(tmp_path / "a")
    first = load_on_cpu(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert (load_on_cpu(tmp_path / "b", first.digest).encode_probe() == first.encode_probe()).all()
    save_small_encoder(tmp_path / "b", seed=1)
    assert compute_relative_error(load_on_cpu(tmp_path / "b").encode_probe(), first.encode_probe()) > 0.1
    config = tmp_path / "a/config.json"
    config.write_text(config.read_text().replace("0.25", "0.2"))
    for directory in "ab":
        with pytest.raises(IntegrityError, match="not the recorded"):
            load_on_cpu(tmp_path / directory, first.digest)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_is_close_to_full_and_has_its_own_identity(tmp_path, precision):
    save_small_encoder(tmp_path)
    full, half = load_on_cpu(tmp_path), load_on_cpu(tmp_path, precision=precision)
    assert 0 < compute_relative_error(half.encode(TILES), full.encode(TILES)) < 0.02
    assert half.identity != full.identity


@pytest.mark.skipif(not ON_X86, reason="needs an x86 CPU")
@pytest.mark.parametrize("save", [save_small_encoder, write_untrained_encoder])
def test_int8_is_optional_for_other_encoders_and_propagates_nan(tmp_path, save):
    save(tmp_path)
    full, quantised = load_on_cpu(tmp_path, precision="auto"), load_on_cpu(tmp_path, precision="int8")
    assert full.precision == "float32"
    assert 0 < compute_relative_error(quantised.encode(TILES), full.encode(TILES)) < 0.05
    quantised.network.mean[0] = torch.nan
    assert np.isnan(quantised.encode(TILES[:1])).all()


def limit_batch_memory(encoder, max_tiles):
    def raise_if_too_large(_, inputs):
        if len(inputs[0]) > max_tiles:
            raise torch.OutOfMemoryError("CUDA out of memory")

    encoder.network.register_forward_pre_hook(raise_if_too_large)


@pytest.mark.parametrize("loop", ["_encode_in_threads", "_encode_pipelined"])
def test_the_batch_shrinks_when_memory_runs_out(tmp_path, loop):
    save_small_encoder(tmp_path)
    encoder = load_on_cpu(tmp_path)
    expected = encoder.encode(TILES)
    encoder.batch_size = 16
    limit_batch_memory(encoder, 3)
    values = np.concatenate(list(getattr(encoder, loop)([TILES[:1], TILES[1:4], TILES[4:]])))
    assert encoder.batch_size == 2
    assert compute_relative_error(values, expected) < 1e-5
    limit_batch_memory(encoder, 0)
    with pytest.raises(CaselockError, match="does not fit in the memory"):
        encoder.encode(TILES)


def edit_config(directory, **changes):
    (directory / "config.json").write_text(
        json.dumps(json.loads((directory / "config.json").read_text()) | changes)
    )


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda directory: (directory / "model.safetensors").rename(directory / "pytorch_model.bin"),
            "pickles",
        ),
        (
            lambda directory: (directory / "model.safetensors").write_text("version https://git-lfs"),
            "damaged",
        ),
        (lambda directory: (directory / "config.json").unlink(), "no config.json"),
        (lambda directory: (directory / "config.json").write_text("{"), "not valid"),
        (lambda directory: (directory / "config.json").write_text('{"model_type": "bert"}'), "not supported"),
        (lambda directory: edit_config(directory, architecture="vit_imaginary"), "no architecture"),
        (lambda directory: edit_config(directory, model_args={"depth": 1}), "do not fit"),
        (lambda directory: edit_config(directory, model_args={"depht": 1}), "cannot be built"),
        (lambda directory: edit_config(directory, model_args={"checkpoint_path": "x.pt"}), "other weights"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_an_invalid_model_directory_gives_a_clear_error(tmp_path, corrupt, message):
    save_small_encoder(tmp_path / "model")
    corrupt(tmp_path / "model")
    with pytest.raises(CaselockError, match=message):
        load_on_cpu(tmp_path / "model")


def test_a_missing_model_or_device_is_an_error(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(CaselockError, match='did you mean "virchow2"'):
        load_on_cpu(name="virchov2")
    with pytest.raises(CaselockError, match="HF_TOKEN"):
        load_on_cpu(name="virchow2", revision="0" * 40)
    with pytest.raises(CaselockError, match='no device "cuda:99"'):
        load_encoder(EncoderSettings(name="resnet18"), "cuda:99")
