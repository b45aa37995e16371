"""Tiling and encoder settings, and the metadata of a slide file."""

import math
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from caselock.schemas.frozen import Frozen

Precision = Literal["float32", "bfloat16", "float16", "int8"]
Pooling = Literal["class", "mean", "class+mean"]
DEFAULT_TILE_PX = 256
_SCALE_TOLERANCE = 0.05


class Tiling(Frozen):
    """The tile grid and the quality limits.

    Attributes:
        mpp: The tiles' resolution, in um/px.
        tile_px: A tile's side, in pixels. If it is not given, a preset or an adapter uses its own.
        min_tissue: The fraction of a tile that must be tissue.
        max_blurred: The fraction of blurred tiles above which a slide is not scored. 1 disables the check.
        max_inked: The fraction of tissue under ink above which a case goes to review. 1 disables the check.
        tissue_version: The version of tissue detection, which a model records. Version 1 takes dark red
            ink for tissue, and black unscanned areas for ink.
    """

    mpp: float = Field(0.5, ge=0.1, le=16)
    tile_px: int = Field(DEFAULT_TILE_PX, ge=32, le=1024)
    min_tissue: float = Field(0.1, gt=0, le=1)
    max_blurred: float = Field(0.25, ge=0, le=1)
    max_inked: float = Field(0.02, ge=0, le=1)
    tissue_version: Literal[1, 2] = Field(2, exclude=True)

    def apply_default_size(self, tile_px: int | None) -> Self:
        """Return a copy with the encoder's `tile_px`, unless that is None or a size was given explicitly."""
        is_explicit = "tile_px" in self.model_fields_set
        return self if is_explicit or tile_px is None else self.model_copy(update={"tile_px": tile_px})


class FeatureOrigin(Frozen):
    """What a feature file states about its encoder and its tiles. An unstated value is None.

    Attributes:
        encoder: The encoder's name.
        digest: The digest of its weights and preprocessing.
        mpp: The tiles' resolution, in um/px. A magnification of 20x counts as 0.5.
        tile_px: A tile's side, in pixels.
        tile_um: A tile's side, in micrometres.
        level: The pyramid level of the tiles, for a file that states no resolution.
    """

    encoder: str | None = None
    digest: str | None = None
    mpp: float | None = Field(None, gt=0)
    tile_px: int | None = Field(None, gt=0)
    tile_um: float | None = Field(None, gt=0)
    level: int | None = None

    def describe_conflict(self, expected: Self) -> str | None:
        """Return the reason for review if both this and `expected` state a value and it differs, or None."""
        for name in ("encoder", "digest"):
            if len({getattr(self, name), getattr(expected, name)} - {None}) > 1:
                return "its features are from another encoder than the model's"
        for name, template, tolerance in (
            ("mpp", "at {:.3g} um/px", _SCALE_TOLERANCE),
            ("tile_px", "{} px a side", 0),
            ("tile_um", "{:.4g} um a side", _SCALE_TOLERANCE),
            ("level", "from pyramid level {}", 0),
        ):
            values = getattr(self, name), getattr(expected, name)
            if None not in values and not math.isclose(*values, rel_tol=tolerance):
                return "its tiles are {}, and the model's are {}".format(*map(template.format, values))
        return None


class EncoderSettings(Frozen):
    """Which encoder to load, and how to run it.

    Attributes:
        name: A preset, a timm model, a hub repository or an adapter's file.
        folder: A local directory with the model's files. With it, nothing is downloaded.
        revision: The hub's branch or commit.
        pooling: How tokens are pooled, overriding the model's own.
        precision: The type of the matrix products.
    """

    name: str | None = None
    folder: str | None = None
    revision: str | None = None
    pooling: Pooling | None = None
    precision: Precision | Literal["auto"] = "auto"

    @classmethod
    def from_name(cls, name: str | None, root: Path, directory: str | None = None) -> Self:
        """Parse `name` as the command line does, where it may also be a directory.

        `directory` holds a preset's files. Relative paths are resolved against `root`.
        """
        if name and not directory and (root / name).is_dir():
            name, directory = None, name
        return cls(name=name, folder=directory).resolve_paths(root)

    @property
    def is_adapter(self) -> bool:
        """Whether `name` is an adapter's file."""
        return (self.name or "").lower().endswith(".safetensors")

    def resolve_paths(self, root: Path) -> Self:
        """Return a copy with its relative paths resolved against `root`."""
        paths = {"folder": self.folder, "name": self.name if self.is_adapter else None}
        return self.model_copy(
            update={key: str(root / Path(path).expanduser()) for key, path in paths.items() if path}
        )


class EncoderIdentity(Frozen):
    """What determines a tile's features. The digest covers the weights, architecture and preprocessing."""

    digest: str
    precision: Precision


class LevelInfo(Frozen):
    """A pyramid level's size in pixels, and its downsampling factor relative to level 0."""

    width: int
    height: int
    downsample: float


class SlideInfo(Frozen):
    """A slide's metadata. `mpp` is None if the file's is missing or contradictory and the user gave none."""

    format: str
    reader: Literal["direct", "openslide"]
    width: int
    height: int
    mpp: float | None
    mpp_source: str | None
    magnification: float | None
    levels: tuple[LevelInfo, ...]
    data_note: str | None = None
