"""The options of every command that reads a table."""

from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

from caselock.cli.output import add_json_option

decimal_option = click.option(
    "--decimal", type=click.Choice([".", ","]), help="The decimal mark, if it is in doubt."
)
sheet_option = click.option("--sheet", metavar="NAME", help="The sheet of a workbook.")


def build_table_options(
    optional: bool = False, allow_directory: bool = False
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return `add_table_options` for a FILE that is `optional`, or that may be a directory."""
    return partial(add_table_options, optional=optional, allow_directory=allow_directory)


def add_table_options(
    command: Callable[..., None], optional: bool = False, allow_directory: bool = False
) -> Callable[..., None]:
    """Add the FILE argument and the options for reading it to `command`.

    Args:
        command: Called with a `Source`, or None without FILE, and a dict of the other options that were set.
        optional: FILE may be omitted.
        allow_directory: FILE may be a directory.
    """

    @click.argument(
        "file", type=click.Path(exists=True, dir_okay=allow_directory, path_type=Path), required=not optional
    )
    @click.option("--column", multiple=True, metavar="OURS=THEIRS", help="What the file calls a column.")
    @click.option("--positive", multiple=True, metavar="LABEL", help="A spelling of the positive class.")
    @click.option("--negative", multiple=True, metavar="LABEL", help="A spelling of the negative class.")
    @decimal_option
    @sheet_option
    @click.option(
        "--patient-id-pattern", metavar="REGEX", help="Its first group is the patient in patient_id."
    )
    @add_json_option
    @wraps(command)
    def call_with_source(file: Path | None, column: tuple[str, ...], **options: Any) -> None:
        from caselock.api.arguments import FormatOptions, build_source

        set_options = {name: value for name, value in options.items() if value not in (None, ())}
        if not all("=" in pair for pair in column):
            raise click.UsageError("Write --column as OURS=THEIRS, as in --column truth=label.")
        mapping = {
            column_name.strip(): header for column_name, _, header in (pair.partition("=") for pair in column)
        }
        formats = {name: set_options.pop(name, None) for name in FormatOptions.__annotations__}
        command(build_source(file, {**formats, "columns": mapping}) if file else None, set_options)

    return call_with_source
