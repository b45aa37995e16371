"""Applying stored messages to the ledger, through the same ingestion as files.

Actions are grouped into steps that each need one ingestion. The steps are stored before the first starts, and
each is marked when it ends. After a kill only one step is in doubt, and repeating it changes nothing.
"""

import hashlib
import io
import logging
import sqlite3
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import groupby

import polars as pl

from caselock.errors import CaselockError, FileError
from caselock.intake.frames import FramePath
from caselock.runtime.step_logging import BATCH_COUNTS, log_event, log_step
from caselock.schemas.messages import Action
from caselock.schemas.records import BatchSummary
from caselock.storage import hl7_spool
from caselock.storage.hl7_spool import StoredAction
from caselock.storage.messages import quarantine_messages, record_messages
from caselock.tasks.erasure.repeats import erase_repeated_messages
from caselock.tasks.hl7.resolve import Resolver, extract_patient_id, get_match_id
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.cancellations import cancel_case, reinstate_case
from caselock.tasks.ingestion.identifiers import UnknownIdError
from caselock.tasks.ingestion.merges import merge_patients
from caselock.tasks.ingestion.outcomes import build_outcome_request, ingest_outcomes
from caselock.tasks.scoring.outbox_deferral import defer_outbox_refresh
from caselock.tasks.scoring.worklist import refresh_outbox
from caselock.tasks.study import Study

ACTOR = "HL7 interface"
CONTENT_RETENTION = timedelta(days=30)
_MAX_PLANNED_ACTIONS = 5_000
_ID_FIELDS = {"case_id", "patient_id", "endpoint"}
_SUMMED_FIELDS = {*BATCH_COUNTS, "amended", "released", "unmatched_outcomes"}


def apply_pending_messages(study: Study, max_plans: int | None = None) -> Counter[str]:
    """Apply the stored messages that are not in the ledger yet. The caller holds the inbox lock.

    Args:
        study: The study.
        max_plans: Stop after this many plans, so that a continuous feed cannot hold the lock indefinitely.

    Returns:
        The sums of the batches' counts of rows.

    Raises:
        CaselockError: The ledger or the settings cannot be used. The remaining messages stay pending.
    """
    totals: Counter[str] = Counter()
    if not hl7_spool.get_spool_path(study.workspace).exists():
        return totals
    with hl7_spool.open_spool(study.workspace) as spool, defer_outbox_refresh(study.workspace):
        hl7_spool.delete_old_content(spool, datetime.now(UTC) - CONTENT_RETENTION)
        plan_count = 0
        while hl7_spool.has_pending_messages(spool) and plan_count != max_plans:
            _apply_plan(study, spool, totals)
            plan_count += 1
    return totals


@log_step("apply messages", count_name="messages")
def _apply_plan(study: Study, spool: sqlite3.Connection, totals: Counter[str]) -> int:
    if not hl7_spool.read_next_step(spool):
        hl7_spool.store_plan(spool, plan_steps(hl7_spool.read_unplanned_actions(spool, _MAX_PLANNED_ACTIONS)))
    while step := hl7_spool.read_next_step(spool):
        _apply_step(study, spool, step, totals)
        erase_repeated_messages(study, [stored.action for stored in step])
        hl7_spool.mark_actions_applied(spool, step)
    if messages := hl7_spool.read_completed_messages(spool):
        with study.workspace.ledger() as ledger:
            record_messages(ledger, messages)
        hl7_spool.mark_messages_applied(spool, messages)
    return len(messages)


def plan_steps(actions: Sequence[StoredAction]) -> list[list[StoredAction]]:
    """Group `actions` into few steps, each of one kind and one set of columns.

    The actions of one case keep their order, and no action moves past a merge.
    """
    steps: list[list[StoredAction]] = []
    indices_by_signature: dict[tuple[object, ...], list[int]] = {}
    last_indices: dict[str, dict[str | None, int]] = {}
    last_merge_index = -1
    for stored in actions:
        action = stored.action
        if action.kind == "merge":
            if last_merge_index < max(len(steps) - 1, 0):
                steps.append([])
            last_merge_index = len(steps) - 1
            steps[-1].append(stored)
            continue
        by_endpoint = last_indices.setdefault(get_match_id(action), {}) if action.case_id else {}
        # The outcomes of different endpoints do not depend on each other.
        dependencies = (
            i for key, i in by_endpoint.items() if not (key and action.endpoint) or key == action.endpoint
        )
        after_index = max([last_merge_index, *dependencies])
        indices = indices_by_signature.setdefault(
            (action.kind, action.is_correction, *_list_inputs(action)), []
        )
        if not indices or indices[-1] <= after_index:
            indices.append(len(steps))
            steps.append([])
        by_endpoint[action.endpoint] = index = next(i for i in indices if i > after_index)
        steps[index].append(stored)
    return steps


def _list_inputs(action: Action) -> list[str]:
    """An absent column leaves a stored input as it is, so each set of columns needs its own table."""
    return sorted({*action.values, *action.finalized} - {"accessioned_at"}) if action.kind == "case" else []


def _apply_step(
    study: Study, spool: sqlite3.Connection, step: list[StoredAction], totals: Counter[str]
) -> None:
    kind = step[0].action.kind
    if kind == "merge":
        for stored in step:
            ids = (
                extract_patient_id(study, str(text))
                for text in (stored.action.merged_id, stored.action.patient_id)
            )
            with suppress(UnknownIdError):  # an ADT feed covers the whole hospital
                merge_patients(study, next(ids), next(ids), ACTOR, f"Message {stored.message_id}.")
        return
    resolver = Resolver.load(study, spool, step)
    if not (resolved := [*filter(None, map(resolver.resolve_action, step))]):
        return
    reason = f"{_name_batch(step)}."
    if kind in ("case", "outcome"):
        if reinstated := [str(s.action.case_id) for s in resolved if resolver.is_reinstated(s.action)]:
            reinstate_case(study, reinstated, ACTOR, reason)
        # A row without a time waits for its order, whereas an empty cell would be invalid.
        for _, rows in groupby(sorted(resolved, key=_lacks_time), _lacks_time):
            for summary in _ingest_isolating_failures(study, list(rows), resolver.study.column_headers):
                totals.update(summary.model_dump(include=_SUMMED_FIELDS))
        return
    if faults := [(s.message_id, _describe_fault(s)) for s in resolved if s.action.fault]:
        sha256 = hashlib.sha256(" ".join(map(_identify_action, step)).encode()).hexdigest()
        with study.workspace.ledger() as ledger:
            quarantine_messages(ledger, _name_batch(step), sha256, faults)
            refresh_outbox(study, ledger)
        totals["quarantined"] += len(faults)
    case_ids = [
        match_id
        for s in resolved
        if not s.action.fault and (match_id := get_match_id(s.action)) in resolver.received_ids
    ]
    if case_ids:
        cancel_case(study, case_ids, ACTOR, reason)


def _lacks_time(stored: StoredAction) -> bool:
    return stored.action.kind == "case" and "accessioned_at" not in stored.action.values


def _ingest_isolating_failures(
    study: Study, rows: list[StoredAction], case_headers: Mapping[str, str]
) -> list[BatchSummary]:
    """Ingest `rows`. One that makes ingestion fail is quarantined, so that it blocks no later message."""
    try:
        return [_ingest_rows(study, rows, case_headers)]
    except Exception as error:
        if isinstance(error, CaselockError | OSError | MemoryError) and not isinstance(error, FileError):
            raise  # the messages are not at fault
        log_event("message rows failed", logging.WARNING, rows=len(rows), error=type(error).__name__)
        cause = str(error) if isinstance(error, FileError) else f"caselock failed ({type(error).__name__})."
    if middle := len(rows) // 2:
        halves = (rows[:middle], rows[middle:])
        return [
            summary for half in halves for summary in _ingest_isolating_failures(study, half, case_headers)
        ]
    action = rows[0].action
    # The label stays, so that a report that may be positive still withholds its rule-out.
    values = {name: text if name == "label" else None for name, text in action.values.items()}
    bare = action.model_copy(update={"values": values, "fault": action.fault or " ".join(cause.split())})
    return [_ingest_rows(study, [replace(rows[0], action=bare)], case_headers)]


def _ingest_rows(study: Study, rows: Sequence[StoredAction], case_headers: Mapping[str, str]) -> BatchSummary:
    first = rows[0].action
    if first.kind == "case":
        headers = {name: case_headers.get(name, name) for name in ("case_id", "patient_id", *first.values)}
    else:
        request = build_outcome_request(study)
        headers = {c.name: request.get_header(c) for c in request.columns if not c.name.startswith("#")}
    records = [stored.action.model_dump(include=_ID_FIELDS) | stored.action.values for stored in rows]
    columns = {header: [record.get(name) for record in records] for name, header in headers.items()}
    # This makes the table's digest that of these very messages, so that ingestion recognizes a repetition
    # after a kill, and does not take a correction back to an earlier value for one.
    columns["#"] = [*map(_identify_action, rows)]
    pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String)).write_parquet(buffer := io.BytesIO())
    path = FramePath(_name_batch(rows))
    path.data = buffer.getvalue()
    path.faults = pl.Series([s.action.fault and _describe_fault(s) for s in rows], dtype=pl.String)
    if first.kind == "case":
        return ingest_cases(study, path, amend=first.is_correction)
    return ingest_outcomes(study, path)


def _identify_action(stored: StoredAction) -> str:
    return f"{stored.action_id}@{stored.received_at.isoformat()}"


def _describe_fault(stored: StoredAction) -> str:
    return f"Message {stored.message_id}: {stored.action.fault}"


def _name_batch(rows: Sequence[StoredAction]) -> str:
    first, last = rows[0].message_id, rows[-1].message_id
    return f"HL7 message {first}" if first == last else f"HL7 messages {first} to {last}"
