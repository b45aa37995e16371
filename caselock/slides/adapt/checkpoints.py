"""Save and restore the state of a training run as safetensors, because torch's checkpoints are pickles."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from caselock.errors import CaselockError
from caselock.runtime.atomic_files import atomic_write
from caselock.schemas.adapt import Progress
from caselock.slides.adapt.dino import Dino


def save_checkpoint(path: Path, key: str, dino: Dino, progress: Progress) -> None:
    """Write the weights, optimiser state and `progress` of the job `key` to `path` atomically."""
    moments = {
        f"optimiser/{index}/{name}": value
        for index, state in dino.optimiser.state_dict()["state"].items()
        for name, value in state.items()
    }
    metadata = {
        "key": key,
        "progress": progress.model_dump_json(),
        "scaler": json.dumps(dino.scaler.state_dict()),
    }
    tensors = {
        name: tensor.detach().cpu().contiguous()
        for name, tensor in (_collect_weights(dino) | moments).items()
    }
    with atomic_write(path) as temporary_path:
        save_file(tensors, temporary_path, metadata)


def restore_checkpoint(path: Path, key: str, dino: Dino) -> Progress:
    """Load the checkpoint at `path` into `dino`, and return its progress, which is step 0 if there is none.

    Raises:
        CaselockError: If the checkpoint is corrupt, or belongs to a job other than `key`.
    """
    if not path.exists():
        return Progress(steps=dino.steps)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        tensors = load_file(path)
    except SafetensorError:
        raise CaselockError("The unfinished run's checkpoint is damaged.\nAdd --restart.") from None
    if metadata["key"] != key:
        raise CaselockError(
            "An unfinished run for this adapter had other slides, settings or another encoder.\n"
            "Repeat its command to resume it, or add --restart to discard it."
        )
    with torch.no_grad():
        for name, weight in _collect_weights(dino).items():
            weight.copy_(tensors.pop(name))
    state = dino.optimiser.state_dict()
    for name, value in tensors.items():
        _, index, kind = name.split("/")
        state["state"].setdefault(int(index), {})[kind] = value.clone()
    dino.optimiser.load_state_dict(state)
    dino.scaler.load_state_dict(json.loads(metadata["scaler"]))
    progress = Progress.model_validate_json(metadata["progress"])
    return progress.model_copy(update={"resumed_from": progress.step})


def _collect_weights(dino: Dino) -> dict[str, Tensor]:
    roles = {"student": dino.trained, "teacher": dino.teacher}
    named = {f"{role}/{name}": weight for role, weights in roles.items() for name, weight in weights.items()}
    return named | {"centre": dino.loss.center}
