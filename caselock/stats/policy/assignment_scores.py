"""Scores whose threshold decided the plan, such as "three of five criteria" or a weighted sum of features.

A small tree cannot represent such a rule. No outcome is used, and intermediate results are rounded, so that a
locked model's rows always give the same score.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.special import expit

from caselock.stats.arrays import Flags, Floats
from caselock.stats.policy.shrinkage import Scaling

_MAX_FEATURES, _MAX_POINTS = 8, 3
_SHARPNESS_SCHEDULE = (2, 3, 5, 8, 12, 20)
"""The slopes of the sigmoid that approximates the threshold, per standard deviation of the score."""
_NEWTON_STEPS, _REFINEMENT_PASSES = 4, 3


@dataclass(frozen=True)
class AssignmentScore:
    """A weighted sum of `features`, or with `cuts` of whether each is above its cut."""

    features: list[int]
    weights: Floats
    cuts: Floats | None = None

    def __call__(self, features: Floats) -> Floats:
        columns = features[:, self.features]
        return np.asarray(
            ((columns if self.cuts is None else columns > self.cuts) * self.weights).sum(axis=1)
        )


def fit_assignment_score(features: Floats, residuals: Floats) -> AssignmentScore | None:
    """Return the linear score or the points score whose threshold predicts the plans best.

    Args:
        features: Patients by features.
        residuals: Patients by plans: the indicator of the plan received, minus its frequency in the stratum.

    Returns:
        None if fewer than two features are associated with the plan.
    """
    scaling = Scaling.fit(features)
    x = scaling(features)
    # The contrast of plans that the features predict best. It aligns strata that have different plans.
    contrast = np.linalg.svd(x.T @ residuals, full_matrices=False)[2][0].round(6)
    target = residuals @ contrast * np.sign(contrast[np.abs(contrast).argmax()])
    selected = _select_features(x, target)
    if len(selected) < 2:
        return None
    weights = _fit_linear_weights(x[:, selected], target) / scaling.scale[selected]
    scores = [AssignmentScore(selected, weights), *_fit_points(features, selected, target)]
    return max(scores, key=lambda score: _find_best_cut(score(features), target)[1])


def _fit_least_squares(columns: Floats, target: Floats) -> tuple[Floats, Floats]:
    """Return the slopes and the residuals of `target` on `columns` and an intercept."""
    centred = columns - columns.mean(axis=0)
    slopes = np.linalg.lstsq(centred, target - target.mean())[0]
    return slopes, target - target.mean() - centred @ slopes


def _select_features(x: Floats, target: Floats) -> list[int]:
    """Select columns forwards, while one's z statistic exceeds the largest that chance would give."""
    selected, residuals, limit = list[int](), target, np.sqrt(2 * np.log(x.shape[1])) + 0.5
    while len(selected) < _MAX_FEATURES:
        z = (np.abs(x.T @ residuals) / (np.linalg.norm(residuals) + 1e-9)).round(6)
        if z.max() <= limit:
            break
        selected.append(int(z.argmax()))
        residuals = _fit_least_squares(x[:, selected], target)[1]
    return sorted(selected)


def _find_best_cut(values: Floats, target: Floats) -> tuple[float, float]:
    """Return the cut of `values` whose two sides differ most in `target`, and the fall in squared error."""
    levels, indices = np.unique(values, return_inverse=True)
    if levels.size < 2:
        return float(levels[0]), 0
    counts, sums = (np.bincount(indices, weights).cumsum()[:-1] for weights in (None, target - target.mean()))
    gains = (sums**2 * values.size / (counts * (values.size - counts))).round(9)
    best = int(gains.argmax())
    return float(levels[best : best + 2].mean()), float(gains[best])


def _fit_linear_weights(x: Floats, target: Floats) -> Floats:
    """Fit `target` as a sigmoid of `x @ weights` by Gauss-Newton steps, while sharpening the sigmoid."""
    weights = _fit_least_squares(x, target)[0]
    weights /= (x @ weights).std()
    cut = _find_best_cut(x @ weights, target)[0]
    for sharpness in np.repeat(_SHARPNESS_SCHEDULE, _NEWTON_STEPS):
        level = expit(sharpness * (x @ weights - cut))
        (height,), residuals = _fit_least_squares(level[:, None], target)
        jacobian = (height * sharpness * level * (1 - level))[:, None] * np.column_stack(
            [x, -np.ones(len(x))]
        )
        curvature = jacobian.T @ jacobian
        damping = (0.1 * curvature.diagonal().mean() + 1e-6) * np.eye(len(curvature))
        parameters = np.append(weights, cut) + np.linalg.solve(curvature + damping, jacobian.T @ residuals)
        parameters = (parameters / (x @ parameters[:-1]).std()).round(6)
        weights, cut = parameters[:-1], float(parameters[-1])
    return weights


def _fit_points(features: Floats, selected: list[int], target: Floats) -> list[AssignmentScore]:
    """Fit an additive model of one step in each feature, and refine each rounding of its weights."""
    columns, residuals = features[:, selected], _fit_least_squares(features[:, selected], target)[1]
    parts = (columns - columns.mean(axis=0)) * _fit_least_squares(columns, target)[0]
    cuts, heights = np.zeros(len(selected)), np.zeros(len(selected))
    for index in list(range(len(selected))) * _REFINEMENT_PASSES:
        partial = residuals + parts[:, index]
        cuts[index] = _find_best_cut(columns[:, index], partial)[0]
        (heights[index],), residuals = _fit_least_squares(
            (columns[:, [index]] > cuts[index]).astype(np.float64), partial
        )
        parts[:, index] = partial - residuals
    relative = heights / (np.abs(heights).max() + 1e-12)
    roundings = [np.sign(relative), *((points * relative).round() for points in range(2, _MAX_POINTS + 1))]
    return [
        _refine_points(AssignmentScore(selected, weights, cuts), features, target)
        for weights in np.unique(roundings, axis=0)
    ]


def _refine_points(score: AssignmentScore, features: Floats, target: Floats) -> AssignmentScore:
    """Change one feature's points and cut at a time, while the score's threshold predicts `target` better."""
    gain = _find_best_cut(score(features), target)[1]
    for _ in range(_REFINEMENT_PASSES):
        previous_gain = gain
        for index, change in product(range(len(score.features)), (0, -1, 1)):
            weights = score.weights + change * (np.arange(score.weights.size) == index)
            candidate = _move_cut(replace(score, weights=weights), index, features, target)
            if (candidate_gain := _find_best_cut(candidate(features), target)[1]) > gain:
                score, gain = candidate, candidate_gain
        if gain == previous_gain:
            break
    return score


def _move_cut(score: AssignmentScore, index: int, features: Floats, target: Floats) -> AssignmentScore:
    """Refit the cut `index` on the patients whose side of the threshold depends on it."""
    assert score.cuts is not None
    totals, column, points = score(features), features[:, score.features[index]], score.weights[index]
    threshold = _find_best_cut(totals, target)[0]
    without = totals - points * (column > score.cuts[index])
    is_above: Flags = totals > threshold
    is_pivotal = (without > threshold) != (without + points > threshold)
    levels, indices = np.unique(column[is_pivotal], return_inverse=True)
    if levels.size < 2 or not is_above.any():
        return score
    high, low = target[is_above].mean(), target[~is_above].mean()
    # What each patient's squared error gains if they are above the cut, and not below it.
    benefits = np.sign(points) * (high - low) * (target[is_pivotal] - (high + low) / 2)
    best = int(np.bincount(indices, benefits).cumsum()[:-1].round(9).argmin())
    cuts = np.where(np.arange(score.cuts.size) == index, levels[best : best + 2].mean(), score.cuts)
    return replace(score, cuts=cuts)
