"""A forest plot's scale. The plot is a table, since no plotting library wraps and paginates rows."""

import math
from functools import cached_property

from matplotlib.ticker import LogLocator, MaxNLocator

from caselock.reports.formats import format_aligned
from caselock.reports.page import Forest


class ForestScale:
    """The horizontal axis of a forest plot, which spans all its intervals and reference lines."""

    def __init__(self, forest: Forest) -> None:
        self._ratio = forest.ratio
        values = [v for _, value in forest.rows if value for v in (value.lower, value.estimate, value.upper)]
        coordinates = (
            self._transform_value(v) for v in (*values, forest.reference, forest.margin) if v is not None
        )
        finite = [value for value in coordinates if math.isfinite(value)] or [0, 1]
        margin = max(0.025 * (max(finite) - min(finite)), 1e-4) if min(finite) < max(finite) else 0.05
        self._low, self._high = min(finite) - margin, max(finite) + margin

    def format_position(self, value: float) -> str:
        """Return the position of `value` as a percentage of the column's width."""
        return f"{min(max((self._transform_value(value) - self._low) / (self._high - self._low), 0), 1):.2%}"

    @cached_property
    def ticks(self) -> list[tuple[float, str]]:
        """The value and label of each tick."""
        low, high = self._low, self._high
        if self._ratio:
            low, high = 10.0 ** max(low, -99), 10.0 ** min(high, 99)
        if self._ratio and high > 5 * low:
            powers = LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,), numticks=5)
            return [(tick, f"{tick:,g}") for tick in powers.tick_values(low, high) if low <= tick <= high]
        steps = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high)
        visible_ticks = [tick for tick in steps if low <= tick <= high]
        return list(zip(visible_ticks, format_aligned(visible_ticks, max(-low, high)), strict=True))

    def _transform_value(self, value: float) -> float:
        if not self._ratio:
            return value
        return math.log10(value) if value > 0 else -math.inf
