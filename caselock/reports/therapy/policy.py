"""The parts of a page on one policy analysis."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from caselock.reports.formats import format_fixed, format_p_clause, format_percent, format_with_interval
from caselock.reports.page import Cell, Forest, Panels, Part, Picture, Table, format_estimate_cell
from caselock.reports.therapy import comparisons
from caselock.reports.therapy.formatting import (
    GROUPS,
    MEASURES,
    convert_to_points,
    format_cell,
    format_change,
    format_estimate,
    format_level,
    format_patient_count,
)
from caselock.schemas.policy import Outcome, Policy, PolicyAnalysis

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PLOTTED_FEATURES, _IMBALANCE_THRESHOLD = 12, 0.25
METHOD = (
    "A policy's value is the mean outcome if every patient had been given its plan. A patient without a "
    "recommendation keeps the care that they had. It is estimated by augmented inverse-probability "
    "weighting, with shrinkage regressions for the plan and for the outcome, cross-fitted in five folds "
    "and averaged over random splits. A difference's interval and p-value come from one t statistic. "
    "Unless plans were randomised, it assumes that nothing unrecorded decided both plan and outcome.",
    "The data cannot answer where more than 5% of the patients are given a plan that had under a 2% chance "
    "for them, or that fewer than 10 of their group received; or where the weighted patients who followed "
    "are worth fewer than 10. Such a value is an extrapolation, and has no interval.",
    comparisons.METHOD,
    "The CAU (coverage-adjusted uplift; Vu and others 2025) is the pCR rate of those who followed minus that "
    "of those who did not, times the share who followed. The recovery ratio is the ratio of the two rates. "
    "A harmful policy scores well on both if it agrees with the care of likely responders.",
)


def build_headline(result: PolicyAnalysis) -> str:
    """Return the verdict of `result` as one sentence."""
    if result.no_recommendation.patients == result.patients:
        return "No plan is recommended for any patient, so there is no policy to judge."
    if result.verdict == "cannot_answer":
        return "These data cannot say whether following the recommendations would help."
    if result.verdict == "inconclusive":
        return "Following the recommendations is not shown to be better or worse than observed care."
    return f"Following the recommendations is estimated to be {result.verdict} than observed care."


def build_sentences(result: PolicyAnalysis) -> Iterator[str]:
    """Yield the cautions and the main estimates of `result`."""
    outcome, recommended = result.outcome, result.policies[0]
    yield from result.cautions
    if not recommended.cannot_answer and result.no_recommendation.patients < result.patients:
        p_value = result.difference.p_value
        p_clause = "" if p_value is None else f", {format_p_clause(p_value)}"
        opening = "Taken at face value, the" if result.cautions else "The"
        yield (
            f"{opening} {MEASURES[outcome]} would be {format_estimate(result.policy_value, outcome)}, "
            f"against {format_level(result.observed_value.estimate, outcome)} as observed: a change of "
            f"{format_estimate(result.difference, outcome, True)}{p_clause}. The plan would differ for "
            f"{format_percent(recommended.changed_share)} of {format_patient_count(result.patients)} "
            "patients."
        )
        if comparator := _find_best_simple_policy(result):
            value, contrast = (
                comparator.get_value(outcome).value,
                comparator.get_value(outcome).minus_recommended,
            )
            yield (
                f'The best simple policy, "{comparator.name}", gives '
                f"{format_level(value.estimate, outcome)}: "
                + (
                    f"{format_estimate(contrast, outcome, True)} against the recommendations."
                    if contrast.lower is not None
                    else "the same."
                )
            )
    if recommended.ineligible_share:
        yield (
            f"An eligibility rule is broken for {format_percent(recommended.ineligible_share)} of the "
            "patients."
        )
    run_note = f", as a mean of {result.runs} runs" if result.runs > 1 else ""
    if result.cau.estimate is not None:
        yield (
            f"The CAU is {format_with_interval(result.cau, 4)} and the recovery ratio "
            f"{format_with_interval(result.recovery_ratio, 2)}{run_note}. Both reward prognosis, and are no "
            "evidence of an effect."
        )


def build_sections(result: PolicyAnalysis, prefix: str = "") -> dict[str, list[Part]]:
    """Return the tables and figures of `result` by section title. Figure names start with `prefix`."""
    outcomes: list[Outcome] = ["pcr", "rcb"] if result.policies[0].rcb else ["pcr"]
    outcomes.sort(key=lambda outcome: outcome != result.outcome)
    tables = [_build_policy_table(result, outcome) for outcome in outcomes]
    return {
        "Against observed care": [
            *_build_forest(result, prefix),
            *_describe_run_ranges(result),
            *(table for table in tables if table.rows),
        ],
        "Comparisons of plans": comparisons.build_comparison_parts(result.comparisons, result.outcome),
        "Overlap and balance": list(_build_diagnostics(result, prefix)),
        "Plans": [_build_plan_table(result)],
        "Following and not following": [_build_following_table(result)],
    }


def _find_best_simple_policy(result: PolicyAnalysis) -> Policy | None:
    usable = [
        policy
        for policy in result.policies
        if policy.simple and not policy.cannot_answer and not policy.ineligible_share
    ]
    sign = 1 if result.outcome == "pcr" else -1
    return max(
        usable,
        key=lambda policy: sign * (policy.get_value(result.outcome).value.estimate or 0),
        default=None,
    )


def _build_forest(result: PolicyAnalysis, prefix: str) -> Iterator[Forest]:
    gains = {
        policy.name: policy.get_value(result.outcome).minus_observed
        for policy in result.policies
        if not policy.cannot_answer
    }
    pcr = result.outcome == "pcr"
    if gains:
        better = "Higher" if pcr else "Lower"
        caption = f"The policies that the data can judge, with 95% intervals. {better} is better."
        axis = "Change in pCR rate, in points" if pcr else "Change in mean RCB score"
        rows = [(name, convert_to_points(gain) if pcr else gain) for name, gain in gains.items()]
        yield Forest(f"{prefix}value", caption, axis, rows, 0, digits=1 if pcr else 2)


def _describe_run_ranges(result: PolicyAnalysis) -> Iterator[str]:
    outcome, unit = result.outcome, " points" * (result.outcome == "pcr")
    ranges = [
        f"{format_change(limits[0], outcome)} to {format_change(limits[1], outcome)}{unit} ({policy.name})"
        for policy in result.policies
        if not policy.simple and (limits := policy.get_value(outcome).run_range) and limits[0] < limits[1]
    ]
    if ranges:
        yield f"These are means of {result.runs} runs. A single run gave from {', and from '.join(ranges)}."


def _build_policy_table(result: PolicyAnalysis, outcome: Outcome) -> Table:
    """Build the table for `outcome`. That of the secondary outcome omits policies that cannot be
    evaluated.
    """
    primary = outcome == result.outcome
    fraction_columns = {"Plan changed": "changed_share", "No support": "unsupported_share"} if primary else {}
    if primary and result.policies[0].ineligible_share is not None:
        fraction_columns["Ineligible"] = "ineligible_share"
    rows: list[list[Cell]] = []
    for policy in result.policies:
        value = policy.get_value(outcome)
        cells = [format_cell(value.value, outcome), format_cell(value.minus_observed, outcome, True)]
        if policy.cannot_answer:
            cells = ["cannot answer", ""]
        if primary or not policy.cannot_answer:
            cells += [format_percent(getattr(policy, name)) for name in fraction_columns.values()]
            rows.append([policy.name, *cells, *[format_fixed(policy.cau.estimate)] * primary])
    name, unit = ("pCR rate", ", points") if outcome == "pcr" else ("Mean RCB", "")
    return Table(["Policy", name, f"Minus observed{unit}", *fraction_columns, *["CAU"] * primary], rows)


def _build_diagnostics(result: PolicyAnalysis, prefix: str) -> Iterator[Part]:
    def draw_overlap() -> Figure:
        from caselock.reports.figures import therapy

        return therapy.plot_overlap(result.overlap, result.runs)

    def draw_balance() -> Figure:
        from caselock.reports.figures import therapy

        return therapy.plot_balance(result.balance[:_MAX_PLOTTED_FEATURES])

    if not sum(result.overlap.following + result.overlap.not_following):
        return
    yield f"Once weighted, the patients who followed are worth {result.policies[0].effective_patients:,.0f}."
    if result.balance:
        imbalanced_count = sum(abs(feature.weighted) > _IMBALANCE_THRESHOLD for feature in result.balance)
        yield (
            f"Of {len(result.balance)} features, {imbalanced_count} "
            f"still differ by over {_IMBALANCE_THRESHOLD} SD."
        )
    caption = "Who followed, by their chance of doing so. Those near 0 have almost nobody to stand for them."
    pictures = [Picture(f"{prefix}overlap", caption, draw_overlap)]
    if result.balance:
        caption = (
            "Those who followed, against all with a recommendation, in the least balanced features. Within "
            "the band they count as balanced."
        )
        pictures.append(Picture(f"{prefix}balance", caption, draw_balance))
    yield Panels(pictures)


def _build_plan_table(result: PolicyAnalysis) -> Table:
    sizes: dict[str, float] = {}
    for plan_count in result.plans:
        sizes[plan_count.group] = sizes.get(plan_count.group, 0) + plan_count.received
    rows = [
        [
            f"{result.grouped_by} {plan_count.group}: {plan_count.plan}"
            if result.grouped_by
            else plan_count.plan,
            *(
                f"{format_patient_count(count)} ({format_percent(count / sizes[plan_count.group])})"
                for count in (plan_count.received, plan_count.recommended)
            ),
        ]
        for plan_count in result.plans
    ]
    return Table(["Plan", "Received", "Recommended"], rows)


def _build_following_table(result: PolicyAnalysis) -> Table:
    groups = {label: group for name, label in GROUPS.items() if (group := getattr(result, name)).patients}
    scored = result.following.rcb is not None
    rows = [
        [
            label,
            format_patient_count(group.patients),
            format_cell(group.pcr, "pcr"),
            *[format_estimate_cell(group.rcb, 2)] * scored,
        ]
        for label, group in groups.items()
    ]
    return Table(["Group", "Patients", "pCR rate", *["Mean RCB"] * scored], rows)
