"""Child processes of `serve`, which are restarted, with an alarm, when they exit or hang.

A child's standard input is a socket. The child sends its heartbeats on it (see `heartbeat.py`), and the
socket closes however the parent ends, so a kill leaves no child behind.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from caselock.deployments.heartbeat import RECYCLE_STATUS
from caselock.runtime.log_handlers import get_logging_environment
from caselock.runtime.step_logging import log_event
from caselock.schemas.services import ServiceState
from caselock.storage.service_states import clear_service_state, write_service_state
from caselock.storage.workspace import Workspace

_HEARTBEAT_TIMEOUT_S = 120.0
_POLL_INTERVAL_S = 0.2
_STABLE_AFTER_S = 60.0
_MAX_RESTART_DELAY_S = 30
_STOP_TIMEOUT_S = 20


@dataclass(frozen=True)
class ChildService:
    """How to start one child process, and how to report on it.

    Attributes:
        name: The name of its `ServiceState`.
        title: Its name for people.
        log_name: Its name in the log.
        summary: Its state while it is healthy.
        module: The module to run, whose first argument is the workspace's directory.
        arguments: Its other arguments.
        descriptors: The file descriptors that it inherits.
        environment: Additional environment variables.
    """

    name: str
    title: str
    log_name: str
    summary: str
    module: str
    arguments: Sequence[str] = ()
    descriptors: Sequence[int] = ()
    environment: Mapping[str, str] = field(default_factory=dict)


@contextmanager
def supervise_child(workspace: Workspace, service: ChildService) -> Iterator[None]:
    """Keep the process of `service` running until the block ends, and store its state in `workspace`."""
    supervisor = _Supervisor(workspace, service)
    supervisor.write_state(service.summary)
    thread = threading.Thread(target=supervisor.restart_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        supervisor.stopped.set()
        thread.join()
        clear_service_state(workspace, service.name)


class _Supervisor:
    def __init__(self, workspace: Workspace, service: ChildService) -> None:
        self.workspace, self.service = workspace, service
        self.stopped = threading.Event()
        self._uptime_s = 0.0  # since the last failure; recycling does not reset it
        self._is_stable = False

    def write_state(self, summary: str, problem: str | None = None) -> None:
        name, title, now = self.service.name, self.service.title, datetime.now(UTC)
        state = ServiceState(name=name, title=title, summary=summary, problem=problem, updated_at=now)
        write_service_state(self.workspace, state)

    def restart_until_stopped(self) -> None:
        delay_s = 0.0
        while not self.stopped.wait(delay_s):
            try:
                exit_status, has_hung = self._run_child()
            except OSError as error:  # such as no memory for a new process
                exit_status, has_hung = error.errno or 1, False
            if exit_status == RECYCLE_STATUS or self.stopped.is_set():
                delay_s = 0.0
                continue
            event = f"{self.service.log_name} {'hung' if has_hung else 'exited'}"
            log_event(event, logging.ERROR, exit_status=exit_status)
            cause = "It stopped responding" if has_hung else "It stopped unexpectedly"
            self.write_state(
                "Restarted after an unexpected exit.",
                f"{cause}, and is being restarted. See logs/caselock.log.",
            )
            delay_s = 0.5 if self._is_stable else min(2 * delay_s + 0.5, _MAX_RESTART_DELAY_S)
            self._uptime_s, self._is_stable = 0.0, False

    def _run_child(self) -> tuple[int, bool]:
        """Return the child's exit status, and whether it was killed for lack of heartbeats."""
        service = self.service
        channel, child_channel = socket.socketpair()
        with channel:
            with child_channel:
                child = subprocess.Popen(
                    [sys.executable, "-P", "-m", service.module, self.workspace.root, *service.arguments],
                    stdin=child_channel.fileno(),
                    stdout=subprocess.DEVNULL,
                    pass_fds=service.descriptors,
                    env={**os.environ, **get_logging_environment(), **service.environment},
                    umask=0o077,
                    start_new_session=True,  # Ctrl-C reaches only the parent, which then stops it
                )
            log_event(f"{service.log_name} started", process=child.pid)
            has_hung = self._monitor_child(child, channel)
            if not has_hung:
                child.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_STOP_TIMEOUT_S)
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
            return child.wait(), has_hung

    def _monitor_child(self, child: subprocess.Popen[bytes], channel: socket.socket) -> bool:
        """Wait until `child` exits or must stop. Return whether its heartbeats have stopped."""
        silence_s = 0.0  # counted in polls, so that a pause of the whole machine is no hang
        channel.setblocking(False)
        while child.poll() is None and not self.stopped.wait(_POLL_INTERVAL_S):
            silence_s += _POLL_INTERVAL_S
            with suppress(OSError):
                if channel.recv(4096):
                    silence_s = 0.0
            if silence_s >= _HEARTBEAT_TIMEOUT_S:
                return True
            self._uptime_s += _POLL_INTERVAL_S
            if self._uptime_s >= _STABLE_AFTER_S and not self._is_stable:
                self._is_stable = True
                self.write_state(self.service.summary)
        return False
