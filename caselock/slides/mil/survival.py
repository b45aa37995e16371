"""Discrete-time survival (Zadeh and Schmid, 2021), with one hazard logit for each time bin."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from caselock.stats.arrays import Flags, Floats


def compute_bin_edges(time: Floats, event: Flags, bin_count: int) -> Floats:
    """Return the inner edges of `bin_count` bins of `time` that hold equal numbers of events."""
    return np.quantile(time[event], np.arange(1, bin_count) / bin_count)


def build_survival_targets(time: Floats, event: Flags, edges: Floats) -> Tensor:
    """Return [cases, 2, bins] indicators of the bins that each case survived, and of its event's bin.

    A censored case survives the bin in which it left only if it was followed for half of it. Crediting the
    whole bin would make short follow-up look like low risk.

    Args:
        time: Each case's follow-up time.
        event: Whether it ended in the event.
        edges: The result of `compute_bin_edges`.
    """
    starts, ends = np.r_[0, edges], np.r_[edges, time[event].max()]
    failed = event[:, None] & (np.searchsorted(edges, time)[:, None] == np.arange(starts.size))
    survived = np.where(event[:, None], time[:, None] > ends, time[:, None] >= (starts + ends) / 2)
    return torch.from_numpy(np.stack([survived, failed], axis=1)).float()


def compute_survival_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return one case's negative log-likelihood, from its hazard `logits` and its [2, bins] `targets`."""
    return -(targets[0] @ logsigmoid(-logits) + targets[1] @ logsigmoid(logits))
