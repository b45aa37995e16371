"""Every learner on every feature set, with the same patients, folds and adjustment."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from caselock.schemas.therapy import Learner, Method
from caselock.schemas.therapy_comparison import ComparisonCell, Evaluation
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.policy import NO_PLAN, Cohort, Run
from caselock.stats.policy.analysis import compare_following_over_runs, evaluate_policy, fit_runs
from caselock.stats.sweep import compute_auc
from caselock.tabular.blas_threads import limit_blas_threads
from caselock.tabular.therapy.counterfactuals import Runtime
from caselock.tabular.therapy.evaluation import LEADING, PLAIN, reseed_method
from caselock.tabular.therapy.recommender import REVISION, Ranking, Recommender
from caselock.tabular.therapy.support import SimilarPatients

Split = Sequence[tuple[Cohort, Ints]]
"""Training cohorts, each with the indices of the patients that it is tested on."""


@dataclass(frozen=True)
class ComparisonGrid:
    """The learners and the feature sets to compare.

    Attributes:
        method: The settings that every learner shares.
        runtimes: Each learner's, from `prepare_runtime`.
        feature_sets: The indices of each set's encoded features.
        randomised: Whether plans were assigned at random.
        after_fit: Called after each fit, to report progress.
    """

    method: Method
    runtimes: Mapping[Learner, Runtime]
    feature_sets: Mapping[str, Ints]
    randomised: bool = False
    after_fit: Callable[[], object] = int

    def evaluate_cells(
        self, evaluation: Evaluation, cohort: Cohort, splits: Sequence[Split]
    ) -> Iterator[ComparisonCell]:
        """Yield the cells of `evaluation` on `cohort`, as means over `splits`.

        Every value is adjusted for all features of `cohort`, whichever of them the learner had.
        """
        with limit_blas_threads():
            fits = fit_runs([Run(cohort, cohort.received)] * len(splits), self.randomised, self.method.seed)
        for name, columns in self.feature_sets.items():
            rankings = [self._rank_split(cohort, split, columns, index) for index, split in enumerate(splits)]
            for learner in self.runtimes:
                pairs = [_merge_folds(cohort, split[learner], evaluation != "transfer") for split in rankings]
                runs = [run for run, _ in pairs]
                plain, leading = (
                    evaluate_policy(policy, list(zip(runs, fits, strict=True))) for policy in (PLAIN, LEADING)
                )
                aucs = [self._compute_factual_auc(cohort, predicted) for _, predicted in pairs]
                known_aucs = [auc for auc in aucs if auc is not None]
                yield ComparisonCell(
                    **dict(compare_following_over_runs(runs, PLAIN)),
                    evaluation=evaluation,
                    feature_set=name,
                    learner=learner,
                    auc=float(np.mean(known_aucs)) if known_aucs else None,
                    ineligible_share=plain.ineligible_share,
                    unsupported_share=plain.unsupported_share,
                    plain_difference=plain.get_value(self.method.outcome).minus_observed,
                    leading_difference=leading.get_value(self.method.outcome).minus_observed,
                )

    def _rank_split(
        self, cohort: Cohort, split: Split, columns: Ints, repeat: int
    ) -> dict[Learner, list[tuple[Ints, Ranking]]]:
        rankings: dict[Learner, list[tuple[Ints, Ranking]]] = {learner: [] for learner in self.runtimes}
        for training, rows in split:
            subset = replace(training, features=training.features[:, columns])
            with limit_blas_threads():
                similar = SimilarPatients(subset, REVISION)
            for learner, runtime in self.runtimes.items():
                method = reseed_method(self.method, repeat).model_copy(update={"learner": learner})
                recommender = Recommender(subset, method, runtime, similar=similar)
                ranking = recommender.rank_plans(cohort.features[rows][:, columns], cohort.allowed[rows])
                rankings[learner].append((rows, ranking))
                self.after_fit()
        return rankings

    def _compute_factual_auc(self, cohort: Cohort, predicted: Floats) -> float | None:
        factual = predicted[np.arange(len(cohort)), cohort.received]
        is_known, sign = ~np.isnan(factual), 1 if self.method.outcome == "pcr" else -1
        return (
            compute_auc(sign * factual[is_known], cohort.outcomes["pcr"][is_known])
            if is_known.any()
            else None
        )


def _merge_folds(
    cohort: Cohort, folds: Sequence[tuple[Ints, Ranking]], cross_validated: bool
) -> tuple[Run, Floats]:
    """Return the two policies of `folds` as one run, and the predictions by patient and plan."""
    order = np.concatenate([rows for rows, _ in folds]).argsort()
    plain, leading, contested, predicted = (
        np.concatenate([getattr(ranking, name) for _, ranking in folds])[order]
        for name in ("plain", "leading", "contested", "predicted")
    )
    learnt: dict[str, Flags] = {PLAIN: np.ones(len(cohort), np.bool_), LEADING: contested}
    policies = {PLAIN: plain, LEADING: leading}
    return Run(cohort, np.full(len(cohort), NO_PLAN), policies, learnt if cross_validated else {}), predicted
