"""Building an encoder's network, preprocessing included, from its files."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.layers.mlp import SwiGLUPacked
from torch import Tensor, nn

from caselock.errors import CaselockError
from caselock.schemas.slides import Pooling
from caselock.slides.inference.model_files import ModelFiles
from caselock.slides.inference.presets import IMAGENET, EncoderConfig
from caselock.slides.inference.transformers_format import (
    convert_to_timm_weights,
    is_transformers_layout,
    parse_transformers_config,
)


class Network(nn.Module):
    """Maps [tiles, y, x, RGB] bytes to [tiles, width] features, with the preprocessing on the device.

    Args:
        backbone: A timm model without a classifier.
        config: Its input size, normalisation and pooling.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Any, config: EncoderConfig) -> None:
        super().__init__()
        if config.pooling and getattr(backbone, "cls_token", None) is None:
            raise CaselockError(f"{config.architecture} has no class token. Leave out the pooling setting.")
        self.backbone, self.config = backbone, config
        self.register_buffer("mean", 255 * torch.tensor(config.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(config.std).view(3, 1, 1))
        self.eval().requires_grad_(False)

    @property
    def width(self) -> int:
        """The number of features for each tile."""
        backbone, pooling = self.backbone, self.config.pooling
        if pooling:
            return int(backbone.num_features * len(pooling.split("+")))
        return int(self.config.arguments.get("projection_width") or backbone.head_hidden_size)

    def forward(self, tiles: Tensor) -> Tensor:
        """Preprocess and encode `tiles`."""
        return self.encode_images(self.preprocess_tiles(tiles))

    def encode_images(self, images: Tensor) -> Tensor:
        """Run the backbone on preprocessed `images`, and pool its tokens as configured."""
        if self.config.pooling is None:
            pooled: Tensor = self.backbone(images)
            return pooled.float()
        tokens = self.backbone.forward_features(images).float()
        # The prefix holds the class token and any register tokens.
        parts = {"class": tokens[:, 0], "mean": tokens[:, self.backbone.num_prefix_tokens :].mean(1)}
        return torch.cat([parts[name] for name in self.config.pooling.split("+")], dim=1)

    def preprocess_tiles(self, tiles: Tensor) -> Tensor:
        """Resize, crop and normalise `tiles`, from [tiles, y, x, RGB] bytes to [tiles, RGB, y, x] floats."""
        config, images = self.config, tiles.permute(0, 3, 1, 2)
        side, crop = (
            config.input_px + 2 * config.border_px,
            slice(config.border_px, -config.border_px or None),
        )
        resize = partial(
            nn.functional.interpolate, size=(side, side), mode=config.interpolation, antialias=True
        )
        # Only the CPU resizes bytes. Rounding gives other devices the same pixels, to about one level.
        images = resize(images).float() if images.is_cpu else resize(images.float()).round_().clamp_(0, 255)
        return images[..., crop, crop].sub_(self.mean).div_(self.std)


def read_encoder_config(files: ModelFiles, pooling: Pooling | None) -> EncoderConfig:
    """Combine the preset of `files` with its JSON configuration. `pooling` overrides the model's own.

    Raises:
        CaselockError: If config.json is needed and is missing, invalid or unsupported.
    """
    fields = files.preset.recipe if files.preset else {}
    try:
        if "architecture" not in fields:
            model_config, preprocessor = (
                _read_json(files.directory / f"{kind}config.json") for kind in ("", "preprocessor_")
            )
            if not model_config:
                raise CaselockError(
                    f"The encoder {files.name} has no config.json. Add it, or name its preset."
                )
            file_fields = (
                _parse_timm_config(model_config)
                if "architecture" in model_config
                else parse_transformers_config(model_config, preprocessor)
            )
            fields = file_fields | fields
        encoder_config = EncoderConfig(**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise CaselockError(f"The config.json of the encoder {files.name} is not valid: {error!r}.") from None
    return replace(encoder_config, pooling=pooling or encoder_config.pooling)


def create_backbone(config: EncoderConfig) -> Any:
    """Create the timm model that `config` describes, with random weights and no classifier.

    Raises:
        CaselockError: If timm has no such architecture, or refuses its arguments.
    """
    if not timm.is_model(config.architecture):
        raise CaselockError(f'timm {timm.__version__} has no architecture "{config.architecture}".')
    arguments: dict[str, Any] = dict(config.arguments)
    arguments["num_classes"] = arguments.pop("projection_width", 0)
    if arguments.pop("swiglu", False):
        arguments |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    if eps := arguments.pop("norm_eps", None):
        arguments["norm_layer"] = partial(nn.LayerNorm, eps=eps)
    try:
        return timm.create_model(config.architecture, pretrained=False, **arguments)
    except (AssertionError, TypeError, ValueError) as error:
        raise CaselockError(
            f"{config.architecture} cannot be built as its config.json says: {error}"
        ) from None


def load_network(files: ModelFiles, config: EncoderConfig) -> Network:
    """Build the network that `config` describes, with the weights in `files`.

    Raises:
        CaselockError: If the weights are damaged or do not match the architecture.
    """
    try:
        weights = {key: tensor for path in files.weights for key, tensor in load_file(path).items()}
    except SafetensorError:
        raise CaselockError(
            f"The weights of the encoder {files.name} are damaged. Copy them again."
        ) from None
    with torch.device("meta"):  # drawing a billion random weights takes longer than loading the real ones
        backbone = create_backbone(config)
    if dict(backbone.named_buffers()).keys() - backbone.state_dict().keys():
        backbone = create_backbone(config)
    try:
        if is_transformers_layout(weights):
            weights = convert_to_timm_weights(weights, backbone.patch_embed.grid_size[0])
        is_head_used = "projection_width" in config.arguments
        head = () if is_head_used else backbone.pretrained_cfg.get("classifier") or ()
        heads = tuple(f"{name}." for name in ([head] if isinstance(head, str) else head))
        backbone.load_state_dict(
            {name: weight for name, weight in weights.items() if not name.startswith(heads)}, assign=True
        )
    except (AttributeError, KeyError, RuntimeError) as error:
        detail = " ".join(str(error).split())[:240]
        raise CaselockError(f"The weights do not fit the encoder {files.name}. {detail}") from None
    return Network(backbone.float(), config)


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _parse_timm_config(config: dict[str, Any]) -> dict[str, Any]:
    pretrained_config, arguments = config.get("pretrained_cfg", config), dict(config.get("model_args") or {})
    if arguments.keys() & {"checkpoint_path", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay"}:
        raise ValueError("model_args names other weights")
    return {
        "architecture": config["architecture"],
        "arguments": arguments,
        "mean": tuple(pretrained_config.get("mean", IMAGENET["mean"])),
        "std": tuple(pretrained_config.get("std", IMAGENET["std"])),
        "input_px": pretrained_config.get("input_size", [224])[-1],
        "interpolation": "bilinear" if pretrained_config.get("interpolation") == "bilinear" else "bicubic",
        "pooling": "class" if arguments.get("global_pool") == "" else None,
    }
