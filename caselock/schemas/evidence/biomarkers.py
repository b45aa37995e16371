"""PROACTING's evaluation: each biomarker by subtype and centre, adjusted, and against visual scores."""

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.association import AdjustedRegression, MedianSplit
from caselock.schemas.evidence.validation import Curves
from caselock.schemas.frozen import Frozen
from caselock.schemas.thresholds import Proportion


class Discrimination(Frozen):
    """A biomarker's AUC among the patients in whom it is evaluable."""

    patients: int
    responders: int
    auc: Estimate
    spared: Proportion | None
    """The non-responders below every responder, which is the specificity at 100% sensitivity.

    It is optimistic, being selected on these patients.
    """
    curves: Curves | None = None
    """None without both classes, and beyond a subtype's first twelve groups."""


class PatientGroup(Frozen):
    """The discrimination of each biomarker in one group of patients."""

    label: str
    patients: int
    biomarkers: dict[str, Discrimination]


class OddsRatios(Frozen):
    """A biomarker's regressions. If they cannot be fitted, `notes` says why."""

    logistic: AdjustedRegression | None = None
    median_split: MedianSplit | None = None
    notes: tuple[str, ...]


class VisualAgreement(Frozen):
    """A biomarker compared with the pathologists' visual TIL score."""

    patients: int
    spearman: Estimate
    auc_difference: Estimate
    """The biomarker's AUC minus the visual score's, on the same patients."""
    icc: Estimate | None = None
    mean_difference: float | None = None
    """A fraction. This and `icc` exist only for cTILs, which measures what the visual score does."""


class Subtype(Frozen):
    """The evaluation within one subtype."""

    subtype: str | None
    groups: tuple[PatientGroup, ...]
    """All patients of the subtype, then each cohort, then each centre, then those without scant tumour."""
    odds: dict[str, OddsRatios]
    visual: dict[str, VisualAgreement]
    between_readers: Estimate | None
    """Spearman's correlation of the first two visual scores."""


class BiomarkerEvaluation(Frozen):
    """The result of `evaluate_biomarkers`."""

    subtypes: tuple[Subtype, ...]
    adjusted_for: tuple[str, ...]
    notes: tuple[str, ...]
