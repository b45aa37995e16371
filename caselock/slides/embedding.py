"""Embedding: from a slide file to one feature vector for each tile."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import cast

import numpy as np

from caselock.errors import UnusableSlideError
from caselock.runtime.isolation import stream_isolated
from caselock.runtime.progress import create_progress_bar
from caselock.schemas.slides import Tiling
from caselock.slides.cache import FeatureCache, digest_file_states
from caselock.slides.encoders import Encoder, FeatureArray
from caselock.slides.formats.detection import list_slide_files
from caselock.slides.formats.features import MAX_VALUES, Features, require_finite
from caselock.slides.formats.source import Pixels
from caselock.slides.preprocessing.coverage import QUALITY_VERSION, Coverage
from caselock.slides.preprocessing.streaming import TileLayout, stream_tiles
from caselock.slides.read_ahead import StreamRequest, resume_stream, start_stream

CHECKPOINT_INTERVAL_S = 20.0


def embed_slide(
    path: Path | str,
    encoder: Encoder,
    tiling: Tiling,
    mpp: float | None = None,
    cache: FeatureCache | None = None,
    progress: bool = False,
    next_slide: tuple[Path, float | None] | None = None,
) -> Features:
    """Tile a slide, check its quality, and encode every tissue tile.

    The file is read in a child process, so a crash or a hang in its decoder only makes the slide unusable.

    Args:
        path: A slide file, or the directory of a DICOM slide.
        encoder: The result of `load_encoder`.
        tiling: The tile grid and quality limits. Without a `tile_px`, a preset uses its own.
        mpp: The scan's resolution in um/px, overriding the file's.
        cache: Where to look for the result and to store it. An interrupted slide resumes from there.
        progress: Whether to show a progress bar on standard error.
        next_slide: The path and `mpp` of the slide that will be embedded next. It is hashed, and its tissue
            is found, while this one is encoded.

    Returns:
        The features. Their `caution` is set if the case must go to review whatever its score.

    Raises:
        UnusableSlideError: If the slide cannot be scored. The message is the reason for review.
    """
    tiling = tiling.apply_default_size(encoder.tile_px)
    files = list_slide_files(Path(path))
    state = digest_file_states(files)

    def require_unchanged() -> None:
        if not all(file.is_file() for file in files) or digest_file_states(files) != state:
            raise UnusableSlideError("the slide file changed while it was read")

    def read_ahead() -> None:
        if next_slide:
            start_stream(next_slide[0], partial(_build_next_request, *next_slide, encoder, tiling, cache))

    compute_features = partial(_compute_features, Path(path), encoder, tiling, mpp, progress, read_ahead)
    if cache is None:
        features = compute_features()
        require_unchanged()
        return features
    key = cache.compute_key(path, encoder.identity, tiling, mpp)

    def save_checkpoint(start: int, values: FeatureArray) -> None:
        require_unchanged()
        cache.put_checkpoint(key, start, values)

    with cache.get_lock(key):
        if (
            cached_features := cache.get(key)
        ) is not None and cached_features.quality_version >= QUALITY_VERSION:
            return cached_features
        # An entry from before the current quality checks keeps its values, and only the checks are run.
        checkpoints = cache.read_checkpoints(key) if cached_features is None else [cached_features.values]
        features = compute_features(checkpoints, save_checkpoint)
        require_unchanged()
        cache.put(key, features)
        return features


def _build_request(
    path: Path, tiling: Tiling, mpp: float | None, batch_size: int, start: int
) -> StreamRequest:
    arguments = path, tiling, mpp, batch_size, start
    state = digest_file_states(list_slide_files(path))
    return StreamRequest((state, arguments), partial(stream_isolated, stream_tiles, *arguments))


def _build_next_request(
    path: Path, mpp: float | None, encoder: Encoder, tiling: Tiling, cache: FeatureCache | None
) -> StreamRequest | None:
    if cache and cache.compute_key(path, encoder.identity, tiling, mpp) in cache:
        return None
    return _build_request(path, tiling, mpp, encoder.batch_size, 0)


def _compute_features(
    path: Path,
    encoder: Encoder,
    tiling: Tiling,
    mpp: float | None,
    progress: bool,
    read_ahead: Callable[[], None],
    checkpoints: Iterable[FeatureArray] = (),
    save_checkpoint: Callable[[int, FeatureArray], None] | None = None,
) -> Features:
    saved_batches, batch_size = list(checkpoints), encoder.batch_size
    done_count = sum(map(len, saved_batches))
    with closing(resume_stream(path, _build_request(path, tiling, mpp, batch_size, done_count))) as stream:
        layout = cast(TileLayout, next(stream))
        read_ahead()
        tile_count = len(layout.coords)
        if tile_count * encoder.width > MAX_VALUES:
            raise UnusableSlideError(f"the slide's features would be over the limit of {MAX_VALUES:,} values")
        values = np.empty((tile_count, encoder.width), np.float32)
        if saved_batches:
            np.concatenate(saved_batches, out=values[:done_count])
            saved_batches.clear()
        saved_count, saved_at = done_count, time.monotonic()
        batches = cast(Iterable[Pixels], islice(stream, math.ceil((tile_count - done_count) / batch_size)))
        with (
            closing(encoder.encode_batches(batches)) as encoded_batches,
            create_progress_bar("tiles", tile_count, done_count, progress) as bar,
        ):
            for batch_features in encoded_batches:
                require_finite(batch_features)
                values[done_count : done_count + len(batch_features)] = batch_features
                done_count += len(batch_features)
                bar.update(len(batch_features))
                if save_checkpoint and time.monotonic() - saved_at >= CHECKPOINT_INTERVAL_S:
                    save_checkpoint(saved_count, values[saved_count:done_count])
                    saved_count, saved_at = done_count, time.monotonic()
        [coverage] = cast(Iterable[Coverage], stream)
    return Features(
        values,
        layout.coords,
        layout.size_level0,
        encoder.name,
        layout.data_note,
        caution=layout.ink_caution or coverage.caution,
        caution_version=1 if layout.ink_caution else QUALITY_VERSION,
        quality_version=QUALITY_VERSION,
        scored_mm2=coverage.scored_mm2,
        unread_mm2=coverage.unread_mm2,
    )
