"""LoRA adapter files, and merging an adapter into an encoder's weights. Training is in `adapt`."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from caselock.errors import CaselockError
from caselock.runtime.atomic_files import atomic_write
from caselock.schemas.adapt import Provenance
from caselock.schemas.slides import EncoderSettings

QKV_PARTS = ("query", "key", "value")
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


@dataclass(frozen=True)
class Adapter:
    """LoRA weights, with peft's parameter names, and their provenance.

    A part of a fused `qkv` matrix is named as in `attn.qkv.query`.
    """

    weights: dict[str, Tensor]
    provenance: Provenance

    @classmethod
    def read(cls, path: Path | str) -> Self:
        """Load the adapter in the safetensors file `path`.

        Raises:
            CaselockError: If the file is missing, damaged or not an adapter.
        """
        path = Path(path).expanduser()
        if not path.is_file():
            raise CaselockError(f"The adapter {path} does not exist.\nCopy it there, or correct its name.")
        try:
            with safe_open(path, "pt") as file:
                provenance = Provenance.model_validate_json((file.metadata() or {})["caselock_adapter"])
            return cls(safetensors.torch.load(path.read_bytes()), provenance)
        except (SafetensorError, KeyError, ValueError):
            raise CaselockError(
                f"{path.name} is damaged, or is not an adapter from `caselock slides adapt`.\n"
                "For a whole encoder, give the directory that holds its files."
            ) from None

    def write(self, path: Path) -> None:
        """Write the adapter to `path` atomically."""
        metadata = {"caselock_adapter": self.provenance.model_dump_json()}
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(safetensors.torch.save(self.weights, metadata))

    @property
    def scale(self) -> float:
        """The LoRA scale factor, alpha / rank."""
        return self.provenance.settings.alpha / self.provenance.settings.rank

    def compute_digest(self, base_digest: str) -> str:
        """Return the adapted encoder's SHA-256, which covers `base_digest`, the scale and the weights."""
        prefix = f"{base_digest} {self.scale!r}".encode()
        return hashlib.sha256(prefix + safetensors.torch.save(self.weights)).hexdigest()

    def get_base_settings(self, settings: EncoderSettings) -> EncoderSettings:
        """Return the base encoder's recorded settings. `settings.folder`, if set, overrides its directory."""
        recorded = self.provenance.base
        return recorded.model_copy(update={"folder": settings.folder or recorded.folder})

    def merge_into(self, backbone: nn.Module) -> None:
        """Add (alpha / rank) B A to each adapted matrix of `backbone`, so that inference costs no more.

        Raises:
            CaselockError: If a weight has no matching matrix in `backbone`.
        """
        try:
            for name in (key.removesuffix(_DOWN) for key in self.weights if key.endswith(_DOWN)):
                fused, _, part = name.rpartition(".")
                weight = backbone.get_parameter(f"{fused if part in QKV_PARTS else name}.weight").data
                if part in QKV_PARTS:
                    weight = torch.chunk(weight, 3)[QKV_PARTS.index(part)]
                weight.addmm_(self.weights[name + _UP], self.weights[name + _DOWN], alpha=self.scale)
        except (AttributeError, KeyError, RuntimeError):
            raise CaselockError("The adapter does not fit its base encoder.\nCopy it again.") from None
