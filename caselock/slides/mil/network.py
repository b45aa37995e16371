"""The attention network in torch, for training. `model.py` predicts with its weights, without torch."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from caselock.slides.mil.model import MAX_STANDARDISED_INPUT, Bag, Weights

_HIDDEN_WIDTH, _ATTENTION_WIDTH = 512, 128
_TILE_BATCH_SIZE = 4096
_SMALL_BAG_VALUES = 200_000


@contextmanager
def limit_threads(value_count: float) -> Iterator[None]:
    """Use one torch thread if `value_count` is small, where more would only contend."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1 if value_count < _SMALL_BAG_VALUES else thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def as_tensor(bag: Bag) -> Tensor:
    """Return `bag` as a float32 tensor, copying it only if necessary."""
    return torch.from_numpy(np.require(bag, np.float32, ["C", "W"]))


class AttentionMil(nn.Module):
    """Standardisation, a projection, attention pooling and a linear head.

    Args:
        width: The number of features for each tile.
        outputs: The number of logits: classes, or time bins.
        dropout: The dropout probability in training.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, width: int, outputs: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.project = nn.Sequential(nn.Linear(width, _HIDDEN_WIDTH), nn.ReLU(), nn.Dropout(dropout))
        self.attend = nn.Sequential(
            nn.Linear(_HIDDEN_WIDTH, _ATTENTION_WIDTH), nn.Tanh(), nn.Linear(_ATTENTION_WIDTH, 1)
        )
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(_HIDDEN_WIDTH, outputs))

    def forward(self, bag: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of `bag`, and the logarithm of each tile's attention weight."""
        hidden = torch.cat(
            [self.project(self._standardise_tiles(batch)) for batch in torch.split(bag, _TILE_BATCH_SIZE)]
        )
        attention = self.attend(hidden)[:, 0].log_softmax(0)
        return self.head(attention.exp() @ hidden), attention

    def export_weights(self) -> Weights:
        """Return the parameters and buffers as arrays, for `MilModel`."""
        return {name: value.cpu().numpy() for name, value in self.state_dict().items()}

    def _standardise_tiles(self, tiles: Tensor) -> Tensor:
        return (tiles - self.centre).div_(self.spread).clamp_(-MAX_STANDARDISED_INPUT, MAX_STANDARDISED_INPUT)
