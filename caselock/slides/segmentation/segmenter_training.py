"""Train the six-class U-Net on sparse annotations."""

from collections.abc import Sequence

import numpy as np

from caselock.errors import CaselockError
from caselock.schemas.segmentation import SegmenterTraining
from caselock.slides.biomarkers.bitmaps import Bitmap
from caselock.slides.biomarkers.classes import SEGMENTED_CLASSES
from caselock.slides.formats.source import Pixels
from caselock.slides.segmentation.fitting import Targets, create_network, fit_network, sample_patch_box
from caselock.slides.segmentation.network import Network
from caselock.slides.segmentation.provenance import describe_training_data
from caselock.slides.segmentation.segmenting import AnnotatedImage
from caselock.slides.segmentation.views import View


def train_segmenter(
    examples: Sequence[AnnotatedImage],
    settings: SegmenterTraining | None = None,
    device: str = "auto",
    progress: bool = False,
) -> Network:
    """Train a segmenter. Patches are sampled by class first, so that small annotations count.

    Args:
        examples: The annotated images. The card records their digests and patients.
        settings: None selects the defaults.
        device: "auto", "cuda", "cuda:N", "mps" or "cpu".
        progress: Show a progress bar.

    Raises:
        CaselockError: If fewer than two classes are annotated, or the loss is not finite.
    """
    settings = settings or SegmenterTraining()
    views = [View.from_slide(example.slide, settings.mpp) for example in examples]
    images_by_class = {
        tissue_class: [
            image_index
            for image_index, annotated_image in enumerate(examples)
            if annotated_image.mask.layers[tissue_class].blocks
        ]
        for tissue_class in SEGMENTED_CLASSES
    }
    annotated_classes = [tissue_class for tissue_class in SEGMENTED_CLASSES if images_by_class[tissue_class]]
    if len(annotated_classes) < 2:
        raise CaselockError("The annotations have fewer than two classes.\nCheck them, and --classes.")

    def sample_patch(random: np.random.Generator) -> tuple[Pixels, Targets]:
        tissue = annotated_classes[random.integers(len(annotated_classes))]
        image_index = int(random.choice(images_by_class[tissue]))
        example, view = examples[image_index], views[image_index]
        x, y = np.multiply(_sample_pixel(random, example.mask.layers[tissue]), example.mask.mpp / view.mpp)
        box = sample_patch_box(random, x, y, settings.patch_px)
        return view.read_pixels(box), example.read_labels(view, box).astype(np.int64) - 1

    provenance = describe_training_data("segmenter", examples)
    network = create_network(
        "segmenter", [tissue_class.label for tissue_class in SEGMENTED_CLASSES], settings, device
    )
    fit_network(network, sample_patch, settings, progress=progress)
    return network.finalise_card(
        unseen=[
            tissue_class.label for tissue_class in SEGMENTED_CLASSES if tissue_class not in annotated_classes
        ],
        **provenance,
    )


def _sample_pixel(random: np.random.Generator, bitmap: Bitmap) -> tuple[int, int]:
    def sample_index(weights: Sequence[int] | np.ndarray) -> int:
        ends = np.cumsum(weights, dtype=np.int64)
        return int(np.searchsorted(ends, random.integers(ends[-1]), "right"))

    key = list(bitmap.blocks)[sample_index([block.area_px for block in bitmap.blocks.values()])]
    bits, box = bitmap.decode_block(key), bitmap.grid.get_box(key)
    row = sample_index(np.bitwise_count(bits).sum(1))
    return box.x + sample_index(np.unpackbits(bits[row])), box.y + row
