"""Selection of the best eligible and supported plan, provided that refits of the model agree."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri, stdtrit

from caselock.schemas.therapy import Basis, Method
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.policy.cohort import NO_PLAN, Cohort
from caselock.stats.policy.models import OutcomeModel
from caselock.tabular.blas_threads import limit_blas_threads
from caselock.tabular.therapy.counterfactuals import Runtime, fit_counterfactuals, prepare_runtime
from caselock.tabular.therapy.regressors import Predict
from caselock.tabular.therapy.support import SimilarPatients, Support

REVISION = 3
"""The method's version. A model file stores it, so that a locked model always repeats its decisions.

Revision 2 added the assignment tree, the prognostic spline and the distance limit for similar patients.
Revision 3 added the assignment score.
"""
_SPLINE_KNOT_QUANTILES = (0.25, 0.5, 0.75)
_DIGITS = 9  # further digits vary with the batch size, because of BLAS rounding


@dataclass(frozen=True)
class Ranking:
    """The plans in order of their predictions, as arrays by patient, or by patient and plan."""

    predicted: Floats
    support: Support
    available: Flags
    leading: Ints
    runner_up: Ints
    """The next available plan, or `NO_PLAN`."""
    lead: Floats
    """The leading plan's predicted benefit over `runner_up`, or NaN if there is none."""
    plain: Ints
    """The paper's choice: the best prediction, whatever the rules and the evidence."""

    @property
    def contested(self) -> Flags:
        """Whether each patient has more than one available plan."""
        return np.asarray(self.available.sum(axis=1) > 1)


@dataclass(frozen=True)
class Recommendations(Ranking):
    """A ranking, with the plan that is recommended for each patient, or `NO_PLAN`."""

    recommended: Ints

    @property
    def bases(self) -> list[Basis]:
        """The basis of each patient's advice."""
        return [
            "no_plan"
            if plan_count == 0
            else "only_plan"
            if plan_count == 1
            else "no_clear_preference"
            if plan == NO_PLAN
            else "preferred"
            for plan_count, plan in zip(self.available.sum(axis=1), self.recommended, strict=True)
        ]


@dataclass(frozen=True)
class Choices(Recommendations):
    """Recommendations, with the intervals and the stability that a patient's page shows."""

    half_width: Floats
    """Half the width of a prediction's 95% interval."""
    best_in_refits: Floats
    lead_half_width: Floats


class Recommender:
    """A learner fitted to the whole cohort, and refitted to random halves of it.

    A half-sample prediction deviates from the full one as much as the full one varies between cohorts (Shao
    and Wu 1989). Unlike a bootstrap sample, a half has no repeated rows to mislead TabPFN. The refits measure
    variance only. To allow for bias, an interval also includes the standard error of the mean outcome of the
    similar patients who received the plan.

    Args:
        cohort: The training patients.
        method: The learner and its thresholds.
        runtime: By default, from `prepare_runtime`.
        revision: The `REVISION` with which a stored model was trained.
        similar: The index of `cohort`, if it has been built for another learner.
    """

    def __init__(
        self,
        cohort: Cohort,
        method: Method,
        runtime: Runtime | None = None,
        revision: int = REVISION,
        similar: SimilarPatients | None = None,
    ) -> None:
        self.method, self._cohort, self._runtime = method, cohort, runtime or prepare_runtime(method)
        self._revision = revision
        self._outcome_half_width = ndtri(0.975) * cohort.outcomes[method.outcome].std()
        with limit_blas_threads():
            self._similar = similar or SimilarPatients(cohort, revision)
        self._model, self._refits = self._fit_model(cohort, method), list[Predict]()
        self._sign = 1 if method.outcome == "pcr" else -1

    def _fit_model(self, cohort: Cohort, method: Method) -> Predict:
        """Fit with the assignment terms, so that an assignment rule is not mistaken for a plan's effect."""
        terms = self._similar.assignment_terms
        # TabPFN takes 500 columns: 480 features, 12 plans and the tree's 8 leaves.
        append_terms = terms.append_leaves if method.learner == "tabpfn" else terms.append_terms
        with limit_blas_threads():
            expanded = append_terms(cohort.features)
            append_spline: Predict = np.asarray
            if self._revision > 1 and method.learner in ("shrinkage", "linear"):
                append_spline = _fit_prognostic_spline(expanded, cohort.outcomes[method.outcome])
            model = fit_counterfactuals(
                replace(cohort, features=append_spline(expanded)), method, self._runtime
            )
        return lambda features: model(append_spline(append_terms(features))).round(_DIGITS)

    def _iterate_refits(self) -> Iterator[Predict]:
        """Yield the refits, each of which is fitted on first use."""
        cohort, rng = self._cohort, np.random.default_rng([self.method.seed, 2])
        splits = [cohort.assign_folds(2, rng) for _ in range((self.method.refits + 1) // 2)]
        # The refits are an ensemble already.
        refit_method = self.method.model_copy(update={"members": 1})
        for index in range(self.method.refits):
            if index == len(self._refits):
                half = cohort[splits[index // 2] == index % 2]
                # A slice assignment, so that two threads that fit the same half store it once.
                self._refits[index : index + 1] = [self._fit_model(half, refit_method)]
            yield self._refits[index]

    def predict(self, features: Floats) -> Floats:
        """Return the predicted outcome of each row of `features` under each plan."""
        return self._model(features)

    def rank_plans(self, features: Floats, eligible: Flags) -> Ranking:
        """Rank each patient's eligible and supported plans. No refit is needed.

        Args:
            features: Patients by features, encoded as in training.
            eligible: Patients by plans, true where the rules allow the plan.
        """
        method, rows = self.method, np.arange(len(features))
        predicted, support = self.predict(features), self._similar.measure_support(features, eligible)
        available = eligible & (support.recipients >= method.min_similar)
        available &= support.propensity >= method.min_propensity
        merit = np.where(available, self._sign * predicted, -np.inf)
        first, second = np.argsort(-merit, axis=1, kind="stable").T[:2]
        lead = self._sign * (predicted[rows, first] - predicted[rows, second])
        return Ranking(
            predicted=predicted,
            support=support,
            available=available,
            leading=np.where(available.any(axis=1), first, NO_PLAN),
            runner_up=np.where(available[rows, second], second, NO_PLAN),
            lead=np.where(available[rows, second], lead, np.nan),
            plain=np.nanargmax(self._sign * predicted, axis=1),
        )

    def recommend_plans(self, features: Floats, eligible: Flags) -> Recommendations:
        """Return the recommendations of `choose_plans`, with only as many refits as can still change them.

        A refit that has not been fitted counts as agreeing with the full model. A real one can only lower the
        stability and widen the interval, so the search ends when no contested plan is still recommended.
        """
        ranking = self.rank_plans(features, eligible)
        refitted, refits = np.stack([ranking.predicted] * self.method.refits), self._iterate_refits()
        recommended = self._judge_stability(ranking, refitted)[0]
        for index in range(self.method.refits):
            if not (ranking.contested & (recommended != NO_PLAN)).any():
                break
            refitted[index] = np.where(ranking.contested[:, None], next(refits)(features), ranking.predicted)
            recommended = self._judge_stability(ranking, refitted)[0]
        return Recommendations(**vars(ranking), recommended=recommended)

    def choose_plans(self, features: Floats, eligible: Flags) -> Choices:
        """Choose a plan for each patient, with intervals. The arguments are those of `rank_plans`."""
        ranking = self.rank_plans(features, eligible)
        refitted = np.array([refit(features) for refit in self._iterate_refits()])
        recommended, best_in_refits, lead_half_width = self._judge_stability(ranking, refitted)
        return Choices(
            **vars(ranking),
            recommended=recommended,
            half_width=np.hypot(
                _compute_half_width(refitted - ranking.predicted),
                self._outcome_half_width / np.sqrt(ranking.support.recipients.clip(1)),
            ),
            best_in_refits=best_in_refits,
            lead_half_width=lead_half_width,
        )

    def _judge_stability(self, ranking: Ranking, refitted: Floats) -> tuple[Ints, Floats, Floats]:
        """Return the recommended plans, each plan's fraction of the refits, and the lead's half-width."""
        rows, merits = (
            np.arange(len(ranking.lead)),
            np.where(ranking.available, self._sign * refitted, -np.inf),
        )
        # In a tie, neither plan counts as the best.
        best_in_refits = (merits > np.sort(merits, axis=2)[:, :, [-2]]).mean(axis=0)
        leads = self._sign * (refitted[:, rows, ranking.leading] - refitted[:, rows, ranking.runner_up])
        half_width = _compute_half_width(leads - ranking.lead)
        is_uncertain = (ranking.lead < self.method.required_benefit) | (ranking.lead <= half_width)
        is_clear = (best_in_refits[rows, ranking.leading] >= self.method.min_stability) & ~is_uncertain
        return np.where(is_clear, ranking.leading, NO_PLAN), best_in_refits, half_width


def _fit_prognostic_spline(features: Floats, outcome: Floats) -> Predict:
    """Return a function that appends a linear spline of the prognostic score to a feature matrix.

    An outcome levels off at its bound, such as an RCB of 0. If patients with a good prognosis tend to receive
    one plan, a linear learner without these columns fits that curvature as an effect of the plan.
    """
    prognosis = OutcomeModel.fit(features, np.zeros(outcome.size, np.int64), outcome, 1, False)
    knots = np.quantile(prognosis.predict(features), _SPLINE_KNOT_QUANTILES)
    return lambda rows: np.hstack([rows, np.abs(prognosis.predict(rows) - knots)])


def _compute_half_width(deviations: Floats) -> Floats:
    """Return a 95% half-width. The halves of a split are complementary, so they give one degree of
    freedom.
    """
    return np.asarray(stdtrit(len(deviations) // 2, 0.975) * np.sqrt(np.square(deviations).mean(axis=0)))
