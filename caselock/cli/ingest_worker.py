"""The process in which `serve` runs `ingest` commands for their clients, one at a time.

python -m caselock.cli.ingest_worker WORKSPACE

It runs the client's own command line, in the client's directory and environment, so the output, the exit
status and the recorded user are those of the client.
"""

import io
import os
import secrets
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from caselock.cli import caselock, tune_garbage_collector
from caselock.cli.ingest_channel import (
    TOKEN_FILE,
    derive_address,
    identify_file,
    identify_installation,
    is_same_user,
    read_messages,
    send_message,
)
from caselock.deployments.heartbeat import RECYCLE_STATUS, run_as_child
from caselock.deployments.supervisor import ChildService
from caselock.storage.files import write_private
from caselock.tasks.ingestion.preload import preload_ingestion

INGEST_WORKER = ChildService(
    name="ingest-worker",
    title="Ingestion worker",
    log_name="ingest worker",
    summary="Running.",
    module="caselock.cli.ingest_worker",
)
_POLL_INTERVAL_S = 10
_STALL_TIMEOUT_S = 600


class _RemoteStream(io.StringIO):
    """Standard error of the client, which must show a wait for the ledger while it lasts."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connection = connection

    def write(self, text: str) -> int:
        length = super().write(text)  # rejects bytes, by which click detects a text stream
        with suppress(OSError):
            send_message(self._connection, stderr=text)
        return length


def serve_connection(connection: socket.socket, token: str, installation: list[object]) -> None:
    """Run the command of the client at `connection`, if it is this user and sees the same files.

    Args:
        connection: The accepted connection.
        token: The contents of `TOKEN_FILE`, which the client must present.
        installation: The result of `identify_installation` when this process started.

    Raises:
        OSError: The client has gone, or its directory or file is not accessible here.
    """
    if not is_same_user(connection):
        return
    connection.settimeout(_POLL_INTERVAL_S)
    send_message(connection, installation=installation)
    request = next(read_messages(connection), {})
    if not secrets.compare_digest(str(request.get("token")).encode(), token.encode()):
        return
    connection.settimeout(None)
    with chdir(request["directory"]):
        files = request["files"].items()
        if all(os.access(path, os.R_OK) and identify_file(Path(path)) == inode for path, inode in files):
            send_message(connection, accepted=True)
            with _interrupt_on_disconnect(connection), _replace_environment(request["environment"]):
                reply = _run_command(request["arguments"], _RemoteStream(connection))
            send_message(connection, **reply)


def _run_command(arguments: list[str], stderr: io.StringIO) -> dict[str, Any]:
    """Standard output is sent with the exit status, so a client that must repeat prints one result."""
    exit_status: object = 1
    original_arguments, sys.argv = sys.argv, ["caselock", *arguments]  # a lock's holder is named by these
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(stderr):
        try:
            caselock.main(arguments, prog_name="caselock")
        except SystemExit as command_exit:
            exit_status = command_exit.code or 0
        except Exception:
            traceback.print_exc()
        finally:
            sys.argv = original_arguments
    return {"stdout": stdout.getvalue(), "exit_status": exit_status}


@contextmanager
def _replace_environment(environment: Mapping[str, str]) -> Iterator[None]:
    original = dict(os.environ)
    os.environ.clear()
    os.environ.update(environment)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)


@contextmanager
def _interrupt_on_disconnect(connection: socket.socket) -> Iterator[None]:
    """Pass on the client's Ctrl-C, so that a command that was aborted does not store its file later."""
    finished = threading.Event()

    def wait_for_disconnect() -> None:
        with suppress(OSError):
            connection.recv(1)
        if not finished.is_set():
            os.kill(os.getpid(), signal.SIGINT)

    thread = threading.Thread(target=wait_for_disconnect, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RD)
        thread.join()


def _serve_commands(workspace_directory: Path) -> None:
    tune_garbage_collector()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    installation, token = identify_installation(), secrets.token_hex()
    with (
        suppress(KeyboardInterrupt),
        run_as_child(workspace_directory, INGEST_WORKER.log_name) as heartbeat,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        import_module("caselock.api.study")
        preload_ingestion()
        heartbeat.finish_startup()
        listener.bind(derive_address(token))
        listener.listen()
        listener.settimeout(_POLL_INTERVAL_S)
        write_private(workspace_directory / TOKEN_FILE, token.encode())
        while not heartbeat.is_recycling_due():
            heartbeat.expect_progress(_STALL_TIMEOUT_S)
            with suppress(OSError), listener.accept()[0] as connection:
                serve_connection(connection, token, installation)
    sys.exit(RECYCLE_STATUS)


if __name__ == "__main__":
    _serve_commands(Path(sys.argv[1]))
