"""Weighted counts of the comparable and concordant pairs of patients, in O(n log n) time and memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.evidence.follow_up import FollowUp


class ComparablePairs:
    """The pairs of an event and a patient of its stratum who was then at risk and outlived it.

    A pair is concordant if the event has the higher `risk`, and counts half if the two are tied.
    """

    def __init__(self, follow_up: FollowUp, risk: Floats) -> None:
        time, event, strata = follow_up.time, follow_up.event, follow_up.strata
        patients = np.arange(time.size)
        self._patient_count, self._parts = time.size, [(1, _PairSet(time, event, risk, strata, patients))]
        if follow_up.entry is not None:
            # A copy of each patient, censored at entry, adds exactly the pairs that must be subtracted.
            with_copies = _PairSet(
                np.concatenate([time, follow_up.entry]),
                np.concatenate([event, event & False]),
                np.tile(risk, 2),
                np.tile(strata, 2),
                np.tile(patients, 2),
            )
            self._parts = [(2, self._parts[0][1]), (-1, with_copies)]

    def compute_c_index(self, draw_counts: Ints) -> Floats:
        """Return the C-index for each row of `draw_counts`, which has a weight for each patient."""
        counts = np.sum([factor * pairs.sum_weights(draw_counts) for factor, pairs in self._parts], axis=0)
        c_indices: Floats = counts[0] / counts[1]
        return c_indices

    def compute_influence(self) -> Floats:
        """Return the derivative of the C-index by each patient's weight. Its squares sum to the variance."""
        concordant, comparable = np.sum(
            [factor * pairs.count_by_patient(self._patient_count) for factor, pairs in self._parts], axis=0
        )
        total = comparable.sum() / 2
        influence: Floats = (concordant - comparable * concordant.sum() / 2 / total) / total
        return influence


class _PairSet:
    """The pairs of rows without delayed entry. `patients` holds the index of each row's weight."""

    def __init__(self, time: Floats, event: Flags, risk: Floats, strata: Ints, patients: Ints) -> None:
        # In this order a concordant pair is exactly an event followed by a lower rank, whatever the ties.
        order = np.lexsort((risk, ~event, time, strata))
        time, event, risk, strata = time[order], event[order], risk[order], strata[order]
        self._patients = patients[order]
        self._lookup = (
            slice(None) if np.array_equal(self._patients, np.arange(order.size)) else self._patients
        )
        by_risk = np.lexsort((risk, strata))
        self._concordant = list(_iterate_concordant_pairs(by_risk, event))
        self._comparable = _pair_with_survivors(np.arange(time.size), time, event, [strata])
        self._tied = _pair_with_survivors(by_risk, time, event, [strata, risk])

    def sum_weights(self, draw_counts: Ints) -> Floats:
        """Return the concordant and the comparable weight, for each row of `draw_counts`."""
        weights = np.ones((self._patients.size, len(draw_counts) + len(draw_counts) % 2), np.int32)
        weights[:, : len(draw_counts)] = draw_counts.T[self._lookup]
        concordant = sum(pairs.sum_weights(weights) for pairs in self._concordant)
        totals = [concordant + self._tied.sum_weights(weights) / 2, self._comparable.sum_weights(weights)]
        return np.array(totals)[:, : len(draw_counts)]

    def count_by_patient(self, patient_count: int) -> Floats:
        """Return the number of concordant and of comparable pairs that each patient is in."""
        size = self._patients.size
        concordant = sum(pairs.count_by_row(size) for pairs in self._concordant)
        by_row = [concordant + self._tied.count_by_row(size) / 2, self._comparable.count_by_row(size)]
        return np.array([np.bincount(self._patients, counts, patient_count) for counts in by_row])


@dataclass(frozen=True)
class _PairRanges:
    """Pairs each of `events` with the patients `others[start:stop]`, weighted by one cumulative sum."""

    events: Ints
    others: Ints
    start: Ints
    stop: Ints

    @classmethod
    def from_ranges(cls, events: Ints, others: Ints, start: Ints, stop: Ints) -> Self:
        non_empty = start < stop
        return cls(
            events[non_empty], others[: stop[non_empty].max(initial=0)], start[non_empty], stop[non_empty]
        )

    def sum_weights(self, weights: NDArray[np.int32]) -> Ints:
        """Sum the pairs' weights. `weights` has a row for each patient, and an even number of columns."""
        cumulative_weights = np.zeros((self.others.size + 1, weights.shape[1]), np.int32)
        # Each int64 addition sums two int32 columns. No sum exceeds the patient count, so none overflows.
        np.cumsum(
            weights.take(self.others, axis=0).view(np.int64),
            axis=0,
            out=cumulative_weights[1:].view(np.int64),
        )
        paired = cumulative_weights.take(self.stop, axis=0)
        paired -= cumulative_weights.take(self.start, axis=0)
        paired *= weights.take(self.events, axis=0)
        total: Ints = paired.sum(axis=0, dtype=np.int64)
        return total

    def count_by_row(self, row_count: int) -> Floats:
        """Return the number of pairs that each of `row_count` rows is in."""
        starts, stops = (
            np.bincount(ends, minlength=self.others.size + 1) for ends in (self.start, self.stop)
        )
        counts = np.zeros(row_count)
        counts[self.others] = (starts - stops).cumsum()[:-1]
        counts[self.events] += self.stop - self.start
        return counts


def _pair_with_survivors(order: Ints, time: Floats, event: Flags, keys: list[Ints | Floats]) -> _PairRanges:
    """Pair each event with the patients who outlived it and have equal `keys`. `order` sorts by `keys`."""

    def find_run_ends(*columns: NDArray[np.generic]) -> Ints:
        changes = np.any([column[order][1:] != column[order][:-1] for column in columns], axis=0)
        ends = np.flatnonzero(np.r_[changes, True]) + 1
        return np.repeat(ends, np.diff(ends, prepend=0))[event[order]]

    return _PairRanges.from_ranges(
        order[event[order]], order, find_run_ends(*keys, time, event), find_run_ends(*keys)
    )


def _iterate_concordant_pairs(by_rank: Ints, event: Flags) -> Iterator[_PairRanges]:
    """Yield each merge-sort level: events in a block's first half, with lower ranks in its second half."""
    order = by_rank
    for bit in reversed(range((event.size - 1).bit_length())):
        in_second_half = (order >> bit & 1).astype(np.bool_)
        first_half_events = event[order] & ~in_second_half
        before_block = order[first_half_events] >> (bit + 1) << bit
        yield _PairRanges.from_ranges(
            order[first_half_events],
            order[in_second_half],
            before_block,
            in_second_half.cumsum()[first_half_events],
        )
        order = order[np.argsort(order >> bit, kind="stable")]
