"""The `caselock` command: argument parsing and printing only.

Commands import what they need when they run, so that `--help` stays instant.
"""

import atexit
import gc
import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from caselock.cli import (
    adapt,
    analyze,
    biomarkers,
    control,
    discover,
    erasure,
    hl7,
    intake,
    laboratory,
    ledger,
    locking,
    omics,
    operate,
    reader_sessions,
    readers,
    reads,
    release,
    reports,
    response,
    saved_models,
    segmentation,
    slides,
    therapy,
    web,
    workspace,
)
from caselock.cli.output import add_json_option
from caselock.errors import CaselockError
from caselock.runtime.garbage_collection import skip_final_collection

_OWN_PROCESS = object()
"""Marks the command line of this process, as opposed to one that a program or a worker invokes."""


class _Caselock(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for argument in args:
            if (printable := click.format_filename(argument)) != argument and not Path(argument).exists():
                ctx.fail(f'"{printable}" is not UTF-8 text. Set the terminal to UTF-8, and type it again.')
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CaselockError as error:
            click.echo(str(error), err=True)
            ctx.exit(error.exit_code)
        except BrokenPipeError:
            raise
        except OSError as error:
            click.echo(
                f"{error.filename or 'A file'} could not be used: {error.strerror or error}.", err=True
            )
            ctx.exit(1)


@click.group(
    cls=_Caselock, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.option(
    "-w",
    "--workspace",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    metavar="DIR",
    help="The workspace. Default: the current directory.",
)
@add_json_option
@click.version_option(package_name="caselock")
@click.pass_context
def caselock(context: click.Context, workspace: Path) -> None:
    """Lock a model with its thresholds, decide consecutive cases, and report how it does.

    New here? Run `caselock demo`.
    """
    context.meta["is_own_process"] = context.obj is _OWN_PROCESS
    context.obj = workspace


for command in (
    workspace.demo,
    workspace.init,
    intake.ingest,
    locking.train,
    locking.lock,
    locking.score,
    operate.run,
    operate.serve,
    operate.deploy,
    operate.systemd,
    control.status,
    release.mode,
    release.release,
    release.retire,
    release.suspend,
    release.resume,
    release.admit,
    control.withdraw,
    control.dismiss,
    intake.dismiss_outcomes,
    reports.report,
    ledger.export,
    ledger.history,
    ledger.verify,
    control.recover,
    control.confirm_clock,
    workspace.backup,
    workspace.restore,
    analyze.analyze,
    readers.readers,
    slides.slides,
    omics.omics,
    therapy.therapy,
):
    caselock.add_command(command)
for group, command in (
    (omics.omics, discover.discover),
    (omics.omics, response.evaluate),
    (analyze.analyze, reads.analyze_readers),
    (analyze.analyze, reads.analyze_agreement),
    (intake.ingest, reads.ingest_reads),
    (reports.report, reads.report_readers),
    (ledger.export, reads.export_reads),
    (reports.report, therapy.board),
    (reports.report, release.shadow),
    (slides.slides, biomarkers.biomarkers),
    (slides.slides, segmentation.segment),
    (slides.slides, segmentation.segmenter),
    (slides.slides, segmentation.detector),
    (slides.slides, adapt.adapt),
    (slides.slides, adapt.compare),
):
    group.add_command(command)
for module in (intake, web, reader_sessions, hl7, laboratory, erasure, saved_models):
    module.register_commands(caselock)


def _store_verbose_flag(context: click.Context, _: click.Parameter, is_set: bool) -> None:
    context.meta["verbose"] = is_set or context.meta.get("verbose", False)


_VERBOSE_OPTION = click.Option(
    ["-v", "--verbose"],
    is_flag=True,
    expose_value=False,
    callback=_store_verbose_flag,
    help="Log each step on standard error.",
)


def _wrap_with_logging(callback: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(callback)
    def run_command(*args: Any, **kwargs: Any) -> Any:
        from caselock.runtime.log_handlers import log_to_console

        with log_to_console(click.get_current_context().meta.get("verbose", False)):
            return callback(*args, **kwargs)

    return run_command


def _add_logging(command: click.Command) -> None:
    """Give `command` and its subcommands `--verbose`, and a log handler for the time that they run."""
    command.params.append(_VERBOSE_OPTION)
    if command.callback and (not isinstance(command, click.Group) or command.invoke_without_command):
        command.callback = _wrap_with_logging(command.callback)
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            _add_logging(subcommand)


_add_logging(caselock)


def tune_garbage_collector() -> None:
    """Collect less often: collection during the large imports and at exit is a fifth of a short command."""
    gc.set_threshold(100_000)
    atexit.register(skip_final_collection)


def main() -> None:
    """Run the `caselock` command."""
    tune_garbage_collector()
    os.umask(0o077)  # DuckDB and Prefect create files of their own
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    caselock(prog_name="caselock", obj=_OWN_PROCESS)
