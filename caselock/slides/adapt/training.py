"""The training loop, with its collapse checks and checkpoints."""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from itertools import islice

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from caselock.errors import CaselockError
from caselock.runtime.threads import count_cores, map_in_threads
from caselock.schemas.adapt import OnProgress, Progress
from caselock.slides.adapt.checkpoints import restore_checkpoint, save_checkpoint
from caselock.slides.adapt.collapse import CollapseMonitor, find_collapse_cause
from caselock.slides.adapt.dino import Dino
from caselock.slides.adapt.job import Job
from caselock.slides.adapt.lora import extract_adapter_weights, load_lora_network
from caselock.slides.adapt.process_group import ProcessGroup
from caselock.slides.adapt.views import TileStream
from caselock.slides.inference.adapters import Adapter
from caselock.slides.inference.model_files import find_model
from caselock.slides.inference.networks import read_encoder_config

_LOCAL_SIDE = 96 / 224  # as a fraction of the global view's side
_MICRO_BATCH = {"cuda": 32, "mps": 8, "cpu": 8}
_CHECK_INTERVAL_RANGE = (5, 100)
_MAX_LOADER_THREADS = 8


def train_adapter(job: Job, group: ProcessGroup, on_progress: OnProgress) -> Progress:
    """Run `job` in this process, and return its progress. Rank 0 writes the adapter unless the run collapses.

    Raises:
        CaselockError: If another run holds the job's lock, or the GPU runs out of memory.
    """
    run_lock = (
        FileLock(job.work / "running.lock", timeout=0, mode=0o600) if group.rank == 0 else nullcontext()
    )
    threads = torch.get_num_threads()
    try:
        with run_lock:
            return _run_steps(job, make_dino(job, group), on_progress)
    except Timeout:
        raise CaselockError("Another run is making this adapter.\nWait for it, or stop it.") from None
    except torch.OutOfMemoryError:
        raise CaselockError("The GPU's memory ran out.\nRun again with a smaller --micro-batch.") from None
    finally:
        torch.set_num_threads(threads)


def make_dino(job: Job, group: ProcessGroup) -> Dino:
    """Build the seeded student and teacher of `job` on the device of `group`."""
    base, settings = job.provenance.base, job.provenance.settings
    files = find_model(base)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        network = load_lora_network(files, read_encoder_config(files, base.pooling), settings)
        recompute = job.resources.recompute
        network.backbone.set_grad_checkpointing(
            group.device.type != "cpu" if recompute is None else recompute
        )
        return Dino(network, settings, group)


def _run_steps(job: Job, dino: Dino, on_progress: OnProgress) -> Progress:
    group, stream = dino.group, TileStream(job.samples, dino.settings.seed)
    monitor = CollapseMonitor(dino, stream)
    progress = restore_checkpoint(job.checkpoint, job.key, dino)
    group.require_same(f"{job.key} {progress.step}")
    check_interval = int(np.clip(dino.steps // 10, *_CHECK_INTERVAL_RANGE))
    saved_at = time.monotonic()
    with closing(_BatchLoader(job, dino, stream, progress.step)) as loader:
        while progress.step < dino.steps and not progress.collapse:
            started = time.perf_counter()
            loss = dino.run_step(progress.step, loader.iter_micro_batches())
            changes = {
                "step": progress.step + 1,
                "losses": (*progress.losses, loss) if math.isfinite(loss) else (),
                "collapse": None if math.isfinite(loss) else "the loss is not finite",
                "seconds": progress.seconds + time.perf_counter() - started,
                "waiting_s": progress.waiting_s + loader.waited_s,
            }
            progress = progress.model_copy(update=changes)
            if progress.losses and (progress.step % check_interval == 0 or progress.step == dino.steps):
                check = monitor.check_step(progress.step, float(np.mean(progress.losses)))
                changes = {
                    "checks": (*progress.checks, check),
                    "losses": (),
                    "collapse": find_collapse_cause(check),
                }
                progress = progress.model_copy(update=changes)
            if group.rank == 0:
                if time.monotonic() - saved_at >= job.resources.save_every_s and not progress.collapse:
                    save_checkpoint(job.checkpoint, job.key, dino, progress)
                    saved_at = time.monotonic()
                on_progress(progress)
    if group.rank == 0:
        if not progress.collapse:
            final_weights = dino.teacher if dino.settings.keep == "teacher" else dino.trained
            Adapter(extract_adapter_weights(final_weights), job.provenance).write(job.adapter)
        job.checkpoint.unlink(missing_ok=True)
    return progress


class _BatchLoader:
    """Prepares this process's micro-batches in threads while the device trains."""

    def __init__(self, job: Job, dino: Dino, stream: TileStream, first_step: int) -> None:
        settings, group, network = dino.settings, dino.group, dino.student.network
        local_offsets = range(group.rank, settings.batch, group.size)
        size = job.resources.micro_batch or _MICRO_BATCH[group.device.type]
        parts = [local_offsets[start : start + size] for start in range(0, len(local_offsets), size)]
        side, patch = network.config.input_px, network.backbone.patch_embed.patch_size[0]
        sides = side, max(round(side * _LOCAL_SIDE / patch), 1) * patch

        def prepare_views(indices: list[int]) -> list[Tensor]:
            if torch.get_num_threads() > 1:  # this loader thread must not compete with training
                torch.set_num_threads(1)
            if group.device.index is not None and group.device.type == "cuda":
                torch.cuda.set_device(group.device)  # or pinning would claim memory on the first GPU
            views = stream.make_views(indices, sides, settings.local_views)
            return [batch.pin_memory() for batch in views] if group.device.type == "cuda" else views

        indices = (
            [step * settings.batch + offset for offset in part]
            for step in range(first_step, dino.steps)
            for part in parts
        )
        loaders = (
            1 if group.device.type == "cpu" else max(min(count_cores() // group.size, _MAX_LOADER_THREADS), 1)
        )
        self._prepared: Generator[list[Tensor]] = map_in_threads(prepare_views, indices, loaders)
        self.micro_batch_count, self.device, self.waited_s = len(parts), group.device, 0.0

    def iter_micro_batches(self) -> Iterator[tuple[list[Tensor], bool]]:
        """Yield the next step's micro-batches, each with whether it is the last, and time the waits."""
        self.waited_s, requested_at = 0.0, time.perf_counter()
        for number, views in enumerate(islice(self._prepared, self.micro_batch_count), 1):
            self.waited_s += time.perf_counter() - requested_at
            yield (
                [batch.to(self.device, non_blocking=True) for batch in views],
                number == self.micro_batch_count,
            )
            requested_at = time.perf_counter()

    def close(self) -> None:
        """Stop the loader threads."""
        self._prepared.close()
