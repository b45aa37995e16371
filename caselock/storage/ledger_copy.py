"""Long reads on a private copy of the ledger, so that they never delay a writer or a suspension."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import duckdb

from caselock.storage.audit import DamagedCopyError
from caselock.storage.derived_files import create_derived_directory
from caselock.storage.engine import open_database
from caselock.storage.ledger import Ledger
from caselock.storage.workspace import Workspace

COPY_ERRORS = (DamagedCopyError, duckdb.Error)
"""What reading a copy may raise if the ledger is damaged. Only the ledger itself can confirm that."""
_DISK_SPACE_FACTOR = 3


def read_copy_of_ledger[Result](
    workspace: Workspace,
    read: Callable[[Ledger], Result],
    allow_damaged: bool,
    max_wait_s: float = float("inf"),
) -> Result:
    """Return the result of `read` on a copy of the ledger, which is locked only while it is being copied.

    If there is no disk space for a copy, or the copy is damaged, `read` runs on the locked ledger instead.
    `Workspace.ledger` documents the other parameters and the errors.
    """
    with ExitStack() as stack:
        with workspace.ledger(True, allow_damaged, max_wait_s) as ledger:
            if (copy := copy_ledger(stack, ledger)) is None:
                return read(ledger)
        with suppress(*COPY_ERRORS):
            return read(copy[0])
    with workspace.ledger(True, allow_damaged, max_wait_s) as ledger:
        return read(ledger)


def copy_ledger(stack: ExitStack, ledger: Ledger) -> tuple[Ledger, IO[bytes]] | None:
    """Return a read-only copy of `ledger` and its file, which stay open until `stack` closes.

    On POSIX the file loses its name once it is open, so a kill leaves no patient data behind.

    Returns:
        None if `ledger` is damaged, or if a copy would leave a writer short of disk space.
    """
    source = ledger.workspace.ledger_file
    if ledger.problems or shutil.disk_usage(source).free < _DISK_SPACE_FACTOR * source.stat().st_size:
        return None
    with suppress(OSError, duckdb.Error), ExitStack() as resources:
        directory = Path(tempfile.mkdtemp(prefix="copy-", dir=create_derived_directory(ledger.workspace)))
        resources.callback(shutil.rmtree, directory, ignore_errors=True)
        sources = [path for path in (source, Path(f"{source}.wal")) if path.exists()]
        paths = [shutil.copyfile(path, directory / path.name) for path in sources]
        file = resources.enter_context(paths[0].open("rb"))
        copy = Ledger(
            resources.enter_context(open_database(paths[0], read_only=True)), ledger.workspace, True
        )
        for path in paths:
            with suppress(PermissionError):  # Windows cannot delete an open file
                path.unlink()
        copy.is_copy = True
        copy.correct_times()
        stack.push(resources.pop_all())
        return copy, file
    return None
