"""Results of the survival analysis. Times are in the unit of the input."""

from pydantic import Field

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.association import ChiSquare, Regression, Term
from caselock.schemas.frozen import Frozen


class HazardTerm(Term):
    """A term of a Cox or Fine-Gray model."""

    hazard_ratio: Estimate
    """Its `se` is on the log scale."""


class CoxModel(Regression):
    """A fitted model of proportional hazards. A Fine-Gray model has no C-index and no test of them."""

    events: int
    terms: tuple[HazardTerm, ...] = ()
    log_likelihood: float | None = None
    c_index: float | None = None
    """Of the fitted model on the same patients."""
    proportional_hazards: dict[str, ChiSquare] = Field(default_factory=dict)
    """For each variable, a test that its hazard ratio stays the same over time."""
    proportional_hazards_global: ChiSquare | None = None


class TimeAxis(Frozen):
    """The time axis of the curves."""

    unit: str | None
    unit_length: float
    """The length of `unit` in the unit of the input: 365.25 for years on an input in days."""
    ticks: tuple[float, ...]


class Landmark(Frozen):
    """The survival estimate and the number at risk at one time."""

    time: float
    at_risk: int
    survival: Estimate


class SurvivalCurve(Frozen):
    """A step function, downsampled to a few hundred times at most."""

    time: tuple[float, ...]
    survival: tuple[float, ...]
    lower: tuple[float, ...] = ()
    upper: tuple[float, ...] = ()


class SurvivalGroup(Frozen):
    """The Kaplan-Meier estimate of one group."""

    name: str
    cases: int
    events: int
    median_survival: float | None
    """None if the curve never falls to a half."""
    landmarks: tuple[Landmark, ...]
    at_risk: tuple[int, ...]
    """At each tick of the time axis."""
    curve: SurvivalCurve
    censored: SurvivalCurve
    """The points of the curve at which patients were censored."""


class KaplanMeier(Frozen):
    """The curves of the groups of the variable `by`, and their log-rank test."""

    by: str
    groups: tuple[SurvivalGroup, ...]
    log_rank: ChiSquare | None


class IncidenceLandmark(Frozen):
    """The Aalen-Johansen estimates and the number at risk at one time."""

    time: float
    at_risk: int
    cumulative_incidence: Estimate
    competing_incidence: Estimate
    one_minus_kaplan_meier: float | None
    """With competing events censored. It overstates the incidence, and is given only for comparison."""


class IncidenceCurve(Frozen):
    """A step function with its interval, downsampled to a few hundred times at most."""

    time: tuple[float, ...]
    incidence: tuple[float, ...]
    lower: tuple[float, ...]
    upper: tuple[float, ...]


class IncidenceGroup(Frozen):
    """The cumulative incidence of the event and of the competing event in one group."""

    name: str
    cases: int
    events: int
    competing_events: int
    landmarks: tuple[IncidenceLandmark, ...]
    at_risk: tuple[int, ...]
    """At each tick of the time axis."""
    curve: IncidenceCurve
    competing_curve: IncidenceCurve


class CumulativeIncidence(Frozen):
    """The curves of the groups of the variable `by`, and Gray's test for each type of event."""

    by: str
    groups: tuple[IncidenceGroup, ...]
    gray_test: ChiSquare | None
    competing_gray_test: ChiSquare | None


class RiskGroups(Frozen):
    """High risk is a score at or above the cut-off."""

    cutoff: float
    cutoff_source: str
    high: int
    low: int
    hazard_ratio: Estimate
    adjusted_hazard_ratio: Estimate | None
    multivariable: CoxModel | None
    adjusted_curves: dict[str, SurvivalCurve]
    """Each group's survival if it had the covariates of the whole cohort."""


class HazardModels(Frozen):
    """The regressions of one hazard. The first three fields need a score."""

    hazard_ratio_per_sd: Estimate | None
    adjusted_hazard_ratio_per_sd: Estimate | None
    risk_groups: RiskGroups | None
    univariable: tuple[CoxModel, ...]
    """The score first, then each covariate, then each other grouping variable."""
    multivariable: CoxModel | None


class CompetingRisks(Frozen):
    """The analyses that a competing event calls for."""

    competing_events: int
    at_horizon: IncidenceLandmark | None
    """For all patients together."""
    cumulative_incidence: tuple[CumulativeIncidence, ...]
    """The last one is of all patients together."""
    fine_gray: HazardModels
    """Of the subdistribution hazard of the event."""
    competing_cause_specific: HazardModels


class CohortConcordance(Frozen):
    """The C-index in one cohort."""

    name: str
    cases: int
    events: int
    c_index: Estimate


class Survival(HazardModels):
    """The result of `caselock.stats.survival_analysis`.

    With `competing_risks`, the Cox models and the C-index are cause-specific, and `kaplan_meier` describes
    survival without an event of either type.
    """

    cases: int
    events: int
    time_unit: str | None
    time_axis: TimeAxis
    horizon: float | None
    median_follow_up: float | None
    c_index: Estimate | None
    """This and `score_sd` are None without a score."""
    cohorts: tuple[CohortConcordance, ...]
    """Empty if there is only one cohort."""
    resamples: int
    """If it is 0, any interval of a C-index comes from the infinitesimal jackknife."""
    stratified: bool
    delayed_entry: bool
    score_sd: float | None
    kaplan_meier: tuple[KaplanMeier, ...]
    """The last one is of all patients together."""
    competing_risks: CompetingRisks | None
    missing_covariates: int
    """Patients left out of the adjusted models, and of nothing else."""
    notes: tuple[str, ...]
