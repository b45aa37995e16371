"""The training settings of a response model, and the results of its evaluation."""

from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import Field

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.report import Report
from caselock.schemas.evidence.validation import Calibration, Curves
from caselock.schemas.frozen import Frozen

ResponseLearner = Literal["logistic", "lightgbm", "ensemble", "tabpfn", "transfer"]
MAX_LACKING_WEIGHT = 0.5
"""An external cohort that lacks more of a model's weight does not test that model."""


class ResponsePlan(Frozen):
    """The settings for training and evaluating a response model."""

    learner: ResponseLearner = "logistic"
    beside: tuple[ResponseLearner, ...] = ("lightgbm",)
    """Evaluated on the same folds, for comparison."""
    pooled: bool = False
    """One model for all subtypes, with the subtype as an input."""
    search: Literal["greedy", "exhaustive", "none"] = "greedy"
    """LightGBM's search over subsets of features."""
    top: int = Field(3, ge=1, le=100)
    """How many features of each layer enter that search."""
    frequency: float = Field(0.3, gt=0, le=1)
    repeats: int = Field(30, ge=1, le=1_000)
    weights: str | None = None
    """The file of TabPFN's weights. Default: the hub's v2 classifier."""
    seed: int = Field(0, ge=0, lt=2**30)

    @property
    def learners(self) -> list[ResponseLearner]:
        """The chosen learner, followed by those that it is compared with."""
        return list(dict.fromkeys([self.learner, *self.beside]))


class ImputationCheck(Frozen):
    """How well one feature was imputed from RNA in held-out patients."""

    feature: str
    held_out: int
    spearman: float | None
    """None if too few patients have both it and RNA."""
    p_value: float | None
    kept: bool


class ModelPerformance(Frozen):
    """The cross-validated AUC of one learner, on all layers or on one."""

    learner: ResponseLearner
    layer: str | None
    """None for all layers together."""
    auc: Estimate
    shortfall: Estimate | None
    """The chosen model's AUC minus this one's."""


class FeatureEffect(Frozen):
    """One feature's SHAP values in the training cohort."""

    feature: str
    mean_absolute: float
    """The mean absolute SHAP value over the training patients, in log odds."""
    shap: tuple[float, ...]
    """The SHAP values of up to 300 training patients."""
    normal_scores: tuple[float, ...]


class PriorEffect(Frozen):
    """One published predictor in the transfer learner. Effects are log odds per standard deviation."""

    name: str
    features: tuple[str, ...]
    prior_effect: float
    effect: float
    contradicted: bool
    """Whether the training data conflicted with the prior, which was therefore relaxed."""


class SampleSize(Frozen):
    """The number of patients that each of Riley's criteria requires, and the largest as `required`."""

    parameters: int
    prevalence: float
    nagelkerke_r2: float
    for_shrinkage: int
    """For an expected shrinkage of the coefficients of at most 10%."""
    for_optimism: int
    """For an optimism of at most 0.05 in Nagelkerke's R-squared."""
    for_overall_risk: int
    """For a 95% interval of the overall risk within 0.05."""
    required: int


class SelectionCheck(Frozen):
    """How many `features` of one layer are `associated` with the outcome, and whether that is too many."""

    layer: str
    features: int
    associated: int
    flagged: bool


class CohortResult(Frozen):
    """A model's performance in one cohort that it was not trained on."""

    name: str
    cases: int
    responders: int
    auc: Estimate
    clinical_auc: float | None
    calibration_slope: Estimate | None


class CohortSpread(Frozen):
    """The unweighted mean and the spread of the AUCs of several `cohorts`."""

    mean_auc: float
    sd_auc: float
    lowest_auc: float
    highest_auc: float
    mean_clinical_auc: float | None
    """A cohort that has no clinical value counts as 0.5."""
    cohorts: tuple[CohortResult, ...]


class SharedInputsRefit(Frozen):
    """The model refitted on the training cohort, with only the inputs that an external cohort has too."""

    features_by_layer: dict[str, int]
    cv_auc: Estimate
    auc: Estimate
    """In the external cohort."""
    calibration_slope: Estimate | None


class FinalModel(Frozen):
    """A description of a model that was fitted on all training patients of a subtype."""

    learner: ResponseLearner
    description: str
    features: tuple[str, ...]
    selection_frequency: dict[str, float]
    effects: tuple[FeatureEffect, ...]
    """Largest first."""
    priors: tuple[PriorEffect, ...] = ()


class SubtypeResult(Frozen):
    """One subtype's cross-validated AUC, and its final model for each learner."""

    subtype: str
    cases: int
    responders: int
    cv_auc: Estimate
    models: tuple[FinalModel, ...]
    patients: int
    sample_size: SampleSize
    too_small: bool


class ExternalResult(Frozen):
    """A model's discrimination and calibration in one external cohort."""

    name: str
    rows: int
    cases: int
    responders: int
    left_out: dict[str, int]
    auc: Estimate
    auc_by_learner: dict[ResponseLearner, Estimate]
    calibration: Calibration | None
    curves: Curves | None
    lacking_layer: dict[str, int]
    """Cases with missing or unused values, by layer."""
    absent: tuple[str, ...]
    """The model's columns that the cohort has no values for."""
    off_scale: tuple[str, ...]
    """Columns that were not used, because their values are on another scale."""
    stand_ins: tuple[str, ...]
    problems: dict[str, int]
    """Patients with other values that were not used, by cause."""
    imputed: dict[str, int]
    """The number of patients for whom each feature was imputed."""
    clinical_auc: Estimate | None = None
    """The clinical-only model's, among the cases that have a clinical value."""
    gain_over_clinical: Estimate | None = None
    lacking_weight: float = 0
    """The mean fraction of the model's weight in features that a case lacks or has on another scale."""
    refit: SharedInputsRefit | None = None
    """Set if `lacking_weight` is over `MAX_LACKING_WEIGHT`, and the shared inputs can train a model."""
    ranked_cases: int = 0
    """Cases whose RNA is unlike the training cohort's, and that were scored by its ranks."""


class RcbGroup(Frozen):
    """The held-out predictions for the cases of one residual cancer burden (RCB) class."""

    name: str
    cases: int
    median_chance: float | None
    """The median held-out probability of pCR."""


class ResponseEvaluation(Frozen):
    """The cross-validated and external performance of a response model."""

    evidence: Literal["internal", "internal-external", "external"] = "internal"
    """The strongest kind here: random folds, cohorts left out in turn, or a cohort never trained on."""
    cv_auc: float
    external_auc: float | None = None
    """The AUC in the first external cohort."""
    cv_auc_interval: Estimate
    clinical_auc: Estimate | None = None
    """The clinical-only model's, on the same folds. None if no feature or every feature is clinical."""
    gain_over_clinical: Estimate | None = None
    clinical_features: tuple[str, ...] = ()
    too_small: bool = False
    """Whether any model has fewer patients than Riley's criteria require."""
    seems_preselected: bool = False
    """Whether too many features are associated with the outcome to be unselected."""
    selection: tuple[SelectionCheck, ...] = ()
    left_out_cohorts: CohortSpread | None = None
    """The training table's cohorts, each scored by a model that was trained on the others."""
    external_spread: CohortSpread | None = None
    """The final model in two or more external cohorts."""
    pooled_cohorts: CohortSpread | None = None
    """The training and external cohorts, each scored by a model that was trained on all the others."""
    published_protocol_auc: float | None
    """The AUC with the subset chosen on the test fold. It is high even for random labels."""
    subtype_auc: float | None
    """The AUC of the subtypes' response rates alone, which `cv_auc` includes."""
    plan: ResponsePlan
    cases: int
    responders: int
    features_by_layer: dict[str, int]
    lacking_layer: dict[str, int]
    performance: tuple[ModelPerformance, ...]
    subtypes: tuple[SubtypeResult, ...]
    untrained_subtypes: dict[str, int]
    imputation: tuple[ImputationCheck, ...]
    rcb: tuple[RcbGroup, ...] = ()
    external: tuple[ExternalResult, ...] = ()

    def to_report(
        self, source: str, data_note: str | None, dropped: Mapping[str, int], remarks: Sequence[str] = ()
    ) -> Report:
        """Wrap this result in a report that accounts for every input row.

        Args:
            source: The name of the training data.
            data_note: A statement that the data are simulated or replayed, if they are.
            dropped: The numbers of rows that were left out before training, by cause.
            remarks: Notes for the reader.
        """
        untrained = {
            f"too few patients have the subtype {name}" if name else "the subtype is missing": cases
            for name, cases in self.untrained_subtypes.items()
        }
        dropped = {**dropped, **untrained}
        return Report(
            kind="response",
            source=source,
            ledger=None,
            data_note=data_note,
            rows=self.cases + sum(dropped.values()),
            analysed_rows=self.cases,
            dropped_rows=sum(dropped.values()),
            dropped=dropped,
            other_cohort_rows=0,
            analysed_cohorts=(),
            remarks=remarks,
            result=self,
        )
