"""A small decision tree for the plan received, which finds assignment rules on any number of features.

It is written here, not taken from scikit-learn, because it pools strata that have different plans, refines
its thresholds, and must be rebuilt identically from a locked model's rows after any library upgrade.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from caselock.stats.arrays import Flags, Floats, Ints

MAX_LEAVES = 8
_MIN_LEAF_ROWS = 5
_REFINEMENT_PASSES = 2


@dataclass(frozen=True)
class Split:
    """An inner node. A child of None is a leaf."""

    feature: int
    threshold: float
    lower: "Split | None" = None
    upper: "Split | None" = None


def fit_assignment_tree(features: Floats, assigned: Floats, strata: Ints) -> Split | None:
    """Fit a least-squares tree of at most `MAX_LEAVES` leaves to the plans. No outcome is used.

    The tree is grown best first and pruned afterwards, because the first split of a rule on several features
    is weak. For the same reason its threshold is imprecise, so each threshold is refitted given the others.

    Args:
        features: Patients by features.
        assigned: Patients by plans, with 1 for the plan received.
        strata: Each patient's stratum index. Strata share the splits, but have their own plan frequencies.

    Returns:
        The root, or None if no split explains more than chance would.
    """
    min_gain = compute_split_penalty(features, subtract_group_means(assigned, strata))
    tree = _grow_tree(features, assigned, strata)
    for _ in range(_REFINEMENT_PASSES):
        tree = _refine_thresholds(tree, features, assigned, strata)
        tree = _prune_tree(tree, features, assigned, strata, min_gain)
    return tree


def compute_split_penalty(features: Floats, residuals: Floats) -> float:
    """Return the fall in the squared `residuals` that a split of `features` must exceed."""
    # Twice the log of the number of candidate splits bounds the largest chi-squared statistic under the null.
    return float(2 * np.log(max(features.size, 1)) * np.square(residuals).sum(axis=1).mean())


def subtract_group_means(values: Floats, groups: Ints) -> Floats:
    """Return each row of `values` minus the mean of the rows with the same index in `groups`."""
    return values - _average_by_group(values, groups)[groups]


def encode_leaves(tree: Split | None, features: Floats) -> Flags:
    """Return a matrix of the rows of `features` by the leaves of `tree`, true where a row is in the leaf."""
    if tree is None:
        return np.ones((len(features), 1), np.bool_)
    above = features[:, [tree.feature]] > tree.threshold
    return np.hstack(
        [encode_leaves(tree.lower, features) & ~above, encode_leaves(tree.upper, features) & above]
    )


def list_split_features(tree: Split | None) -> Iterator[int]:
    """Yield the feature index of every split of `tree`."""
    if tree:
        yield tree.feature
        yield from list_split_features(tree.lower)
        yield from list_split_features(tree.upper)


def _average_by_group(values: Floats, groups: Ints) -> Floats:
    sums = np.column_stack([np.bincount(groups, column) for column in values.T])
    return np.asarray(sums / np.bincount(groups).clip(1)[:, None])


def _sum_squared_errors(assigned: Floats, groups: Ints) -> float:
    return float(np.square(subtract_group_means(assigned, groups)).sum())


def _sum_below_thresholds(column: Floats, values: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the midpoints of `column`, and for each the row count and the sums of `values` below it."""
    order = np.argsort(column, kind="stable")
    ordered = column[order]
    ends = np.flatnonzero(np.diff(ordered) > 0)
    ends = ends[(ends + 1 >= _MIN_LEAF_ROWS) & (column.size - ends > _MIN_LEAF_ROWS)]
    sums = np.asarray(values[order].cumsum(axis=0)[ends], np.float64)
    return (ordered[ends] + ordered[ends + 1]) / 2, np.asarray(ends + 1, np.float64), sums


def _find_best_split(features: Floats, assigned: Floats, strata: Ints) -> tuple[float, Split | None]:
    residuals = subtract_group_means(assigned, strata)
    best_gain, best_split = 0.0, None
    for feature, column in enumerate(features.T):
        thresholds, counts, sums = _sum_below_thresholds(column, residuals)
        # Rounding keeps the order of summation, and so of the rows, from deciding a tie.
        gains = (np.square(sums).sum(axis=1) * column.size / (counts * (column.size - counts))).round(9)
        if gains.size and gains.max() > best_gain:
            best_gain, best_split = float(gains.max()), Split(feature, float(thresholds[gains.argmax()]))
    return best_gain, best_split


def _grow_tree(features: Floats, assigned: Floats, strata: Ints) -> Split | None:
    # Nodes are numbered as in a binary heap: the children of n are 2n and 2n + 1.
    rows = {1: np.arange(len(features))}
    candidates = {1: _find_best_split(features, assigned, strata)}
    splits: dict[int, Split] = {}
    while len(splits) < MAX_LEAVES - 1:
        node = max(candidates, key=lambda number: candidates[number][0])
        if (split := candidates.pop(node)[1]) is None:
            break
        splits[node] = split
        above = features[rows[node], split.feature] > split.threshold
        for child, indices in ((2 * node, rows[node][~above]), (2 * node + 1, rows[node][above])):
            rows[child] = indices
            candidates[child] = _find_best_split(features[indices], assigned[indices], strata[indices])

    def build_node(node: int) -> Split | None:
        split = splits.get(node)
        return split and Split(split.feature, split.threshold, build_node(2 * node), build_node(2 * node + 1))

    return build_node(1)


def _refine_thresholds(tree: Split | None, features: Floats, assigned: Floats, strata: Ints) -> Split | None:
    """Move each threshold, from the root down, to where its two subtrees predict the plans best."""
    if tree is None or not len(features):
        return None
    column, errors = features[:, tree.feature], []
    above = column > tree.threshold
    for subtree, inside in ((tree.lower, ~above), (tree.upper, above)):
        cells = encode_leaves(subtree, features).argmax(axis=1) * (strata.max() + 1) + strata
        weighted = _average_by_group(np.column_stack([assigned * inside[:, None], inside]), cells)
        frequencies = weighted[:, :-1] / weighted[:, -1:].clip(1e-12)
        errors.append(np.square(assigned - frequencies[cells]).sum(axis=1))
    thresholds, _, costs = _sum_below_thresholds(column, errors[0] - errors[1])
    threshold = float(thresholds[costs.round(9).argmin()]) if thresholds.size else tree.threshold
    above = column > threshold
    lower, upper = (
        _refine_thresholds(subtree, features[inside], assigned[inside], strata[inside])
        for subtree, inside in ((tree.lower, ~above), (tree.upper, above))
    )
    return Split(tree.feature, threshold, lower, upper)


def _prune_tree(
    tree: Split | None, features: Floats, assigned: Floats, strata: Ints, min_gain: float
) -> Split | None:
    """Remove, from the leaves up, each final split that lowers the squared error by less than `min_gain`."""
    if tree is None:
        return None
    above = features[:, tree.feature] > tree.threshold
    lower, upper = (
        _prune_tree(subtree, features[inside], assigned[inside], strata[inside], min_gain)
        for subtree, inside in ((tree.lower, ~above), (tree.upper, above))
    )
    gain = _sum_squared_errors(assigned, strata) - _sum_squared_errors(assigned, 2 * strata + above)
    return Split(tree.feature, tree.threshold, lower, upper) if lower or upper or gain > min_gain else None
