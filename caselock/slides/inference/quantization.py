"""Dynamic int8 quantisation on x86 CPUs, which halves the time of float32 matrix products.

Each tile or token is scaled by its own range. Nothing is calibrated or clipped, and a tile's features do not
depend on its batch.

Without VNNI, a CPU sums pairs of products in 16 bits. To prevent overflow, the operand that loses less
accuracy is limited to 7 bits: a transformer's weights, and a ResNet's activations.
"""

import torch
from torch import Tensor, nn

from caselock.errors import CaselockError

_EPSILON = 1e-20


def quantise_backbone(backbone: nn.Module) -> None:
    """Quantise in place a vision transformer's linear layers, or the convolutions after a ResNet's stem.

    Raises:
        CaselockError: If `backbone` has another architecture.
    """
    layers: dict[str, nn.Module] = {}
    kind, modules = type(backbone).__name__, dict(backbone.named_modules())
    if kind == "VisionTransformer":
        layers = {
            name: _QuantisedLinear(module) for name, module in modules.items() if type(module) is nn.Linear
        }
    elif kind == "ResNet" and type(backbone.act1) is nn.ReLU:
        layers = {
            name: _QuantisedConvolution(module)
            for name, module in modules.items()
            if type(module) is nn.Conv2d and name.startswith("layer") and ".se." not in name
        }
    if not layers:
        raise CaselockError("int8 is for plain vision transformers and ResNets.\nChoose another precision.")
    for name, layer in layers.items():
        backbone.set_submodule(name, layer)


def _compute_scales(weight: Tensor, max_level: int) -> Tensor:
    """Return the quantisation scale of each output channel."""
    return weight.flatten(1).abs().amax(1).clamp_min(_EPSILON) / max_level


class _QuantisedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.scales = _compute_scales(linear.weight, 63)
        quantised = (linear.weight / self.scales[:, None]).round()
        self.packed = torch.ops.onednn.qlinear_prepack(quantised.to(torch.int8), None)
        self.zero_points = torch.zeros(len(quantised), dtype=torch.int64)
        bias = torch.zeros(len(quantised)) if linear.bias is None else linear.bias
        self.offsets = torch.stack([quantised.sum(1) * self.scales, bias])

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
        scale = (high - low).clamp_min_(_EPSILON) / 255
        # torch has no vectorised cast from float to uint8.
        quantised = (rows - (low - scale / 2)).div_(scale).to(torch.int16).to(torch.uint8)
        y: Tensor = torch.ops.onednn.qlinear_pointwise(
            quantised,
            1.0,
            0,
            self.packed,
            self.scales,
            self.zero_points,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )
        y.mul_(scale).addmm_(torch.cat([low, torch.ones_like(low)], 1), self.offsets)
        return y.view(*x.shape[:-1], -1)


class _QuantisedConvolution(nn.Module):
    """A convolution whose input follows a ReLU, and is therefore non-negative."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.scales = _compute_scales(conv.weight, 127)
        # Each rounding error is carried to the kernel's next weight. Neighbouring pixels are alike, so the
        # errors nearly cancel.
        sums = (conv.weight.flatten(2) / self.scales[:, None, None]).cumsum(2).round()
        quantised = sums.diff(dim=2, prepend=torch.zeros_like(sums[..., :1])).clamp(-127, 127)
        self.layout = conv.stride, conv.padding, conv.dilation, conv.groups
        self.packed = torch.ops.onednn.qconv_prepack(
            quantised.reshape(conv.weight.shape).to(torch.int8), self.scales, 1.0, 0, *self.layout, None
        )
        self.zero_points, self.bias = torch.zeros(len(quantised), dtype=torch.int64), conv.bias

    def forward(self, x: Tensor) -> Tensor:
        if len(x) > 1:
            return torch.cat([self.forward(tile) for tile in torch.split(x, 1)])
        scale = x.amax().clamp_min(_EPSILON).item() / 127
        quantised = (x * (1 / scale)).round_().to(torch.int8).view(torch.uint8)
        weights = self.packed, self.scales, self.zero_points, self.bias
        y: Tensor = torch.ops.onednn.qconv_pointwise(
            quantised, scale, 0, *weights, *self.layout, 1.0, 0, torch.float32, "none", [], ""
        )
        return y
