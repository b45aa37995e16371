"""The training loop of one MIL network: one case for each step, with early stopping."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from caselock.errors import CaselockError
from caselock.runtime.progress import create_progress_bar
from caselock.schemas.mil import MilSettings
from caselock.slides.mil.model import Bag, Weights
from caselock.slides.mil.network import AttentionMil, as_tensor, limit_threads
from caselock.slides.mil.splits import Split
from caselock.stats.arrays import Floats, Ints

Loss = Callable[[Tensor, Tensor], Tensor]
# The decrease in validation loss that counts as an improvement, so that a loss near zero stops training.
_MIN_IMPROVEMENT = 1e-3


def fit_network(
    bags: Sequence[Bag],
    targets: Tensor,
    loss: Loss,
    outputs: int,
    split: Split,
    settings: MilSettings,
    device: torch.device,
    progress: bool,
) -> Weights:
    """Train a network, and return its weights from the epoch with the lowest validation loss.

    Args:
        bags: For each case, an array of shape [tiles, width].
        targets: Each case's target, as `loss` takes it.
        loss: A function of one case's logits and target.
        outputs: The number of logits.
        split: The training and validation cases.
        settings: The optimiser and early stopping.
        device: Where to train.
        progress: Whether to show a progress bar on standard error.

    Raises:
        CaselockError: If no epoch has a finite validation loss.
    """
    centre, scale = _compute_moments(bags, split.train)
    network = AttentionMil(centre.size, outputs, settings.dropout)
    network.centre[:], network.spread[:] = torch.from_numpy(centre), torch.from_numpy(scale)
    network, targets = network.to(device), targets.to(device)
    optimiser = torch.optim.Adam(
        network.parameters(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )

    def compute_loss(case: int) -> Tensor:
        return loss(network(as_tensor(bags[case]).to(device))[0], targets[case])

    def run_epoch() -> float:
        network.train()
        for case in split.train[torch.randperm(split.train.size).numpy()]:
            optimiser.zero_grad()
            torch.autograd.backward(compute_loss(case))
            optimiser.step()
        network.eval()
        with torch.no_grad():
            return torch.stack([compute_loss(case) for case in split.validation]).mean().item()

    mean_bag_size = float(np.mean([bags[case].size for case in split.validation]))
    best_loss, best_weights, best_epoch = math.inf, None, 0
    with (
        create_progress_bar("epochs", settings.max_epochs, enabled=progress) as bar,
        limit_threads(mean_bag_size),
    ):
        for epoch_index in range(settings.max_epochs):
            if (validation_loss := run_epoch()) < best_loss - _MIN_IMPROVEMENT:
                best_loss, best_weights, best_epoch = (
                    validation_loss,
                    deepcopy(network.state_dict()),
                    epoch_index,
                )
            elif epoch_index - best_epoch >= settings.patience:
                break
            bar.update()
    if best_weights is None:
        raise CaselockError("Training gave no finite loss.\nLower the learning rate.")
    network.load_state_dict(best_weights)
    return network.export_weights()


def _compute_moments(bags: Sequence[Bag], cases: Ints) -> tuple[Floats, Floats]:
    """Return each feature's mean and standard deviation over tiles, with all cases weighted equally."""
    pairs = [(bag.mean(0, np.float64), bag.var(0, np.float64)) for case in cases for bag in [bags[case]]]
    means, variances = np.array(pairs).swapaxes(0, 1)
    centre, scale = means.mean(0), np.sqrt(variances.mean(0) + means.var(0))
    return centre, np.where(scale > 1e-6 * np.abs(centre) + 1e-30, scale, 1)
