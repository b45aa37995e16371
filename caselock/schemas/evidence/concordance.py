"""Results of the concordance analysis."""

from caselock.schemas.estimates import Estimate
from caselock.schemas.frozen import Frozen
from caselock.schemas.thresholds import Proportion


class SymmetryTest(Frozen):
    """McNemar's test that disagreements are symmetric, or Bowker's with more than two categories."""

    p_value: float
    """Exact with two categories."""
    chi_square: float
    """With no continuity correction."""
    df: int
    p_value_chi_square: float


class DiagnosticAccuracy(Frozen):
    """The accuracy of binary calls, with surgery as the reference."""

    sensitivity: Proportion | None
    specificity: Proportion | None
    balanced_accuracy: Estimate


class ScoresInCell(Frozen):
    """The model's scores in one cell of the table of biopsy against surgery."""

    biopsy: str
    surgery: str
    cases: int
    median_score: float


class ModelAgainstPathologist(Frozen):
    """The model compared with the biopsy result, on the cases that have a score."""

    cases: int
    auc: Estimate
    scores: tuple[ScoresInCell, ...]
    threshold: float | None
    """The model calls a case positive at or above it. Without one, it makes no calls."""
    pathologist: DiagnosticAccuracy
    model: DiagnosticAccuracy | None = None
    balanced_accuracy_difference: Estimate | None = None
    """The model minus the pathologist."""
    mcnemar_sensitivity: SymmetryTest | None = None
    mcnemar_specificity: SymmetryTest | None = None
    rescued: Proportion | None = None
    """Of the positives that the biopsy missed, those that the model calls positive."""


class Concordance(Frozen):
    """The result of `caselock.stats.concordance`."""

    cases: int
    categories: tuple[str, ...]
    table: tuple[tuple[int, ...], ...]
    """A row for each category at biopsy, a column for each at surgery."""
    agreement: Proportion
    kappa: Estimate
    weighted_kappa: Estimate | None
    """Quadratic, where more than two categories are numbered."""
    mcnemar: SymmetryTest
    model: ModelAgainstPathologist | None
