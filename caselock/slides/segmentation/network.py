"""A segmentation-models-pytorch network and its card, stored in one safetensors file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.torch
import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn

from caselock.errors import CaselockError, IntegrityError
from caselock.runtime.atomic_files import atomic_write
from caselock.schemas.segmentation import Card, Role
from caselock.slides.formats.source import Pixels
from caselock.slides.inference.devices import choose_device
from caselock.slides.segmentation.cards import read_card

STRIDE = 32
"""Windows are aligned to multiples of this, so that the network's subsampling has the same phase in all."""
MAX_REACH_PX = 384
_PROBE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Network:
    """A segmenter or detector. It predicts in float32 on every device, so that a lock is portable."""

    card: Card
    module: nn.Module
    device: torch.device

    @classmethod
    def from_card(cls, card: Card, device: str = "cpu", encoder_file: Path | None = None) -> Self:
        """Build the network of `card` with random weights or a timm `encoder_file`, with no download.

        Raises:
            CaselockError: If the card's architecture or arguments are invalid.
        """
        pretrained_arguments = {
            "encoder_weights": True,
            "pretrained_cfg_overlay": {"file": str(encoder_file)},
        }
        arguments = card.arguments | {"classes": len(card.outputs), "encoder_weights": None}
        try:
            module = smp.create_model(
                card.architecture, **arguments | (pretrained_arguments if encoder_file else {})
            )
        except (KeyError, TypeError, ValueError, RuntimeError, AssertionError, IndexError) as error:
            cause = str(error).strip("\"'").split(", supported")[0][:300]
            raise CaselockError(f"The {card.role}'s network cannot be built: {cause}") from None
        torch_device = choose_device(device)
        if torch_device.type == "cuda":
            torch.backends.cudnn.allow_tf32 = False
        return cls(card, module.to(torch_device, memory_format=torch.channels_last).eval(), torch_device)

    @classmethod
    def load(cls, path: Path | str, role: Role, device: str = "auto") -> Self:
        """Load the weights file at `path` onto `device`, and verify its stored probe output.

        Raises:
            CaselockError: If the file is missing or invalid, or is not of `role`.
            IntegrityError: If the probe output differs by more than 0.1% on this machine.
        """
        card = read_card(Path(path), role)
        network = cls.from_card(card, device).load_weights(safetensors.torch.load_file(path))
        error = np.linalg.norm(np.subtract(network._run_probe(), card.probe))
        if not error <= _PROBE_TOLERANCE * np.linalg.norm(card.probe):
            raise IntegrityError(
                f"On this machine the {role} does not give the output that it was saved with.\n"
                "Use the library versions that it was made with, or another device."
            )
        return network

    def load_weights(self, weights: dict[str, Tensor]) -> Self:
        """Load the state dict `weights` in place, and return the network.

        Raises:
            CaselockError: If they do not match the architecture.
        """
        try:
            self.module.load_state_dict(weights)
        except RuntimeError as error:
            cause = " ".join(str(error).split("\n")[1].split())[:200]
            raise CaselockError(
                f"The weights do not fit the network: {cause}\nCheck its architecture, encoder and classes."
            ) from None
        return self

    def finalise_card(self, **card_fields: object) -> Self:
        """Return the network for inference, with its reach, probe and `card_fields` in its card.

        Raises:
            CaselockError: If its output is not finite.
        """
        self.module.eval()
        if not np.isfinite(probe := self._run_probe()).all():
            raise CaselockError(
                f"The {self.card.role} gives non-finite output.\nTrain with a lower learning_rate."
            )
        measured = {"reach_px": self._measure_reach(), "probe": probe}
        return replace(self, card=Card.model_validate(dict(self.card) | card_fields | measured))

    def save(self, path: Path | str) -> None:
        """Write the weights and the card to `path` atomically."""
        weights = {name: value.cpu().contiguous() for name, value in self.module.state_dict().items()}
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(Path(path)) as temporary_path:
            temporary_path.write_bytes(
                safetensors.torch.save(weights, {"caselock": self.card.model_dump_json()})
            )

    def to_input(self, tiles: Pixels) -> Tensor:
        """Convert uint8 `tiles` [tiles, y, x, RGB] to floats from 0 to 1 [tiles, RGB, y, x]."""
        return torch.from_numpy(tiles).to(self.device).permute(0, 3, 1, 2) / 255

    def forward(self, tiles: Tensor) -> Tensor:
        """Normalise `tiles`, as `to_input` returns them, and return their logits."""
        mean, std = (tiles.new_tensor(values)[:, None, None] for values in (self.card.mean, self.card.std))
        logits: Tensor = self.module((tiles - mean) / std)
        return logits

    @torch.inference_mode()
    def predict_logits(self, image: Pixels) -> Tensor:
        """Return the logits of one RGB `image`, of shape [outputs, y, x]."""
        return self.forward(self.to_input(image[None]))[0]

    def _run_probe(self) -> tuple[float, ...]:
        image = (np.arange(64 * 64 * 3) ** 2 % 251).astype(np.uint8).reshape(64, 64, 3)
        return tuple(self.predict_logits(image)[:, 8::24, 8::24].flatten().tolist())

    @torch.inference_mode()
    def _measure_reach(self) -> int | None:
        """Measure the receptive field's radius with a stripe of NaN. None if over `MAX_REACH_PX`."""
        start = MAX_REACH_PX + STRIDE
        image = torch.zeros(1, 3, 2 * STRIDE, 2 * start + STRIDE, device=self.device)
        image[..., start : start + STRIDE] = torch.nan
        nan_columns = self.forward(image)[0].isnan().any(0).any(0).nonzero().flatten().tolist()
        reach = max(start - nan_columns[0], nan_columns[-1] + 1 - start - STRIDE) if nan_columns else None
        return reach if reach is not None and reach <= MAX_REACH_PX else None
