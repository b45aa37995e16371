"""Opening the ledger: locking, migration, and verification of whatever changed since it was last closed."""

import hashlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import duckdb

from caselock.errors import CaselockError, IntegrityError, LockTimeoutError
from caselock.storage import audit, faults
from caselock.storage.controls import record_pending_suspension
from caselock.storage.engine import Database, open_database
from caselock.storage.file_lock import Timeouts, acquire_lock, get_timeouts
from caselock.storage.ledger import DAMAGE_REMEDY, Ledger, overwrite_small_file
from caselock.storage.migrate import apply_migrations, list_missing_columns, read_migrations
from caselock.storage.outbox import recall_releases

if TYPE_CHECKING:
    from caselock.storage.workspace import Workspace

_HEADER_BYTES = 3 * 4096  # DuckDB's file headers, which count its checkpoints
_RETRY_INTERVAL_S = 0.2
_ENVIRONMENT_ERROR = re.compile(
    "No space left|not enough space|File too large|quota exceeded|Permission denied|Read-only file|"
    "Too many open files|Could not write",
    re.IGNORECASE,
)
_STORAGE_ERRORS = ("IO", "Transaction", "Fatal", "Serialization", "DataCorruption")

type LedgerOpener = Callable[[], AbstractContextManager[Ledger]]

_logger = logging.getLogger(__name__)


@contextmanager
def open_ledger(
    workspace: Workspace, read_only: bool, allow_damaged: bool, timeouts: Timeouts
) -> Iterator[Ledger]:
    """Lock and open the ledger. `Workspace.ledger` documents the parameters.

    Closing stores a fingerprint of the files. If it still matches at the next opening, only caselock has
    written them, and every row is as verified. Otherwise all rows are verified again.
    """
    lock_file = workspace.ledger_file.with_suffix(".lock")
    with ExitStack() as stack:
        try:
            if read_only:
                stack.enter_context(acquire_lock(lock_file, workspace.lock_holders, timeouts, shared=True))
            is_shared = read_only and _is_verified(workspace, _compute_fingerprint(workspace))
            if not is_shared:  # migration and verification write
                stack.close()
                stack.enter_context(acquire_lock(lock_file, workspace.lock_holders, timeouts))
            stack.enter_context(_translate_errors(workspace))
            ledger = stack.enter_context(_open_locked(workspace, read_only, is_shared, timeouts))
        except LockTimeoutError as error:
            if not read_only:
                report_stall(workspace, "ledger-lock", error)
            raise
        if not allow_damaged:
            ledger.require_intact()
        yield ledger


@contextmanager
def lock_ledger(workspace: Workspace) -> Iterator[LedgerOpener]:
    """Hold the ledger of `workspace` exclusively, and yield a function that opens it for writing.

    While it is not open, the holder may replace its file.
    """
    timeouts = get_timeouts()

    @contextmanager
    def open_locked_ledger() -> Iterator[Ledger]:
        with _open_locked(workspace, False, False, timeouts) as ledger:
            ledger.require_intact()
            yield ledger

    lock_file = workspace.ledger_file.with_suffix(".lock")
    with acquire_lock(lock_file, workspace.lock_holders, timeouts), _translate_errors(workspace):
        yield open_locked_ledger


def report_stall(workspace: Workspace, fault: faults.Fault, error: LockTimeoutError) -> None:
    """Record `fault` and recall every release, since outcomes and amendments cannot be recorded meanwhile."""
    recall_releases(workspace)
    faults.record_fault(workspace, fault, str(error).splitlines()[0])


@contextmanager
def _open_locked(
    workspace: Workspace, read_only: bool, is_shared: bool, timeouts: Timeouts
) -> Iterator[Ledger]:
    path = workspace.ledger_file
    if not path.exists():
        if workspace.head_file.exists() or workspace.head_copy_file.exists():
            raise _report_unreadable(workspace, f"{path} is missing.")
        _create_ledger(workspace)
    stack = ExitStack()
    database, fingerprint = _connect_when_free(stack, workspace, is_shared, timeouts)
    ledger, is_checked = Ledger(database, workspace, read_only), False
    try:
        with stack, ledger.resources:
            is_verified = _is_verified(workspace, fingerprint)
            if not (is_verified or is_shared):
                apply_migrations(database.connection, read_migrations())
            if not is_verified or any(audit.find_head_problems(ledger)):
                audit.check_ledger(ledger)
                ledger.is_modified = True
            ledger.correct_times()
            is_checked = True
            if not (read_only or ledger.problems):
                _warn_about_clock(ledger)
                record_pending_suspension(ledger)
            yield ledger
    except duckdb.Error:
        is_checked = False
        raise
    finally:
        if is_checked and ledger.is_modified and not ledger.problems:
            with suppress(OSError):
                overwrite_small_file(workspace.fingerprint_file, _compute_fingerprint(workspace))


def _connect_when_free(
    stack: ExitStack, workspace: Workspace, read_only: bool, timeouts: Timeouts
) -> tuple[Database, bytes]:
    """Wait for any other program that has the file open. Also return the files' fingerprint beforehand."""
    deadline = time.monotonic() + timeouts.idle_s
    while True:
        fingerprint = _compute_fingerprint(workspace)
        try:
            return stack.enter_context(open_database(workspace.ledger_file, read_only)), fingerprint
        except duckdb.Error as error:
            message = str(error)
            if not (isinstance(error, duckdb.ResourceInUseException) or "Could not set lock" in message):
                if _ENVIRONMENT_ERROR.search(message) or isinstance(error, duckdb.OutOfMemoryException):
                    raise
                raise _report_unreadable(workspace, message) from None
        if time.monotonic() >= deadline:
            holder = re.search(r"held in (.*?) \(PID (\d+)\)", message)
            name = f"process {holder[2]} ({Path(holder[1]).name})" if holder else "another program"
            raise LockTimeoutError(
                f"Timed out after {timeouts.idle_s:.0f} s waiting for the ledger, which is open in {name}.\n"
                "Close it there, and try again."
            )
        time.sleep(_RETRY_INTERVAL_S)


@contextmanager
def _translate_errors(workspace: Workspace) -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        if isinstance(error, duckdb.CatalogException | duckdb.BinderException):
            # With an intact schema it is a fault of the query, which must not recall any release.
            if not (missing := _find_missing_column(workspace)):
                raise
            raise _report_unreadable(workspace, f"{missing} is missing or has been changed.") from None
        if type(error).__name__.removesuffix("Exception") not in _STORAGE_ERRORS:
            raise
        if _ENVIRONMENT_ERROR.search(str(error)) or isinstance(error, duckdb.TransactionException):
            # An outcome or amendment that cannot be recorded might have ended a release.
            with suppress(OSError):
                recall_releases(workspace)
            faults.record_fault(workspace, "ledger-write")
            raise CaselockError(
                f"The ledger could not be read or written: {error}\n"
                "Check the free disk space and the files' permissions, and try again."
            ) from None
        raise _report_unreadable(workspace, str(error)) from None


def _find_missing_column(workspace: Workspace) -> str | None:
    try:
        with open_database(workspace.ledger_file, read_only=True) as database:
            return next(iter(list_missing_columns(database.connection)), None)
    except duckdb.Error:
        return "The schema"


def _report_unreadable(workspace: Workspace, cause: str) -> IntegrityError:
    # DuckDB's message may quote a value, so the alarm omits it.
    audit.report_damage(workspace, "ledger.duckdb is missing, truncated or unreadable.")
    return IntegrityError(
        f"The ledger cannot be read, so nothing is released or recorded: {cause}\n{DAMAGE_REMEDY}"
    )


def _compute_fingerprint(workspace: Workspace) -> bytes:
    """Return a digest that changes when DuckDB or any other program writes the ledger or its head.

    Corruption that bypasses the file system is caught by DuckDB's block checksums when the block is read.
    """
    digest = hashlib.sha256(str(len(read_migrations())).encode())
    write_ahead_log = Path(f"{workspace.ledger_file}.wal")
    for path in (workspace.ledger_file, write_ahead_log, workspace.head_file, workspace.head_copy_file):
        try:
            with path.open("rb") as file:
                status = path.stat()
                digest.update(f"{status.st_size} {status.st_mtime_ns}".encode() + file.read(_HEADER_BYTES))
        except FileNotFoundError:
            digest.update(b"missing")
    return digest.hexdigest().encode()


def _is_verified(workspace: Workspace, fingerprint: bytes) -> bool:
    try:
        return workspace.fingerprint_file.read_bytes() == fingerprint
    except FileNotFoundError:
        return False


def _warn_about_clock(ledger: Ledger) -> None:
    step = ledger.timeline.last_step
    if step is not None and step >= ledger.value("SELECT count(*) FROM audit"):
        _logger.warning(
            "The system clock is behind times in the ledger. Check it, and see `caselock status`."
        )


def _create_ledger(workspace: Workspace) -> None:
    """Build it under another name: a file whose writer is killed inside the header never opens again."""
    temporary_path = workspace.ledger_file.with_name(f"new-{workspace.ledger_file.name}")
    for leftover in workspace.root.glob(f"{temporary_path.name}*"):
        leftover.unlink()
    with open_database(temporary_path) as database:
        apply_migrations(database.connection, read_migrations())
        Ledger(database, workspace, read_only=False).commit_event("create", {})
    temporary_path.chmod(0o600)
    temporary_path.replace(workspace.ledger_file)
