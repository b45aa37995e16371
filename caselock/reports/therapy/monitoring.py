"""Sentences for the monitoring report on cases that did and did not follow the advice."""

from collections.abc import Iterator

from caselock.reports.formats import format_count, format_percent
from caselock.schemas.monitoring import Recommendations


def describe_recommendations(summary: Recommendations) -> Iterator[str]:
    """Yield sentences on the counts and outcomes in `summary`."""
    if summary.no_clear_preference:
        yield f"No clear preference: {format_count(summary.no_clear_preference, 'case')}."
    if summary.not_advised:
        yield f"For review without advice: {format_count(summary.not_advised, 'case')}."
    for evidence, comparison in summary.outcomes.items():
        groups = {"followed": comparison.following, "did not follow": comparison.not_following}
        rates = [
            f"{group.patients:,.0f} {name}"
            + (f" (pCR in {format_percent(group.pcr.estimate)})" if group.patients else "")
            for name, group in groups.items()
        ]
        yield f"Of the {evidence} cases with an outcome, {' and '.join(rates)}."
    if summary.outcomes:
        yield "Those groups differ in prognosis too: the policy report estimates the advice's effect."
