"""A workspace, with a method for each of its commands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from caselock.api.arguments import (
    PathInput,
    convert_to_tuple,
    resolve_path,
)
from caselock.api.result import Result
from caselock.api.study_encoders import EncoderMethods
from caselock.api.study_erasure import ErasureMethods
from caselock.api.study_exports import ExportMethods
from caselock.api.study_ingestion import IngestionMethods
from caselock.api.study_inputs import InputMethods
from caselock.api.study_models import ModelMethods
from caselock.api.study_release import ReleaseMethods
from caselock.api.study_reports import ReportMethods
from caselock.api.study_sessions import ReaderSessionMethods
from caselock.api.workspace import use_current_settings
from caselock.errors import CaselockError, IntegrityError
from caselock.reports import summaries
from caselock.reports.formats import format_count


class Study(
    IngestionMethods,
    InputMethods,
    ReleaseMethods,
    ReportMethods,
    ExportMethods,
    ModelMethods,
    ReaderSessionMethods,
    ErasureMethods,
    EncoderMethods,
):
    """A workspace, with a method for each of its commands. Get one from `Study.create` or `Study.open`.

    A study holds no open file or lock, so commands and a running service may use the workspace meanwhile.
    Every method reads caselock.toml again, and raises `CaselockError` where its command would fail.

    Attributes:
        workspace: The paths of the workspace, such as `root`, `inbox`, `outbox` and `settings_file`.
        settings: The validated contents of caselock.toml.
    """

    @use_current_settings
    def train(self, endpoint: str) -> Result:
        """Fit the model of `endpoint` on the training cohort. It decides nothing until it is locked.

        Returns:
            The model's `digest`, and its held-out performance, such as `cv_auc`.

        Raises:
            CaselockError: The scorer is not trainable, the cohort is unusable, or an input leaks the outcome.
        """
        from caselock.tasks.locking import train as step

        with self._use_cluster() as study:
            model = step.train_model(study, endpoint)
        page = step.get_training_page(self, model)
        lines = summaries.summarise_training(
            model, self.policies[endpoint].has_censoring, page if page.exists() else None
        )
        return self._build_result("train", dict(model), lines, raw=model)

    @use_current_settings
    def lock(self, endpoint: str, *, by: str = "", dry_run: bool = False) -> Result:
        """Choose thresholds on the calibration cohort, and lock them with the model and the settings.

        In a live study the new lock is a shadow lock, which decides in silence until `release`.

        Args:
            endpoint: The endpoint's name in caselock.toml.
            by: The person responsible.
            dry_run: Show the thresholds and what they do in calibration, and record nothing.

        Returns:
            The lock, with its `lock_id` and `thresholds`. The main table has a row for each zone.

        Raises:
            CaselockError: The endpoint has no trained model, or its calibration cohort is unusable.
        """
        from caselock.tasks.locking import lock as step

        with self._use_cluster() as study:
            if dry_run:
                draft, _ = step.draft_lock(study, endpoint, by or "dry run")
                document = {"lock_id": None, "dry_run": True, **draft.model_dump(exclude={"trade_off"})}
                lines = summaries.summarise_draft(draft, step.describe_lock(draft))
                return self._build_result("lock", document, lines, raw=draft)
            stored = step.lock_endpoint(study, endpoint, by)
        document = {
            "lock_id": stored.lock_id,
            "shadow": stored.made_as_shadow,
            **stored.lock.model_dump(exclude={"trade_off"}),
        }
        lines = summaries.summarise_lock(stored, step.describe_lock(stored.lock))
        return self._build_result("lock", document, lines, raw=stored)

    @use_current_settings
    def score(self) -> Result:
        """Decide every undecided case under the current locks.

        Returns:
            The number of cases in each zone, with a row for each endpoint. `export_decisions` lists the
            cases.

        Raises:
            CaselockError: Nothing is locked.
            IntegrityError: The settings or the model differ from the lock's.
        """
        from caselock.tasks import decide
        from caselock.tasks.scoring.heatmaps import write_heatmaps

        with self._use_cluster() as study:
            scoring = decide.score(study)
            if any(endpoint.explains for endpoint in scoring.endpoints):
                write_heatmaps(study)
        return self._build_result("score", dict(scoring), summaries.summarise_scoring(scoring), raw=scoring)

    @use_current_settings
    def run(self) -> Result:
        """Run the Prefect flow once: read the inbox, validate, score, decide and report.

        Returns:
            The `inbox` and `scoring` counts, the `verdict` and any `alarms`.
        """
        from caselock.deployments.local import run_once

        summary = run_once(self)
        return self._build_result("run", dict(summary), summaries.summarise_run(summary), raw=summary)

    @use_current_settings
    def get_status(self, *, check: bool = True) -> Result:
        """Return the mode, locks, verdict, alarms and what is waiting. Nothing is recorded.

        Args:
            check: Raise if the ledger is damaged or unreadable. Otherwise the result has that `error`.

        Raises:
            IntegrityError: The ledger fails verification.
            CaselockError: Another process holds the ledger.
        """
        from caselock.tasks.monitoring.status import read_status

        status, report = read_status(self)
        error: CaselockError | None = None
        if alarm := next((alarm for alarm in status.alarms if alarm.kind == "integrity"), None):
            error = IntegrityError(f"{alarm.message}\nRun `caselock verify`.")
        elif report is None:
            error = CaselockError(status.alarms[0].message)
        if error and check:
            raise error
        return self._build_result(
            "status", dict(status), summaries.summarise_status(status, report), raw=status, error=error
        )

    @use_current_settings
    def withdraw(self, patient_id: str, *, by: str, reason: str) -> Result:
        """Exclude a patient from all later scoring and analysis.

        Args:
            patient_id: The patient's id in the case files.
            by: The person responsible.
            reason: Why. Name no patient, because reports may show it.

        Returns:
            The patient's number of `cases`.
        """
        from caselock.tasks.governance import control

        case_count = control.withdraw_patient(self, str(patient_id), by, reason)
        message = f"Withdrew the patient, who has {format_count(case_count, 'case')}."
        return self._build_result("withdraw", {"cases": case_count}, [message])

    @use_current_settings
    def dismiss(self, quarantine_ids: int | Iterable[int], *, by: str, reason: str) -> Result:
        """Close quarantined rows that will not be corrected.

        Args:
            quarantine_ids: Values of `quarantine_id` in `export_quarantine`.
            by: The person responsible.
            reason: Why. Name no patient, because reports may show it.

        Returns:
            The number of rows `dismissed`.
        """
        from caselock.tasks.governance import control

        row_count = control.dismiss_quarantined_rows(self, _convert_ids(quarantine_ids), by, reason)
        return self._build_result(
            "dismiss", {"dismissed": row_count}, [f"Dismissed {format_count(row_count, 'row')}."]
        )

    @use_current_settings
    def dismiss_outcomes(
        self, outcome_ids: int | Iterable[int] | Literal["all"], *, by: str, reason: str
    ) -> Result:
        """Close stored outcomes that will never match a case.

        Args:
            outcome_ids: Values of `outcome_id` in `export_unmatched`, or "all".
            by: The person responsible.
            reason: Why. Name no patient, because reports may show it.

        Returns:
            The number of outcomes `dismissed`.
        """
        from caselock.tasks.ingestion.outcomes import dismiss_outcomes

        is_all = isinstance(outcome_ids, str) and outcome_ids == "all"
        outcome_count = dismiss_outcomes(self, None if is_all else _convert_ids(outcome_ids), by, reason)
        message = f"Dismissed {format_count(outcome_count, 'outcome')}."
        return self._build_result("dismiss-outcomes", {"dismissed": outcome_count}, [message])

    @use_current_settings
    def get_history(self, case_id: str, *, by: str | None = None) -> Result:
        """Return everything that happened to one case, with a row for each record. The access is logged.

        Args:
            case_id: The case's id in the case files.
            by: The name under which the access is logged. Default: the system's user.
        """
        from caselock.tasks.governance import export as step

        entries = step.list_case_history(self, str(case_id), by)
        lines = summaries.summarise_history(entries, self.settings.study.time_zone)
        return self._build_result("history", {"case_id": str(case_id), "history": entries}, lines)

    @use_current_settings
    def verify(self, *, head: str | None = None, check: bool = True) -> Result:
        """Check that nothing stored has been edited or deleted.

        Args:
            head: A head that was recorded earlier, which the chain must still contain.
            check: Raise if the workspace is not intact. Otherwise the result has `ok` False and that `error`.

        Raises:
            IntegrityError: The workspace is not intact.
        """
        from caselock.tasks.governance import verify as step

        verification = step.verify_workspace(self, head)
        lines = summaries.summarise_verification(verification)
        error = None if verification.ok else IntegrityError("\n".join(lines))
        if error and check:
            raise error
        return self._build_result("verify", dict(verification), lines, raw=verification, error=error)

    @use_current_settings
    def recover(self, *, by: str, reason: str) -> Result:
        """Accept a ledger that has lost its head file or its latest events. A live study is left suspended.

        Args:
            by: The person responsible.
            reason: What happened. Name no patient, because reports may show it.
        """
        from caselock.tasks.governance import control

        verification = control.recover_ledger(self, by, reason)
        lines = [
            f"Accepted the ledger, with head {verification.head}",
            "If events were lost, ingest their files again from archive/, and repeat any withdrawal.",
            "Then check `caselock status` before you set the mode to live.",
        ]
        return self._build_result("recover", dict(verification), lines, raw=verification)

    @use_current_settings
    def confirm_clock(self, *, by: str, reason: str) -> Result:
        """Record that the system clock is correct now, which ends a clock alarm.

        Args:
            by: The person who checked the clock.
            reason: What happened. Name no patient, because reports may show it.
        """
        from caselock.tasks.governance import control

        control.confirm_clock(self, by, reason)
        return self._build_result(
            "confirm-clock", {"confirmed": True}, ["Recorded that the clock is correct."]
        )

    @use_current_settings
    def backup(
        self, path: PathInput | None = None, *, recipients: Sequence[str] = (), unencrypted: bool = False
    ) -> Result:
        """Write the settings, ledger, databases, models and received files to one new file.

        Args:
            path: The file. Default: one in the directory under [backup], whose expired backups are deleted.
            recipients: The age or SSH public keys to encrypt `path` to. Default: those under [backup].
            unencrypted: Write `path` as a plain zip file, although there are recipients.

        Raises:
            CaselockError: `path` exists, or the arguments conflict.
            IntegrityError: The workspace fails verification.
        """
        from caselock.tasks.governance.backup import create_backup, describe_backup
        from caselock.tasks.governance.backup_schedule import create_scheduled_backup

        if path is not None:
            written = create_backup(self, resolve_path(path), recipients, unencrypted)
        elif recipients or unencrypted:
            raise CaselockError("Backups in the backup directory follow the settings.\nName a file.")
        else:
            written = create_scheduled_backup(self)
        fields = written.model_dump(
            mode="json", include={"file", "head", "sha256", "is_encrypted", "omitted_secrets"}
        )
        return self._build_result("backup", fields, describe_backup(written))


def _convert_ids(ids: Any) -> list[int]:
    return [int(value) for value in convert_to_tuple(ids)]
