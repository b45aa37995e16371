"""Results of the validation analysis."""

from caselock.schemas.estimates import Estimate
from caselock.schemas.frozen import Frozen
from caselock.schemas.thresholds import Proportion


class Thresholds(Frozen):
    """Thresholds fixed before the cases that they apply to. A score equal to one is inside its zone."""

    rule_out: float | None = None
    rule_in: float | None = None
    source: str = "as given"
    of_class: str = "positive"
    """With a score for each class, the one that they apply to."""


class ThresholdPerformance(Frozen):
    """Performance at fixed thresholds. A rate is None where its zone is empty or does not exist."""

    coverage: Proportion | None
    """The fraction of cases ruled out."""
    missed_positives: int
    npv: Proportion | None
    sensitivity: Proportion | None
    """The fraction of positives not ruled out."""
    specificity: Proportion | None
    """The fraction of negatives ruled out."""
    ruled_in: Proportion | None
    ppv: Proportion | None


class Curves(Frozen):
    """ROC and precision-recall points, a few hundred at most, from the highest threshold down."""

    sensitivity: tuple[float, ...]
    false_positive_rate: tuple[float, ...]
    precision: tuple[float, ...]


class ScoreBin(Frozen):
    """The mean score and the observed fraction of positives in one bin of scores."""

    mean_score: float
    observed: Proportion


class Calibration(Frozen):
    """The agreement of predicted probabilities with observed outcomes."""

    brier: float
    mean_score: float
    intercept: Estimate
    """With the slope fixed at 1. Above 0, the scores are too low on average."""
    slope: Estimate
    """Below 1, the scores are too extreme."""
    bins: tuple[ScoreBin, ...]


class DecisionCurve(Frozen):
    """The net benefit at each probability threshold, in true positives per case."""

    threshold: tuple[float, ...]
    net_benefit: tuple[float, ...]
    net_benefit_treat_all: tuple[float, ...]


class ClassPerformance(Frozen):
    """One class against the rest."""

    name: str
    cases: int
    auc: Estimate
    average_precision: Estimate | None
    curves: Curves | None


class Performance(Frozen):
    """Performance on one set of cases. With more than two classes, each AUC is the macro-AUC."""

    name: str
    cases: int
    patients: int
    positives: int | None
    auc: Estimate
    auc_delong: Estimate
    """Always the symmetric interval, which covers too seldom with few cases or an AUC near 1."""
    auc_bootstrap: Estimate | None = None
    auc_bootstrap_percentile: Estimate | None = None
    """BRAVE's interval. It covers too seldom where the symmetric one does."""
    average_precision: Estimate | None = None
    at_thresholds: ThresholdPerformance | None = None
    calibration: Calibration | None = None
    """This and the decision curve exist only for scores from 0 to 1."""
    decision_curve: DecisionCurve | None = None
    curves: Curves | None = None
    classes: tuple[ClassPerformance, ...] = ()


class CohortPerformance(Performance):
    """Performance on one cohort, with its difference in AUC from the internal cohorts."""

    internal: bool
    auc_minus_internal: Estimate | None


class Validation(Performance):
    """The result of `caselock.stats.validate`.

    The inherited fields pool the held-out cohorts, or the internal ones if there are no others.
    """

    internal: bool
    thresholds: Thresholds | None
    cohorts: tuple[CohortPerformance, ...]
    sites: tuple[Performance, ...]
    """The pooled cases, by site."""
    mean_site_auc: float | None
    sd_site_auc: float | None
    resamples: int
    notes: tuple[str, ...] = ()
