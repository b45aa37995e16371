"""An encoder's configuration, which with its weights determines its features, and the presets."""

from dataclasses import dataclass, field
from typing import Any

from caselock.schemas.slides import Pooling

Rgb = tuple[float, float, float]
IMAGENET: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_BIOPTIMUS: dict[str, Any] = {"mean": (0.707223, 0.578729, 0.703617), "std": (0.211883, 0.230117, 0.177517)}


@dataclass(frozen=True)
class EncoderConfig:
    """A timm architecture with its preprocessing and pooling. Its fields enter the encoder's digest.

    A tile is resized to `input_px` plus `border_px` on each side, and the border is then cropped.
    """

    architecture: str
    arguments: dict[str, Any]
    mean: Rgb
    std: Rgb
    input_px: int = 224
    border_px: int = 0
    interpolation: str = "bilinear"
    pooling: Pooling | None = "class"  # None is the model's own


@dataclass(frozen=True)
class Preset:
    """A published encoder. `recipe` holds `EncoderConfig` fields.

    If those name no architecture, the rest come from the repository's config.json.
    """

    repository: str
    licence: str
    recipe: dict[str, Any] = field(default_factory=dict)

    @property
    def tile_px(self) -> int:
        """The side of a tile that is not resized, so that the network sees the tiling's resolution."""
        fields = {"input_px": EncoderConfig.input_px, "border_px": 0} | self.recipe
        return int(fields["input_px"] + 2 * fields["border_px"])


def _build_vit_fields(architecture: str, **arguments: Any) -> dict[str, Any]:
    return {"architecture": architecture, "arguments": {"img_size": 224, "init_values": 1e-5, **arguments}}


_NON_COMMERCIAL = "CC BY-NC-ND 4.0: non-commercial research only"
_VIRCHOW = IMAGENET | {"interpolation": "bicubic", "pooling": "class+mean"}
_H_OPTIMUS = _build_vit_fields("vit_giant_patch14_reg4_dinov2") | _BIOPTIMUS

DEFAULT_PRESET = "midnight"
PRESETS = {
    "midnight": Preset(
        "kaiko-ai/midnight",
        "MIT",
        {"mean": (0.5,) * 3, "std": (0.5,) * 3, "input_px": 224, "interpolation": "bilinear"}
        | {"pooling": "class+mean"},
    ),
    "virchow2": Preset(
        "paige-ai/Virchow2",
        _NON_COMMERCIAL,
        _build_vit_fields("vit_huge_patch14_224", mlp_ratio=5.3375, swiglu=True, reg_tokens=4) | _VIRCHOW,
    ),
    "virchow": Preset(
        "paige-ai/Virchow",
        "Apache 2.0",
        _build_vit_fields("vit_huge_patch14_224", mlp_ratio=5.3375, swiglu=True) | _VIRCHOW,
    ),
    "h-optimus-0": Preset("bioptimus/H-optimus-0", "Apache 2.0", _H_OPTIMUS),
    "h-optimus-1": Preset("bioptimus/H-optimus-1", _NON_COMMERCIAL, _H_OPTIMUS),
    "uni": Preset("MahmoodLab/UNI", _NON_COMMERCIAL, _build_vit_fields("vit_large_patch16_224") | IMAGENET),
    "uni2-h": Preset(
        "MahmoodLab/UNI2-h",
        _NON_COMMERCIAL,
        _build_vit_fields(
            "vit_giant_patch14_224",
            embed_dim=1536,
            depth=24,
            num_heads=24,
            mlp_ratio=5.33334,
            swiglu=True,
            reg_tokens=8,
            no_embed_class=True,
        )
        | IMAGENET,
    ),
    "gigapath": Preset(
        "prov-gigapath/prov-gigapath",
        "Apache 2.0; its model card limits it to research",
        _build_vit_fields("vit_giant_patch14_dinov2", patch_size=16)
        | IMAGENET
        | {"interpolation": "bicubic", "border_px": 16},
    ),
    "phikon-v2": Preset(
        "owkin/phikon-v2",
        "Owkin non-commercial licence",
        IMAGENET | {"input_px": 224, "interpolation": "bicubic"},
    ),
    "plip": Preset("vinid/plip", "Non-commercial research only"),
}
