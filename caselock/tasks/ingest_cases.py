"""Ingestion of a table of cases, or of some of their columns."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import get_args

import polars as pl

from caselock.errors import FileError
from caselock.intake.frames import TableInput, resolve_table
from caselock.intake.headers import MissingColumnsError
from caselock.intake.table import read_table, require_closed_file
from caselock.intake.validation import build_suite
from caselock.runtime.names import check_choice
from caselock.runtime.step_logging import BATCH_COUNTS, log_step
from caselock.schemas.lock import StoredLock
from caselock.schemas.records import DEVELOPMENT_COHORTS, BatchSummary, Cohort
from caselock.storage import batches, locks
from caselock.storage.controls import record_settings
from caselock.storage.ledger import Ledger
from caselock.storage.merges import read_merges
from caselock.tasks.ingestion.batch import AMENDS, Batch
from caselock.tasks.ingestion.case_columns import CaseColumns
from caselock.tasks.ingestion.case_headers import CaseRequest
from caselock.tasks.ingestion.categories import mask_missing_categories
from caselock.tasks.ingestion.joining import Join
from caselock.tasks.ingestion.shadow_values import blank_invalid_shadow_values
from caselock.tasks.ingestion.unconfirmed import find_unconfirmed_row
from caselock.tasks.ingestion.versions import build_versions
from caselock.tasks.scoring.outbox_deferral import request_outbox_refresh
from caselock.tasks.study import Study


@log_step("ingest cases", *BATCH_COUNTS, skipped_on=(MissingColumnsError,))
def ingest_cases(
    study: Study,
    path: TableInput,
    cohort: Cohort | None = None,
    move: bool = False,
    correct_patient_ids: bool = False,
    *,
    amend: bool = False,
    by: str | None = None,
    before_append: Callable[[Ledger, Batch], None] | None = None,
    outcome_headers: Collection[str] = (),
) -> BatchSummary:
    """Validate a table of cases, join it by `case_id` with what is stored, and store what is new or changed.

    The table needs `case_id` and one more declared column. A column that it lacks keeps its stored value.

    Args:
        study: The study that receives the cases.
        path: A file, or a pandas or polars frame.
        cohort: The cohort of the cases. By default new cases are prospective and stored ones keep theirs.
        move: Move stored cases from another cohort to `cohort`.
        correct_patient_ids: Accept a changed `patient_id` as a correction, instead of quarantining the row.
        amend: Accept every other changed value as a correction, even if another system delivered it.
        by: The name under which the event is recorded. Default: the system's user.
        before_append: Called with the ledger held, just before the commit. If it raises, no row is stored.
        outcome_headers: Refuse a table without inputs that has one of these headers, as an outcome file.

    Returns:
        The counts of accepted, repeated and quarantined rows.

    Raises:
        FileError: The table cannot be read, is still being written, or has cases of another cohort.
    """
    study, join, unconfirmed_row = _read_cases(study, path, cohort, correct_patient_ids, outcome_headers)
    with study.workspace.ledger() as ledger:
        record_settings(ledger, study.settings)
        tables = _compare_cases(study, ledger, join, unconfirmed_row, move, amend)
        if before_append:
            before_append(ledger, join.batch)
        summary = join.batch.append_to_ledger(ledger, tables, by)
        request_outbox_refresh(study, ledger)
    return summary


@log_step("preview cases", skipped_on=(FileError,))
def preview_cases(
    study: Study,
    path: TableInput,
    cohort: Cohort | None = None,
    move: bool = False,
    correct_patient_ids: bool = False,
) -> tuple[Batch, BatchSummary]:
    """Return the batch and the summary that `ingest_cases` gives for these arguments, and store nothing."""
    study, join, unconfirmed_row = _read_cases(study, path, cohort, correct_patient_ids, ())
    with study.workspace.ledger(read_only=True) as ledger:
        _compare_cases(study, ledger, join, unconfirmed_row, move, amend=False)
        return join.batch, join.batch.predict_summary(ledger)


def _read_cases(
    study: Study,
    path: TableInput,
    cohort: Cohort | None,
    correct_patient_ids: bool,
    outcome_headers: Collection[str],
) -> tuple[Study, Join, int | None]:
    """Return the study with its active locks, the validated table, and a last row that may be truncated."""
    if cohort is not None:
        check_choice("cohort", cohort, get_args(Cohort))
    require_closed_file(path := resolve_table(path))
    with study.workspace.ledger(read_only=True) as ledger:
        current_locks = {} if cohort in DEVELOPMENT_COHORTS else locks.read_current_locks(ledger)
        active_locks, merges = locks.read_active_locks(ledger), read_merges(ledger)
    study = study.with_locks(active_locks)
    request = replace(
        _build_request(study, current_locks),
        outcome_headers=outcome_headers,
        accepts_patients_alone=correct_patient_ids,
    )
    table = read_table(path, request, study.settings.intake, study.settings.study.time_zone)
    roles, layout = request.roles, request.get_layout()
    declared = [column for columns in roles.constraints.values() for column in columns]
    locked = [column for stored in active_locks for column in stored.lock.inputs]
    table = mask_missing_categories(table, [*declared, *locked])
    table = blank_invalid_shadow_values(table, roles.shadow_inputs - layout.absent)
    table = replace(table, values=merges.resolve_patients(table.values))
    batch = Batch.validate_rows("cases", table, build_suite(roles.list_constraints(layout)))
    batch.cohort, batch.corrects_patient_ids, batch.layout = cohort, correct_patient_ids, layout
    return study, Join(batch, layout, roles), find_unconfirmed_row(table, roles, current_locks)


def _compare_cases(
    study: Study, ledger: Ledger, join: Join, unconfirmed_row: int | None, move: bool, amend: bool
) -> dict[str, pl.DataFrame]:
    """Set the batch's `accepted_rows`, and return the rows to append by table."""
    batch = join.batch
    batch.earlier_batches = batches.find_file_batches(ledger, "cases", batch.table.sha256)
    batch.merges = read_merges(ledger)
    batch.discard_erased_rows(ledger)
    versions = build_versions(study, ledger, join, unconfirmed_row, move, amend)
    # A row that merely adds inputs to a stored case is no amendment.
    amends = pl.col("#supplement").is_null() & pl.col("replaces").is_not_null()
    batch.accepted_rows = versions.accepted.with_columns(amends.alias(AMENDS))
    return versions.tables


def build_case_request(study: Study) -> CaseRequest:
    """Return the columns to read from a case file, for the settings and the active locks of `study`."""
    with study.workspace.ledger(read_only=True) as ledger:
        current_locks, active_locks = locks.read_current_locks(ledger), locks.read_active_locks(ledger)
    return _build_request(study.with_locks(active_locks), current_locks)


def _build_request(study: Study, current_locks: dict[str, StoredLock]) -> CaseRequest:
    roles = CaseColumns.from_study(study, current_locks)
    return CaseRequest([*roles.identity, *roles.file_columns], study.column_headers, roles=roles)
