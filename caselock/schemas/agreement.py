"""How well readers agree with each other."""

from pydantic import Field

from caselock.schemas.estimates import Estimate
from caselock.schemas.frozen import Frozen


class Icc(Frozen):
    """The intraclass correlations of McGraw and Wong (1996), for one rater and for the raters' mean."""

    agreement: Estimate
    """Two-way random, absolute agreement, one rater: ICC(2,1). This is the usual form to report."""
    consistency: Estimate
    """ICC(3,1), which ignores constant offsets between raters."""
    one_way: Estimate
    """ICC(1,1), which ignores who gave a rating."""
    agreement_of_mean: Estimate
    consistency_of_mean: Estimate
    complete_cases: int
    complete_case_agreement: Estimate
    """From the cases that every reader rated, as R's irr computes it."""


class ReaderPair(Frozen):
    """Cohen's kappa of two readers, over the cases that both read."""

    readers: tuple[str, str]
    cases: int
    cohen_kappa: Estimate
    linear_kappa: Estimate | None
    quadratic_kappa: Estimate | None


class Agreement(Frozen):
    """Within one task and condition. Kappas need categories, weights an order, and the ICC numbers."""

    task: str | None
    condition: str | None
    readers: int
    cases: int
    reads: int
    categories: dict[str, int] = Field(default_factory=dict)
    """How often each answer was given."""
    observed_agreement: float | None = None
    fleiss_kappa: Estimate | None = None
    complete_cases: int
    complete_case_kappa: float | None = None
    """From the cases that every reader read, as R's irr computes it."""
    linear_kappa: Estimate | None = None
    quadratic_kappa: Estimate | None = None
    kappa_difference: Estimate | None = None
    """Fleiss's kappa minus that of the task's first condition."""
    icc: Icc | None = None
    pairs: tuple[ReaderPair, ...] = ()

    @property
    def main(self) -> tuple[str, Estimate]:
        """Fleiss's kappa for categories, and the ICC for measurements."""
        if self.icc and not self.fleiss_kappa:
            return "ICC", self.icc.agreement
        return "Fleiss's kappa", self.fleiss_kappa or Estimate(estimate=None)


class AgreementStudy(Frozen):
    """The agreement in every task and condition of a study."""

    name: str = "Agreement between readers"
    data_note: str | None
    confidence: float
    resamples: int
    groups: tuple[Agreement, ...]
    notes: tuple[str, ...]
