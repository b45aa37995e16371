"""One timed job on a slide, caselock's or the baseline loop's, in its own process. Imports are not timed."""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.slide_loop import embed_by_loop, read_by_loop
from caselock.schemas.slides import EncoderSettings, Tiling
from caselock.slides.cache import FeatureCache
from caselock.slides.embedding import embed_slide
from caselock.slides.encoders import Encoder, FeatureArray, load_encoder
from caselock.slides.inference.model_files import find_model
from caselock.slides.inference.networks import Network, create_backbone, load_network, read_encoder_config
from caselock.slides.inference.presets import IMAGENET, EncoderConfig
from caselock.slides.mil.model import MilModel
from caselock.slides.mil.network import AttentionMil
from caselock.slides.preprocessing.tiles import find_tiles
from caselock.slides.reading import open_slide

Result = dict[str, Any]


def _time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def time_reading(path: Path) -> Result:
    """Time caselock and the loop alternately on the same tiles of `path`, and compare their pixels."""
    with open_slide(path) as slide:
        tiles = find_tiles(slide, Tiling())
        turns = [
            [
                _time_call(lambda: sum(map(len, tiles.read_batches())))[0],
                _time_call(lambda: sum(map(len, read_by_loop(path, tiles))))[0],
            ]
            for _ in range(2)
        ]
        pairs = zip(tiles.read_batches(32), read_by_loop(path, tiles), strict=True)
        difference = np.mean(
            [np.abs(ours - theirs.numpy().astype(np.int16)).mean() for ours, theirs in pairs]
        )
    return {"turns": turns, "tiles": len(tiles), "difference": difference}


def _score_features(values: FeatureArray) -> Result:
    torch.manual_seed(0)
    model = MilModel([AttentionMil(values.shape[1], 2).export_weights()], ("0", "1"), "1")
    return {"score": model.predict(values).score, "tiles": len(values)}


def time_scoring(path: Path, name: str, precision: str) -> Result:
    """Time caselock from the slide `path` to a score, with the encoder `name` in `precision`."""

    def score_slide() -> Result:
        encoder = load_encoder(EncoderSettings.model_validate({"name": name, "precision": precision}), "cpu")
        return _score_features(embed_slide(path, encoder, Tiling()).values) | {"precision": encoder.precision}

    seconds, result = _time_call(score_slide)
    return {"seconds": seconds, **result}


def time_loop_scoring(path: Path, name: str) -> Result:
    """Time the loop on `path` with the encoder `name`, excluding tile selection and quality checks."""
    with open_slide(path) as slide:
        tiles = find_tiles(slide, Tiling())

    def score_slide() -> Result:
        files = find_model(EncoderSettings(name=name))
        network = load_network(files, read_encoder_config(files, None))
        return _score_features(embed_by_loop(path, tiles, network, torch.device("cpu")).numpy())

    seconds, result = _time_call(score_slide)
    return {"seconds": seconds, **result}


def measure_memory(path: Path, cache: str) -> Result:
    """Measure the memory that embedding `path` into `cache` adds, with a tiny network of Virchow2's width."""
    arguments = {"img_size": 16, "patch_size": 16, "embed_dim": 1280, "depth": 0, "num_heads": 1}
    config = EncoderConfig("vit_base_patch16_224", arguments, **IMAGENET, input_px=16, pooling="class+mean")
    encoder = Encoder(Network(create_backbone(config), config), torch.device("cpu"), "float32", "", "", "")
    encoder.batch_size = 16
    encoder.encode_probe()
    initial_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds, features = _time_call(lambda: embed_slide(path, encoder, Tiling(), cache=FeatureCache(cache)))
    rss_growth_kb = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_rss) / (
        1024 if sys.platform == "darwin" else 1
    )
    return {"seconds": seconds, "tiles": len(features.values), "grown_mb": rss_growth_kb / 1024}


if __name__ == "__main__":
    job, file, *rest = sys.argv[1:]
    print(json.dumps(globals()[job](Path(file), *rest)))
