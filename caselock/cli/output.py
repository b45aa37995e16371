"""A short summary for a person, or one JSON document."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import click

from caselock.reports.terminal import Line

if TYPE_CHECKING:
    from caselock.api.result import Result
    from caselock.api.study import Study


type Command = Callable[..., Any]


def add_json_option[Decorated: Command](command: Decorated) -> Decorated:
    """Give `command` the `--json` flag, which `print_result` reads."""

    def store_flag(context: click.Context, _: click.Parameter, is_set: bool) -> None:
        context.meta["json"] = is_set or context.meta.get("json", False)

    return click.option(
        "--json", is_flag=True, expose_value=False, callback=store_flag, help="Print one JSON document."
    )(command)


def open_study(progress: bool = False) -> Study:
    """Open the workspace that `-w` names. `progress` shows bars for its long steps."""
    from caselock.api.study import Study

    context = click.get_current_context()
    study = Study.open(context.obj, progress=progress)
    context.meta["data_note"] = study.settings.study.data_note
    return study


def print_result(document: Mapping[str, Any], lines: Iterable[Line]) -> None:
    """Print `document` under `--json`, and otherwise `lines`: sentences, or labels with their texts."""
    from caselock.api.result import Result

    data_note = click.get_current_context().meta.get("data_note")
    print_api_result(Result("command", document, lines, data_note=data_note))


def print_api_result(result: Result, *hints: str) -> None:
    """Print `result` as JSON under `--json`, and otherwise its summary followed by `hints`."""
    if click.get_current_context().meta.get("json"):
        click.echo(result.to_json())
    else:
        click.echo("\n".join([result.summary(), *hints]))


def print_checked_result(result: Result) -> None:
    """Print `result`, whose summary describes any failure, and then exit with that failure's status."""
    print_api_result(result)
    if result.error:
        click.get_current_context().exit(result.error.exit_code)


def print_progress(message: str) -> None:
    """Print `message` on standard error."""
    click.echo(message, err=True)
