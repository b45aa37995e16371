"""Jobs that can run on a cluster worker: probing an encoder, and embedding a slide."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from caselock.errors import CaselockError, IntegrityError
from caselock.schemas.mil import Extraction
from caselock.schemas.slides import EncoderIdentity, EncoderSettings, Precision, Tiling
from caselock.slides.cache import FeatureCache
from caselock.slides.formats.features import Features
from caselock.slides.mil.model import Bag

if TYPE_CHECKING:
    from caselock.slides.encoders import Encoder

# The relative L2 error allowed in a probe's features: a few times the rounding error between kernels.
PROBE_TOLERANCE: dict[Precision, float] = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 6e-2, "int8": 0.12}
_loaded_encoders: dict[tuple[EncoderSettings, str], tuple[Encoder, Bag]] = {}


@dataclass(frozen=True)
class EmbeddingConfig:
    """What a worker needs to reproduce the features. `identity` and `probe` are None before training."""

    settings: EncoderSettings
    device: str
    tiling: Tiling
    identity: EncoderIdentity | None = None
    probe: Bag | None = field(default=None, repr=False)


@dataclass(frozen=True, repr=False)  # Dask may log a job, and a file's name may identify a patient
class EmbedJob:
    """One slide to embed. `cache` is set only if the job runs in the process that owns the cache."""

    config: EmbeddingConfig
    path: Path
    mpp: float | None
    cache: FeatureCache | None = None
    progress: bool = False
    next_slide: tuple[Path, float | None] | None = None


def probe_encoder(config: EmbeddingConfig) -> tuple[Extraction, Bag] | CaselockError:
    """Return the description and probe features of the encoder of `config`, or the error from loading it."""
    try:
        encoder, values = _load_verified_encoder(config)
    except CaselockError as error:
        return error
    extraction = Extraction(
        encoder=encoder.name,
        width=encoder.width,
        identity=encoder.identity,
        licence=encoder.licence,
        tiling=config.tiling.apply_default_size(encoder.tile_px),
        tissue_version=config.tiling.tissue_version,
    )
    return extraction, values


def run_embed_job(job: EmbedJob) -> Features:
    """Embed the slide of `job`, after checking the encoder against the probe."""
    from caselock.slides.embedding import embed_slide

    encoder, _ = _load_verified_encoder(job.config)
    return embed_slide(job.path, encoder, job.config.tiling, job.mpp, job.cache, job.progress, job.next_slide)


def build_probe_error(detail: str) -> IntegrityError:
    """Return the error for a probe result that differs from the lock's. `detail` says by how much."""
    return IntegrityError(
        f"This machine does not give the lock's result for its probe ({detail}), so it decides nothing.\n"
        "Use the device and library versions that the model was trained with, or train and lock again."
    )


def _load_verified_encoder(config: EmbeddingConfig) -> tuple[Encoder, Bag]:
    """Load the encoder once in each process, and compare its probe features before each use."""
    from caselock.slides.encoders import load_encoder

    settings, expected = config.settings, config.identity
    key = settings, config.device
    # In training no identity is expected, so the current files are always loaded.
    if key not in _loaded_encoders or expected != _loaded_encoders[key][0].identity:
        _loaded_encoders.clear()
        pinned_settings = (
            settings.model_copy(update={"precision": expected.precision}) if expected else settings
        )
        encoder = load_encoder(pinned_settings, config.device, expected.digest if expected else None)
        _loaded_encoders[key] = encoder, encoder.encode_probe()
    encoder, values = _loaded_encoders[key]
    if config.probe is not None:
        error = (np.linalg.norm(values - config.probe, axis=1) / np.linalg.norm(config.probe, axis=1)).max()
        if not error <= PROBE_TOLERANCE[encoder.precision]:
            raise build_probe_error(f"the features are off by {error:.2%}")
    return encoder, values
