"""The comparison report: models or locks on the same cases."""

from contextlib import suppress
from dataclasses import replace

from caselock.errors import CaselockError
from caselock.intake.headers import MissingColumnsError
from caselock.policies import build_policy
from caselock.reports.evidence.compare import build_page
from caselock.reports.evidence.compare_survival import build_page as survival_page
from caselock.reports.page import Page
from caselock.schemas.evidence.comparison import Comparison, SurvivalComparison
from caselock.schemas.evidence.validation import Thresholds
from caselock.stats import compare_aucs, compare_models, compare_survival
from caselock.tasks.evidence.kinds import Kind
from caselock.tasks.evidence.rows import COHORT, NO_PATIENTS_REMARK, PATIENT, CommonOptions, Data, Field, Rows
from caselock.tasks.evidence.scores import FOLLOW_UP_FIELDS, read_scored_rows, select_survival_rows
from caselock.tasks.evidence.table_data import TableData

_TASK = Field("task", "category", optional=True)


class Options(CommonOptions):
    """The options of `analyze compare` and `report compare`."""

    model: tuple[str, ...] = ()
    aucs: bool = False
    """Each row is a cohort, and each model's column holds its AUC there."""


def run_comparison(data: Data, options: Options) -> tuple[Comparison | SurvivalComparison, Rows]:
    """Compare the models by AUC, or by C-index if the outcome is a time to an event.

    Returns:
        The result, and the rows used.
    """
    models = data.select_models(options.model)
    if options.aucs:
        return _compare_listed_aucs(data, list(models), options)
    if data.lock and build_policy(data.lock.settings).has_censoring:
        return _compare_by_c_index(data, list(models), options)
    try:
        return _compare_by_auc(data, models, options)
    except MissingColumnsError as error:
        if "truth" in error.missing and isinstance(data, TableData) and "truth" not in data.source.mapping:
            with suppress(MissingColumnsError):
                return _compare_by_c_index(data, list(models), options)
        raise


def _compare_listed_aucs(data: Data, models: list[str], options: Options) -> tuple[Comparison, Rows]:
    if data.lock:
        raise CaselockError("The ledger holds cases, not AUCs.\nLeave out aucs.")
    rows = data.read([*(Field(name, "number") for name in models), _TASK]).select_cohorts(options.cohort)
    rows = replace(rows, remarks=tuple(remark for remark in rows.remarks if remark != NO_PATIENTS_REMARK))
    names = rows.frame[COHORT].to_list() if COHORT in rows else None
    aucs = {name: rows[name] for name in models}
    return compare_aucs(aucs, names, rows.get("task"), internal=rows.list_cohorts(internal=True)), rows


def _compare_by_c_index(data: Data, models: list[str], options: Options) -> tuple[SurvivalComparison, Rows]:
    rows = select_survival_rows(
        data.read([*(Field(name, "number") for name in models), *FOLLOW_UP_FIELDS]), options.cohort
    )
    scores = {name: rows[name] for name in models}
    # `rows` holds only the cohorts to evaluate, so none is internal.
    return compare_survival(rows["time"], rows["event"], scores, cohorts=rows.get(COHORT), internal=()), rows


def _compare_by_auc(
    data: Data, models: dict[str, Thresholds | None], options: Options
) -> tuple[Comparison, Rows]:
    scored = read_scored_rows(data, [_TASK], list(models))
    # A lock's thresholds are optimistic on its calibration cases.
    rows = scored.rows.held_out(options.cohort) if data.lock else scored.rows.select_cohorts(options.cohort)
    result = compare_models(
        {name: scored.get_scores(rows, name) for name in models},
        rows["truth"],
        rows[PATIENT],
        cohorts=rows.get(COHORT),
        internal=rows.list_cohorts(internal=True),
        tasks=rows.get("task"),
        thresholds={name: thresholds for name, thresholds in models.items() if thresholds},
    )
    return result, rows


def _build_comparison_page(result: Comparison | SurvivalComparison) -> Page:
    return build_page(result) if isinstance(result, Comparison) else survival_page(result)


KIND = Kind(Options, run_comparison, _build_comparison_page, outcome="any")
