"""Three encoders with random weights on 40x slides, against the loop and each encoder's ceiling.

    python -m benchmarks.slide_gpu

It needs only caselock.slides. The ceiling is the encoder's rate with its input already on the device.
"""

import copy
import json
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import torch

from benchmarks.slide_files import BLOCK_PX, write_large_slide
from benchmarks.slide_loop import embed_by_loop
from benchmarks.timing import Row, Run, build_row, require_agreement
from caselock.errors import CaselockError
from caselock.schemas.slides import Tiling
from caselock.slides.embedding import embed_slide
from caselock.slides.encoders import Encoder
from caselock.slides.inference.devices import choose_device, get_fastest_precision
from caselock.slides.inference.networks import Network, create_backbone
from caselock.slides.inference.presets import IMAGENET, PRESETS, EncoderConfig
from caselock.slides.preprocessing.tiles import find_tiles
from caselock.slides.reading import open_slide

_MAX_RELATIVE_ERROR = 0.02
_SLIDE_COUNT = 3


@dataclass(frozen=True)
class _Job:
    """An encoder and its targets on an H100: a ratio to the loop, and a fraction of the ceiling."""

    config: EncoderConfig
    target_speedup: float
    target_of_ceiling: float = 0


_JOBS = {
    "vit-h": _Job(EncoderConfig(**PRESETS["virchow2"].recipe), 2, 0.9),
    "vit-l": _Job(EncoderConfig(**PRESETS["uni"].recipe), 4),
    "resnet50": _Job(EncoderConfig("resnet50", {}, pooling=None, **IMAGENET), 4),
}


@click.command()
@click.option("--device", "device_name", default="cuda", show_default=True)
@click.option("--encoder", "names", type=click.Choice(list(_JOBS)), multiple=True, help="By default, all.")
@click.option("--blocks", default=12, show_default=True, help="Tissue blocks a side, each of 56 tiles.")
def main(device_name: str, names: tuple[str, ...], blocks: int) -> None:
    """Print one JSON row for each encoder, with the rates of caselock, the loop and the ceiling."""
    try:
        device = choose_device(device_name)
    except CaselockError as error:
        raise click.ClickException(str(error)) from None
    with TemporaryDirectory() as scratch:
        check_slide = write_large_slide(Path(scratch, "20x.svs"), 0.5, BLOCK_PX, (1, 1))
        first = write_large_slide(Path(scratch, "40x.svs"), 0.25, blocks * BLOCK_PX, (blocks, blocks))
        paths = [first, *(Path(shutil.copy(first, first.with_stem(str(n)))) for n in range(1, _SLIDE_COUNT))]
        for name in names or _JOBS:
            click.echo(json.dumps(_measure_encoder(name, device, check_slide, paths)))


def _measure_encoder(name: str, device: torch.device, check_slide: Path, paths: list[Path]) -> Row:
    job = _JOBS[name]
    with device:  # a GPU draws the random weights much faster
        network = Network(create_backbone(job.config), job.config)
    encoder = Encoder(copy.deepcopy(network), device, get_fastest_precision(device), name, "none", "none")
    _require_equal_features(check_slide, encoder, network)
    with open_slide(paths[0]) as slide:
        tiles = find_tiles(slide, Tiling())
        batch = torch.tensor(next(tiles.read_batches(encoder.batch_size)), device=device)
    tile_count, batch_count = len(paths) * len(tiles), max(len(tiles) // len(batch), 1)
    jobs = list(zip(paths, [*((path, None) for path in paths[1:]), None], strict=True))
    ours = _time_encoding(
        lambda: [embed_slide(path, encoder, Tiling(), next_slide=following) for path, following in jobs],
        device,
    )
    loop = _time_encoding(lambda: [embed_by_loop(path, tiles, network, device) for path in paths], device)
    ceiling = _time_encoding(
        lambda: torch.cat([encoder.encode_on_device(batch) for _ in range(batch_count)]).cpu(), device
    )
    ours_rate, ceiling_rate = tile_count / ours.seconds, batch_count * len(batch) / ceiling.seconds
    return build_row(f"{name}, {tile_count:,} tiles, {encoder.precision} on {device}", [ours], [loop]) | {
        "target_speedup": job.target_speedup,
        "ours_tiles_per_s": ours_rate,
        "loop_tiles_per_s": tile_count / loop.seconds,
        "ceiling_tiles_per_s": ceiling_rate,
        "of_ceiling": ours_rate / ceiling_rate,
        "target_of_ceiling": job.target_of_ceiling,
    }


def _require_equal_features(path: Path, encoder: Encoder, network: Network) -> None:
    """At 20x both sides see the same pixels, so their features must agree. This also warms up."""
    values = embed_slide(path, encoder, Tiling()).values
    with open_slide(path) as slide:
        expected = embed_by_loop(path, find_tiles(slide, Tiling()), network, encoder.device).numpy()
    error = float(np.linalg.norm(values - expected) / np.linalg.norm(expected))
    require_agreement(max(error, _MAX_RELATIVE_ERROR), _MAX_RELATIVE_ERROR)


def _time_encoding(encode: Callable[[], object], device: torch.device) -> Run:
    """Time `encode`. The peak is the GPU's memory, and 0 on another device."""
    if on_cuda := device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    start = time.perf_counter()
    encode()
    return Run(time.perf_counter() - start, torch.cuda.max_memory_allocated(device) / 2**20 if on_cuda else 0)


if __name__ == "__main__":
    main()
