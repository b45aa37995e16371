"""Commands that adapt an encoder and compare encoders."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caselock.cli.output import add_json_option, open_study, print_api_result, print_result
from caselock.cli.paths import DIRECTORY, NEW_FILE
from caselock.cli.slides import SLIDE, add_tiling_options, build_tiling, drop_unset_options
from caselock.errors import CaselockError
from caselock.runtime.extras import require_extra

if TYPE_CHECKING:
    from caselock.schemas.adapt import OnProgress, Progress

_OPTIONS: dict[str, tuple[Any, str]] = {
    "--tiles-per-slide": (int, "The maximum number sampled from a slide. Default: 3000."),
    "--rank": (int, "The LoRA rank. Default: 8."),
    "--alpha": (float, "The LoRA scaling factor. Default: 16."),
    "--targets": (click.Choice(["query-value", "qkv-proj"]), "The layers to adapt. Default: query-value."),
    "--epochs": (float, "Default: 3."),
    "--steps": (int, "The number of training steps. Overrides --epochs."),
    "--batch": (int, "Tiles a step, over all processes. Default: 384."),
    "--learning-rate": (float, "The peak learning rate. Default: 0.0005."),
    "--weight-decay": (float, "Default: 0.04."),
    "--momentum": (float, "The momentum of the teacher's moving average. Default: 0.9995."),
    "--local-views": (int, "Default: 8."),
    "--prototypes": (int, "The head's outputs. Default: 65536."),
    "--head-width": (int, "Default: 2048."),
    "--keep": (click.Choice(["auto", "teacher", "student"]), "Default: the teacher, after a long run."),
    "--precision": (click.Choice(["auto", "float32", "bfloat16", "float16"]), "Default: float16 on CUDA."),
    "--seed": (int, "Default: 0."),
    "--device": (str, "auto, cuda, cuda:N, mps or cpu."),
    "--processes": (int, "The number of processes to start, one for each GPU."),
    "--micro-batch": (int, "Tiles in memory at a time. Default: 32 on CUDA, or else 8."),
    "--recompute/--no-recompute": (bool, "Gradient checkpointing. Default: on a GPU."),
    "--save-every-s": (float, "The seconds between checkpoints. Default: 120."),
}


def _add_training_options[Command: Callable[..., Any]](command: Command) -> Command:
    for name, (kind, text) in reversed(_OPTIONS.items()):
        command = click.option(name, type=kind, default=None, help=text)(command)
    return command


@click.command()
@click.argument("files", nargs=-1, type=SLIDE)
@click.option(
    "-o",
    "--out",
    type=NEW_FILE,
    help="Default: adapter.safetensors, in a workspace's models/adapters or else here.",
)
@click.option("--encoder", "name", help="A preset, hub repository or directory. Default: the workspace's.")
@click.option("--folder", "encoder_directory", help="Where a preset's files are, if not on the hub.")
@click.option("--restart", is_flag=True, help="Discard an unfinished run instead of resuming it.")
@_add_training_options
@add_tiling_options
@add_json_option
def adapt(
    files: tuple[Path, ...],
    out: Path | None,
    name: str | None,
    encoder_directory: str | None,
    restart: bool,
    mpp: float | None,
    tile_mpp: float | None,
    tile_px: int | None,
    **options: Any,
) -> None:
    """Adapt an encoder to FILES, or to the workspace's training cohort, by LoRA with DINO.

    In a workspace, slides of calibration, external and prospective patients are always left out. Run the same
    command again after a kill, and it resumes. If training collapses, it stops and the exit code is 1.
    """
    require_extra("adapt")
    from caselock.reports.adaptation import draw_loss_curve, format_headline, format_next_step, list_facts
    from caselock.schemas.adapt import AdaptSettings, Resources
    from caselock.schemas.slides import EncoderSettings
    from caselock.tasks.adaptation.adapt import (
        adapt_in_study,
        get_slide_scorers,
        resolve_encoder,
        write_adaptation_report,
    )

    context, options = click.get_current_context(), drop_unset_options(**options)
    has_workspace_option = (
        context.find_root().get_parameter_source("workspace") is click.core.ParameterSource.COMMANDLINE
    )
    in_workspace = has_workspace_option or (context.obj / "caselock.toml").is_file()
    if not (files or in_workspace):
        raise CaselockError("There is nothing to adapt to.\nName slide files, or a workspace with -w DIR.")
    if mpp and not files:
        raise CaselockError("--mpp is for FILES.\nA case gives its own in the mpp column.")
    study = replace(open_study(), progress=True) if in_workspace else None
    resource_options = {key: options.pop(key) for key in Resources.model_fields if key in options}
    device = {"device": study.settings.compute.device} if study else {}
    resources = Resources.from_user(device | resource_options, "options")
    settings = AdaptSettings.from_user(options, "options")
    encoder = (
        EncoderSettings.from_name(name, Path.cwd(), encoder_directory) if name or encoder_directory else None
    )
    if study and name and not encoder_directory:
        encoder = resolve_encoder(study, name)
    elif study and encoder_directory and not name:
        configured_name = next(iter(get_slide_scorers(study).values())).encoder.name
        encoder = EncoderSettings.from_name(configured_name, Path.cwd(), encoder_directory)
    scanned = [(file, mpp) for file in files]

    with _show_training_progress() as on_progress:
        if study:
            configured_tiling = next(iter(get_slide_scorers(study).values())).tiling
            tiling = build_tiling(tile_mpp, tile_px, configured_tiling)
            adaptation = adapt_in_study(
                study,
                settings,
                resources,
                encoder=encoder,
                tiling=tiling,
                files=scanned,
                out=out,
                restart=restart,
                on_progress=on_progress,
            )
        else:
            from caselock.slides.adapt.run import adapt_encoder

            out, tiling = out or Path("adapter.safetensors"), build_tiling(tile_mpp, tile_px)
            standalone_result = adapt_encoder(
                scanned,
                encoder or EncoderSettings(),
                out,
                settings,
                tiling,
                resources,
                restart=restart,
                progress=True,
                on_progress=on_progress,
            )
            adaptation = (
                (standalone_result, write_adaptation_report(standalone_result, out.parent))
                if standalone_result
                else None
            )
    if adaptation is None:  # under torchrun, only rank 0 prints the result
        return
    result, page = adaptation
    context.meta["data_note"] = result.data_note
    curve = [f"    {row}" for row in draw_loss_curve(result.progress)]
    print_result(
        {**dict(result), "report": page},
        [
            format_headline(result),
            *curve,
            *list_facts(result),
            ("Report", str(page)),
            format_next_step(result),
        ],
    )
    if result.progress.collapse:
        raise click.exceptions.Exit(1)


@contextmanager
def _show_training_progress() -> Iterator[OnProgress]:
    """Yield a progress callback whose bar starts at the first step, for a correct estimate on resume."""
    from caselock.reports.adaptation import draw_loss_curve
    from caselock.runtime.progress import create_progress_bar

    bar = None

    def update_bar(progress: Progress) -> None:
        nonlocal bar
        if bar is None:
            bar = stack.enter_context(create_progress_bar("steps", progress.steps, progress.step))
        if progress.checks:
            curve = "".join(draw_loss_curve(progress, width=16, height=1))
            bar.set_postfix_str(f"loss {progress.checks[-1].loss:.3f} {curve}", refresh=False)
        bar.update(progress.step - bar.n)

    with ExitStack() as stack:
        yield update_bar


@click.command()
@click.argument("encoders", nargs=-1, required=True)
@click.option("--endpoint", multiple=True, metavar="NAME", help="Default: all that read slides.")
@click.option(
    "--cohort",
    multiple=True,
    type=click.Choice(["training", "calibration", "external"]),
    help="The cohort to evaluate on. Default: training, or calibration if an encoder is an adapter.",
)
@click.option("--figures", type=DIRECTORY, metavar="DIR", help="Write each figure as SVG.")
@add_json_option
def compare(
    encoders: tuple[str, ...], endpoint: tuple[str, ...], cohort: tuple[str, ...], figures: Path | None
) -> None:
    """Compare encoders over the workspace's endpoints, with identical splits and training.

    Each is a preset, hub repository, directory or adapter. One adapter alone is compared with its base.
    """
    study = open_study(progress=True)
    print_api_result(study.compare_encoders(encoders, endpoint=endpoint, cohort=cohort, figures=figures))
