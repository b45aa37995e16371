"""Commands on slide files, without a workspace."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caselock.cli.output import add_json_option, print_progress, print_result
from caselock.cli.paths import DIRECTORY, NEW_FILE
from caselock.errors import CaselockError
from caselock.reports.terminal import Line
from caselock.runtime.extras import require_extra

if TYPE_CHECKING:
    from caselock.schemas.slides import Tiling
    from caselock.slides.inference.export import ExportResult
    from caselock.slides.preprocessing.inspection import Inspection


SLIDE = click.Path(exists=True, path_type=Path)  # a DICOM slide may be a directory


def add_tiling_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add --tile-px, --tile-mpp and --mpp to `command`."""
    for option in (
        click.option("--tile-px", type=int, help="A tile's side in pixels. Default: the preset's, or 256."),
        click.option("--tile-mpp", type=float, help="The tiles' microns per pixel. Default: 0.5."),
        click.option(
            "--mpp",
            type=click.FloatRange(0.05, 20),
            help="The scan's microns per pixel, overriding the file's.",
        ),
    ):
        command = option(command)
    return command


def drop_unset_options(**values: Any) -> dict[str, Any]:
    """Return the `values` that are not None."""
    return {key: value for key, value in values.items() if value is not None}


def build_tiling(tile_mpp: float | None, tile_px: int | None, defaults: Tiling | None = None) -> Tiling:
    """Apply the options `tile_mpp` and `tile_px` to `defaults`, or to the default tiling.

    Raises:
        CaselockError: If a value is out of range.
    """
    from caselock.schemas.slides import Tiling

    configured = {name: getattr(defaults, name) for name in defaults.model_fields_set} if defaults else {}
    return Tiling.from_user(
        configured | drop_unset_options(mpp=tile_mpp, tile_px=tile_px), "options", "tiles"
    )


@click.group()
def slides() -> None:
    """Inspect and embed slide files."""


@slides.command()
@click.argument("file", type=SLIDE)
@click.option("--thumbnail", type=NEW_FILE, help="Default: NAME.tissue.png.")
@add_tiling_options
@add_json_option
def info(
    file: Path, thumbnail: Path | None, mpp: float | None, tile_mpp: float | None, tile_px: int | None
) -> None:
    """Show a slide's format, resolution and quality verdict, and draw its tissue mask."""
    require_extra("slides")
    from caselock.runtime.isolation import ReaderFailedError, call_isolated
    from caselock.slides.formats.detection import get_slide_name
    from caselock.slides.preprocessing.inspection import Inspection, inspect_slide

    thumbnail = thumbnail or Path(f"{get_slide_name(file)}.tissue.png")
    if thumbnail.suffix.lower() != ".png":
        raise CaselockError(f"--thumbnail is {thumbnail.name}, but must be a PNG.\nEnd its name with .png.")
    try:
        inspection = call_isolated(inspect_slide, file, build_tiling(tile_mpp, tile_px), mpp)
    except ReaderFailedError as error:
        inspection = Inspection(review_reason=str(error))
    thumbnail_path = None if inspection.picture is None else thumbnail
    if thumbnail_path:
        thumbnail_path.parent.mkdir(parents=True, exist_ok=True)
        inspection.save_picture(thumbnail_path)
    click.get_current_context().meta["data_note"] = inspection.info and inspection.info.data_note
    measurements = {key: value for key, value in vars(inspection).items() if key not in ("info", "picture")}
    print_result(
        {
            "usable": not inspection.review_reason,
            **dict(inspection.info or {}),
            **measurements,
            "thumbnail": thumbnail_path,
        },
        [
            file.name,
            *_describe_inspection(inspection),
            *([("Thumbnail", str(thumbnail_path))] if thumbnail_path else []),
        ],
    )
    if inspection.info is None:
        raise click.exceptions.Exit(1)


def _describe_inspection(inspection: Inspection) -> Iterator[Line]:
    if info := inspection.info:
        yield "Format", info.format + (", through OpenSlide" if info.reader == "openslide" else "")
        yield "Size", f"{info.width:,} x {info.height:,} px"
        yield "Downsamples", ", ".join(f"{level.downsample:.4g}" for level in info.levels)
        yield "Resolution", f"{info.mpp:.4g} um/px, from {info.mpp_source}" if info.mpp else "not known"
    if inspection.tiles is not None:
        yield "Tissue", f"{inspection.tissue_mm2:.2f} mm2, and {inspection.ink_mm2:.2f} mm2 of ink left out"
        yield "Tiles", f"{inspection.tiles:,}, each {inspection.tile_size_level0} px of the scan a side"
    if inspection.scored_fraction is not None:
        yield "Scored", f"{inspection.scored_fraction:.1%} of the tissue"
    if inspection.review_reason:
        yield "Verdict", f"goes to review: {inspection.review_reason}"
    else:
        yield (
            "Verdict",
            f"usable, but its case goes to review: {inspection.caution}" if inspection.caution else "usable",
        )


@slides.command()
@click.argument("files", nargs=-1, required=True, type=SLIDE)
@click.option(
    "-o", "--out", type=DIRECTORY, default="features", show_default=True, help="Where to write the h5 files."
)
@click.option(
    "--encoder", "name", help="A preset, timm model, repository, directory or adapter. Default: midnight."
)
@click.option("--folder", "model_directory", help="Where a preset's files are, if not on the hub.")
@click.option("--digest", help="Refuse an encoder that has another digest.")
@click.option("--precision", type=click.Choice(["auto", "float32", "bfloat16", "float16", "int8"]))
@click.option("--device", default="auto", show_default=True, help="auto, cuda, cuda:N, mps or cpu.")
@click.option(
    "--cache",
    type=DIRECTORY,
    help="The feature cache, used to resume and to skip finished slides. Default: OUT/.cache.",
)
@click.option("--overwrite", is_flag=True, help="Replace h5 files of another slide, encoder or tiling.")
@add_tiling_options
@add_json_option
def embed(
    files: tuple[Path, ...],
    out: Path,
    name: str | None,
    model_directory: str | None,
    digest: str | None,
    precision: str | None,
    device: str,
    cache: Path | None,
    overwrite: bool,
    mpp: float | None,
    tile_mpp: float | None,
    tile_px: int | None,
) -> None:
    """Write each slide's tile features to OUT/NAME.h5.

    A slide that must go to review is listed with its reason, the others go on, and the exit code is 1.
    """
    require_extra("slides")
    tiling = build_tiling(tile_mpp, tile_px)
    from caselock.schemas.slides import EncoderSettings
    from caselock.slides.cache import FeatureCache
    from caselock.slides.encoders import load_encoder
    from caselock.slides.inference.export import export_slides

    settings = EncoderSettings.from_name(name, Path(), model_directory).model_copy(
        update=drop_unset_options(precision=precision)
    )
    encoder = load_encoder(settings, device, digest)
    print_progress(f"{encoder.name} (licence: {encoder.licence}) on {encoder.device} in {encoder.precision}")
    results = export_slides(
        files, out, encoder, tiling, mpp, FeatureCache(cache or out / ".cache"), overwrite
    )
    encoder_metadata = {
        key: getattr(encoder, key) for key in ("name", "licence", "width", "digest", "precision")
    }
    print_result(
        {
            "encoder": encoder_metadata,
            "device": str(encoder.device),
            "tiling": tiling.apply_default_size(encoder.tile_px),
            "slides": results,
        },
        [
            f"{encoder.name}: {encoder.width:,} features a tile, digest {encoder.digest}",
            *map(_describe_export, results),
        ],
    )
    if any(result.review_reason for result in results):
        raise click.exceptions.Exit(1)


def _describe_export(result: ExportResult) -> str:
    if result.review_reason:
        return f"  {result.slide.name} goes to review: {result.review_reason}"
    note = f" [{result.data_note}]" if result.data_note else ""
    caution = f". Its case goes to review: {result.caution}" if result.caution else ""
    return f"  {result.slide.name}: {result.tiles:,} tiles in {result.features}{note}{caution}"


@slides.command()
@add_json_option
def encoders() -> None:
    """List the encoder presets and their licences."""
    from caselock.slides.inference.presets import DEFAULT_PRESET, PRESETS

    print_result(
        {"default": DEFAULT_PRESET, "presets": PRESETS},
        [(name, f"{preset.repository}. {preset.licence}.") for name, preset in PRESETS.items()]
        + [f"The default is {DEFAULT_PRESET}."],
    )
