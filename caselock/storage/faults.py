"""Faults and suspension requests, stored as files because the ledger may be locked or damaged."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, Field

from caselock.schemas.safety import Alarm, Scope
from caselock.storage.file_lock import is_lock_held
from caselock.storage.files import write_private

if TYPE_CHECKING:
    from caselock.storage.workspace import Workspace

Fault = Literal[
    "damaged-ledger",
    "damaged-file",
    "ledger-lock",
    "ledger-write",
    "inbox-lock",
    "erasure",
    "outbox",
    "dropped-ticks",
]
_SUMMARIES: dict[Fault, str] = {
    "damaged-ledger": "The ledger fails verification, so nothing is released or recorded.",
    "damaged-file": "A stored model or profile fails verification, so nothing is released.",
    "ledger-lock": "A wait for the ledger timed out, so nothing is released until the next scoring.",
    "ledger-write": "The ledger could not be written, so nothing is released. Check the free disk space.",
    "inbox-lock": "A wait for the inbox timed out, so its files are not being read.",
    "outbox": "The outbox is out of date, and may lack cases. Run `caselock score`.",
    "erasure": "An erasure is not finished, so patient data may remain. Run `caselock erase` again.",
    "dropped-ticks": "Scheduled runs were dropped, because an earlier run had not ended.",
}


class SuspensionRequest(BaseModel):
    """A suspension that the ledger does not record yet. Until it does, nothing at all is released."""

    by: str = "unknown"
    reason: str = "The name and reason could not be stored."
    endpoint: str | None = None
    """None suspends the study."""
    scope: Scope = Scope()
    requested_at: datetime = Field(default_factory=lambda: datetime.now(UTC))


def record_fault(workspace: Workspace, fault: Fault, detail: str = "") -> None:
    """Store `fault` until `clear_fault`. `detail` reaches Prefect, so it must contain no patient data."""
    with suppress(OSError):
        _write_marker(_get_fault_file(workspace, fault), detail)


def clear_fault(workspace: Workspace, fault: Fault) -> None:
    """Remove `fault`, if it is recorded."""
    _get_fault_file(workspace, fault).unlink(missing_ok=True)


def has_fault(workspace: Workspace, fault: Fault) -> bool:
    """Return whether `fault` is recorded."""
    return _get_fault_file(workspace, fault).exists()


def read_fault_detail(workspace: Workspace, fault: Fault) -> str | None:
    """Return the detail of `fault`, which may be empty, or None if it is not recorded."""
    try:
        return _get_fault_file(workspace, fault).read_text("utf-8", "replace")
    except FileNotFoundError:
        return None


def read_fault_alarms(workspace: Workspace) -> list[Alarm]:
    """Return an alarm for each recorded fault and for a pending suspension, without opening the ledger."""
    alarms = []
    for fault, summary in _SUMMARIES.items():
        detail = read_fault_detail(workspace, fault)
        if detail is not None and not ((fault, detail) == ("outbox", "") and _is_refresh_pending(workspace)):
            alarms.append(
                Alarm(
                    kind="integrity" if fault.startswith("damaged") else "stalled",
                    subject=fault,
                    message=f"{summary} {detail}".strip(),
                )
            )
    if read_suspension_requests(workspace):
        message = "The study is suspended. The ledger will record this as soon as it can be written."
        alarms.append(Alarm(kind="stalled", subject="suspension", message=message))
    return alarms


def write_suspension_request(workspace: Workspace, request: SuspensionRequest) -> None:
    """Store `request`, for the next process that holds the ledger to record."""
    _write_marker(workspace.state / f"suspension-{time.time_ns()}.json", request.model_dump_json())


def read_suspension_requests(workspace: Workspace) -> dict[Path, SuspensionRequest]:
    """Return the pending requests by file, oldest first. An empty or unreadable file still counts."""
    requests = {}
    for path in sorted(workspace.state.glob("suspension-*.json")):
        try:
            requests[path] = SuspensionRequest.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            continue
        except OSError, ValueError:
            requests[path] = SuspensionRequest()
    return requests


def _is_refresh_pending(workspace: Workspace) -> bool:
    """Return whether a running process is about to refresh the outbox, or has just done so.

    A writer passes through these three states in this order, so it cannot be missed between two checks.
    """
    return (
        is_lock_held(workspace.outbox_commit_file)
        or is_lock_held(workspace.outbox_deferral_file)
        or not has_fault(workspace, "outbox")
    )


def _get_fault_file(workspace: Workspace, fault: Fault) -> Path:
    return workspace.state / f"fault-{fault}"


def _write_marker(path: Path, text: str) -> None:
    """Fall back to an empty file, which needs no free block, on a full disk."""
    with suppress(OSError):
        if text:
            return write_private(path, text.encode(errors="replace"))
    path.parent.mkdir(mode=0o700, exist_ok=True)
    path.touch(mode=0o600)
    return None
