"""Cross-validate a recommender, and test it once on an external cohort."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from caselock.intake.cells import ROW
from caselock.runtime.progress import create_progress_bar
from caselock.runtime.step_logging import log_step
from caselock.schemas.evidence.report import Report
from caselock.schemas.saved_model import ModelOrigin
from caselock.schemas.therapy import HeldOutAnalysis, Method, TherapyEvaluation
from caselock.scorers.therapy import TherapyScorer
from caselock.stats.arrays import Ints
from caselock.stats.policy import Cohort
from caselock.tabular.therapy.advice import build_advice
from caselock.tabular.therapy.counterfactuals import Runtime, prepare_runtime
from caselock.tabular.therapy.evaluation import (
    FoldChoices,
    HeldOut,
    count_repeats,
    cross_validate,
    cross_validate_recommendations,
    evaluate_choices,
)
from caselock.tabular.therapy.inputs import Inputs
from caselock.tabular.therapy.recommender import Choices, Recommender
from caselock.tasks.ingestion.source import Source
from caselock.tasks.saved_models.files import check_model_path, save_model
from caselock.tasks.therapy.advice_table import flatten_advice
from caselock.tasks.therapy.cohorts import Cohorts, CohortTable, read_cohorts
from caselock.tasks.therapy.options import Options

type _Learners = Sequence[tuple[Method, Runtime]]
"""The main learner, and then those that it is compared with."""


@log_step("evaluate therapy", "rows", "analysed_rows")
def evaluate_recommender(
    source: Source, options: Options, progress: bool = False
) -> tuple[Report, pl.DataFrame]:
    """Cross-validate a recommender on `source`, and test it on `options.external` if that is given.

    Args:
        source: The training table.
        options: The plans, features and method. With `save_model`, the recommender is written to that file.
        progress: Whether to show a progress bar.

    Returns:
        The report, and a frame of each patient's held-out predictions and advice.

    Raises:
        CaselockError: If a column is missing, a feature leaks the outcome, or too few patients are usable.
    """
    # Every file and library is checked first, so that an error is reported before the slow fits.
    if options.save_model:
        check_model_path(options.save_model)
    cohorts = read_cohorts(source, options)
    method, cohort = cohorts.settings.method, cohorts.training.cohort
    names = dict.fromkeys([method.learner, *options.compare])
    learners = [
        (variant, replace(prepare_runtime(variant, device=options.device), predict_singly=False))
        for variant in (method.model_copy(update={"learner": name}) for name in names)
    ]
    choices, runs = _cross_validate_learners(cohort, learners, options.folds, progress)
    cross_validated = evaluate_choices(cohort, runs, method, True, options.randomised)
    remarks: list[str] = []
    advice_frames, tested = [_build_advice_frame(cohorts.training, choices, cohorts.inputs, method)], None
    if cohorts.external:
        choices, run = _predict_external(cohort, cohorts.external, learners)
        tested = evaluate_choices(cohorts.external.cohort, [run], method, False, options.randomised)
        advice_frames.append(_build_advice_frame(cohorts.external, choices, cohorts.inputs, method))
        remarks = [
            f"In {cohorts.external.name}, {count:,} get no advice, because {reason}."
            for reason, count in cohorts.external.failures.drop_nulls().value_counts(sort=True).rows()
        ]
    runtime = learners[0][1]
    result = TherapyEvaluation(
        method=method,
        plans=cohorts.settings.plans,
        features=tuple(column.name for column in cohorts.inputs.columns),
        weights_sha256=runtime.weights.sha256 if runtime.weights else None,
        folds=options.folds,
        cross_validated=cross_validated,
        external=tested,
        compared=tuple(names)[1:],
    )
    if options.save_model:
        remarks.append(_save_recommender(options.save_model, cohorts, runtime, cross_validated))
    return cohorts.build_report("therapy", result, remarks), pl.concat(advice_frames, how="diagonal_relaxed")


def _cross_validate_learners(
    cohort: Cohort, learners: _Learners, folds: int, progress: bool
) -> tuple[list[tuple[Ints, Choices]], list[HeldOut]]:
    """Return the main learner's choices in the first split, with their intervals, and every split's run."""
    repeat_count = count_repeats(learners[0][0], len(cohort))
    with create_progress_bar("folds", repeat_count * folds * len(learners), enabled=progress) as bar:
        first = cross_validate(cohort, *learners[0], folds, after_fold=bar.update)
        runs = [
            [
                first
                if repeat == index == 0
                else cross_validate_recommendations(cohort, *learner, folds, repeat, bar.update)
                for index, learner in enumerate(learners)
            ]
            for repeat in range(repeat_count)
        ]
    return first, [_build_held_out(run, learners) for run in runs]


def _predict_external(
    training: Cohort, external: CohortTable, learners: _Learners
) -> tuple[list[tuple[Ints, Choices]], HeldOut]:
    indices = external.accepted_indices
    accepted = external.cohort[indices]
    main, *others = (Recommender(training, *learner) for learner in learners)
    choices = [(indices, main.choose_plans(accepted.features, accepted.allowed))]
    compared = ([(indices, other.recommend_plans(accepted.features, accepted.allowed))] for other in others)
    return choices, _build_held_out([choices, *compared], learners)


def _build_held_out(fold_choices: Sequence[FoldChoices], learners: _Learners) -> HeldOut:
    pairs = zip(learners[1:], fold_choices[1:], strict=True)
    return HeldOut(
        fold_choices[0], {f"With {method.learner_name}": choices for (method, _), choices in pairs}
    )


def _save_recommender(path: Path, cohorts: Cohorts, runtime: Runtime, tested: HeldOutAnalysis) -> str:
    """Save the recommender of the whole training table to `path`, and return a remark for the report."""
    from caselock.reports.evidence.predictions import describe_patient_data

    scorer, cohort = TherapyScorer(kind="therapy", **dict(cohorts.settings)), cohorts.training.cohort
    origin = ModelOrigin(
        source=cohorts.training.name,
        training_patients=len(cohort),
        headers=cohorts.headers,
        data_note=cohorts.data_note,
    )
    training = scorer.build_training(cohorts.inputs, cohort, replace(runtime, predict_singly=True), tested)
    return f"Saved the model to {path}. {describe_patient_data(save_model(path, scorer, training, origin))}"


def _build_advice_frame(
    patients: CohortTable, fold_choices: Sequence[tuple[Ints, Choices]], inputs: Inputs, method: Method
) -> pl.DataFrame:
    def generate_rows() -> Iterator[dict[str, Any]]:
        for rows, choices in fold_choices:
            advice = build_advice(choices, patients.frame[rows], inputs, method)
            for row, plain, patient_advice in zip(rows, choices.plain, advice, strict=True):
                line = flatten_advice(patient_advice)
                yield {ROW: patients.frame[ROW][int(row)], **line, "plain_best": list(inputs.plans)[plain]}

    advised = pl.DataFrame([*generate_rows()] or {ROW: [-1], "basis": [""]}, infer_schema_length=None)
    observed = patients.frame.select(
        ROW,
        "patient_id",
        pl.lit(patients.name).alias("file"),
        *inputs.statuses,
        "received",
        pl.col("response").cast(pl.Int8),
        pl.selectors.by_name("rcb", require_all=False),
        patients.failures,
    )
    joined = observed.join(
        advised.cast({ROW: observed.schema[ROW]}), on=ROW, how="left", maintain_order="left"
    )
    return joined.with_columns(pl.col("basis").fill_null("review")).rename({ROW: "row"})
