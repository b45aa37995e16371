"""Kaplan-Meier curves, with Greenwood's intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.survival import KaplanMeier, Landmark, SurvivalCurve, SurvivalGroup
from caselock.stats.arrays import Floats, Ints
from caselock.stats.evidence.curves import downsample_curve
from caselock.stats.evidence.follow_up import FollowUp, RiskTable, divide_or_zero
from caselock.stats.evidence.group_tests import run_log_rank_test
from caselock.stats.normal import compute_two_sided_z


@dataclass(frozen=True)
class Grouping:
    """The groups of the variable `by`: their `names`, and each patient's index into them, or -1."""

    by: str
    names: Sequence[str]
    indices: Ints

    def split_patients(self, follow_up: FollowUp) -> dict[str, FollowUp]:
        """Return the follow-up of each non-empty group, by name."""
        present = np.unique(self.indices[self.indices >= 0])
        return {self.names[index]: follow_up.select_patients(self.indices == index) for index in present}

    def select_known(self, follow_up: FollowUp) -> tuple[FollowUp, Ints]:
        """Return the follow-up and the group indices of the patients who have a group."""
        return follow_up.select_patients(self.indices >= 0), self.indices[self.indices >= 0]


@dataclass(frozen=True)
class StepEstimate:
    """A probability as a step function of time, with its variance."""

    time: Floats
    probability: Floats
    variance: Floats
    is_complete: bool
    """Whether every patient has had an event by the last time, so that the estimate holds after it."""

    @classmethod
    def from_kaplan_meier(cls, follow_up: FollowUp) -> Self:
        """Estimate the probability of survival without the event of `follow_up`. All else is censoring."""
        table = RiskTable.from_follow_up(follow_up.replace_event(follow_up.event))
        survival = table.compute_survival()
        terms = divide_or_zero(table.events, table.at_risk * (table.at_risk - table.events))
        return cls(
            table.time, survival[:, 0], (survival**2 * terms.cumsum(axis=0))[:, 0], not survival[-1, 0]
        )

    def compute_limits(self, indices: Ints) -> tuple[Floats, Floats]:
        """Return the 95% limits at `indices`, on the log-log scale."""
        probability = self.probability[indices]
        denominator = -probability * np.log(np.where(probability > 0, probability, 1))
        margin = compute_two_sided_z(0.95) * divide_or_zero(np.sqrt(self.variance[indices]), denominator)
        factor = np.exp(margin.clip(max=700))
        return probability**factor, probability ** (1 / factor)

    def estimate_at(self, time: float) -> Estimate:
        """Return the probability at `time` with its interval, or no estimate beyond the follow-up."""
        if time > self.time[-1] and not self.is_complete:
            return Estimate(estimate=None, note="Nobody was followed for this long.")
        index = int(np.searchsorted(self.time, time, "right")) - 1
        if not 0 < (probability := self.probability[index]) < 1:
            return Estimate(estimate=probability)
        [lower], [upper] = self.compute_limits(np.array([index]))
        return Estimate(estimate=probability, lower=lower, upper=upper, se=np.sqrt(self.variance[index]))

    def sample_curve(self, probability_field: str) -> dict[str, list[float]]:
        """Return a few hundred points at most, as the fields of a curve."""
        indices = downsample_curve(np.abs(self.probability - self.probability[0]))
        columns = self.time[indices], self.probability[indices], *self.compute_limits(indices)
        names = "time", probability_field, "lower", "upper"
        return {name: column.tolist() for name, column in zip(names, columns, strict=True)}


def fit_kaplan_meier(
    follow_up: FollowUp, grouping: Grouping, landmarks: Sequence[float] = (), ticks: Sequence[float] = ()
) -> KaplanMeier:
    """Fit a curve for each non-empty group, and compare the groups by the log-rank test.

    Args:
        follow_up: The patients. Their strata apply to the test, and not to the curves.
        grouping: Their groups.
        landmarks: The times at which to tabulate survival.
        ticks: The times at which to count the patients at risk.
    """
    groups = [
        _fit_group(name, patients, landmarks, ticks)
        for name, patients in grouping.split_patients(follow_up).items()
    ]
    return KaplanMeier(
        by=grouping.by, groups=groups, log_rank=run_log_rank_test(*grouping.select_known(follow_up))
    )


def find_median_time(survival: StepEstimate) -> float | None:
    """Return the time at which `survival` reaches 0.5, or None if it stays above."""
    # As in R, a curve that is level at a half has its median midway along that step.
    times, probability = survival.time, survival.probability
    bounds = np.r_[times[probability <= 0.5 + 1e-12][:1], times[probability < 0.5 - 1e-12][:1]]
    return float(bounds.mean()) if bounds.size else None


def _fit_group(
    name: str, follow_up: FollowUp, landmarks: Sequence[float], ticks: Sequence[float]
) -> SurvivalGroup:
    survival = StepEstimate.from_kaplan_meier(follow_up)
    censoring_times = np.unique(follow_up.time[~follow_up.event])
    censoring_indices = np.searchsorted(survival.time, censoring_times[downsample_curve(censoring_times)])
    return SurvivalGroup(
        name=name,
        cases=follow_up.time.size,
        events=follow_up.event.sum(),
        median_survival=find_median_time(survival),
        landmarks=[
            Landmark(time=time, at_risk=follow_up.count_at_risk(time), survival=survival.estimate_at(time))
            for time in landmarks
        ],
        at_risk=[follow_up.count_at_risk(time) for time in ticks],
        curve=SurvivalCurve(**survival.sample_curve("survival")),
        censored=SurvivalCurve(
            time=survival.time[censoring_indices].tolist(),
            survival=survival.probability[censoring_indices].tolist(),
        ),
    )
