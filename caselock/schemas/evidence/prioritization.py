"""Results of ranking patients for a scarce test."""

from caselock.schemas.estimates import Estimate
from caselock.schemas.frozen import Frozen
from caselock.schemas.thresholds import Proportion


class TestingYield(Frozen):
    """The yield of testing every patient at or above `threshold`."""

    __test__ = False  # not one of pytest's

    rate: float | None
    """The intended fraction of patients to test."""
    threshold: float | None
    """None for a fitted ranking, and when so many tie for the top that they would exceed the rate."""
    tested: int
    share_tested: float
    found: int
    ppv: Proportion | None
    sensitivity: Proportion | None
    specificity: Proportion | None
    enrichment: float | None
    """PPV over prevalence."""
    tests_per_positive: float | None


class Ranking(Frozen):
    """The clinical, model or combined ranking, with its yield at each testing rate."""

    name: str
    auc: Estimate
    auc_minus_clinical: Estimate | None
    rates: tuple[TestingYield, ...]
    at_threshold: TestingYield | None = None
    """At the locked or given threshold."""


class ExternalRanking(Frozen):
    """The model's thresholds, applied unchanged to another cohort."""

    cohort: str
    cases: int
    positives: int
    model: Ranking


class Prioritization(Frozen):
    """The result of `caselock.stats.prioritize`."""

    cases: int
    positives: int
    prevalence: float
    clinical: tuple[str, ...]
    folds: int
    rankings: tuple[Ranking, ...]
    external: tuple[ExternalRanking, ...]
    notes: tuple[str, ...]
