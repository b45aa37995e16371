"""Prediction by attention-based multiple-instance learning (Ilse et al., 2018), in BRAVE's ungated form.

It needs only NumPy, because importing torch takes longer than scoring hundreds of feature files.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from caselock.errors import CaselockError
from caselock.runtime.blas_threads import use_one_blas_thread
from caselock.runtime.threads import map_in_threads
from caselock.schemas.mil import read_model_metadata
from caselock.stats.arrays import Floats

Bag = NDArray[np.float32]
"""[tiles, width]: all the tiles of all of a case's slides."""
Weights = Mapping[str, NDArray[Any]]
"""The state of one `AttentionMil` network, by parameter name."""
# In standard deviations. The clamp stops a feature that hardly varied in training from dominating a score.
MAX_STANDARDISED_INPUT = 10
_BLOCK_TILE_COUNT = 1024


def require_bag(bag: Bag, width: int) -> None:
    """Raise `CaselockError` unless `bag` has at least one row, of `width` finite features."""
    if bag.ndim != 2 or not bag.size or bag.shape[1] != width or not np.isfinite(bag).all():
        raise CaselockError(f"A bag needs at least one tile, each with {width:,} finite features.")


@dataclass(frozen=True)
class Prediction:
    """A case's score, each class's probability, and the logarithm of each tile's attention weight."""

    score: float
    """The positive class's probability, or the risk."""
    classes: dict[str, float]
    log_attention: Floats


@dataclass(frozen=True)
class MilModel:
    """An ensemble that averages one or more networks. Without `classes`, it predicts survival.

    A bag is computed alone, in blocks of a fixed size with one BLAS thread each, so that its score depends
    neither on other cases nor on the number of cores.
    """

    networks: Sequence[Weights]
    classes: tuple[str, ...] = ()
    positive_class: str | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    """JSON to keep with the weights."""
    precision: Literal["float32", "float64"] = "float32"
    """The type of the matrix products over tiles. The softmax and the head are always in float64."""

    @property
    def width(self) -> int:
        """The number of features for each tile."""
        return len(self.networks[0]["centre"])

    def predict(self, bag: Bag) -> Prediction:
        """Score `bag`, of shape [tiles, width].

        Raises:
            CaselockError: If it is empty, has another width or holds a non-finite value.
        """
        require_bag(bag, self.width)
        bag = np.require(bag, np.float32, ["C"])
        with use_one_blas_thread():
            results = [_run_network(weights, bag) for weights in self._typed_networks]
        logits, attention = (np.stack(outputs) for outputs in zip(*results, strict=True))
        log_attention = _compute_log_softmax(attention.mean(0))
        if self.positive_class is None:
            return Prediction(float(_compute_risk(logits).mean()), {}, log_attention)
        probabilities = np.exp(_compute_log_softmax(logits)).mean(0)
        classes = dict(zip(self.classes, probabilities.tolist(), strict=True))
        return Prediction(classes[self.positive_class], classes, log_attention)

    def to_bytes(self) -> bytes:
        """Serialise the model as a safetensors file."""
        weights = {
            f"{index}.{name}": value
            for index, network in enumerate(self.networks)
            for name, value in network.items()
        }
        metadata = {name: getattr(self, name) for name in ("classes", "positive_class", "notes", "precision")}
        return safetensors.numpy.save(weights, {"caselock": json.dumps(metadata)})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Load a model from `data`, the result of `to_bytes`. One that states no precision uses float64."""
        networks: dict[int, dict[str, NDArray[Any]]] = {}
        for key, value in safetensors.numpy.load(data).items():
            index, _, name = key.partition(".")
            networks.setdefault(int(index), {})[name] = value
        metadata = read_model_metadata(data)
        return cls(
            [networks[index] for index in sorted(networks)],
            tuple(metadata["classes"]),
            metadata["positive_class"],
            metadata["notes"],
            metadata.get("precision", "float64"),
        )

    @cached_property
    def _typed_networks(self) -> list[Weights]:
        return [
            {name: np.asarray(value, self.precision) for name, value in network.items()}
            for network in self.networks
        ]


def _run_network(weights: Weights, bag: Bag) -> tuple[Floats, Floats]:
    """Return the logits of `bag`, and the logarithm of each tile's attention weight."""
    blocks = [bag[start : start + _BLOCK_TILE_COUNT] for start in range(0, len(bag), _BLOCK_TILE_COUNT)]
    results = (map_in_threads if len(blocks) > 1 else map)(partial(_pool_block, weights), blocks)
    block_logits, block_sums = zip(*results, strict=True)
    attention_logits = np.concatenate(block_logits)
    log_attention = _compute_log_softmax(attention_logits)
    block_weights = np.exp(np.maximum.reduceat(log_attention, np.arange(0, len(bag), _BLOCK_TILE_COUNT)))
    return _apply_linear(weights, "head.1", block_weights @ np.stack(block_sums)), log_attention


def _pool_block(weights: Weights, tiles: Bag) -> tuple[Floats, Floats]:
    """Return the attention logits of `tiles`, and their projections summed with a weight of 1 for the top."""
    with np.errstate(over="ignore"):  # an infinity is clipped
        inputs = tiles - weights["centre"]
        inputs /= weights["spread"]
    inputs.clip(-MAX_STANDARDISED_INPUT, MAX_STANDARDISED_INPUT, out=inputs)
    hidden = _apply_linear(weights, "project.0", inputs)
    hidden.clip(0, np.inf, out=hidden)
    logits = _apply_linear(weights, "attend.2", np.tanh(_apply_linear(weights, "attend.0", hidden)))[:, 0]
    return logits.astype(np.float64), (np.exp(logits - logits.max()) @ hidden).astype(np.float64)


def _apply_linear(weights: Weights, layer: str, inputs: NDArray[Any]) -> NDArray[Any]:
    # OpenBLAS computes this order of the product a quarter faster than `inputs @ weight.T`.
    outputs: NDArray[Any] = (weights[f"{layer}.weight"] @ inputs.T).T
    outputs += weights[f"{layer}.bias"]
    return outputs


def _compute_log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def _compute_risk(logits: Floats) -> Floats:
    """Return the cumulative event probability that hazard `logits` imply, averaged over the bins' ends."""
    return np.asarray(1 - np.exp(-np.logaddexp(0, logits).cumsum(-1)).mean(-1))
