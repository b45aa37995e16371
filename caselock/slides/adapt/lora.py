"""Add LoRA layers (Hu et al. 2022) to a frozen vision transformer with peft."""

from dataclasses import replace

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from caselock.schemas.adapt import AdaptSettings
from caselock.slides.inference.adapters import QKV_PARTS
from caselock.slides.inference.model_files import ModelFiles
from caselock.slides.inference.networks import Network, load_network
from caselock.slides.inference.presets import EncoderConfig

_TARGETS = {"query-value": r"qkv\.(query|value)", "qkv-proj": "(qkv|proj)"}


class _Unfused(nn.ModuleDict):
    """A fused `qkv` as its three projections, since peft adapts only whole layers."""

    def __init__(self, fused: nn.Linear) -> None:
        super().__init__()
        for index, name in enumerate(QKV_PARTS):
            self[name] = part = nn.Linear(fused.in_features, fused.out_features // 3, False, device="meta")
            for kind, parameter in fused.named_parameters():
                setattr(part, kind, nn.Parameter(torch.chunk(parameter, 3)[index], requires_grad=False))

    def forward(self, x: Tensor) -> Tensor:
        """Return the concatenated projections of `x`."""
        return torch.cat([part(x) for part in self.values()], dim=-1)


def load_lora_network(files: ModelFiles, recipe: EncoderConfig, settings: AdaptSettings) -> Network:
    """Load the encoder in `files` for any input size, with LoRA layers that initially change nothing."""
    network = load_network(files, replace(recipe, arguments=recipe.arguments | {"dynamic_img_size": True}))
    if settings.targets == "query-value":
        for block in network.backbone.blocks:
            block.attn.qkv = _Unfused(block.attn.qkv)
    layers = rf"blocks\.\d+\.attn\.{_TARGETS[settings.targets]}"
    config = LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=layers)  # type: ignore[arg-type]
    inject_adapter_in_model(config, network.backbone)
    return network


def extract_adapter_weights(trained: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the LoRA weights among the parameters `trained`, under their names in an adapter file."""
    return {
        name.partition("backbone.")[2].replace(".default.", "."): weight.detach().cpu().contiguous()
        for name, weight in trained.items()
        if ".lora_" in name
    }
