"""TabPFN v2 checkpoints with random weights: the real package and architecture, but no accuracy."""

from dataclasses import asdict
from pathlib import Path

from caselock.tabular.tabpfn import Task, import_tabpfn

TINY = {"emsize": 16, "nlayers": 1, "nhead": 2, "num_buckets": 50}
FULL_SIZE = {"emsize": 192, "nlayers": 12, "nhead": 6, "num_buckets": 5_000}


def write_checkpoint(directory: Path, task: Task, size: dict[str, int] = TINY, seed: int = 0) -> Path:
    """Write a checkpoint for `task` with the architecture `size` into `directory`, and return its path."""
    import_tabpfn()
    import torch
    from tabpfn.architectures import tabpfn_v2
    from tabpfn.architectures.shared.bar_distribution import FullSupportBarDistribution

    torch.manual_seed(seed)
    config, _ = tabpfn_v2.parse_config(size | {"max_num_classes": 10 if task == "classifier" else 0})
    state = tabpfn_v2.get_architecture(config).state_dict()
    for tensor in state.values():
        if not tensor.any():  # left at zero, these would hide the training rows from the test rows
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
    if task == "regressor":
        bars = FullSupportBarDistribution(torch.linspace(-3, 3, size["num_buckets"] + 1))
        state |= {f"criterion.{key}": tensor for key, tensor in bars.state_dict().items()}
    path = directory / f"random-{task}.ckpt"
    torch.save({"state_dict": state, "config": asdict(config), "architecture_name": "tabpfn_v2"}, path)
    return path
