"""The `export` commands, as methods that return DataFrames."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from caselock.api.arguments import PathInput, resolve_path
from caselock.api.frames import convert_to_pandas
from caselock.api.workspace import TimeInput, WorkspaceStudy, use_current_settings

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl


class ExportMethods(WorkspaceStudy):
    """The exports of `Study`. Each has the columns of its command's CSV file, identifiers included."""

    @use_current_settings
    def export_decisions(self, *, by: str | None = None, reason: str | None = None) -> pd.DataFrame:
        """Return every decision. The access is logged, and in silent mode it is an unblinding.

        Args:
            by: The name under which the access is logged. Default: the system's user.
            reason: The logged reason for an unblinding.
        """
        from caselock.tasks.governance import export as step

        return self._convert_export(step.list_decisions(self, by, reason))

    @use_current_settings
    def export_cases(
        self,
        *,
        start: TimeInput | None = None,
        end: TimeInput | None = None,
        as_of: TimeInput | None = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> pd.DataFrame:
        """Return the decisions behind a report, with their outcomes and how they were counted.

        Args:
            start: The earliest decision time, inclusive.
            end: The latest decision time, exclusive.
            as_of: Use only what had been recorded by this time.
            by: The name under which the access is logged. Default: the system's user.
            reason: The logged reason for an unblinding.
        """
        from caselock.tasks.governance import export as step

        start_time, end_time, as_of_time = map(self._parse_time, (start, end, as_of))
        return self._convert_export(step.list_cases(self, start_time, end_time, as_of_time, by, reason))

    @use_current_settings
    def export_changes(
        self,
        since: TimeInput | PathInput,
        *,
        as_of: TimeInput | None = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> pd.DataFrame:
        """Return the cases behind `report_changes`, each with its cause.

        Args:
            since: A time, or the path of an earlier monitoring or audit report.
            as_of: Use only what had been recorded by this time.
            by: The name under which the access is logged. Default: the system's user.
            reason: The logged reason for an unblinding.
        """
        from caselock.tasks.monitoring.change_attribution import list_changed_cases, read_baseline

        baseline = read_baseline(self, str(since))
        return self._convert_export(list_changed_cases(self, baseline, self._parse_time(as_of), by, reason))

    @use_current_settings
    def export_tests(self, *, by: str | None = None, reason: str | None = None) -> pd.DataFrame:
        """Return the prospective cases to send for a test, by the locked testing threshold.

        Args:
            by: The name under which the access is logged. Default: the system's user.
            reason: The logged reason for an unblinding.
        """
        from caselock.tasks.governance import export as step

        return self._convert_export(step.list_cases_to_test(self, by, reason))

    @use_current_settings
    def export_waiting(self) -> pd.DataFrame:
        """Return the cases that have no decision yet."""
        from caselock.tasks.governance import export as step

        return self._convert_export(step.list_waiting_cases(self))

    @use_current_settings
    def export_quarantine(self, *, include_closed: bool = False) -> pd.DataFrame:
        """Return the open quarantined rows with their reasons, and with `include_closed` the closed ones."""
        from caselock.tasks.governance import export as step

        return self._convert_export(step.list_quarantine(self, include_closed))

    @use_current_settings
    def export_unmatched(self) -> pd.DataFrame:
        """Return the outcomes that match no case, with their likely matches."""
        from caselock.tasks.governance import export as step

        return self._convert_export(step.list_unmatched(self))

    @use_current_settings
    def export_log(self) -> pd.DataFrame:
        """Return the audit log."""
        from caselock.tasks.governance import export as step

        return self._convert_export(step.list_audit_events(self))

    @use_current_settings
    def export_reads(self, name: str | None = None, *, by: str | None = None) -> pd.DataFrame:
        """Return the reads of a stored reader study.

        Args:
            name: Its name in the ledger, if there are several.
            by: The name under which access to the AI's results is logged. Default: the system's user.
        """
        from caselock.tasks.readers.studies import list_reads

        return convert_to_pandas(*list_reads(self, name, by))

    @use_current_settings
    def export_heatmaps(
        self, case_id: str, directory: PathInput, *, by: str | None = None, reason: str | None = None
    ) -> list[Path]:
        """Write one case's attention maps and top tiles, as PNG and GeoJSON files, and return their paths.

        Args:
            case_id: The case's id in the case files.
            directory: The directory to write in.
            by: The name under which the access is logged. Default: the system's user.
            reason: The logged reason for an unblinding.
        """
        from caselock.tasks.scoring.heatmaps import export_heatmaps

        return export_heatmaps(self, str(case_id), resolve_path(directory), by, reason)

    def _convert_export(self, rows: pl.DataFrame) -> pd.DataFrame:
        return convert_to_pandas(rows, self.settings.study.data_note)
