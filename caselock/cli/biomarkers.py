"""Commands that measure PROACTING's biomarkers, without a workspace."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caselock.cli.output import add_json_option, print_result
from caselock.cli.paths import FILE, PATH
from caselock.reports.terminal import Line
from caselock.runtime.extras import require_extra

if TYPE_CHECKING:
    from caselock.schemas.biomarkers import Biomarkers, Definitions
    from caselock.tasks.biomarkers.files import MeasurementMethod

MPP = click.FloatRange(0.05, 20)
classes_option = click.option(
    "--classes", metavar="MAP", help='bcss, tiger, pairs such as "1=tumour,2=stroma", or a file of them.'
)
device_option = click.option("--device", default="auto", help="auto, cuda, cuda:N, mps or cpu.")


@click.command()
@click.argument("files", nargs=-1, type=FILE, metavar="MASK...")
@click.option("--mpp", type=MPP, help="The microns per pixel of MASK. A TIFF may state its own.")
@click.option("--force-mpp", is_flag=True, help="Use --mpp even if a TIFF states another.")
@classes_option
@click.option(
    "--mitoses", multiple=True, type=FILE, help="A table of x and y, or GeoJSON; one for each MASK."
)
@click.option("--mitoses-mpp", type=MPP, help="The microns per pixel of --mitoses, if not the mask's.")
@click.option("--all-tissue", is_flag=True, help="Also count tissue that touches no tumour.")
@click.option("--set", "changes", multiple=True, metavar="KEY=VALUE", help="A definition, as inflamed_um=60.")
@click.option("--overlay", type=PATH, metavar="DIR", help="Draw each MASK there, as PNG and GeoJSON.")
@click.option("--segmenter", type=PATH, metavar="WEIGHTS", help="Segment slides instead of reading masks.")
@click.option("--detector", type=PATH, metavar="WEIGHTS", help="Finds the mitoses on slides.")
@device_option
@click.option("--cases", type=FILE, help="In place of MASK: a table of case_id, slides, mpp and mitoses.")
@click.option(
    "--out", type=PATH, default="biomarkers.csv", show_default=True, help="The CSV file for --cases."
)
@click.option(
    "--block-px",
    type=click.IntRange(8, 16384),
    default=2048,
    help="The block size in memory. It changes no result.",
)
@add_json_option
def biomarkers(
    files: tuple[Path, ...],
    mpp: float | None,
    mitoses: tuple[Path, ...],
    overlay: Path | None,
    cases: Path | None,
    out: Path,
    **options: Any,
) -> None:
    """Measure cTILs, LTR, ITR and MTR on one case's masks, pooled by area.

    MASK is a PNG or TIFF image of class codes, or outlines as QuPath's GeoJSON or ASAP's XML. The
    default codes are 0 background, 1 tumour, 2 stroma, 3 lymphocytes, 4 necrosis, 5 fat and 6 rest.
    """
    if bool(files) == bool(cases) or (cases and (mitoses or overlay)):
        raise click.UsageError("Give one case's masks, or else --cases without --mitoses and --overlay.")
    if len({file.resolve() for file in files}) < len(files):
        raise click.UsageError("A MASK is given twice.")
    if mitoses and len(mitoses) != len(files):
        raise click.UsageError("Give --mitoses once for each MASK, in the same order.")
    if (mitoses or options["classes"]) if options["segmenter"] else options["detector"]:
        raise click.UsageError("--mitoses and --classes go with masks, and --detector with --segmenter.")
    require_extra("slides")
    method = _build_method(**options)
    if cases:
        _measure_cases(cases, out, method, mpp)
    else:
        _measure_case(files, mitoses, method, mpp, overlay)


def parse_settings(changes: Iterable[str]) -> dict[str, str]:
    """Parse the KEY=VALUE strings `changes` into a dictionary."""
    return {key.strip(): value.strip() for key, _, value in (change.partition("=") for change in changes)}


def _build_method(
    classes: str | None,
    force_mpp: bool,
    mitoses_mpp: float | None,
    all_tissue: bool,
    changes: tuple[str, ...],
    segmenter: Path | None,
    detector: Path | None,
    device: str,
    block_px: int,
) -> MeasurementMethod:
    from caselock.schemas.biomarkers import Definitions
    from caselock.tasks.biomarkers.class_maps import read_class_map
    from caselock.tasks.biomarkers.files import MeasurementMethod, Networks

    definitions = Definitions.from_user({"all_tissue": all_tissue, **parse_settings(changes)}, "--set")
    networks = Networks.load(segmenter, detector, device).require_biomarker_classes() if segmenter else None
    class_map = read_class_map(classes)
    return MeasurementMethod(
        definitions, class_map, networks, mitoses_mpp, block_px, progress=True, force_mpp=force_mpp
    )


def _measure_case(
    files: Sequence[Path],
    mitoses: Sequence[Path],
    method: MeasurementMethod,
    mpp: float | None,
    overlay: Path | None,
) -> None:
    from caselock.slides.biomarkers import pool
    from caselock.tasks.biomarkers.files import attribute_errors_to, draw_overlays, make_output_stems

    slides, slide_results, overlay_paths, meta = [], [], [], click.get_current_context().meta
    for index, (file, stem) in enumerate(zip(files, make_output_stems(files), strict=True)):
        with attribute_errors_to(file):
            measurement = method.measure_file(file, mpp, mitoses[index] if mitoses else None)
            meta["data_note"] = note = measurement.mask.data_note or meta.get("data_note")
            if overlay:
                slide = (file, mpp) if method.networks else None
                overlay_paths += draw_overlays(
                    overlay / f"{stem}.overlay", measurement, method.definitions, slide, [file.name, note]
                )
        slides.append(measurement.biomarkers)
        slide_results.append({"file": file, "mpp": measurement.mask.mpp, **dict(measurement.biomarkers)})
    case = pool(slides, method.definitions)
    print_result(
        {**dict(case), "slides": slide_results, "definitions": method.definitions, "overlays": overlay_paths},
        [
            *_describe_biomarkers(case, method.definitions),
            *(("Overlay", str(path)) for path in overlay_paths),
        ],
    )


def _measure_cases(table: Path, output_path: Path, method: MeasurementMethod, mpp: float | None) -> None:
    from caselock.tasks.biomarkers.case_table import measure_cases

    result, note = measure_cases(table, output_path, method, mpp)
    failed = result.drop_nulls("problem").select("case_id", "problem").rows()
    click.get_current_context().meta["data_note"] = note
    print_result(
        {"cases": result.to_dicts(), "out": output_path},
        [
            f"Measured {result.height - len(failed):,} of {result.height:,} cases into {output_path}. "
            f"With scant tumour: {result['scant_tumour'].sum():,}.",
            *(f"  {case}: {problem}" for case, problem in failed),
        ],
    )
    if failed:
        raise click.exceptions.Exit(1)


def _describe_biomarkers(case: Biomarkers, definitions: Definitions) -> Iterator[Line]:
    from caselock.schemas.biomarkers import BIOMARKERS, TITLES

    templates = {
        "ctils": "{:.1%} of the stroma and lymphocytes in the tumour bulk is lymphocytes",
        "ltr": "{:.1%} of the tumour and lymphocytes is lymphocytes",
        "itr": f"{{:.1%}} of the tumour is within {definitions.inflamed_um:g} um of lymphocytes",
        "mtr": "{:.2f} mitoses per mm2 of tumour",
    }
    for name in BIOMARKERS:
        reason = case.not_evaluable.get(name)
        yield (
            TITLES[name],
            f"not evaluable: {reason}" if reason else templates[name].format(getattr(case, name)),
        )
    scant = f", which is scant: under {definitions.scant_mm2:g} mm2" if case.scant_tumour else ""
    yield "Tumour", f"{case.tumour_mm2:.3f} mm2{scant}"
    others = ("stroma", "lymphocytes", "necrosis", "fat", "rest")
    yield "Other tissue", ", ".join(f"{name} {getattr(case, f'{name}_mm2'):.3f}" for name in others) + " mm2"
    excluded_text = f"; {case.excluded_cores:,} without tumour left out ({case.excluded_mm2:.3f} mm2)"
    yield "Cores", f"{case.cores:,} counted{excluded_text if case.excluded_cores else ''}"
    if case.caution:
        yield "Caution", case.caution
    if case.unused_objects:
        yield "Not used", f"{case.unused_objects:,} of the GeoJSON's objects, which have no class or no area"
    if case.mitoses is not None:
        excluded_mitoses_text = (
            f"{case.excluded_mitoses:,} lack {definitions.mitosis_tumour_um:g} um of tumour around them"
        )
        yield "Mitoses", f"{case.mitoses:,} counted; {excluded_mitoses_text}"
