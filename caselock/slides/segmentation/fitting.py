"""The training loop of both networks: augmented patches, and cross-entropy over the labelled pixels."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from caselock.errors import CaselockError
from caselock.runtime.progress import create_progress_bar
from caselock.runtime.threads import map_in_threads
from caselock.schemas.segmentation import Card, Role, SegmenterTraining
from caselock.schemas.slides import EncoderSettings
from caselock.slides.biomarkers.bitmaps import Box
from caselock.slides.formats.source import Pixels
from caselock.slides.inference.model_files import find_model
from caselock.slides.preprocessing.stain import augment_stain
from caselock.slides.segmentation.network import Network

NO_LABEL = -1
Targets = NDArray[np.int64]
"""An output channel for each pixel, or `NO_LABEL`."""
PatchSampler = Callable[[np.random.Generator], tuple[Pixels, Targets]]
_CONTRAST, _SATURATION, _BRIGHTNESS = 0.5, 0.7, 0.1
_WARM_UP, _WEIGHT_DECAY, _DOWNSAMPLE_PROBABILITY = 0.1, 0.01, 0.3


def create_network(role: Role, outputs: Sequence[str], settings: SegmenterTraining, device: str) -> Network:
    """Create a seeded U-Net for `role`, with one channel for each of `outputs`, on `device`."""
    arguments = {
        "encoder_name": f"tu-{settings.encoder}",
        "encoder_depth": settings.depth,
        "decoder_channels": [settings.width * 2**level for level in reversed(range(settings.depth))],
    }
    source = EncoderSettings(name=settings.encoder, folder=settings.encoder_folder)
    encoder_file = find_model(source).weights[0] if settings.pretrained else None
    card = Card.from_user(
        {"role": role, "arguments": arguments, "outputs": outputs, "mpp": settings.mpp}, "options"
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(settings.seed)
        return Network.from_card(card, device, encoder_file)


def sample_patch_box(random: np.random.Generator, x: float, y: float, side: int) -> Box:
    """Return a random box of `side` pixels that contains (`x`, `y`) away from its border.

    The point is not centred, so that the network cannot learn its position.
    """
    left, top = (np.array([x, y]) - random.uniform(0.15, 0.85, 2) * side).astype(int).tolist()
    return Box(left, top, side, side)


def fit_network(
    network: Network,
    sample_patch: PatchSampler,
    settings: SegmenterTraining,
    pause_count: int = 0,
    on_pause: Callable[[], None] = lambda: None,
    progress: bool = False,
) -> None:
    """Train `network` in place with AdamW, using a warm-up and then cosine decay.

    Args:
        network: The network to train.
        sample_patch: Draws one patch and its targets.
        settings: The steps, batch size, learning rate, augmentation strength and seed.
        pause_count: The number of equally spaced calls of `on_pause`.
        on_pause: Called with the network in evaluation mode.
        progress: Show a progress bar.

    Raises:
        CaselockError: If the loss is not finite.
    """
    optimiser = torch.optim.AdamW(network.module.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    generator = torch.Generator().manual_seed(settings.seed)

    def run_step(step: int, images: Pixels, targets: Targets) -> float:
        completed_fraction = (step + 0.5) / settings.steps
        rate_factor = min(completed_fraction / _WARM_UP, 1) * (1 + math.cos(math.pi * completed_fraction)) / 2
        optimiser.param_groups[0]["lr"] = settings.learning_rate * rate_factor
        tiles = augment_stain(network.to_input(images), generator, settings.stain)
        logits = network.forward(_jitter_colour(tiles, generator, settings.stain))
        labels = torch.from_numpy(targets).to(network.device)
        total = torch.nn.functional.cross_entropy(logits, labels, ignore_index=NO_LABEL, reduction="sum")
        loss = total / (labels != NO_LABEL).sum().clamp_min(1)
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        optimiser.step()
        return loss.item()

    with create_progress_bar("steps", settings.steps, enabled=progress) as bar:
        for stage, steps in enumerate(np.array_split(np.arange(settings.steps), pause_count + 1)):
            if stage:
                on_pause()
            network.module.train()
            with closing(
                map_in_threads(partial(_sample_batch, sample_patch, settings), steps.tolist())
            ) as batches:
                for step, batch in zip(steps.tolist(), batches, strict=True):
                    if not math.isfinite(loss := run_step(step, *batch)):
                        raise CaselockError(
                            "The training loss is not finite.\nLower it with --set learning_rate=VALUE."
                        )
                    bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                    bar.update()
            network.module.eval()


def _jitter_colour(tiles: Tensor, generator: torch.Generator, strength: float) -> Tensor:
    """Vary contrast, saturation and brightness, as scanners do and stain augmentation does not."""
    draws = strength * (2 * torch.rand(3, len(tiles), 1, 1, 1, generator=generator).to(tiles) - 1)
    grey, mean = tiles.mean(1, keepdim=True), tiles.mean((1, 2, 3), keepdim=True)
    contrast, saturation = torch.exp(_CONTRAST * draws[0]), torch.exp(_SATURATION * draws[1])
    return (mean + _BRIGHTNESS * draws[2] + contrast * (grey - mean) + saturation * (tiles - grey)).clamp(
        0, 1
    )


def _sample_batch(
    sample_patch: PatchSampler, settings: SegmenterTraining, step: int
) -> tuple[Pixels, Targets]:
    """Sample the batch of `step`. The seed depends on `step`, so that thread order has no effect."""
    random, images, labels = np.random.default_rng([settings.seed, step]), [], []
    for _ in range(settings.batch):
        image, targets = sample_patch(random)
        if random.random() < _DOWNSAMPLE_PROBABILITY:  # imitates an enlarged 20x scan
            half = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            image = np.asarray(cv2.resize(half, None, fx=2, fy=2), np.uint8)
        quarter_turns, flip = int(random.integers(4)), random.choice([1, -1])
        images.append(np.rot90(image[::flip], quarter_turns))
        labels.append(np.rot90(targets[::flip], quarter_turns))
    return np.ascontiguousarray(images), np.ascontiguousarray(labels)
