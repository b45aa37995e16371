"""Resolution of the slide names in a case to files that are no longer being written."""

import json
import re
import time
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from caselock.errors import UnusableSlideError
from caselock.schemas.mil import Extraction
from caselock.schemas.slides import EncoderIdentity
from caselock.scorers.protocol import Context
from caselock.slides.cache import FeatureCache, digest_file_states
from caselock.slides.formats.detection import list_slide_files
from caselock.slides.formats.features import SUFFIXES

if TYPE_CHECKING:
    from caselock.scorers.slides import SlideScorer

SLIDE_MISSING = "a slide has not arrived"
SLIDE_CHANGING = "a slide is still being copied"
_SLIDE_UNREADABLE = "a slide cannot be opened; check its permissions"
_SEPARATOR_AFTER_SUFFIX = re.compile(
    r"(\.(?:svs|tiff?|ndpi|mrxs|scn|bif|vms|vmu|svslide|czi|dcm|h5|hdf5|pt|png|jpe?g|geojson|json|xml|csv))\"?[,\s]+",
    re.IGNORECASE,
)


class SlideNotReadyError(Exception):
    """The case must wait. The message gives the reason, and names no file."""


@dataclass(frozen=True)
class SlideFile:
    """A slide or feature file, with its content digest and its file system `state` when that was computed."""

    path: Path
    mpp: float | None
    sha256: str
    key: str
    """The cache key of its features, or empty if the model reads feature files."""
    state: str

    @property
    def is_feature_file(self) -> bool:
        """Whether the suffix is that of a feature file."""
        return self.path.suffix.lower() in SUFFIXES

    def require_unchanged(self) -> None:
        """Raise `SlideNotReadyError` if the file has changed since it was resolved."""
        _require_state(self.path, self.state)


def parse_slide_names(cell: str) -> list[str]:
    """Return the distinct names in `cell`, split at ";", "|", or a comma or space after a suffix."""
    names = (
        name.strip(' "').replace("\\", "/")
        for name in re.split("[;|]", _SEPARATOR_AFTER_SUFFIX.sub(r"\1;", cell))
    )
    return list(dict.fromkeys(filter(None, names)))


def resolve_slide_path(slide_directory: Path, name: str) -> Path:
    """Return the file or directory `name` in `slide_directory`, ignoring letter case and normalisation.

    Raises:
        SlideNotReadyError: If it is missing or unreadable.
    """
    path = slide_directory / name
    try:
        if path.is_file() or path.is_dir():
            return path
        [match] = _index_directory(path.parent, path.parent.stat().st_mtime_ns)[_normalise_name(path.name)]
        if match.is_file() or match.is_dir():
            return match
    except PermissionError:
        raise SlideNotReadyError(_SLIDE_UNREADABLE) from None
    except OSError, LookupError, ValueError:
        pass
    raise SlideNotReadyError(SLIDE_MISSING)


class SlideFinder:
    """Resolves the slide names of cases to files.

    Args:
        scorer: Names the case columns and the tiling.
        context: Gives the slide directory, the cache and the settling time.
        identity: The encoder for which cache keys are computed. Without it, keys are empty.
    """

    def __init__(
        self, scorer: SlideScorer, context: Context, identity: EncoderIdentity | None = None
    ) -> None:
        self.scorer, self.context, self.identity = scorer, context, identity
        self.cache = FeatureCache(context.cache / "features")

    @classmethod
    def from_extraction(cls, scorer: SlideScorer, context: Context, extraction: Extraction) -> Self:
        """Return a finder for a model. The tiling in its `extraction` replaces that of `scorer`."""
        if extraction.tiling:
            tiling = extraction.tiling.model_copy(update={"tissue_version": extraction.tissue_version})
            scorer = scorer.model_copy(update={"tiling": tiling})
        return cls(scorer, context, extraction.identity)

    def get_slide_names(self, case: Mapping[str, Any]) -> list[str]:
        """Return the slide names that `case` lists."""
        return parse_slide_names(case[self.scorer.column])

    def find_all(self, case: Mapping[str, Any]) -> list[SlideFile]:
        """Resolve every slide of `case`. None is hashed until all exist.

        Raises:
            SlideNotReadyError: If one is missing, unreadable or still being written.
        """
        paths = [self._resolve_path(name) for name in self.get_slide_names(case)]
        return [self._wait_until_settled(path, case[self.scorer.mpp_column]) for path in paths]

    def find_slide(self, case: Mapping[str, Any], index: int) -> SlideFile:
        """Resolve the slide at `index` in the list of `case`, as `find_all` does."""
        return self._wait_until_settled(
            self._resolve_path(self.get_slide_names(case)[index]), case[self.scorer.mpp_column]
        )

    def has_replaced_files(self, case: Mapping[str, Any]) -> bool:
        """Return whether the files of `case` differ from those in its decision's `details`."""
        try:
            current_digests = [slide.sha256 for slide in self.find_all(case)]
        except SlideNotReadyError, UnusableSlideError:
            return False
        return current_digests != [slide["sha256"] for slide in json.loads(case["details"])["slides"]]

    def _resolve_path(self, name: str) -> Path:
        return resolve_slide_path(self.context.files, name)

    def _wait_until_settled(self, path: Path, mpp: float | None) -> SlideFile:
        (files, initial_state), settle_s = _read_state(path), self.context.settle_s
        try:
            # A copy can preserve the original's mtime, but not its ctime.
            newest = max(max(stat.st_mtime, stat.st_ctime) for stat in map(Path.stat, files))
            if (remaining_s := min(newest + settle_s - time.time(), settle_s)) > 0:
                time.sleep(remaining_s)
                _require_state(path, initial_state)
            key = (
                self.cache.compute_key(path, self.identity, self.scorer.tiling, mpp) if self.identity else ""
            )
            return SlideFile(path, mpp, self.cache.get_content_digest(path), key, initial_state)
        except OSError:
            raise SlideNotReadyError(_SLIDE_UNREADABLE) from None
        finally:
            _require_state(path, initial_state)


def _list_component_files(path: Path) -> list[Path]:
    try:
        return list_slide_files(path)
    except UnusableSlideError:  # a file is empty at the start of a copy
        return [path]


def _read_state(path: Path) -> tuple[list[Path], str]:
    """Return the files of the slide `path`, and the digest of their metadata."""
    try:
        files = _list_component_files(path)
        return files, digest_file_states(files)
    except OSError:
        raise SlideNotReadyError(SLIDE_MISSING) from None


def _require_state(path: Path, state: str) -> None:
    if _read_state(path)[1] != state:
        raise SlideNotReadyError(SLIDE_CHANGING)


@lru_cache(maxsize=8)
def _index_directory(directory: Path, _mtime_ns: int) -> dict[str, list[Path]]:
    paths_by_name: dict[str, list[Path]] = {}
    for path in directory.iterdir():
        paths_by_name.setdefault(_normalise_name(path.name), []).append(path)
    return paths_by_name


def _normalise_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
