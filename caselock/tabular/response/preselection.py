"""Detection of a table whose columns were chosen for their association with its own outcomes."""

import math

import numpy as np

from caselock.schemas.layers import CLINICAL
from caselock.schemas.response import SelectionCheck
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.normal import compute_two_sided_z
from caselock.tabular.blas_threads import limit_blas_threads
from caselock.tabular.omics.ranks import CentredRanks
from caselock.tabular.response.cohort import FeatureMatrix
from caselock.tabular.response.priors import ROUTINE_CLINICAL, flag_layer, match_priors

_MIN_COLUMNS, _MAX_COLUMNS = 8, 500
_MIN_ASSOCIATED_FRACTION = 2 / 3
_PERMUTATIONS, _ALPHA = 499, 0.01


def check_preselection(
    features: FeatureMatrix, truth: Flags, patients: Ints, strata: Ints
) -> list[SelectionCheck]:
    """Count the features that are associated with the outcome, in each layer and in all omics together.

    A group is flagged if two thirds of its features have a rank-sum p-value below 0.05, and under 1% of
    permutations of the outcome give as many. Routine clinical features and published predictors are expected
    to be associated, and are not counted. A group needs eight features, and 500 represent a larger one.

    Args:
        features: The training cases' features.
        truth: Whether each case responded.
        patients: Each case's patient. Only a patient's first case is used.
        strata: Each case's subtype and cohort. Ranks and permutations stay within them (van Elteren's test).
    """
    is_counted = ~flag_layer(features, ROUTINE_CLINICAL)
    for match in match_priors(features):
        is_counted[match.columns] = False
    groups = {layer: features.layers == layer for layer in dict.fromkeys(features.layers.tolist())}
    if len(groups.keys() - {CLINICAL}) > 1:
        groups["omics"] = features.layers != CLINICAL
    rows, checks = np.unique(patients, return_index=True)[1], []
    for name, is_member in groups.items():
        columns = np.flatnonzero(is_member & is_counted)
        if columns.size < _MIN_COLUMNS:
            continue
        columns = columns[:: math.ceil(columns.size / _MAX_COLUMNS)]
        scores, varying_count = _standardise_ranks(
            features.values[np.ix_(rows, columns)], truth[rows], strata[rows]
        )
        if varying_count < _MIN_COLUMNS:
            continue
        count = int(_count_associated(scores, truth[rows]))
        is_flagged = count >= _MIN_ASSOCIATED_FRACTION * varying_count and bool(
            (1 + (_count_associated(scores, _permute_outcomes(truth[rows], strata[rows])) >= count).sum())
            <= _ALPHA * (1 + _PERMUTATIONS)
        )
        checks.append(
            SelectionCheck(layer=name, features=varying_count, associated=count, flagged=is_flagged)
        )
    return checks


def _standardise_ranks(values: Floats, truth: Flags, strata: Ints) -> tuple[Floats, int]:
    """Return scores whose sum over the responders is each column's z, and how many columns can be tested."""
    scores, variance = np.zeros(values.shape), np.zeros(values.shape[1])
    for rows in (strata == stratum for stratum in np.unique(strata)):
        ranks = CentredRanks(values[rows])
        scores[rows] = ranks.centred / (ranks.sizes + 1)
        null_sd = ranks.compute_null_sd(ranks.measured[truth[rows]].sum(0)) / (ranks.sizes + 1)
        variance += np.nan_to_num(null_sd**2, posinf=0)
    return scores / np.sqrt(np.where(variance > 0, variance, np.inf)), int((variance > 0).sum())


def _count_associated(scores: Floats, outcomes: Flags) -> Ints:
    with limit_blas_threads():
        return np.asarray((np.abs(outcomes @ scores) > compute_two_sided_z(0.95)).sum(-1))


def _permute_outcomes(truth: Flags, strata: Ints) -> Flags:
    random, outcomes = np.random.default_rng(0), np.tile(truth, (_PERMUTATIONS, 1))
    for rows in (strata == stratum for stratum in np.unique(strata)):
        outcomes[:, rows] = random.permuted(outcomes[:, rows], axis=1)
    return outcomes
