"""Progress with the time remaining, on standard error. It names no slide: a name can identify a patient."""

import sys
import threading
from typing import Any

from tqdm import tqdm

_LOG_INTERVAL_S = 30

# tqdm's default lock includes a multiprocessing semaphore. That starts a resource-tracker process, which
# reports a leak after a kill. Subclasses inherit this lock, so it also covers the bars of libraries.
tqdm.set_lock(threading.RLock())


def write_line(line: str) -> None:
    """Print `line` on standard error, above any progress bar."""
    tqdm.write(line, file=sys.stderr)


def create_progress_bar(unit: str, total: int, done: int = 0, enabled: bool = True) -> Any:
    """Return a tqdm bar of `total` `unit`, of which `done` are complete.

    If standard error is not a terminal, it prints a line every 30 seconds, and nothing for shorter work.
    """
    interval_s = 0.2 if sys.stderr.isatty() else _LOG_INTERVAL_S
    return tqdm(
        desc=unit.capitalize(),
        unit=f" {unit}",
        total=total,
        initial=done,
        disable=not enabled,
        leave=False,
        delay=interval_s,
        mininterval=interval_s,
        maxinterval=2 * interval_s,
    )
