"""Inference optimisations of a network for its device and precision."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from caselock.errors import CaselockError
from caselock.runtime.allocator import retain_freed_memory
from caselock.schemas.slides import Precision
from caselock.slides.inference.devices import ON_X86
from caselock.slides.inference.networks import Network
from caselock.slides.inference.quantization import quantise_backbone


def optimise_network(network: Network, device: torch.device, precision: Precision) -> None:
    """Move `network` to `device` and optimise it in place for `precision`.

    Raises:
        CaselockError: If `precision` is int8 and the device or the architecture does not support it.
    """
    retain_freed_memory()
    _fold_batch_norms(network.backbone)
    if device.type == "cpu" and network.config.pooling == "class":
        _prune_last_block(network.backbone)
    if precision == "int8":
        if device.type != "cpu" or not ON_X86:
            raise CaselockError("int8 runs only on x86 CPUs.\nUse one, or choose another precision.")
        network.to(memory_format=torch.channels_last)
        quantise_backbone(network.backbone)
        return
    # Only products are taken in half precision. Norms and the residual stream stay float32.
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.to(getattr(torch, precision))
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # TF32 would round float32 differently from a CPU
        compile_blocks(network)
    elif device.type == "cpu" and ON_X86 and _supports_avx512(precision):
        _pack_linear_layers(network.backbone)


def compile_blocks(network: Network) -> None:
    """Compile each block of `network` separately, so that identical blocks share one compilation."""
    torch._dynamo.config.suppress_errors = True  # a machine with no C compiler warns and runs uncompiled
    for block in getattr(network.backbone, "blocks", [network.backbone]):
        block.compile(dynamic=False)


def _supports_avx512(precision: Precision) -> bool:
    if precision == "bfloat16":
        return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return precision == "float32" and torch.backends.cpu.get_cpu_capability() == "AVX512"


class _PackedLinear(nn.Module):
    """A linear layer on oneDNN with prepacked weights. torch's default, MKL, uses no AVX-512 on AMD."""

    def __init__(self, linear: nn.Module) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(linear.weight, 1024), linear.bias

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(
            x.to(self.packed.dtype), self.packed, self.bias, "none", [], ""
        )
        return y


def _pack_linear_layers(backbone: nn.Module) -> None:
    """Only for plain vision transformers, since other models may access a layer's weight directly."""
    if type(backbone).__name__ != "VisionTransformer":
        return
    for name in [name for name, module in backbone.named_modules() if type(module) is nn.Linear]:
        backbone.set_submodule(name, _PackedLinear(backbone.get_submodule(name)))


class _FirstToken(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, :1]


def _prune_last_block(backbone: Any) -> None:
    """Compute only the class token after the last attention. The residual sum broadcasts it."""
    if type(backbone).__name__ != "VisionTransformer" or not backbone.blocks:
        return
    if type(last := backbone.blocks[-1]).__name__ == "Block":
        last.attn.proj = nn.Sequential(_FirstToken(), last.attn.proj)
        last.norm2 = nn.Sequential(_FirstToken(), last.norm2)


def _fold_batch_norms(backbone: nn.Module) -> None:
    """In timm's ResNets, each batch norm directly follows the convolution declared before it."""
    if type(backbone).__name__ != "ResNet":
        return
    for parent in list(backbone.modules()):
        children = list(parent.named_children())
        for (name, conv), (norm_name, norm) in pairwise(children):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
