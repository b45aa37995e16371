"""The choice of axis ticks at whole years or months."""

import math
import re

from caselock.schemas.evidence.survival import TimeAxis

_DAYS_BY_UNIT = {"days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}
_UNIT_PATTERN = re.compile(
    r"(?i)(?<![a-z])(?:(days?|d)|(weeks?|wks?)|(months?|mos?|mths?)|(years?|yrs?|y))(?![a-z])"
)
_MAX_INTERVALS = 7
_MIN_UNITS_ON_AXIS = 3
_PLAUSIBLE_MONTHS, _PLAUSIBLE_DAYS = (36, 600), (600, 40_000)
"""Ranges of the longest follow-up. 600 months are 50 years."""


def find_time_unit(text: str) -> str | None:
    """Return the unit that `text` names, such as "months" for the header "OS_MONTHS", or None."""
    indices = {match.lastindex for match in _UNIT_PATTERN.finditer(text)}
    return list(_DAYS_BY_UNIT)[(indices.pop() or 0) - 1] if len(indices) == 1 else None


def guess_time_unit(max_time: float) -> str | None:
    """Return "days" if `max_time` is too long for a follow-up in months or years, and otherwise None."""
    return "days" if _PLAUSIBLE_DAYS[0] < max_time <= _PLAUSIBLE_DAYS[1] else None


def choose_time_axis(max_time: float, time_unit: str | None) -> TimeAxis:
    """Return up to seven ticks from 0 to `max_time`, at whole years or else whole months of `time_unit`.

    Without a known unit the ticks are round numbers, or multiples of 12 if the times may be months.
    """
    axis_unit, unit_length, steps = time_unit, 1.0, list[float]()
    if unit := find_time_unit(time_unit or ""):
        for name, multiples in (("months", [1.0, 2, 3, 6]), ("years", [1.0, 2, 5, 10])):
            if max_time >= _MIN_UNITS_ON_AXIS * (length := _DAYS_BY_UNIT[name] / _DAYS_BY_UNIT[unit]):
                axis_unit, unit_length, steps = name, length, multiples
    elif not time_unit and _PLAUSIBLE_MONTHS[0] <= max_time <= _PLAUSIBLE_MONTHS[1]:
        steps = [12.0, 24.0, 60.0, 120.0]
    span = max_time / unit_length
    power = 10.0 ** math.floor(math.log10(max(span / 6, 1e-300)))
    steps += [power * multiple for multiple in (1, 2, 5, 10)]
    step = next(step for step in steps if span / step < _MAX_INTERVALS)
    ticks = [float(f"{step * index * unit_length:.15g}") for index in range(int(span / step + 1e-9) + 1)]
    return TimeAxis(unit=axis_unit, unit_length=unit_length, ticks=ticks)
