"""Results of comparing several models on the same cases."""

from collections.abc import Sequence

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.association import ChiSquare
from caselock.schemas.evidence.validation import ThresholdPerformance, Thresholds
from caselock.schemas.frozen import Frozen


class ModelInCohort(Frozen):
    """One model's AUC and rank in one cohort."""

    model: str
    auc: Estimate
    rank: float
    auc_difference: Estimate | None
    """The first model minus this one, with DeLong's paired test."""
    p_value_holm: float | None = None
    """Adjusted for all the paired tests in the report."""


class CohortComparison(Frozen):
    """All models in one cohort. The counts are None if only AUCs were given."""

    name: str
    cases: int | None
    positives: int | None
    models: tuple[ModelInCohort, ...]
    internal: bool = False


def find_ranked_indices(cohorts: Sequence[CohortComparison]) -> list[int]:
    """Return the indices of the `cohorts` that ranks and tests across cohorts use.

    These are the held-out cohorts, or all of them if none is held out.
    """
    return [index for index, cohort in enumerate(cohorts) if not cohort.internal] or list(range(len(cohorts)))


class SignedRank(Frozen):
    """Wilcoxon's test of the first model's AUCs against another's."""

    pairs: int
    wins: int
    losses: int
    median_difference: float
    p_value: float
    p_value_holm: float
    p_value_one_sided: float
    """BRAVE's form: that the first model is the better one."""


class ModelOverall(Frozen):
    """One model's mean AUC and mean rank over the ranked cohorts."""

    model: str
    mean_auc: float
    mean_rank: float
    wilcoxon: SignedRank | None


class TaskGain(Frozen):
    """The first model's AUC minus that of `model` in one task, each averaged over the task's cohorts."""

    task: str
    model: str
    cohorts: int
    first_auc: float
    auc: float
    gain: Estimate
    """With DeLong's paired test, for these cohorts. It has no interval if only AUCs were given."""
    p_value_holm: float | None
    """Adjusted for all the gains in the report."""


class ModelDecisions(Frozen):
    """A model's performance at its fixed thresholds, on the pooled cases."""

    model: str
    thresholds: Thresholds
    at_thresholds: ThresholdPerformance
    missed_by_this_alone: int
    """Positives that it rules out and no other of these locks does."""


class Comparison(Frozen):
    """The result of `caselock.stats.compare_models` or `compare_aucs`."""

    cases: int | None
    models: tuple[ModelOverall, ...]
    cohorts: tuple[CohortComparison, ...]
    pooled: CohortComparison | None = None
    """The cohorts that are not internal, together, if there are several cohorts and no tasks."""
    tasks: int | None
    """If cohorts were grouped into tasks, the tests across cohorts use each task's mean AUC."""
    task_gains: tuple[TaskGain, ...] = ()
    """For each task and each model but the first, from the ranked cohorts."""
    friedman: ChiSquare | None
    decisions: tuple[ModelDecisions, ...] = ()
    notes: tuple[str, ...]

    @property
    def ranked_cohorts(self) -> list[CohortComparison]:
        """The cohorts that the mean ranks and the tests across cohorts are computed from."""
        return [self.cohorts[index] for index in find_ranked_indices(self.cohorts)]


class ModelPrognosis(Frozen):
    """One model's C-index in one cohort."""

    model: str
    c_index: Estimate
    c_index_difference: Estimate | None
    """The first model minus this one, from the same resamples."""
    p_value_holm: float | None
    """Adjusted for the comparisons in this cohort."""


class CohortPrognosis(Frozen):
    """All models' C-indices in one cohort."""

    name: str
    cases: int
    events: int
    models: tuple[ModelPrognosis, ...]


class SurvivalComparison(CohortPrognosis):
    """The result of `caselock.stats.compare_survival`. The inherited fields pool the cohorts."""

    cohorts: tuple[CohortPrognosis, ...]
    """Empty if there is only one cohort."""
    resamples: int
    notes: tuple[str, ...] = ()
