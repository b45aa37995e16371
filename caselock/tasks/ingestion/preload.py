"""Paying the one-time costs of an ingestion before the first file arrives."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import polars as pl

from caselock.intake.validation import build_suite, run_suite
from caselock.schemas.columns import Column

_MODULES = ("caselock.tasks.ingestion.inbox", "caselock.runtime.xlsx")
_BACKGROUND_DELAY_S = 5.0


def preload_ingestion() -> None:
    """Import what an ingestion needs, and validate one row, since Great Expectations loads parts lazily."""
    for name in _MODULES:
        import_module(name)
    column = Column(name="score", kind="number", required=True, minimum=0)
    run_suite(pl.DataFrame({"score": [0.0]}), build_suite([column]))


@contextmanager
def preload_in_background() -> Iterator[None]:
    """Call `preload_ingestion` in a thread, after a delay in which the server can start."""
    timer = threading.Timer(_BACKGROUND_DELAY_S, preload_ingestion)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
