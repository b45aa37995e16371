"""A slide's tile features, and the feature files of caselock, TRIDENT, CLAM and STAMP."""

import math
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from caselock.errors import UnusableSlideError
from caselock.runtime.atomic_files import atomic_write
from caselock.schemas.slides import FeatureOrigin
from caselock.slides.formats.tensor_files import read_tensor

SUFFIXES = (".h5", ".hdf5", ".pt")
MAX_VALUES = 1_000_000_000
_MAX_COORDINATE_PX = 2**31
_STORED_FIELDS = (
    *("encoder", "data_note", "caution", "caution_version", "quality_version"),
    *("scored_mm2", "unread_mm2"),
)
_MPP_AT_1X = 10


@dataclass(frozen=True)
class Features:
    """One row of `values` for each tile.

    `coords` holds each tile's top left x and y. It and `tile_size_level0` are in level-0 pixels.
    """

    values: NDArray[np.float32]
    coords: NDArray[np.int64] | None = None
    tile_size_level0: int | None = None
    encoder: str | None = None
    data_note: str | None = None
    caution: str | None = None
    """Why the case must go to review, whatever its score."""
    caution_version: int = 1
    """The first version of the quality checks that gives this `caution`."""
    quality_version: int = 1
    """The version of the quality checks that the slide went through."""
    scored_mm2: float | None = None
    """The area of the tissue in tiles that are in focus. Other tools do not state it."""
    unread_mm2: float | None = None
    """The area of the tissue that is blurred, under ink or outside the tiles."""
    origin: FeatureOrigin = field(default_factory=FeatureOrigin)
    """What the file that these were read from states about their encoder and scale."""
    has_preset_size: bool = False
    """Whether that file's tile size is an encoder's own default, which caselock 0.1 did not apply."""


def compute_scored_fraction(slides: Sequence[Features]) -> float | None:
    """Return the fraction of all the tissue of `slides` that was read, or None if one does not state it."""
    if not all(slide.scored_mm2 or slide.unread_mm2 for slide in slides):
        return None
    scored_mm2 = sum(slide.scored_mm2 or 0 for slide in slides)
    return round(scored_mm2 / (scored_mm2 + sum(slide.unread_mm2 or 0 for slide in slides)), 4)


def read_features(path: Path | str, mpp: float | None = None) -> Features:
    """Read an h5 or `.pt` feature file, without unpickling anything.

    Args:
        path: The file.
        mpp: The slide's um/px. STAMP gives positions in micrometres, which are dropped without it.

    Raises:
        UnusableSlideError: If the file is missing, damaged, empty or too large, or a value is not finite.
    """
    path = Path(path)
    if not path.is_file():
        raise UnusableSlideError("the feature file is missing")
    try:
        if h5py.is_hdf5(path):
            with h5py.File(path, locking=False, rdcc_nbytes=0) as file:  # each chunk is read only once
                features = _read_h5_features(file, mpp)
        elif zipfile.is_zipfile(path):
            features = Features(_convert_values(read_tensor(path, MAX_VALUES)))
        else:
            raise UnusableSlideError("the feature file is truncated, or is neither HDF5 nor a saved tensor")
    except (UnusableSlideError, MemoryError):
        raise
    except Exception:  # parsers fail in many ways on damaged files, and their messages name the file
        raise UnusableSlideError("the feature file is damaged or truncated") from None
    if features.coords is not None and features.coords.shape != (len(features.values), 2):
        raise UnusableSlideError("the feature file does not have one position for each tile")
    require_finite(features.values)
    return features


def write_features(path: Path | str, features: Features, **attributes: str | float) -> None:
    """Write `features` to `path` atomically, with checksums, in the layout of TRIDENT and CLAM.

    `attributes` are added to the `features` dataset.
    """
    with atomic_write(Path(path)) as temporary_path, h5py.File(temporary_path, "w", locking=False) as file:
        tile_count, width = features.values.shape
        values = file.create_dataset(
            "features", data=features.values, chunks=(min(tile_count, 64), width), fletcher32=True
        )
        metadata = {name: getattr(features, name) for name in _STORED_FIELDS} | attributes
        values.attrs.update({key: value for key, value in metadata.items() if value is not None})
        if features.coords is not None:
            coords = file.create_dataset("coords", data=features.coords, fletcher32=True)
            if features.tile_size_level0:
                coords.attrs["patch_size_level0"] = features.tile_size_level0


def read_attribute(path: Path, attribute: str) -> str | None:
    """Return `attribute` of the `features` dataset in `path`, or None if it cannot be read."""
    with suppress(OSError, KeyError), h5py.File(path, locking=False) as file:
        return _decode_text(file["features"].attrs[attribute])
    return None


def read_origin(path: Path) -> FeatureOrigin:
    """Return what the feature file `path` states, without reading its values. It never raises."""
    with suppress(Exception), h5py.File(path, locking=False) as file:
        return _parse_origin(_read_metadata(file, _open_datasets(file)))
    return FeatureOrigin()


def require_finite(values: NDArray[np.float32]) -> None:
    """Raise `UnusableSlideError` if `values` holds a NaN or an infinity."""
    if not (np.isfinite(values.min()) and np.isfinite(values.max())):
        raise UnusableSlideError("a tile has a non-finite feature")


def _open_datasets(file: Any) -> dict[str, Any]:
    names = ("feats", "features", "coords")
    return {name: _get_checked_dataset(file, name) for name in names if file.id.links.exists(name.encode())}


def _read_metadata(file: Any, datasets: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the attributes of `file` and its `datasets`. R and MATLAB write a scalar as an array of one."""
    return {
        name: value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        for node in (file, *datasets.values())
        for name, value in node.attrs.items()
    }


def _parse_origin(metadata: Mapping[str, Any]) -> FeatureOrigin:
    def get_number(*names: str) -> float | None:
        for name in names:
            with suppress(ValueError):
                if 0 < (number := float((_decode_text(metadata.get(name)) or "").rstrip("xX"))) < np.inf:
                    return number
        return None

    tile_px = get_number("tile_px", "tile_size_px", "patch_size")  # caselock, STAMP, TRIDENT and CLAM
    tile_um = get_number(
        "tile_size_um", *(["tile_size"] if _decode_text(metadata.get("unit")) == "um" else [])
    )
    scan_magnification, size_level0 = get_number("level0_magnification"), get_number("patch_size_level0")
    mpp = get_number("mpp") if "tile_px" in metadata else None  # another tool's may be the scan's
    if magnification := get_number("target_magnification"):
        mpp = _MPP_AT_1X / magnification
    if scan_magnification and size_level0 and not mpp:
        tile_um = size_level0 * _MPP_AT_1X / scan_magnification
    if tile_px and tile_um and not mpp:
        mpp = tile_um / tile_px
    return FeatureOrigin(
        encoder=_decode_text(metadata.get("encoder", metadata.get("extractor"))) or None,
        digest=_decode_text(metadata.get("digest")),
        mpp=mpp,
        tile_px=round(tile_px) if tile_px else None,
        tile_um=tile_um or (mpp * tile_px if mpp and tile_px else None),
        level=int(metadata["patch_level"]) if "patch_level" in metadata and not mpp else None,
    )


def _read_h5_features(file: Any, mpp: float | None) -> Features:
    datasets = _open_datasets(file)
    name = next((name for name in ("features", "feats") if name in datasets), None)
    if name is None:
        raise UnusableSlideError("the feature file has no dataset called features or feats")
    values, coords_dataset = datasets[name], datasets.get("coords")
    metadata = _read_metadata(file, datasets)
    origin = _parse_origin(metadata)
    coords, size = (
        None if coords_dataset is None else _drop_batch_axis(coords_dataset[()]),
        metadata.get("patch_size_level0"),
    )
    if name == "feats":
        size_um = metadata.get(
            "tile_size_um", metadata.get("tile_size") if metadata.get("unit") == "um" else None
        )
        coords, size = (
            (coords / mpp, size_um / mpp) if mpp and size_um and coords is not None else (None, None)
        )
    if (coords is not None and not (np.abs(coords) <= _MAX_COORDINATE_PX).all()) or not 0 <= (
        size or 0
    ) <= _MAX_COORDINATE_PX:
        raise UnusableSlideError("the feature file's tile positions or size lie on no slide")
    return Features(
        values=_convert_values(values[()]),
        coords=None if coords is None else np.rint(coords).astype(np.int64),
        tile_size_level0=round(size) if size else None,
        encoder=origin.encoder,
        data_note=_decode_text(metadata.get("data_note")),
        caution=_decode_text(metadata.get("caution")),
        caution_version=int(metadata.get("caution_version", 1)),
        quality_version=int(metadata.get("quality_version", 1)),
        scored_mm2=float(metadata["scored_mm2"]) if "scored_mm2" in metadata else None,
        unread_mm2=float(metadata["unread_mm2"]) if "unread_mm2" in metadata else None,
        origin=origin,
        has_preset_size=bool(metadata.get("has_preset_size")),
    )


def _get_checked_dataset(file: Any, name: str) -> Any:
    is_hard_link = file.id.links.get_info(name.encode()).type == h5py.h5l.TYPE_HARD
    if not is_hard_link or (dataset := file[name]).external or dataset.is_virtual:
        raise UnusableSlideError("the feature file refers to other files")
    if dataset.size > MAX_VALUES:
        raise UnusableSlideError(f"the feature file is over the limit of {MAX_VALUES:,} values")
    if chunks := dataset.chunks:
        chunk_count = math.prod(-(-side // chunk) for side, chunk in zip(dataset.shape, chunks, strict=True))
        if dataset.id.get_num_chunks() < chunk_count:
            raise UnusableSlideError("the feature file has rows that were never written")
    return dataset


def _convert_values(stored: NDArray[Any]) -> NDArray[np.float32]:
    if not stored.size:
        raise UnusableSlideError("the feature file has no tiles")
    stored = _drop_batch_axis(stored)
    if stored.ndim != 2 or stored.dtype.kind != "f":
        raise UnusableSlideError("the feature file does not hold a row of numbers for each tile")
    with np.errstate(over="ignore"):
        return np.require(stored, np.float32, ["C", "W"])


def _drop_batch_axis(stored: NDArray[Any]) -> NDArray[Any]:
    return stored[0] if stored.ndim == 3 and len(stored) == 1 else stored


def _decode_text(value: object) -> str | None:
    return None if value is None else value.decode() if isinstance(value, bytes) else str(value)
