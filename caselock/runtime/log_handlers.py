"""The destinations of log lines: standard error, and a rotating file that several processes share.

Both handlers are attached to the root logger, so they also receive the records of libraries. A library's
message may quote a cell or a file name, so only its origin is written.
"""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from caselock.runtime.step_logging import STEP_LOGGER_NAME

LOG_FILE = Path("logs", "caselock.log")
"""The log's path, relative to the workspace."""
_VERBOSE_VARIABLE = "CASELOCK_VERBOSE_FLOW_RUNS"
_MAX_BYTES = 10_000_000
_BACKUP_COUNT = 9


class _LineFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Return one line, without the record's traceback."""
        if _is_from_caselock(record):
            message = " ".join(record.getMessage().splitlines())
        else:
            message = f"library message redacted: logger={record.name} line={record.module}:{record.lineno}"
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return f"{timestamp} {record.levelname} [{record.process}] {message}"


# When Prefect is imported, it replaces the root logger's handlers unless one has a formatter and a public
# class name. tests/runtime/test_log_handlers.py checks this.
class RedactingHandler(logging.Handler):
    """The base of handlers that write all of caselock's records, and the origin of libraries' warnings."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(_LineFormatter())
        self.addFilter(lambda record: _is_from_caselock(record) or record.levelno >= logging.WARNING)


class ConsoleHandler(RedactingHandler):
    """Writes to standard error: every line if `verbose`, and otherwise the text of caselock's warnings."""

    def __init__(self, verbose: bool) -> None:
        super().__init__()
        self.verbose = verbose

    def emit(self, record: logging.LogRecord) -> None:
        """Write `record`. It is dropped if standard error cannot be written."""
        if self.verbose:
            line = self.format(record)
        elif _is_from_caselock(record) and record.name != STEP_LOGGER_NAME and record.levelno > logging.INFO:
            line = record.getMessage()
        else:
            return
        from caselock.runtime.progress import write_line

        with suppress(OSError, ValueError):
            write_line(line)


class SharedFileHandler(RedactingHandler):
    """Appends to an owner-only file that any number of processes write and rotate.

    The standard `RotatingFileHandler` keeps its file open, so it writes to a file that another process has
    rotated. This one opens the file for each line, and rotates under a lock that it never waits for.

    Args:
        path: The file. Its directory is created if the parent of that exists.
        max_bytes: The size at which the file is renamed to `path.1`.
        backup_count: How many rotated files are retained.
    """

    def __init__(self, path: Path, max_bytes: int = _MAX_BYTES, backup_count: int = _BACKUP_COUNT) -> None:
        super().__init__()
        self.path, self.max_bytes, self.backup_count = path.absolute(), max_bytes, backup_count

    def emit(self, record: logging.LogRecord) -> None:
        """Append `record`. It is dropped if the file cannot be written, as on a full disk."""
        line = f"{self.format(record)}\n".encode(errors="replace")
        with suppress(OSError):  # includes filelock.Timeout: another process is rotating
            self._rotate_if_full()
        with suppress(OSError):
            self.path.parent.mkdir(mode=0o700, exist_ok=True)
            descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, line)
            finally:
                os.close(descriptor)

    def _rotate_if_full(self) -> None:
        if self.path.stat().st_size < self.max_bytes:
            return
        from filelock import FileLock

        with FileLock(self.path.with_suffix(".lock"), mode=0o600, blocking=False):
            if self.path.stat().st_size < self.max_bytes:  # another process has just rotated it
                return
            for index in reversed(range(self.backup_count)):
                with suppress(FileNotFoundError):
                    Path(f"{self.path}.{index}" if index else self.path).replace(f"{self.path}.{index + 1}")


@contextmanager
def log_to_console(verbose: bool) -> Iterator[None]:
    """Print warnings, and if `verbose` every step, on standard error. An enclosing call takes precedence."""
    with ExitStack() as stack:
        if _find_console_handler() is None:
            stack.enter_context(_attach_handler(ConsoleHandler(verbose)))
        yield


@contextmanager
def log_to_workspace(workspace_directory: Path) -> Iterator[None]:
    """Append every line of the block to `LOG_FILE` in `workspace_directory`.

    Python warnings are treated as messages of libraries, since a service's standard error is also a log.
    """
    with ExitStack() as stack:
        stack.enter_context(_attach_handler(SharedFileHandler(workspace_directory / LOG_FILE)))
        if os.environ.get(_VERBOSE_VARIABLE):
            stack.enter_context(log_to_console(verbose=True))
        # logging.captureWarnings does nothing once it has been called, even if its hook was replaced since.
        stack.callback(setattr, warnings, "showwarning", warnings.showwarning)
        warnings.showwarning = _log_warning
        yield


def get_logging_environment() -> dict[str, str]:
    """Return the environment variables that make flow runs in child processes as verbose as this one."""
    handler = _find_console_handler()
    return {_VERBOSE_VARIABLE: "1"} if handler and handler.verbose else {}


def _log_warning(message: Warning | str, *_: object, **__: object) -> None:
    logging.getLogger("py.warnings").warning("%s", message)


@contextmanager
def _attach_handler(handler: logging.Handler) -> Iterator[None]:
    package_logger = logging.getLogger("caselock")
    previous_level = package_logger.level
    package_logger.setLevel(logging.INFO)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        package_logger.setLevel(previous_level)


def _find_console_handler() -> ConsoleHandler | None:
    return next((handler for handler in logging.root.handlers if isinstance(handler, ConsoleHandler)), None)


def _is_from_caselock(record: logging.LogRecord) -> bool:
    return record.name.partition(".")[0] == "caselock"
