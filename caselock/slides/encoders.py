"""Tile encoders: loading, verification by digest, and batched inference."""

from collections.abc import Generator, Iterable
from dataclasses import asdict, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from caselock.errors import CaselockError, IntegrityError
from caselock.runtime.threads import map_in_threads
from caselock.schemas.slides import EncoderIdentity, EncoderSettings, Precision, Tiling
from caselock.slides.digests import digest_files, digest_values
from caselock.slides.formats.source import Pixels
from caselock.slides.inference.adapters import Adapter
from caselock.slides.inference.devices import choose_device, get_fastest_precision
from caselock.slides.inference.model_files import ModelFiles, find_model
from caselock.slides.inference.networks import Network, load_network, read_encoder_config
from caselock.slides.inference.optimization import optimise_network
from caselock.slides.inference.presets import EncoderConfig

FeatureArray = NDArray[np.float32]
# On a CPU, a small batch fits in the processor's cache.
_BATCH_SIZES = {"cuda": 128, "mps": 32, "cpu": 4}
_INT8_BATCH_SIZE = 2
# The encoders for which benchmarks/slide_precision.py has shown int8 to cost under 0.005 AUC.
_INT8_VERIFIED_DIGESTS = {
    "fcd18c9c3f4b71a79ecbc31f398a805d32ae4ad7f2eef2052268dbebae4040d2",  # timm/resnet18.a1_in1k
    "f40780e04e88f8f5a3fcffd32bbd7e5e6adc0aa73996efb9213bfd563b7b8049",  # facebook/dinov2-small
}


def load_encoder(settings: EncoderSettings, device: str = "auto", digest: str | None = None) -> "Encoder":
    """Load an encoder, downloading it on first use, and optimise it for the device.

    Args:
        settings: The model or adapter, its pooling and its precision.
        device: "auto", "cuda", "cuda:N", "mps" or "cpu".
        digest: The digest that the encoder must have.

    Raises:
        CaselockError: If the device or the model's files are missing or invalid.
        IntegrityError: If the encoder, or an adapter's base, does not have the expected digest.
    """
    torch_device = choose_device("cpu" if (device, settings.precision) == ("auto", "int8") else device)
    adapter = Adapter.read(str(settings.name)) if settings.is_adapter else None
    base = adapter.get_base_settings(settings) if adapter else settings
    files = find_model(base)
    config = read_encoder_config(files, base.pooling)
    name, actual_digest = files.name, compute_encoder_digest(files, config)
    default_precision = get_fastest_precision(torch_device, int8=actual_digest in _INT8_VERIFIED_DIGESTS)
    if adapter:
        _require_digest(f"{name}, the adapter's base,", actual_digest, adapter.provenance.base_digest)
        if settings.pooling:
            config = replace(config, pooling=settings.pooling)
            actual_digest = compute_encoder_digest(files, config)
        actual_digest = adapter.compute_digest(actual_digest)
        name = f"{name} with the adapter {actual_digest[:12]}"
    _require_digest(name, actual_digest, digest or actual_digest)
    network = load_network(files, config)
    if adapter:
        adapter.merge_into(network.backbone)
    precision = default_precision if settings.precision == "auto" else settings.precision
    tile_px = files.preset.tile_px if files.preset else None
    if adapter and adapter.provenance.tiling.mpp == Tiling().mpp:
        tile_px = adapter.provenance.tiling.tile_px
    return Encoder(network, torch_device, precision, name, actual_digest, files.licence, tile_px)


def compute_encoder_digest(files: ModelFiles, config: EncoderConfig) -> str:
    """Return the SHA-256 of the weights in `files` and of `config`."""
    return digest_values([digest_files(files.weights), asdict(config)])


def _require_digest(name: str, actual: str, expected: str) -> None:
    if actual != expected:
        raise IntegrityError(
            f"The encoder {name} has the digest {actual[:12]}, not the recorded {expected[:12]}: "
            "its weights or preprocessing differ.\nSupply the original files, or train and lock again."
        )


class Encoder:
    """A network on a device, which encodes tiles in batches and halves the batch when memory runs out.

    Args:
        network: Moved to `device` and optimised in place.
        device: Where it runs.
        precision: The type of its matrix products.
        name: The name to record with its features.
        digest: The digest of its weights and configuration.
        licence: The licence of its weights.
        tile_px: The tile size that a preset or an adapter was trained with, in pixels.
    """

    def __init__(
        self,
        network: Network,
        device: torch.device,
        precision: Precision,
        name: str,
        digest: str,
        licence: str,
        tile_px: int | None = None,
    ) -> None:
        self.network, self.device, self.precision = network, device, precision
        self.name, self.digest, self.licence = name, digest, licence
        self.identity = EncoderIdentity(digest=digest, precision=precision)
        self.batch_size = _INT8_BATCH_SIZE if precision == "int8" else _BATCH_SIZES[device.type]
        self.width, self.tile_px = network.width, tile_px
        optimise_network(network, device, precision)

    def encode(self, tiles: Pixels) -> FeatureArray:
        """Encode `tiles`, of shape [tiles, y, x, RGB], into an array of shape [tiles, width]."""
        batches = (tiles[start : start + self.batch_size] for start in range(0, len(tiles), self.batch_size))
        return np.concatenate([np.empty((0, self.width), np.float32), *self.encode_batches(batches)])

    def encode_probe(self) -> FeatureArray:
        """Encode four fixed patterns. They are made by integer arithmetic, so every machine has the same."""
        tile, y, x, channel = np.ogrid[1:5, :256, :256, :3]
        wave = np.abs((x * x // (9 + tile) + y * y // (23 - tile) + x * y // 31 + 17 * tile) % 256 - 128)
        return self.encode((245 - wave * np.array([5, 9, 4])[channel] // 6).astype(np.uint8))

    def encode_batches(self, batches: Iterable[Pixels]) -> Generator[FeatureArray]:
        """Yield the features of each of `batches`, in order."""
        return (
            self._encode_in_threads(batches) if self.device.type == "cpu" else self._encode_pipelined(batches)
        )

    def _encode_in_threads(self, batches: Iterable[Pixels]) -> Generator[FeatureArray]:
        """Give each core its own batch. Cores that share a batch synchronise at every layer."""
        thread_count = torch.get_num_threads()

        def encode_single_threaded(tiles: Pixels) -> FeatureArray:
            torch.set_num_threads(1)
            return self.encode_on_device(torch.tensor(tiles)).numpy()

        try:
            yield from map_in_threads(encode_single_threaded, batches, thread_count)
        finally:
            torch.set_num_threads(thread_count)

    def _encode_pipelined(self, batches: Iterable[Pixels]) -> Generator[FeatureArray]:
        """Pin the next batch and yield the previous one while the device computes the current one."""
        running = None
        for tiles in batches:
            staged = (
                torch.from_numpy(tiles).pin_memory() if self.device.type == "cuda" else torch.tensor(tiles)
            )
            finished = None if running is None else running.cpu()
            running = self.encode_on_device(staged)
            if finished is not None:
                yield finished.numpy()
        if running is not None:
            yield running.cpu().numpy()

    def encode_on_device(self, tiles: Tensor) -> Tensor:
        """Return the features of `tiles` as a tensor on the device, without waiting for the computation.

        Raises:
            CaselockError: If a batch of one tile does not fit in the device's memory.
        """
        while True:
            size = self.batch_size
            try:
                return torch.cat([self._forward_padded(part, size) for part in torch.split(tiles, size)])
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
            if size == 1:
                raise CaselockError(
                    f"The encoder {self.name} does not fit in the memory of {self.device}.\n"
                    "Free some memory, or use another device or a smaller encoder."
                )
            self.batch_size = min(self.batch_size, size // 2)

    def _forward_padded(self, tiles: Tensor, batch_size: int) -> Tensor:
        """Pad `tiles` to `batch_size`, so that kernel selection and rounding do not depend on the batch."""
        dtype = torch.float32 if self.precision == "int8" else getattr(torch, self.precision)
        with torch.inference_mode(), torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            padded = torch.zeros((batch_size, *tiles.shape[1:]), dtype=torch.uint8, device=self.device)
            padded[: len(tiles)].copy_(tiles, non_blocking=self.device.type == "cuda")
            values: Tensor = self.network(padded)
            return values[: len(tiles)]


def _is_out_of_memory(error: Exception) -> bool:
    """The CPU and MPS backends raise a plain `RuntimeError`, so the message is checked too."""
    message_matches = any(phrase in str(error) for phrase in ("out of memory", "can't allocate memory"))
    return message_matches or isinstance(error, torch.OutOfMemoryError | MemoryError)
