"""The settings, progress and provenance of encoder adaptation."""

from collections.abc import Callable
from typing import Literal

from pydantic import AwareDatetime, Field

from caselock.schemas.frozen import Frozen
from caselock.schemas.slides import EncoderSettings, Tiling


class AdaptSettings(Frozen):
    """The LoRA and DINO settings. The defaults are BRAVE's where it gives them, and otherwise DINO's."""

    tiles_per_slide: int = Field(3000, ge=1, le=100_000)
    rank: int = Field(8, ge=1, le=256)
    alpha: float = Field(16, gt=0)
    targets: Literal["query-value", "qkv-proj"] = "query-value"
    epochs: float = Field(3, gt=0)
    steps: int | None = Field(None, ge=1, le=100_000_000)
    """Overrides `epochs`."""
    batch: int = Field(384, ge=2, le=65_536)
    learning_rate: float = Field(5e-4, gt=0, le=10)
    weight_decay: float = Field(0.04, ge=0, le=1)
    momentum: float = Field(0.9995, ge=0, lt=1)
    local_views: int = Field(8, ge=0, le=32)
    prototypes: int = Field(65_536, ge=16, le=262_144)
    head_width: int = Field(2048, ge=16, le=8192)
    keep: Literal["auto", "teacher", "student"] = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    seed: int = Field(0, ge=0, lt=2**31)


class Resources(Frozen):
    """The settings that affect a run's speed and memory, and its result only by rounding."""

    device: str = "auto"
    processes: int = Field(1, ge=1, le=64)
    micro_batch: int | None = Field(None, ge=1)
    recompute: bool | None = None
    """Gradient checkpointing. Default: on a GPU."""
    save_every_s: float = Field(120, ge=0)


class CollapseCheck(Frozen):
    """The mean loss since the previous check, and three collapse metrics that start at 1."""

    step: int
    loss: float
    spread: float
    dimensions: float
    information: float


COLLAPSE_LIMITS = {
    "spread": (0.1, "the features of different tiles have become alike"),
    "dimensions": (0.25, "the features have lost most of their dimensions"),
    "information": (0.02, "the teacher gives every tile the same answer"),
}


class Progress(Frozen):
    """The state of a run at `step` of `steps`. `collapse` is the cause if it collapsed."""

    steps: int
    step: int = 0
    checks: tuple[CollapseCheck, ...] = ()
    losses: tuple[float, ...] = ()
    """The loss of each step since the last check."""
    collapse: str | None = None
    resumed_from: int = 0
    seconds: float = 0
    waiting_s: float = 0
    """The time that rank 0 spent waiting for data."""


OnProgress = Callable[[Progress], None]


class _RunRecord(Frozen):
    base: EncoderSettings
    base_digest: str
    licence: str
    settings: AdaptSettings
    tiling: Tiling
    tiles: int
    left_out: dict[str, int]
    data_note: str | None
    software: dict[str, str]
    started_at: AwareDatetime


class Provenance(_RunRecord):
    """The training record in an adapter file. It names no slide and no patient."""

    slides: tuple[str, ...]
    """The SHA-256 digests of the training slides."""


class Adaptation(_RunRecord):
    """The result of a run. After a collapse, `adapter` and `digest` are None."""

    source: str
    adapter: str | None
    digest: str | None
    weights: int
    slides: int
    progress: Progress
