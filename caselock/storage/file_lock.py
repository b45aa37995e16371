"""Shared and exclusive file locks whose waits time out and name the holder.

Each holder keeps a record file, and touches it while its process is doing work. A waiter therefore
distinguishes a hung holder (short timeout) from a busy one (long timeout).
"""

import logging
import os
import re
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import lock_descriptor, unlock_descriptor
from pydantic import BaseModel

from caselock.errors import CaselockError, LockTimeoutError
from caselock.runtime.atomic_files import is_process_alive

TIMEOUT_VARIABLE = "CASELOCK_LOCK_TIMEOUT_S"
_DEFAULT_TIMEOUT_S = 30.0
_BUSY_TIMEOUT_FACTOR = 20
_POLL_INTERVAL_S = 0.05
_WARNING_DELAY_S = 10
_HEARTBEAT_INTERVAL_S = 3.0
_BUSY_CPU_FRACTION = 0.03  # background threads of an idle process stay below this

_logger = logging.getLogger(__name__)
_held_records: set[Path] = set()


@dataclass(frozen=True)
class Timeouts:
    """How long to wait, in seconds, for a holder that is idle and for one that is doing work."""

    idle_s: float
    busy_s: float


class _Holder(BaseModel):
    pid: int
    host: str
    command: str
    since: datetime


def get_timeouts(limit_s: float = float("inf")) -> Timeouts:
    """Return the configured timeouts, each capped at `limit_s` seconds.

    Raises:
        CaselockError: The environment variable `CASELOCK_LOCK_TIMEOUT_S` is not a number.
    """
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT_S)
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        raise CaselockError(f'{TIMEOUT_VARIABLE} is "{text}".\nSet it to a number of seconds, or unset it.')
    return Timeouts(min(float(text), limit_s), min(float(text) * _BUSY_TIMEOUT_FACTOR, limit_s))


@contextmanager
def acquire_lock(
    path: Path,
    record_directory: Path,
    timeouts: Timeouts,
    shared: bool = False,
    cancel_if: Callable[[], bool] | None = None,
) -> Iterator[None]:
    """Hold the lock file `path` for the duration of the block.

    Args:
        path: The lock file. Its stem names the resource in messages.
        record_directory: Where holders keep their records.
        timeouts: How long to wait for another holder.
        shared: Admit other shared holders. Exclusive on platforms without `flock`.
        cancel_if: Polled while waiting. If it returns true, the wait times out at once.

    Raises:
        LockTimeoutError: The wait timed out. The message names the holders and contains no patient data.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        _wait_for_lock(descriptor, path, record_directory, timeouts, shared, cancel_if)
        try:
            if not shared:  # any existing record belongs to a killed process
                for record in record_directory.glob(f"{path.stem}.*"):
                    record.unlink(missing_ok=True)
            with _publish_holder(record_directory / f"{path.stem}.{secrets.token_hex(8)}", timeouts):
                yield
        finally:
            unlock_descriptor(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def hold_lock_if_free(path: Path) -> Iterator[bool]:
    """Yield whether the lock file `path` could be locked exclusively at once. If so, hold it in the block."""
    with _try_lock_file(path, shared=False) as is_held:
        yield bool(is_held)


def is_lock_held(path: Path) -> bool:
    """Return whether a running process is within `hold_lock_if_free(path)`."""
    with _try_lock_file(path, shared=True) as is_free:
        return is_free is False


@contextmanager
def _try_lock_file(path: Path, shared: bool) -> Iterator[bool | None]:
    """Yield whether it was locked, or None if the file cannot be opened."""
    with ExitStack() as stack:
        try:
            descriptor = os.open(path, os.O_RDWR | (0 if shared else os.O_CREAT), 0o600)
            stack.callback(os.close, descriptor)
            is_locked = _try_lock(descriptor, shared)
        except OSError:
            is_locked = None
        if is_locked:
            stack.callback(unlock_descriptor, descriptor)
        yield is_locked


def _try_lock(descriptor: int, shared: bool) -> bool:
    if shared and sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
    return lock_descriptor(descriptor, blocking=False)


def _wait_for_lock(
    descriptor: int,
    path: Path,
    record_directory: Path,
    timeouts: Timeouts,
    shared: bool,
    cancel_if: Callable[[], bool] | None,
) -> None:
    start, warned = time.monotonic(), False
    # Only changes of a record's mtime are used, so neither process's wall clock matters.
    first_seen: dict[tuple[Path, int] | None, float] = {}
    while not _try_lock(descriptor, shared):
        now, holders = time.monotonic(), _read_holders(record_directory, path.stem)
        heartbeats: list[tuple[Path, int] | None] = [*holders] if holders else [None]
        first_seen = {heartbeat: first_seen.get(heartbeat, now) for heartbeat in heartbeats}
        is_idle = now - min(first_seen.values()) >= timeouts.idle_s
        if is_idle or now - start >= timeouts.busy_s or (cancel_if and cancel_if()):
            raise LockTimeoutError(
                f"Timed out after {now - start:.0f} s waiting for the {path.stem}, which is held by "
                f"{_describe_holders(list(holders.values()), descriptor)}.\n"
                "If that process is hung, end it and try again. Ending it loses nothing that was recorded."
            )
        if not warned and now - start > _WARNING_DELAY_S:
            warned, description = True, _describe_holders(list(holders.values()), descriptor)
            _logger.warning("Waiting for the %s, which is held by %s.", path.stem, description)
        # Waiting for one lock, which has its own timeout, counts as work under another.
        for record in list(_held_records):
            if record.stem != path.stem:
                _touch_record(record)
        time.sleep(_POLL_INTERVAL_S)


def _read_holders(record_directory: Path, resource: str) -> dict[tuple[Path, int], _Holder]:
    holders = {}
    for record in record_directory.glob(f"{resource}.*"):
        with suppress(OSError, ValueError):
            holder = _Holder.model_validate_json(record.read_bytes())
            if holder.host != socket.gethostname() or is_process_alive(holder.pid):
                holders[record, record.stat().st_mtime_ns] = holder
    return holders


def _describe_holders(holders: list[_Holder], descriptor: int) -> str:
    descriptions = [
        f"process {holder.pid} ({holder.command}) on {holder.host} "
        f"for {max((datetime.now(UTC) - holder.since).total_seconds(), 0):,.0f} s"
        for holder in holders
    ]
    if not descriptions:  # another program, which only the Linux kernel's table can name
        with suppress(OSError):
            pattern = rf"FLOCK.* (\d+) \w+:\w+:{os.fstat(descriptor).st_ino} "
            for pid in re.findall(pattern, Path("/proc/locks").read_text()):
                descriptions.append(f"process {pid} ({Path('/proc', pid, 'comm').read_text().strip()})")
    return " and ".join(descriptions) or "an unidentified process"


@contextmanager
def _publish_holder(record: Path, timeouts: Timeouts) -> Iterator[None]:
    holder = _Holder(
        pid=os.getpid(), host=socket.gethostname(), command=_get_command_name(), since=datetime.now(UTC)
    )
    with suppress(OSError):  # a full disk must not prevent locking
        record.parent.parent.mkdir(mode=0o700, exist_ok=True)
        record.parent.mkdir(mode=0o700, exist_ok=True)
        record.touch(mode=0o600)
        record.write_text(holder.model_dump_json(), "utf-8")
    released = threading.Event()
    interval_s = max(min(_HEARTBEAT_INTERVAL_S, timeouts.idle_s / 4), _POLL_INTERVAL_S)

    def send_heartbeats() -> None:
        cpu_s = time.process_time()
        while not released.wait(interval_s):
            previous_cpu_s, cpu_s = cpu_s, time.process_time()
            if cpu_s - previous_cpu_s > _BUSY_CPU_FRACTION * interval_s:
                _touch_record(record)

    thread = threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    _held_records.add(record)
    try:
        yield
    finally:
        _held_records.discard(record)
        released.set()
        with suppress(OSError):
            record.unlink()


def _touch_record(record: Path) -> None:
    with suppress(OSError):
        os.utime(record)


def _get_command_name() -> str:
    """Return the program and its subcommand. Later arguments may identify a patient."""
    program, *arguments = sys.argv or ["python"]
    if Path(program).name != "caselock" and Path(program).parts[-2:] != ("caselock", "__main__.py"):
        return (
            "a Prefect flow run" if "prefect.flow_engine" in sys.modules else f"python {Path(program).name}"
        )
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if not argument.startswith("-") and previous not in ("-w", "--workspace"):
            return f"caselock {argument}"
    return "caselock"
