"""Measure the fraction of an adaptation that is spent waiting for data, with the default views and head.

On a CPU it adapts DINOv2-small, and on a GPU a ViT-H/14 with random weights. The baseline is the same steps
with their views already in memory, so 1.0 is the machine's limit.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.timing import Row, Run, build_row, require_agreement, run_module


def adapt(scratch: Path, rows: int) -> Iterator[Row]:
    """Yield the benchmark's row, using the directory `scratch`."""
    process = run_module("adapt", scratch)
    result = process.json
    require_agreement(result["loss"], result["loss_from_memory"])
    name = f"{result['encoder']} on {result['device']}, {result['waiting_share']:.1%} waiting for data"
    timed = build_row(
        name, [Run(result["seconds"], process.peak_mb)], [Run(result["seconds_from_memory"], 0)]
    )
    yield timed | {key: result[key] for key in ("waiting_share", "tiles_per_s")}


def _write_random_vit_h(directory: Path) -> dict[str, str]:
    from safetensors.torch import save_file

    from caselock.slides.inference.networks import create_backbone
    from caselock.slides.inference.presets import PRESETS, EncoderConfig

    weights = create_backbone(EncoderConfig(**PRESETS["virchow2"].recipe)).state_dict()
    for name in (name for name in weights if name.endswith("gamma")):
        weights[name].fill_(0.1)  # so that every block counts
    save_file(weights, directory / "model.safetensors")
    return {"name": "virchow2", "folder": str(directory)}


def _measure_adaptation(scratch: Path) -> dict[str, Any]:
    import torch

    from caselock.schemas.adapt import AdaptSettings, Progress, Resources
    from caselock.schemas.slides import EncoderSettings
    from caselock.slides.adapt.run import adapt_encoder
    from caselock.slides.adapt.views import TileStream
    from caselock.slides.generated import generate_slide

    on_gpu = torch.cuda.is_available()
    encoder = EncoderSettings.model_validate(
        _write_random_vit_h(scratch) if on_gpu else {"name": "facebook/dinov2-small"}
    )
    settings = AdaptSettings(steps=20, batch=64) if on_gpu else AdaptSettings(steps=3, batch=4)
    generate_slide(scratch / "slide.tif", 0, 0.3, size_px=4096)
    cached_views, views = {}, TileStream.make_views

    def get_cached_views(stream: TileStream, indices: list[int], *rest: Any) -> Any:
        if indices[0] not in cached_views:
            cached_views[indices[0]] = views(stream, indices, *rest)
        return cached_views[indices[0]]

    def run_adaptation(name: str) -> Progress:
        out, resources = scratch / f"{name}.safetensors", Resources(device="cuda" if on_gpu else "cpu")
        result = adapt_encoder([scratch / "slide.tif"], encoder, out, settings, resources=resources)
        assert result is not None
        return result.progress

    TileStream.make_views = get_cached_views  # type: ignore[assignment]
    from_files, from_memory = run_adaptation("ours"), run_adaptation("from-memory")
    return {
        "encoder": "ViT-H/14" if on_gpu else "DINOv2-small",
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "seconds": from_files.seconds,
        "seconds_from_memory": from_memory.seconds,
        "waiting_share": from_files.waiting_s / from_files.seconds,
        "tiles_per_s": from_files.step * settings.batch / from_files.seconds,
        "loss": round(from_files.checks[-1].loss, 1),
        "loss_from_memory": round(from_memory.checks[-1].loss, 1),
    }


if __name__ == "__main__":
    print(json.dumps(_measure_adaptation(Path(sys.argv[1]))))
