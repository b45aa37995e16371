"""Watching the inbox for files that have stopped changing.

The inbox is polled, because a network file system reports no events for what another machine writes.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from caselock.intake.truncation import find_open_files
from caselock.tasks.ingestion.inbox import FileState, list_inbox_files

_POLL_INTERVAL_S = 0.1
_MAX_CPU_FRACTION = 0.02


@dataclass
class _Observation:
    """A file's `state` and inode change time, and since when it has had them by the monotonic clock."""

    state: FileState
    changed_at_ns: int
    since: float = field(compare=False)
    is_handled: bool = field(default=False, compare=False)


class InboxWatcher:
    """Measures how long each file in `inbox` has been unchanged.

    It does not rely on modification times, which a copy may preserve and a sender's clock may skew.

    Attributes:
        settle_s: How many seconds a file must have been unchanged.
        has_new_files: Set while a file is settled, closed, and has not been handed to a run.
    """

    def __init__(self, inbox: Path, settle_s: float) -> None:
        self.inbox, self.settle_s = inbox, settle_s
        self.has_new_files = threading.Event()
        self._observations: dict[Path, _Observation] = {}
        self._new_paths: set[Path] = set()
        self._is_claimed = False
        self._lock = threading.RLock()

    @contextmanager
    def poll_in_thread(self) -> Iterator[None]:
        """Scan the inbox repeatedly until the block ends."""
        stopped = threading.Event()

        def poll_inbox() -> None:
            scan_cpu_s = 0.0
            while not stopped.wait(max(_POLL_INTERVAL_S, scan_cpu_s / _MAX_CPU_FRACTION)):
                start_cpu_s = time.thread_time()
                with suppress(OSError):  # the next scheduled run reports an unreadable inbox
                    self.scan_inbox()
                scan_cpu_s = time.thread_time() - start_cpu_s

        threading.Thread(target=poll_inbox, daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def scan_inbox(self) -> None:
        """Observe every file once, and update `has_new_files`."""
        with self._lock:
            observations = {}
            for path, state in list_inbox_files(self.inbox).items():
                with suppress(FileNotFoundError):
                    current = _Observation(state, path.stat().st_ctime_ns, time.monotonic())
                    observations[path] = (
                        self._observations[path] if self._observations.get(path) == current else current
                    )
            self._observations = observations
            unhandled = [path for path in self._list_settled_paths() if not observations[path].is_handled]
            self._new_paths = set(unhandled) - find_open_files(unhandled)
            if self._new_paths:
                self.has_new_files.set()
            else:
                self.has_new_files.clear()

    def claim_new_files(self) -> None:
        """Mark the new files as handled, for a run whose `take_settled_files` must wait for no others."""
        self._is_claimed = True
        self._mark_files_handled()

    def retry_files(self) -> None:
        """Treat the files that runs have left in the inbox as new, as after a change of the settings."""
        with self._lock:
            for observation in self._observations.values():
                observation.is_handled = False

    def take_settled_files(self, settle_s: float) -> dict[Path, FileState]:
        """Return the state of each file that has been unchanged for `settle_s` seconds, and mark it handled.

        Unless `claim_new_files` was called, first wait until the files that are present now can have settled.
        """
        self.settle_s, is_claimed, self._is_claimed = settle_s, self._is_claimed, False
        if not is_claimed:
            self.scan_inbox()
            newest = max((seen.since for seen in self._observations.values()), default=-math.inf)
            time.sleep(max(newest + settle_s - time.monotonic(), 0))
        with self._lock:
            self.scan_inbox()
            self._mark_files_handled()
            return {path: self._observations[path].state for path in self._list_settled_paths()}

    def _mark_files_handled(self) -> None:
        """A file that stays in the inbox is new again only once it has changed."""
        with self._lock:
            for path in self._new_paths:
                self._observations[path].is_handled = True
            self._new_paths = set()
            self.has_new_files.clear()

    def _list_settled_paths(self) -> list[Path]:
        now = time.monotonic()
        return [path for path, seen in self._observations.items() if now - seen.since >= self.settle_s]
