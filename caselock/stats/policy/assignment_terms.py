"""Non-linear terms for rules that decided the plan, such as an age limit, which a linear model misses."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import ndtri

from caselock.stats.arrays import Floats, Ints
from caselock.stats.policy.assignment_scores import AssignmentScore, fit_assignment_score
from caselock.stats.policy.assignment_tree import (
    Split,
    compute_split_penalty,
    encode_leaves,
    fit_assignment_tree,
    list_split_features,
    subtract_group_means,
)
from caselock.stats.policy.shrinkage import Scaling

_Z_THRESHOLD, _PAIR_ALPHA = 4.0, 0.01
_MIN_DISTINCT_VALUES, _MAX_SELECTED = 5, 5
_CUT_QUANTILES, _DECILES = np.linspace(0.025, 0.975, 39), np.linspace(0.1, 0.9, 9)
Factor = tuple[int, float | None]
"""A standardised feature, or whether it is above a cut."""
Term = tuple[Factor, ...]


@dataclass(frozen=True)
class AssignmentTerms:
    """Columns to append to the features, selected by score tests on the plan received. No outcome is used."""

    scaling: Scaling
    terms: list[Term]
    tree: Split | None
    """On the unscaled features. Each of its leaves is one more term."""
    score: AssignmentScore | None = None
    """If there is one, the tree has it as a last feature."""

    @classmethod
    def fit(
        cls,
        features: Floats,
        assigned: Floats,
        propensity: Floats,
        strata: Ints | None,
        with_score: bool = True,
    ) -> Self:
        """Select the terms that a linear propensity model lacks.

        Args:
            features: Patients by features.
            assigned: Patients by plans, with 1 for the plan received.
            propensity: The linear model's fit to `assigned`.
            strata: Each patient's stratum index, or None to fit no tree.
            with_score: Whether the tree may split on a score of several features.
        """
        scaling, residuals = Scaling.fit(features), assigned - propensity
        x, terms = scaling(features), list[Term]()
        for index in _find_nonlinear_features(x, residuals):
            cuts = (*_find_best_cuts(x[:, index], assigned), *np.quantile(x[:, index], _DECILES))
            terms += [((index, None), (index, None)), *(((index, cut),) for cut in cuts)]
        for left, right in _find_interacting_pairs(x, residuals):
            first, second = zip(
                (left, right), _find_best_cut_pair(x[:, left], x[:, right], assigned), strict=True
            )
            terms += [((left, None), (right, None)), (first,), (second,), (first, second)]
        tree = None if strata is None else fit_assignment_tree(features, assigned, strata)
        tree = tree if tree and _is_nonlinear(tree, features, residuals) else None
        if strata is None or not with_score:
            return cls(scaling, terms, tree)
        return cls(scaling, terms, tree)._try_score(features, assigned, residuals, strata)

    def _try_score(self, features: Floats, assigned: Floats, residuals: Floats, strata: Ints) -> Self:
        """Return a score and its tree instead, if they predict better than this tree and the `residuals`."""
        if not features.size or not (
            score := fit_assignment_score(features, subtract_group_means(assigned, strata))
        ):
            return self
        tree = fit_assignment_tree(np.column_stack([features, score(features)]), assigned, strata)
        if features.shape[1] not in list_split_features(tree):
            return self
        scored, penalty = (
            replace(self, terms=[], tree=tree, score=score),
            compute_split_penalty(features, residuals),
        )

        def compute_cost(terms: Self) -> float:
            leaves = terms.append_leaves(features)[:, features.shape[1] :]
            errors = subtract_group_means(assigned, leaves.argmax(axis=1) * (strata.max() + 1) + strata)
            split_count = leaves.shape[1] - 1 + (len(terms.score.features) / 2 if terms.score else 0)
            return round(float(np.square(errors).sum() + penalty * split_count), 6)

        costs = [float(np.square(residuals).sum()), *([compute_cost(self)] if self.tree else [])]
        return scored if compute_cost(scored) < min(costs) else self

    def append_leaves(self, features: Floats) -> Floats:
        """Return `features` with an indicator column for each leaf of the tree, if there is one."""
        columns = np.column_stack([features, self.score(features)]) if self.score else features
        return np.hstack([features, encode_leaves(self.tree, columns)]) if self.tree else features

    def append_terms(self, features: Floats) -> Floats:
        """Return `features` followed by the tree's leaf indicators and a column for each term."""
        x = self.scaling(features).T
        factors = (
            [x[index] if cut is None else x[index] > cut for index, cut in term] for term in self.terms
        )
        return np.column_stack(
            [self.append_leaves(features), *(np.prod(columns, axis=0) for columns in factors)]
        )


def _compute_score_z(left: Floats, right: Floats) -> Floats:
    return np.asarray(np.abs(left.T @ right) / np.sqrt(np.square(left).T @ np.square(right) + 1e-9))


def _is_nonlinear(tree: Split, features: Floats, residuals: Floats) -> bool:
    """Return whether a leaf explains `residuals` beyond what a line in the tree's features can."""
    columns = features[:, sorted(set(list_split_features(tree)))]
    linear = np.column_stack([np.ones(len(features)), Scaling.fit(columns)(columns)])
    leaves = encode_leaves(tree, features) * 1.0
    return bool(
        _compute_score_z(leaves - linear @ np.linalg.lstsq(linear, leaves)[0], residuals).max() > _Z_THRESHOLD
    )


def _select_strongest(z: Floats, limit: float) -> list[int]:
    return [int(index) for index in np.argsort(-z)[:_MAX_SELECTED] if z[index] > limit]


def _find_nonlinear_features(x: Floats, residuals: Floats) -> list[int]:
    z = np.zeros(x.shape[1])
    for index, column in enumerate(x.T):
        if np.unique(column).size >= _MIN_DISTINCT_VALUES:
            terms = np.column_stack([column**2, column[:, None] > np.quantile(column, _CUT_QUANTILES)])
            nonlinear_part = terms - terms.mean(axis=0) - np.outer(column, column @ terms) / column.size
            z[index] = _compute_score_z(nonlinear_part, residuals).max()
    return _select_strongest(z, _Z_THRESHOLD)


def _find_interacting_pairs(x: Floats, residuals: Floats) -> list[tuple[int, int]]:
    left, right = np.triu_indices(x.shape[1], 1)
    above = x > 0
    forms = (x, above - above.mean(axis=0))
    z = np.max(
        [
            _compute_score_z(form * residual[:, None], form)[left, right]
            for form in forms
            for residual in residuals.T
        ],
        axis=0,
    )
    limit = -ndtri(_PAIR_ALPHA / 2 / max(z.size, 1))
    return [(int(left[index]), int(right[index])) for index in _select_strongest(z.astype(np.float64), limit)]


def _find_best_cuts(x: Floats, assigned: Floats, depth: int = 2) -> list[float]:
    """Search every possible cut: patients between an approximate cut and the true one stay confounded."""
    values, value_indices = np.unique(x, return_inverse=True)
    if not depth or values.size < 2:
        return []
    below, *sums = (
        np.bincount(value_indices, weights).cumsum()[:-1]
        for weights in (None, *(assigned - assigned.mean(axis=0)).T)
    )
    best = (np.square(sums).sum(axis=0) / (below * (x.size - below))).argmax()
    cut = float(values[best : best + 2].mean())
    lower, upper = (_find_best_cuts(x[side], assigned[side], depth - 1) for side in (x < cut, x > cut))
    return [*lower, cut, *upper]


def _find_best_cut_pair(first: Floats, second: Floats, assigned: Floats) -> tuple[float, float]:
    """Return the cuts of `first` and `second` whose four cells differ most in the plans received."""
    cuts = [np.quantile(values, _CUT_QUANTILES) for values in (first, second)]
    rows, columns = (
        values[:, None] > candidates for values, candidates in zip((first, second), cuts, strict=True)
    )
    explained = np.sum(
        [
            np.square((left.T * plan) @ right) / (left.T * 1.0 @ right).clip(1)
            for left in (rows, ~rows)
            for right in (columns, ~columns)
            for plan in assigned.T
        ],
        axis=0,
    )
    row, column = np.unravel_index(explained.argmax(), explained.shape)
    return float(cuts[0][row]), float(cuts[1][column])
