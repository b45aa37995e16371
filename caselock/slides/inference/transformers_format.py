"""ViT, DINOv2 and CLIP checkpoints in the layout of the transformers library, as timm models.

One implementation then serves every encoder, and no repository's code is run.
"""

import re
from typing import Any

import torch
from torch import Tensor

from caselock.errors import CaselockError
from caselock.slides.inference.presets import IMAGENET

_DEFAULT_NORMALISATIONS: dict[object, dict[str, Any]] = {
    "vit": {"mean": (0.5,) * 3, "std": (0.5,) * 3},
    "dinov2": IMAGENET,
    "clip": {"mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)},
}
_BICUBIC = 3
_KEY_REPLACEMENTS = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm\.": "norm.",
    r"^encoder\.layer\.": "blocks.",
    r"attention\.output\.dense": "attn.proj",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out": "mlp.fc2",
}
_CLIP_KEY_REPLACEMENTS = {
    r"^vision_model\.": "",
    r"^embeddings\.class_embedding": "cls_token",
    r"^embeddings\.position_embedding\.weight": "pos_embed",
    r"^embeddings\.patch_embedding": "patch_embed.proj",
    r"^pre_layrnorm": "norm_pre",  # as transformers spells it
    r"^post_layernorm": "norm",
    r"^encoder\.layers\.": "blocks.",
    r"layer_norm(\d)": r"norm\1",
    r"self_attn\.out_proj": "attn.proj",
    r"self_attn\.q_proj": "attention.attention.query",
    r"self_attn\.k_proj": "attention.attention.key",
    r"self_attn\.v_proj": "attention.attention.value",
    r"^visual_projection": "head",
}
# transformers leaves a value out of config.json if it is the default.
_CLIP_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
}
_CLIP_CLASS_TOKEN = "vision_model.embeddings.class_embedding"
_UNUSED_PREFIXES = (
    "embeddings.position_ids",
    "text_",
    "logit_scale",
    "embeddings.mask_token",
    "pooler.",
    "classifier.",
)


def parse_transformers_config(config: dict[str, Any], preprocessor: dict[str, Any]) -> dict[str, Any]:
    """Convert a model's `config` and `preprocessor` JSON to `EncoderConfig` fields.

    Raises:
        CaselockError: If the model is not ViT, DINOv2 or CLIP.
    """
    model_type = config.get("model_type")
    is_clip, activations = model_type == "clip", ["gelu"]
    arguments: dict[str, Any] = {}
    if is_clip:  # the image tower, whose head is the projection into the space shared with text
        arguments = {"pre_norm": True, "projection_width": config.get("projection_dim", 512)}
        config = (
            _CLIP_DEFAULTS | (config.get("vision_config") or {}) | (config.get("vision_config_dict") or {})
        )
        arguments["act_layer"], activations = config["hidden_act"], ["gelu", "quick_gelu"]
    if model_type not in _DEFAULT_NORMALISATIONS or config.get("hidden_act", "gelu") not in activations:
        raise CaselockError(
            f'Encoders of type "{model_type}" are not supported. Use a timm, ViT, DINOv2 or CLIP model.'
        )
    width, swiglu = config["hidden_size"], config.get("use_swiglu_ffn", False)
    hidden = (
        config["intermediate_size"] if model_type != "dinov2" else int(width * config.get("mlp_ratio", 4))
    )
    if swiglu:
        hidden = 2 * ((int(hidden * 2 / 3) + 7) // 8 * 8)
    default_normalisation = _DEFAULT_NORMALISATIONS[model_type]
    resample = preprocessor.get("resample", None if model_type == "vit" else _BICUBIC)
    input_px = 224 if model_type == "dinov2" else config["image_size"]
    return {
        "architecture": "vit_base_patch16_224",
        "arguments": {
            "img_size": input_px,
            "patch_size": config["patch_size"],
            "embed_dim": width,
            "depth": config["num_hidden_layers"],
            "num_heads": config["num_attention_heads"],
            "mlp_ratio": (hidden + 0.5) / width,  # timm rounds the product down
            "qkv_bias": config.get("qkv_bias", True),
            "init_values": 1.0 if model_type == "dinov2" else None,
            "swiglu": swiglu,
            "norm_eps": config.get("layer_norm_eps", 1e-6 if model_type == "dinov2" else 1e-12),
            **arguments,
        },
        "mean": tuple(preprocessor.get("image_mean", default_normalisation["mean"])),
        "std": tuple(preprocessor.get("image_std", default_normalisation["std"])),
        "input_px": input_px,
        "interpolation": "bicubic" if resample == _BICUBIC else "bilinear",
        "pooling": None if is_clip else "class",
    }


def is_transformers_layout(weights: dict[str, Tensor]) -> bool:
    """Return whether `weights` has the parameter names of the transformers library."""
    return _CLIP_CLASS_TOKEN in weights or any(key.endswith("embeddings.cls_token") for key in weights)


def convert_to_timm_weights(weights: dict[str, Tensor], grid_size: int) -> dict[str, Tensor]:
    """Rename `weights` for timm, and resample the position embedding to `grid_size` patches a side."""
    renamed, is_clip = {}, _CLIP_CLASS_TOKEN in weights
    for key, tensor in weights.items():
        for pattern, replacement in (_CLIP_KEY_REPLACEMENTS if is_clip else _KEY_REPLACEMENTS).items():
            key = re.sub(pattern, replacement, key)
        if not key.startswith(_UNUSED_PREFIXES):
            renamed[key] = tensor
    for key in [key for key in renamed if ".query." in key]:
        parts = [renamed.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        renamed[key.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
    if is_clip:
        renamed["cls_token"], renamed["pos_embed"] = (
            renamed["cls_token"][None, None],
            renamed["pos_embed"][None],
        )
        renamed["head.bias"] = torch.zeros(len(renamed["head.weight"]))
    renamed["pos_embed"] = _resample_positions(renamed["pos_embed"], grid_size)
    return renamed


def _resample_positions(positions: Tensor, grid_size: int) -> Tensor:
    """Interpolate once, as transformers does on every forward pass."""
    stored_size = round((positions.shape[1] - 1) ** 0.5)
    square = positions[:, 1:].float().reshape(1, stored_size, stored_size, -1).permute(0, 3, 1, 2)
    square = torch.nn.functional.interpolate(square, (grid_size, grid_size), mode="bicubic")
    return torch.cat([positions[:, :1].float(), square.flatten(2).transpose(1, 2)], dim=1)
