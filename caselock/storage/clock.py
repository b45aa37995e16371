"""Detecting events that were recorded under a wrong clock, and estimating their true times.

The stored timestamps are sealed and never change. Corrections are derived from them whenever the ledger is
opened, so they need no manual step and also apply to older ledgers.
"""

from bisect import bisect_right
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

TOLERANCE = timedelta(minutes=2)
"""A backward step up to this size is ordinary clock adjustment."""
_TOLERANCE_US = TOLERANCE // timedelta(microseconds=1)


@dataclass(frozen=True)
class Reading:
    """The clocks at one event: microseconds since the Unix epoch, and the result of `read_uptime`."""

    wall_us: int
    uptime: str | None = None


@dataclass(frozen=True)
class Correction:
    """The estimated time of an event and its latest possible time, in microseconds since the epoch."""

    estimate_us: int
    latest_us: int


@dataclass(frozen=True)
class Timeline:
    """What the clock readings show.

    Attributes:
        corrections: By index of the reading, for each one that is not trusted.
        last_step: The index of the last reading at which the clock was behind an earlier one.
        step_us: How far behind it was.
    """

    corrections: dict[int, Correction] = field(default_factory=dict)
    last_step: int | None = None
    step_us: int = 0


def read_uptime() -> str | None:
    """Return "BOOT_ID SECONDS" on Linux. Setting the wall clock does not affect it."""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id} {Path('/proc/uptime').read_text().split()[0]}"
    return None


def measure_elapsed_us(earlier: Reading, later: Reading) -> int | None:
    """Return the uptime between two readings, or None unless both are from the same boot of one machine."""
    if not (earlier.uptime and later.uptime):
        return None
    with suppress(ValueError):
        (first_boot, first_s), (second_boot, second_s) = earlier.uptime.split(), later.uptime.split()
        if first_boot == second_boot:
            return round((float(second_s) - float(first_s)) * 1e6)
    return None


def build_timeline(readings: list[Reading], confirmed: Collection[int] = ()) -> Timeline:
    """Decide which readings to trust, and give the others times that keep the sequence increasing.

    When the clock steps back, either the readings ahead of it were fast or it is now slow. They are taken
    as fast if they form an isolated group, further ahead of the clock than the group is long. That choice
    is reversed if the clock later jumps forward to rejoin them.

    Args:
        readings: One for each event in order, then one for the present.
        confirmed: Indices of readings that a person has confirmed as correct.
    """
    times = [reading.wall_us for reading in readings]
    trusted: list[int] = []
    distrusted_as_fast: list[int] = []
    last_step, step_us, fast_by_us = None, 0, 0
    for index, time_us in enumerate(times):
        if distrusted_as_fast and index not in confirmed:
            group_end_us = times[distrusted_as_fast[-1]]
            jumped = group_end_us - times[trusted[-1]] > fast_by_us / 2
            if jumped and -_TOLERANCE_US <= time_us - group_end_us < fast_by_us / 2:
                trusted = [earlier for earlier in trusted if earlier < distrusted_as_fast[0]]
                trusted += distrusted_as_fast
                distrusted_as_fast = []
        if trusted and time_us < times[trusted[-1]] - _TOLERANCE_US:
            last_step, step_us = index, times[trusted[-1]] - time_us
            split = bisect_right(trusted, time_us + _TOLERANCE_US, key=times.__getitem__)
            group_start_us, group_end_us = times[trusted[split]], times[trusted[-1]]
            is_isolated = split > 0 and group_start_us - time_us > group_end_us - group_start_us
            if not (is_isolated or index in confirmed):
                continue
            trusted, distrusted_as_fast, fast_by_us = trusted[:split], trusted[split:], step_us
        if index in confirmed:
            distrusted_as_fast = []
        trusted.append(index)
    return Timeline(_estimate_times(readings, trusted), last_step, step_us)


def _estimate_times(readings: list[Reading], trusted: list[int]) -> dict[int, Correction]:
    """Use the uptime since a trusted neighbour where it is known, and otherwise the previous time."""
    corrections = {}
    previous_us = 0
    for before, after in pairwise([-1, *trusted, len(readings)]):
        neighbours = [readings[index] for index in (after, before) if 0 <= index < len(readings)]
        for index in range(before + 1, after):
            estimates = [
                neighbour.wall_us + elapsed_us
                for neighbour in neighbours
                if (elapsed_us := measure_elapsed_us(neighbour, readings[index])) is not None
            ]
            limit_us = readings[after].wall_us - (after - index) if after < len(readings) else None
            if limit_us and 0 < previous_us < readings[index].wall_us <= limit_us:
                previous_us = readings[index].wall_us  # correct, between two episodes of a fast clock
                continue
            # The neighbours disagree if the uptime stood still, as in a paused virtual machine.
            estimate_us = min(estimates, default=previous_us or limit_us or 0)
            previous_us = max(previous_us + 1, min(estimate_us, limit_us or estimate_us))
            latest_us = max(previous_us, *estimates or [limit_us or 0])
            corrections[index] = Correction(previous_us, latest_us)
        if after < len(readings):
            previous_us = max(previous_us + 1, readings[after].wall_us)
            if previous_us != readings[after].wall_us:
                corrections[after] = Correction(previous_us, previous_us)
    return corrections
