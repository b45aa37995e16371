"""The univariable and multivariable models of one hazard, on a score and covariates."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.survival import CoxModel, HazardModels, RiskGroups
from caselock.stats.arrays import Flags, Floats
from caselock.stats.evidence.covariates import Covariates, find_known_values, select_complete_cases
from caselock.stats.evidence.cox import compute_standardised_curves, fit_cox_model
from caselock.stats.evidence.design import Design, Formula, build_design
from caselock.stats.evidence.follow_up import FollowUp
from caselock.stats.evidence.inference import exponentiate_coefficient
from caselock.stats.evidence.ratios import NO_RATIO

RISK_GROUP_NAMES = ["low risk", "high risk"]
type Fitter = Callable[[FollowUp, Design], tuple[CoxModel, Floats]]


@dataclass(frozen=True)
class Predictors:
    """The variables of the hazard models, and how they enter.

    Attributes:
        scores: The risk scores, if there are any.
        covariates: The variables of the multivariable model, beside the score.
        groups: Further categories, which get only a univariable model.
        formula: Reference levels, units and interactions.
        cutoff: The score at or above which risk is high.
        cutoff_source: Where `cutoff` came from, for the report.
    """

    scores: Floats | None
    covariates: Covariates
    groups: Covariates
    formula: Formula
    cutoff: float | None
    cutoff_source: str

    @property
    def variables(self) -> Covariates:
        """The variables of the multivariable model, the score first."""
        return {**({} if self.scores is None else {"score": self.scores}), **self.covariates}

    @property
    def score_sd(self) -> float | None:
        """The standard deviation of the scores."""
        return None if self.scores is None else float(self.scores.std(ddof=1))

    def build_complete_design(self, size: int) -> tuple[Design, Flags]:
        """Return the multivariable design, and the mask of the `size` patients who have all its values."""
        columns, complete = select_complete_cases(self.variables, size)
        return build_design(columns, int(complete.sum()), self.formula), complete


def fit_hazard_models(
    follow_up: FollowUp, predictors: Predictors, fit: Fitter = fit_cox_model
) -> HazardModels:
    """Fit a model for each of `predictors`, one for all together, and the same two for the risk groups."""
    size, variables = follow_up.time.size, predictors.variables
    univariable = []
    for name, values in {
        **variables,
        **{n: v for n, v in predictors.groups.items() if n not in variables},
    }.items():
        column, known = find_known_values(values, size, name)
        design = build_design({name: column[known]}, int(known.sum()), predictors.formula)
        univariable.append(fit(follow_up.select_patients(known), design)[0])
    multivariable = None
    if predictors.covariates:
        design, complete = predictors.build_complete_design(size)
        multivariable = fit(follow_up.select_patients(complete), design)[0]
    score_sd = predictors.score_sd
    return HazardModels(
        hazard_ratio_per_sd=_get_score_hazard_ratio(univariable[0], score_sd) if score_sd else None,
        adjusted_hazard_ratio_per_sd=_get_score_hazard_ratio(multivariable, score_sd)
        if score_sd and multivariable
        else None,
        risk_groups=_compare_risk_groups(follow_up, predictors, fit),
        univariable=univariable,
        multivariable=multivariable,
    )


def _get_score_hazard_ratio(model: CoxModel, change: float = 1.0) -> Estimate:
    term = next((candidate for candidate in model.terms if candidate.variable == "score"), None)
    if term is None or term.coefficient is None or term.hazard_ratio.se is None:
        return NO_RATIO
    return exponentiate_coefficient(term.coefficient, term.hazard_ratio.se, change / (term.per or 1))


def _compare_risk_groups(follow_up: FollowUp, predictors: Predictors, fit: Fitter) -> RiskGroups | None:
    if predictors.scores is None or predictors.cutoff is None:
        return None
    high, formula = predictors.scores >= predictors.cutoff, predictors.formula
    model, curves = None, {}
    if predictors.covariates:
        units = {name: per for name, per in formula.per.items() if name != "score"}
        grouped = replace(predictors, scores=high.astype(np.float64), formula=replace(formula, per=units))
        design, complete = grouped.build_complete_design(high.size)
        model, coefficients = fit(follow_up.select_patients(complete), design)
        # One hazard determines survival only if no event competes, and one column only without a product.
        is_sufficient = follow_up.competing is None and not formula.has_interaction("score")
        if is_sufficient and _get_score_hazard_ratio(model).estimate is not None:
            standardised = compute_standardised_curves(
                follow_up.select_patients(complete), design.matrix, coefficients
            )
            curves = dict(zip(RISK_GROUP_NAMES, standardised, strict=True))
    return RiskGroups(
        cutoff=predictors.cutoff,
        cutoff_source=predictors.cutoff_source,
        high=high.sum(),
        low=(~high).sum(),
        hazard_ratio=_get_score_hazard_ratio(fit(follow_up, build_design({"score": high}, high.size))[0]),
        adjusted_hazard_ratio=model and _get_score_hazard_ratio(model),
        multivariable=model,
        adjusted_curves=curves,
    )
