"""One refresh of the outbox for several consecutive commits, such as those of a tick."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from caselock.runtime.step_logging import describe_error
from caselock.storage import faults
from caselock.storage.file_lock import hold_lock_if_free
from caselock.storage.ledger import Ledger
from caselock.storage.workspace import Workspace
from caselock.tasks.scoring.released_lists import get_outbox_version
from caselock.tasks.scoring.worklist import refresh_outbox
from caselock.tasks.study import Study

MAX_DEFERRAL_S = 10.0

_logger = logging.getLogger(__name__)


@dataclass
class _Deferral:
    """`study` is that of the last deferred request, and `since` the monotonic time of the first."""

    workspace: Workspace
    outbox_version: tuple[object, ...]
    study: Study | None = None
    since: float = 0.0
    lock: ExitStack = field(default_factory=ExitStack)

    def try_deferring(self, study: Study) -> bool:
        # A changed list means that cases were recalled, and they must not stay on the worklist needlessly.
        if not _is_only_outdated(self.workspace) or get_outbox_version(self.workspace) != self.outbox_version:
            return False
        if self.study is None:
            if not self.lock.enter_context(hold_lock_if_free(self.workspace.outbox_deferral_file)):
                return False
            self.since = time.monotonic()
        self.study = study
        return time.monotonic() - self.since < MAX_DEFERRAL_S

    def reset(self) -> None:
        self.study, self.outbox_version = None, get_outbox_version(self.workspace)
        self.lock.close()

    def finish(self) -> None:
        if self.study and faults.has_fault(self.workspace, "outbox"):
            with self.workspace.ledger() as ledger:
                refresh_outbox(self.study, ledger)


_current: ContextVar[_Deferral | None] = ContextVar("outbox_deferral", default=None)


@contextmanager
def defer_outbox_refresh(workspace: Workspace) -> Iterator[None]:
    """Serve the block's calls of `request_outbox_refresh` together, at the latest when it ends.

    Meanwhile the outbox may lack new cases, but it never releases more than the ledger does. If the process
    is killed, the outbox's alarm is raised. A nested block is part of the outer one.
    """
    if (outer := _current.get()) and outer.workspace == workspace:
        yield
        return
    token = _current.set(deferral := _Deferral(workspace, get_outbox_version(workspace)))
    try:
        yield
    except Exception:
        try:
            deferral.finish()
        except Exception as error:  # the block's own error is the one to report
            _logger.warning("The outbox could not be refreshed (%s).", describe_error(error))
        raise
    else:
        deferral.finish()
    finally:
        deferral.lock.close()
        _current.reset(token)


def request_outbox_refresh(study: Study, ledger: Ledger, is_urgent: bool = False) -> None:
    """Call `refresh_outbox`. Within `defer_outbox_refresh` that may happen later, unless `is_urgent`."""
    deferral = _current.get()
    if deferral is None or deferral.workspace != study.workspace:
        refresh_outbox(study, ledger)
    elif is_urgent or not deferral.try_deferring(study):
        refresh_outbox(study, ledger)
        deferral.reset()


def _is_only_outdated(workspace: Workspace) -> bool:
    """A failure to write the outbox has a detail."""
    return faults.read_fault_detail(workspace, "outbox") == ""
