"""Commands on a model outside a workspace."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caselock.cli.ledger import export
from caselock.cli.output import add_json_option, open_study, print_api_result, print_checked_result
from caselock.cli.paths import DIRECTORY, FILE, NEW_FILE
from caselock.cli.tables import decimal_option, sheet_option

if TYPE_CHECKING:
    from collections.abc import Iterable

_model_argument = click.argument("model_path", metavar="MODEL.caselock", type=FILE)


def _parse_pairs(option: str, pairs: Iterable[str], example: str) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for name, separator, value in (pair.partition("=") for pair in pairs):
        if not separator or name.strip() in parsed:
            raise click.UsageError(f"Write {option} once for each name, as in {option} {example}.")
        parsed[name.strip()] = value
    return parsed


@click.group()
def model() -> None:
    """Use a saved model without a workspace."""


@model.command()
@_model_argument
@add_json_option
def show(model_path: Path) -> None:
    """Check a model file, and show its origin, evidence and inputs."""
    from caselock.api.saved_models import load_model

    print_api_result(load_model(model_path).describe())


@model.command()
@_model_argument
@click.argument("file", type=FILE, required=False)
@click.option("--value", multiple=True, metavar="NAME=VALUE", help="One input of one patient. It repeats.")
@click.option("--matrix", multiple=True, metavar="LAYER=FILE", help="The patients' omics values. It repeats.")
@click.option("--gene-map", type=FILE, metavar="FILE", help="Ensembl ids and symbols, for the matrices.")
@click.option("--column", multiple=True, metavar="OURS=THEIRS", help="What the file calls an input.")
@decimal_option
@sheet_option
@click.option(
    "--weights", type=FILE, metavar="FILE", help="TabPFN's. Default: the hub's, or beside the model."
)
@click.option("--device", metavar="NAME", help="For TabPFN. Default: a GPU, if there is one.")
@click.option("--report", type=NEW_FILE, metavar="PAGE.html", help="Write a page, with JSON beside it.")
@click.option("--figures", type=DIRECTORY, metavar="DIR", help="As SVG.")
@click.option("--patients", type=NEW_FILE, metavar="FILE.csv", help="Write each patient's result.")
@add_json_option
def predict(
    model_path: Path, file: Path | None, weights: Path | None, device: str | None, **options: Any
) -> None:
    """Score new patients: one from --value options, or one for each row of FILE.

    The exit status is 1 if the model gives no result for any of them.
    """
    from caselock.api.saved_models import load_model

    values = _parse_pairs("--value", options.pop("value"), "age=52")
    if file and values:
        raise click.UsageError("Give either FILE or --value, not both.")
    options["matrix"] = _parse_pairs("--matrix", options["matrix"], "rna=counts.csv")
    options["columns"] = _parse_pairs("--column", options.pop("column"), "age=Age_years")
    saved_model = load_model(model_path, weights=weights, device=device)
    print_checked_result(saved_model.predict(file or values or None, **options))


@click.command("model")
@click.argument("file", metavar="FILE.caselock", type=NEW_FILE)
@click.option("--endpoint", metavar="NAME", help="Needed if several have a model.")
@click.option("--latest", is_flag=True, help="The model last trained, even if another is locked.")
@click.option("--by", metavar="NAME", help="Who exports it, for the log. Default: the system's user.")
@click.option("--reason", help="Why, for the log of an unblinding.")
@add_json_option
def export_model(file: Path, **options: Any) -> None:
    """The locked or last trained model, as one file for `caselock model predict`. It is logged."""
    print_api_result(open_study().export_model(file, **options))


def register_commands(root: click.Group) -> None:
    """Add `model` and `export model` to the command `root`."""
    root.add_command(model)
    export.add_command(export_model)
