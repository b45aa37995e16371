"""The loop that CLAM and TRIDENT use: `read_region` for each tile, DataLoader workers, eager torch."""

import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import openslide
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from caselock.runtime.threads import count_cores
from caselock.slides.inference.networks import Network
from caselock.slides.preprocessing.tiles import Tiles

# Workers that are not forked import torch again, and those seconds would be counted against the baseline.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class _TileDataset(Dataset[Any]):
    def __init__(self, path: Path, tiles: Tiles, transform: Callable[[Image], Any]) -> None:
        self.path, self.transform = path, transform
        self.coords, self.side = tiles.coords.tolist(), tiles.size_level0

    @cached_property
    def slide(self) -> openslide.OpenSlide:
        """The slide, opened on first use in each worker."""
        return openslide.OpenSlide(self.path)

    def __len__(self) -> int:
        return len(self.coords)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.slide.read_region(self.coords[index], 0, (self.side,) * 2).convert("RGB"))


def _create_loader(regions: _TileDataset, batch_size: int, pin_memory: bool = False) -> DataLoader[Any]:
    return DataLoader(
        regions,
        batch_size,
        num_workers=count_cores(),
        pin_memory=pin_memory,
        multiprocessing_context=_START_METHOD,
    )


def read_by_loop(path: Path, tiles: Tiles) -> DataLoader[Any]:
    """Return a loader of batches of the `tiles` of the slide `path`."""
    transform = transforms.Compose([transforms.Resize(tiles.tile_px), np.array])
    return _create_loader(_TileDataset(path, tiles, transform), 32)


def embed_by_loop(path: Path, tiles: Tiles, network: Network, device: torch.device) -> Tensor:
    """Encode the `tiles` of the slide `path` on `device`, with the backbone of an unoptimised `network`."""
    config, model, on_gpu = network.config, network.backbone.to(device), device.type == "cuda"
    resize = transforms.Resize(config.input_px, transforms.InterpolationMode(config.interpolation))
    transform = transforms.Compose(
        [resize, transforms.ToTensor(), transforms.Normalize(config.mean, config.std)]
    )
    loader = _create_loader(_TileDataset(path, tiles, transform), 128 if on_gpu else 16, pin_memory=on_gpu)
    parts = []
    with torch.inference_mode(), torch.autocast(device.type, torch.float16, enabled=on_gpu):
        for batch in loader:
            if config.pooling == "class+mean":
                tokens = model.forward_features(batch.to(device))
                values = torch.cat([tokens[:, 0], tokens[:, model.num_prefix_tokens :].mean(1)], dim=1)
            else:
                values = model(batch.to(device))
            parts.append(values.float().cpu())
    return torch.cat(parts)
