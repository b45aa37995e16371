"""The feature cache, keyed by slide content, encoder and tiling. Several processes can share it."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from filelock import BaseFileLock, FileLock
from numpy.typing import NDArray

from caselock.errors import UnusableSlideError
from caselock.runtime.atomic_files import atomic_write
from caselock.runtime.isolation import ReaderFailedError, call_isolated
from caselock.schemas.slides import EncoderIdentity, Tiling
from caselock.slides.digests import digest_files, digest_values
from caselock.slides.formats.detection import is_reading_corrected, list_slide_files
from caselock.slides.formats.features import Features, read_attribute, read_features, write_features

# Increment this when the selection of tiles, or their pixels, change. It enters every cache key.
METHOD_VERSION = 2
# Increment this when only some files are read differently. It enters the keys of those files alone.
READER_VERSION = 1
_DIGEST_PATTERN = re.compile("[0-9a-f]{64}")


class FeatureCache:
    """A directory of checksummed h5 files, one for each cache key. It stores no slide names."""

    def __init__(self, folder: Path | str) -> None:
        self.directory = Path(folder)

    def compute_key(
        self, path: Path | str, encoder: EncoderIdentity, tiling: Tiling, mpp: float | None = None
    ) -> str:
        """Return the cache key of a slide's features.

        Args:
            path: The slide. Only its content enters the key.
            encoder: The encoder's digest and precision.
            tiling: The tile grid and quality limits.
            mpp: The user's override of the scan's resolution, in um/px.
        """
        settings: list[object] = [encoder.model_dump(), tiling.model_dump(), mpp and float(mpp)]
        if tiling.tissue_version > 1:  # the keys of version 1 are stored in decisions
            settings.append(tiling.tissue_version)
        key = digest_values([METHOD_VERSION, self.get_pixel_digest(path), *settings])
        self.record_source(key, path)
        return key

    def record_source(self, key: str, path: Path | str) -> None:
        """Record that the cached result `key` is of the slide `path`, so that an erasure can find it."""
        with suppress(OSError):  # an erasure deletes every entry of unknown source
            (self._ensure_directory("sources") / f"{self.get_content_digest(path)}.{key}").touch(0o600)

    def get_content_digest(self, path: Path | str) -> str:
        """Return the SHA-256 of the files of the slide `path`, which is cached until one changes.

        Raises:
            UnusableSlideError: If one of the files is missing.
        """
        try:
            files = list_slide_files(Path(path))
            digest_path = self.directory / "digests" / digest_file_states(files)
            with suppress(FileNotFoundError):
                if _DIGEST_PATTERN.fullmatch(digest := digest_path.read_text("latin-1")):
                    return digest
            digest = digest_files(files)
        except FileNotFoundError:
            raise UnusableSlideError("a file of the slide is missing") from None
        if not digest_path.parent.is_dir():
            self._ensure_directory("digests")
        # Flushing it to disk would take as long as hashing a feature file. An incomplete one is rewritten.
        with open(digest_path, "wb", opener=partial(os.open, mode=0o600)) as file:
            file.write(digest.encode())
        return digest

    def get_pixel_digest(self, path: Path | str) -> str:
        """Return a digest that identifies the pixels of the slide `path`, for use in cache keys.

        It is the content digest, unless an earlier reader may have given other pixels for that content.

        Raises:
            UnusableSlideError: If one of the files is missing.
        """
        digest = self.get_content_digest(path)
        flag_path = self._ensure_directory("readers") / f"{digest}.{READER_VERSION}"
        if flag_path.is_file():
            is_corrected = flag_path.read_text() != "unchanged"
        else:
            try:
                is_corrected = call_isolated(is_reading_corrected, Path(path))
            except ReaderFailedError:  # reading the slide reports the failure
                is_corrected = True
            if self.get_content_digest(path) == digest:  # or else the flag describes other content
                with atomic_write(flag_path) as temporary_path:
                    temporary_path.write_text("corrected" if is_corrected else "unchanged")
        return digest_values([digest, READER_VERSION]) if is_corrected else digest

    def __contains__(self, key: str) -> bool:
        return self._get_entry_path(key).is_file()

    def get(self, key: str) -> Features | None:
        """Return the entry `key`, or None if it is absent or fails its checksums."""
        with suppress(UnusableSlideError):
            return read_features(self._get_entry_path(key))
        return None

    def get_quality_version(self, key: str) -> int:
        """Return the `quality_version` of the entry `key` without reading its values, or 0 if it has none."""
        return int(read_attribute(self._get_entry_path(key), "quality_version") or 0)

    def put(self, key: str, features: Features) -> None:
        """Store `features` under `key`, and delete the key's checkpoints."""
        self._ensure_directory()
        write_features(self._get_entry_path(key), features)
        shutil.rmtree(self._get_entry_path(key).with_suffix(".parts"), ignore_errors=True)

    def get_lock(self, key: str) -> BaseFileLock:
        """Return the file lock that makes a second process wait while `key` is embedded."""
        return FileLock(self._ensure_directory("locks") / self._get_entry_path(key).stem, mode=0o600)

    def put_checkpoint(self, key: str, start: int, values: NDArray[np.float32]) -> None:
        """Store `values`, the features from tile index `start` on, for the unfinished slide `key`."""
        write_features(self._ensure_directory(f"{key}.parts") / f"{start}.h5", Features(values))

    def read_checkpoints(self, key: str) -> Iterator[NDArray[np.float32]]:
        """Yield the consecutive checkpoints of `key`, from its first tile."""
        start = 0
        with suppress(UnusableSlideError):
            while True:
                values = read_features(self._get_entry_path(key).with_suffix(".parts") / f"{start}.h5").values
                start += len(values)
                yield values

    def _get_entry_path(self, key: str) -> Path:
        if not _DIGEST_PATTERN.fullmatch(key):
            raise ValueError("A feature cache key must be 64 hexadecimal digits.")
        return self.directory / f"{key}.h5"

    def _ensure_directory(self, name: str = "") -> Path:
        for directory in (self.directory, self.directory / name):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.directory / name


def digest_file_states(files: list[Path]) -> str:
    """Return a digest of the metadata of `files`, which changes whenever one is written to or replaced."""
    states = ((str(file.resolve()), file.stat()) for file in sorted(files))
    return digest_values(
        [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in states]
    )
