"""Commands for the tissue segmenter and the mitosis detector."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caselock.cli.biomarkers import MPP, classes_option, device_option, parse_settings
from caselock.cli.output import add_json_option, print_result
from caselock.cli.paths import FILE, PATH
from caselock.cli.tables import add_table_options
from caselock.errors import CaselockError
from caselock.reports.terminal import Line
from caselock.runtime.extras import require_extra

if TYPE_CHECKING:
    from caselock.schemas.segmentation import DetectionScores, Role, SegmentationScores
    from caselock.tasks.biomarkers.network_training import NetworkEvaluation
    from caselock.tasks.ingestion.source import Source

_TABLE = "FILE has the columns image and annotation, and optionally mpp and patient_id. An annotation is {}."
_MPP = click.option("--mpp", type=MPP, help="Microns per pixel for rows without mpp. Overrides the image's.")
_OVERWRITE = click.option("--overwrite", is_flag=True, help="Replace the file at --out.")


@click.command()
@click.argument("files", nargs=-1, required=True, type=FILE, metavar="SLIDE...")
@click.option("--segmenter", "weights", required=True, type=PATH, metavar="WEIGHTS")
@click.option("--detector", "finder", type=PATH, metavar="WEIGHTS", help="Also find mitoses in the tumour.")
@click.option("-o", "--out", type=PATH, default="masks", show_default=True, metavar="DIR")
@click.option("--mpp", type=MPP, help="The slides' microns per pixel. Overrides their metadata.")
@device_option
@add_json_option
def segment(
    files: tuple[Path, ...], weights: Path, finder: Path | None, out: Path, mpp: float | None, device: str
) -> None:
    """Write each slide's tissue mask to DIR/NAME.mask.tif, and its mitoses to DIR/NAME.mitoses.csv.

    A slide that must go to review is listed with its reason, the others go on, and the exit code is 1.
    """
    require_extra("slides")
    from caselock.tasks.biomarkers.files import Networks
    from caselock.tasks.biomarkers.mask_export import export_masks

    results = list(export_masks(files, out, Networks.load(weights, finder, device), mpp))
    click.get_current_context().meta["data_note"] = next(
        filter(None, (result.data_note for result in results)), None
    )
    print_result(
        {"slides": results},
        [
            f"{result.slide.name} goes to review: {result.review_reason}"
            if result.review_reason
            else f"{result.slide.name}: {' and '.join(map(str, filter(None, [result.mask, result.mitoses])))}"
            for result in results
        ],
    )
    if any(result.review_reason for result in results):
        raise click.exceptions.Exit(1)


def _build_command_group(role: Role, summary: str, annotation: str, outputs: str) -> click.Group:
    group = click.Group(role, help=summary)
    out = click.option("-o", "--out", type=PATH, default=f"{role}.safetensors", show_default=True)

    def add_classes_option[Command: Callable[..., Any]](command: Command) -> Command:
        return classes_option(command) if role == "segmenter" else command

    @group.command(help=f"Train a {role}, and score it on held-out patients.\n\n{_TABLE.format(annotation)}")
    @out
    @_OVERWRITE
    @_MPP
    @add_classes_option
    @click.option("--steps", type=int, help="Default: 10,000.")
    @click.option("--encoder", metavar="NAME", help="A timm model. Default: resnet18, from ImageNet.")
    @click.option("--set", "changes", multiple=True, metavar="KEY=VALUE", help="A setting, as patch_px=128.")
    @click.option(
        "--held-out",
        type=click.FloatRange(0, 0.9),
        default=0.2,
        show_default=True,
        help="The fraction of patients to hold out.",
    )
    @device_option
    @add_table_options
    def train(source: Source, options: dict[str, Any]) -> None:
        require_extra("slides")
        from caselock.schemas.segmentation import DetectorTraining, SegmenterTraining

        overrides = {key: options[key] for key in ("steps", "encoder") if key in options}
        settings_type = SegmenterTraining if role == "segmenter" else DetectorTraining
        settings = settings_type.from_user(overrides | parse_settings(options.get("changes", ())), "options")
        _require_writable_output(options["out"], options["overwrite"])
        from caselock.tasks.biomarkers.class_maps import read_class_map
        from caselock.tasks.biomarkers.network_training import read_examples, train_network

        examples, class_map = (
            read_examples(source, options.get("mpp")),
            read_class_map(options.get("classes")),
        )
        evaluation = train_network(
            examples, settings, options["out"], class_map, options["held_out"], options["device"], True
        )
        _print_evaluation(evaluation, options["out"], {"settings": settings})

    @group.command(help=f"Score a {role} on annotated images.\n\n{_TABLE.format(annotation)}")
    @click.option("--weights", required=True, type=PATH)
    @_MPP
    @add_classes_option
    @device_option
    @add_table_options
    def evaluate(source: Source, options: dict[str, Any]) -> None:
        require_extra("slides")
        from caselock.slides.segmentation.network import Network
        from caselock.tasks.biomarkers.class_maps import read_class_map
        from caselock.tasks.biomarkers.network_training import evaluate_network, read_examples

        examples, class_map = (
            read_examples(source, options.get("mpp")),
            read_class_map(options.get("classes")),
        )
        network = Network.load(options["weights"], role, options["device"])
        _print_evaluation(evaluate_network(network, examples, class_map, True), options["weights"], {})

    @group.command("import")
    @click.argument("weights", type=click.Path(exists=True, path_type=Path))
    @click.option("--mpp", required=True, type=float, help="The resolution that it was trained at.")
    @click.option("--outputs", required=True, metavar="LIST", help=f'Each channel in order, as "{outputs}".')
    @click.option("--encoder", metavar="NAME", help="The encoder of a state_dict file, such as resnet34.")
    @click.option(
        "--architecture", metavar="NAME", help="The architecture of a state_dict file. Default: Unet."
    )
    @click.option(
        "--argument",
        multiple=True,
        metavar="KEY=JSON",
        help="A constructor argument, such as encoder_depth=4.",
    )
    @click.option("--mean", type=float, nargs=3, help="The mean of RGB from 0 to 1. Default: ImageNet's.")
    @click.option("--std", type=float, nargs=3, help="The standard deviation of RGB. Default: ImageNet's.")
    @click.option("--threshold", type=float, hidden=role == "segmenter", help="Default: 0.5.")
    @out
    @_OVERWRITE
    @add_json_option
    def import_network(
        weights: Path,
        outputs: str,
        encoder: str | None,
        argument: tuple[str, ...],
        out: Path,
        overwrite: bool,
        **card: Any,
    ) -> None:
        """Import the weights of a segmentation-models-pytorch network.

        WEIGHTS is a directory from its save_pretrained, or a safetensors file of its state_dict.
        """
        require_extra("slides")
        _require_writable_output(out, overwrite)
        from caselock.slides.segmentation.weight_import import import_weights

        arguments: dict[str, Any] = parse_settings(argument)
        for key, text in arguments.items():
            with suppress(ValueError):
                arguments[key] = json.loads(text)
        arguments |= {"encoder_name": encoder} if encoder else {}
        card_fields = {key: value for key, value in card.items() if value is not None}
        network = import_weights(weights, role, outputs.split(","), arguments=arguments, **card_fields)
        network.save(out)
        border_warning = (
            "Its receptive field exceeds the tile halo, so the output may differ at tile borders."
        )
        print_result(
            {"weights": out, "card": network.card},
            [f"Wrote {out}. Check it with `caselock slides {role} evaluate`."]
            + [border_warning] * (network.card.reach_px is None),
        )

    return group


segmenter = _build_command_group(
    "segmenter",
    "Train, score or import the tissue segmenter.",
    "a mask or GeoJSON outlines, and may leave any part of the image blank",
    "tumour,stroma,lymphocytes,rest",
)
detector = _build_command_group(
    "detector",
    "Train, score or import the mitosis detector.",
    "a table or GeoJSON of points, with every mitosis of the image and any hard negatives",
    "other,mitosis",
)


def _require_writable_output(output_path: Path, overwrite: bool) -> None:
    """Reject an existing `output_path` before training starts, because a lock may depend on it."""
    if output_path.is_dir() or (output_path.exists() and not overwrite):
        raise CaselockError(f"{output_path} exists.\nGive --out another file's name, or add --overwrite.")
    output_path.parent.mkdir(parents=True, exist_ok=True)


def _print_evaluation(evaluation: NetworkEvaluation, weights: Path, extra_fields: dict[str, Any]) -> None:
    from caselock.reports.formats import format_count
    from caselock.schemas.segmentation import SegmentationScores

    lines: list[Line] = []
    if evaluation.trained_images:
        lines.append(f"Trained on {format_count(evaluation.trained_images, 'image')}, and wrote {weights}.")
    if evaluation.unseen:
        lines.append(f"It saw no example of: {', '.join(evaluation.unseen)}.")
    if evaluation.left_out_images:
        lines.append(
            f"Left out {format_count(evaluation.left_out_images, 'image')} of patients that it was trained "
            "on."
        )
    if (scores := evaluation.scores) is None:
        lines.append("No image was new to it, so it has not been scored.")
    else:
        lines.append(f"On {format_count(scores.images, 'image')} that it was not trained on:")
        lines += (
            _format_confusion(scores)
            if isinstance(scores, SegmentationScores)
            else _format_detections(scores)
        )
    click.get_current_context().meta["data_note"] = evaluation.data_note
    print_result(
        {
            "weights": weights,
            **dict(scores or {}),
            **evaluation.model_dump(exclude={"scores"}),
            **extra_fields,
        },
        lines,
    )


def _format_confusion(scores: SegmentationScores) -> Iterator[Line]:
    from caselock.reports.formats import format_percent

    names = list(scores.confusion_mm2["tumour"])
    yield f"  {'Annotated':12}{'mm2':>8}{'Dice':>7}  " + "".join(f"{'as ' + name[:6]:>10}" for name in names)
    for name, row in scores.confusion_mm2.items():
        if area := sum(row.values()):
            fractions = "".join(f"{predicted_mm2 / area:10.1%}" for predicted_mm2 in row.values())
            yield f"  {name:12}{area:8.3f}{scores.dice[name]:7.3f}  {fractions}"
    yield f"  {format_percent(scores.accuracy)} of the annotated area is right."


def _format_detections(scores: DetectionScores) -> Iterator[Line]:
    from caselock.reports.formats import format_interval

    for label, proportion in (("Precision", scores.precision), ("Recall", scores.recall)):
        yield (
            label,
            f"{proportion.count:,} of {proportion.total:,}, {format_interval(proportion)}"
            if proportion
            else "not evaluable",
        )
    if scores.look_alikes:
        yield "Hard negatives", f"{scores.look_alikes_detected:,} of {scores.look_alikes:,} taken for mitoses"
