"""Comparison of models by AUC, within each cohort and across cohorts."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.comparison import (
    CohortComparison,
    Comparison,
    ModelDecisions,
    ModelInCohort,
    ModelOverall,
    find_ranked_indices,
)
from caselock.schemas.evidence.validation import Thresholds
from caselock.stats.arrays import Flags, as_scores
from caselock.stats.evidence.cases import Cases, Scores
from caselock.stats.evidence.cohorts import CohortSplit
from caselock.stats.evidence.covariates import check_level_count, encode_groups
from caselock.stats.evidence.curves import assign_zones, evaluate_thresholds
from caselock.stats.evidence.delong import AucStatistic, compute_auc_interval, compute_paired_difference
from caselock.stats.evidence.inference import adjust_holm
from caselock.stats.evidence.ranks import rank_aucs, run_friedman_test, run_signed_rank_test
from caselock.stats.evidence.task_gains import compute_task_gains

MAX_COHORTS = 500


def compare_models(
    scores: Mapping[str, Scores],
    truth: ArrayLike,
    patients: ArrayLike | None = None,
    *,
    cohorts: ArrayLike | None = None,
    internal: Collection[str] | None = None,
    tasks: ArrayLike | None = None,
    thresholds: Mapping[str, Thresholds] | None = None,
) -> Comparison:
    """Compare the first model with each other one, on the same cases.

    Internal cohorts favour an overfitted model. If there are other cohorts, the internal ones are
    reported separately, and are excluded from the pooled comparison, the ranks and the tests across
    cohorts. A patient of an internal cohort is removed from the other cohorts.

    Args:
        scores: Each model's scores by its name: an array, or a mapping from class name to an array.
        truth: 0 or 1 for each case, or the class names of a multi-class task.
        patients: Each case's patient, if a patient can have several cases.
        cohorts: Each case's cohort.
        internal: The cohorts used in development. By default they are recognised by name.
        tasks: Each case's task. A cohort that serves several tasks is compared once for each.
        thresholds: Fixed thresholds, by the name of the model that they belong to.

    Returns:
        DeLong's paired tests in each cohort and pooled, ranks and tests across cohorts, and with
        `tasks` the gain in each task.

    Raises:
        CaselockError: There are fewer than two models, an array is malformed, `internal` names an
            unknown cohort, or no cohort has every class.
    """
    models = {
        name: Cases.from_arrays(model_scores, truth, patients)
        for name, model_scores in _require_two_models(scores).items()
    }
    first = next(iter(models.values()))
    split = CohortSplit.from_labels(cohorts, internal, first.size, first.patients)
    task_names, task_indices = encode_groups(tasks, first.size, "tasks")
    pair_codes = np.where(split.is_leaked, -1, task_indices * len(split.names) + split.indices)
    distinct_codes = np.unique(pair_codes[~split.is_leaked])
    check_level_count(distinct_codes, "cohort", MAX_COHORTS)

    def select_cases(mask: Flags) -> dict[str, Cases]:
        return {model: cases.select_cases(mask) for model, cases in models.items()}

    compared, cohort_codes, cohort_tasks, notes = [], [], [], split.describe_leaked_cases()
    for code in distinct_codes:
        task_index, cohort_index = divmod(int(code), len(split.names))
        cohort_name = split.names[cohort_index]
        name = cohort_name if tasks is None else f"{task_names[task_index]}: {cohort_name}"
        if comparison := _compare_in_cohort(name, select_cases(pair_codes == code)):
            compared.append(comparison.model_copy(update={"internal": cohort_name in split.internal_names}))
            cohort_codes.append(code)
            cohort_tasks.append(task_names[task_index])
        else:
            notes.append(f"{name} lacks a class, so it has no AUC of its own.")
    if not compared:
        raise CaselockError("No cohort has cases of every class, so there is no AUC to compare.")
    gains = (
        ()
        if tasks is None
        else compute_task_gains(
            compared,
            cohort_tasks,
            lambda index: _compute_areas(select_cases(pair_codes == cohort_codes[index])),
        )
    )
    evaluated = select_cases(split.is_evaluated)
    pooled = _compare_in_cohort("pooled", evaluated) if distinct_codes.size > 1 and tasks is None else None
    notes += _describe_internal_cohorts(split, compared)
    return _compare_across_cohorts(
        _add_holm_p_values(compared), None if tasks is None else cohort_tasks, notes
    ).model_copy(
        update={
            "cases": int((~split.is_leaked).sum()),
            "pooled": pooled and _add_holm_p_values([pooled])[0],
            "task_gains": gains,
            "decisions": _compare_decisions(evaluated, thresholds or {}),
        }
    )


def compare_aucs(
    aucs: Mapping[str, ArrayLike],
    cohorts: Sequence[str] | None = None,
    tasks: ArrayLike | None = None,
    *,
    internal: Collection[str] | None = None,
) -> Comparison:
    """Rank models, and apply Wilcoxon's test, from each model's AUC in each cohort.

    Args:
        aucs: By model name, one AUC for each cohort, as a paper lists them.
        cohorts: The name of each cohort.
        tasks: Each cohort's task. The tests then use each task's mean AUC.
        internal: The cohorts used in development, which are not ranked if there are others. By default
            they are recognised by name.

    Raises:
        CaselockError: There are fewer than two models, the lengths differ, or an AUC is not in [0, 1].
    """
    columns = [as_scores(model_aucs) for model_aucs in _require_two_models(aucs).values()]
    check_level_count(columns[0], "cohort", MAX_COHORTS)
    if any(
        model_aucs.size != columns[0].size or model_aucs.min() < 0 or model_aucs.max() > 1
        for model_aucs in columns
    ):
        raise CaselockError("Each model needs one AUC, from 0 to 1, for each cohort.")
    split = CohortSplit.from_labels(cohorts, internal, columns[0].size)
    compared = [
        CohortComparison(
            name=str(index + 1) if cohorts is None else split.names[split.indices[index]],
            internal=split.is_internal[index],
            cases=None,
            positives=None,
            models=[
                ModelInCohort(model=model, auc=Estimate(estimate=value), rank=rank, auc_difference=None)
                for model, value, rank in zip(aucs, row, rank_aucs(row), strict=True)
            ],
        )
        for index, row in enumerate(np.column_stack(columns))
    ]
    notes = _describe_internal_cohorts(split, compared)
    if tasks is None:
        return _compare_across_cohorts(compared, None, notes)
    task_names, task_indices = encode_groups(tasks, len(compared), "tasks")
    gains = compute_task_gains(compared, [task_names[index] for index in task_indices])
    return _compare_across_cohorts(compared, task_indices, notes).model_copy(update={"task_gains": gains})


def _describe_internal_cohorts(split: CohortSplit, cohorts: Sequence[CohortComparison]) -> list[str]:
    if not split.internal_names:
        return []
    note = f"Internal data ({', '.join(split.internal_names)}) flatters a model that was made from it."
    if len(find_ranked_indices(cohorts)) < len(cohorts):
        note += " It is left out of the pooled comparison and of the ranks and tests across cohorts."
    return [note]


def _require_two_models[Model](models: Mapping[str, Model]) -> Mapping[str, Model]:
    if len(models) < 2:
        raise CaselockError(f"A comparison needs two models or more, and {len(models)} was given.")
    return models


def _compute_areas(models: Mapping[str, Cases]) -> list[AucStatistic]:
    """Return each model's AUC, or an empty list if the cases lack a class."""
    return [area for model_cases in models.values() if (area := model_cases.compute_auc())]


def _compare_in_cohort(name: str, models: Mapping[str, Cases]) -> CohortComparison | None:
    if not (areas := _compute_areas(models)):
        return None
    rows = [
        ModelInCohort(
            model=model,
            auc=compute_auc_interval(area),
            rank=rank,
            auc_difference=None if area is areas[0] else compute_paired_difference(areas[0], area),
        )
        for model, area, rank in zip(
            models, areas, rank_aucs(np.array([a.value for a in areas])), strict=True
        )
    ]
    cases = next(iter(models.values()))
    return CohortComparison(name=name, cases=cases.size, positives=cases.positives, models=rows)


def _add_holm_p_values(cohorts: list[CohortComparison]) -> list[CohortComparison]:
    rows = [row for cohort in cohorts for row in cohort.models]
    adjusted = iter(adjust_holm([row.auc_difference.p_value if row.auc_difference else None for row in rows]))
    return [
        cohort.model_copy(
            update={
                "models": tuple(
                    row.model_copy(update={"p_value_holm": next(adjusted)}) for row in cohort.models
                )
            }
        )
        for cohort in cohorts
    ]


def _compare_across_cohorts(
    cohorts: list[CohortComparison], tasks: ArrayLike | None, notes: list[str]
) -> Comparison:
    ranked = find_ranked_indices(cohorts)
    aucs = np.array([[row.auc.estimate for row in cohorts[index].models] for index in ranked])
    ranks = np.array([[row.rank for row in cohorts[index].models] for index in ranked])
    paired_aucs = aucs
    if tasks is not None:
        ranked_tasks = np.asarray(tasks)[ranked]
        paired_aucs = np.array([aucs[ranked_tasks == task].mean(axis=0) for task in np.unique(ranked_tasks)])
    tests = [
        None,
        *(run_signed_rank_test(paired_aucs[:, 0] - other_aucs) for other_aucs in paired_aucs.T[1:]),
    ]
    adjusted = adjust_holm([test.p_value if test else None for test in tests])
    return Comparison(
        cases=None,
        models=[
            ModelOverall(
                model=row.model,
                mean_auc=aucs[:, index].mean(),
                mean_rank=ranks[:, index].mean(),
                wilcoxon=test and test.model_copy(update={"p_value_holm": adjusted[index]}),
            )
            for index, (row, test) in enumerate(zip(cohorts[0].models, tests, strict=True))
        ],
        cohorts=cohorts,
        tasks=None if tasks is None else len(paired_aucs),
        friedman=run_friedman_test(np.array([rank_aucs(row) for row in paired_aucs])),
        notes=notes,
    )


def _compare_decisions(
    models: Mapping[str, Cases], thresholds: Mapping[str, Thresholds]
) -> tuple[ModelDecisions, ...]:
    binary = {
        name: pair for name in thresholds if (pair := models[name].get_thresholded_class(thresholds[name]))
    }
    missed = {
        name: assign_zones(scores, thresholds[name])[0] & truth for name, (scores, truth) in binary.items()
    }
    missed_by_one_model = np.sum(list(missed.values()), axis=0) == 1
    return tuple(
        ModelDecisions(
            model=name,
            thresholds=thresholds[name],
            at_thresholds=evaluate_thresholds(*pair, models[name].patients, thresholds[name]),
            missed_by_this_alone=(missed[name] & missed_by_one_model).sum(),
        )
        for name, pair in binary.items()
    )
