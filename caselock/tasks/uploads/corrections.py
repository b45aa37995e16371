"""Correcting a quarantined row or an unmatched outcome. It is ingested again, as a table of one row."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import polars as pl

from caselock.errors import CaselockError
from caselock.intake.cells import format_cell
from caselock.intake.frames import FramePath, build_frame_path
from caselock.intake.headers import ColumnRequest
from caselock.schemas.records import BatchSummary
from caselock.storage.batches import read_open_quarantine
from caselock.storage.layouts import Layout
from caselock.storage.ledger import Ledger
from caselock.storage.locks import read_active_locks
from caselock.storage.quarantine_history import read_quarantine_history
from caselock.storage.receipts import read_outcome
from caselock.storage.unmatched import count_unmatched_rows
from caselock.tasks.ingest_cases import build_case_request, ingest_cases
from caselock.tasks.ingestion.batch import AMENDS, Batch
from caselock.tasks.ingestion.outcomes import build_outcome_request, ingest_outcomes
from caselock.tasks.ingestion.remapping import has_remapped_inputs
from caselock.tasks.study import Study
from caselock.tasks.uploads.quarantine import require_open_rows, require_reason, require_unmatched_outcomes


class ConfirmationError(CaselockError):
    """A correction names another case, and would replace what is stored about that case."""


@dataclass(frozen=True)
class QuarantinedRow:
    """One quarantined row.

    Attributes:
        record: Its row of `read_quarantine_history`.
        cells: The text of each column that its file had.
        obstacle: Why it cannot be corrected by hand; None if it can.
    """

    record: dict[str, Any]
    cells: dict[str, str]
    obstacle: str | None


@dataclass(frozen=True)
class Correction:
    """What a person enters.

    Attributes:
        cells: The new text of some columns.
        by: The person responsible.
        reason: Where the right values come from.
        overrules: Replace another system's value, or the stored `patient_id`, if that was the row's cause.
        amends: If the `case_id` is changed, the row may replace what is stored about that case.
    """

    cells: Mapping[str, str]
    by: str
    reason: str
    overrules: bool = False
    amends: bool = False


def find_quarantined_row(study: Study, quarantine_id: int) -> QuarantinedRow | None:
    """Return the open or closed row `quarantine_id`, or None if there is none."""
    with study.workspace.ledger(read_only=True) as ledger:
        records = read_quarantine_history(ledger, quarantine_ids=pl.Series([quarantine_id])).to_dicts()
        if not records:
            return None
        record, obstacle = records[0], None
        layouts = read_open_quarantine(ledger).filter(quarantine_key=quarantine_id)["layout"].to_list()
        if record["kind"] not in ("cases", "outcomes"):
            obstacle = "It is not a row of a case or outcome file. Send it again from its source."
        elif record["kind"] == "cases" and has_remapped_inputs(
            study.with_locks(read_active_locks(ledger)), ledger, record["batch"]
        ):
            obstacle = (
                "It was read under another column mapping or model name, so its inputs may be another "
                "model's. Send the case again in a file."
            )
    layout = Layout.from_json(layouts[0] if layouts else None)
    cells = json.loads(record["cells"] or "{}")
    return QuarantinedRow(
        record, {name: text or "" for name, text in cells.items() if layout.has_column(name)}, obstacle
    )


def correct_quarantined_row(study: Study, row: QuarantinedRow, correction: Correction) -> BatchSummary:
    """Ingest `row` with `correction`, and close it in the same event. If it is refused, nothing is stored.

    Raises:
        ConflictError: Someone else has closed the row.
        ConfirmationError: It would amend another case, and `correction.amends` is false.
        CaselockError: It cannot be corrected by hand, would be quarantined again, or has no reason.
    """
    require_reason(correction.reason)
    if row.obstacle:
        raise CaselockError(row.obstacle)
    record, quarantine_id = row.record, row.record["quarantine_id"]
    with study.workspace.ledger(read_only=True) as ledger:
        require_open_rows(ledger, [quarantine_id])

    def close_row(ledger: Ledger, batch: Batch) -> None:
        require_open_rows(ledger, [quarantine_id])
        _check_batch(batch, record["case_id"], correction)
        batch.corrected_rows[quarantine_id] = correction.reason.strip()

    cells = {name: correction.cells.get(name, text) for name, text in row.cells.items()}
    name = f"Correction of quarantine entry {quarantine_id}"
    if record["kind"] == "outcomes":
        path = _build_path(build_outcome_request(study), cells, name)
        return ingest_outcomes(study, path, by=correction.by, before_append=close_row)
    return ingest_cases(
        study,
        _build_path(build_case_request(study), cells, name),
        record["cohort"],
        correct_patient_ids=correction.overrules and record["code"] == "reused-id",
        amend=correction.overrules and record["code"] == "conflicting-values",
        by=correction.by,
        before_append=close_row,
    )


def match_outcome(study: Study, outcome_id: int, correction: Correction) -> BatchSummary:
    """Store the unmatched outcome `outcome_id` under the `case_id` of `correction`, and dismiss the original.

    Raises:
        ConflictError: The outcome is no longer unmatched.
        ConfirmationError: That case has another outcome, and `correction.amends` is false.
        CaselockError: No case has that id, or the reason is blank.
    """
    require_reason(correction.reason)
    with study.workspace.ledger(read_only=True) as ledger:
        require_unmatched_outcomes(ledger, [outcome_id])
        stored = read_outcome(ledger, outcome_id).row(0, named=True)
    labels = study.get_endpoint(stored["endpoint"]).labels
    cells = {name: format_cell(value, "number") or "" for name, value in stored.items()} | {
        "case_id": correction.cells.get("case_id", ""),
        "label": stored["label_class"] or (labels.positive if stored["label"] else labels.negative)[0],
    }

    def dismiss_original(ledger: Ledger, batch: Batch) -> None:
        require_unmatched_outcomes(ledger, [outcome_id])
        _check_batch(batch, stored["case_id"], correction)
        if count_unmatched_rows(ledger, batch.valid_rows["match_id"]):
            raise CaselockError("Nothing was saved, because no case has this id.\nCheck its leading zeros.")
        dismissal = {"outcome_key": [outcome_id], "note": correction.reason.strip()}
        batch.other_tables["outcome_dismissals"] = pl.DataFrame(dismissal)

    path = _build_path(build_outcome_request(study), cells, f"Match of outcome {outcome_id}")
    return ingest_outcomes(study, path, by=correction.by, before_append=dismiss_original)


def _build_path(request: ColumnRequest, cells: Mapping[str, str], name: str) -> FramePath:
    row = {request.get_header(c): [cells[c.name]] for c in request.columns if c.name in cells}
    # Without the time, a repeated correction would be taken for an old file. The header "#" is never read.
    return build_frame_path(pl.DataFrame({**row, "#": [datetime.now(UTC)]}), name)


def _check_batch(batch: Batch, previous_case_id: str | None, correction: Correction) -> None:
    if batch.erased_rows:
        raise CaselockError("Nothing was saved, because this id is that of an erased patient.\nCheck the id.")
    if batch.invalid_rows.height or batch.valid_rows.is_empty():
        reason = batch.invalid_rows["#reason"].first() or "The row is still as it was quarantined."
        raise CaselockError(f"Nothing was saved, because the row would be quarantined again.\n{reason!s}")
    is_other_case = pl.col("match_id") != (previous_case_id or "").upper()
    if batch.accepted_rows.filter(AMENDS, is_other_case).height and not correction.amends:
        raise ConfirmationError(
            "Nothing was saved, because this would amend what is stored under that case id.\n"
            "Check the id. If it is right, confirm the amendment below."
        )
