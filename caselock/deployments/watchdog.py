"""A thread in `serve` that raises the alarms that a hung run cannot raise itself."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context

from caselock.errors import LockTimeoutError
from caselock.flows.alarms import (
    check_dropped_ticks,
    emit_fault_alarms,
    emit_service_alarms,
)
from caselock.storage.connection import report_stall
from caselock.storage.file_lock import acquire_lock, get_timeouts
from caselock.storage.workspace import Workspace

_CHECK_INTERVAL_S = 5

_logger = logging.getLogger(__name__)


@contextmanager
def run_watchdog(workspace: Workspace, *other_checks: Callable[[Workspace], None]) -> Iterator[None]:
    """Check the ticks and the ledger's lock, emit alarms and call `other_checks`, until the block ends."""
    checks = (
        *other_checks,
        check_dropped_ticks,
        emit_fault_alarms,
        emit_service_alarms,
        _probe_ledger_lock,
    )
    stopped = threading.Event()

    def watch_workspace() -> None:
        while not stopped.wait(_CHECK_INTERVAL_S):
            for check in checks:
                try:
                    check(workspace)
                except Exception as error:  # such as an unreachable server; the watchdog must outlive it
                    _logger.warning("The watchdog's %s failed: %s", check.__name__, type(error).__name__)

    # Prefect's settings are context variables, which a new thread does not inherit.
    threading.Thread(target=copy_context().run, args=(watch_workspace,), daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _probe_ledger_lock(workspace: Workspace) -> None:
    try:
        with acquire_lock(workspace.ledger_file.with_suffix(".lock"), workspace.lock_holders, get_timeouts()):
            pass
    except LockTimeoutError as error:
        report_stall(workspace, "ledger-lock", error)
        emit_fault_alarms(workspace)
