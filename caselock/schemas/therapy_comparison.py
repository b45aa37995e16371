"""The comparison of learners and feature sets: Table 3 and Figure 2 of Vu and others (2025)."""

from typing import Literal

from caselock.schemas.estimates import Estimate
from caselock.schemas.frozen import Frozen
from caselock.schemas.policy import Following, Outcome
from caselock.schemas.therapy import Learner

Evaluation = Literal["training", "external", "pooled", "transfer"]
"""Cross-validation within one table or both, or training on the first and testing on the second."""


class ComparisonCell(Following):
    """One learner on one feature set. The inherited measures are of the paper's plain best prediction."""

    evaluation: Evaluation
    feature_set: str
    learner: Learner
    auc: float | None
    """The AUC for pCR of the prediction under the plan received."""
    ineligible_share: float | None
    unsupported_share: float
    plain_difference: Estimate
    """The value of the plain best prediction minus that of observed care."""
    leading_difference: Estimate
    """The same, for the best plan that is eligible and supported."""


class EvaluatedCohort(Frozen):
    """The tables and the patients of one evaluation."""

    name: str
    patients: int
    runs: int


class LearnerComparison(Frozen):
    """A cell for each evaluation, feature set and learner. All cells of an evaluation share their folds."""

    outcome: Outcome
    folds: int
    evaluations: dict[Evaluation, EvaluatedCohort]
    feature_sets: dict[str, tuple[str, ...]]
    learners: tuple[Learner, ...]
    not_run: dict[Learner, str]
    """Why each other learner is unavailable, if all were asked for."""
    cells: tuple[ComparisonCell, ...]
