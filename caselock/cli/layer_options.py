"""Command-line options that are written LAYER=VALUE."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from caselock.cli.paths import FILE


def make_layer_option(name: str, value: str, layers: Sequence[str], help: str) -> Callable[[Any], Any]:
    """Return a decorator for a repeatable option that is written LAYER=VALUE.

    Args:
        name: The option's flag.
        value: The metavariable after the equals sign. With "FILE" the option gives a path for each layer, and
            otherwise pairs of layer and text.
        layers: The valid layers. If it is empty, any name is valid.
        help: The option's help text.
    """

    def parse_pairs(context: click.Context, option: click.Parameter, arguments: Sequence[str]) -> object:
        parts = (argument.partition("=") for argument in arguments)
        pairs = tuple((layer.strip().lower().replace("-", "_"), rest) for layer, _, rest in parts)
        if not all(layer and rest and (layer in layers or not layers) for layer, rest in pairs):
            known = f", with LAYER one of {', '.join(layers)}" if layers else ""
            raise click.BadParameter(f"write it as {option.metavar}{known}.")
        if value != "FILE":
            return pairs
        if len(dict(pairs)) < len(pairs):
            raise click.BadParameter("each layer has one file.")
        # The shell leaves ~ alone in the middle of a word.
        return {layer: FILE.convert(Path(file).expanduser(), option, context) for layer, file in pairs}

    return click.option(name, multiple=True, callback=parse_pairs, metavar=f"LAYER={value}", help=help)
