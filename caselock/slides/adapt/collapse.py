"""Detect representation collapse, in which all tiles get the same features while the loss may still fall.

A fixed set of tiles is measured periodically, relative to its values before training.
"""

import torch
from torch import Tensor

from caselock.schemas.adapt import COLLAPSE_LIMITS, CollapseCheck
from caselock.slides.adapt.dino import Dino
from caselock.slides.adapt.views import TileStream

_MONITORED_TILE_COUNT, _BATCH_SIZE = 32, 8


class CollapseMonitor:
    """Measures the collapse metrics. Create it before any training step or checkpoint restore."""

    def __init__(self, dino: Dino, stream: TileStream) -> None:
        self.dino, network = dino, dino.student.network
        tiles = [
            torch.tensor(stream.read_tile(index)) for index in range(min(len(stream), _MONITORED_TILE_COUNT))
        ]
        self.images = torch.split(
            network.preprocess_tiles(torch.stack(tiles).to(dino.group.device)), _BATCH_SIZE
        )
        # With a centre of zero, the teacher would initially give the same output for every tile.
        dino.loss.center[:] = dino.group.broadcast_values(self._compute_teacher_logits().mean(0))
        self.initial_metrics = self._measure_metrics()

    def check_step(self, step: int, loss: float) -> CollapseCheck:
        """Return the metrics at `step` as fractions of their initial values, with the mean `loss`."""
        spread, dimensions, information = (
            (self._measure_metrics() / self.initial_metrics).nan_to_num(0, 0, 0).tolist()
        )
        return CollapseCheck(
            step=step, loss=loss, spread=spread, dimensions=dimensions, information=information
        )

    def _compute_teacher_logits(self) -> Tensor:
        network = self.dino.student.network
        views = ((batch * network.std + network.mean) / 255 for batch in self.images)
        return torch.cat([self.dino.run_teacher(batch[None])[0] for batch in views])

    def _measure_metrics(self) -> Tensor:
        dino = self.dino
        with torch.no_grad(), dino.use_mixed_precision():
            features = torch.cat([dino.student.network.encode_images(batch) for batch in self.images])
        logits = (self._compute_teacher_logits() - dino.loss.center[0]) / dino.loss.teacher_temp
        return dino.group.broadcast_values(
            compute_collapse_metrics(features.cpu(), logits.cpu()).to(dino.group.device)
        )


def compute_collapse_metrics(features: Tensor, logits: Tensor) -> Tensor:
    """Return three metrics of the tiles' `features` and teacher `logits`.

    They are the dispersion of the feature directions, their effective rank (Roy and Vetterli 2007), and the
    mutual
    information of tile and prototype, which is zero if the outputs are all uniform or all identical.
    """
    directions = torch.nn.functional.normalize(features.double().nan_to_num(0, 0, 0))
    singular_values = torch.linalg.svdvals(directions - directions.mean(0))
    probabilities = logits.double().softmax(1)
    information = (
        torch.special.entr(probabilities.mean(0)).sum() - torch.special.entr(probabilities).sum(1).mean()
    )
    rank = torch.special.entr(singular_values / singular_values.sum()).sum().exp()
    return torch.stack([singular_values.norm(), rank, information]).float()


def find_collapse_cause(check: CollapseCheck) -> str | None:
    """Return the description of the first metric of `check` that is below its limit, or None."""
    causes = (cause for name, (minimum, cause) in COLLAPSE_LIMITS.items() if getattr(check, name) < minimum)
    return next(causes, None)
