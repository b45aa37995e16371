"""Harrell's C-index and its interval."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.schemas.estimates import Estimate
from caselock.stats.arrays import Floats, Ints, as_scores
from caselock.stats.evidence.bootstrap import resample_statistic
from caselock.stats.evidence.comparable_pairs import ComparablePairs
from caselock.stats.evidence.covariates import encode_groups
from caselock.stats.evidence.follow_up import FollowUp, validate_entry, validate_follow_up
from caselock.stats.evidence.inference import compute_logit_interval
from caselock.stats.wald import build_wald_estimate

MAX_PATIENTS_TO_BOOTSTRAP = 20_000
"""The default limit. Beyond it the bootstrap only reproduces the infinitesimal jackknife, slowly."""
_WEIGHTS_PER_BATCH = 1 << 18


def c_index(
    time: ArrayLike,
    event: ArrayLike,
    scores: ArrayLike,
    strata: ArrayLike | None = None,
    resamples: int | None = None,
    seed: int = 0,
    confidence: float = 0.95,
    entry: ArrayLike | None = None,
) -> Estimate:
    """Return Harrell's C-index: the fraction of comparable pairs in which the higher score fails first.

    One row is one patient. Tied scores count half. A patient censored at the time of another's event
    is taken to have outlived it.

    Args:
        time: The time to the event or to censoring, in any one unit.
        event: 1 for an event and 0 for censoring.
        scores: Risk scores. A higher score predicts an earlier event.
        strata: Each patient's stratum. Pairs are formed only within a stratum.
        resamples: The number of bootstrap resamples whose variance gives the interval. 0 gives none.
            Default: 5,000, or above 20,000 patients the variance of the infinitesimal jackknife.
        seed: The seed of the resampling.
        confidence: The two-sided confidence level.
        entry: Each patient's time of delayed entry. An event is paired only with patients who had entered.

    Raises:
        CaselockError: An array is malformed, a time is negative, or `resamples` is out of range.
    """
    return compute_c_indices(time, event, [scores], strata, resamples, seed, confidence, entry)[0][0]


def compute_c_indices(
    time: ArrayLike,
    event: ArrayLike,
    scores: Sequence[ArrayLike],
    strata: ArrayLike | None = None,
    resamples: int | None = None,
    seed: int = 0,
    confidence: float = 0.95,
    entry: ArrayLike | None = None,
) -> tuple[list[Estimate], list[Estimate]]:
    """Return each model's C-index, and the first minus each other one, all from the same resamples.

    `scores` holds one array for each model. The other parameters and the errors are as in `c_index`.
    """
    risks = [as_scores(model_scores) for model_scores in scores]
    size = risks[0].size
    if any(risk.size != size for risk in risks):
        raise CaselockError(
            f"scores has arrays of lengths {[risk.size for risk in risks]}.\n"
            "Give each model one score for each patient."
        )
    times, events = validate_follow_up(time, event, size)
    stratum = encode_groups(strata, size, "strata")[1]
    # In this order the first score needs no look-up of its weights, and the rows' order cannot matter.
    order = np.lexsort((*risks[::-1], ~events, times, stratum))
    follow_up = FollowUp(times, events, stratum, validate_entry(entry, times)).select_patients(order)
    model_pairs = [ComparablePairs(follow_up, risk[order]) for risk in risks]

    def compute_all_models(weights: Ints) -> Floats:
        return np.column_stack([pairs.compute_c_index(weights) for pairs in model_pairs])

    with np.errstate(invalid="ignore"):
        values = compute_all_models(np.ones((1, size), np.int64))[0] if events.any() else np.array([np.nan])
    if np.isnan(values[0]):
        undefined = Estimate(estimate=None, note="No patient is known to have outlived another.")
        return [undefined] * len(risks), [undefined] * (len(risks) - 1)
    differences, df = values[0] - values[1:], int(events.sum()) - 1
    if (resamples := choose_resamples(resamples, size)) == 0 or not df:
        note = "An interval needs two events, and resamples."
        return [Estimate(estimate=c, note=note) for c in values], [
            Estimate(estimate=difference, note=note) for difference in differences
        ]
    if resamples is None:
        deviations = np.array([pairs.compute_influence() for pairs in model_pairs])
    else:
        batch_size = int(np.clip(_WEIGHTS_PER_BATCH // size, 8, 256))
        resampled = resample_statistic(compute_all_models, size, resamples, seed, batch_size)
        deviations = np.array([column - column.mean() for column in resampled.T]) / np.sqrt(
            len(resampled) - 1
        )
    variances = np.square(deviations).sum(axis=1)
    difference_variances = np.square(deviations[:1] - deviations[1:]).sum(axis=1)
    return (
        [
            compute_logit_interval(c, variance, df, confidence)
            for c, variance in zip(values, variances, strict=True)
        ],
        [
            build_wald_estimate(difference, variance, df, confidence, 0, (-1, 1))
            for difference, variance in zip(differences, difference_variances, strict=True)
        ],
    )


def choose_resamples(resamples: int | None, patient_count: int) -> int | None:
    """Return `resamples` or its default for `patient_count` patients, which is None for the jackknife."""
    return 5000 if resamples is None and patient_count <= MAX_PATIENTS_TO_BOOTSTRAP else resamples
