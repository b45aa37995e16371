"""Export of one h5 feature file for each slide, for other tools to read."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from caselock.errors import CaselockError, UnusableSlideError
from caselock.runtime.progress import create_progress_bar
from caselock.runtime.step_logging import log_step
from caselock.schemas.slides import DEFAULT_TILE_PX, Tiling
from caselock.slides.cache import FeatureCache
from caselock.slides.embedding import embed_slide
from caselock.slides.encoders import Encoder
from caselock.slides.formats.detection import get_slide_name
from caselock.slides.formats.features import compute_scored_fraction, read_attribute, write_features


@dataclass(frozen=True)
class ExportResult:
    """One slide's feature file and tile count, or else its `review_reason`."""

    slide: Path
    features: Path | None = None
    tiles: int | None = None
    review_reason: str | None = None
    data_note: str | None = None
    caution: str | None = None
    scored_fraction: float | None = None


@log_step("export slide features", count_name="slides")
def export_slides(
    slides: Sequence[Path],
    output_directory: Path,
    encoder: Encoder,
    tiling: Tiling,
    mpp: float | None,
    cache: FeatureCache,
    overwrite: bool = False,
) -> list[ExportResult]:
    """Embed each slide and write `output_directory/NAME.h5`. An unusable slide does not stop the others.

    Args:
        slides: The slide files.
        output_directory: Created if missing.
        encoder: The result of `load_encoder`.
        tiling: The tile grid and quality limits.
        mpp: The resolution of every scan in um/px, overriding the files'.
        cache: Used to resume and to skip finished slides.
        overwrite: Whether to replace a file made from another slide, encoder or tiling.

    Raises:
        CaselockError: If two slides have the same name, or a file would be replaced without `overwrite`.
    """
    is_size_explicit = "tile_px" in tiling.model_fields_set
    tiling = tiling.apply_default_size(encoder.tile_px)
    attributes = dict(encoder.identity) | dict(tiling)
    attributes["has_preset_size"] = int(not is_size_explicit and tiling.tile_px != DEFAULT_TILE_PX)
    targets = {slide: output_directory / f"{get_slide_name(slide)}.h5" for slide in slides}
    if repeated := [target for target, count in Counter(targets.values()).items() if count > 1]:
        raise CaselockError(f"Two slides would be written to {repeated[0]}. Give each its own --out.")
    for slide, target in targets.items():
        with suppress(UnusableSlideError):
            is_protected = target.exists() and not overwrite
            if is_protected and read_attribute(target, "key") != cache.compute_key(
                slide, encoder.identity, tiling, mpp
            ):
                raise CaselockError(
                    f"{target} holds the features of another slide, encoder or tiling.\n"
                    "Choose another --out, or add --overwrite."
                )

    def export_slide(slide: Path, next_path: Path | None) -> ExportResult:
        next_slide = (next_path, mpp) if next_path else None
        try:
            features = embed_slide(slide, encoder, tiling, mpp, cache, True, next_slide)
            key = cache.compute_key(slide, encoder.identity, tiling, mpp)
        except UnusableSlideError as error:
            return ExportResult(slide, review_reason=str(error))
        write_features(targets[slide], features, key=key, **attributes)
        return ExportResult(
            slide,
            targets[slide],
            len(features.values),
            None,
            features.data_note,
            features.caution,
            compute_scored_fraction([features]),
        )

    output_directory.mkdir(parents=True, exist_ok=True)
    results = []
    with create_progress_bar("slides", len(targets)) as bar:
        for slide, next_path in zip_longest(targets, list(targets)[1:]):
            results.append(export_slide(slide, next_path))
            bar.update()
    return results
