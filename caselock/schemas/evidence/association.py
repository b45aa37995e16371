"""Results of the association analysis."""

from pydantic import Field

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.validation import ScoreBin
from caselock.schemas.frozen import Frozen

PRODUCT_SIGN = " \u00d7 "


class Term(Frozen):
    """One coefficient of a regression: for a change in a number, or a category against its reference."""

    variable: str
    level: str | None = None
    reference: str | None = None
    per: float | None = None
    """The change in a number that the coefficient and the ratio refer to. None is one unit."""
    coefficient: float | None

    @property
    def variable_label(self) -> str:
        """The variable's name, with any unit."""
        return self.variable if self.per is None else f"{self.variable}, per {self.per:g}"

    @property
    def label(self) -> str:
        """`variable_label`, with the level and reference level of a category."""
        return self.variable_label + ("" if self.level is None else f": {self.level} vs {self.reference}")


class OddsTerm(Term):
    """A term of a logistic regression."""

    odds_ratio: Estimate
    """Its `se` is on the log scale."""


class ChiSquare(Frozen):
    """A chi-square test."""

    chi_square: float
    df: int
    p_value: float


class ConditionalRatio(Term):
    """The odds or hazard ratio of a term at one value of the variable that modifies it."""

    modifier_value: str
    ratio: Estimate


class Interaction(Frozen):
    """The ratios of `variable` at each level or quartile of `modifier`, and the test that they are equal."""

    variable: str
    modifier: str
    test: ChiSquare | None
    ratios: tuple[ConditionalRatio, ...]


class Regression(Frozen):
    """What every fitted regression has."""

    cases: int
    joint_tests: dict[str, ChiSquare] = Field(default_factory=dict)
    """For each variable and interaction, a test of all its terms, by the method of their intervals."""
    interactions: tuple[Interaction, ...] = ()


class TrendBin(Frozen):
    """The distribution of a measurement within one bin of scores."""

    cases: int
    mean_score: float
    mean: float
    quartiles: tuple[float, float, float]


class Correlation(Frozen):
    """Spearman's correlation of the score with one measurement, and the binned trend."""

    variable: str
    cases: int
    missing: int
    spearman: Estimate
    bins: tuple[TrendBin, ...]


class MetricGain(Frozen):
    """A performance metric of the regression without the score and with it."""

    without_score: float
    with_score: float
    gain: Estimate


class LogisticModel(Regression):
    """A logistic regression of the truth."""

    positives: int
    missing: int
    penalised: bool
    """Firth's method, used when the classes are separated and the ordinary fit does not exist."""
    terms: tuple[OddsTerm, ...]


class AdjustedRegression(LogisticModel):
    """Logistic regression of the truth on the score and the covariates."""

    score_sd: float
    odds_ratio_per_sd: Estimate
    likelihood_ratio: ChiSquare
    profile_odds_ratio_per_sd: Estimate
    """With the profile-likelihood interval, which inverts `likelihood_ratio`."""
    auc: MetricGain | None
    average_precision: MetricGain | None
    """This and `auc` are out of fold. They are None without covariates, with strata, or with few patients."""
    apparent_auc: MetricGain | None
    """Measured on the fitted cases, and so biased towards the larger model."""


class Confounder(Frozen):
    """The score's odds ratio adjusted for one covariate, and its relative change from the crude one."""

    variable: str
    odds_ratio: float
    change: float
    kept: bool


class MedianSplit(Frozen):
    """PROACTING's analysis: scores above the median against the others."""

    cutoff: float
    high: int
    low: int
    penalised: bool
    crude_odds_ratio: Estimate
    confounders: tuple[Confounder, ...]
    adjusted_odds_ratio: Estimate


class Association(Frozen):
    """The result of `caselock.stats.associate`."""

    cases: int
    correlations: tuple[Correlation, ...]
    trend: tuple[ScoreBin, ...]
    trend_pearson: float | None
    """The correlation of the bins' mean scores and positive fractions. Binning inflates it."""
    logistic: AdjustedRegression | LogisticModel | None
    """It is an `AdjustedRegression` if there is a score."""
    univariable: tuple[LogisticModel, ...]
    """The score first, then each covariate. Empty if `logistic` has one variable."""
    stratified: bool
    median_split: MedianSplit | None
    notes: tuple[str, ...]
