"""Complete verification of the workspace, on demand and on a schedule."""

import time
from datetime import timedelta

from caselock.runtime.step_logging import log_step
from caselock.schemas.records import Verification
from caselock.storage import audit
from caselock.storage.derived_files import delete_derived_files, is_caching_enabled
from caselock.storage.id_index import read_id_index
from caselock.storage.ledger import Ledger
from caselock.storage.ledger_copy import read_copy_of_ledger
from caselock.tasks.study import Study

_VERIFICATION_INTERVAL = timedelta(hours=25)


@log_step("verify", "ok", "events", "rows", "model_files")
def verify_workspace(study: Study, earlier_head: str | None = None) -> Verification:
    """Recompute every digest. A failure raises an alarm and recalls every release.

    It reads a copy of the ledger, so other commands do not wait. Every derived file is computed again.

    Args:
        study: The study.
        earlier_head: A head that was printed earlier, which the chain must still contain.

    Raises:
        IntegrityError: The ledger is missing or unreadable.
    """

    def verify_ledger(ledger: Ledger) -> Verification:
        verification = audit.verify_ledger(ledger, earlier_head)
        if is_caching_enabled(ledger):
            ledger.reads_derived_files = False
            read_id_index(ledger)  # so that the next run need not build it while it holds the ledger
        return verification

    delete_derived_files(study.workspace)
    return read_copy_of_ledger(study.workspace, verify_ledger, allow_damaged=True)


def is_verification_due(study: Study) -> bool:
    """Return whether the last complete verification, or else the workspace, is over 25 hours old."""
    workspace = study.workspace
    marker = workspace.verification_time_file
    reference = marker if marker.exists() else workspace.settings_file
    return abs(time.time() - reference.stat().st_mtime) > _VERIFICATION_INTERVAL.total_seconds()
