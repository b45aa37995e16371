"""Evaluation of a recommender on held-out patients."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from caselock.errors import CaselockError
from caselock.schemas.therapy import HeldOutAnalysis, Method
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.policy import NO_PLAN, Cohort, Run, analyse_policy
from caselock.stats.policy.analysis import MAX_ROWS
from caselock.stats.policy.comparisons import SupportRule
from caselock.stats.policy.runs import RECOMMENDED, count_splits
from caselock.stats.sweep import compute_auc
from caselock.tabular.blas_threads import limit_blas_threads
from caselock.tabular.therapy.counterfactuals import Runtime
from caselock.tabular.therapy.recommender import Choices, Recommendations, Recommender
from caselock.tabular.therapy.support import MIN_NEIGHBOURS, NEIGHBOUR_FRACTION

FOLDS = 5
MIN_PATIENTS, MAX_PATIENTS = 30, 20_000
LEADING, PLAIN = "The leading plan, however unstable", "The paper's plain best prediction"
MAX_REPEATS, MAX_TABPFN_REPEATS = 20, 5
FoldChoices = Sequence[tuple[Ints, Recommendations]]
"""Row indices of a cohort, each set with its choices. A row in no set went to review."""


@dataclass(frozen=True)
class HeldOut:
    """One run's held-out choices, of the main learner and of each compared learner by name."""

    choices: FoldChoices
    comparators: Mapping[str, FoldChoices]


def count_repeats(method: Method, patient_count: int) -> int:
    """Return the number of splits into folds: `method.repeats`, or fewer by default for a larger cohort.

    Raises:
        CaselockError: If the splits would have more than `MAX_ROWS` rows in all.
    """
    maximum = MAX_TABPFN_REPEATS if method.learner == "tabpfn" else MAX_REPEATS
    repeat_count = method.repeats or count_splits(patient_count, maximum)
    if patient_count <= MAX_PATIENTS and repeat_count * patient_count > MAX_ROWS:
        raise CaselockError(
            f"repeats is {repeat_count}, and {patient_count:,} patients allow {MAX_ROWS // patient_count}.\n"
            "Use fewer."
        )
    return repeat_count


def split_cohort(cohort: Cohort, seed: int, folds: int, repeat: int) -> Iterator[tuple[Cohort, Ints]]:
    """Yield the training patients and the test indices of each of `folds`, for the split `repeat` of `seed`.

    Raises:
        CaselockError: If the cohort's size is not between `MIN_PATIENTS` and `MAX_PATIENTS`.
    """
    if len(cohort) < MIN_PATIENTS:
        raise CaselockError(
            f"Training needs {MIN_PATIENTS} patients with every input, a plan and an outcome, and there "
            f"are {len(cohort)}.\nAdd patients, or leave out a feature that many lack."
        )
    if len(cohort) > MAX_PATIENTS:
        raise CaselockError(
            f"There are {len(cohort):,} patients, and the limit is {MAX_PATIENTS:,}.\nUse a sample."
        )
    fold = cohort.assign_folds(folds, np.random.default_rng([seed, 3, repeat]))
    for index in np.unique(fold):
        yield cohort[fold != index], np.flatnonzero(fold == index)


def reseed_method(method: Method, repeat: int) -> Method:
    """Return `method` with the seed of the split `repeat`, so that a learner's randomness is averaged too."""
    seed = int(np.random.default_rng([method.seed, 4, repeat]).integers(2**31)) if repeat else method.seed
    return method.model_copy(update={"seed": seed})


def cross_validate(
    cohort: Cohort,
    method: Method,
    runtime: Runtime,
    folds: int = FOLDS,
    after_fold: Callable[[], object] = int,
) -> list[tuple[Ints, Choices]]:
    """Return each fold's row indices and choices. Support, models and refits use the training folds only.

    Args:
        cohort: The patients.
        method: The learner and its thresholds.
        runtime: From `prepare_runtime`.
        folds: The number of folds.
        after_fold: Called after each fold, to report progress.

    Raises:
        CaselockError: If the cohort's size is not between `MIN_PATIENTS` and `MAX_PATIENTS`.
    """
    return _apply_to_folds(Recommender.choose_plans, cohort, method, runtime, folds, 0, after_fold)


def cross_validate_recommendations(
    cohort: Cohort,
    method: Method,
    runtime: Runtime,
    folds: int,
    repeat: int,
    after_fold: Callable[[], object],
) -> FoldChoices:
    """Run `cross_validate` on the split `repeat`, without the refits that only the intervals need."""
    return _apply_to_folds(Recommender.recommend_plans, cohort, method, runtime, folds, repeat, after_fold)


def _apply_to_folds[Result](
    choose: Callable[[Recommender, Floats, Flags], Result],
    cohort: Cohort,
    method: Method,
    runtime: Runtime,
    folds: int,
    repeat: int,
    after_fold: Callable[[], object],
) -> list[tuple[Ints, Result]]:
    results = []
    for training, rows in split_cohort(cohort, method.seed, folds, repeat):
        recommender = Recommender(training, reseed_method(method, repeat), runtime)
        results.append((rows, choose(recommender, cohort.features[rows], cohort.allowed[rows])))
        after_fold()
    return results


def evaluate_choices(
    cohort: Cohort, runs: Sequence[HeldOut], method: Method, cross_validated: bool, randomised: bool = False
) -> HeldOutAnalysis:
    """Estimate the value of held-out choices, with their AUC, typical error and rule violations.

    Args:
        cohort: The patients that the choices are for.
        runs: One entry for each repetition.
        method: Supplies the outcome and the seed.
        cross_validated: Whether the choices were learnt from this cohort, which widens the intervals.
        randomised: Whether plans were assigned at random.
    """
    policies = [_build_run(cohort, run, cross_validated) for run in runs]
    rule = SupportRule(method.min_similar, method.min_propensity, NEIGHBOUR_FRACTION, MIN_NEIGHBOURS)
    with limit_blas_threads():
        analysis = analyse_policy(
            policies,
            method.outcome,
            randomised,
            seed=method.seed,
            support_rule=rule if cross_validated else None,
        )
    fold_choices = [pair for run in runs for pair in run.choices]
    rows = np.concatenate([rows for rows, _ in fold_choices])
    factual = np.concatenate(
        [
            choices.predicted[np.arange(indices.size), cohort.received[indices]]
            for indices, choices in fold_choices
        ]
    )
    bases: Counter[str] = Counter(basis for _, choices in fold_choices for basis in choices.bases)
    bases["review"] = len(cohort) * len(runs) - rows.size
    rows, factual = rows[~np.isnan(factual)], factual[~np.isnan(factual)]
    errors, by_pcr = np.abs(factual - cohort.outcomes[method.outcome][rows]), method.outcome == "pcr"
    advised_rows = [np.flatnonzero(run.recommended != NO_PLAN) for run in policies]
    return HeldOutAnalysis.model_validate(
        dict(analysis)
        | {
            "auc": compute_auc(factual if by_pcr else -factual, cohort.outcomes["pcr"][rows])
            if rows.size
            else None,
            "typical_error": None if by_pcr or not rows.size else np.quantile(errors, 0.8),
            "bases": {basis: count / len(runs) for basis, count in bases.items() if count},
            "rule_violations": sum(
                int((~cohort.allowed[indices, run.recommended[indices]]).sum())
                for indices, run in zip(advised_rows, policies, strict=True)
            ),
        }
    )


def _build_run(cohort: Cohort, held_out: HeldOut, cross_validated: bool) -> Run:
    sources = {
        RECOMMENDED: (held_out.choices, "recommended"),
        LEADING: (held_out.choices, "leading"),
        PLAIN: (held_out.choices, "plain"),
        **{name: (fold_choices, "recommended") for name, fold_choices in held_out.comparators.items()},
    }
    policies: dict[str, Ints] = {}
    learnt: dict[str, Flags] = {}
    for name, (fold_choices, attribute) in sources.items():
        policies[name], learnt[name] = np.full(len(cohort), NO_PLAN), np.zeros(len(cohort), np.bool_)
        for rows, choices in fold_choices:
            policies[name][rows] = getattr(choices, attribute)
            learnt[name][rows] = choices.contested | (attribute == "plain")
        learnt[name] &= (policies[name] != NO_PLAN) & cross_validated
    available = np.zeros(cohort.allowed.shape, np.bool_)
    for rows, choices in held_out.choices:
        available[rows] = choices.available
    return Run(cohort, policies.pop(RECOMMENDED), policies, learnt, available if cross_validated else None)
