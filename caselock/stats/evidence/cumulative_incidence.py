"""The Aalen-Johansen estimate of cumulative incidence, in the presence of a competing event."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from caselock.schemas.evidence.survival import CumulativeIncidence, IncidenceGroup, IncidenceLandmark
from caselock.stats.evidence.follow_up import FollowUp, RiskTable, divide_or_zero, shift_down
from caselock.stats.evidence.group_tests import run_gray_test
from caselock.stats.evidence.kaplan_meier import Grouping, StepEstimate


def estimate_incidence(table: RiskTable) -> StepEstimate:
    """Return the cumulative incidence of the event in the one-column `table`.

    The variance is the delta method's (Marubini and Valsecchi 1995), which is Greenwood's if no event
    competes. Its double sum is expanded into cumulative sums.
    """
    survival, incidence = table.compute_survival(), table.compute_incidence()
    prior_survival, hazard = shift_down(survival, 1), table.compute_hazard(table.events)
    all_events = table.events + table.competing_events
    greenwood = divide_or_zero(all_events, table.at_risk * (table.at_risk - all_events))
    covariance = table.compute_hazard(prior_survival * hazard)
    constant = covariance * prior_survival * (1 - hazard) + incidence * (
        2 * covariance + incidence * greenwood
    )
    variance = (
        constant.cumsum(axis=0)
        - 2 * incidence * (covariance + incidence * greenwood).cumsum(axis=0)
        + np.square(incidence) * greenwood.cumsum(axis=0)
    )
    return StepEstimate(table.time, incidence[:, 0], variance[:, 0].clip(0), not survival[-1, 0])


def fit_cumulative_incidence(
    follow_up: FollowUp, grouping: Grouping, landmarks: Sequence[float] = (), ticks: Sequence[float] = ()
) -> CumulativeIncidence:
    """Estimate the incidence of both types of event in each group, and compare the groups by Gray's test.

    The parameters are as in `fit_kaplan_meier`. `follow_up` must have its `competing` flags.
    """
    known, group = grouping.select_known(follow_up)
    assert known.competing is not None
    return CumulativeIncidence(
        by=grouping.by,
        groups=[
            _fit_group(name, patients, landmarks, ticks)
            for name, patients in grouping.split_patients(follow_up).items()
        ],
        gray_test=run_gray_test(known, group),
        competing_gray_test=run_gray_test(
            replace(known, event=known.competing, competing=known.event), group
        ),
    )


def _fit_group(
    name: str, follow_up: FollowUp, landmarks: Sequence[float], ticks: Sequence[float]
) -> IncidenceGroup:
    table = RiskTable.from_follow_up(follow_up)
    incidence = estimate_incidence(table)
    competing = estimate_incidence(
        replace(table, events=table.competing_events, competing_events=table.events)
    )
    censored_survival = StepEstimate.from_kaplan_meier(follow_up)
    return IncidenceGroup(
        name=name,
        cases=follow_up.time.size,
        events=follow_up.event.sum(),
        competing_events=table.competing_events.sum(),
        landmarks=[
            IncidenceLandmark(
                time=time,
                at_risk=follow_up.count_at_risk(time),
                cumulative_incidence=incidence.estimate_at(time),
                competing_incidence=competing.estimate_at(time),
                one_minus_kaplan_meier=None if survival is None else 1 - survival,
            )
            for time in landmarks
            for survival in [censored_survival.estimate_at(time).estimate]
        ],
        at_risk=[follow_up.count_at_risk(time) for time in ticks],
        curve=incidence.sample_curve("incidence"),
        competing_curve=competing.sample_curve("incidence"),
    )
