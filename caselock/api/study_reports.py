"""The `report` commands, as methods. Each also writes its page in the workspace's reports directory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from caselock.api.arguments import Names, Numbers, PathInput, expand_keywords, normalise_options
from caselock.api.discovery import DiscoveryOptions, run_discovery_analysis
from caselock.api.evidence import build_report_result
from caselock.api.readers import build_readers_result
from caselock.api.regression import FormulaOptions
from caselock.api.result import Result
from caselock.api.workspace import TimeInput, WorkspaceStudy, use_current_settings
from caselock.errors import IntegrityError
from caselock.reports import summaries
from caselock.reports.terminal import Line

if TYPE_CHECKING:
    from caselock.schemas.frozen import Frozen


class LockOptions(TypedDict, total=False):
    """Which lock to report on.

    Attributes:
        endpoint: The endpoint, if several are locked.
        lock: A prefix of the lock's id. Default: the latest lock.
        as_of: Use only what had been recorded by this time.
        figures: A directory in which to write each figure as SVG.
    """

    endpoint: str | None
    lock: str | None
    as_of: TimeInput | None
    figures: PathInput | None


class ReportOptions(LockOptions, total=False):
    """Which lock and cohorts to report on.

    Attributes:
        cohort: Analyse only these cohorts. Default: the held-out ones, or all if none is held out.
    """

    cohort: Names | None


class RegressionReportOptions(FormulaOptions, ReportOptions, total=False):
    """The options of a regression on a lock's cases."""


class ReportMethods(WorkspaceStudy):
    """The reports of `Study`. A result's `report` attribute is the path of the page that was written."""

    @use_current_settings
    def report_monitoring(self, *, as_of: TimeInput | None = None, identifiers: bool = False) -> Result:
        """Report the safety verdict, missed positives, performance, drift and validation.

        Args:
            as_of: Use only what had been recorded by this time. Without it, the stopping rule is applied too.
            identifiers: Name the missed positives by case id. That access is logged.

        Returns:
            The `verdict` and `alarms`. The main table has a row for each lock and kind of evidence.
        """
        from caselock.tasks.monitoring.report import write_monitoring

        report, page = write_monitoring(self, self._parse_time(as_of), identifiers)
        return self._build_page_result("monitoring", report, summaries.summarise_monitoring(report), page)

    @use_current_settings
    def report_audit(
        self,
        *,
        start: TimeInput | None = None,
        end: TimeInput | None = None,
        as_of: TimeInput | None = None,
        check: bool = True,
    ) -> Result:
        """Report a period for a safety board: locks, changes, reconciliation, and every decision recomputed.

        Args:
            start: The start of the period.
            end: Its end, which is not included.
            as_of: Use only what had been recorded by this time.
            check: Raise if the record fails its checks. Otherwise the result has `ok` False and that `error`.

        Raises:
            IntegrityError: The record fails its checks. The page is written first.
        """
        from caselock.tasks.governance.audit import write_audit

        report, page = write_audit(
            self, self._parse_time(start), self._parse_time(end), self._parse_time(as_of)
        )
        lines = summaries.summarise_audit(report)
        error = None if report.ok else IntegrityError(f"{lines[0]}\nSee {page}.")
        if error and check:
            raise error
        return self._build_page_result("audit", report, lines, page, error)

    @use_current_settings
    def report_changes(self, since: TimeInput | PathInput, *, as_of: TimeInput | None = None) -> Result:
        """Report which amendments, late outcomes and new cases changed the monitoring figures.

        Args:
            since: A time, or the path of an earlier monitoring or audit report.
            as_of: Use only what had been recorded by this time.
        """
        from caselock.tasks.monitoring.change_attribution import read_baseline, write_attribution

        report, page = write_attribution(self, read_baseline(self, str(since)), self._parse_time(as_of))
        return self._build_page_result("changes", report, summaries.summarise_changes(report), page)

    @use_current_settings
    def report_readers(self, name: str | None = None, *, as_of: TimeInput | None = None) -> Result:
        """Report a stored reader study.

        Args:
            name: Its name in the ledger, if there are several.
            as_of: Use the version that was stored by this time.
        """
        from caselock.tasks.readers.studies import report_reader_study

        return build_readers_result(*report_reader_study(self, name, self._parse_time(as_of)))

    @use_current_settings
    def report_board(self, case_id: str, *, by: str | None = None, reason: str | None = None) -> Result:
        """Report one patient's therapy advice, for the tumour board. The access is logged.

        Args:
            case_id: The case's id in the case files.
            by: The name under which the access is logged. Default: the system's user.
            reason: The logged reason for an unblinding.
        """
        from caselock.reports.therapy.board import summarise_board_page
        from caselock.tasks.therapy.board import write_board_pages

        pages = write_board_pages(self, str(case_id), by, reason)
        lines = [line for page, path in pages for line in (*summarise_board_page(page), f"Report: {path}")]
        first, *others = ({**dict(page), "report": path} for page, path in pages)
        return self._build_result("board", first | {"other_endpoints": others}, lines, raw=pages[0][0])

    @expand_keywords(DiscoveryOptions)
    @use_current_settings
    def discover_features(
        self, *, endpoint: str | None = None, **options: Unpack[DiscoveryOptions]
    ) -> Result:
        """Run `caselock.discover_features` on the training cohort alone.

        Args:
            endpoint: The response endpoint, if there are several.
            **options: See `DiscoveryOptions`.
        """
        from caselock.tasks.omics.discovery_inputs import read_study_inputs

        return run_discovery_analysis(partial(read_study_inputs, self, endpoint), [], options)

    @use_current_settings
    def report(self, kind: str, **options: Any) -> Result:
        """Run the evidence analysis `kind` on a lock's cases, as `caselock report KIND` does.

        Each kind also has a method that documents its options, such as `report_survival`.

        Args:
            kind: The analysis, such as "validation" or "model-card".
            **options: The options of that kind, and those of `LockOptions`.

        Raises:
            CaselockError: No single lock matches, an option is invalid, or no case can be analysed.
        """
        from caselock.tasks.evidence import report_on_study
        from caselock.tasks.evidence.kinds import load_kind

        endpoint, lock, as_of, figures = (
            options.pop(name, None) for name in ("endpoint", "lock", "as_of", "figures")
        )
        kind_options = normalise_options(load_kind(kind).options, options)
        with self._use_cluster() as study:
            report, page = report_on_study(study, kind, kind_options, endpoint, lock, self._parse_time(as_of))
        return build_report_result(report, page, figures)

    @expand_keywords(ReportOptions)
    def report_validation(
        self, *, bootstraps: int | None = None, seed: int | None = None, **options: Unpack[ReportOptions]
    ) -> Result:
        """Run `caselock.analyze_validation` on a lock's cases, and return its result.

        Args:
            bootstraps: The number of resamples. Default: 2,000, or 0 above 100,000 cases.
            seed: The seed for resampling. Default: 0.
            **options: See `ReportOptions`.
        """
        return self.report("validation", bootstraps=bootstraps, seed=seed, **options)

    @expand_keywords(ReportOptions)
    def report_subgroups(
        self, *, subgroup: Names | None = None, deferred: str | None = None, **options: Unpack[ReportOptions]
    ) -> Result:
        """Run `caselock.analyze_subgroups` on a lock's cases, and return its result.

        Args:
            subgroup: "COLUMN" compares each of its values with the rest, and "COLUMN=VALUE" only that value.
            deferred: The "COLUMN" or "COLUMN=VALUE" that marks a pathologist's deferrals. Default:
                "deferred".
            **options: See `ReportOptions`.
        """
        return self.report("subgroups", subgroup=subgroup, deferred=deferred, **options)

    @expand_keywords(ReportOptions)
    def report_concordance(
        self, *, threshold: float | None = None, **options: Unpack[ReportOptions]
    ) -> Result:
        """Run `caselock.analyze_concordance` on a lock's cases, and return its result.

        Args:
            threshold: The lowest score that the model calls positive. Default: the second review's.
            **options: See `ReportOptions`.
        """
        return self.report("concordance", threshold=threshold, **options)

    @expand_keywords(ReportOptions)
    def report_prioritization(
        self,
        *,
        clinical: Names | None = None,
        categorical: Names | None = None,
        rate: Numbers | None = None,
        seed: int | None = None,
        **options: Unpack[ReportOptions],
    ) -> Result:
        """Run `caselock.analyze_prioritization` on a lock's cases, and return its result.

        Args:
            clinical: The clinical variables.
            categorical: The variables whose numbers are categories.
            rate: The fractions of patients to test. Default: 0.1 to 0.9.
            seed: The seed for the folds. Default: 0.
            **options: See `ReportOptions`.
        """
        return self.report(
            "prioritization", clinical=clinical, categorical=categorical, rate=rate, seed=seed, **options
        )

    @expand_keywords(ReportOptions)
    def report_characteristics(
        self,
        *,
        variable: Names | None = None,
        categorical: Names | None = None,
        by: str | None = None,
        **options: Unpack[ReportOptions],
    ) -> Result:
        """Run `caselock.analyze_characteristics` on a lock's cases, the calibration cohort included.

        Args:
            variable: The columns to describe. Default: the outcome, the subgroups and the lock's inputs.
            categorical: The variables whose numbers are categories.
            by: The column of the groups to compare. Default: the cohort.
            **options: See `ReportOptions`.
        """
        return self.report("characteristics", variable=variable, categorical=categorical, by=by, **options)

    @expand_keywords(RegressionReportOptions)
    def report_association(
        self, *, correlate: Names | None = None, **options: Unpack[RegressionReportOptions]
    ) -> Result:
        """Run `caselock.analyze_association` on a lock's cases, and return its result.

        Args:
            correlate: The measurements to correlate with the score.
            **options: See `RegressionReportOptions`.
        """
        return self.report("association", correlate=correlate, **options)

    @expand_keywords(ReportOptions)
    def report_compare(self, *, model: Names | None = None, **options: Unpack[ReportOptions]) -> Result:
        """Run `caselock.analyze_compare` on a lock's cases, and return its result.

        Args:
            model: Case columns, lock ids, "candidate", "current" or "previous".
            **options: See `ReportOptions`.
        """
        return self.report("compare", model=model, **options)

    @expand_keywords(RegressionReportOptions)
    def report_survival(
        self,
        *,
        group: Names | None = None,
        entry: str | None = None,
        horizon: float | None = None,
        at: Numbers | None = None,
        bootstraps: int | None = None,
        **options: Unpack[RegressionReportOptions],
    ) -> Result:
        """Run `caselock.analyze_survival` on a lock's cases, and return its result.

        Args:
            group: The columns by whose values to compare curves.
            entry: The column of the times at which patients came under observation.
            horizon: The time whose survival the report leads with, in the unit of `time`.
            at: The times at which to tabulate survival. Default: whole years or months.
            bootstraps: The number of resamples for the C-index. Default: 5,000, or the infinitesimal
                jackknife above 20,000 patients.
            **options: See `RegressionReportOptions`.
        """
        return self.report(
            "survival", group=group, entry=entry, horizon=horizon, at=at, bootstraps=bootstraps, **options
        )

    @expand_keywords(ReportOptions)
    def report_policy(
        self,
        *,
        adjust: Names | None = None,
        categorical: Names | None = None,
        by: str | None = None,
        randomised: bool | None = None,
        seed: int | None = None,
        **options: Unpack[ReportOptions],
    ) -> Result:
        """Run `caselock.analyze_policy` on a lock's cases, and return its result.

        Args:
            adjust: The covariates, known at diagnosis, that affect the plan or the outcome.
            categorical: The variables whose numbers are categories.
            by: The column of the groups that each have a standard plan. Default: HER2 status.
            randomised: Plans were assigned at random.
            seed: The seed for the folds. Default: 0.
            **options: See `ReportOptions`.
        """
        return self.report(
            "policy",
            adjust=adjust,
            categorical=categorical,
            by=by,
            randomised=randomised,
            seed=seed,
            **options,
        )

    @expand_keywords(ReportOptions)
    def report_biomarkers(
        self,
        *,
        visual: Names | None = None,
        adjust: Names | None = None,
        categorical: Names | None = None,
        **options: Unpack[ReportOptions],
    ) -> Result:
        """Run `caselock.analyze_biomarkers` on a lock's cases, and return its result.

        Args:
            visual: The columns of pathologists' TIL scores. Default: "vtils".
            adjust: The covariates of the logistic models.
            categorical: The variables whose numbers are categories.
            **options: See `ReportOptions`.
        """
        return self.report("biomarkers", visual=visual, adjust=adjust, categorical=categorical, **options)

    @expand_keywords(LockOptions)
    def report_model_card(self, **options: Unpack[LockOptions]) -> Result:
        """Report a lock's data, intended use, performance and limits, with the items of TRIPOD+AI.

        Args:
            **options: See `LockOptions`.
        """
        return self.report("model-card", **options)

    def _build_page_result(
        self,
        kind: str,
        report: Frozen,
        lines: Sequence[Line],
        page: Path,
        error: IntegrityError | None = None,
    ) -> Result:
        document = {**dict(report), "report": str(page)}
        return self._build_result(kind, document, [*lines, f"Report: {page}"], raw=report, error=error)
