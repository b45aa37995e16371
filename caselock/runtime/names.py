"""Checking and sorting names, and listing them in a sentence."""

import re
from collections.abc import Collection, Iterable

from caselock.errors import OptionError

_MAX_NAME_LENGTH = 80


def check_choice(parameter: str, value: object, choices: Collection[str]) -> None:
    """Raise `OptionError` unless the `value` of `parameter` is one of `choices`."""
    if value not in choices:
        raise OptionError(f"{parameter} is {value!r}.\nChoose one of: {join_names(choices)}.")


def join_names(names: Iterable[str], limit: int = 12) -> str:
    """Return the first `limit` of `names` and a count of the rest. Each is truncated, as it may be a user's
    cell.
    """
    truncated = [name[:_MAX_NAME_LENGTH] for name in names]
    return ", ".join(truncated[:limit]) + (
        f" and {len(truncated) - limit:,} more" if len(truncated) > limit else ""
    )


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Return `names` sorted without regard to case, with numbers by value: R2 before R10."""

    def build_sort_key(name: str) -> list[str]:
        parts = re.split(r"([0-9]+)", name.casefold())
        return [*(part.zfill(30) if index % 2 else part for index, part in enumerate(parts)), name]

    return sorted(names, key=build_sort_key)
