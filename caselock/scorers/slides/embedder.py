"""Embedding of slides on this machine or a cluster, through the feature cache."""

from collections.abc import Sequence
from pathlib import Path

from caselock.errors import CaselockError
from caselock.schemas.mil import Extraction
from caselock.scorers.protocol import Context
from caselock.scorers.slides import jobs
from caselock.scorers.slides.files import SlideFile, SlideFinder
from caselock.scorers.slides.job_runner import SlideJobRunner
from caselock.scorers.slides.jobs import EmbeddingConfig, EmbedJob
from caselock.slides.cache import FeatureCache
from caselock.slides.formats.features import Features
from caselock.slides.mil.model import Bag
from caselock.slides.preprocessing.coverage import QUALITY_VERSION


def build_embedding_config(finder: SlideFinder, probe: Bag | None = None) -> EmbeddingConfig:
    """Return a worker's settings for the scorer of `finder`, with the expected `probe` features."""
    settings = finder.scorer.encoder.resolve_paths(finder.context.root)
    return EmbeddingConfig(settings, finder.context.device, finder.scorer.tiling, finder.identity, probe)


def run_probe(config: EmbeddingConfig, context: Context) -> tuple[Extraction, Bag]:
    """Load the encoder of `config` where `context` runs jobs, and return its description and probe features.

    Raises:
        CaselockError: If the encoder cannot be loaded.
        IntegrityError: If its digest or its probe features are not the expected ones.
    """
    [result] = (
        context.cluster(jobs.probe_encoder, [config]) if context.cluster else [jobs.probe_encoder(config)]
    )
    if result is None:
        raise CaselockError("Each worker that loaded the encoder died.\nCheck that they have enough memory.")
    if isinstance(result, CaselockError):
        raise result
    return result


class _CheckedFeatureStore:
    """The feature cache, without the entries that predate the current quality checks."""

    def __init__(self, cache: FeatureCache) -> None:
        self._cache = cache

    def __contains__(self, key: str) -> bool:
        return self._cache.get_quality_version(key) >= QUALITY_VERSION

    def get(self, key: str) -> Features | None:
        features = self._cache.get(key)
        return features if features and features.quality_version >= QUALITY_VERSION else None

    def put(self, key: str, features: Features) -> None:
        self._cache.put(key, features)


class Embedder(SlideJobRunner[Features]):
    """Runs embedding jobs for the scorer of `finder`, on encoders that reproduce `probe`."""

    def __init__(self, finder: SlideFinder, probe: Bag) -> None:
        super().__init__(jobs.run_embed_job, _CheckedFeatureStore(finder.cache), finder.context)
        self.config, self.finder = build_embedding_config(finder, probe), finder
        self.announced_slide: tuple[Path, float | None] | None = None
        """The path and mpp of the slide that follows those of the next call of `compute_missing`."""
        self._next_slides: dict[str, tuple[Path, float | None] | None] = {}

    def compute_missing(self, slides: Sequence[SlideFile]) -> None:
        """Embed those of `slides` that are not in the cache, reading each ahead while the last is encoded."""
        distinct = {slide.key: (slide.path, slide.mpp) for slide in slides}
        last = None if self.announced_slide in distinct.values() else self.announced_slide
        self._next_slides = dict(zip(distinct, [*distinct.values(), last][1:], strict=True))
        self.announced_slide = None
        super().compute_missing(slides)

    def create_job(self, slide: SlideFile, is_local: bool) -> EmbedJob:
        """Return the embedding job of `slide`."""
        if not is_local:
            return EmbedJob(self.config, slide.path, slide.mpp)
        next_slide = self._next_slides.get(slide.key)
        return EmbedJob(
            self.config, slide.path, slide.mpp, self.finder.cache, self.context.progress, next_slide
        )
