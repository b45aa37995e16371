"""Sums over the risk sets of a partial likelihood, in linear time."""

import numpy as np

from caselock.stats.arrays import Floats
from caselock.stats.evidence.follow_up import FollowUp


class RiskSets:
    """The weight of each patient of one stratum in the risk set of each event, as a linear operator.

    Args:
        follow_up: The stratum's patients, sorted by time, with events first among ties.
        efron: Handle tied events by Efron's method, and otherwise by Breslow's.
        observation_weights: For Fine and Gray's model, a multiple of the probability of being under
            observation just before each patient's time. A patient then stays at risk after a competing
            event, weighted by the ratio of that probability to its value at their own time.
    """

    def __init__(
        self, follow_up: FollowUp, efron: bool = True, observation_weights: Floats | None = None
    ) -> None:
        self.event_indices = np.flatnonzero(follow_up.event)
        event_times = follow_up.time[self.event_indices]
        _, self._tie_starts, self._tie_indices, tie_sizes = np.unique(
            event_times, return_index=True, return_inverse=True, return_counts=True
        )
        self._risk_set_starts = self.event_indices[self._tie_starts][self._tie_indices]
        self._events_by_exit = np.searchsorted(event_times, follow_up.time, "right")
        # Efron: of d tied events, the k-th sees a risk set without k/d of each of them.
        tie_ranks = np.arange(event_times.size) - self._tie_starts[self._tie_indices]
        self._tie_fractions = tie_ranks / tie_sizes[self._tie_indices] if efron and tie_ranks.any() else None
        self._entries = self._retention = None
        if follow_up.entry is not None:
            order = np.argsort(follow_up.entry)
            self._entries = (
                order,
                np.searchsorted(follow_up.entry[order], event_times),
                np.searchsorted(event_times, follow_up.entry, "right"),
            )
        if observation_weights is not None and follow_up.competing is not None:
            self._retention = (
                follow_up.competing / observation_weights,
                observation_weights[self.event_indices],
            )

    def sum_over_patients(self, values: Floats) -> Floats:
        """Return the weighted sum of `values` in each event's risk set. The last axis indexes patients."""
        sums = sum_suffixes(values)[..., self._risk_set_starts]
        if self._entries:
            order, entered_counts, _ = self._entries
            sums -= sum_suffixes(values[..., order])[..., entered_counts]
        if self._retention:
            inverse_weights, event_weights = self._retention
            sums += event_weights * sum_prefixes(values * inverse_weights)[..., self._risk_set_starts]
        if self._tie_fractions is not None:
            sums -= self._tie_fractions * self._sum_over_ties(values[..., self.event_indices])
        return sums

    def sum_over_events(self, values: Floats) -> Floats:
        """Return the weighted sum of `values` over each patient's risk sets. The last axis indexes events."""
        cumulative = sum_prefixes(values)
        sums = cumulative[..., self._events_by_exit]
        if self._entries:
            sums -= cumulative[..., self._entries[2]]
        if self._retention:
            inverse_weights, event_weights = self._retention
            sums += inverse_weights * sum_suffixes(values * event_weights)[..., self._events_by_exit]
        if self._tie_fractions is not None:
            sums[..., self.event_indices] -= self._sum_over_ties(values * self._tie_fractions)
        return sums

    def _sum_over_ties(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self._tie_starts, axis=-1)[..., self._tie_indices]


def sum_prefixes(values: Floats) -> Floats:
    """Return the sum of `values[..., :index]` for each index from 0 to the length of the last axis."""
    return np.cumulative_sum(values, axis=-1, include_initial=True)


def sum_suffixes(values: Floats) -> Floats:
    """Return the sum of `values[..., index:]` for each index from 0 to the length of the last axis."""
    return sum_prefixes(values[..., ::-1])[..., ::-1]
