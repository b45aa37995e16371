"""Midranks, and rank tests of AUCs across cohorts."""

import numpy as np

from caselock.schemas.evidence.association import ChiSquare
from caselock.schemas.evidence.comparison import SignedRank
from caselock.stats.arrays import Floats
from caselock.stats.evidence.inference import compute_chi_square_test

_DIGITS = 12
"""AUCs that differ only by rounding are tied."""
_VALUES_PER_CHUNK = 1 << 15
"""Few enough to stay in the CPU cache."""


def compute_midranks(values: Floats) -> Floats:
    """Rank `values` along the last axis, from 1 for the lowest. Ties share their mean rank, and NaN gets 0.

    Ranking dominates the omics workloads, and SciPy's `rankdata` takes two to three times as long.
    """
    ranks = np.empty(values.shape)
    if values.size:
        rows, row_ranks = np.atleast_2d(values, ranks)
        step = max(_VALUES_PER_CHUNK // rows.shape[1], 1)
        for start in range(0, len(rows), step):
            row_ranks[start : start + step] = _rank_rows(rows[start : start + step])
    return ranks


def _rank_rows(rows: Floats) -> Floats:
    # A NaN would send NumPy's sort down a path that is several times slower.
    missing, width = np.isnan(rows), rows.shape[1]
    rows = np.ascontiguousarray(rows)
    if has_missing := missing.any():
        rows = np.where(missing, np.inf, rows.clip(max=np.finfo(float).max))
    order = (rows.argsort() + np.arange(0, rows.size, width)[:, None]).ravel()
    ordered, starts_tie = rows.take(order), np.ones(rows.size, np.bool_)
    starts_tie[1:] = ordered[1:] != ordered[:-1]
    starts_tie[::width] = True
    ranks = np.empty(rows.size)
    if starts_tie.all():
        ranks[order] = np.tile(np.arange(1.0, width + 1), len(rows))
    else:
        starts = np.flatnonzero(starts_tie)
        sizes = np.diff(starts, append=rows.size)
        ranks[order] = np.repeat(starts % width + (sizes + 1) / 2, sizes)
    return np.where(missing, 0, ranks.reshape(rows.shape)) if has_missing else ranks.reshape(rows.shape)


def rank_aucs(aucs: Floats) -> Floats:
    """Return the midranks of `aucs`, from 1 for the highest."""
    return compute_midranks(-aucs.round(_DIGITS))


def run_signed_rank_test(differences: Floats) -> SignedRank | None:
    """Apply Wilcoxon's (1945) exact signed-rank test, with ties, to paired `differences` in AUC.

    Differences of zero are left out. The result is None if there are fewer than two pairs.
    """
    if differences.size < 2:
        return None
    nonzero = differences[differences.round(_DIGITS) != 0]
    doubled = (2 * rank_aucs(-np.abs(nonzero))).astype(np.int64)
    probabilities = np.zeros(doubled.sum() + 1)
    probabilities[0] = 1
    for rank in doubled:
        probabilities = (probabilities + np.roll(probabilities, rank)) / 2
    observed = doubled[nonzero > 0].sum()
    above, below = min(probabilities[observed:].sum(), 1), probabilities[: observed + 1].sum()
    return SignedRank(
        pairs=differences.size,
        wins=(nonzero > 0).sum(),
        losses=(nonzero < 0).sum(),
        median_difference=np.median(differences),
        p_value=(p_value := min(1, 2 * min(above, below))),
        p_value_holm=p_value,
        p_value_one_sided=above,
    )


def run_friedman_test(ranks: Floats) -> ChiSquare | None:
    """Test whether all models rank alike, allowing for ties.

    `ranks` is cohorts by models. The result is None with fewer than three of either, or if all are tied.
    """
    units, models = ranks.shape
    centred = ranks - (models + 1) / 2
    if units < 3 or models < 3 or not centred.any():
        return None
    return compute_chi_square_test(
        (models - 1) * np.square(centred.sum(axis=0)).sum() / np.square(centred).sum(), models - 1
    )
