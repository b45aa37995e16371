"""Each case's contribution to an AUC, from which the DeLong and jackknife covariances both follow."""

import numpy as np

from caselock.stats.arrays import Flags, Floats


def count_concordant_pairs(scores: Floats, truth: Flags) -> Floats:
    """Count, for each case, the cases of the other class that `scores` orders correctly against it.

    It operates along the last axis. A tie counts as half, and a NaN score takes part in no pair. Divided by
    the size of the other class, the counts are the placement values, whose mean in either class is the AUC
    (DeLong, DeLong and Clarke-Pearson 1988).
    """
    order = np.argsort(scores, axis=-1)
    ranked = np.take_along_axis(scores, order, -1)
    positive = np.take_along_axis(np.broadcast_to(truth, scores.shape), order, -1)
    scored = ~np.isnan(ranked)
    starts_tie = np.ones(scores.shape, np.bool_)
    starts_tie[..., 1:] = ranked[..., 1:] != ranked[..., :-1]
    untied = starts_tie.all()

    def count_below(members: Flags) -> Floats:
        cumulative = members.cumsum(-1, dtype=np.float64)
        if untied:
            return cumulative
        before = np.maximum.accumulate(np.where(starts_tie, cumulative - members, 0), axis=-1)
        closing = np.where(np.roll(starts_tie, -1, -1), cumulative, np.inf)
        midrank: Floats = (before + np.minimum.accumulate(closing[..., ::-1], axis=-1)[..., ::-1]) / 2
        return midrank

    positives = positive & scored
    above = positives.sum(-1, keepdims=True) - count_below(positives)
    result = np.empty(scores.shape)
    np.put_along_axis(result, order, np.where(positive, count_below(~positive & scored), above) * scored, -1)
    return result
