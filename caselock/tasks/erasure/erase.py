"""Erasing one patient.

A journal is written first and deleted last. The ledger changes in one rename, and every later step can be
repeated, so an erasure that is killed at any point is finished by the next one.
"""

import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import polars as pl

from caselock.errors import CaselockError, IntegrityError
from caselock.policies import build_policy
from caselock.policies.rates import STRATUM_COLUMNS
from caselock.runtime.id_search import IdSearch, normalize_id
from caselock.runtime.step_logging import log_step
from caselock.schemas.erasure import Erasure, ErasureJournal, ErasureRecord, ErasureTargets
from caselock.storage import audit, erasure_targets, erasures, faults
from caselock.storage.connection import LedgerOpener, lock_ledger
from caselock.storage.controls import read_settings_history
from caselock.storage.erased_databases import count_uncorrected_results, erase_from_databases, is_in_databases
from caselock.storage.erased_rows import RowEraser
from caselock.storage.ledger import Ledger
from caselock.storage.ledger_rewrite import rewrite_ledger
from caselock.storage.locks import read_all_locks
from caselock.storage.outbox import prepare_commit
from caselock.tasks.erasure import derived_files, received_files
from caselock.tasks.erasure.limits import describe_unreachable
from caselock.tasks.hl7.apply import apply_pending_messages
from caselock.tasks.ingestion.identifiers import UnknownIdError
from caselock.tasks.scoring.worklist import refresh_outbox
from caselock.tasks.signature import validate_signature
from caselock.tasks.study import Study


@log_step("erase patient", "cases", "files_rewritten", "files_deleted")
def erase_patient(study: Study, patient_id: str, by: str, reason: str) -> Erasure:
    """Remove a patient's identifiers and inputs from the workspace. It cannot be undone.

    An unfinished erasure is finished first. Repeating an erasure searches the workspace again.

    Args:
        study: The study.
        patient_id: Any of the patient's ids, in any letter case.
        by: The person responsible.
        reason: Why. The patient's ids are removed from it.

    Raises:
        UnknownIdError: The workspace has nothing under `patient_id`, and never erased it.
        IntegrityError: The ledger fails verification, which an erasure would conceal.
        CaselockError: An argument is blank, or a file or database could not be changed.
    """
    by, reason = validate_signature(by, reason)
    if not (patient_id := normalize_id(patient_id)):
        raise CaselockError("The patient id is blank.\nGive the patient_id of one of the patient's cases.")
    with open_eraser(study) as eraser:
        journal, finished = erasures.read_journal(study.workspace), eraser.finish_unfinished()
        if journal and finished and patient_id in journal.targets.patient_ids:
            return finished
        record = ErasureRecord(
            erasure_id=secrets.token_hex(8), erased_at=datetime.now(UTC), by=by, reason=reason
        )
        return eraser.erase_by_id(patient_id, record)


@contextmanager
def open_eraser(study: Study) -> Iterator[Eraser]:
    """Hold the archive, inbox and ledger of `study`, so that nothing is copied while it is being erased."""
    with study.workspace.lock_archive(shared=False), study.workspace.lock_inbox():
        apply_pending_messages(study)  # they may name further cases or ids of the patient
        try:
            with lock_ledger(study.workspace) as open_ledger:
                yield Eraser(study, open_ledger)
        except (CaselockError, OSError) as error:
            if isinstance(error, IntegrityError) or not erasures.has_unfinished_erasure(study.workspace):
                raise
            # The path in an OSError may have an identifier.
            cause = f"A file could not be changed: {error.strerror}." if isinstance(error, OSError) else error
            raise CaselockError(
                f"The erasure is not finished. {cause}\nCorrect that, and run the same command again."
            ) from None


@dataclass(frozen=True)
class Eraser:
    """The erasures of `study`, whose locks are held. `open_ledger` opens its ledger."""

    study: Study
    open_ledger: LedgerOpener

    def finish_unfinished(self) -> Erasure | None:
        """Finish the erasure that the journal describes, if there is one."""
        if (journal := erasures.read_journal(self.study.workspace)) is None:
            erasures.delete_journal(self.study.workspace)
            return None
        return self.erase_ids(journal.record, journal.targets)

    def erase_by_id(self, patient_id: str, record: ErasureRecord) -> Erasure:
        """Erase the upper-case `patient_id` as `record`, or repeat the erasure that already covers it.

        Raises:
            UnknownIdError: Nothing is or was stored under `patient_id`.
        """
        targets = ErasureTargets(patient_ids={patient_id}, case_ids=())
        with self.open_ledger() as ledger:
            patient_ids, case_ids = erasure_targets.read_stored_ids(ledger)
            search = erasure_targets.expand_search(ledger, self._build_search(targets), ())
            is_stored = bool(search.case_ids) or patient_id in patient_ids
            if erasure_id := erasures.find_erased_ids(ledger, "patient", [patient_id]).get(patient_id):
                earlier = next(
                    e for e in erasures.read_erasures(ledger).erasures if e.erasure_id == erasure_id
                )
                record = record if is_stored else earlier
            elif not (
                is_stored
                or erasure_targets.select_quarantined_rows(ledger, search).height
                or received_files.is_in_unread_files(self.study, search)
                or is_in_databases(self.study.workspace, search)
            ):
                remedy = "It is a case id: give its patient's id." if patient_id in case_ids else None
                raise UnknownIdError(
                    f"No stored case has this patient id.\n{remedy or 'Check its leading zeros.'}"
                )
        return self.erase_ids(record, targets)

    def erase_ids(self, record: ErasureRecord, targets: ErasureTargets) -> Erasure:
        """Erase the ids of `targets`, and whatever the workspace links with them, under `record`."""
        workspace = self.study.workspace
        with self.open_ledger() as ledger:
            is_recorded = erasures.get_erasure_event(ledger, record.erasure_id) is not None
            if not is_recorded:
                if problems := audit.verify_rows(ledger).problems:
                    ledger.problems = problems
                    audit.report_damage(workspace, problems[0])
                    ledger.require_intact()
                record, targets = self._plan_erasure(ledger, record, targets)
            erasures.write_journal(workspace, ErasureJournal(record=record, targets=targets))
            if not is_recorded:
                changed_rows, new_rows = self._prepare_rewrite(ledger, record, targets)
        if not is_recorded:
            rewrite_ledger(workspace, changed_rows, "erase", new_rows, record.by)
        with self.open_ledger() as ledger:
            result = self._erase_copies(ledger, record, targets)
        erasures.delete_journal(workspace)
        return result

    def _build_search(self, targets: ErasureTargets) -> IdSearch:
        return IdSearch(
            targets.patient_ids,
            targets.case_ids,
            targets.other_ids,
            targets.sharing_patient_ids,
            self.study.settings.intake.patient_id_pattern,
        )

    def _plan_erasure(
        self, ledger: Ledger, record: ErasureRecord, targets: ErasureTargets
    ) -> tuple[ErasureRecord, ErasureTargets]:
        search = erasure_targets.expand_search(ledger, self._build_search(targets), ())
        if unread_case_ids := received_files.find_unread_case_ids(self.study, search):
            search = erasure_targets.expand_search(ledger, search, unread_case_ids)
        targets = erasure_targets.collect_targets(ledger, search, self._list_slide_columns(ledger))
        key = erasures.derive_key(ledger)
        patient_digests = {erasures.digest_id(key, "patient", text) for text in targets.patient_ids}
        case_digests = {erasures.digest_id(key, "case", text) for text in targets.case_ids}
        update = {
            "by": search.replace_ids(record.by),
            "reason": replace(search, includes_short_ids=True).replace_ids(record.reason),
            "patient_digests": tuple(sorted(patient_digests.union(record.patient_digests))),
            "case_digests": tuple(sorted(case_digests.union(record.case_digests))),
        }
        return record.model_copy(update=update), targets

    def _list_slide_columns(self, ledger: Ledger) -> set[str]:
        """Earlier settings count too, because their endpoints' slides may still be cached."""
        names = {"slides"}
        for settings in (self.study.settings, *(recorded for _, recorded in read_settings_history(ledger))):
            endpoints = settings.endpoints.values()
            names.update(
                e.scorer.get("column", "slides") for e in endpoints if e.scorer.get("kind") == "slides"
            )
            for biomarkers in filter(None, (settings.biomarkers, *(e.biomarkers for e in endpoints))):
                names.update((biomarkers.column, biomarkers.mitoses_column))
        return {f"text:{name.lower()}" for name in names}

    def _prepare_rewrite(
        self, ledger: Ledger, record: ErasureRecord, targets: ErasureTargets
    ) -> tuple[dict[str, pl.DataFrame], dict[str, pl.DataFrame]]:
        first_calls = [
            column.name.lower()
            for stored in read_all_locks(ledger)
            if stored.lock.second_review
            for column in build_policy(stored.lock.settings).case_columns
        ]
        strata = {f"text:{name}" for name in (*STRATUM_COLUMNS, *first_calls)}
        eraser = RowEraser(ledger, self._build_search(targets), record.erasure_id, strata)
        summary = record.model_dump(include={"erasure_id", "reason"})
        new_rows = eraser.build_new_rows(record.reason) | {
            "erasures": pl.DataFrame([summary | {"case_count": len(targets.case_ids)}]),
            "erased_ids": pl.concat(
                [
                    erasures.build_id_rows(record.erasure_id, "patient", record.patient_digests),
                    erasures.build_id_rows(record.erasure_id, "case", record.case_digests),
                ]
            ),
            "readmissions": pl.DataFrame([summary] * record.is_readmitted),
        }
        listed = erasures.read_erasures(ledger)
        erasures.write_list(
            erasures.get_list_path(ledger.workspace),
            listed.model_copy(update={"erasures": (*listed.erasures, record)}),
        )
        patient_ids = pl.Series("patient_id", sorted(targets.patient_ids), pl.String)
        prepare_commit(ledger, {"withdrawals": patient_ids.to_frame()})
        ledger.checkpoint()
        return eraser.changed_rows, new_rows

    def _erase_copies(self, ledger: Ledger, record: ErasureRecord, targets: ErasureTargets) -> Erasure:
        study, search, counts = self.study, self._build_search(targets), Counter[str]()
        refresh_outbox(study, ledger)
        if faults.has_fault(study.workspace, "outbox"):
            raise CaselockError("The outbox could not be written.")
        slide_paths, slide_digests = derived_files.locate_slides(study, targets)
        retained_keys = erasure_targets.read_recorded_cache_keys(ledger) if slide_digests != set() else set()
        counts["deleted"] += derived_files.delete_cache_entries(study, targets, slide_digests, retained_keys)
        derived_files.delete_outputs(study, targets, search, counts)
        received_files.erase_from_received_files(study, search, counts)
        database_records = erase_from_databases(study.workspace, search)
        uncorrected_count = count_uncorrected_results(study.workspace)
        remaining = list(derived_files.find_remaining_files(study, search))
        if erasure_targets.is_named_in_ledger(ledger, search):
            remaining.insert(0, study.workspace.ledger_file)
        event, case_count = erasures.get_erasure_event(ledger, record.erasure_id) or (0, 0)
        return Erasure(
            erasure_id=record.erasure_id,
            head=str(audit.read_head(study.workspace.head_file)),
            cases=case_count,
            database_records=database_records,
            files_rewritten=counts["rewritten"],
            files_deleted=counts["deleted"],
            decisions=erasures.count_erased_decisions(ledger, event - 1, event),
            unreachable=tuple(describe_unreachable(study, targets, uncorrected_count)),
            source_slides=tuple(str(path) for path in slide_paths if path.exists()),
            remaining_files=tuple(str(path) for path in remaining),
        )


@log_step("readmit patient")
def readmit_patient(study: Study, patient_id: str, by: str, reason: str) -> None:
    """Accept rows with the ids of an erased patient again. Nothing that was erased is restored.

    Raises:
        CaselockError: `patient_id` is not that of an erased patient, or `by` or `reason` is blank.
    """
    by, reason = validate_signature(by, reason)
    patient_id = normalize_id(patient_id)
    with open_eraser(study) as eraser:
        eraser.finish_unfinished()
        with eraser.open_ledger() as ledger:
            digest = erasures.digest_id(erasures.derive_key(ledger), "patient", patient_id)
            records = erasures.read_erasures(ledger).erasures
            erasure_ids = [
                r.erasure_id for r in records if digest in r.patient_digests and not r.is_readmitted
            ]
            if not erasure_ids:
                raise CaselockError("No erased patient has this id, so its rows are accepted already.")
            search = IdSearch(frozenset({patient_id}), includes_short_ids=True)
            erasures.add_readmissions(ledger, erasure_ids, by, search.replace_ids(reason))
            erasures.write_list(erasures.get_list_path(study.workspace), erasures.read_erasures(ledger))
            refresh_outbox(study, ledger)
