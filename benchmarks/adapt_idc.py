"""Measure whether adapting DINOv2-small to the IDC patches (Cruz-Roa et al. 2014) improves a linear probe.

    python -m benchmarks.adapt_idc PATCHES.parquet DIRECTORY

Half of the patients are used for adaptation, without labels, and to fit the probe. The others evaluate it.
The patches are 50 px a side, so both encoders take them at 56 px instead of 224, at a fifteenth of the cost.
"""

import json
import math
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import polars as pl
from safetensors.torch import save_file
from simplejpeg import decode_jpeg
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.idc_slides import NOTE
from caselock.schemas.adapt import AdaptSettings, Resources
from caselock.schemas.slides import EncoderSettings, Tiling
from caselock.slides.adapt.run import adapt_encoder
from caselock.slides.encoders import load_encoder
from caselock.slides.formats.source import WHITE, Pixels, resize_image
from caselock.slides.inference.adapters import Adapter
from caselock.slides.inference.model_files import find_model
from caselock.slides.inference.networks import load_network, read_encoder_config
from caselock.slides.pyramid import write_pyramid
from caselock.stats import compare_models
from caselock.tasks.adaptation.adapt import write_adaptation_report

_TILING = Tiling(mpp=4, tile_px=50, max_blurred=1)


def _save_resized_encoder(directory: Path, side_px: int) -> EncoderSettings:
    files = find_model(EncoderSettings(name="facebook/dinov2-small"))
    encoder_config = read_encoder_config(files, None)
    encoder_config = replace(encoder_config, arguments=encoder_config.arguments | {"img_size": side_px})
    directory.mkdir(parents=True, exist_ok=True)
    weights = load_network(files, encoder_config).backbone.state_dict()
    save_file(
        {name: weight.contiguous() for name, weight in weights.items()}, directory / "model.safetensors"
    )
    preprocessing = {
        "mean": encoder_config.mean,
        "std": encoder_config.std,
        "input_size": [3, side_px, side_px],
    }
    config = {
        "architecture": encoder_config.architecture,
        "model_args": encoder_config.arguments,
        "pretrained_cfg": preprocessing,
    }
    (directory / "config.json").write_text(json.dumps(config))
    return EncoderSettings(folder=str(directory), precision="float32")


def _write_mosaic(path: Path, patches: Pixels) -> Path:
    side = math.ceil(math.sqrt(len(patches)))
    grid = np.full((side * side, 50, 50, 3), WHITE, np.uint8)
    grid[: len(patches)] = patches
    image = grid.reshape(side, side, 50, 50, 3).swapaxes(1, 2).reshape(side * 50, side * 50, 3)
    write_pyramid(path, image, _TILING.mpp, note=NOTE, quality=None)
    return path


def _train_adapter(slides: list[Path], base: EncoderSettings, adapter: Path, settings: AdaptSettings) -> None:
    resources = Resources(micro_batch=32, save_every_s=15)
    result = adapt_encoder(slides, base, adapter, settings, _TILING, resources)
    assert result is not None
    write_adaptation_report(result, adapter.parent)
    if result.progress.collapse:
        raise click.ClickException(f"Training collapsed: {result.progress.collapse}.")


@click.command()
@click.argument("file")
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("--side-px", default=56, show_default=True, help="The encoder's input, a multiple of 14.")
@click.option("--steps", default=110, show_default=True)
@click.option("--batch", default=32, show_default=True)
def main(file: str, directory: Path, side_px: int, steps: int, batch: int) -> None:
    """Adapt on the patches in FILE, and print the comparison as JSON."""
    table = pl.read_parquet(file).sort("patient", "x", "y")
    patches = np.stack([resize_image(decode_jpeg(jpeg), 50, 50) for jpeg in table["jpeg"]])
    truth, patients = table["label"].to_numpy(), table["patient"].to_numpy()
    training_patients = np.random.default_rng(0).permutation(np.unique(patients))[::2]
    training = np.isin(patients, training_patients)

    base, adapter = (
        _save_resized_encoder(directory / "dinov2-small", side_px),
        directory / "adapter.safetensors",
    )
    if not adapter.exists():
        slides = [
            _write_mosaic(directory / f"{patient}.tif", patches[patients == patient])
            for patient in training_patients
        ]
        _train_adapter(
            slides, base, adapter, AdaptSettings(steps=steps, batch=batch, local_views=4, prototypes=4096)
        )

    scores = {}
    adapted = EncoderSettings(name=str(adapter), precision="float32")
    for name, patient in (("adapted", adapted), ("unadapted", base)):
        encoder = load_encoder(patient)
        encoder.batch_size = 32
        features = encoder.encode(patches)
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
        scores[name] = probe.fit(features[training], truth[training]).decision_function(features[~training])
    result = {
        "adapted_on": Adapter.read(adapter).provenance.model_dump(include={"tiles", "left_out"}),
        "test_patients": np.unique(patients[~training]).size,
        "comparison": compare_models(scores, truth[~training], patients[~training]).cohorts[0].model_dump(),
    }
    click.echo(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
