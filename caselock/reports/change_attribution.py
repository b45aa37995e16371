"""Why the figures changed, in sentences and as a page."""

from collections.abc import Iterator
from typing import get_args

from caselock.reports.formats import format_count, format_percent
from caselock.reports.frame import render_template
from caselock.reports.monitoring import build_timeline
from caselock.reports.names import EVIDENCE, VERDICTS, ZONES
from caselock.schemas.change_attribution import (
    Cause,
    ChangeAttribution,
    EndpointAttribution,
    Figures,
    LockAttribution,
)
from caselock.schemas.monitoring import Evidence

CAUSES: dict[Cause, tuple[str, str]] = {
    "amended_outcomes": ("amended outcome", "amended outcomes"),
    "outcomes_in_doubt": ("outcome put in doubt", "outcomes put in doubt"),
    "late_outcomes": ("late outcome", "late outcomes"),
    "decided_again": ("case decided again", "cases decided again"),
    "withdrawals": ("withdrawn case", "withdrawn cases"),
    "new_cases": ("new case", "new cases"),
}
_RATES = {
    "npv": "NPV",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "coverage": "Coverage",
}


def render_attribution(report: ChangeAttribution) -> str:
    """Return `report` as a self-contained HTML page."""
    helpers = {
        "headline": build_headline,
        "sentences": describe_steps,
        "stages": list_stages,
        "columns": list_rate_columns,
    }
    timeline = build_timeline(report.changes)
    return render_template("movement.html", report.time_zone, report=report, timeline=timeline, **helpers)


def build_headline(endpoint: EndpointAttribution) -> str:
    """Return how the number of missed positives of `endpoint` changed."""
    before, after = endpoint.missed_before, endpoint.missed_positives
    if not any(lock.steps for lock in endpoint.locks):
        return "No figure has changed."
    if before == after:
        return f"Missed positives stayed at {after:,}."
    return f"Missed positives went from {before:,} to {after:,}."


def describe_steps(report: ChangeAttribution, endpoint: EndpointAttribution) -> Iterator[str]:
    """Yield a sentence for each change of `endpoint` in `report`: its verdict, suspensions and groups of
    cases.
    """
    if endpoint.verdict_before not in (None, endpoint.verdict):
        before, after = (VERDICTS[verdict].lower() for verdict in (endpoint.verdict_before, endpoint.verdict))
        yield f"The verdict went from {before} to {after}."
    for change in report.changes:
        if change.endpoint == endpoint.endpoint and change.kind in ("suspend", "resume"):
            scope = f" for {change.scope}" if change.scope.values else ""
            action = "suspended" if change.kind == "suspend" else "resumed"
            yield f"{ZONES.get(change.value, 'The endpoint')} was {action}{scope}."
    for lock in endpoint.locks:
        name, previous = f"lock {lock.lock_id[:12]}", lock.before
        if previous is None:
            yield f"New since: {name}, with {format_count(lock.after.cases, 'case')} and figures of its own."
            continue
        for step in lock.steps:
            under = f", under {name}" if endpoint.locks[1:] and endpoint.locks[1].before else ""
            yield (
                f"{format_count(step.cases, *CAUSES[step.cause])}{under}: "
                f"{_describe_effect(previous, step.figures)}."
            )
            previous = step.figures


def list_stages(lock: LockAttribution) -> list[tuple[str, Figures]]:
    """Return the title and figures of each row of `lock`'s table."""
    steps = [("+ " + format_count(step.cases, *CAUSES[step.cause]), step.figures) for step in lock.steps]
    return [*([("Then", lock.before)] if lock.before else []), *steps]


def list_rate_columns(lock: LockAttribution) -> dict[Evidence, dict[str, str]]:
    """Return, for each kind of evidence, the titles of the rates that some stage of `lock` has."""
    stage_rates = [figures.rates for _, figures in list_stages(lock)]
    titles = {
        kind: {
            rate: title
            for rate, title in _RATES.items()
            if any(getattr(r.get(kind), rate, None) for r in stage_rates)
        }
        for kind in get_args(Evidence)
    }
    return {kind: rates for kind, rates in titles.items() if rates}


def _describe_effect(before: Figures, after: Figures) -> str:
    effects = []
    if more := after.missed_positives - before.missed_positives:
        effects.append(f"missed positives {more:+,}")
    for kind in before.rates | after.rates:
        for rate in ("npv", "ppv"):
            shares = (getattr(figures.rates.get(kind), rate, None) for figures in (before, after))
            then, now = (format_percent(share and share.estimate) for share in shares)
            if then != now:
                effects.append(f"{EVIDENCE[kind].lower()} {rate.upper()} from {then} to {now}")
    return ", ".join(effects) or "no change in missed positives, NPV or PPV"
