"""Sample each slide's tiles at random, and store them as one file of JPEGs for random access."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
import simplejpeg
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from caselock.errors import CaselockError, UnusableSlideError
from caselock.runtime.atomic_files import atomic_write
from caselock.runtime.isolation import call_isolated
from caselock.runtime.progress import create_progress_bar
from caselock.runtime.threads import map_in_threads
from caselock.schemas.adapt import AdaptSettings
from caselock.schemas.frozen import Frozen
from caselock.schemas.slides import Tiling
from caselock.slides.cache import METHOD_VERSION, FeatureCache
from caselock.slides.digests import digest_values
from caselock.slides.formats.source import Pixels
from caselock.slides.preprocessing.quality import check_quality
from caselock.slides.preprocessing.tiles import find_tiles
from caselock.slides.reading import open_slide

ScannedSlide = tuple[Path, float | None]
"""A file, and its microns per pixel if the user gave them."""
_JPEG_QUALITY = 95


class Sample(Frozen):
    """The file that holds the sampled tiles of one slide."""

    file: Path
    slide_digest: str
    tiles: int
    data_note: str | None

    def read_tile(self, index: int) -> Pixels:
        """Decode the tile at `index`.

        Raises:
            CaselockError: If the file is missing or corrupt.
        """
        try:
            with safe_open(self.file, "np") as file:
                start, end = file.get_slice("offsets")[index : index + 2].tolist()
                pixels: Pixels = simplejpeg.decode_jpeg(file.get_slice("jpegs")[start:end], strict=True)
        except (OSError, SafetensorError, ValueError):
            raise CaselockError(f"{self.file} is missing or damaged.\nDelete it, and run again.") from None
        return pixels


def sample_slides(
    slides: Sequence[ScannedSlide], tiling: Tiling, settings: AdaptSettings, cache: Path, progress: bool
) -> tuple[list[Sample], Counter[str]]:
    """Sample up to `settings.tiles_per_slide` tiles of each distinct slide, reusing samples in `cache`.

    Returns:
        The samples in the order of the slides' digests, and the number of unusable slides by cause.
    """
    samples, unusable = {}, Counter[str]()
    with create_progress_bar("slides", len(slides), enabled=progress) as bar:
        for path, mpp in slides:
            try:
                sample = _sample_slide(path, mpp, tiling, settings, cache)
                samples[sample.slide_digest] = sample
            except UnusableSlideError as reason:
                unusable[str(reason)] += 1
            bar.update()
    return [samples[digest] for digest in sorted(samples)], unusable


def _sample_slide(
    path: Path, mpp: float | None, tiling: Tiling, settings: AdaptSettings, cache: Path
) -> Sample:
    digests, directory = FeatureCache(cache / "features"), cache / "tiles"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    digest = digests.get_content_digest(path)
    pixel_digest = digests.get_pixel_digest(path)
    key_values = [METHOD_VERSION, pixel_digest, mpp, dict(tiling), settings.tiles_per_slide, settings.seed]
    target = directory / f"{digest_values(key_values)}.tiles"
    with FileLock(target.with_suffix(".lock"), mode=0o600):
        if not target.is_file():
            random = np.random.default_rng([settings.seed, int(digest, 16)])
            content = call_isolated(_encode_random_tiles, path, mpp, tiling, settings.tiles_per_slide, random)
            if digests.get_content_digest(path) != digest:
                raise UnusableSlideError("the slide file changed while it was read")
            with atomic_write(target) as temporary_path:
                temporary_path.write_bytes(content)
    try:
        with safe_open(target, "np") as file:
            count, note = file.get_slice("offsets").get_shape()[0] - 1, file.metadata()["data_note"]
    except SafetensorError:
        target.unlink()
        return _sample_slide(path, mpp, tiling, settings, cache)
    return Sample(file=target, slide_digest=digest, tiles=count, data_note=note or None)


def _encode_random_tiles(
    path: Path, mpp: float | None, tiling: Tiling, max_tile_count: int, random: np.random.Generator
) -> bytes:
    def encode_batch(batch: Pixels) -> list[bytes]:
        return [simplejpeg.encode_jpeg(tile, _JPEG_QUALITY) for tile in batch]

    with open_slide(path, mpp) as slide:
        tiles = find_tiles(slide, tiling)
        check_quality(tiles, tiling)
        indices = np.sort(random.permutation(len(tiles))[:max_tile_count])
        jpegs = [
            jpeg
            for batch in map_in_threads(encode_batch, tiles.read_batches(indices=indices))
            for jpeg in batch
        ]
    stored = {
        "jpegs": np.frombuffer(b"".join(jpegs), np.uint8),
        "offsets": np.cumsum([0, *map(len, jpegs)]),
        "coords": np.ascontiguousarray(tiles.coords[indices]),
    }
    return safetensors.numpy.save(stored, {"data_note": slide.info.data_note or ""})
