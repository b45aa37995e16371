"""The commands that docs/papers.md names for the papers' figures and tables."""

import re
import shlex
from pathlib import Path

import click
import pytest

from caselock.cli import caselock

PAGE = (Path(__file__).parents[1] / "docs/papers.md").read_text("utf-8")
ROWS = [
    line.split(" | ")
    for table in re.findall(r"### Figures and tables\n\n((?:\|.*\n)+)", PAGE)
    for line in table.splitlines()[2:]
]


def check_command_line(text):
    """Raise `click.UsageError` unless `text` is a command followed by its own options, with their values."""
    command, words = caselock, shlex.split(text)
    while isinstance(command, click.Group):
        if not words or not (command := command.get_command(click.Context(command), words.pop(0))):
            raise click.UsageError(f"{text} names no command")
    values, extra_words, _ = command.make_parser(click.Context(command)).parse_args(words)
    if extra_words:
        raise click.UsageError(f"{text} has unexpected words")
    for option in command.params:
        if isinstance(option.type, click.Choice) and isinstance(value := values.get(option.name), str | list):
            option.type_cast_value(click.Context(command), value)


def test_every_figure_has_a_command_that_exists_or_a_reason():
    assert PAGE.count("### Figures and tables") == 4
    for item, _, cell in ROWS:
        commands = re.findall(r"`([^`]+)`", cell)
        assert commands or cell.startswith("None: "), item
        for text in commands:
            check_command_line(text)


@pytest.mark.parametrize(
    "text", ["analyze", "analyze absent", "omics discover --absent", "analyze thresholds --method absent"]
)
def test_an_unknown_command_option_or_choice_is_detected(text):
    with pytest.raises(click.UsageError):
        check_command_line(text)
