"""The MOPCR study's choice of features: the best few of each layer, then a search over their subsets."""

from collections.abc import Callable, Iterator
from itertools import combinations

import numpy as np

from caselock.errors import CaselockError
from caselock.schemas.layers import CLINICAL
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.tabular.folds import Folds
from caselock.tabular.omics.column_names import Strings
from caselock.tabular.omics.ranks import CentredRanks
from caselock.tabular.response.grid import RATES, TREES, compute_row_aucs, predict_grid

MAX_FEATURES_PER_LAYER = 100
_MAX_EXHAUSTIVE_FEATURES = 16
Subset = tuple[int, ...]
Trial = Callable[[Subset], tuple[Floats, Floats]]
"""For each grid point, the gap between the training and the validation AUC, and the validation AUC."""


def select_top_columns(
    values: Floats, layers: Strings, truth: Flags, top: int, exempt_layer: str = ""
) -> Ints:
    """Select the `top` columns of each layer that have the smallest rank-sum p-values.

    Args:
        values: Cases by features.
        layers: Each feature's layer.
        truth: Whether each case responded.
        top: The number of columns for each layer.
        exempt_layer: A layer that keeps all its columns.

    Returns:
        The sorted column indices.
    """
    selected = []
    for layer in dict.fromkeys(layers):
        columns = np.flatnonzero(layers == layer)
        if layer != exempt_layer and columns.size > top:
            strength = np.abs(CentredRanks(values[:, columns]).compute_z(truth))
            columns = columns[np.argsort(-strength, kind="stable")[:top]]
        selected.append(columns)
    return np.sort(np.concatenate(selected))


def compute_selection_frequency(
    values: Floats, layers: Strings, truth: Flags, folds: Folds, exhaustive: bool
) -> Floats:
    """Return, for each column, the fraction of the best subsets of the `folds` that contain it.

    Clinical columns are in every subset. `iter_best_subsets` describes the other arguments.
    """
    counts = [
        np.isin(np.arange(layers.size), subset)
        for train, test in folds
        for subset, _ in iter_best_subsets(values, layers, truth, train, test, exhaustive)
    ]
    return np.asarray(np.mean(counts, axis=0))


def iter_best_subsets(
    values: Floats, layers: Strings, truth: Flags, train: Ints, test: Ints, exhaustive: bool
) -> Iterator[tuple[Subset, float]]:
    """Search for the best subset of features in one fold.

    The best subset has the smallest gap between its training and validation AUCs, among those that validate
    as well as the best single layer. If none does, it is that layer.

    Args:
        values: Cases by features.
        layers: Each feature's layer.
        truth: Whether each case responded.
        train: The training rows.
        test: The validation rows.
        exhaustive: Whether to try every subset and yield one for each grid point. The greedy search adds one
            feature at a time, at the cheapest grid point.

    Returns:
        An iterator of subsets with their AUCs on `test`. Those are biased, because `test` chose the subsets.

    Raises:
        CaselockError: If an exhaustive search has more than 16 features.
    """
    if truth[test].all() or not truth[test].any():
        return
    clinical = tuple(np.flatnonzero(layers == CLINICAL).tolist())
    candidates = np.flatnonzero(layers != CLINICAL).tolist()
    if exhaustive and len(candidates) > _MAX_EXHAUSTIVE_FEATURES:
        raise CaselockError(
            f"{len(candidates)} features have too many subsets to try them all. The limit is "
            f"{_MAX_EXHAUSTIVE_FEATURES}.\nLower --top, or use --search greedy."
        )
    grid = (RATES, TREES) if exhaustive else ((max(RATES),), (min(TREES),))
    rows = values[np.r_[train, test]]

    def evaluate_subset(subset: Subset) -> tuple[Floats, Floats]:
        chosen = rows[:, subset]
        log_odds = predict_grid(chosen[: train.size], truth[train], chosen, *grid)
        validation = compute_row_aucs(log_odds[:, train.size :], truth[test])
        return np.abs(compute_row_aucs(log_odds[:, : train.size], truth[train]) - validation), validation

    singles = [tuple(np.flatnonzero(layers == layer).tolist()) for layer in dict.fromkeys(layers[candidates])]
    single_aucs = np.array([evaluate_subset(single)[1] for single in singles])
    tried = (_search_exhaustively if exhaustive else _search_greedily)(
        lambda subset: evaluate_subset(clinical + subset), candidates
    )
    for point, threshold in enumerate(single_aucs.max(0)):
        eligible = [
            (gap[point], auc[point], subset)
            for subset, (gap, auc) in tried.items()
            if auc[point] >= threshold
        ]
        if eligible:
            _, auc, subset = min(eligible, key=lambda entry: entry[0])
        else:
            subset = singles[single_aucs[:, point].argmax()]
            auc = evaluate_subset(clinical + subset)[1][point]
        yield clinical + subset, float(auc)


def _search_exhaustively(trial: Trial, candidates: list[int]) -> dict[Subset, tuple[Floats, Floats]]:
    sizes = range(1, len(candidates) + 1)
    return {subset: trial(subset) for size in sizes for subset in combinations(candidates, size)}


def _search_greedily(trial: Trial, candidates: list[int]) -> dict[Subset, tuple[Floats, Floats]]:
    tried: dict[Subset, tuple[Floats, Floats]] = {}
    chosen: Subset = ()
    gap = np.inf
    while gap > 0 and (larger := [(*chosen, index) for index in candidates if index not in chosen]):
        tried |= {subset: trial(subset) for subset in larger}
        chosen = min(larger, key=lambda subset: tried[subset][0][0])
        if tried[chosen][0][0] >= gap:
            break
        gap = tried[chosen][0][0]
    return tried
