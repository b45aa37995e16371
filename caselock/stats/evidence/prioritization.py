"""Rankings of patients for a scarce test, and the yield at each testing rate."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.schemas.evidence.prioritization import ExternalRanking, Prioritization, Ranking, TestingYield
from caselock.stats.arrays import Flags, Floats, Ints, as_flags, as_scores
from caselock.stats.binomial import proportion
from caselock.stats.evidence.calibration import are_probabilities, compute_log_odds
from caselock.stats.evidence.covariates import Covariates
from caselock.stats.evidence.design import build_design
from caselock.stats.evidence.out_of_fold import FOLDS, Predictions, assign_folds, predict_out_of_fold

DEFAULT_RATES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def find_testing_threshold(scores: ArrayLike, rate: float) -> float | None:
    """Return the lowest score with at most `rate` of `scores` at or above it, or None if ties prevent it.

    Raises:
        CaselockError: `rate` is not above 0 and at most 1, or a score is not finite.
    """
    if not 0 < rate <= 1:
        raise CaselockError(
            f"The testing rate is {rate:g}.\nGive a fraction above 0 and up to 1, such as 0.2."
        )
    values = as_scores(scores)
    if untested_count := values.size - math.floor(rate * values.size + 1e-9):
        values = values[values > np.partition(values, untested_count - 1)[untested_count - 1]]
    return float(values.min()) if values.size else None


def compute_testing_yield(
    scores: ArrayLike, truth: ArrayLike, threshold: float | None, rate: float | None
) -> TestingYield:
    """Return the yield of testing the patients at or above `threshold`, or nobody if that is None.

    `rate` is the intended testing rate, which is only recorded.
    """
    values = as_scores(scores)
    positive = as_flags(truth, values.size, "truth")
    tested = values >= (np.inf if threshold is None else threshold)
    ppv, detected_count = proportion(positive[tested]), int(positive[tested].sum())
    return TestingYield(
        rate=rate,
        threshold=threshold,
        tested=tested.sum(),
        share_tested=tested.mean(),
        found=detected_count,
        ppv=ppv,
        sensitivity=proportion(tested[positive]),
        specificity=proportion(~tested[~positive]),
        enrichment=ppv.estimate / positive.mean() if ppv and positive.any() else None,
        tests_per_positive=tested.sum() / detected_count if detected_count else None,
    )


def prioritize(
    scores: ArrayLike | None,
    truth: ArrayLike,
    clinical: Covariates | None = None,
    *,
    rates: Sequence[float] = DEFAULT_RATES,
    threshold: float | None = None,
    external: Mapping[str, tuple[ArrayLike, ArrayLike]] | None = None,
    seed: int = 0,
) -> Prioritization:
    """Evaluate the clinical, model and combined rankings at each testing rate. One row is one patient.

    Args:
        scores: The model's scores, or None to rank by the clinical variables alone.
        truth: 1 if the test is positive, otherwise 0.
        clinical: Clinical variables by name, with no missing values. The clinical and combined rankings
            are logistic regressions, fitted out of fold.
        rates: The fractions of patients to test.
        threshold: A threshold on `scores` that is already fixed.
        external: Scores and outcomes by cohort name. The model's thresholds are applied to them unchanged.
        seed: The seed of the folds.

    Returns:
        Each ranking's AUC, and its PPV, sensitivity and enrichment at each rate.

    Raises:
        CaselockError: An array is malformed, a class is too small, or there is nothing to rank by.
    """
    positive = as_flags(truth, np.size(truth), "truth")
    if min(positive.sum(), (~positive).sum()) < (FOLDS if clinical else 1):
        raise CaselockError(
            f"Of {positive.size:,} patients {positive.sum():,} are positive.\n"
            f"Ranking needs both classes, and {FOLDS} of each to fit clinical variables."
        )
    clinical_design = build_design(clinical or {}, positive.size)
    rankings: dict[str, Predictions] = {}
    inputs = {"clinical": clinical_design.matrix}
    if scores is not None:
        model_scores = as_scores(scores)
        rankings["model"] = Predictions(model_scores, model_scores)
        as_flags(truth, model_scores.size, "truth")
        if clinical_design.terms:
            score_design = build_design(
                {
                    "score": compute_log_odds(model_scores)
                    if are_probabilities(model_scores)
                    else model_scores
                },
                model_scores.size,
            )
            inputs["combined"] = np.column_stack([score_design.matrix, clinical_design.matrix])
    if clinical_design.terms:
        fold = assign_folds(inputs.get("combined", clinical_design.matrix), positive, seed)
        rankings |= {name: predict_out_of_fold(matrix, positive, fold) for name, matrix in inputs.items()}
    rankings = {name: rankings[name] for name in ("clinical", "model", "combined") if name in rankings}
    if not rankings:
        raise CaselockError("There is nothing to rank by.\nGive a score, or clinical variables that vary.")

    threshold_by_rate = {
        rate: find_testing_threshold(model_scores, rate) if "model" in rankings else None
        for rate in sorted(rates)
    }

    def compute_yields(name: str, values: Floats, outcomes: Flags) -> list[TestingYield]:
        if name == "model":
            return [
                compute_testing_yield(values, outcomes, rate_threshold, rate)
                for rate, rate_threshold in threshold_by_rate.items()
            ]
        ranks = _break_ties(values, outcomes)
        testing_yields = (
            compute_testing_yield(ranks, outcomes, find_testing_threshold(ranks, rate), rate)
            for rate in threshold_by_rate
        )
        return [testing_yield.model_copy(update={"threshold": None}) for testing_yield in testing_yields]

    def evaluate_ranking(
        name: str, predictions: Predictions, outcomes: Flags, baseline: Predictions | None = None
    ) -> Ranking:
        has_fixed_threshold = name == "model" and threshold is not None
        return Ranking(
            name=name,
            auc=predictions.estimate_auc(outcomes),
            auc_minus_clinical=None
            if baseline is None
            else predictions.estimate_auc_gain(baseline, outcomes),
            rates=compute_yields(name, predictions.held_out, outcomes),
            at_threshold=compute_testing_yield(predictions.held_out, outcomes, threshold, None)
            if has_fixed_threshold
            else None,
        )

    external_rankings = []
    for name, (other_scores, other_truth) in (external or {}).items() if scores is not None else ():
        values = as_scores(other_scores)
        external_truth = as_flags(other_truth, values.size, "truth")
        external_rankings.append(
            ExternalRanking(
                cohort=name,
                cases=values.size,
                positives=external_truth.sum(),
                model=evaluate_ranking("model", Predictions(values, values), external_truth),
            )
        )
    return Prioritization(
        cases=positive.size,
        positives=positive.sum(),
        prevalence=positive.mean(),
        clinical=tuple(clinical or ()),
        folds=FOLDS,
        rankings=[
            evaluate_ranking(
                name, predictions, positive, None if name == "clinical" else rankings.get("clinical")
            )
            for name, predictions in rankings.items()
        ],
        external=external_rankings,
        notes=clinical_design.notes,
    )


def _break_ties(ranks: Floats, truth: Flags) -> Ints:
    """Spread each tie's positives evenly, so that part of a tie has the expected yield of a random draw."""
    _, tie_group, group_sizes = np.unique(4 * ranks + truth, return_inverse=True, return_counts=True)
    position_in_group = np.argsort(np.argsort(tie_group)) - (group_sizes.cumsum() - group_sizes)[tie_group]
    return np.argsort(np.lexsort((truth, (position_in_group + 0.5) / group_sizes[tie_group], ranks)))
