"""Logistic models of an outcome on named variables, and what a score adds to them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.association import PRODUCT_SIGN, AdjustedRegression, LogisticModel, MetricGain
from caselock.stats.arrays import Flags, Ints, as_flags
from caselock.stats.evidence.conditional_logistic import ConditionalFit, fit_conditional_logistic
from caselock.stats.evidence.covariates import (
    Covariates,
    encode_groups,
    find_known_values,
    select_complete_cases,
)
from caselock.stats.evidence.curves import compute_precision_recall
from caselock.stats.evidence.design import Design, Formula, build_design
from caselock.stats.evidence.inference import compute_chi_square_test
from caselock.stats.evidence.logistic import LogisticFit, fit_logistic
from caselock.stats.evidence.out_of_fold import FOLDS, assign_folds, predict_out_of_fold
from caselock.stats.evidence.ratios import describe_fit
from caselock.stats.sweep import compute_auc


@dataclass(frozen=True)
class FittedRegression:
    """A fit to the `included` patients, whose values of the variables are `columns`."""

    included: Flags
    positive_count: int
    columns: Covariates
    design: Design
    fit: LogisticFit | ConditionalFit

    def summarise_model(self) -> LogisticModel:
        """Return the counts, odds ratios and tests of this fit."""
        return LogisticModel(
            cases=self.included.sum(),
            positives=self.positive_count,
            missing=(~self.included).sum(),
            penalised=self.fit.penalised,
            **describe_fit(self.design, self.fit, "odds_ratio"),
        )


@dataclass(frozen=True)
class Outcome:
    """Each patient's outcome where it is known, and their stratum index if there are strata."""

    positive: Flags
    is_known: Flags
    strata: Ints | None

    @classmethod
    def from_arrays(cls, truth: ArrayLike, strata: ArrayLike | None, size: int) -> Self:
        """Validate `truth`, which may have missing values, and `strata`.

        Raises:
            CaselockError: An array does not have `size` values, or an outcome is not 0 or 1.
        """
        labels, is_known = find_known_values(truth, size, "truth")
        positive = np.zeros(size, np.bool_)
        positive[is_known] = as_flags(labels[is_known], int(is_known.sum()), "truth")
        return cls(positive, is_known, None if strata is None else encode_groups(strata, size, "strata")[1])

    def fit_regression(self, variables: Covariates, formula: Formula) -> FittedRegression | None:
        """Fit the complete cases of `variables`. Return None if they have one class, or nothing varies."""
        columns, complete = select_complete_cases(variables, self.positive.size)
        columns = {name: column[self.is_known[complete]] for name, column in columns.items()}
        truth = self.positive[included := complete & self.is_known]
        if truth.all() or not truth.any() or not (design := build_design(columns, truth.size, formula)).terms:
            return None
        fit = (
            fit_logistic(design.matrix, truth)
            if self.strata is None
            else fit_conditional_logistic(design, truth, self.strata[included])
        )
        return FittedRegression(included, int(truth.sum()), columns, design, fit)


def assess_score(
    regression: FittedRegression, model: LogisticModel, truth: Flags, seed: int
) -> AdjustedRegression:
    """Extend `model`, the summary of `regression`, with what its first column, the score, adds.

    `truth` holds the outcomes of the included patients, and `seed` draws the cross-validation folds.
    """
    design, fit = regression.design, regression.fit
    covariate_matrix = design.matrix[:, ["score" not in term[0].split(PRODUCT_SIGN) for term in design.terms]]
    held_out_auc = held_out_precision = apparent_auc = None
    if isinstance(fit, LogisticFit) and covariate_matrix.size:
        fits = fit_logistic(covariate_matrix, truth, fit.penalised), fit
        apparent_auc = _build_gain([compute_auc(nested.predictions, truth) for nested in fits])
    if apparent_auc and min(truth.sum(), (~truth).sum()) >= FOLDS:
        fold, patients = assign_folds(design.matrix, truth, seed), np.arange(truth.size)
        predictions = [
            predict_out_of_fold(matrix, truth, fold) for matrix in (covariate_matrix, design.matrix)
        ]
        held_out_auc = _build_gain(
            [compute_auc(ranking.held_out, truth) for ranking in predictions],
            predictions[1].estimate_auc_gain(predictions[0], truth),
        )
        held_out_precision = _build_gain(
            [
                compute_precision_recall(ranking.held_out, truth, patients)[1].estimate
                for ranking in predictions
            ]
        )
    column_sd = float(design.matrix[:, 0].std(ddof=1))
    return AdjustedRegression(
        **dict(model),
        score_sd=column_sd * design.units.get("score", 1),
        odds_ratio_per_sd=fit.estimate_ratio(np.eye(len(design.terms))[0] * column_sd),
        likelihood_ratio=compute_chi_square_test(fit.compute_likelihood_ratio(0), 1),
        profile_odds_ratio_per_sd=fit.estimate_profile_ratio(0, column_sd),
        auc=held_out_auc,
        average_precision=held_out_precision,
        apparent_auc=apparent_auc,
    )


def _build_gain(metrics: list[float | None], gain: Estimate | None = None) -> MetricGain:
    without_score, with_score = metrics
    assert without_score is not None
    assert with_score is not None
    return MetricGain(
        without_score=without_score,
        with_score=with_score,
        gain=gain or Estimate(estimate=with_score - without_score),
    )
