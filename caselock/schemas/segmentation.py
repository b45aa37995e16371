"""The metadata, training settings and scores of the tissue segmenter and the mitosis detector."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from caselock.schemas.frozen import Frozen
from caselock.schemas.thresholds import Proportion

Role = Literal["segmenter", "detector"]
Positive = Annotated[float, Field(gt=0)]


class Card(Frozen):
    """The metadata in a weights file: everything else that determines the output, and the training data."""

    role: Role
    architecture: str = "Unet"
    arguments: dict[str, Any]
    """The constructor arguments for segmentation-models-pytorch."""
    outputs: tuple[str, ...] = Field(min_length=1)
    """The class of each output channel."""
    mpp: float = Field(ge=0.1, le=8)
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)
    threshold: float = Field(0.5, gt=0, lt=1)
    """A detector's minimum probability of a mitosis."""
    reach_px: int | None = Field(None, ge=0)
    """The radius of the receptive field, or None if it exceeds the largest halo."""
    probe: tuple[float, ...] = ()
    unseen: tuple[str, ...] = ()
    """The classes that had no training example."""
    trained_on: tuple[str, ...] = ()
    """The SHA-256 digests of the training images."""
    patient_digests: tuple[str, ...] = ()
    """Salted scrypt digests of the training patients' identifiers."""
    data_note: str | None = None

    @field_validator("arguments")
    @classmethod
    def _reject_external_sources(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """Reject arguments that would make timm download an encoder or unpickle a checkpoint."""
        loading = [key for key in arguments if key.startswith(("checkpoint", "pretrained"))]
        if loading or ":" in str(arguments.get("encoder_name")):
            raise ValueError(
                "the arguments may not name a checkpoint, a hub or a directory; name the encoder itself"
            )
        return arguments


class SegmenterTraining(Frozen):
    """The training settings of the segmenter."""

    encoder: str = "resnet18"
    """A timm model."""
    encoder_folder: str | None = None
    pretrained: bool = True
    depth: int = Field(4, ge=2, le=5)
    width: int = Field(16, ge=4, le=64)
    """The decoder's channels at full resolution. They double at each level below."""
    mpp: float = Field(1.0, ge=0.1, le=8)
    patch_px: int = Field(256, ge=32, le=1024, multiple_of=32)
    batch: int = Field(16, ge=2, le=1024)
    steps: int = Field(10_000, ge=1)
    learning_rate: float = Field(1e-3, gt=0, le=1)
    stain: float = Field(1.0, ge=0, le=3)
    """The strength of stain augmentation."""
    seed: int = Field(0, ge=0, lt=2**31)


class DetectorTraining(SegmenterTraining):
    """The training settings of the detector."""

    depth: int = Field(3, ge=2, le=5)
    mpp: float = Field(0.25, ge=0.1, le=1)
    patch_px: int = Field(128, ge=32, le=1024, multiple_of=32)
    batch: int = Field(32, ge=2, le=1024)
    mining_rounds: int = Field(2, ge=0, le=20)
    """The number of times that training pauses to mine false detections as hard negatives."""


class SegmentationScores(Frozen):
    """A segmenter's accuracy over the annotated pixels."""

    images: int
    annotated_mm2: float
    accuracy: float
    dice: dict[str, float | None]
    """The Dice score of each class, or None if it has no annotated pixel."""
    confusion_mm2: dict[str, dict[str, float]]
    """For each annotated class, the area predicted as each class."""


class DetectionScores(Frozen):
    """A detector's accuracy. A ratio with a zero denominator is None. `look_alikes` counts hard negatives."""

    images: int
    mitoses: int
    detections: int
    precision: Proportion | None
    recall: Proportion | None
    f1: float | None
    look_alikes: int
    look_alikes_detected: int
