"""The comparisons that the data cannot make, and the patients that they would take, for a report."""

import math
from collections.abc import Iterator, Sequence

from caselock.reports.formats import format_count, format_percent, format_target, join_with_and
from caselock.reports.page import Cell, Part, Table
from caselock.schemas.policy import POWER, Outcome, PlanComparison
from caselock.schemas.therapy import Advice, BoardAdvice, PlanAdvice

_MAX_SENTENCES = 4
METHOD = (
    "Each group's most frequent plan is compared with every other eligible plan. A comparison lacks overlap "
    "if both plans have support for fewer than half of the group. The numbers of patients give a two-sided "
    f"5% test {format_target(POWER)} power, with the outcome's variance after adjustment, and also meet the "
    "rule for support. They are estimates, and half the difference takes four times as many."
)


def describe_comparisons(comparisons: Sequence[PlanComparison], outcome: Outcome) -> Iterator[str]:
    """Yield a sentence for each of the first `comparisons`, starting with those that lack overlap."""
    for comparison in sorted(comparisons, key=lambda entry: not entry.lacks_overlap)[:_MAX_SENTENCES]:
        group = f" ({comparison.group})" if comparison.group else ""
        finding = "lacks overlap" if comparison.lacks_overlap else "has overlap"
        trial = f"about {_format_rounded(comparison.trial_patients_needed)} randomised equally"
        size = (
            f"{trial}. Under the present practice {comparison.other_plan} is too rare for any number to do"
            if comparison.patients_needed is None
            else f"about {_format_rounded(comparison.patients_needed)} such patients under the present "
            f"practice, or {trial}"
        )
        yield (
            f"{comparison.usual_plan} against {comparison.other_plan}{group} {finding}: of "
            f"{format_count(comparison.patients, 'patient')}, {comparison.usual_recipients:,} and "
            f"{comparison.other_recipients:,} received them. Showing a difference of "
            f"{_format_effect(comparison.effect, outcome)} would take {size}."
        )


def build_comparison_parts(comparisons: Sequence[PlanComparison], outcome: Outcome) -> list[Part]:
    """Return the table of `comparisons` with its caption, or nothing if there is none."""
    if not comparisons:
        return []
    rows: list[list[Cell]] = [
        [
            (f"{entry.usual_plan} against {entry.other_plan}", entry.group or "all patients"),
            (f"{entry.usual_recipients:,} and {entry.other_recipients:,}", f"of {entry.patients:,}"),
            (format_percent(entry.overlap_share), "lacks overlap" if entry.lacks_overlap else ""),
            "too rare" if entry.patients_needed is None else _format_rounded(entry.patients_needed),
            _format_rounded(entry.trial_patients_needed),
        ]
        for entry in comparisons
    ]
    head = ["Comparison", "Received", "Both have support", "Needed, present practice", "Needed, randomised"]
    effect = _format_effect(comparisons[0].effect, outcome)
    return [
        f"The patients of each group that it would take to show a difference of {effect}.",
        Table(head, rows),
    ]


def describe_missing_evidence(page: BoardAdvice) -> Iterator[str]:
    """Yield what it would take to choose a plan for the patient of `page`, if no comparison decided."""
    if not (advice := page.advice) or advice.basis == "preferred":
        return
    if advice.similar_patients < page.settings.min_similar:
        yield (
            f"Every comparison lacks overlap: the training cohort has "
            f"{format_count(advice.similar_patients, 'similar patient')}, and each plan would take "
            f"{page.settings.min_similar:,} who received it."
        )
        return
    for plan in advice.plans:
        if plan.excluded == "unsupported":
            yield _describe_unsupported_plan(page, advice, plan)
    lead = advice.lead
    if advice.basis != "no_clear_preference" or not lead or lead.estimate is None or lead.upper is None:
        return
    names = join_with_and([plan.plan for plan in advice.plans if not plan.excluded])
    if lead.estimate < page.settings.required_benefit:
        yield f"{names} have overlap, but are predicted too close for more patients to be likely to help."
        return
    from scipy.special import ndtri, stdtrit

    # The lead's interval is a t interval with one degree of freedom for each pair of refits.
    t = float(stdtrit(page.settings.refits // 2, 0.975))
    standard_error = (lead.upper - lead.estimate) / t
    factor = (standard_error * (t + float(ndtri(POWER))) / lead.estimate) ** 2
    if factor > 1:
        yield (
            f"{names} have overlap. If the lead is real, confirming it would take roughly "
            f"{_format_rounded(factor * page.training_patients)} training patients, instead of "
            f"{page.training_patients:,}."
        )


def _describe_unsupported_plan(page: BoardAdvice, advice: Advice, plan: PlanAdvice) -> str:
    settings = page.settings
    subject = f"{advice.leading} against {plan.plan}" if advice.leading else plan.plan
    finding = (
        f"{subject} lacks overlap: {plan.similar_recipients:,} of "
        f"{format_count(advice.similar_patients, 'similar patient')} received {plan.plan}"
    )
    if (shortfall := settings.min_similar - plan.similar_recipients) <= 0:
        return (
            f"{finding}, but under {format_target(settings.min_propensity)} of those with these features do. "
            "More patients under the same practice would not change that."
        )
    remedy = f"It would take at least {shortfall:,} more"
    fraction = plan.similar_recipients / max(advice.similar_patients, 1)
    if min(fraction, plan.propensity) < settings.min_propensity:
        return f"{finding}. {remedy}, and it is given too rarely for the present practice to supply them."
    similar_count = _format_rounded(settings.min_similar / fraction)
    return f"{finding}. {remedy}, which at that rate means about {similar_count} similar patients."


def _format_effect(effect: float, outcome: Outcome) -> str:
    return f"{100 * effect:g} points of pCR" if outcome == "pcr" else f"{effect:g} RCB"


def _format_rounded(count: float) -> str:
    """Round up to two significant digits, because the count is an estimate."""
    step = 10 ** max(math.floor(math.log10(max(count, 1))) - 1, 0)
    return f"{math.ceil(count / step - 1e-9) * step:,}"
