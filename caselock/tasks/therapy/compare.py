"""Compare every learner on every feature set, within each cohort and from one cohort to another."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import numpy as np
from pydantic import Field

from caselock.errors import CaselockError
from caselock.runtime.progress import create_progress_bar
from caselock.runtime.step_logging import log_step
from caselock.schemas.evidence.report import Report
from caselock.schemas.settings import Name
from caselock.schemas.therapy import Learner, Method
from caselock.schemas.therapy_comparison import EvaluatedCohort, Evaluation, LearnerComparison
from caselock.stats.policy import Cohort
from caselock.stats.policy.runs import count_splits
from caselock.tabular.encoding import list_encoded_names
from caselock.tabular.therapy.comparison import ComparisonGrid, Split
from caselock.tabular.therapy.counterfactuals import Runtime, prepare_runtime
from caselock.tabular.therapy.evaluation import MIN_PATIENTS, split_cohort
from caselock.tasks.ingestion.source import Source
from caselock.tasks.therapy.cohorts import Cohorts, read_cohorts
from caselock.tasks.therapy.options import Options, expand_column_patterns
from caselock.tasks.therapy.tables import HER2

DEFAULT_REPEATS, MAX_FEATURE_SETS = 5, 8
_DEFAULT_FEATURE_SET = "settings"


class ComparisonOptions(Options):
    """The options of `therapy compare`. Without `learner`, every learner that is available is run."""

    feature_set: dict[Name, tuple[str, ...]] = Field(default_factory=dict, max_length=MAX_FEATURE_SETS)
    learner: tuple[Learner, ...] = ()


@log_step("compare therapy learners", "rows", "analysed_rows")
def compare_learners(source: Source, options: ComparisonOptions, progress: bool = False) -> Report:
    """Evaluate each learner on each feature set of `options`, with the patients who have every feature.

    Args:
        source: The training table.
        options: The plans, feature sets and learners, and any external table.
        progress: Whether to show a progress bar.

    Raises:
        CaselockError: If a column is missing, a feature leaks the outcome, too few patients are usable, or a
            learner that was named cannot be run.
    """
    patterns = tuple(pattern for members in options.feature_set.values() for pattern in members)
    cohorts = read_cohorts(source, options.model_copy(update={"feature": patterns}))
    method, feature_sets = cohorts.settings.method, _resolve_feature_sets(source, options, cohorts)
    runtimes, not_run = _prepare_runtimes(method, options)
    evaluations = _list_evaluations(cohorts, options.folds)
    encoded_sources = np.array([column.name for column in cohorts.inputs.columns]).repeat(
        [len(list_encoded_names(column)) for column in cohorts.inputs.columns]
    )
    indices = {
        name: np.flatnonzero(np.isin(encoded_sources, members)) for name, members in feature_sets.items()
    }
    fold_count = sum(len(split) for _, _, splits in evaluations.values() for split in splits)
    with create_progress_bar("fits", fold_count * len(indices) * len(runtimes), enabled=progress) as bar:
        grid = ComparisonGrid(method, runtimes, indices, options.randomised, bar.update)
        cells = [
            cell
            for key, (_, cohort, splits) in evaluations.items()
            for cell in grid.evaluate_cells(key, cohort, splits)
        ]
    result = LearnerComparison(
        outcome=method.outcome,
        folds=options.folds,
        evaluations={
            key: EvaluatedCohort(name=name, patients=len(cohort), runs=len(splits))
            for key, (name, cohort, splits) in evaluations.items()
        },
        feature_sets=feature_sets,
        learners=tuple(runtimes),
        not_run=not_run,
        cells=tuple(cells),
    )
    remarks = []
    if cohorts.external and (outside_count := cohorts.external.failures.count()):
        remarks.append(
            f"In {cohorts.external.name}, {outside_count:,} have an input outside the training limits. "
            "They are included here, as in the paper, but a trained model gives them no advice."
        )
    return cohorts.build_report("therapy-comparison", result, remarks)


def _resolve_feature_sets(
    source: Source, options: ComparisonOptions, cohorts: Cohorts
) -> dict[str, tuple[str, ...]]:
    """Return the inputs of each set. Those that a rule reads, and HER2 status, are in every set."""
    names = tuple(column.name for column in cohorts.inputs.columns)
    shared = {HER2, *cohorts.settings.statuses, *cohorts.settings.bounded_columns}
    feature_sets = {}
    for name, patterns in options.feature_set.items():
        members = {*shared, *expand_column_patterns(patterns, source, "--feature-set")}
        feature_sets[name] = tuple(column for column in names if column in members)
        if not feature_sets[name]:
            raise CaselockError(
                f'The feature set "{name}" has no column.\nCheck --feature-set and --exclude.'
            )
    return feature_sets or {_DEFAULT_FEATURE_SET: names}


def _prepare_runtimes(
    method: Method, options: ComparisonOptions
) -> tuple[dict[Learner, Runtime], dict[Learner, str]]:
    """Return each learner's runtime, and why each that was not named is unavailable."""
    runtimes, not_run = {}, {}
    for learner in options.learner or get_args(Learner):
        try:
            runtime = prepare_runtime(method.model_copy(update={"learner": learner}), device=options.device)
        except CaselockError as error:
            if options.learner or (learner == "tabpfn" and method.weights):
                raise
            not_run[learner] = " ".join(str(error).split())
        else:
            runtimes[learner] = replace(runtime, predict_singly=False)
    return runtimes, not_run


def _list_evaluations(cohorts: Cohorts, folds: int) -> dict[Evaluation, tuple[str, Cohort, Sequence[Split]]]:
    """Return the name, the patients and the splits of each evaluation."""
    method, training, external = cohorts.settings.method, cohorts.training, cohorts.external

    def split_repeatedly(name: str, cohort: Cohort) -> tuple[str, Cohort, Sequence[Split]]:
        repeats = range(method.repeats or count_splits(len(cohort), DEFAULT_REPEATS))
        return name, cohort, [list(split_cohort(cohort, method.seed, folds, repeat)) for repeat in repeats]

    evaluations: dict[Evaluation, tuple[str, Cohort, Sequence[Split]]] = {
        "training": split_repeatedly(training.name, training.cohort)
    }
    if not external:
        return evaluations
    if len(external.cohort) >= MIN_PATIENTS:
        evaluations["external"] = split_repeatedly(external.name, external.cohort)
    evaluations["pooled"] = split_repeatedly("Both tables", training.cohort.append_patients(external.cohort))
    transfer = [[(training.cohort, np.arange(len(external.cohort)))]]
    evaluations["transfer"] = (f"From {training.name} to {external.name}", external.cohort, transfer)
    return evaluations
