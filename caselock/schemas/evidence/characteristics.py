"""The table of cohort characteristics."""

from typing import Literal

from caselock.schemas.frozen import Frozen


class LevelCount(Frozen):
    """The patients with one level of a category. Both values are None in a suppressed cell."""

    level: str
    count: int | None
    fraction: float | None
    """Of the patients whose value is known."""


class VariableSummary(Frozen):
    """One variable in one group. A category has `levels`, and a number has the other statistics."""

    group: str
    known: int
    missing: int
    levels: tuple[LevelCount, ...] = ()
    median: float | None = None
    lower_quartile: float | None = None
    upper_quartile: float | None = None
    mean: float | None = None
    sd: float | None = None


class Characteristic(Frozen):
    """One variable in each group. It has no difference and no test if one of its cells is suppressed."""

    variable: str
    kind: Literal["number", "category"]
    summaries: tuple[VariableSummary, ...]
    """In the order of `Characteristics.groups`."""
    suppressed: bool
    standardised_difference: float | None = None
    """The largest absolute value among the pairs of groups."""
    test: Literal["Kruskal-Wallis", "chi-square", "Fisher", "Fisher, Monte Carlo"] | None = None
    p_value: float | None = None


class GroupSize(Frozen):
    """One column of the table."""

    name: str
    patients: int


class Characteristics(Frozen):
    """The result of `caselock.stats.describe_characteristics`."""

    by: str | None
    groups: tuple[GroupSize, ...]
    """All patients first, then each group if there are several."""
    min_group_size: int
    variables: tuple[Characteristic, ...]
