"""The MOPCR study's LightGBM, over its grid of learning rates and numbers of trees."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from caselock.stats.arrays import Flags, Floats
from caselock.tabular.boosting import import_lightgbm
from caselock.tabular.folds import Folds

RATES, TREES = (0.05, 0.1, 0.2), (50, 100, 200)
GRID = list(product(RATES, TREES))
PARAMETERS = {
    "objective": "binary",
    "min_data_in_leaf": 2,
    "max_depth": 5,
    "lambda_l1": 0.2,
    "lambda_l2": 0.2,
    "num_threads": 1,
    "force_col_wise": True,
    "verbosity": -1,
}


def train_boosters(features: Floats, truth: Flags, rates: Sequence[float], tree_count: int) -> Iterator[Any]:
    """Yield a booster of up to `tree_count` trees on `features` and `truth`, for each of `rates`."""
    lightgbm = import_lightgbm()
    data = lightgbm.Dataset(features, truth, params=PARAMETERS)
    for rate in rates:
        booster = lightgbm.Booster(PARAMETERS | {"learning_rate": rate}, data)
        for _ in range(tree_count):
            if booster.update():  # no split remains, so later rounds would add nothing
                break
        yield booster


def predict_grid(
    features: Floats,
    truth: Flags,
    test_features: Floats,
    rates: Sequence[float] = RATES,
    trees: Sequence[int] = TREES,
) -> Floats:
    """Train on `features` and `truth`, and return log odds as grid points by rows of `test_features`.

    The grid is the product of `rates` and `trees`. A smaller model is a prefix of a larger one, so each rate
    needs one fit.
    """
    return np.array(
        [
            booster.predict(test_features, num_iteration=size, raw_score=True, num_threads=1)
            for booster in train_boosters(features, truth, rates, max(trees))
            for size in trees
        ]
    )


def search_grid(features: Floats, truth: Flags, folds: Folds) -> tuple[Floats, Floats]:
    """Cross-validate every grid point on `features` and `truth`.

    Returns:
        Each point's mean AUC over the `folds`, and its log odds for their test rows, concatenated.
    """
    held_out = [predict_grid(features[train], truth[train], features[test]) for train, test in folds]
    areas = [
        compute_row_aucs(log_odds, truth[test]) for log_odds, (_, test) in zip(held_out, folds, strict=True)
    ]
    return np.nanmean(areas, axis=0), np.hstack(held_out)


def compute_row_aucs(scores: Floats, truth: Flags) -> Floats:
    """Return the AUC of each row of `scores` for `truth`, or NaN if only one class occurs."""
    if truth.all() or not truth.any():
        return np.full(len(scores), np.nan)
    doubled_u = [
        (negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")).sum()
        for positives, negatives in zip(scores[:, truth], np.sort(scores[:, ~truth]), strict=True)
    ]
    return np.asarray(np.divide(doubled_u, 2 * truth.sum() * (~truth).sum()))
