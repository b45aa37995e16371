"""The unbiased variance of a reader-averaged AUC in any design (Gallas and Brown 2008), as iMRMC reports it.

A success is one reader ordering one negative and one positive case correctly. The square of the mean success
is estimated without bias by the products of successes that share no reader and no case, and the variance is
the square of the estimate minus that. Those products come from the sums that share some, by inclusion and
exclusion.
"""

import math
from itertools import combinations

import numpy as np

from caselock.schemas.estimates import Estimate
from caselock.schemas.readers import Accuracy, ReaderAnalysis, UStatistic
from caselock.stats.arrays import Flags, Floats
from caselock.stats.placements import count_concordant_pairs
from caselock.stats.readers.comparison import assess_differences
from caselock.stats.wald import build_wald_estimate

MAX_SUCCESSES = 2_000_000_000
_COMPARISONS_PER_BATCH = 4_000_000
_MAX_T_DF = 50
_SHARED_AXES = ("", "r", "n", "p", "rn", "rp", "np", "rnp")  # the reader, the negative, the positive
Sums = dict[str, Floats]


def compute_u_statistic(
    scores: Floats, truth: Flags, conditions: list[str], metric: Accuracy, analysis: ReaderAnalysis
) -> UStatistic | None:
    """Compare `conditions` by iMRMC's method, from `scores[condition, reader, case]`.

    Returns:
        The result, labelled with `metric`. None if a condition has too few readers or cases, or there are
        more than `MAX_SUCCESSES` comparisons.
    """
    if scores[..., 0].size * truth.sum() * (~truth).sum() > MAX_SUCCESSES:
        return None
    read = ~np.isnan(scores)
    totals, successes = _count_comparisons(read, truth), count_concordant_pairs(scores, truth)
    pairs = _sum_marginal_products(totals, truth) | _count_shared_case_pairs(read, truth)
    products = _sum_marginal_products(successes, truth) | _sum_case_pair_products(scores, truth)
    disjoint_pairs, disjoint_products = (
        sum((-1) ** len(key) * sums[key] for key in _SHARED_AXES) for sums in (pairs, products)
    )
    if np.min(disjoint_pairs) < 0.5 or any(pairs[key].diagonal().min() < 0.5 for key in "rnp"):
        return None

    means = successes[..., truth].sum((1, 2)) / totals[..., truth].sum((1, 2))
    covariance = np.outer(means, means) - disjoint_products / disjoint_pairs
    # Where two conditions share no reader or case, that source adds no covariance.
    sources = {
        key: np.where(pairs[key] > 0, products[key] / np.maximum(pairs[key], 1) - np.outer(means, means), 0)
        for key in "rnp"
    }
    sizes = {key: np.maximum(np.round(pairs[""].diagonal() / pairs[key].diagonal() - 1), 1) for key in "rnp"}

    def estimate_contrast(signs: Floats, null: float | None) -> Estimate:
        variance = float(signs @ covariance @ signs)
        minimum_sizes = {key: size[signs != 0].min() for key, size in sizes.items()}
        noise = sum((signs @ sources[key] @ signs) ** 2 / minimum_sizes[key] ** 3 for key in "rnp")
        df = max(variance**2 / noise, min(minimum_sizes.values())) if noise > 1e-40 else math.inf
        test_df = math.inf if df > _MAX_T_DF else math.floor(df)
        within = (0 if null is None else -1, 1)
        result = build_wald_estimate(
            float(signs @ means),
            variance if abs(variance) > 1e-14 else 0,
            test_df,
            analysis.confidence,
            null,
            within,
        )
        return result.model_copy(update={"df": float(df)}) if result.se and math.isfinite(df) else result

    signs, order = np.eye(len(conditions)), list(combinations(range(len(conditions)), 2))
    return UStatistic(
        metric=metric,
        means={name: estimate_contrast(signs[index], None) for index, name in enumerate(conditions)},
        differences=assess_differences(
            [(conditions[later], conditions[earlier]) for earlier, later in order],
            [estimate_contrast(signs[later] - signs[earlier], 0) for earlier, later in order],
            metric,
            analysis,
        ),
    )


def _count_comparisons(read: Flags, truth: Flags) -> Floats:
    """Return the maximum number of successes of each read."""
    positives, negatives = ((read & side).sum(-1, keepdims=True) for side in (truth, ~truth))
    return np.asarray(read * np.where(truth, negatives, positives), np.float64)


def _compute_gram_matrix(values: Floats) -> Floats:
    flat = values.reshape(len(values), -1)
    return flat @ flat.T


def _sum_marginal_products(by_read: Floats, truth: Flags) -> Sums:
    negatives, positives = by_read[..., ~truth], by_read[..., truth]
    margins = {
        "": positives.sum((1, 2)),
        "r": positives.sum(2),
        "n": negatives.sum(1),
        "p": positives.sum(1),
        "rn": negatives,
        "rp": positives,
    }
    return {key: _compute_gram_matrix(values) for key, values in margins.items()}


def _count_shared_case_pairs(read: Flags, truth: Flags) -> Sums:
    conditions, readers, _ = read.shape
    sides = (read[..., side].reshape(conditions * readers, -1).astype(np.float64) for side in (truth, ~truth))
    shared = math.prod(side @ side.T for side in sides)
    by_readers = np.reshape(shared, (conditions, readers, conditions, readers))
    return {"np": by_readers.sum((1, 3)), "rnp": np.einsum("arbr->ab", by_readers)}


def _sum_case_pair_products(scores: Floats, truth: Flags) -> Sums:
    """Compute the sums over all pairs of cases. Successes are doubled so that ties fit in uint8."""
    negatives, positives = scores[..., ~truth, None], scores[..., None, truth].copy()
    any_reader, same_reader = np.zeros((2, len(scores), len(scores)))
    batch_size = max(_COMPARISONS_PER_BATCH // positives.size, 1)
    for start in range(0, negatives.shape[2], batch_size):
        batch = negatives[:, :, start : start + batch_size]
        doubled = (positives > batch).view(np.uint8) + (positives >= batch).view(np.uint8)
        any_reader += _compute_gram_matrix(doubled.sum(1, dtype=np.uint16).astype(np.float64))
        same_reader += [[(a * b).sum(dtype=np.uint32) for b in doubled] for a in doubled]
    return {"np": any_reader / 4, "rnp": same_reader / 4}
