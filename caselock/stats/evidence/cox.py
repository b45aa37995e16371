"""Cox regression, and survival curves standardised with it."""

import numpy as np

from caselock.schemas.evidence.survival import CoxModel, SurvivalCurve
from caselock.stats.arrays import Floats
from caselock.stats.evidence.c_index import c_index
from caselock.stats.evidence.curves import downsample_curve
from caselock.stats.evidence.design import Design
from caselock.stats.evidence.follow_up import FollowUp
from caselock.stats.evidence.partial_likelihood import PartialLikelihood
from caselock.stats.evidence.ratios import WaldFit, describe_fit
from caselock.stats.evidence.risk_sets import RiskSets, sum_prefixes


def fit_cox_model(follow_up: FollowUp, design: Design) -> tuple[CoxModel, Floats]:
    """Fit a Cox model of `follow_up` on `design`. Competing events are censored, so it is cause-specific.

    Returns:
        The model, and all coefficients per unit of their column, including any that diverge.
    """
    time, event = follow_up.time, follow_up.event
    if not design.terms or not event.any():
        return CoxModel(cases=time.size, events=event.sum()), np.empty(0)
    matrix, scale = design.standardise_matrix()
    likelihood = PartialLikelihood(follow_up, matrix)
    coefficients, covariance, log_likelihood = likelihood.find_maximum()
    fit = WaldFit(coefficients, scale, covariance, covariance)
    fields = describe_fit(design, fit, "hazard_ratio")

    finite_columns = {
        variable: finite
        for variable, columns in design.group_columns().items()
        if (finite := [column for column in columns if fit.get_coefficient(column) is not None])
    }
    if finite_columns and np.unique(time[event]).size > 2:
        checks = likelihood.check_proportional_hazards(coefficients, finite_columns)
        fields |= {"proportional_hazards": checks[0], "proportional_hazards_global": checks[1]}
    concordance = c_index(time, event, matrix @ coefficients, follow_up.strata, 0, entry=follow_up.entry)
    model = CoxModel(
        cases=time.size,
        events=event.sum(),
        log_likelihood=log_likelihood,
        c_index=concordance.estimate,
        **fields,
    )
    return model, coefficients / scale


def compute_standardised_curves(
    follow_up: FollowUp, matrix: Floats, coefficients: Floats
) -> list[SurvivalCurve]:
    """Return the mean predicted survival with the first column of `matrix` set to 0, and set to 1.

    Each patient keeps their other covariates. `coefficients` are per unit of the columns. The baseline
    hazard of each stratum of `follow_up` is Breslow's.
    """
    times, time_indices = np.unique(follow_up.time, return_inverse=True)
    times = times[downsample_curve(np.bincount(time_indices, follow_up.event).cumsum())]
    linear = matrix @ coefficients
    risk = np.exp((linear - linear.max()).clip(-300))
    unexposed_risk = risk * np.exp(-matrix[:, 0] * coefficients[0])
    failures = np.zeros((2, times.size))
    for rows in follow_up.iterate_strata():
        stratum = follow_up.select_patients(rows)
        total_risks = RiskSets(stratum, efron=False).sum_over_patients(risk[rows])
        event_counts = np.searchsorted(stratum.time[stratum.event], times, "right")
        # With delayed entry a total is a difference, which rounding can take below the event's own risk.
        hazard = sum_prefixes(1 / np.maximum(total_risks, risk[rows][stratum.event]))[event_counts]
        for failure, effect in zip(failures, (1, np.exp(coefficients[0])), strict=True):
            risks = unexposed_risk[rows] * effect
            failure += [rows.size - np.exp(-cumulative_hazard * risks).sum() for cumulative_hazard in hazard]
    return [
        SurvivalCurve(time=[0, *times.tolist()], survival=[1, *(1 - failure / risk.size).tolist()])
        for failure in failures
    ]
