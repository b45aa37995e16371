"""A disk cache of TabPFN's forward pass over the training rows, which is nine tenths of a fit.

The pass yields the rows' attention keys and values. A file is named by a digest of all their inputs, so it is
never stale, and the zip checksums detect damage. tabpfn's public `save_fitted_tabpfn_model` writes pickles,
so this module wraps the network's `forward` instead. A contract test guards its assumptions.
"""

import hashlib
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import wraps
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from tabpfn.architectures.kv_cache import KVCacheEntry
from tabpfn.architectures.tabpfn_v2 import TabPFNV2Cache

from caselock.runtime.atomic_files import atomic_write

_FEATURE_PREFIX = "feature."


def cache_training_passes(
    network: Any, weights_sha256: str, cache_directory: Path
) -> AbstractContextManager[object]:
    """Return a context in which `network` reads and writes its training passes in `cache_directory`.

    Args:
        network: The TabPFN v2 module of the estimator that is fitted within the context.
        weights_sha256: The digest of its weights, which is part of the cache key.
        cache_directory: Created, readable by its owner only, on the first write.
    """
    forward: Callable[..., Any] = network.forward
    environment = f"{weights_sha256} {version('tabpfn')} {torch.__version__}"

    @wraps(forward)  # tabpfn reads the signature
    def run_cached_forward(x: torch.Tensor, y: torch.Tensor, **options: Any) -> Any:
        if not options.get("return_kv_cache"):
            return forward(x, y, **options)
        digest = hashlib.sha256(f"{environment} {x.device.type} {x.shape}".encode())
        digest.update(x.numpy(force=True).tobytes() + y.numpy(force=True).tobytes())
        path = cache_directory / f"{digest.hexdigest()}.npz"
        with suppress(FileNotFoundError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
            return None, _read_cache(path).to(x.device)
        output, cache = forward(x, y, **options)
        _write_cache(path, cache)
        return output, cache

    return patch.object(network, "forward", run_cached_forward)


def _write_cache(path: Path, cache: Any) -> None:
    tensors = {
        "keys": torch.stack([entry.key for entry in cache.kv.values()]),
        "values": torch.stack([entry.value for entry in cache.kv.values()]),
        "target": cache.test_y_embedding,
        "shape": torch.tensor(cache.train_shape),
        **{_FEATURE_PREFIX + name: tensor for name, tensor in cache.feature_cache.items()},
    }
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_write(path) as draft, draft.open("wb") as file:
        np.savez(file, **{name: tensor.numpy(force=True) for name, tensor in tensors.items()})


def _read_cache(path: Path) -> Any:
    with path.open("rb") as file, np.load(file) as arrays:
        stored = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return TabPFNV2Cache(
        kv=dict(enumerate(map(KVCacheEntry, stored["keys"], stored["values"], strict=True))),
        feature_cache={
            name.removeprefix(_FEATURE_PREFIX): tensor
            for name, tensor in stored.items()
            if name.startswith(_FEATURE_PREFIX)
        },
        test_y_embedding=stored["target"],
        train_shape=tuple(stored["shape"].tolist()),
    )
