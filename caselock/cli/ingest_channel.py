"""Handing an `ingest` command to the worker of a running `serve`, which has its libraries imported.

The channel is an abstract Unix socket, so it exists on Linux only and has no file to go stale. Each end asks
the kernel for the other's user, and sends nothing to another user. The client must also present a token
that only the workspace's owner can read. Messages are lines of JSON.
"""

import hashlib
import json
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import caselock

TOKEN_FILE = Path("state", "ingest-token")
"""The file, relative to the workspace, that holds the running worker's random token."""
_GREETING_TIMEOUT_S = 0.5
_RETRY_NOTICE = (
    "The service stopped during this ingestion, so this command repeats it. Rows that the service had "
    "already stored count as repeated."
)


def derive_address(token: str) -> str:
    """Return the socket's name, which every user can list, and which does not reveal `token`."""
    return f"\0caselock-{hashlib.sha256(token.encode()).hexdigest()}"


def is_same_user(connection: socket.socket) -> bool:
    """Return whether the process at the other end of `connection` runs as this process's user."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def identify_installation() -> list[object]:
    """Return a value that differs between installations of caselock, and after an upgrade."""
    return [sys.prefix, caselock.__file__, Path(caselock.__file__).stat().st_mtime_ns]


def identify_file(path: Path) -> list[int]:
    """Return the device and inode of `path`, which may be another file in another process."""
    status = path.stat()
    return [status.st_dev, status.st_ino]


def send_message(connection: socket.socket, **fields: object) -> None:
    """Send `fields` as one message."""
    connection.sendall(json.dumps(fields).encode() + b"\n")


def read_messages(connection: socket.socket) -> Iterator[dict[str, Any]]:
    """Yield each complete message, until `connection` closes."""
    with suppress(OSError), connection.makefile("rb") as lines:
        for line in lines:
            if line.endswith(b"\n"):
                yield json.loads(line)


def forward_command(workspace_directory: Path, file: Path, arguments: list[str]) -> int | None:
    """Run the command line `arguments`, which ingests `file`, in the worker, and print its output.

    Returns:
        The exit status, or None if the caller must run the command itself: there is no worker, or it is
        busy, refuses or dies. Repeating is safe, since an ingestion is one transaction and is idempotent.
    """
    if sys.platform != "linux" or not file.is_file():
        return None
    with socket.socket(socket.AF_UNIX) as connection:
        messages = read_messages(connection)
        try:
            connection.settimeout(_GREETING_TIMEOUT_S)
            token = (workspace_directory / TOKEN_FILE).read_text("utf-8", "replace")
            connection.connect(derive_address(token))
            # Nothing is sent before the greeting, so a worker that was busy finds no request later.
            if not is_same_user(connection) or next(messages, None) != {
                "installation": identify_installation()
            }:
                return None
            connection.settimeout(None)
            send_message(
                connection,
                token=token,
                arguments=arguments,
                directory=str(Path.cwd()),
                environment=dict(os.environ),
                files={str(path): identify_file(path) for path in (workspace_directory, file)},
            )
        except OSError:
            return None
        if next(messages, None) != {"accepted": True}:
            return None
        for message in messages:
            if "exit_status" in message:
                click.echo(message["stdout"], nl=False)
                return int(message["exit_status"])
            click.echo(message["stderr"], nl=False, err=True)
    click.echo(_RETRY_NOTICE, err=True)
    return None
