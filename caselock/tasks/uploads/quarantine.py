"""Listing and dismissing quarantined rows and unmatched outcomes, for several people at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from caselock.errors import CaselockError, ConflictError
from caselock.storage.batches import count_open_quarantine, find_intake_faults
from caselock.storage.ledger import Ledger
from caselock.storage.outcomes import get_last_event
from caselock.storage.receipts import read_closures
from caselock.storage.unmatched import read_unmatched_outcomes
from caselock.tasks.governance.control import dismiss_quarantined_rows
from caselock.tasks.ingestion.outcomes import dismiss_outcomes
from caselock.tasks.ingestion.withheld import list_unmatched_outcomes
from caselock.tasks.study import Study

CAUSES = {
    "invalid-value": "Invalid value",
    "malformed-row": "Malformed row",
    "truncated-row": "Truncated file",
    "conflicting-rows": "Conflicting rows",
    "conflicting-values": "Systems disagree",
    "disagreeing-reports": "Reports disagree",
    "reused-id": "Reused case id",
    "ambiguous-outcome": "Ambiguous outcome",
}


@dataclass(frozen=True)
class OpenCounts:
    """The numbers of open quarantine rows, and of stored outcomes that match no case."""

    quarantined: int
    unmatched: int


def count_open_items(study: Study, ledger: Ledger) -> OpenCounts:
    """Count what waits for a person."""
    event, unmatched_count = get_last_event(ledger), 0
    if find_intake_faults(ledger).has_unmatched_outcomes:
        unmatched_count = list_unmatched_outcomes(study, ledger, event)["outcome_id"].count()
    return OpenCounts(sum(count_open_quarantine(ledger, event).values()), unmatched_count)


def require_open_rows(ledger: Ledger, quarantine_ids: Sequence[int]) -> None:
    """Raise `ConflictError`, naming who closed it, if one of `quarantine_ids` has been closed."""
    for quarantine_id, status, actor in read_closures(ledger, pl.Series(quarantine_ids)).head(1).iter_rows():
        raise ConflictError(
            f"Nothing was saved, because quarantine entry {quarantine_id} was {status} by {actor} while you "
            "had it open.\nCheck the rows that are still open."
        )


def require_unmatched_outcomes(ledger: Ledger, outcome_ids: Sequence[int]) -> None:
    """Raise `ConflictError` if one of `outcome_ids` is no longer unmatched."""
    if set(outcome_ids) - set(read_unmatched_outcomes(ledger, get_last_event(ledger))["outcome_id"]):
        raise ConflictError(
            "Nothing was saved, because an outcome was matched, amended or dismissed while you had it open.\n"
            "Check the outcomes that are still unmatched."
        )


def dismiss_selection(study: Study, ids: Sequence[int], by: str, reason: str, are_outcomes: bool) -> int:
    """Dismiss the quarantine rows `ids`, or with `are_outcomes` the unmatched outcomes. Return their count.

    Raises:
        ConflictError: Someone else has closed one of them. None is dismissed.
        CaselockError: `ids` is empty, or `reason` is blank.
    """
    if not ids:
        raise CaselockError("Nothing was dismissed.\nSelect at least one row.")
    require_reason(reason)
    try:
        return (dismiss_outcomes if are_outcomes else dismiss_quarantined_rows)(study, ids, by, reason)
    except CaselockError as error:
        if type(error) is CaselockError:
            with study.workspace.ledger(read_only=True) as ledger:
                (require_unmatched_outcomes if are_outcomes else require_open_rows)(ledger, ids)
        raise


def require_reason(reason: str) -> None:
    """Raise `CaselockError` if `reason` is blank."""
    if not reason.strip():
        raise CaselockError("Nothing was saved.\nGive a reason, which is recorded with your name.")
