"""Therapy plans and their rules, how one is chosen, and the advice for one patient."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import AwareDatetime, Field, model_validator

from caselock.schemas.columns import Labels, normalize_category
from caselock.schemas.estimates import Estimate
from caselock.schemas.frozen import Frozen
from caselock.schemas.policy import Outcome, PolicyAnalysis
from caselock.schemas.safety import Mode
from caselock.schemas.settings import Name

MAX_PLANS = 12
NO_PREFERENCE = "no clear preference"
OTHER_PLAN = "other"
"""What a patient received who had none of the declared plans."""
Status = Literal["positive", "negative"]
Learner = Literal[
    "tabpfn",
    "shrinkage",
    "lightgbm",
    "catboost",
    "xgboost",
    "neural_network",
    "linear",
    "random_forest",
    "svr",
    "causal_tree",
]
_LEARNER_NAMES = {
    "tabpfn": "TabPFN v2",
    "shrinkage": "shrinkage regression",
    "lightgbm": "LightGBM",
    "catboost": "CatBoost",
    "xgboost": "XGBoost",
    "linear": "linear regression",
    "svr": "SVR",
}
Basis = Literal["preferred", "only_plan", "no_clear_preference", "no_plan"]


def format_learner(learner: Learner) -> str:
    """Return the name of `learner` in reports."""
    return _LEARNER_NAMES.get(learner, learner.replace("_", " "))


class Limits(Frozen):
    """Inclusive bounds on a numeric column."""

    minimum: float | None = None
    maximum: float | None = None

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if (self.minimum is None and self.maximum is None) or (
            self.minimum is not None and self.maximum is not None and self.minimum > self.maximum
        ):
            raise ValueError("give a minimum, a maximum, or both, with minimum <= maximum")
        return self


class Plan(Frozen):
    """A treatment plan and its eligibility rules."""

    description: str = ""
    requires: dict[Name, Status | Limits] = Field(default_factory=dict)
    """What must hold of each column, for a patient to be eligible."""


class Method(Frozen):
    """How outcomes are predicted, and when a plan is recommended."""

    outcome: Outcome = "rcb"
    learner: Learner = "tabpfn"
    strategy: Literal["single", "per_plan"] = "single"
    """One model with an indicator for each plan, or one model for each plan."""
    weights: str | None = None
    """A file of TabPFN v2 weights, instead of the hub's."""
    members: int = Field(8, ge=1, le=32)
    """The size of TabPFN's ensemble."""
    min_similar: int = Field(10, ge=5)
    min_propensity: float = Field(0.05, ge=0.02, lt=0.5)
    refits: int = Field(20, ge=10, le=200)
    min_stability: float = Field(0.9, ge=0.5, le=1)
    min_benefit: float | None = Field(None, gt=0)
    seed: int = Field(0, ge=0, lt=2**31)
    # Omitted when unset, so that it does not enter a lock or its digest.
    repeats: int | None = Field(None, ge=1, le=50, exclude_if=lambda count: count is None)
    """The splits into folds over which cross-validation is averaged. The default depends on the cohort."""

    @property
    def learner_name(self) -> str:
        """The learner's name in reports."""
        return format_learner(self.learner)

    @property
    def description(self) -> str:
        """The learner, outcome and strategy, as a phrase for reports."""
        single_model = self.strategy == "single" and self.learner != "causal_tree"
        target = "the chance of pCR" if self.outcome == "pcr" else "the RCB score"
        design = "with plan indicators" if single_model else "for each plan"
        return f"{self.learner_name} for {target}, one model {design}"

    @property
    def required_benefit(self) -> float:
        """`min_benefit`, or the default for the outcome."""
        return self.min_benefit or {"pcr": 0.02, "rcb": 0.05}[self.outcome]


class TherapySettings(Method):
    """The settings of a therapy scorer: its method, plans and input columns."""

    plans: dict[Name, Plan] = Field(min_length=2, max_length=MAX_PLANS)
    features: tuple[Name, ...] = ()
    categorical: tuple[Name, ...] = ()
    signed: tuple[Name, ...] = ()
    spellings: dict[Name, Labels] = Field(default_factory=dict)
    """The positive and negative values of a status column, replacing the defaults."""
    unknown_at_diagnosis: tuple[str, ...] = ()
    """Patterns of more column names that can never be features, such as "surgery_*"."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        names = [*self.features, *self.categorical]
        if not (names or self.statuses or self.bounded_columns) or len(set(names)) < len(names):
            raise ValueError("list each input once, under features (numbers) or categorical")
        if not set(self.signed) <= set(self.features):
            raise ValueError("signed may name only features")
        if len({normalize_category(name) for name in self.plans} - {"none", OTHER_PLAN}) < len(self.plans):
            raise ValueError(
                'plans must differ by more than letter case, and "none" and "other" are reserved'
            )
        if both := set(self.statuses) & set(self.bounded_columns):
            raise ValueError(f"{min(both)} is a status in one rule and a number in another")
        if numbers := set(self.bounded_columns) & set(self.categorical):
            raise ValueError(f"{min(numbers)} is categorical, and a rule takes it for a number")
        if unused := self.spellings.keys() - set(self.statuses):
            raise ValueError(f"spellings are given for {min(unused)}, which is no rule's status")
        return self

    @classmethod
    def from_scorer(cls, scorer: Mapping[str, Any]) -> Self:
        """Validate `scorer`, an endpoint's scorer table, ignoring its `kind`."""
        return cls.model_validate({key: value for key, value in scorer.items() if key != "kind"})

    @property
    def method(self) -> Method:
        """These settings without the plans and the input columns."""
        return Method(**self.model_dump(include=set(Method.model_fields)))

    @property
    def never_features(self) -> list[str]:
        """Name patterns that cannot be features, in addition to the built-in ones."""
        return [*self.unknown_at_diagnosis, *self.plans]

    @property
    def statuses(self) -> list[str]:
        """The columns that a rule requires to be positive or negative."""
        return self._list_rule_columns(str)

    @property
    def bounded_columns(self) -> list[str]:
        """The columns on which a rule sets a minimum or a maximum."""
        return self._list_rule_columns(Limits)

    def _list_rule_columns(self, kind: type) -> list[str]:
        rules = (rule for plan in self.plans.values() for rule in plan.requires.items())
        return list(dict.fromkeys(name for name, rule in rules if isinstance(rule, kind)))


class PlanAdvice(Frozen):
    """The prediction and the evidence for one patient under one plan."""

    plan: str
    predicted: Estimate
    """The mean outcome of such patients. For an excluded plan it is an extrapolation."""
    excluded: Literal["ineligible", "unsupported"] | None
    reason: str | None
    similar_recipients: int
    propensity: float
    best_in_refits: float | None
    """The fraction of refits in which it leads the plans that are not excluded."""


class Advice(Frozen):
    """The recommendation for one patient, with its basis and the evidence for every plan."""

    recommended: str | None
    basis: Basis
    leading: str | None
    """The best of the plans that are not excluded, however narrowly."""
    stability: float | None
    lead: Estimate | None
    """How much better it is predicted to be than the next."""
    outcome: Outcome
    statuses: dict[str, Status]
    """Each status column, as parsed for the rules."""
    similar_patients: int
    typical_error: float | None
    """In cross-validation, 8 in 10 RCB scores were this close to their prediction."""
    plans: tuple[PlanAdvice, ...]
    outside_training: tuple[str, ...] = ()
    """The inputs that are outside the range of the training patients."""


class HeldOutAnalysis(PolicyAnalysis):
    """A recommender's policy on patients that it was not fitted on."""

    auc: float | None
    """The AUC for pCR of the prediction under the plan received."""
    typical_error: float | None
    bases: dict[Basis | Literal["review"], float]
    """How many patients got each kind of advice."""
    rule_violations: int


class TherapyEvaluation(Frozen):
    """A recommender's method, and its results in cross-validation and on an external cohort."""

    method: Method
    plans: dict[str, Plan]
    features: tuple[str, ...]
    weights_sha256: str | None
    folds: int
    cross_validated: HeldOutAnalysis
    external: HeldOutAnalysis | None
    compared: tuple[Learner, ...] = ()
    """The other learners whose policies were evaluated."""


class BoardAdvice(Frozen):
    """The advice for one patient, with the evidence for the model that gave it."""

    recommended: str | None
    reason: str
    advice: Advice | None
    development_patient: bool
    settings: TherapySettings
    gain: Estimate | None
    training_patients: int


class BoardPage(BoardAdvice):
    """One stored decision, for the tumour board."""

    case_id: str
    patient_id: str
    inputs: dict[str, float | str | None]
    decision_id: int
    decided_at: AwareDatetime
    mode: Mode
    lock_id: str
    study: str
    time_zone: str
    data_note: str | None
