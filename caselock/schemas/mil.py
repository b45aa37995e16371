"""The training settings of a slide model, and the metadata stored with its weights."""

import json
from typing import Any, Literal

from pydantic import Field

from caselock.schemas.frozen import Frozen
from caselock.schemas.slides import EncoderIdentity, FeatureOrigin, Tiling

MIN_PATIENTS_PER_CLASS = 5


class MilSettings(Frozen):
    """The training settings of attention MIL. The defaults are BRAVE's, where it gives them."""

    folds: int | None = Field(None, ge=3, le=20)
    """Cross-validate, and average the folds' models. Default: one 7:1:2 split."""
    learning_rate: float = Field(2e-4, gt=0, le=1)
    weight_decay: float = Field(1e-5, ge=0, le=1)
    dropout: float = Field(0.25, ge=0, lt=1)
    max_epochs: int = Field(100, ge=1, le=10_000)
    patience: int = Field(10, ge=1)
    """Epochs without a better validation loss, after which training stops."""
    time_bins: int = Field(4, ge=2, le=50)
    seed: int = Field(0, ge=0, lt=2**31)


class HeldOut(Frozen):
    """Metrics averaged over the test partitions, which neither fitting nor early stopping used."""

    cases: int
    auc: float | None = None
    macro_auc: float | None = None
    c_index: float | None = None


class Extraction(Frozen):
    """How a model's features were extracted. For feature files, it holds only what their metadata states."""

    encoder: str | None
    width: int
    identity: EncoderIdentity | None = None
    licence: str | None = None
    tiling: Tiling | None = None
    tissue_version: Literal[1, 2] = 1
    origin: FeatureOrigin | None = None
    """What the training feature files state. None for slides, and for a model of caselock 0.1."""


def read_model_metadata(model_file: bytes) -> dict[str, Any]:
    """Return the JSON that is stored with the weights in `model_file`, without loading them."""
    # safetensors reads the header only from a path.
    header = json.loads(model_file[8 : 8 + int.from_bytes(model_file[:8], "little")])
    return dict(json.loads(header["__metadata__"]["caselock"]))
