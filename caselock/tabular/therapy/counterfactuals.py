"""Every learner as a function from patients' features to their outcome under each plan."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from caselock.schemas.therapy import Method
from caselock.stats.arrays import Floats
from caselock.stats.policy.cohort import Cohort, encode_one_hot
from caselock.stats.policy.models import OutcomeModel, PropensityModel
from caselock.tabular import tabpfn
from caselock.tabular.therapy.regressors import Predict, fit_regressor, require_library

MIN_FIT_ROWS = 5
_TREE_PROPENSITY_BOUNDS = (0.05, 0.95)


@dataclass(frozen=True)
class Runtime:
    """The weights, device and cache directory with which TabPFN runs. Other learners ignore it."""

    weights: tabpfn.Weights | None = None
    device: str = "auto"
    predict_singly: bool = True
    """Whether TabPFN predicts one patient at a time, so that rounding does not depend on the batch."""
    cache: Path | None = None


def prepare_runtime(
    method: Method, base_directory: Path = Path(), device: str = "auto", sha256: str | None = None
) -> Runtime:
    """Check that the learner's library is installed, and locate TabPFN's weights.

    Args:
        method: Names the learner, the outcome and any weights file.
        base_directory: The directory against which a relative weights path is resolved.
        device: TabPFN's device.
        sha256: The digest that the weights must have.

    Raises:
        CaselockError: If the library or the weights are missing, or the digest differs.
    """
    require_library(method.learner)
    if method.learner != "tabpfn":
        return Runtime()
    file = base_directory / Path(method.weights).expanduser() if method.weights else None
    return Runtime(
        tabpfn.find_weights("classifier" if method.outcome == "pcr" else "regressor", file, sha256), device
    )


def fit_counterfactuals(cohort: Cohort, method: Method, runtime: Runtime) -> Predict:
    """Fit the learner of `method` to `cohort`.

    Returns:
        A function from features to outcomes by patient and plan, with NaN for a plan that nobody received.
    """
    if method.learner == "causal_tree":
        predict = _fit_causal_trees(cohort, method)
    elif method.strategy == "per_plan":
        predict = _fit_model_per_plan(cohort, method, runtime)
    elif method.learner == "shrinkage":
        predict = _fit_interaction_model(cohort, method).predict
    else:
        predict = _fit_single_model(cohort, method, runtime)
    was_received = encode_one_hot(cohort.received, len(cohort.plans)).any(axis=0)
    maximum = 1 if method.outcome == "pcr" else np.inf
    return lambda features: np.where(was_received, predict(features).clip(0, maximum), np.nan)


def _fit_interaction_model(cohort: Cohort, method: Method) -> OutcomeModel:
    outcome, plan_count = cohort.outcomes[method.outcome], len(cohort.plans)
    return OutcomeModel.fit(cohort.features, cohort.received, outcome, plan_count, method.outcome == "pcr")


def _fit_single_model(cohort: Cohort, method: Method, runtime: Runtime) -> Predict:
    plan_count = len(cohort.plans)
    matrix = np.hstack([cohort.features, encode_one_hot(cohort.received, plan_count)])
    model = _fit_learner(
        matrix, cohort.outcomes[method.outcome], method, runtime, rows_per_patient=plan_count
    )

    def predict(features: Floats) -> Floats:
        every_plan = np.hstack(
            [features.repeat(plan_count, axis=0), np.tile(np.eye(plan_count), (len(features), 1))]
        )
        return model(every_plan).reshape(-1, plan_count)

    return predict


def _fit_model_per_plan(cohort: Cohort, method: Method, runtime: Runtime) -> Predict:
    arms = (cohort[cohort.received == plan] for plan in range(len(cohort.plans)))
    models = [_fit_learner(arm.features, arm.outcomes[method.outcome], method, runtime) for arm in arms]
    return lambda features: np.column_stack([model(features) for model in models])


def _fit_learner(
    features: Floats, outcome: Floats, method: Method, runtime: Runtime, rows_per_patient: int = 1
) -> Predict:
    if outcome.size < MIN_FIT_ROWS or not np.ptp(outcome) or not np.ptp(features, axis=0).any():
        return lambda rows: np.full(len(rows), outcome.mean() if outcome.size else np.nan)
    if method.learner == "shrinkage":
        model = OutcomeModel.fit(
            features, np.zeros(outcome.size, np.int64), outcome, 1, method.outcome == "pcr"
        )
        return lambda rows: model.predict(rows)[:, 0]
    if method.learner == "tabpfn":
        assert runtime.weights is not None, "runtime.weights is None: call prepare_runtime"
        fitted = tabpfn.fit(
            features, outcome, runtime.weights, runtime.device, method.members, method.seed, runtime.cache
        )
        return partial(fitted.predict, batch_size=rows_per_patient if runtime.predict_singly else None)
    return fit_regressor(method.learner, features, outcome, method.seed)


def _fit_causal_trees(cohort: Cohort, method: Method) -> Predict:
    """Fit an honest tree for each plan against the rest, weighted by inverse propensity (Athey and Imbens
    2016).

    The trees estimate effects. Adding the prognosis turns these into outcomes without changing their order.
    """
    from econml.grf import CausalForest

    x, outcome, plan_count = cohort.features, cohort.outcomes[method.outcome], len(cohort.plans)
    propensity_model, prognosis = (
        PropensityModel.fit(x, cohort.received, plan_count),
        _fit_interaction_model(cohort, method),
    )
    propensities = propensity_model.predict(x).clip(*_TREE_PROPENSITY_BOUNDS)
    trees: dict[int, Callable[[Floats], Floats]] = {}
    for plan, (assigned, propensity) in enumerate(
        zip(encode_one_hot(cohort.received, plan_count).T, propensities.T, strict=True)
    ):
        if min(assigned.sum(), (1 - assigned).sum()) >= MIN_FIT_ROWS:
            tree = CausalForest(
                1,
                min_samples_leaf=10,
                min_var_fraction_leaf=0.1,  # every leaf needs patients on both sides
                min_var_leaf_on_val=True,
                max_samples=1.0,
                inference=False,
                n_jobs=1,
                random_state=method.seed,
            )
            weights = np.where(assigned, 1 / propensity, 1 / (1 - propensity))
            trees[plan] = tree.fit(x, assigned, outcome, sample_weight=weights).predict

    def predict(features: Floats) -> Floats:
        effects, plan_probabilities = (
            np.zeros((len(features), plan_count)),
            propensity_model.predict(features),
        )
        for plan, tree in trees.items():
            # An effect against the other plans is larger than one against the mean of all.
            effects[:, plan] = tree(features)[:, 0] * (plan_count - 1) / plan_count
        return np.asarray(
            effects + (plan_probabilities * (prognosis.predict(features) - effects)).sum(1, keepdims=True)
        )

    return predict
