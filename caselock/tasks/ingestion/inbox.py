"""Ingestion of the files in the inbox."""

import errno
import logging
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

from caselock.errors import CaselockError, FileError
from caselock.intake.delimited import read_delimited
from caselock.intake.fhir import is_bundle
from caselock.intake.headers import ColumnRequest, MissingColumnsError
from caselock.intake.hl7.files import is_message_file
from caselock.intake.redaction import RedactedFile, join_remainder, redact_file
from caselock.intake.table import READERS, DamagedFileError, format_file_name, get_format, load_bytes
from caselock.intake.truncation import find_open_files, is_truncated
from caselock.runtime.step_logging import BATCH_COUNTS, log_event, log_step
from caselock.schemas.columns import Column
from caselock.schemas.records import BatchSummary, CheckResult, InboxSummary
from caselock.storage.batches import record_inbox_state
from caselock.storage.files import write_private
from caselock.storage.outcomes import get_last_event
from caselock.storage.unmatched import read_unmatched_outcomes
from caselock.tasks.erasure.received_files import erase_from_copy
from caselock.tasks.erasure.repeats import find_erased_in_file
from caselock.tasks.fhir.ingestion import ingest_bundle, redact_bundle
from caselock.tasks.hl7.apply import apply_pending_messages
from caselock.tasks.hl7.receive import build_archive_note, ingest_message_file, is_truncated_message_file
from caselock.tasks.ingest_cases import build_case_request, ingest_cases
from caselock.tasks.ingestion.archive import (
    Receipt,
    archive_file,
    archive_rejected_file,
    create_stamp,
    load_receipts,
)
from caselock.tasks.ingestion.outcomes import build_outcome_request, ingest_outcomes
from caselock.tasks.scoring.outbox_deferral import defer_outbox_refresh
from caselock.tasks.study import Study

TRUNCATED_WAIT_FACTOR = 120
"""A visibly truncated file waits this many times `settle_seconds` for its remainder: by default 10 min."""
_UNFINISHED_SUFFIXES = (".tmp", ".part", ".partial", ".crdownload", ".filepart")
_OUTCOME_FIELDS = ("endpoint", "label", "reported_at")
_SUMMED_FIELDS = {"received", "accepted", "repeated", "quarantined", "unmatched_outcomes"}

type FileState = tuple[float, int]
"""A file's modification time and size."""


@dataclass(frozen=True)
class _Delivery:
    """Unread bytes: a file in the inbox, or the end of a spooled file that has grown.

    Attributes:
        path: The file that holds them.
        inbox_name: The path at which it arrived, relative to the inbox.
        state: Its modification time and size when it was found.
        previous: The receipt of the last file of that name, which these bytes may continue.
        offset: The position of the first unread byte.
    """

    path: Path
    inbox_name: str
    state: FileState
    previous: Receipt | None
    offset: int = 0

    def has_changed(self) -> bool:
        return _read_state(self.path) != self.state


@log_step("ingest inbox", "files", "rejected_files", "still_being_written", "incomplete_files", *BATCH_COUNTS)
def ingest_inbox(study: Study, settled_files: Mapping[Path, FileState] | None = None) -> InboxSummary:
    """Ingest and archive each complete file in the inbox, oldest first.

    A file's columns determine whether it holds cases, outcomes or both. A matrix is in the directory named
    after its layer. Matrices are read last, because stored case ids determine their orientation.

    Args:
        study: The study.
        settled_files: The files that a watcher has seen unchanged for `settle_seconds`. Any other is left
            for a later run. Default: wait until the newest modification time is that old.
    """
    workspace = study.workspace
    totals: Counter[str] = Counter()
    failed_rows: Counter[str] = Counter()
    with workspace.lock_inbox():
        unwatched = [d for d in _find_deliveries(study) if settled_files is None or d.offset]
    # Outside the lock, because an idle holder makes other commands time out.
    _wait_until_settled([delivery.state for delivery in unwatched], study.settings.intake.settle_seconds)
    initial_states = {delivery.path: delivery.state for delivery in unwatched} | dict(settled_files or {})
    with workspace.lock_inbox(), defer_outbox_refresh(workspace):
        apply_pending_messages(study)  # acknowledged by an HL7 listener that has stopped since
        deliveries = _find_deliveries(study)
        open_paths = find_open_files([delivery.path for delivery in deliveries])
        for delivery in deliveries:
            if delivery.state != initial_states.get(delivery.path) or delivery.has_changed():
                totals["still_being_written"] += delivery.path.exists()
                continue
            with _assemble_file(study, delivery) as path:
                if delivery.path in open_paths or _should_wait_for_remainder(study, delivery, path):
                    totals["incomplete_files"] += 1
                    continue
                summaries, rejection = _ingest_file(study, path, _get_layer(study, delivery))
                for summary in summaries:
                    totals.update(summary.model_dump(include=_SUMMED_FIELDS))
                    failed_rows.update({f"{summary.kind}: {c.check}": c.failed_rows for c in summary.checks})
                # A file that stays, as after a kill, is read again, and its stored rows count as repeated.
                if delivery.has_changed():
                    totals["still_being_written"] += 1
                    continue
                totals["files"] += 1
                if rejection is None:
                    _archive_delivery(study, delivery, path, summaries)
                else:
                    totals["rejected_files"] += 1
                    log_event("inbox file rejected", logging.WARNING)
                    _reject_delivery(study, delivery, rejection)
        with workspace.ledger() as ledger:
            record_inbox_state(ledger, is_stalled=totals["incomplete_files"] > 0)
            if totals["unmatched_outcomes"]:  # a later file may have brought their cases
                remaining = read_unmatched_outcomes(ledger, get_last_event(ledger))
                totals["unmatched_outcomes"] = min(totals["unmatched_outcomes"], remaining.height)
    checks = tuple(CheckResult(check=name, failed_rows=rows) for name, rows in failed_rows.most_common())
    return InboxSummary(**totals, checks=checks)


def list_inbox_files(inbox: Path) -> dict[Path, FileState]:
    """Return the modification time and size of each file in `inbox` that is not hidden or temporary."""
    states = {}
    for path in inbox.rglob("*"):
        is_hidden = any(part.startswith((".", "~$")) for part in path.relative_to(inbox).parts)
        is_temporary = path.suffix.lower() in _UNFINISHED_SUFFIXES
        if not is_hidden and not is_temporary and path.is_file() and (state := _read_state(path)):
            states[path] = state
    return states


def _read_state(path: Path) -> FileState | None:
    try:
        status = path.stat()
    except FileNotFoundError:  # renamed by its sender just now
        return None
    return status.st_mtime, status.st_size


def _find_deliveries(study: Study) -> list[_Delivery]:
    receipts = load_receipts(study.workspace)
    deliveries = [
        _Delivery(receipt.spool_path, receipt.inbox_name, state, receipt, receipt.byte_count)
        for receipt in receipts
        if receipt.has_late_bytes() and (state := _read_state(receipt.spool_path))
    ]
    latest_receipts = {receipt.inbox_name: receipt for receipt in receipts}
    for path, state in list_inbox_files(study.workspace.inbox).items():
        name = path.relative_to(study.workspace.inbox).as_posix()
        deliveries.append(_Delivery(path, name, state, latest_receipts.get(name)))
    return sorted(deliveries, key=lambda d: (_get_layer(study, d) is not None, d.state[0], d.inbox_name))


def _get_layer(study: Study, delivery: _Delivery) -> str | None:
    directory_name = Path(delivery.inbox_name).parent.name.lower()
    return directory_name if directory_name in study.matrix_layers else None


def _wait_until_settled(states: Iterable[FileState], settle_s: float) -> None:
    newest = max((modified_at for modified_at, _ in states), default=0)
    time.sleep(min(max(newest + settle_s - time.time(), 0), settle_s))


@contextmanager
def _assemble_file(study: Study, delivery: _Delivery) -> Iterator[Path]:
    """Yield a file with the delivery's bytes, after those of the archived file that they continue, if any."""
    previous, name = delivery.previous, Path(delivery.inbox_name).name
    data = None
    if previous is not None:
        with suppress(FileError, OSError), delivery.path.open("rb") as file:
            if delivery.offset:
                file.seek(delivery.offset)
                data = file.read()
            if _is_delimited(Path(name)) and previous.archive_path.is_file():
                prefix = load_bytes(previous.archive_path)
                remainder = load_bytes(delivery.path) if data is None else data
                requests = [build_case_request(study), build_outcome_request(study)]
                request = ColumnRequest([] if _get_layer(study, delivery) else _list_id_columns(requests))
                data = join_remainder(prefix, remainder, request) or data
    if data is None:
        yield delivery.path
        return
    with tempfile.TemporaryDirectory(dir=study.workspace.root / "spool", prefix=".joining-") as directory:
        (path := Path(directory, name)).write_bytes(data)
        yield path


def _list_id_columns(requests: Sequence[ColumnRequest]) -> list[Column]:
    return [
        Column(name=request.get_header(column), kind="id")
        for request in requests
        for column in request.columns
        if column.kind == "id"
    ]


def _is_delimited(path: Path) -> bool:
    return READERS.get(path.suffix.lower()) is read_delimited


def _should_wait_for_remainder(study: Study, delivery: _Delivery, path: Path) -> bool:
    """Return whether the file is visibly truncated, and recent enough for its sender to complete it."""
    # The change time is set by this machine, so a sender's fast clock cannot prolong the wait.
    modified_at = min(delivery.state[0], delivery.path.stat().st_ctime)
    if time.time() - modified_at >= TRUNCATED_WAIT_FACTOR * study.settings.intake.settle_seconds:
        return False
    if is_message_file(path):
        return is_truncated_message_file(path)
    if get_format(path) not in READERS and not _get_layer(study, delivery):
        return False
    try:
        return is_truncated(load_bytes(path), get_format(path))
    except FileError as error:
        return isinstance(error, DamagedFileError)


def _ingest_file(study: Study, path: Path, layer: str | None) -> tuple[list[BatchSummary], str | None]:
    """Return the batches that were stored, and the reason if the file or a part of it was rejected."""
    if is_message_file(path):
        messages = _try_ingest(ingest_message_file, study, path)
        return ([], str(messages)) if isinstance(messages, FileError) else ([messages], None)
    if layer:
        from caselock.tasks.omics.ingest import ingest_matrix

        samples = _try_ingest(partial(ingest_matrix, layer=layer), study, path)
        return ([], str(samples)) if isinstance(samples, FileError) else ([samples], None)
    if is_bundle(path):
        bundle = _try_ingest(ingest_bundle, study, path)
        return ([], str(bundle)) if isinstance(bundle, FileError) else (list(bundle.batches), None)
    request = build_outcome_request(study)
    outcome_headers = [
        request.get_header(column) for column in request.columns if column.name in _OUTCOME_FIELDS
    ]
    cases = _try_ingest(partial(ingest_cases, outcome_headers=outcome_headers), study, path)
    if isinstance(cases, FileError) and not isinstance(cases, MissingColumnsError):
        return [], str(cases)
    summaries = [] if isinstance(cases, FileError) else [cases]
    outcomes = _try_ingest(ingest_outcomes, study, path)
    if not isinstance(outcomes, FileError):
        return [*summaries, outcomes], None
    if isinstance(outcomes, MissingColumnsError) and "label" in outcomes.missing:
        return summaries, None if summaries else str(cases)
    return summaries, ("Its cases were taken, but not its outcomes.\n" if summaries else "") + str(outcomes)


def _try_ingest[Result](
    ingest: Callable[[Study, Path], Result], study: Study, path: Path
) -> Result | FileError:
    try:
        return ingest(study, path)
    except FileError as error:
        return error
    except CaselockError, OSError, MemoryError:
        raise  # the file is not at fault, so it stays for the next run
    except Exception:
        # If it stayed in the inbox, it would block every later file at every run.
        return FileError(f"{format_file_name(path)}: caselock failed on this file.\n{traceback.format_exc()}")


def _archive_delivery(
    study: Study, delivery: _Delivery, path: Path, summaries: Sequence[BatchSummary]
) -> None:
    builders: dict[str, Callable[[Study], ColumnRequest]] = {
        "cases": build_case_request,
        "outcomes": build_outcome_request,
    }
    requests = [builders[summary.kind](study) for summary in summaries if summary.kind in builders]
    try:
        redacted: RedactedFile | None
        if is_bundle(path):
            redacted = RedactedFile(f"{path.name.partition('.')[0]}.jsonl", redact_bundle(study, path))
        else:
            redacted = redact_file(path, requests, study.settings.intake) if requests else None
    except FileError as error:
        _reject_delivery(
            study, delivery, f"Its rows were taken, but its other columns could not be removed.\n{error}"
        )
        return
    content, name = (redacted.data, redacted.name) if redacted else (path, path.name)
    if summaries and summaries[0].kind == "messages":
        content, name = build_archive_note(summaries[0]), f"{path.name}.txt"
    inbox_name = delivery.inbox_name
    if erased := find_erased_in_file(study, path, inbox_name):
        content = erase_from_copy(
            study, content if isinstance(content, bytes) else content.read_bytes(), name, erased
        )
        inbox_name, name = erased.replace_ids(inbox_name), erased.replace_ids(name)
    try:
        archive_file(study.workspace, delivery.path, inbox_name, delivery.state[1], content, name)
    except OSError as error:
        # Its rows are committed, so a full disk is no failure: a later run finishes the archiving.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


def _reject_delivery(study: Study, delivery: _Delivery, reason: str) -> None:
    stamp, path = create_stamp(), Path(delivery.inbox_name)
    if erased := find_erased_in_file(study, delivery.path, delivery.inbox_name):
        write_private(delivery.path, erase_from_copy(study, delivery.path.read_bytes(), path.name, erased))
        path = Path(erased.replace_ids(delivery.inbox_name))
        reason = "It had an erased patient, who was removed. `caselock ingest` shows why it is rejected."
    counts = dict.fromkeys(("received", "accepted", "repeated", "quarantined"), 0)
    # The reason may quote undeclared cells, which must not enter the ledger.
    rejection = f"See archive/rejected/{stamp}.txt"
    row = {"file_name": format_file_name(path), **counts, "checks": "{}", "rejection": rejection}
    with study.workspace.ledger() as ledger:
        ledger.append("reject file", {"batches": pl.DataFrame([row])})
    if delivery.offset:
        reason += f"\nIts first {delivery.offset:,} bytes were ingested earlier, and are now zeros."
    archive_rejected_file(study.workspace, delivery.path, stamp, path.name, reason)
