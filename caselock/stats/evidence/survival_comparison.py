"""Comparison of risk scores by C-index, on the same patients."""

from collections.abc import Collection, Mapping

from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.schemas.evidence.comparison import CohortPrognosis, ModelPrognosis, SurvivalComparison
from caselock.stats.arrays import Flags, as_scores
from caselock.stats.evidence.c_index import compute_c_indices
from caselock.stats.evidence.cohorts import CohortSplit
from caselock.stats.evidence.covariates import check_level_count
from caselock.stats.evidence.follow_up import validate_follow_up
from caselock.stats.evidence.inference import adjust_holm


def compare_survival(
    time: ArrayLike,
    event: ArrayLike,
    scores: Mapping[str, ArrayLike],
    *,
    cohorts: ArrayLike | None = None,
    internal: Collection[str] | None = None,
    resamples: int = 5000,
    seed: int = 0,
) -> SurvivalComparison:
    """Compare the first model's C-index with each other one's, pooled and by cohort.

    One row is one patient. `scores` maps each model's name to its risk scores. The other parameters
    are as in `survival_analysis`.

    Raises:
        CaselockError: There are fewer than two models, an array is malformed, no pair of patients is
            comparable, or `internal` names an unknown cohort.
    """
    risks = [as_scores(model_scores) for model_scores in scores.values()]
    if len(risks) < 2 or len({risk.size for risk in risks}) > 1:
        raise CaselockError("A comparison needs two models or more, each with a score for each patient.")
    times, events = validate_follow_up(time, event, risks[0].size)
    split = CohortSplit.from_labels(cohorts, internal, times.size)
    masks = split.get_masks(split.is_evaluated)
    check_level_count(masks, "cohort")

    def compare_in_cohort(name: str, mask: Flags) -> CohortPrognosis:
        estimates, differences = compute_c_indices(
            times[mask], events[mask], [risk[mask] for risk in risks], None, resamples, seed
        )
        adjusted = adjust_holm([None, *(difference.p_value for difference in differences)])
        models = [
            ModelPrognosis(model=model, c_index=estimate, c_index_difference=difference, p_value_holm=p_value)
            for model, estimate, difference, p_value in zip(
                scores, estimates, [None, *differences], adjusted, strict=True
            )
        ]
        return CohortPrognosis(name=name, cases=mask.sum(), events=events[mask].sum(), models=models)

    pooled = compare_in_cohort("pooled" if len(masks) > 1 else next(iter(masks)), split.is_evaluated)
    if pooled.models[0].c_index.estimate is None:
        raise CaselockError("No patient is known to have outlived another.\nCheck time and event.")
    by_cohort = [compare_in_cohort(name, mask) for name, mask in masks.items() if len(masks) > 1]
    return SurvivalComparison(
        **dict(pooled), cohorts=by_cohort, resamples=resamples, notes=split.describe_unevaluated_cases()
    )
