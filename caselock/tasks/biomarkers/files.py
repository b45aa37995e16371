"""Measure one mask or slide file, and draw its overlays."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from caselock.errors import FileError, UnusableSlideError
from caselock.runtime.step_logging import log_step
from caselock.schemas.biomarkers import Definitions
from caselock.slides.biomarkers import ClassMap, Mask, Measurement, measure, read_mask
from caselock.slides.biomarkers.bitmaps import Points
from caselock.slides.biomarkers.masks import BLOCK_PX
from caselock.slides.biomarkers.shapes import ANNOTATION_VERSION
from caselock.tasks.biomarkers.marks import read_marks

if TYPE_CHECKING:
    from caselock.slides.segmentation.network import Network


@contextmanager
def attribute_errors_to(path: Path) -> Iterator[None]:
    """Convert an `UnusableSlideError` to a `FileError` that names `path`, for use outside a study."""
    try:
        yield
    except UnusableSlideError as reason:
        raise FileError(f"{path.name}: {reason}.") from None


@dataclass(frozen=True)
class Networks:
    """A segmenter with an optional detector."""

    segmenter: Network
    detector: Network | None

    @classmethod
    def load(cls, segmenter: Path, detector: Path | None, device: str) -> Networks:
        """Load the weights files `segmenter` and `detector` onto `device`."""
        from caselock.slides.segmentation.network import Network

        return cls(
            Network.load(segmenter, "segmenter", device),
            Network.load(detector, "detector", device) if detector else None,
        )

    def require_biomarker_classes(self) -> Networks:
        """Return the networks, or raise `CaselockError` if the segmenter lacks a required class."""
        from caselock.slides.segmentation.segmenting import require_biomarker_classes

        require_biomarker_classes(self.segmenter.card)
        return self

    @log_step("segment slide")
    def segment_file(
        self, path: Path, mpp: float | None, progress: bool = False
    ) -> tuple[Mask, Points | None]:
        """Return the mask of the slide at `path`, and any detected mitoses in the mask's pixels.

        Raises:
            UnusableSlideError: If the slide must go to review.
        """
        from caselock.runtime.isolation import call_isolated
        from caselock.slides.preprocessing.streaming import decode_tissue
        from caselock.slides.reading import open_slide
        from caselock.slides.segmentation.detecting import detect_mitoses
        from caselock.slides.segmentation.segmenting import FOCUS_MPP, segment

        resolutions = [network.card.mpp for network in (self.segmenter, self.detector) if network]
        call_isolated(decode_tissue, path, mpp, [FOCUS_MPP, *resolutions])
        with open_slide(path, mpp) as slide:
            mask = segment(slide, self.segmenter, progress=progress)
            if self.detector is None:
                return mask, None
            mask = replace(mask, data_note=mask.data_note or self.detector.card.data_note)
            return mask, detect_mitoses(slide, mask, self.detector, progress=progress)


@dataclass(frozen=True)
class MeasurementMethod:
    """How files are measured. With `networks` they are slides, and otherwise masks."""

    definitions: Definitions
    classes: ClassMap
    networks: Networks | None = None
    mitoses_mpp: float | None = None
    block_px: int = BLOCK_PX
    progress: bool = False
    unstated_mpp: float | None = None
    force_mpp: bool = False
    annotation_version: int = ANNOTATION_VERSION

    @log_step("measure file")
    def measure_file(self, path: Path, mpp: float | None, mitoses: Path | None = None) -> Measurement:
        """Measure the file at `path`, of `mpp` microns per pixel. `mitoses` is the file of a mask's mitoses.

        Raises:
            UnusableSlideError: If the mask or slide is unusable.
            FileError: If `mitoses` is invalid.
        """
        if self.networks:
            return measure(*self.networks.segment_file(path, mpp, self.progress), self.definitions)
        marks = read_marks(mitoses, self.mitoses_mpp, self.annotation_version) if mitoses else None
        mask = read_mask(
            path, mpp, self.classes, self.block_px, self.unstated_mpp, self.force_mpp, self.annotation_version
        )
        return measure(mask, marks.to_pixels(mask.mpp).mitoses if marks else None, self.definitions)


def make_output_stems(files: Sequence[Path]) -> list[str]:
    """Return the stem of each of `files`, with a number appended to duplicates."""
    stems = [file.stem.casefold() for file in files]
    return [file.stem + f"-{index + 1}" * (stems.count(stems[index]) > 1) for index, file in enumerate(files)]


def draw_overlays(
    stem: Path,
    measurement: Measurement,
    definitions: Definitions,
    slide: tuple[Path, float | None] | None,
    captions: Sequence[str | None],
) -> list[Path]:
    """Write the overlays at `stem`, and return their paths. `slide` is a path and its mpp."""
    from caselock.slides.biomarkers.overlays import write_overlays
    from caselock.slides.reading import open_slide

    stem.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        opened_slide = stack.enter_context(open_slide(*slide)) if slide else None
        return write_overlays(
            stem, measurement, definitions, opened_slide, [caption for caption in captions if caption]
        )
