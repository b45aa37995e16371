"""Train the mitosis detector on point annotations, with marked and mined hard negatives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree
from scipy.special import expit

from caselock.errors import CaselockError
from caselock.schemas.segmentation import DetectorTraining
from caselock.slides.biomarkers.bitmaps import Box, Points
from caselock.slides.formats.source import Pixels
from caselock.slides.segmentation.detecting import (
    MATCH_UM,
    MITOSIS,
    OTHER,
    MarkedImage,
    Peaks,
    find_peaks,
    match_detections,
)
from caselock.slides.segmentation.fitting import (
    NO_LABEL,
    Targets,
    create_network,
    fit_network,
    sample_patch_box,
)
from caselock.slides.segmentation.network import Network
from caselock.slides.segmentation.provenance import describe_training_data
from caselock.slides.segmentation.tiling import make_tile_grid
from caselock.slides.segmentation.views import View

_TARGET_UM = 4
"""The radius labelled as mitosis. Pixels from there to `MATCH_UM` are ignored, because marks are inexact."""
_MIN_THRESHOLD = 0.05
# The fractions of patches at a mitosis, a marked hard negative, a false detection and a random position.
_POOL_WEIGHTS = np.array([0.4, 0.15, 0.25, 0.2])
Location = tuple[int, float, float]
"""An image's index, then x and y in micrometres."""


def train_detector(
    examples: Sequence[MarkedImage],
    settings: DetectorTraining | None = None,
    device: str = "auto",
    progress: bool = False,
) -> Network:
    """Train a mitosis detector, and choose the threshold with the best F1 on the training images.

    Args:
        examples: Images in which every mitosis is marked. The card records their digests and patients.
        settings: None selects the defaults.
        device: "auto", "cuda", "cuda:N", "mps" or "cpu".
        progress: Show a progress bar.

    Raises:
        CaselockError: If no mitosis is marked, or the loss is not finite.
    """
    settings = settings or DetectorTraining()
    marks = [example.marks_um for example in examples]
    if not any(len(image_marks.mitoses) for image_marks in marks):
        raise CaselockError("No mitosis is marked in the training images.\nCheck the annotations' classes.")
    provenance = describe_training_data("detector", examples)
    training = _Training(
        create_network("detector", [OTHER, MITOSIS], settings, device),
        settings,
        [View.from_slide(example.slide, settings.mpp) for example in examples],
        [image_marks.mitoses for image_marks in marks],
        _to_locations([image_marks.mitoses for image_marks in marks]),
        _to_locations([image_marks.hard_negatives for image_marks in marks]),
    )
    fit_network(
        training.network,
        training.sample_patch,
        settings,
        settings.mining_rounds,
        training.mine_false_positives,
        progress,
    )
    return training.network.finalise_card(threshold=training.choose_threshold(), **provenance)


@dataclass
class _Training:
    network: Network
    settings: DetectorTraining
    views: list[View]
    marked: list[Points]
    mitoses: list[Location]
    hard_negatives: list[Location]
    false_positives: list[Location] = field(default_factory=list)
    detection_round: int = 0

    def sample_patch(self, random: np.random.Generator) -> tuple[Pixels, Targets]:
        """Draw a patch and its targets from one of the four pools."""
        image_index = int(random.integers(len(self.views)))
        x, y = (
            random.random(2)
            * (self.views[image_index].width, self.views[image_index].height)
            * self.views[image_index].mpp
        )
        pools = [self.mitoses, self.hard_negatives, self.false_positives, [(image_index, x, y)]]
        weights = _POOL_WEIGHTS * [bool(pool) for pool in pools]
        pool = pools[random.choice(len(pools), p=weights / weights.sum())]
        image_index, x, y = pool[random.integers(len(pool))]
        view = self.views[image_index]
        box = sample_patch_box(random, x / view.mpp, y / view.mpp, self.settings.patch_px)
        return view.read_pixels(box), _build_targets(self.marked[image_index], box, view.mpp)

    def mine_false_positives(self) -> None:
        """Add the strongest false detections to the pool, up to twice the number of mitoses."""
        candidates: list[tuple[float, Location]] = []
        for image_index, peaks, _ in self._detect_on_random_tiles():
            is_false = KDTree(self.marked[image_index]).query(peaks.points_um)[0] > MATCH_UM
            locations = [(image_index, x, y) for x, y in peaks.points_um[is_false].tolist()]
            candidates += zip(peaks.log_odds[is_false].tolist(), locations, strict=True)
        self.false_positives += [
            location for _, location in sorted(candidates, reverse=True)[: 2 * len(self.mitoses)]
        ]

    def choose_threshold(self) -> float:
        """Return the probability threshold with the best F1."""
        odds, matches, mitoses = [], [], 0
        for image_index, peaks, mark_count in self._detect_on_random_tiles():
            odds.append(peaks.log_odds)
            matches.append(match_detections(peaks.points_um, self.marked[image_index]))
            mitoses += mark_count
        order = np.argsort(-np.concatenate(odds))
        scores, is_match = expit(np.concatenate(odds)[order]), np.concatenate(matches)[order]
        if not is_match.any():
            return 0.5
        best = int(np.argmax(is_match.cumsum() / (np.arange(1, len(is_match) + 1) + mitoses)))
        return float(
            np.clip(np.append(scores, _MIN_THRESHOLD)[best : best + 2].mean(), _MIN_THRESHOLD, 1 - 1e-9)
        )

    def _detect_on_random_tiles(self) -> Iterator[tuple[int, Peaks, int]]:
        """Yield each image's index, detections and mark count, on a quarter of the training's pixels."""
        network, settings = self.network.finalise_card(), self.settings
        random, self.detection_round = (
            np.random.default_rng([settings.seed, 0, self.detection_round]),
            self.detection_round + 1,
        )
        grids = [make_tile_grid(view) for view in self.views]
        tiles = [(image_index, key) for image_index, grid in enumerate(grids) for key in grid.list_keys()]
        budget = settings.steps * settings.batch * settings.patch_px**2 // 4 // grids[0].side ** 2
        chosen = [
            tiles[tile_index] for tile_index in sorted(random.permutation(len(tiles))[: max(budget, 2)])
        ]
        for image_index in dict.fromkeys(image_index for image_index, _ in chosen):
            keys, view = [key for image, key in chosen if image == image_index], self.views[image_index]
            mark_keys = (self.marked[image_index] / view.mpp // grids[image_index].side).astype(int).tolist()
            mark_count = sum((row, column) in keys for column, row in mark_keys)
            yield image_index, find_peaks(network, view, _MIN_THRESHOLD, keys=keys), mark_count


def _to_locations(points: Sequence[Points]) -> list[Location]:
    return [
        (image_index, x, y)
        for image_index, image_points in enumerate(points)
        for x, y in image_points.tolist()
    ]


def _build_targets(marked: Points, box: Box, mpp: float) -> Targets:
    x, y = ((start + np.arange(box.width) + 0.5) * mpp for start in (box.x, box.y))
    near = (np.abs(marked - (x.mean(), y.mean())) < box.width * mpp / 2 + MATCH_UM).all(1)
    distance: NDArray[np.float64] = np.full((box.height, box.width), np.inf)
    for mark in marked[near]:
        distance = np.minimum(distance, np.hypot(x - mark[0], y[:, None] - mark[1]))
    return np.select([distance <= _TARGET_UM, distance <= MATCH_UM], [1, NO_LABEL], 0)
