"""Reading files in a child process, so that a crash or a hang in native code fails only one file.

The child is a new interpreter, never a fork, and is reused. `multiprocessing` is avoided because it imports
the user's main script again, and because a Dask worker may not start one of its processes.
"""

import atexit
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import IO, Any

from caselock.errors import CaselockError, UnusableSlideError
from caselock.runtime.allocator import retain_freed_memory

TIMEOUT_VARIABLE = "CASELOCK_READ_TIMEOUT_S"
_DEFAULT_TIMEOUT_S = 120.0
_STARTUP_TIMEOUT_S = 600.0
_HEARTBEAT_INTERVAL_S = 0.1
_PIPE_BYTES = 1 << 20
_TERMINATION_CODES = (-9, -15)  # SIGKILL and SIGTERM

Message = tuple[str, Any]
# By parent process ID, so that a fork of this process never uses or stops them.
_idle_readers: dict[int, list["_ReaderProcess"]] = {}
_parent: "_ParentConnection | None" = None


class ReaderFailedError(UnusableSlideError):
    """The process that read a file crashed or hung."""


class ReaderKilledError(ReaderFailedError):
    """The process that read a file was killed, as when memory runs out. The file may be intact."""


def call_isolated[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)`, computed in a child process. It fails as `stream_isolated` does."""
    results: list[Result] = list(stream_isolated(_yield_result, function, *arguments))
    return results[0]


def stream_isolated[Item](function: Callable[..., Iterable[Item]], *arguments: Any) -> Generator[Item]:
    """Yield the items of `function(*arguments)`, computed in a child process, and re-raise its exceptions.

    Args:
        function: An importable function. A long step in it must call `report_progress`.
        arguments: Picklable values.

    Raises:
        ReaderFailedError: If the child crashes, or makes no progress within the timeout.
        ChildProcessError: If no child can be started, which is no fault of the file.
    """
    timeout_s = _get_timeout_s()
    request = os.getcwd(), pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)  # noqa: PTH109
    idle_readers = _idle_readers.setdefault(os.getpid(), [])
    try:
        reader, may_retry = idle_readers.pop(), True
    except IndexError:
        reader, may_retry = _ReaderProcess(), False
    is_reusable = False
    try:
        while True:
            has_started = reader.submit(request)
            message: Message = reader.receive(timeout_s) if has_started else ("exit", None)
            kind, value = message
            while kind == "item":
                may_retry = False
                yield value
                kind, value = reader.receive(timeout_s)
            if kind != "exit" or not may_retry:
                break
            # An earlier file may have corrupted the memory of a reused process.
            reader.stop()
            reader, may_retry = _ReaderProcess(), False
        is_reusable = kind in ("end", "error")
    finally:
        if is_reusable:
            idle_readers.append(reader)
        else:
            reader.stop()
    if not has_started:
        raise ChildProcessError(f"The file reader did not start with the interpreter {sys.executable}.")
    if kind == "error":
        raise value
    if kind == "timeout":
        raise ReaderFailedError(f"reading the file made no progress for {timeout_s:g} seconds")
    if kind == "exit":
        if value in _TERMINATION_CODES:
            raise ReaderKilledError("the file's reader was killed, possibly for lack of memory")
        raise ReaderFailedError(f"the file crashed its reader ({_describe_exit_code(value)})")


def report_progress() -> None:
    """Restart the parent's timeout. Outside a child process, this does nothing."""
    if _parent and time.monotonic() - _parent.sent_at >= _HEARTBEAT_INTERVAL_S:
        _parent.send("progress")


def serve_requests() -> None:
    """Run the parent's requests until it closes the pipe. This is the child's entry point."""
    global _parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl+C
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold patient data
    retain_freed_memory()
    _parent = _ParentConnection(os.fdopen(os.dup(1), "wb"))
    for descriptor in (1, 2):  # native libraries print file names, which may identify a patient
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    requests: queue.SimpleQueue[tuple[str, bytes]] = queue.SimpleQueue()

    def receive_requests() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)  # even if the main thread hangs

    threading.Thread(target=receive_requests, daemon=True).start()
    while True:
        _run_request(_parent, *requests.get())


def _run_request(parent: "_ParentConnection", working_directory: str, payload: bytes) -> None:
    os.chdir(working_directory)
    function, arguments = pickle.loads(payload)
    parent.send("started")
    try:
        for item in function(*arguments):
            parent.send("item", item)
    except Exception as error:
        try:
            parent.send("error", pickle.loads(pickle.dumps(error)))
        except Exception:
            parent.send("error", RuntimeError(type(error).__name__))
    else:
        parent.send("end")


class _ParentConnection:
    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe, self._lock = pipe, threading.Lock()
        self.sent_at = time.monotonic()

    def send(self, kind: str, value: object = None) -> None:
        with self._lock:
            pickle.dump((kind, value), self._pipe, pickle.HIGHEST_PROTOCOL)
            self._pipe.flush()
            self.sent_at = time.monotonic()


class _ReaderProcess:
    """A child process, and a thread that receives its messages while the caller computes."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve_requests; serve_requests()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._input, self._output = self._process.stdin, self._process.stdout
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(self._output, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._messages: queue.Queue[Message] = queue.Queue(maxsize=2)
        self._is_stopped = False
        threading.Thread(target=self._receive_messages, daemon=True).start()

    def submit(self, request: tuple[str, bytes]) -> bool:
        """Send `request`, and return whether the child has imported its function and started it."""
        with suppress(OSError):
            pickle.dump(request, self._input)
            self._input.flush()
        return self.receive(_STARTUP_TIMEOUT_S)[0] == "started"

    def receive(self, timeout_s: float) -> Message:
        """Return the next message other than a heartbeat, or "timeout" after `timeout_s` without any."""
        with suppress(queue.Empty):
            while True:
                if (message := self._messages.get(timeout=timeout_s))[0] != "progress":
                    return message
        return "timeout", None

    def stop(self) -> None:
        """Kill the child without waiting for it, since it may be blocked on a network file system."""
        self._is_stopped = True
        self._process.kill()
        with suppress(OSError):
            self._input.close()
        with suppress(queue.Empty):
            while True:
                self._messages.get_nowait()

    def _receive_messages(self) -> None:
        with self._output, suppress(Exception):  # the end of the pipe, possibly within a message
            while not self._is_stopped:
                self._messages.put(pickle.load(self._output))
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        self._messages.put(("exit", self._process.wait()))


@atexit.register
def _stop_idle_readers() -> None:
    for reader in _idle_readers.pop(os.getpid(), []):
        reader.stop()


def _yield_result[Result](function: Callable[..., Result], *arguments: Any) -> Generator[Result]:
    yield function(*arguments)


def _get_timeout_s() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_S
    with suppress(ValueError):
        if 0 < float(text) <= threading.TIMEOUT_MAX:
            return float(text)
    raise CaselockError(f'{TIMEOUT_VARIABLE} is "{text}".\nSet it to a positive number of seconds.')


def _describe_exit_code(exit_code: int) -> str:
    with suppress(ValueError):
        return signal.Signals(-exit_code).name
    return f"exit code {exit_code}"
