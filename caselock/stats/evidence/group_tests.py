"""Tests that groups have the same time to an event: the log-rank test and Gray's test."""

from collections.abc import Callable

import numpy as np

from caselock.schemas.evidence.association import ChiSquare
from caselock.stats.arrays import Floats, Ints
from caselock.stats.evidence.follow_up import FollowUp, RiskTable, divide_or_zero, shift_down
from caselock.stats.evidence.inference import compute_chi_square_test


def run_log_rank_test(follow_up: FollowUp, group: Ints) -> ChiSquare | None:
    """Test that the hazard of the event is the same for each index in `group`, within each stratum.

    Returns:
        The test, as R's `survdiff` computes it, or None if there is one group or no event.
    """
    return _run_score_test(follow_up, group, _compute_log_rank_score)


def run_gray_test(follow_up: FollowUp, group: Ints) -> ChiSquare | None:
    """Test that the cumulative incidence is the same for each index in `group`, within each stratum.

    Returns:
        Gray's (1988) test with unit weights, as R's `cmprsk::cuminc` computes it, or None if there is one
        group or no event. Delayed entry changes only the numbers at risk.
    """
    return _run_score_test(follow_up, group, _compute_gray_score)


def _run_score_test(
    follow_up: FollowUp, group: Ints, compute_score: Callable[[RiskTable], tuple[Floats, Floats]]
) -> ChiSquare | None:
    present, columns = np.unique(group, return_inverse=True)
    if present.size < 2 or not follow_up.event.any():
        return None
    score, variance = np.zeros(present.size), np.zeros((present.size, present.size))
    for rows in follow_up.iterate_strata():
        table = RiskTable.from_follow_up(follow_up.select_patients(rows), columns[rows], present.size)
        stratum_score, stratum_variance = compute_score(table)
        score += stratum_score
        variance += stratum_variance
    # As in R, a group that is never at risk beside another at an event has no degree of freedom.
    eigenvalues, eigenvectors = np.linalg.eigh(variance)
    is_positive = eigenvalues > 1e-10 * max(eigenvalues.max(), 1)
    statistic = (np.square(score @ eigenvectors[:, is_positive]) / eigenvalues[is_positive]).sum()
    return compute_chi_square_test(float(statistic), int(is_positive.sum()))


def _sum_groups(values: Floats) -> Floats:
    total: Floats = values.sum(axis=1, keepdims=True)
    return total


def _compute_tie_correction(event_counts: Floats, at_risk: Floats) -> Floats:
    """Return the hypergeometric factor (n - d) / (n - 1), which is 1 without ties."""
    return 1 - divide_or_zero((event_counts - 1).clip(0), at_risk - 1)


def _compute_log_rank_score(table: RiskTable) -> tuple[Floats, Floats]:
    events, at_risk = _sum_groups(table.events), _sum_groups(table.at_risk)
    fractions = divide_or_zero(table.at_risk, at_risk)
    weighted = fractions * events * _compute_tie_correction(events, at_risk)
    score = (table.events - fractions * events).sum(axis=0)
    return score, np.diag(weighted.sum(axis=0)) - weighted.T @ fractions


def _compute_gray_score(table: RiskTable) -> tuple[Floats, Floats]:
    """Return the score and its covariance, from equations 2.4 and 2.10 of Gray (1988)."""
    survival, events = table.compute_survival(), _sum_groups(table.events)
    prior_survival = shift_down(survival, 1)
    # How many patients of each group would be under observation if none had had an event.
    observed = divide_or_zero(table.at_risk, prior_survival)
    subdistribution_risk = observed * (1 - shift_down(table.compute_incidence(), 0))
    expected = events * divide_or_zero(subdistribution_risk, _sum_groups(subdistribution_risk))
    score = ((table.events - expected) * (observed > 0)).sum(axis=0)

    fractions = divide_or_zero(observed, _sum_groups(observed))
    pooled_increments = divide_or_zero(
        events * (observed > 0).any(axis=1, keepdims=True), _sum_groups(observed)
    )
    pooled_incidence = pooled_increments.cumsum(axis=0)
    pooled_hazard = divide_or_zero(pooled_increments, 1 - shift_down(pooled_incidence, 0))
    survival_ratios = divide_or_zero(1 - pooled_incidence, survival)
    event_variances = divide_or_zero(pooled_increments, observed) * _compute_tie_correction(
        events, _sum_groups(observed) * prior_survival
    )
    competing_variances = divide_or_zero(
        table.competing_events, np.square(observed)
    ) * _compute_tie_correction(table.competing_events, table.at_risk)
    variance = np.zeros((score.size, score.size))
    for group, indicator in enumerate(np.eye(score.size)):
        # The derivatives of the scores by this group's incidence: immediately, and through later risk sets.
        immediate = observed[:, [group]] * (indicator - fractions)
        later = (accumulated := (immediate * pooled_hazard).cumsum(axis=0))[-1] - accumulated
        by_competing_event = survival_ratios[:, [group]] * later
        by_event = immediate + later - by_competing_event
        variance += (by_event.T * event_variances[:, group]) @ by_event
        variance += (by_competing_event.T * competing_variances[:, group]) @ by_competing_event
    return score, variance
