"""Starting the process of `api.py`, if possible before the command has imported anything large."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_prestarted: list[subprocess.Popen[bytes]] = []


def spawn_server() -> subprocess.Popen[bytes]:
    """Return a server process that waits for its configuration: the prestarted one, or else a new one."""
    if _prestarted:
        return _prestarted.pop()
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "caselock.deployments.api"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")},
        umask=0o077,
        start_new_session=True,  # Ctrl-C must not stop it before the runs have reported to it
    )


@contextmanager
def prestart_server() -> Iterator[None]:
    """Let a server process import its libraries on another core. It is ended if the block does not use it."""
    _prestarted.append(spawn_server())
    try:
        yield
    finally:
        while _prestarted:
            with _prestarted.pop() as server:
                server.kill()
