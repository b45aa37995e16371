"""Patients' follow-up, and the numbers at risk and of events that it gives at each time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.stats.arrays import Flags, Floats, Ints, as_flags


@dataclass(frozen=True)
class FollowUp:
    """Each patient's time, event indicator and stratum index."""

    time: Floats
    event: Flags
    strata: Ints
    entry: Floats | None = None
    """With delayed entry, a patient is at risk after `entry`, up to and including `time`."""
    competing: Flags | None = None
    """Whether follow-up ended in a competing event. It is never true together with `event`."""

    @property
    def is_censored(self) -> Flags:
        """Whether follow-up ended without an event of either type."""
        return ~self.event if self.competing is None else ~(self.event | self.competing)

    def select_patients(self, rows: Flags | Ints) -> Self:
        """Return the follow-up of the patients that the mask or indices `rows` select."""
        return type(self)(
            self.time[rows],
            self.event[rows],
            self.strata[rows],
            None if self.entry is None else self.entry[rows],
            None if self.competing is None else self.competing[rows],
        )

    def replace_event(self, event: Flags) -> Self:
        """Return this follow-up with `event` as its only type of event."""
        return replace(self, event=event, competing=None)

    def iterate_strata(self) -> Iterator[Ints]:
        """Yield the row indices of each stratum that has an event: by time, with events first among ties."""
        order = np.lexsort((~self.event, self.time, self.strata))
        for rows in np.split(order, np.flatnonzero(np.diff(self.strata[order])) + 1):
            if self.event[rows].any():
                yield rows

    def count_at_risk(self, time: float) -> int:
        """Return the number of patients at risk at `time`. At time 0, it includes those who enter then."""
        has_entered = True if self.entry is None else (self.entry < time) | (self.entry == 0)
        return int(((self.time >= time) & has_entered).sum())


@dataclass(frozen=True)
class RiskTable:
    """Counts with a row for time 0 and for each distinct time, and a column for each group."""

    time: Floats
    at_risk: Floats
    events: Floats
    competing_events: Floats

    @classmethod
    def from_follow_up(cls, follow_up: FollowUp, group: Ints | None = None, group_count: int = 1) -> Self:
        """Tabulate `follow_up`, regardless of its strata. `group` holds each patient's column index."""
        times, time_indices = np.unique(np.r_[0.0, follow_up.time], return_inverse=True)
        columns = 0 if group is None else group

        def count_patients(rows: Ints, weights: Flags | None = None) -> Floats:
            counts = np.bincount(rows * group_count + columns, weights, times.size * group_count)
            return counts.reshape(times.size, group_count).astype(np.float64)

        exits = count_patients(time_indices[1:])
        if follow_up.entry is not None:
            exits -= count_patients(np.searchsorted(times, follow_up.entry, "right") - 1)
        competing = (
            np.zeros(follow_up.time.size, np.bool_) if follow_up.competing is None else follow_up.competing
        )
        return cls(
            times,
            exits[::-1].cumsum(axis=0)[::-1],
            count_patients(time_indices[1:], follow_up.event),
            count_patients(time_indices[1:], competing),
        )

    def compute_hazard(self, counts: Floats) -> Floats:
        """Return `counts` divided by the numbers at risk, or 0 where nobody is at risk."""
        return divide_or_zero(counts, self.at_risk)

    def compute_survival(self) -> Floats:
        """Return the Kaplan-Meier probability of having had no event of either type, after each time."""
        return (1 - self.compute_hazard(self.events + self.competing_events)).cumprod(axis=0)

    def compute_incidence(self) -> Floats:
        """Return the Aalen-Johansen cumulative incidence of the event, after each time."""
        increments = shift_down(self.compute_survival(), 1) * self.compute_hazard(self.events)
        return increments.cumsum(axis=0).clip(max=1)


def divide_or_zero(numerator: Floats | float, denominator: Floats) -> Floats:
    """Return the quotient where `denominator` is positive, and otherwise 0."""
    quotient: Floats = np.where(denominator > 0, numerator, 0) / np.where(denominator > 0, denominator, 1)
    return quotient


def shift_down(values: Floats, initial: float) -> Floats:
    """Return the left limits of a step function: `initial`, then each row of `values` except the last."""
    return np.concatenate([np.full_like(values[:1], initial), values[:-1]])


def validate_follow_up(time: ArrayLike, event: ArrayLike, size: int) -> tuple[Floats, Flags]:
    """Return `time` as floats and `event` as booleans.

    Raises:
        CaselockError: Their length is not `size`, a time is negative, or an event is not 0 or 1.
    """
    times = np.asarray(time, dtype=np.float64)
    if times.shape != (size,) or not (np.isfinite(times) & (times >= 0)).all():
        raise CaselockError(f"time must hold one finite number, not below 0, for each of {size:,} patients.")
    return times, as_flags(event, size, "event")


def validate_entry(entry: ArrayLike | None, times: Floats) -> Floats | None:
    """Return `entry` as floats, or None if it is None.

    Raises:
        CaselockError: An entry time is negative, or is not before the patient's value in `times`.
    """
    if entry is None:
        return None
    entries = np.asarray(entry, dtype=np.float64)
    if entries.shape != times.shape or not ((entries >= 0) & (entries < times)).all():
        raise CaselockError(
            f"entry must hold one number, from 0 to below time, for each of {times.size:,} patients.\n"
            "Measure entry and time from the same origin."
        )
    return entries
