"""The response model's learners. Each takes normal scores, is tuned on given folds, and gives log odds."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from caselock.schemas.frozen import Frozen
from caselock.schemas.layers import CLINICAL
from caselock.schemas.response import ResponseLearner, ResponsePlan
from caselock.stats.arrays import Flags, Floats
from caselock.stats.evidence.calibration import compute_log_odds
from caselock.tabular import tabpfn
from caselock.tabular.boosting import import_lightgbm
from caselock.tabular.folds import Folds
from caselock.tabular.json_array import JsonArray
from caselock.tabular.logistic import LogisticModel
from caselock.tabular.omics.column_names import Strings
from caselock.tabular.response.grid import GRID, search_grid, train_boosters
from caselock.tabular.response.subsets import compute_selection_frequency, select_top_columns
from caselock.tabular.response.transfer import TransferLearner

_WEIGHT_PRIOR_PRECISION = 2.0
_MIN_WEIGHT = 0.01


@dataclass(frozen=True)
class TabPFNRuntime:
    """The `device` that TabPFN runs on, and the directory that the path of its weights is relative to."""

    device: str = "auto"
    base_directory: Path = Path()
    cache: Path | None = None
    """The directory in which a fit is cached for later processes."""


class LinearLearner(Frozen):
    """A ridge logistic regression, with the mean training scores as its `centre`."""

    learner: Literal["logistic"] = "logistic"
    model: LogisticModel
    centre: JsonArray

    @property
    def description(self) -> str:
        """The learner and its penalty, for reports."""
        return self.model.description

    def predict_log_odds(self, scores: Floats, runtime: TabPFNRuntime) -> Floats:
        """Return the log odds of response for each row of the normal `scores`."""
        return self.model.predict_log_odds(scores)

    def compute_shap(self, scores: Floats) -> Floats:
        """Return the exact SHAP values of `scores`, in log odds."""
        return np.asarray((scores - self.centre) * self.model.weights)


class TreeLearner(Frozen):
    """A LightGBM model of some `columns`, with the `frequency` at which the subset search chose each."""

    learner: Literal["lightgbm"] = "lightgbm"
    columns: list[int]
    frequency: dict[int, float] = Field(default_factory=dict)
    rate: float
    trees: int
    booster: str

    @classmethod
    def tune_grid(cls, scores: Floats, truth: Flags, folds: Folds, columns: list[int]) -> tuple[Self, Floats]:
        """Fit the grid point with the best cross-validated AUC, on the `columns` of `scores`.

        Returns:
            The model, and the held-out log odds of the test rows of the `folds`, concatenated.
        """
        areas, held_out = search_grid(scores[:, columns], truth, folds)
        rate, trees = GRID[areas.argmax()]
        booster = next(train_boosters(scores[:, columns], truth, [rate], trees)).model_to_string()
        return cls(columns=columns, rate=rate, trees=trees, booster=booster), held_out[areas.argmax()]

    @property
    def description(self) -> str:
        """The learner and its grid point, for reports."""
        return f"LightGBM ({self.trees} trees, learning rate {self.rate})"

    def predict_log_odds(self, scores: Floats, runtime: TabPFNRuntime) -> Floats:
        """Return the log odds of response for each row of the normal `scores`."""
        return np.asarray(
            _load_booster(self.booster).predict(scores[:, self.columns], raw_score=True, num_threads=1)
        )

    def compute_shap(self, scores: Floats) -> Floats:
        """Return LightGBM's SHAP values of `scores`, in log odds. Unused columns have 0."""
        contributions = np.zeros(scores.shape)
        shap = _load_booster(self.booster).predict(scores[:, self.columns], pred_contrib=True, num_threads=1)
        contributions[:, self.columns] = shap[:, :-1]
        return contributions


@lru_cache(maxsize=8)
def _load_booster(text: str) -> Any:
    return import_lightgbm().Booster(model_str=text)


class EnsembleLearner(Frozen):
    """A weighted sum of the log odds of a logistic regression and a LightGBM model."""

    learner: Literal["ensemble"] = "ensemble"
    members: tuple[LinearLearner, TreeLearner]
    weights: tuple[float, float]
    intercept: float

    @property
    def description(self) -> str:
        """The members and their weights, for reports."""
        return " plus ".join(f"{w:.2f} x {member.description}" for w, member in self._weighted)

    def predict_log_odds(self, scores: Floats, runtime: TabPFNRuntime) -> Floats:
        """Return the log odds of response for each row of the normal `scores`."""
        return np.asarray(
            self.intercept + sum(w * member.predict_log_odds(scores, runtime) for w, member in self._weighted)
        )

    def compute_shap(self, scores: Floats) -> Floats:
        """Return the weighted sum of the members' SHAP values of `scores`."""
        return np.asarray(sum(weight * member.compute_shap(scores) for weight, member in self._weighted))

    @property
    def _weighted(self) -> list[tuple[float, LinearLearner | TreeLearner]]:
        return list(zip(self.weights, self.members, strict=True))


class TabPFNLearner(Frozen):
    """TabPFN, whose fitted model is its training rows."""

    learner: Literal["tabpfn"] = "tabpfn"
    scores: JsonArray
    truth: JsonArray
    file: str | None
    sha256: str
    seed: int

    @property
    def description(self) -> str:
        """The learner and the digest of its weights, for reports."""
        return f"TabPFN v2 (weights {self.sha256[:12]})"

    def predict_log_odds(self, scores: Floats, runtime: TabPFNRuntime) -> Floats:
        """Return the log odds of response for each row of `scores`. The fit is cached for each `runtime`."""
        if runtime not in self._fitted:
            weights = _locate_weights(self.file, runtime, self.sha256)
            self._fitted[runtime] = tabpfn.fit(
                self.scores, self.truth, weights, runtime.device, seed=self.seed, cache=runtime.cache
            )
        return compute_log_odds(self._fitted[runtime].predict(scores))

    def compute_shap(self, scores: Floats) -> None:
        """Return None, because TabPFN gives no SHAP values."""

    @cached_property
    def _fitted(self) -> dict[TabPFNRuntime, tabpfn.FittedModel]:
        return {}


def _locate_weights(file: str | None, runtime: TabPFNRuntime, sha256: str | None = None) -> tabpfn.Weights:
    return tabpfn.find_weights(
        "classifier", file and runtime.base_directory / Path(file).expanduser(), sha256
    )


FittedLearner = Annotated[
    LinearLearner | TreeLearner | EnsembleLearner | TabPFNLearner | TransferLearner,
    Field(discriminator="learner"),
]


def fit_learner(
    learner: ResponseLearner,
    scores: Floats,
    layers: Strings,
    truth: Flags,
    folds: Folds,
    plan: ResponsePlan,
    runtime: TabPFNRuntime,
) -> FittedLearner:
    """Tune and fit one learner other than the transfer learner, which screens its own features.

    Args:
        learner: The kind of model.
        scores: Normal scores, cases by features.
        layers: Each feature's layer.
        truth: Whether each case responded.
        folds: The folds for tuning.
        plan: The settings of the subset search and of TabPFN.
        runtime: Where TabPFN runs.
    """
    if learner == "tabpfn":
        sha256 = _locate_weights(plan.weights, runtime).sha256
        return TabPFNLearner(scores=scores, truth=truth, file=plan.weights, sha256=sha256, seed=plan.seed)
    if learner == "lightgbm":
        return _fit_trees_with_search(scores, layers, truth, folds, plan)
    model, held_out = LogisticModel.tune_penalty(scores, truth, folds)
    linear = LinearLearner(model=model, centre=scores.mean(0))
    if learner == "logistic":
        return linear
    trees, tree_held_out = TreeLearner.tune_grid(scores, truth, folds, list(range(layers.size)))
    test_rows = np.concatenate([test for _, test in folds])
    intercept, *weights = fit_blend_weights(
        np.c_[held_out, tree_held_out], truth[test_rows], truth.size, [0.5, 0.1]
    )
    return EnsembleLearner(members=(linear, trees), weights=weights, intercept=intercept)


def should_search_subsets(layers: Strings, plan: ResponsePlan) -> bool:
    """Return whether LightGBM searches subsets: `plan` must allow it, and there must be several `layers`."""
    return plan.search != "none" and len(set(layers)) > 1


def _fit_trees_with_search(
    scores: Floats, layers: Strings, truth: Flags, folds: Folds, plan: ResponsePlan
) -> TreeLearner:
    if not should_search_subsets(layers, plan):
        return TreeLearner.tune_grid(scores, truth, folds, list(range(layers.size)))[0]
    best = select_top_columns(scores, layers, truth, plan.top, exempt_layer=CLINICAL)
    frequency = compute_selection_frequency(
        scores[:, best], layers[best], truth, folds, plan.search == "exhaustive"
    )
    selected = best[frequency >= min(plan.frequency, frequency.max())]
    trees = TreeLearner.tune_grid(scores, truth, folds, selected.tolist())[0]
    return trees.model_copy(update={"frequency": dict(zip(best.tolist(), frequency.tolist(), strict=True))})


def fit_blend_weights(
    held_out: Floats, truth: Flags, case_count: int, prior_weights: list[float]
) -> list[float]:
    """Fit a logistic regression on held-out log odds, for stacking or Platt scaling.

    Every weight is positive, so no ranking is ever reversed.

    Args:
        held_out: Log odds, with a column for each model. The rows may repeat the same cases.
        truth: Whether each row responded.
        case_count: The number of distinct cases.
        prior_weights: The values towards which the weights shrink when there are few cases.

    Returns:
        The intercept, followed by a weight for each column.
    """
    design, row_weight = np.c_[np.ones(truth.size), held_out], case_count / truth.size

    def compute_loss(weights: Floats) -> tuple[float, Floats]:
        logits, deviations = design @ weights, np.r_[0, weights[1:] - prior_weights]
        value = (
            _WEIGHT_PRIOR_PRECISION * deviations @ deviations / 2
            - row_weight * log_expit(np.where(truth, logits, -logits)).sum()
        )
        return value, _WEIGHT_PRIOR_PRECISION * deviations + row_weight * design.T @ (expit(logits) - truth)

    bounds = [(None, None), *[(_MIN_WEIGHT, None)] * len(prior_weights)]
    return list(map(float, minimize(compute_loss, [0, *prior_weights], jac=True, bounds=bounds).x))
