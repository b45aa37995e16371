"""Gradient-boosted trees (LightGBM)."""

from types import ModuleType
from typing import Literal, Self

import numpy as np

from caselock.errors import CaselockError
from caselock.schemas.frozen import Frozen
from caselock.stats.arrays import Flags, Floats
from caselock.tabular.folds import Folds

_PARAMETERS = {
    "objective": "binary",
    "learning_rate": 0.05,
    "num_leaves": 15,
    "min_data_in_leaf": 10,
    "lambda_l2": 1.0,
    "feature_fraction": 0.5,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}
_MIN_CELLS_FOR_THREADS = 500_000


class BoostedModel(Frozen):
    """A fitted LightGBM classifier."""

    learner: Literal["lightgbm"] = "lightgbm"
    trees: int
    booster: str
    """LightGBM's own text format."""

    @property
    def description(self) -> str:
        """The learner and its number of trees, for reports."""
        return f"LightGBM ({self.trees} trees)"

    def predict(self, features: Floats) -> Floats:
        """Return the probability of the positive class for each row of `features`."""
        return np.asarray(import_lightgbm().Booster(model_str=self.booster).predict(features))

    @classmethod
    def fit(cls, features: Floats, truth: Flags, folds: Folds, seed: int) -> Self:
        """Fit the number of trees that has the best cross-validated log loss.

        Args:
            features: Cases by features. NaN is a missing value.
            truth: Whether each case is positive.
            folds: The training and test rows of each fold.
            seed: The seed for feature sampling.
        """
        lightgbm = import_lightgbm()
        threads = 1 if features.size < _MIN_CELLS_FOR_THREADS else 0
        parameters = _PARAMETERS | {"seed": seed, "num_threads": threads}
        data = lightgbm.Dataset(features, truth, free_raw_data=False, params=parameters)
        stop = lightgbm.early_stopping(30, verbose=False)
        losses = lightgbm.cv(parameters, data, 1_000, folds=folds, callbacks=[stop])
        trees = int(np.argmin(losses["valid binary_logloss-mean"])) + 1
        return cls(trees=trees, booster=lightgbm.train(parameters, data, trees).model_to_string())


def import_lightgbm() -> ModuleType:
    """Import and return LightGBM.

    Raises:
        CaselockError: If the OpenMP runtime is not installed.
    """
    try:
        import lightgbm
    except OSError:
        raise CaselockError(
            "LightGBM needs the OpenMP runtime, which this machine lacks.\n"
            "Install it: `apt-get install libgomp1` on Debian or Ubuntu, `brew install libomp` on macOS."
        ) from None
    return lightgbm
