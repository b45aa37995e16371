"""Detect mitoses, and score detections against marked mitoses."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

from caselock.errors import UnusableSlideError
from caselock.schemas.segmentation import DetectionScores
from caselock.slides.biomarkers.bitmaps import Box, Key, Pixels, Points
from caselock.slides.biomarkers.classes import Tissue
from caselock.slides.biomarkers.masks import Mask
from caselock.slides.biomarkers.mitoses import Marks
from caselock.slides.reading import Slide
from caselock.slides.segmentation.network import Network
from caselock.slides.segmentation.provenance import TrainingImage, require_held_out
from caselock.slides.segmentation.tiling import TILE_PX, make_tile_grid, run_tiles
from caselock.slides.segmentation.views import View
from caselock.stats.binomial import proportion

OTHER, MITOSIS = "other", "mitosis"
MATCH_UM = 7.5
"""The maximum distance between a detection and the mark that it matches."""
_SMOOTHING_UM, _PEAK_UM, _MIN_SEPARATION_UM = 1, 3, 10


@dataclass(frozen=True)
class MarkedImage(TrainingImage):
    """An image in which every mitosis is marked. A mark outside the image raises `UnusableSlideError`."""

    marks: Marks

    def __post_init__(self) -> None:
        marks, size = self.marks.to_pixels(self.slide.mpp), (self.slide.info.width, self.slide.info.height)
        points = np.vstack([marks.mitoses, marks.hard_negatives])
        if ((points < 0) | (points > size)).any():
            raise UnusableSlideError(f"a mark lies outside the image's {size[0]:,} x {size[1]:,} px")

    @property
    def marks_um(self) -> Marks:
        """The marks in micrometres."""
        marks = self.marks.to_pixels(self.slide.mpp)
        return Marks(marks.mitoses * self.slide.mpp, marks.hard_negatives * self.slide.mpp, 1)


class Peaks(NamedTuple):
    """Detections, as rows of x and y in micrometres, with their log odds."""

    points_um: Points
    log_odds: NDArray[np.float64]


def detect_mitoses(
    slide: Slide, mask: Mask, network: Network, tile_px: int = TILE_PX, progress: bool = False
) -> Points:
    """Detect the mitoses in a slide's tumour.

    Args:
        slide: An open slide, scanned at 20x or finer.
        mask: The slide's tissue mask. Only its tumour is searched.
        network: A detector.
        tile_px: The side of the inference tiles. It changes no result.
        progress: Show a progress bar.

    Returns:
        Rows of x and y in the mask's pixels.

    Raises:
        UnusableSlideError: If the slide is too coarse or unreadable.
    """
    view = View.from_slide(slide, network.card.mpp)

    def select_tumour(box: Box) -> Pixels:
        return np.asarray(view.sample_mask(mask, box) == Tissue.TUMOUR)

    peaks = find_peaks(network, view, network.card.threshold, select_tumour, tile_px, progress=progress)
    return peaks.points_um / mask.mpp


def select_all_pixels(box: Box) -> Pixels:
    """Return a selection of every pixel of `box`."""
    return np.ones((box.height, box.width), bool)


def find_peaks(
    network: Network,
    view: View,
    threshold: float,
    select_pixels: Callable[[Box], Pixels] = select_all_pixels,
    tile_px: int = TILE_PX,
    keys: Sequence[Key] | None = None,
    progress: bool = False,
) -> Peaks:
    """Return the maxima of the smoothed log odds, which unlike probabilities do not saturate.

    Args:
        network: A detector.
        view: The slide at the network's resolution.
        threshold: The minimum probability of a detection.
        select_pixels: Returns which pixels of a box to search.
        tile_px: The side of the inference tiles.
        keys: The tiles to search. None selects all.
        progress: Show a progress bar.
    """
    smoothing, peak_radius = (max(round(um / view.mpp), 1) for um in (_SMOOTHING_UM, _PEAK_UM))
    margin, min_log_odds = 3 * smoothing + peak_radius, np.log(threshold / (1 - threshold))
    is_mitosis_channel = torch.tensor(
        [name == MITOSIS for name in network.card.outputs], device=network.device
    )
    tile_peaks = [np.empty((0, 3))]
    for tile in run_tiles(
        network, view, make_tile_grid(view, tile_px), select_pixels, margin, keys, progress
    ):
        others = tile.logits[~is_mitosis_channel].logsumexp(0) if len(is_mitosis_channel) > 1 else 0
        odds = (tile.logits[is_mitosis_channel][0] - others).cpu().numpy()
        odds = cv2.GaussianBlur(odds, (6 * smoothing + 1,) * 2, smoothing)
        is_peak = (odds >= min_log_odds) & (
            odds == cv2.dilate(odds, np.ones((2 * peak_radius + 1,) * 2, np.uint8))
        )
        y, x = np.nonzero(is_peak[margin:-margin, margin:-margin] & tile.selected)
        tile_peaks.append(np.column_stack([x + tile.box.x, y + tile.box.y, odds[y + margin, x + margin]]))
    peaks = np.vstack(tile_peaks)
    peaks = peaks[np.lexsort((peaks[:, 0], peaks[:, 1], -peaks[:, 2]))]
    points = (peaks[:, :2] + 0.5) * view.mpp

    # The two halves of a dividing cell are one mitosis.
    tree, is_retained = KDTree(points), np.ones(len(points), bool)
    for index in range(len(points)):
        if is_retained[index]:
            is_retained[tree.query_ball_point(points[index], _MIN_SEPARATION_UM)] = False
            is_retained[index] = True
    return Peaks(points[is_retained], peaks[is_retained, 2])


def match_detections(detected_um: Points, marked_um: Points) -> NDArray[np.bool_]:
    """Return whether each detection has a mark within `MATCH_UM` in a maximum one-to-one matching."""
    if not (len(detected_um) and len(marked_um)):
        return np.zeros(len(detected_um), bool)
    pairs = KDTree(detected_um).sparse_distance_matrix(KDTree(marked_um), MATCH_UM, output_type="ndarray")
    graph = csr_array((np.ones(len(pairs)), (pairs["i"], pairs["j"])), (len(detected_um), len(marked_um)))
    return np.asarray(maximum_bipartite_matching(graph, "column") >= 0)


def score_detector(
    network: Network, examples: Iterable[MarkedImage], progress: bool = False
) -> DetectionScores:
    """Score `network` on the entire area of `examples`. The intervals assume that mitoses are independent.

    Raises:
        CaselockError: If the network was trained on the patient of any example.
    """
    examples, counts = list(examples), list[list[int]]()
    require_held_out(network.card, examples)
    for example in examples:
        view, marks = View.from_slide(example.slide, network.card.mpp), example.marks_um
        detected_um = find_peaks(network, view, network.card.threshold, progress=progress).points_um
        is_true_positive = match_detections(detected_um, marks.mitoses)
        is_hard_negative = match_detections(detected_um[~is_true_positive], marks.hard_negatives)
        counts.append(
            [
                int(is_true_positive.sum()),
                len(detected_um),
                len(marks.mitoses),
                len(marks.hard_negatives),
                int(is_hard_negative.sum()),
            ]
        )
    true_positives, detections, mitoses, look_alikes, detected_negatives = np.array(counts).sum(0).tolist()
    return DetectionScores(
        images=len(counts),
        mitoses=mitoses,
        detections=detections,
        precision=proportion(np.arange(detections) < true_positives),
        recall=proportion(np.arange(mitoses) < true_positives),
        f1=2 * true_positives / (detections + mitoses) if detections + mitoses else None,
        look_alikes=look_alikes,
        look_alikes_detected=detected_negatives,
    )
