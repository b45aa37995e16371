"""Nested cross-validation. Every transform, selection and tuning step is refitted in each fold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from joblib import Parallel, delayed

from caselock.runtime.progress import create_progress_bar
from caselock.schemas.layers import CLINICAL
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.evidence.delong import AucStatistic
from caselock.tabular.folds import count_minority_patients, make_patient_folds
from caselock.tabular.learners import MIN_PATIENTS_PER_CLASS
from caselock.tabular.response.learners import should_search_subsets
from caselock.tabular.response.model import SubtypeModel
from caselock.tabular.response.problem import Candidate, FeatureSet, TrainingProblem
from caselock.tabular.response.subsets import iter_best_subsets, select_top_columns

_FOLDS = 5
_VARIANCE_INFLATION = 2.0
"""Each patient also trains the models that score the others, which doubles DeLong's variance."""


@dataclass(frozen=True)
class HeldOutScores:
    """Each candidate's held-out log odds, their `folds`, and the AUCs of selection on the test fold."""

    log_odds: dict[Candidate, Floats]
    """For each candidate, repeats by cases. NaN where a case's fold is -1."""
    folds: Ints
    """Repeats by cases. -1 for a case whose subtype has no model without its cohort."""
    leaked_aucs: list[float]
    by_cohort: bool
    """Whether each fold is a cohort."""

    def compute_area(
        self, candidate: Candidate, problem: TrainingProblem, rows: Flags
    ) -> AucStatistic | None:
        """Return the AUC of `candidate` among `rows`, as the mean over the folds, or None if none has one.

        Pooling the folds' scores instead would bias it below 0.5 for random labels.
        """
        truth, patients, rows = problem.truth, problem.patients, rows & (self.folds[0] >= 0)
        patient_count = int(patients.max()) + 1
        areas = [
            area
            for scores, folds in zip(self.log_odds[candidate], self.folds, strict=True)
            for test in (rows & (folds == fold) for fold in np.unique(folds[rows]))
            if (area := AucStatistic.from_scores(scores[test], truth[test], patients[test], patient_count))
        ]
        if not areas:
            return None
        mean = AucStatistic.from_mean(areas)
        sizes = tuple(np.unique(patients[rows & side]).size for side in (truth, ~truth))
        return AucStatistic(mean.value, mean.influence * np.sqrt(_VARIANCE_INFLATION), (sizes,))


def cross_validate(
    problem: TrainingProblem,
    candidates: Sequence[Candidate],
    finals: Sequence[Candidate],
    features: FeatureSet,
    progress: bool,
) -> tuple[HeldOutScores, dict[tuple[Candidate, str], SubtypeModel]]:
    """Cross-validate the candidates, and fit the final models.

    The outer folds are the cohorts if at least two of them can be evaluated, and are otherwise random.

    Args:
        problem: The data and settings.
        candidates: The learners and layers to compare on the same folds.
        finals: Those to fit on all cases too.
        features: The features from transforms fitted on all cases, for the final models only.
        progress: Whether to show a progress bar.

    Returns:
        The held-out scores, and the uncalibrated final model of each of `finals` and each group.
    """
    plan, cohort_folds = problem.plan, _assign_cohort_folds(problem)
    keys = [(candidate, group) for candidate in finals for group in sorted(set(problem.groups))]
    folds = np.array(
        [_assign_random_folds(problem, plan.seed + 1_000 + repeat) for repeat in range(plan.repeats)]
        if cohort_folds is None
        else [cohort_folds]
    )
    tests = [
        (repeat, assignment == fold)
        for repeat, assignment in enumerate(folds)
        for fold in np.unique(assignment[assignment >= 0])
    ]
    jobs: list[Callable[[], Any]] = [
        partial(problem.fit, candidate, features, np.flatnonzero(problem.groups == group), plan.repeats)
        for candidate, group in keys
    ]
    jobs += [
        partial(_evaluate_fold, problem, candidates, test, cohort_folds is not None) for _, test in tests
    ]
    # Workers take seconds to start, and TabPFN needs exclusive use of the device.
    is_worth_parallelising = plan.repeats > (2 if {"lightgbm", "ensemble"} & {*plan.learners} else 50)
    pool = Parallel(
        -1 if is_worth_parallelising and "tabpfn" not in plan.learners else 1,
        return_as="generator",
        max_nbytes=None,
    )
    results = []
    with create_progress_bar("fits", len(jobs), enabled=progress) as bar:
        for result in pool(delayed(job)() for job in jobs):
            results.append(result)
            bar.update()

    log_odds, leaked = np.full((len(candidates), *folds.shape), np.nan), []
    for (repeat, test), (fold_log_odds, fold_aucs) in zip(tests, results[len(keys) :], strict=True):
        log_odds[:, repeat, test] = fold_log_odds[:, test]
        leaked += fold_aucs
    held_out = HeldOutScores(
        dict(zip(candidates, log_odds, strict=True)), folds, leaked, cohort_folds is not None
    )
    return held_out, dict(zip(keys, results, strict=False))


def _assign_random_folds(problem: TrainingProblem, seed: int) -> Ints:
    """Return each case's fold, stratified by subtype and outcome. All of a patient's tumours share one."""
    folds = np.zeros(problem.patients.max() + 1, np.int64)
    for offset, subtype in enumerate(sorted(set(problem.subtypes))):
        rows = np.flatnonzero(problem.subtypes == subtype)
        for fold, (_, test) in enumerate(
            make_patient_folds(problem.truth[rows], problem.patients[rows], seed)
        ):
            folds[problem.patients[rows[test]]] = (fold + offset) % _FOLDS
    return folds[problem.patients]


def _assign_cohort_folds(problem: TrainingProblem) -> Ints | None:
    """Return each case's cohort, or -1 if the other cohorts cannot train its model.

    Returns:
        None if fewer than two cohorts would have an AUC.
    """
    folds, evaluable_count = problem.cohorts.copy(), 0
    for cohort in np.unique(problem.cohorts):
        test = problem.cohorts == cohort
        available = _flag_training_cases(problem, test, by_cohort=True)
        has_matrices = all(
            (~np.isnan(matrix.values[available]).all(1)).sum() >= 2 * MIN_PATIENTS_PER_CLASS
            for matrix in problem.matrices.values()
        )
        for in_group in (problem.groups == group for group in set(problem.groups[test])):
            train = available & in_group
            class_size = count_minority_patients(problem.truth[train], problem.patients[train])
            if class_size < MIN_PATIENTS_PER_CLASS or not has_matrices:
                folds[test & in_group] = -1
        evaluable_count += np.unique(problem.truth[folds == cohort]).size == 2
    return folds if evaluable_count >= 2 else None


def _flag_training_cases(problem: TrainingProblem, test: Flags, by_cohort: bool) -> Flags:
    """Return the cases that may train a model for `test`. A patient may be in two cohorts."""
    excluded = np.isin(problem.cohorts, problem.cohorts[test]) if by_cohort else test
    return ~np.isin(problem.patients, problem.patients[excluded])


def _evaluate_fold(
    problem: TrainingProblem, candidates: Sequence[Candidate], test: Flags, by_cohort: bool
) -> tuple[Floats, list[float]]:
    """Return log odds by candidate and case, 0 outside `test`, and the published protocol's AUCs."""
    available = _flag_training_cases(problem, test, by_cohort)
    feature_set = problem.build_features(np.flatnonzero(available))
    log_odds, leaked = np.zeros((len(candidates), test.size)), []
    for group in sorted(set(problem.groups[test])):
        train, test_rows = (np.flatnonzero((problem.groups == group) & side) for side in (available, test))
        for index, candidate in enumerate(candidates):
            model = problem.fit(candidate, feature_set, train, repeats=1)
            features = feature_set.get_matrix(candidate[0])
            log_odds[index, test_rows] = model.predict_log_odds(features.values[test_rows], problem.runtime)
            if candidate == ("lightgbm", None) and should_search_subsets(features.layers, problem.plan):
                scores, layers = model.compute_normal_scores(features.values), features.layers[model.columns]
                best = select_top_columns(
                    scores[train], layers, problem.truth[train], problem.plan.top, CLINICAL
                )
                exhaustive = problem.plan.search == "exhaustive"
                chosen = iter_best_subsets(
                    scores[:, best], layers[best], problem.truth, train, test_rows, exhaustive
                )
                leaked += [auc for _, auc in chosen]
    return log_odds, leaked
