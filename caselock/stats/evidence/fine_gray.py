"""Fine and Gray's (1999) regression of the subdistribution hazard, in linear time for each iteration."""

from typing import Any

import numpy as np

from caselock.schemas.evidence.survival import CoxModel
from caselock.stats.arrays import Floats
from caselock.stats.evidence.design import Design
from caselock.stats.evidence.follow_up import FollowUp, RiskTable, shift_down
from caselock.stats.evidence.partial_likelihood import PartialLikelihood, Stratum
from caselock.stats.evidence.ratios import WaldFit, describe_fit
from caselock.stats.evidence.risk_sets import RiskSets, sum_prefixes, sum_suffixes


def fit_fine_gray_model(follow_up: FollowUp, design: Design) -> tuple[CoxModel, Floats]:
    """Fit the subdistribution hazard of the event of `follow_up` on `design`.

    Ties follow Breslow's method, and the variance is the sandwich estimator, both as in R's `cmprsk::crr`.
    Each stratum has its own baseline hazard and censoring distribution (Zhou and others 2011). With delayed
    entry the weights are Geskus's (2011), and the sandwich treats them as known, as R's `finegray` does.

    Returns:
        The model, and all coefficients per unit of their column, including any that diverge.
    """
    counts: dict[str, Any] = {"cases": follow_up.time.size, "events": follow_up.event.sum()}
    if not design.terms or not follow_up.event.any():
        return CoxModel(**counts), np.empty(0)
    matrix, scale = design.standardise_matrix()
    likelihood = PartialLikelihood(
        follow_up,
        matrix,
        build_risk_sets=lambda stratum: RiskSets(stratum, False, _compute_observation_weights(stratum)),
    )
    coefficients, inverse_information, log_likelihood = likelihood.find_maximum()
    influence = inverse_information @ np.hstack(
        [
            _compute_score_residuals(stratum, follow_up.select_patients(stratum.rows), coefficients)
            for stratum in likelihood.strata
        ]
    )
    fit = WaldFit(coefficients, scale, influence @ influence.T, inverse_information)
    fields = describe_fit(design, fit, "hazard_ratio")
    return CoxModel(**counts, log_likelihood=log_likelihood, **fields), coefficients / scale


def _has_delayed_entry(follow_up: FollowUp) -> bool:
    return follow_up.entry is not None and bool(follow_up.entry.max() >= follow_up.time.min())


def _compute_observation_weights(follow_up: FollowUp) -> Floats:
    """Return a multiple of the probability of being under observation just before each patient's time."""
    if _has_delayed_entry(follow_up):
        table = RiskTable.from_follow_up(follow_up)
        factors = 1 - table.compute_hazard(table.events + table.competing_events)
        # A risk set that is exhausted before others enter would make every later weight infinite.
        weights = table.at_risk / shift_down(np.where(factors > 0, factors, 1).cumprod(axis=0), 1)
    else:
        table = RiskTable.from_follow_up(follow_up.replace_event(follow_up.is_censored))
        weights = shift_down(table.compute_survival(), 1)
    patient_weights: Floats = weights[np.searchsorted(table.time, follow_up.time), 0]
    return patient_weights


def _compute_score_residuals(stratum: Stratum, follow_up: FollowUp, coefficients: Floats) -> Floats:
    """Return each patient's contribution to the score, with a row for each coefficient."""
    linear, total, mean = stratum.compute_moments(coefficients)
    risk, covariates, events = np.exp(linear), stratum.matrix.T, stratum.risk_sets.event_indices
    increments = np.vstack([1 / total, mean / total])
    exposure = stratum.risk_sets.sum_over_events(increments)
    residuals: Floats = risk * (exposure[1:] - covariates * exposure[0])
    residuals[:, events] += covariates[:, events] - mean
    if _has_delayed_entry(follow_up) or follow_up.competing is None:
        return residuals

    # Each patient also contributes through the estimated censoring distribution (Fine and Gray's psi).
    time, weights = follow_up.time, _compute_observation_weights(follow_up)
    earlier_counts = np.searchsorted(time, time)
    retained_risk = follow_up.competing * risk / weights
    retained = sum_prefixes(np.vstack([retained_risk, covariates * retained_risk]))[:, earlier_counts]
    later = sum_suffixes(increments * weights[events])[:, np.searchsorted(time[events], time)]
    at_risk = time.size - earlier_counts
    jumps = follow_up.is_censored * (retained[1:] * later[0] - retained[0] * later[1:]) / at_risk
    residuals += jumps - sum_prefixes(jumps / at_risk)[:, np.searchsorted(time, time, "right")]
    return residuals
