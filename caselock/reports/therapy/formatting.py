"""Formatting of outcomes and their differences, in the units of each outcome."""

from caselock.reports.formats import format_fixed, format_percent
from caselock.reports.page import Cell
from caselock.schemas.estimates import Estimate
from caselock.schemas.policy import Outcome

MEASURES: dict[Outcome, str] = {"pcr": "pCR rate", "rcb": "mean RCB score"}
GROUPS = {
    "following": "Followed",
    "not_following": "Did not follow",
    "no_recommendation": "No recommendation",
}


def format_level(value: float | None, outcome: Outcome) -> str:
    """Format `value` as a percentage for pCR, or with two decimals for RCB."""
    return format_percent(value) if outcome == "pcr" else format_fixed(value, 2)


def format_change(value: float | None, outcome: Outcome) -> str:
    """Format `value` with its sign. A change in the pCR rate is in percentage points."""
    if value is None:
        return "n/a"
    return "+" * (value > 1e-9) + (
        format_fixed(100 * value, 1) if outcome == "pcr" else format_fixed(value, 2)
    )


def format_limits(value: Estimate, outcome: Outcome, difference: bool = False) -> str:
    """Format the interval of `value`, signed if it is a `difference`. Without one, return an empty string."""
    formatter = format_change if difference else format_level
    return (
        ""
        if value.lower is None
        else f"{formatter(value.lower, outcome)} to {formatter(value.upper, outcome)}"
    )


def format_estimate(value: Estimate, outcome: Outcome, difference: bool = False) -> str:
    """Format `value` with its interval, such as "+3.1 points (95% CI -2.0 to +8.2)" for a `difference`."""
    point = (format_change if difference else format_level)(value.estimate, outcome)
    unit = " points" if difference and outcome == "pcr" and value.estimate is not None else ""
    return (
        point
        + unit
        + (f" (95% CI {interval})" if (interval := format_limits(value, outcome, difference)) else "")
    )


def format_cell(value: Estimate, outcome: Outcome, difference: bool = False) -> Cell:
    """Return a table cell with `value` above its interval, signed if it is a `difference`."""
    point, interval = (
        (format_change if difference else format_level)(value.estimate, outcome),
        format_limits(value, outcome, difference),
    )
    return (point, interval) if interval else point


def convert_to_points(value: Estimate) -> Estimate:
    """Return the rate or difference of rates `value` in percentage points."""
    point, lower, upper = (number and 100 * number for number in (value.estimate, value.lower, value.upper))
    return Estimate(estimate=point, lower=lower, upper=upper)


def format_patient_count(count: float) -> str:
    """Format `count`, which may be fractional because it is a mean over runs."""
    return f"{count:,.1f}".removesuffix(".0")


def describe_gain(gain: Estimate, outcome: Outcome) -> str:
    """Return a clause on `gain`, the change in `outcome` from following the recommendations."""
    if gain.lower is None or gain.upper is None:
        return "the data cannot say what following its advice would do"
    finding = ", so no benefit is shown" if (gain.lower <= 0 if outcome == "pcr" else gain.upper >= 0) else ""
    change = format_estimate(gain, outcome, True)
    return f"following its advice changes the {MEASURES[outcome]} by {change}{finding}"
