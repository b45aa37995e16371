"""Measure and cache the masks or slides that a study's cases list."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from caselock.errors import FileError, UnusableSlideError
from caselock.runtime.threads import map_in_threads
from caselock.schemas.biomarkers import BiomarkerSettings, Definitions, TissueTotals
from caselock.scorers.protocol import Context
from caselock.scorers.slides import SlideScorer
from caselock.scorers.slides.files import SlideFile, SlideFinder, SlideNotReadyError
from caselock.scorers.slides.loading import Case, SlideLoader
from caselock.slides.biomarkers import ClassMap, Measurement, measure
from caselock.slides.biomarkers.annotation_files import detect_annotation_format
from caselock.slides.biomarkers.shapes import ANNOTATION_VERSION
from caselock.slides.digests import digest_values
from caselock.storage.files import write_private
from caselock.tasks.biomarkers.files import MeasurementMethod, draw_overlays
from caselock.tasks.biomarkers.segmentations import SegmentationWork, Weights

# Increment this when the measurement of a mask or the segmentation of a slide changes.
METHOD_VERSION = 2
_MAX_PENDING_BYTES, _MIN_ENTRY_BYTES = 256 << 20, 1 << 16
# Each mask already uses every core. A second one fills the time in which the first is decoded or merged.
_CONCURRENT_MASKS = 2
_pending_overlays: dict[str, tuple[int, Measurement]] = {}
"""Measurements and their sizes in bytes, retained for the overlays that are drawn after each batch."""


@dataclass(frozen=True)
class _ListedFile(SlideFile):
    """A listed file. A mask's `sha256` also covers its mitoses, and `key` is the cache key of its totals."""

    mitoses: SlideFile | None = None
    input_digest: str = ""
    """What enters its cache keys: `sha256`, or for a slide the digest that identifies its pixels."""
    annotation_version: int = ANNOTATION_VERSION


class _Finder(SlideFinder):
    def __init__(self, settings: BiomarkerSettings, digests: Mapping[str, str], context: Context) -> None:
        def make_scorer(column: str) -> SlideScorer:
            return SlideScorer(kind="slides", column=column, mpp_column=settings.mpp_column)

        super().__init__(make_scorer(settings.column), context)
        self.settings, self.digests = settings, digests
        self.marks = SlideFinder(make_scorer(settings.mitoses_column), context)

    def find_all(self, case: Case) -> list[SlideFile]:
        """Return the files of `case`, with their mitoses and cache keys.

        The key of an annotation file covers the readers' version, so that a new decision never reuses an
        earlier version's totals. If `case` has a decision's `details`, the keys in them select its version.
        """
        settings, files = self.settings, super().find_all(case)
        marks = self.marks.find_all(case) if case.get(settings.mitoses_column) and not self.digests else []
        if marks and len(marks) != len(files):
            raise UnusableSlideError("the case does not list one file of mitoses for each mask")
        method = settings.model_dump(
            mode="json", include={*Definitions.model_fields, "classes", "mpp", "force_mpp", "mitoses_mpp"}
        )
        records = json.loads(case.get("details") or "{}").get("slides", [])
        recorded_keys = {record.get("features") for record in records}
        listed_files: list[SlideFile] = []
        for index, file in enumerate(files):
            sha256 = digest_values([file.sha256, marks[index].sha256]) if marks else file.sha256
            input_digest = self.cache.get_pixel_digest(file.path) if self.digests else sha256
            key = digest_values([METHOD_VERSION, input_digest, file.mpp, self.digests, method])
            mitoses, version = marks[index] if marks else None, ANNOTATION_VERSION
            if key in recorded_keys:
                version = 1
            elif not self.digests and any(map(_is_annotation_file, filter(None, [file, mitoses]))):
                key = digest_values([key, version])
            listed_files.append(
                _ListedFile(file.path, file.mpp, sha256, key, file.state, mitoses, input_digest, version)
            )
        return listed_files


def _is_annotation_file(file: SlideFile) -> bool:
    with suppress(OSError):  # reading the file reports the error
        return detect_annotation_format(file.path) is not None
    return False


@dataclass(frozen=True)
class Measurer(SlideLoader[TissueTotals]):
    """Measures a study's files. Masks are cached apart from totals, so new definitions reuse them."""

    finder: _Finder
    method: MeasurementMethod
    segmenting: SegmentationWork | None

    @classmethod
    def from_settings(
        cls, settings: BiomarkerSettings, digests: Mapping[str, str], context: Context
    ) -> Measurer:
        """Build a measurer for `settings`. `digests` gives the expected digest of each role's weights.

        If a configured weights file is missing, as after a restore, the workspace's copy is used.
        """
        files = []
        for role, path in get_weights_paths(settings, context).items():
            stored_path = get_stored_weights_path(context, digests[role])
            is_restored = stored_path.is_file() and not path.exists()
            files.append((role, stored_path if is_restored else path, digests[role]))
        return cls(
            _Finder(settings, digests, context),
            MeasurementMethod(
                settings,
                ClassMap.from_spec(settings.classes),
                mitoses_mpp=settings.mitoses_mpp,
                unstated_mpp=settings.mpp,
                force_mpp=settings.force_mpp,
            ),
            SegmentationWork(Weights(tuple(files), context.device), context) if files else None,
        )

    def compute_missing(self, slides: Sequence[SlideFile]) -> None:
        """Segment those of `slides` that have no cached totals, on any cluster, or measure such masks."""
        missing = {slide.key: slide for slide in slides if not self.get_cached(slide.key)}
        if self.segmenting:
            self.segmenting.compute_missing(list(map(self._set_segmentation_key, missing.values())))
        elif len(missing) > 1:
            measurements = map_in_threads(self._measure_if_usable, missing.values(), _CONCURRENT_MASKS)
            for key, measurement in zip(missing, measurements, strict=True):
                if measurement:
                    self._store_measurement(key, measurement)

    def get_cached(self, key: str) -> TissueTotals | None:
        """Return the cached totals under `key`, or None if they are missing or corrupt."""
        with suppress(OSError, ValidationError):
            return TissueTotals.model_validate_json(self._get_cache_path(key).read_bytes())
        return None

    def get_result(self, slide: SlideFile) -> TissueTotals:
        """Return the totals of `slide`, measuring and caching them if necessary."""
        return self.get_cached(slide.key) or self._store_measurement(slide.key, self._measure_file(slide))

    def draw_case(self, case: Case, output_directory: Path) -> None:
        """Write the overlays of `case` to `output_directory`, or a note for a file that has changed."""
        files: list[SlideFile] = []
        with suppress(SlideNotReadyError, UnusableSlideError):
            files = self.finder.find_all(case)
        file_by_digest = {file.sha256: file for file in files}
        for number, record in enumerate(json.loads(case["details"])["slides"], 1):
            with suppress(KeyError, SlideNotReadyError, UnusableSlideError):
                file = file_by_digest[record["sha256"]]
                pending = _pending_overlays.pop(file.key, None)
                measurement = pending[1] if pending else self._measure_file(file)
                captions = file.path.name, self.finder.context.data_note or measurement.mask.data_note
                slide = (file.path, file.mpp) if self.segmenting else None
                draw_overlays(
                    output_directory / f"slide-{number}",
                    measurement,
                    self.method.definitions,
                    slide,
                    captions,
                )
                continue
            (output_directory / f"slide-{number}.txt").write_text(
                "No overlay: the file is gone or has changed.\n"
            )

    def _store_measurement(self, key: str, measurement: Measurement) -> TissueTotals:
        if sum(size for size, _ in _pending_overlays.copy().values()) < _MAX_PENDING_BYTES:
            _pending_overlays[key] = max(measurement.size_bytes, _MIN_ENTRY_BYTES), measurement
        totals = measurement.biomarkers
        write_private(
            self._get_cache_path(key), totals.model_dump_json(include=set(TissueTotals.model_fields)).encode()
        )
        return totals

    def _measure_if_usable(self, slide: SlideFile) -> Measurement | None:
        with suppress(SlideNotReadyError, UnusableSlideError):  # `get_result` raises it for its case
            return self._measure_file(slide)
        return None

    def _measure_file(self, slide: SlideFile) -> Measurement:
        if self.segmenting:
            keyed_slide = self._set_segmentation_key(slide)
            segmentation = self.segmenting.get_result(keyed_slide)
            return measure(
                self.segmenting.masks.load_mask(keyed_slide.key, segmentation),
                segmentation.metadata.mitoses,
                self.method.definitions,
            )
        marks, method = None, self.method
        if isinstance(slide, _ListedFile):
            marks, method = slide.mitoses, replace(method, annotation_version=slide.annotation_version)
        try:
            return method.measure_file(slide.path, slide.mpp, marks.path if marks else None)
        except FileError:  # its message names the file
            raise UnusableSlideError("the mitoses cannot be read; `slides biomarkers` says why") from None
        finally:
            for file in filter(None, [slide, marks]):
                file.require_unchanged()

    def _set_segmentation_key(self, slide: SlideFile) -> SlideFile:
        digest = slide.input_digest if isinstance(slide, _ListedFile) else slide.sha256
        key = digest_values([METHOD_VERSION, digest, slide.mpp, self.finder.digests])
        with suppress(UnusableSlideError):
            self.finder.cache.record_source(key, slide.path)
        return replace(slide, key=key)

    def _get_cache_path(self, key: str) -> Path:
        return self.finder.context.cache / "tallies" / f"{Path(key).name}.json"


def get_weights_paths(settings: BiomarkerSettings, context: Context) -> dict[str, Path]:
    """Return the path of each role's weights in `settings`, resolved against the workspace."""
    name_by_role = {"segmenter": settings.segmenter, "detector": settings.detector}
    return {role: context.root / Path(name).expanduser() for role, name in name_by_role.items() if name}


def get_stored_weights_path(context: Context, digest: str) -> Path:
    """Return the path of the workspace's copy of the weights with `digest`, which backups include."""
    return context.root / "models" / "networks" / f"{Path(digest).name}.safetensors"
