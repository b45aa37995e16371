"""Needs only caselock.slides: pytest --noconftest -o addopts= tests/slides/test_gpu.py"""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from caselock.schemas.adapt import AdaptSettings, Resources
from caselock.schemas.mil import MilSettings
from caselock.schemas.segmentation import DetectorTraining, SegmenterTraining
from caselock.schemas.slides import EncoderSettings, Tiling
from caselock.slides.adapt.run import adapt_encoder
from caselock.slides.biomarkers import Mask
from caselock.slides.biomarkers.mitoses import Marks
from caselock.slides.embedding import embed_slide
from caselock.slides.encoders import Encoder, load_encoder
from caselock.slides.generated import generate_slide
from caselock.slides.inference.networks import Network, create_backbone
from caselock.slides.inference.presets import PRESETS, EncoderConfig
from caselock.slides.reading import open_slide
from caselock.slides.segmentation.detecting import MarkedImage, score_detector
from caselock.slides.segmentation.detector_training import train_detector
from caselock.slides.segmentation.generated import draw_biopsy
from caselock.slides.segmentation.network import Network as SegmentationNetwork
from caselock.slides.segmentation.segmenter_training import train_segmenter
from caselock.slides.segmentation.segmenting import AnnotatedImage, score_segmenter, segment
from caselock.slides.training import train_classifier, train_survival
from tests.slides.models import save_small_encoder

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
TINY_UNET = {"encoder": "test_resnet", "pretrained": False, "depth": 2, "learning_rate": 0.02, "stain": 0.3}


@pytest.fixture(scope="module")
def vit_h():
    """Virchow2's architecture with random weights, and layer scales large enough for every block to count."""
    torch.manual_seed(0)
    config = EncoderConfig(**PRESETS["virchow2"].recipe)
    backbone = create_backbone(config)
    for name, parameter in backbone.named_parameters():
        if name.endswith("gamma"):
            torch.nn.init.constant_(parameter, 0.1)
    return Network(backbone, config)


def create_encoder(network, device, precision):
    return Encoder(copy.deepcopy(network), torch.device(device), precision, "random", "none", "none")


def compute_relative_error(values, expected):
    return (np.linalg.norm(values - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize(("precision", "error"), [("float32", 0.005), ("float16", 0.01), ("bfloat16", 0.05)])
def test_gpu_probe_features_match_the_cpus(vit_h, precision, error):
    expected = create_encoder(vit_h, "cpu", "float32").encode_probe()
    assert compute_relative_error(create_encoder(vit_h, "cuda", precision).encode_probe(), expected) < error


def test_a_slide_is_embedded_under_a_gpu_memory_limit(vit_h, tmp_path):
    generate_slide(tmp_path / "s.tif", 0, 0.3, size_px=8192, mpp=0.25)
    encoder = create_encoder(vit_h, "cuda", "float16")
    expected, full_batch = embed_slide(tmp_path / "s.tif", encoder, Tiling()).values, encoder.batch_size
    assert expected.shape[1] == 2560
    assert len(expected) > full_batch
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 400 * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        values = embed_slide(tmp_path / "s.tif", encoder, Tiling()).values
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert encoder.batch_size < full_batch
    assert compute_relative_error(values, expected) < 0.01


def test_mil_training_on_the_gpu_learns_and_is_reproducible():
    labels = np.arange(60) % 2
    bags = np.random.default_rng(0).normal(size=(60, 8, 8)).astype(np.float32)
    bags[labels == 1, :4, 0] += 6
    settings = MilSettings(folds=3, max_epochs=8, learning_rate=1e-3)
    first, second = (train_classifier(list(bags), labels, settings=settings, device="cuda") for _ in range(2))
    assert first.held_out.auc > 0.95
    assert first.model.to_bytes() == second.model.to_bytes()
    time = 10 - 8 * labels + np.arange(60) / 100
    assert (
        train_survival(list(bags), time, np.ones(60), settings=settings, device="cuda").held_out.c_index
        > 0.65
    )


def test_a_tiles_features_do_not_depend_on_its_batch(vit_h):
    encoder = create_encoder(vit_h, "cuda", "float16")
    tiles = np.random.default_rng(0).integers(0, 256, (130, 256, 256, 3), np.uint8)
    np.testing.assert_array_equal(encoder.encode(tiles[[129, 5]]), encoder.encode(tiles)[[129, 5]])


def test_an_adapter_trained_on_the_gpu_gives_the_same_features_on_the_cpu(tmp_path):
    save_small_encoder(tmp_path / "base", depth=2, side=64, patch_size=16)
    generate_slide(tmp_path / "s.tif", 0, 0.3, size_px=2048)
    base = EncoderSettings(folder=str(tmp_path / "base"), precision="float32")
    settings = AdaptSettings(
        steps=12, batch=8, local_views=2, prototypes=64, head_width=32, learning_rate=0.002
    )
    adapter_path = tmp_path / "a.safetensors"
    adapt_encoder([tmp_path / "s.tif"], base, adapter_path, settings, resources=Resources(device="cuda"))
    adapted = EncoderSettings(name=str(adapter_path), precision="float32")
    cpu_features = load_encoder(adapted, "cpu").encode_probe()
    assert compute_relative_error(load_encoder(adapted, "cuda").encode_probe(), cpu_features) < 0.005
    assert compute_relative_error(load_encoder(base, "cpu").encode_probe(), cpu_features) > 0


@contextmanager
def open_biopsy(directory, seed, **options):
    biopsy = draw_biopsy(seed, **options)
    biopsy.save(directory / f"{seed}.tif")
    with open_slide(directory / f"{seed}.tif") as slide:
        yield biopsy, slide


def test_a_segmenter_trained_on_the_gpu_gives_the_same_mask_on_the_cpu(tmp_path):
    settings = SegmenterTraining(**TINY_UNET, steps=150, width=8, mpp=2, patch_px=32, batch=8)
    with open_biopsy(tmp_path, 0, size_um=640, mpp=1) as (biopsy, slide):
        examples = [AnnotatedImage.from_mask(slide, Mask.from_array(biopsy.classes, 1))]
        train_segmenter(examples, settings, "cuda").save(tmp_path / "weights")
    cpu, gpu = (SegmentationNetwork.load(tmp_path / "weights", "segmenter", name) for name in ("cpu", "cuda"))
    with open_biopsy(tmp_path, 1, size_um=640, mpp=1) as (biopsy, slide):
        examples = [AnnotatedImage.from_mask(slide, Mask.from_array(biopsy.classes, 1))]
        assert score_segmenter(gpu, examples).dice["tumour"] > 0.8
        cpu_mask, gpu_mask = (segment(slide, network).subsample_pixels(1) for network in (cpu, gpu))
    assert (cpu_mask == gpu_mask).mean() > 0.999


def test_a_detector_trained_on_the_gpu_gives_the_same_f1_on_the_cpu(tmp_path):
    settings = DetectorTraining(**TINY_UNET, steps=200, width=4, patch_px=64, batch=4, mining_rounds=1)
    options = {"mitoses_per_mm2": 1000, "size_um": 384, "mpp": 0.25}
    with open_biopsy(tmp_path, 0, **options) as (biopsy, slide):
        examples = [MarkedImage(slide, Marks(biopsy.mitoses, biopsy.hard_negatives))]
        train_detector(examples, settings, "cuda").save(tmp_path / "weights")
    with open_biopsy(tmp_path, 1, **options) as (biopsy, slide):
        examples = [MarkedImage(slide, Marks(biopsy.mitoses, biopsy.hard_negatives))]
        cpu_f1, gpu_f1 = (
            score_detector(SegmentationNetwork.load(tmp_path / "weights", "detector", name), examples).f1
            for name in ("cpu", "cuda")
        )
    assert gpu_f1 > 0.6
    assert cpu_f1 == pytest.approx(gpu_f1, abs=0.03)
