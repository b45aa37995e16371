"""DINO self-distillation (Caron et al. 2021), with one frozen backbone for both student and teacher.

The teacher is the student's moving average. From one view of a tile, the student predicts the teacher's
output
for another view.
"""

import math
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightly.loss import DINOLoss
from lightly.models.modules import DINOProjectionHead
from lightly.utils.scheduler import cosine_warmup_schedule
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from caselock.schemas.adapt import AdaptSettings
from caselock.slides.adapt.process_group import ProcessGroup
from caselock.slides.inference.networks import Network

_BOTTLENECK, _MAX_GRADIENT_NORM, _WARM_UP_FRACTION = 256, 3.0, 0.1


class Student(nn.Module):
    """The encoder followed by DINO's projection head."""

    def __init__(self, network: Network, settings: AdaptSettings) -> None:
        super().__init__()
        self.network = network
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of torch's weight_norm
            self.head = DINOProjectionHead(
                network.width, settings.head_width, _BOTTLENECK, settings.prototypes
            )

    def forward(self, views: list[Tensor]) -> Tensor:
        """Return the logits of `views`, of shape [views, tiles, prototypes]."""
        network = self.network
        images = ((255 * batch.flatten(0, 1) - network.mean) / network.std for batch in views)
        logits: Tensor = self.head(torch.cat([network.encode_images(batch) for batch in images]))
        return logits.float().view(-1, views[0].shape[1], logits.shape[1])


class _Loss(DINOLoss):  # type: ignore[misc]
    def update_center(self, teacher_out: Tensor) -> None:
        """Do nothing. `Dino.run_step` updates the centre once, so that micro-batching does not affect it."""


class Dino:
    """The student, teacher, loss and optimiser of one training process."""

    def __init__(self, network: Network, settings: AdaptSettings, group: ProcessGroup) -> None:
        """Every "auto" value and `steps` in `settings` must already be resolved."""
        assert settings.steps is not None
        self.settings, self.group, self.steps = settings, group, settings.steps
        self.dtype = getattr(torch, settings.precision)
        for module in network.modules():
            if isinstance(module, nn.Linear) and not module.weight.requires_grad:
                module.to(self.dtype)
        self.student = Student(network, settings).to(group.device)
        self.trained: dict[str, Tensor] = {
            name: parameter for name, parameter in self.student.named_parameters() if parameter.requires_grad
        }
        self.teacher = {name: parameter.detach().clone() for name, parameter in self.trained.items()}
        self.loss = _Loss(settings.prototypes).to(group.device)
        groups = [
            {
                "params": [parameter for parameter in self.trained.values() if parameter.ndim == ndim],
                "weight_decay": decay,
            }
            for ndim, decay in ((2, settings.weight_decay), (1, 0.0))
        ]
        self.optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.999), fused=True)
        self.scaler = torch.amp.GradScaler(group.device.type, enabled=self.dtype == torch.float16)
        self._distributed_student = (
            DistributedDataParallel(self.student, broadcast_buffers=False) if group.size > 1 else None
        )

    def use_mixed_precision(self) -> AbstractContextManager[Any]:
        """Return an autocast context for the configured precision."""
        return torch.autocast(self.group.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def run_teacher(self, global_views: Tensor) -> Tensor:
        """Return the teacher's logits for `global_views`, without gradients."""
        with torch.no_grad(), self.use_mixed_precision():
            logits: Tensor = torch.func.functional_call(self.student, self.teacher, ([global_views],))
        return logits

    def run_step(self, step_index: int, micro_batches: Iterable[tuple[list[Tensor], bool]]) -> float:
        """Update the student and the teacher once, and return the loss over all processes.

        Args:
            step_index: The position in the learning-rate schedule, from 0.
            micro_batches: This process's views, each with whether it is the last of the step.
        """
        settings, centre = self.settings, self.loss.center
        loss_sum, centre_sum = torch.zeros_like(centre[0, 0, 0]), torch.zeros_like(centre)
        for views, is_last in micro_batches:
            batch_fraction, targets = views[0].shape[1] / settings.batch, self.run_teacher(views[0])
            with (
                self._distributed_student.no_sync()
                if self._distributed_student and not is_last
                else nullcontext()
            ):
                with self.use_mixed_precision():
                    logits = (self._distributed_student or self.student)(views)
                loss = batch_fraction * self.loss(list(targets), list(logits))
                # DistributedDataParallel averages the gradients, but they must be summed.
                torch.autograd.backward(self.scaler.scale(loss * self.group.size))
            loss_sum += loss.detach()
            centre_sum += batch_fraction * targets.mean((0, 1))

        warm_up = math.ceil(_WARM_UP_FRACTION * self.steps)
        for parameter_group in self.optimiser.param_groups:
            parameter_group["lr"] = cosine_warmup_schedule(
                step_index, self.steps, settings.learning_rate, settings.learning_rate / 100, warm_up, 0.0
            )
        if step_index < warm_up:  # as in DINO, the last layer is frozen during the warm-up
            self.student.head.last_layer.zero_grad()
        self.scaler.unscale_(self.optimiser)
        nn.utils.clip_grad_norm_(self.trained.values(), _MAX_GRADIENT_NORM)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        with torch.no_grad():
            centre.lerp_(self.group.reduce_sum(centre_sum), 1 - self.loss.center_momentum)
            for name, weight in self.trained.items():
                self.teacher[name].lerp_(weight, 1 - settings.momentum)
        return self.group.reduce_sum(loss_sum).item()
