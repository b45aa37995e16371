"""A supervised child's side of `supervisor.py`: heartbeats, ending with the parent, and recycling."""

import gc
import logging
import math
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from caselock.runtime.log_handlers import log_to_workspace
from caselock.runtime.step_logging import describe_error, log_event

RECYCLE_STATUS = 75
"""The exit status with which a child asks to be replaced, without an alarm."""
_INTERVAL_S = 10.0
_BUSY_CPU_FRACTION = 0.03  # the background threads of an idle process stay below this
_EXIT_TIMEOUT_S = 15
_MAX_GROWTH_BYTES = 512 * 2**20
_MAX_AGE_S = 24 * 3600


class Heartbeat:
    """A thread that tells the supervisor that this process is alive, and ends it when the supervisor ends.

    The heartbeats stop if the interpreter is blocked, or if no progress is made within a timeout.
    """

    def __init__(self) -> None:
        self._timeout_s, self._idle_s = math.inf, 0.0
        self._started_at, self._baseline_bytes = time.monotonic(), 0
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def expect_progress(self, timeout_s: float) -> None:
        """Count as hung after `timeout_s` seconds without another call and without use of the processor."""
        self._timeout_s, self._idle_s = timeout_s, 0.0

    def finish_startup(self) -> None:
        """Take the present memory as the baseline of `is_recycling_due`."""
        gc.freeze()  # a full collection of the imported modules would delay a job
        self._baseline_bytes = _read_resident_bytes()

    def is_recycling_due(self) -> bool:
        """Return whether this process has grown by 512 MiB, holds GPU memory, or is a day old."""
        cuda = sys.modules.get("torch.cuda")
        return (
            _read_resident_bytes() - self._baseline_bytes > _MAX_GROWTH_BYTES
            or bool(cuda and cuda.is_initialized())
            or time.monotonic() - self._started_at > _MAX_AGE_S
        )

    def _send_heartbeats(self) -> None:
        channel, cpu_s = sys.stdin.fileno(), _measure_cpu_s()
        with suppress(OSError):
            while not select.select([channel], [], [], _INTERVAL_S)[0]:
                previous_cpu_s, cpu_s = cpu_s, _measure_cpu_s()
                is_busy = cpu_s - previous_cpu_s > _BUSY_CPU_FRACTION * _INTERVAL_S
                self._idle_s = 0.0 if is_busy else self._idle_s + _INTERVAL_S
                if self._idle_s <= self._timeout_s:
                    os.write(channel, b".")
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_EXIT_TIMEOUT_S)
        os._exit(1)


@contextmanager
def run_as_child(workspace_directory: Path, log_name: str) -> Iterator[Heartbeat]:
    """Send heartbeats during the block. If it raises, log the error's type under `log_name`, and exit."""
    try:
        yield Heartbeat()
    except Exception as error:  # a traceback could quote patient data
        with log_to_workspace(workspace_directory):
            log_event(f"{log_name} failed", logging.ERROR, error=describe_error(error))
        sys.exit(1)


def _read_resident_bytes() -> int:
    """Return 0 on a platform without /proc."""
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _measure_cpu_s() -> float:
    """Return the processor time of this process and, on Linux, of its running children."""
    times = os.times()
    total_s = times.user + times.system + times.children_user + times.children_system
    for listing in Path("/proc/self/task").glob("*/children"):
        with suppress(OSError):  # a thread or a child has just ended
            for pid in listing.read_text().split():
                fields = Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()
                total_s += sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return total_s
