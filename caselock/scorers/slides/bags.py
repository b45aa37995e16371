"""Each case's bag: the features of all tiles of all its slides."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from caselock.errors import UnusableSlideError
from caselock.runtime.isolation import call_isolated
from caselock.schemas.mil import Extraction
from caselock.schemas.slides import DEFAULT_TILE_PX, FeatureOrigin
from caselock.scorers.slides.embedder import Embedder
from caselock.scorers.slides.files import SlideFile
from caselock.scorers.slides.loading import CaseSlides, SlideLoader
from caselock.slides.formats.features import Features, read_features
from caselock.slides.mil.model import Bag


def build_bag(gathered: CaseSlides[Features]) -> Bag:
    """Concatenate the features of the distinct slides in `gathered`."""
    values = [features.values for features in gathered.distinct]
    return values[0] if len(values) == 1 else np.concatenate(values)


@dataclass(frozen=True)
class FeatureLoader(SlideLoader[Features]):
    """Loads each slide's features through `embedder`. Without an embedder, cases must list feature files."""

    extraction: Extraction
    embedder: Embedder | None

    def compute_missing(self, slides: Sequence[SlideFile]) -> None:
        """Embed those of `slides` that are not in the cache."""
        if self.embedder:
            self.embedder.compute_missing([slide for slide in slides if not slide.is_feature_file])

    def get_cached(self, key: str) -> Features | None:
        """Return the cached features of `key`, or None."""
        return self.finder.cache.get(key)

    def get_result(self, slide: SlideFile) -> Features:
        """Return the features of `slide`. Slides and feature files, whose tilings differ, never mix.

        Raises:
            UnusableSlideError: If it is unusable, or its kind, width, encoder or scale is not the model's.
        """
        if self.embedder:
            if slide.is_feature_file:
                raise UnusableSlideError("it is a feature file, and the model reads slides")
            return self.embedder.get_result(slide)
        if not slide.is_feature_file:
            raise UnusableSlideError("it is not a feature file, and the model reads those")
        try:
            features = call_isolated(read_features, slide.path, slide.mpp)
        finally:
            slide.require_unchanged()
        width, trained = features.values.shape[1], self.extraction
        if width != trained.width:
            raise UnusableSlideError(
                f"its features are {width:,} wide, and the model's are {trained.width:,}"
            )
        if conflict := features.origin.describe_conflict(
            trained.origin or FeatureOrigin(encoder=trained.encoder)
        ):
            raise UnusableSlideError(conflict)
        if trained.origin is None and features.has_preset_size:
            raise UnusableSlideError(
                f"its tiles are {features.origin.tile_px} px a side, and the default was "
                f"{DEFAULT_TILE_PX} px when the model was trained; embed the slide with the model's --tile-px"
            )
        return features
