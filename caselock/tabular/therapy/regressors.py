"""Third-party regressors behind one signature. For pCR they regress on 0 and 1, giving a probability."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from caselock.runtime.extras import require_extra
from caselock.schemas.therapy import Learner
from caselock.stats.arrays import Floats
from caselock.stats.policy.shrinkage import Scaling
from caselock.tabular.boosting import import_lightgbm

Predict = Callable[[Floats], Floats]


def require_library(learner: Learner) -> None:
    """Raise `CaselockError`, naming the extra to install, if the library of `learner` is missing."""
    if learner in ("catboost", "xgboost", "causal_tree"):
        require_extra("baselines")


def fit_regressor(learner: Learner, features: Floats, outcome: Floats, seed: int) -> Predict:
    """Fit `learner` to standardised `features` and `outcome`, and return its prediction function."""
    scaling, model = Scaling.fit(features), _create_regressor(learner, seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Stochastic Optimizer")  # the network stops at its last epoch
        model.fit(scaling(features), outcome)
    predict = model.booster_.predict if learner == "lightgbm" else model.predict
    return lambda rows: np.asarray(predict(scaling(rows)), dtype=np.float64)


def _create_regressor(learner: Learner, seed: int) -> Any:
    """Use library defaults, except that boosters are sized for hundreds of rows. One thread is
    reproducible.
    """
    match learner:
        case "lightgbm":
            sizes = {"learning_rate": 0.05, "num_leaves": 7, "min_child_samples": 5, "max_bin": 31}
            return import_lightgbm().LGBMRegressor(**sizes, n_jobs=1, random_state=seed, verbose=-1)
        case "catboost":
            from catboost import CatBoostRegressor

            sizes = {"iterations": 200, "learning_rate": 0.05, "depth": 4, "border_count": 31}
            quiet = {"logging_level": "Silent", "allow_writing_files": False}
            return CatBoostRegressor(**sizes, **quiet, thread_count=1, random_seed=seed)
        case "xgboost":
            from xgboost.sklearn import XGBRegressor

            return XGBRegressor(learning_rate=0.05, max_depth=3, max_bin=32, n_jobs=1, random_state=seed)
        case "neural_network":
            from sklearn.neural_network import MLPRegressor

            return MLPRegressor(random_state=seed)
        case "linear":
            from sklearn.linear_model import LinearRegression

            return LinearRegression()
        case "random_forest":
            from sklearn.ensemble import RandomForestRegressor

            return RandomForestRegressor(random_state=seed)
        case "svr":
            from sklearn.svm import SVR

            return SVR()
    raise AssertionError(f"{learner} is not a plain regressor")
