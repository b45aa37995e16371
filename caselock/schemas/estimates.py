"""A quantity with its uncertainty."""

from caselock.schemas.frozen import Frozen


class Estimate(Frozen):
    """A point estimate with its interval. A value that cannot be computed is None, and `note` says why."""

    estimate: float | None
    lower: float | None = None
    upper: float | None = None
    se: float | None = None
    df: float | None = None
    """The degrees of freedom of a t interval, or None for any other interval."""
    p_value: float | None = None
    """Two-sided."""
    note: str | None = None
