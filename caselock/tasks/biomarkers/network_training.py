"""Train and evaluate a segmenter or a detector on a table of annotated images."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from caselock.errors import CaselockError
from caselock.runtime.step_logging import log_step
from caselock.schemas.columns import Column
from caselock.schemas.frozen import Frozen
from caselock.schemas.segmentation import (
    DetectionScores,
    DetectorTraining,
    Role,
    SegmentationScores,
    SegmenterTraining,
)
from caselock.slides.biomarkers import ClassMap, read_mask
from caselock.slides.reading import open_slide
from caselock.slides.segmentation.detecting import MarkedImage, score_detector
from caselock.slides.segmentation.detector_training import train_detector
from caselock.slides.segmentation.network import Network
from caselock.slides.segmentation.provenance import select_held_out
from caselock.slides.segmentation.segmenter_training import train_segmenter
from caselock.slides.segmentation.segmenting import AnnotatedImage, score_segmenter
from caselock.slides.segmentation.views import View
from caselock.tasks.biomarkers.files import attribute_errors_to
from caselock.tasks.biomarkers.marks import read_marks
from caselock.tasks.ingestion.source import Source, find_empty_cells, raise_first_problem, read_source

_COLUMNS = [
    Column(name="image", kind="text"),
    Column(name="annotation", kind="text"),
    Column(name="mpp", kind="number", optional=True),
    Column(name="patient_id", kind="id", optional=True),
]
_BLOCK_PX = 512  # small, because every patch decompresses the blocks that it overlaps


@dataclass(frozen=True)
class Example:
    """One row of a training or evaluation table."""

    image: Path
    annotation: Path
    mpp: float | None
    patient_id: str | None


class NetworkEvaluation(Frozen):
    """The result of training or evaluating a network."""

    trained_images: int | None = None
    scores: SegmentationScores | DetectionScores | None
    """Computed on held-out patients only. None if there are none."""
    left_out_images: int = 0
    """The number of images that were excluded because their patients were trained on."""
    unseen: tuple[str, ...]
    threshold: float | None
    data_note: str | None


def read_examples(source: Source, mpp: float | None) -> list[Example]:
    """Read the table `source`. Paths are relative to it, and `mpp` serves rows that give no resolution.

    Raises:
        CaselockError: If the table is empty, or a required cell is empty.
    """
    table, examples = read_source(source, _COLUMNS), []
    required_columns = [
        "image",
        "annotation",
        *(["patient_id"] if table.values["patient_id"].count() else []),
    ]
    raise_first_problem(table.name, [find_empty_cells(table, name) for name in required_columns])
    for row in table.values.iter_rows(named=True):
        image, annotation = (
            source.path.parent / row[key].replace("\\", "/") for key in ("image", "annotation")
        )
        examples.append(Example(image, annotation, row["mpp"] or mpp, row["patient_id"]))
    if not examples:
        raise CaselockError(f"{table.name} lists no image.\nGive it a row for each, with its annotation.")
    return examples


@log_step("train network")
def train_network(
    examples: Sequence[Example],
    settings: SegmenterTraining,
    output_path: Path,
    classes: ClassMap,
    held_out_fraction: float,
    device: str,
    progress: bool = False,
) -> NetworkEvaluation:
    """Train a network, save it, and then score it on held-out patients.

    Args:
        examples: The annotated images. Without a `patient_id`, each image counts as a patient.
        settings: Their type selects a segmenter or a detector.
        output_path: The weights file to write.
        classes: The meaning of the codes in a segmenter's annotations.
        held_out_fraction: The fraction of patients to hold out. At least one patient is trained on.
        device: "auto", "cuda", "cuda:N", "mps" or "cpu".
        progress: Show progress bars.

    Raises:
        CaselockError: If an image or annotation is unusable, or training fails.
    """
    role: Role = "detector" if isinstance(settings, DetectorTraining) else "segmenter"
    with _open_examples(examples, role, settings.mpp, classes) as images:
        patients = sorted({image.patient_key for image in images})
        held_out_count = min(math.ceil(held_out_fraction * len(patients)), len(patients) - 1)
        shuffled = np.random.default_rng(settings.seed).permutation(patients)
        held_out_patients = set(shuffled[:held_out_count].tolist())
        training_images = [image for image in images if image.patient_key not in held_out_patients]
        if isinstance(settings, DetectorTraining):
            network = train_detector(training_images, settings, device, progress)
        else:
            network = train_segmenter(training_images, settings, device, progress)
        network.save(output_path)
        test_images = [image for image in images if image.patient_key in held_out_patients]
        result = _score_held_out(network, test_images, progress)
    return result.model_copy(update={"trained_images": len(training_images)})


@log_step("evaluate network")
def evaluate_network(
    network: Network, examples: Sequence[Example], classes: ClassMap, progress: bool = False
) -> NetworkEvaluation:
    """Score `network` on those of `examples` whose patients it was not trained on.

    Raises:
        FileError: If an image or annotation is unusable.
    """
    with _open_examples(examples, network.card.role, network.card.mpp, classes) as images:
        return _score_held_out(network, images, progress)


def _score_held_out(network: Network, images: Sequence[Any], progress: bool) -> NetworkEvaluation:
    card = network.card
    held_out_images = select_held_out(card, images)
    score = score_segmenter if card.role == "segmenter" else score_detector
    notes = [card.data_note, *(image.slide.info.data_note for image in held_out_images)]
    return NetworkEvaluation(
        scores=score(network, held_out_images, progress) if held_out_images else None,
        left_out_images=len(images) - len(held_out_images),
        unseen=card.unseen,
        threshold=card.threshold if card.role == "detector" else None,
        data_note=next(filter(None, notes), None),
    )


@contextmanager
def _open_examples(
    examples: Sequence[Example], role: Role, model_mpp: float, classes: ClassMap
) -> Iterator[list[Any]]:
    """Open `examples` as the type that `role` trains on. All are validated before any is used."""
    with ExitStack() as stack:
        images: list[Any] = []
        for example in dict.fromkeys(examples):
            with attribute_errors_to(example.image):
                slide = stack.enter_context(open_slide(example.image, example.mpp))
                View.from_slide(slide, model_mpp)
            with attribute_errors_to(example.annotation):
                if role == "detector":
                    marks = read_marks(example.annotation, slide=slide)
                    images.append(MarkedImage(slide, marks, patient_id=example.patient_id))
                else:
                    mask = read_mask(
                        example.annotation,
                        slide.mpp,
                        classes,
                        _BLOCK_PX,
                        force_mpp=True,
                        bounds_offset_px=slide.bounds_offset_px,
                    )
                    images.append(AnnotatedImage.from_mask(slide, mask, example.patient_id))
        yield images
