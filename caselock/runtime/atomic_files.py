"""Atomic, owner-only file writes."""

import os
import socket
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

# The host is part of the name because a process id means nothing on another machine.
_TEMPORARY_PREFIX = f".caselock-{zlib.crc32(socket.gethostname().encode()):08x}-"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block has succeeded and the data are on disk.

    Temporary files that killed processes left in the same directory are removed first.
    """
    _remove_orphans(path.parent)
    prefix = f"{_TEMPORARY_PREFIX}{os.getpid()}-"
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=prefix, suffix=".tmp", delete=False) as file:
        temporary_path = Path(file.name)
        try:
            yield temporary_path
            os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def is_process_alive(pid: int) -> bool:
    """Return whether process `pid` exists on this machine. Always true where signals cannot probe it."""
    try:
        if os.name == "posix":
            os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


@cache  # one scan per directory, so that writing many files stays linear
def _remove_orphans(directory: Path) -> None:
    for path in directory.glob(f"{_TEMPORARY_PREFIX}*.tmp"):
        with suppress(OSError, ValueError):
            if not is_process_alive(int(path.name.split("-")[2])):
                path.unlink()
