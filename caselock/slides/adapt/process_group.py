"""Communication between the processes that torchrun starts."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from caselock.errors import CaselockError
from caselock.slides.inference.devices import choose_device


@dataclass(frozen=True)
class ProcessGroup:
    """This process's device and rank, and the number of processes."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def reduce_sum(self, values: Tensor) -> Tensor:
        """Sum `values` over all processes in place, and return them."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def broadcast_values(self, values: Tensor) -> Tensor:
        """Overwrite `values` with those of rank 0, and return them."""
        if self.size > 1:
            distributed.broadcast(values, 0)
        return values

    def require_same(self, text: str) -> None:
        """Raise `CaselockError` unless every process passes the same `text`."""
        local_digest = torch.tensor(list(hashlib.sha256(text.encode()).digest()), device=self.device)
        if self.reduce_sum((self.broadcast_values(local_digest.clone()) != local_digest).sum()).item():
            raise CaselockError(
                "The processes do not all see the same slides, settings and checkpoint.\n"
                "Give each machine the same command, and the same directories through a shared file system."
            )


def get_rank_and_size() -> tuple[int, int]:
    """Return this process's rank and the number of processes, which are 0 and 1 outside torchrun."""
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


@contextmanager
def join_process_group(device_name: str, init_method: str = "env://") -> Iterator[ProcessGroup]:
    """Join the processes that rendezvous at `init_method`. On CUDA, each takes the GPU of its local rank."""
    (rank, size), device = get_rank_and_size(), choose_device(device_name)
    if size == 1:
        yield ProcessGroup(device)
        return
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, init_method, rank=rank, world_size=size)
    try:
        yield ProcessGroup(device, rank, size)
    finally:
        distributed.destroy_process_group()
