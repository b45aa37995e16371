"""Run the locked networks on a study's slides, locally or on a cluster, and cache the masks."""

import hashlib
import io
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from caselock.errors import IntegrityError
from caselock.schemas.frozen import Frozen
from caselock.scorers.protocol import Context
from caselock.scorers.slides.files import SlideFile
from caselock.scorers.slides.job_runner import SlideJobRunner
from caselock.slides.biomarkers import Mask, read_mask
from caselock.slides.biomarkers.tiff_masks import write_mask
from caselock.slides.digests import digest_files
from caselock.storage.files import write_private
from caselock.tasks.biomarkers.files import Networks


class SegmentationMetadata(Frozen):
    """A cached mask's digest and resolution, and the mitoses in its pixels."""

    mask_sha256: str
    mpp: float
    mitoses: list[tuple[float, float]] | None


@dataclass(frozen=True)
class Segmentation:
    """A slide's mask as TIFF bytes, with its metadata."""

    tiff: bytes
    metadata: SegmentationMetadata


@dataclass(frozen=True)
class SegmentationCache:
    """Segmentations in `directory`, as one TIFF and one JSON file for each key."""

    directory: Path

    def __contains__(self, key: str) -> bool:
        return (self.directory / f"{key}.json").is_file()

    def get(self, key: str) -> Segmentation | None:
        """Return the segmentation under `key`, or None if it is missing or corrupt."""
        with suppress(OSError, ValidationError):
            metadata = SegmentationMetadata.model_validate_json((self.directory / f"{key}.json").read_bytes())
            tiff = (self.directory / f"{key}.tif").read_bytes()
            if hashlib.sha256(tiff).hexdigest() == metadata.mask_sha256:
                return Segmentation(tiff, metadata)
        return None

    def put(self, key: str, product: Segmentation) -> None:
        """Store a segmentation under `key`."""
        write_private(self.directory / f"{key}.tif", product.tiff)
        write_private(self.directory / f"{key}.json", product.metadata.model_dump_json().encode())

    def load_mask(self, key: str, product: Segmentation) -> Mask:
        """Read the mask of the segmentation that is stored under `key`."""
        return read_mask(self.directory / f"{key}.tif", product.metadata.mpp)


@dataclass(frozen=True)
class Weights:
    """The role, path and expected digest of each weights file, and the device to load them onto."""

    files: tuple[tuple[str, Path, str], ...]
    device: str


@dataclass(frozen=True, repr=False)  # Dask may log a job, and a file's name may identify a patient
class _Job:
    weights: Weights
    slide: SlideFile
    cache: SegmentationCache | None
    progress: bool


class SegmentationWork(SlideJobRunner[Segmentation]):
    """Schedules the segmentation of slides, and caches the results."""

    def __init__(self, weights: Weights, context: Context) -> None:
        self.weights, self.masks = weights, SegmentationCache(context.cache / "segmentations")
        super().__init__(_run_segmentation, self.masks, context)

    def create_job(self, slide: SlideFile, is_local: bool) -> _Job:
        """Return the job for `slide`. Only a job in this process writes to the cache and shows progress."""
        return _Job(self.weights, slide, self.masks if is_local else None, is_local and self.context.progress)


def _run_segmentation(job: _Job) -> Segmentation:
    mask, mitoses = _load_networks(job.weights).segment_file(job.slide.path, job.slide.mpp, job.progress)
    write_mask(tiff := io.BytesIO(), mask)
    metadata = SegmentationMetadata(
        mask_sha256=hashlib.sha256(tiff.getvalue()).hexdigest(),
        mpp=mask.mpp,
        mitoses=None if mitoses is None else mitoses.tolist(),
    )
    segmentation = Segmentation(tiff.getvalue(), metadata)
    if job.cache:
        job.slide.require_unchanged()
        job.cache.put(job.slide.key, segmentation)
    return segmentation


@lru_cache(maxsize=1)
def _load_networks(weights: Weights) -> Networks:
    paths = {role: path for role, path, _ in weights.files}
    networks = Networks.load(paths["segmenter"], paths.get("detector"), weights.device)
    for role, path, digest in weights.files:
        if digest_files([path]) != digest:
            raise IntegrityError(
                f"The {role}'s weights are not the ones that were locked, so nothing was decided.\n"
                "Put the locked file back, or make a new lock."
            )
    return networks.require_biomarker_classes()
