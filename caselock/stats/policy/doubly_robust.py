"""Augmented inverse-probability weighting, cross-fitted (Chernozhukov and others 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from caselock.schemas.policy import Outcome
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.policy.assignment_terms import AssignmentTerms
from caselock.stats.policy.cohort import NO_PLAN, Cohort, encode_one_hot
from caselock.stats.policy.models import OutcomeModel, PropensityModel

FOLDS = 5
MIN_PROPENSITY = 0.02
"""A plan that a patient was less likely to receive has no support."""
MIN_RECIPIENTS = 10
Moments = tuple[float, float, float]
"""An estimate, its variance, and that variance's degrees of freedom."""


@dataclass(frozen=True)
class ScoreWeights:
    """The coefficients of each patient's doubly robust score, by patient and plan.

    The score is the dot product of `expected` with the predicted outcomes, plus the patient's prediction
    error times `residual` at the plan received.
    """

    expected: Floats
    residual: Floats

    def __sub__(self, other: Self) -> Self:
        return type(self)(self.expected - other.expected, self.residual - other.residual)


@dataclass(frozen=True)
class CrossFit:
    """Out-of-fold propensities and expected outcomes, by patient and plan."""

    cohort: Cohort
    propensity: Floats
    expected: dict[Outcome, Floats]

    @classmethod
    def fit(
        cls,
        cohort: Cohort,
        randomised: bool = False,
        seed: Sequence[int] = (0,),
        extra_category: Ints | None = None,
        split_count: int = 1,
    ) -> Self:
        """Cross-fit both models, with non-linear terms if an assignment rule is detected.

        Args:
            cohort: The patients. An outcome with a missing value is not modelled.
            randomised: Whether to take each plan's frequency in a stratum as its propensity.
            seed: Seeds the folds.
            extra_category: One more category to adjust for, such as a recommendation made from other data.
            split_count: The splits into folds over which the predictions are averaged. Each prediction is
                out of fold, so their mean is too.
        """
        rng, plan_count, x = np.random.default_rng([*seed, 1]), len(cohort.plans), cohort.features
        splits = [cohort.assign_folds(FOLDS, rng) for _ in range(split_count)]
        extra = (
            np.empty((len(cohort), 0))
            if extra_category is None
            else encode_one_hot(extra_category, plan_count)
        )
        assigned = encode_one_hot(cohort.received, plan_count)
        if randomised:
            frequencies = [
                assigned[cohort.strata == stratum].mean(axis=0) for stratum in np.unique(cohort.strata)
            ]
            propensity = np.array(frequencies)[cohort.strata]
        else:
            propensity = np.mean([_predict_propensity(cohort, x, extra, folds) for folds in splits], axis=0)
            # Two linear models would both miss a non-linear confounder.
            x = AssignmentTerms.fit(x, assigned, propensity, cohort.strata).append_terms(x)
            if x.shape != cohort.features.shape:
                propensity = np.mean(
                    [_predict_propensity(cohort, x, extra, folds) for folds in splits], axis=0
                )
        expected = {
            name: np.mean([_predict_outcome(cohort, name, x, extra, folds) for folds in splits], axis=0)
            for name, values in cohort.outcomes.items()
            if not np.isnan(values).any()
        }
        return cls(cohort, propensity, expected)

    @cached_property
    def supported(self) -> Flags:
        """By patient and plan, whether `MIN_PROPENSITY` and `MIN_RECIPIENTS` are both met."""
        strata = self.cohort.strata
        recipients = np.zeros((strata.max() + 1, len(self.cohort.plans)))
        np.add.at(recipients, (strata, self.cohort.received), 1)
        return (self.propensity >= MIN_PROPENSITY) & (recipients[strata] >= MIN_RECIPIENTS)

    def compute_score_weights(self, policy: Ints) -> ScoreWeights:
        """Return the score's coefficients for `policy`, which has a plan index or `NO_PLAN` for each
        patient.
        """
        plan_count = len(self.cohort.plans)
        advised, assigned = (
            encode_one_hot(policy, plan_count),
            encode_one_hot(self.cohort.received, plan_count),
        )
        as_observed = (policy == NO_PLAN)[:, None]
        # Without support, one patient who happened to follow must not get an extreme weight.
        weights = advised / np.where(self.supported, self.propensity, 1)
        return ScoreWeights(advised + as_observed * assigned, weights + as_observed)

    def compute_weights(self, policy: Ints) -> Floats:
        """Return inverse-propensity weights, which are zero for a patient who did not follow `policy`."""
        return np.where(
            policy == NO_PLAN, 0, self._select_received(self.compute_score_weights(policy).residual)
        )

    def compute_residuals(self, outcome: Outcome) -> Floats:
        """Return each patient's `outcome` minus its prediction under the plan received."""
        return self.cohort.outcomes[outcome] - self._select_received(self.expected[outcome])

    def estimate_mean(self, weights: ScoreWeights, outcome: Outcome, learnt: Flags | None = None) -> Moments:
        """Estimate a policy's value, or a difference of values.

        A sample that lacks its rare, heavy weights understates the variance, so their expected contribution
        is added.

        Args:
            weights: From `compute_score_weights`, or the difference of two such results.
            outcome: The outcome to average.
            learnt: The patients whose plan was learnt from the others' outcomes. Each such pair enters the
                estimate twice, so their variance is doubled, which is the worst case.

        Returns:
            The mean score, its variance, and Satterthwaite's degrees of freedom, which heavy weights lower.
        """
        expected, patient_count = self.expected[outcome], len(self.cohort)
        residual = self.compute_residuals(outcome)
        scores = (weights.expected * expected).sum(axis=1) + self._select_received(
            weights.residual
        ) * residual
        noise = expected * (1 - expected) if outcome == "pcr" else np.square(residual).mean()
        squares = np.square(weights.residual) * noise
        unsampled_variance = max((squares * self.propensity).sum() - self._select_received(squares).sum(), 0)
        deviations = np.square(scores - scores.mean())
        learning_variance = (
            0
            if learnt is None
            else (np.square(self._select_received(weights.residual) * residual) * learnt).sum()
        )
        deviation_variance = deviations.var()
        df = (
            min(patient_count - 1, 2 * patient_count * deviations.mean() ** 2 / deviation_variance)
            if deviation_variance
            else patient_count - 1
        )
        return (
            float(scores.mean()),
            float(
                (deviations.sum() + unsampled_variance + learning_variance)
                / (patient_count * (patient_count - 1))
            ),
            df,
        )

    def _select_received(self, by_plan: Floats) -> Floats:
        return by_plan[np.arange(len(by_plan)), self.cohort.received]


def _predict_propensity(cohort: Cohort, x: Floats, extra: Floats, folds: Ints) -> Floats:
    propensity = np.zeros((len(cohort), len(cohort.plans)))
    for stratum, fold in np.unique(np.column_stack([cohort.strata, folds]), axis=0):
        inside = cohort.strata == stratum
        train, test = inside & (folds != fold), inside & (folds == fold)
        if train.any():
            model = PropensityModel.fit(x[train], cohort.received[train], len(cohort.plans), extra[train])
            propensity[test] = model.predict(x[test], extra[test])
    return propensity


def _predict_outcome(cohort: Cohort, outcome: Outcome, x: Floats, extra: Floats, folds: Ints) -> Floats:
    cells = np.hstack([encode_one_hot(cohort.strata - 1, int(cohort.strata.max())), extra])
    values, expected = cohort.outcomes[outcome], np.zeros((len(cohort), len(cohort.plans)))
    for test in (folds == fold for fold in np.unique(folds)):
        model = OutcomeModel.fit(
            x[~test], cohort.received[~test], values[~test], len(cohort.plans), outcome == "pcr", cells[~test]
        )
        expected[test] = model.predict(x[test], cells[test])
    return expected
