"""The transfer learner: a logistic regression that starts from published predictors of pCR.

The first stage fits one coefficient for each predictor, with a normal prior around its usual effect. The
second adds a strongly shrunk weight for each feature. A cohort that lacks the other features is therefore
still scored by a model that was fitted without them.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy.special import expit, log_expit

from caselock.schemas.frozen import Frozen
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.ridge import solve_ridge_logistic
from caselock.tabular.blas_threads import limit_blas_threads
from caselock.tabular.folds import Folds
from caselock.tabular.json_array import JsonArray
from caselock.tabular.omics.ranks import CentredRanks
from caselock.tabular.response.cohort import FeatureMatrix
from caselock.tabular.response.normal_scores import NormalScores
from caselock.tabular.response.priors import SIGNATURE_SUFFIX, match_priors
from caselock.tabular.response.subsets import MAX_FEATURES_PER_LAYER

_WEAK_PRIOR_SD, _COHORT_SD = 1.0, 0.7
_MAX_CONFLICT_Z = 2.5
_MAX_KNOTS = 21
_LINEAR_RANGE_SD = 8.0


@dataclass(frozen=True)
class Shrinkage:
    """The learner's priors. `benchmarks.response_transfer` compares them with the alternatives."""

    effect_scale: float = 1.0
    """Multiplies each published predictor's prior mean."""
    effect_sd: float = 0.2
    residual_sds: tuple[float, ...] = (0.1, 0.2, 0.35, 0.6, 1.0, 1.7, 3.0, 5.0)
    """The candidates for the root sum of squares of the second stage's weights."""
    tolerance_se: float = 0.0
    """The smallest candidate is chosen whose log loss is within this many standard errors of the best.
    1 is as accurate on left-out cohorts, but understates a strong signal.
    """
    preselected_sd: float | None = 0.2
    """Replaces tuning if the features seem chosen on the outcomes, which misleads cross-validation."""


SHRINKAGE = Shrinkage()


class CompositeTerm(Frozen):
    """One published predictor: the signed mean of whichever of its `columns` a case has."""

    name: str
    columns: list[int]
    signs: list[int]
    correlation: float
    """The mean correlation between its features, which gives the variance of a mean of any number."""
    prior_effect: float
    effect: float = 0
    """The fitted log odds per standard deviation."""
    contradicted: bool = False
    """Whether the training data contradicted the prior, which was therefore relaxed."""

    def compute_parts(self, standardised: Floats) -> Floats:
        """Return each of `columns`' part of the composite, from `standardised` scores with NaN."""
        members = standardised[:, self.columns] * self.signs
        counts = (~np.isnan(members)).sum(1, keepdims=True).clip(1)
        return np.asarray(np.nan_to_num(members) / np.sqrt(counts * (1 + (counts - 1) * self.correlation)))


class TransferLearner(Frozen):
    """A fitted transfer learner. It takes normal scores in which a missing value is NaN."""

    learner: Literal["transfer"] = "transfer"
    centre: JsonArray
    scale: JsonArray
    terms: tuple[CompositeTerm, ...]
    weights: JsonArray
    intercept: float
    residual_sd: float

    @classmethod
    def fit(
        cls, features: FeatureMatrix, truth: Flags, cohorts: Ints, folds: Folds, is_preselected: bool
    ) -> tuple[Self, Ints, NormalScores]:
        """Fit both stages.

        Args:
            features: The training cases' features.
            truth: Whether each case responded.
            cohorts: Each case's cohort number. Each cohort has its own intercept, and the model their mean.
            folds: The folds that tune the second stage. Each repeats the screening of wide layers.
            is_preselected: Whether the features seem to have been chosen on these outcomes.

        Returns:
            The learner, the indices of the features that it reads, and their normal scores.
        """
        matches, shrinkage = match_priors(features), SHRINKAGE
        members = np.array(sorted({index for match in matches for index in match.columns}), np.int64)
        standardised = _standardise_columns(features, members)[0]
        terms = [
            CompositeTerm(
                name=match.name,
                columns=(columns := members.searchsorted(match.columns)).tolist(),
                signs=match.signs.tolist(),
                correlation=_compute_mean_correlation(standardised[:, columns] * match.signs),
                prior_effect=match.effect * shrinkage.effect_scale,
            )
            for match in matches
        ]
        with limit_blas_threads():
            terms, intercept, offset = _fit_terms(terms, standardised, truth, cohorts, shrinkage.effect_sd)
            sds = shrinkage.residual_sds
            if is_preselected and shrinkage.preselected_sd:
                sds = (shrinkage.preselected_sd,)
            folds = folds if len(sds) > 1 else []
            *by_fold, columns = _screen_features(
                features,
                truth - expit(offset),
                [*(train for train, _ in folds), np.arange(truth.size)],
                members,
            )
            union = np.unique(np.concatenate([*by_fold, columns]))
            standardised, scores, centre, scale = _standardise_columns(features, union)
            filled = np.nan_to_num(standardised)
            losses, test_counts = np.zeros((truth.size, len(sds))), np.zeros(truth.size)
            for (train, test), selected in zip(folds, by_fold, strict=True):
                design = filled[:, union.searchsorted(selected)]
                path = _fit_path(design[train], truth[train], offset[train], sds)
                log_odds = offset[test, None] + path[:, 0] + design[test] @ path[:, 1:].T
                losses[test] -= log_expit(np.where(truth[test, None], log_odds, -log_odds))
                test_counts[test] += 1
            chosen = _choose_sd(losses / test_counts.clip(1)[:, None], shrinkage.tolerance_se)
            union_indices = union.searchsorted(columns)
            shift, *weights = _fit_path(filled[:, union_indices], truth, offset, sds[: chosen + 1])[-1]
        learner = cls(
            centre=centre[union_indices],
            scale=scale[union_indices],
            terms=[
                term.model_copy(update={"columns": columns.searchsorted(members[term.columns]).tolist()})
                for term in terms
            ],
            weights=weights,
            intercept=intercept + shift,
            residual_sd=sds[chosen],
        )
        return learner, columns, NormalScores(knots=[scores.knots[index] for index in union_indices])

    @property
    def description(self) -> str:
        """The learner and its shrinkage, for reports."""
        return f"transfer model (priors: {len(self.terms)}, residual SD {self.residual_sd:g})"

    def predict_log_odds(self, scores: Floats, runtime: object) -> Floats:
        """Return the log odds of response for each row of the normal `scores`."""
        # Column by column, because a vectorised sum may round differently with the number of rows.
        return np.asarray(sum(self.compute_shap(scores).T, np.full(len(scores), self.intercept)))

    def compute_shap(self, scores: Floats) -> Floats:
        """Return each feature's exact contribution to the log odds of each row of `scores`."""
        standardised = (scores - self.centre) / self.scale
        contributions = np.nan_to_num(standardised) * self.weights
        for term in self.terms:
            contributions[:, term.columns] += term.effect * term.compute_parts(standardised)
        return np.asarray(contributions)


def _standardise_columns(
    features: FeatureMatrix, columns: Ints
) -> tuple[Floats, NormalScores, Floats, Floats]:
    """Return the standardised normal scores of `columns`, with NaN, and their map, means and deviations."""
    values = features.values[:, columns]
    is_measured, knots = ~np.isnan(values), NormalScores.fit(values, _MAX_KNOTS).knots
    for index, column in enumerate(columns):
        # Another platform shifts a signature's score. Bounded normal scores would then tie its patients.
        observed = values[is_measured[:, index], index]
        if features.names[column].endswith(SIGNATURE_SUFFIX) and observed.size and np.ptp(observed):
            limits = np.array([-_LINEAR_RANGE_SD, _LINEAR_RANGE_SD])
            knots[index] = np.array([observed.mean() + limits * observed.std(), limits])
    normal_scores, counts = NormalScores(knots=knots), is_measured.sum(0).clip(1)
    scores = normal_scores.transform(values, missing=np.nan)
    centre = np.nansum(scores, 0) / counts
    scale = np.sqrt(np.nansum(np.square(scores - centre), 0) / counts)
    scale = np.where(scale > 1e-9, scale, 1)
    return (scores - centre) / scale, normal_scores, centre, scale


def _compute_mean_correlation(standardised: Floats) -> float:
    counts = (~np.isnan(standardised)).sum(1)
    products = np.square(np.nansum(standardised, 1)).sum() - np.nansum(np.square(standardised))
    return float(np.clip(products / max((counts * (counts - 1)).sum(), 1), 0, 1))


def _fit_terms(
    terms: list[CompositeTerm], standardised: Floats, truth: Flags, cohorts: Ints, effect_sd: float
) -> tuple[list[CompositeTerm], float, Floats]:
    """Return the fitted `terms`, the mean cohort's intercept, and each case's fitted log odds."""
    indicators = cohorts[:, None] == np.unique(cohorts)
    predictors = np.column_stack([*(term.compute_parts(standardised).sum(1) for term in terms), indicators])
    is_term = np.arange(predictors.shape[1]) < len(terms)
    means = np.r_[[term.prior_effect for term in terms], np.zeros(indicators.shape[1])]
    weak_sds = np.where(is_term, _WEAK_PRIOR_SD, _COHORT_SD)

    def fit_posterior(prior_means: Floats, prior_sds: Floats) -> tuple[float, Floats, Floats]:
        design = np.column_stack([np.ones(truth.size), predictors * prior_sds])
        fit = solve_ridge_logistic(
            design, truth, 1, np.zeros(design.shape[1]), offset=predictors @ prior_means
        )
        effects = prior_means + fit[1:] * prior_sds
        probability = expit(fit[0] + predictors @ effects)
        information = (design.T * (probability * (1 - probability))) @ design + np.eye(fit.size)
        return fit[0], effects, np.linalg.inv(information).diagonal()[1:] * prior_sds**2

    # A reversed coding or another outcome than pCR must not be overridden by the prior.
    _, effects, variances = fit_posterior(means, weak_sds)
    is_contradicted = is_term & (
        np.abs(effects - means) > _MAX_CONFLICT_Z * np.sqrt(variances + effect_sd**2)
    )
    intercept, effects, _ = fit_posterior(means, np.where(is_term & ~is_contradicted, effect_sd, weak_sds))
    fitted = [
        term.model_copy(update={"effect": float(effect), "contradicted": bool(flag)})
        for term, effect, flag in zip(terms, effects, is_contradicted, strict=False)
    ]
    return fitted, intercept, intercept + predictors @ effects


def _screen_features(
    features: FeatureMatrix, residuals: Floats, row_sets: list[Ints], members: Ints
) -> list[Ints]:
    """Return, for each of `row_sets`, `members` and each layer's features that best follow `residuals`."""
    selected = [[members] for _ in row_sets]
    for layer in dict.fromkeys(features.layers.tolist()):
        columns = np.flatnonzero(features.layers == layer)
        best = np.tile(np.arange(columns.size), (len(row_sets), 1))
        if columns.size > MAX_FEATURES_PER_LAYER:
            ranks, by_set = (
                CentredRanks(features.values[:, columns]),
                np.zeros((len(row_sets), residuals.size)),
            )
            for centred, rows in zip(by_set, row_sets, strict=True):
                centred[rows] = residuals[rows] - residuals[rows].mean()
            strength = np.abs(by_set @ ranks.centred) / np.sqrt(ranks.squares.clip(1))
            best = np.argpartition(-strength, MAX_FEATURES_PER_LAYER)[:, :MAX_FEATURES_PER_LAYER]
        for parts, indices in zip(selected, best, strict=True):
            parts.append(columns[indices])
    return [np.unique(np.concatenate(parts)) for parts in selected]


def _fit_path(values: Floats, truth: Flags, offset: Floats, sds: tuple[float, ...]) -> Floats:
    """Return the intercept and the weights of `values` for each of `sds`."""
    design = np.column_stack([np.ones(truth.size), values])
    fits = [np.zeros(design.shape[1])]
    for sd in sds:
        fits.append(solve_ridge_logistic(design, truth, values.shape[1] / sd**2, fits[-1], offset=offset))
    return np.array(fits[1:])


def _choose_sd(losses: Floats, tolerance_se: float) -> int:
    """Return the first column of `losses`, cases by candidates, that is near enough to the best."""
    excess = losses - losses[:, [losses.sum(0).argmin()]]
    return int((excess.mean(0) <= tolerance_se * excess.std(0) / np.sqrt(len(losses))).argmax())
