"""The kinds of evidence report. Each module in this package defines one, as `KIND`.

Tables and the ledger both implement `Data`, so one function runs an analysis on either.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from caselock.errors import CaselockError
from caselock.reports.page import Page
from caselock.schemas.frozen import Frozen
from caselock.tasks.evidence.rows import Data, Outcome, Rows

KIND_NAMES = tuple(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__))


@dataclass(frozen=True)
class Kind[Options: Frozen, Result: Frozen]:
    """A kind of report: its options model, the function that runs it and the one that builds its page."""

    options: type[Options]
    run: Callable[[Data, Options], tuple[Result, Rows]]
    page: Callable[[Result], Page]
    outcome: Outcome = "class"
    """The type of outcome that a workspace's endpoint must have."""
    page_per_lock: bool = False
    describes_cohorts: bool = False
    """Whether its report in a workspace includes the table of cohort characteristics."""


def load_kind(name: str) -> Kind[Any, Any]:
    """Import the kind called `name`, and no other.

    Raises:
        CaselockError: There is no such kind.
    """
    if name not in KIND_NAMES:
        raise CaselockError(f'There is no report "{name}". There are: {", ".join(KIND_NAMES)}.')
    kind: Kind[Any, Any] = import_module(f"{__name__}.{name.replace('-', '_')}").KIND
    return kind
