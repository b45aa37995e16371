"""The pages of threshold selection, with the trade-off curves of the BRAVE study."""

from bisect import bisect_left
from collections.abc import Sequence

from caselock.reports import messages
from caselock.reports.figures.trade_off import build_rescue_chart, build_selection_charts
from caselock.reports.formats import (
    format_count,
    format_fixed,
    format_lower_bound,
    format_percent,
    format_score,
    format_target,
)
from caselock.reports.page import Chart, Facts, Page, Panels, Part, Series, Table
from caselock.schemas.evidence.thresholds import RuleInTradeOff, SecondReviewReport, ThresholdReport

_TABLE_FRACTIONS = [index / 10 for index in range(1, 10)]
_OTHER_THRESHOLDS = (
    "The curves and their table show what other thresholds would have done on these same cases. A threshold "
    "picked from them is not certified, and will look better here than on new cases."
)


def build_thresholds_page(result: ThresholdReport) -> Page:
    """Describe the page for `result`."""
    rule_out, rule_in, targets = result.rule_out, result.rule_in, result.targets
    sentences = []
    if rule_out:
        sentences.append(
            f"A score at or below {format_score(rule_out.threshold)} rules out "
            f"{format_percent(rule_out.coverage)} of {format_count(result.cases, 'case')}, and misses "
            f"{rule_out.missed_positives:,} of {format_count(result.positives, 'positive')}."
        )
    elif targets.rules_out:
        sentences.append("No rule-out threshold meets the targets.")
    if rule_in:
        sentences.append(
            f"A score at or above {format_score(rule_in.threshold)} rules in "
            f"{format_percent(rule_in.coverage)} of {format_count(result.cases, 'case')}, with "
            f"{format_count(rule_in.false_positives, 'false positive')}."
        )
    elif targets.ppv:
        sentences.append("No rule-in threshold meets the target.")
    sentences += [f"Targets: {messages.describe_targets(targets)}.", *(s.reason for s in result.shortfalls)]
    comparison = messages.describe_comparison(result)
    curve = result.rule_in_trade_off
    return Page(
        title="Thresholds",
        headline=sentences[0],
        sentences=sentences[1:],
        missed=bool(rule_out and rule_out.missed_positives),
        sections={
            "The selected zones": [Facts(messages.describe_thresholds(result))],
            "The rule-out trade-off": _build_rule_out_section(result),
            "The rule-in trade-off": [Panels([_build_rule_in_chart(result, curve)])] if curve else [],
            "For comparison: the other method": [Facts(comparison)] if comparison else [],
        },
        method=[
            "A certified threshold meets its targets by exact binomial tests in a fixed sequence. An "
            "empirical one, as in the BRAVE study, is the widest zone whose observed rates meet them. "
            "Coverage is the "
            'share of all cases in a zone. "Supports" gives the one-sided lower confidence bound.',
            _OTHER_THRESHOLDS,
        ],
    )


def _build_rule_out_section(result: ThresholdReport) -> list[Part]:
    curve, zone = result.trade_off, result.rule_out
    ruled_out = zip(curve.share_ruled_out, curve.share_negative, strict=True)
    negative_fraction = max(result.cases - result.positives, 1) / result.cases
    specificities = [coverage * npv / negative_fraction for coverage, npv in ruled_out]
    rates = {
        "NPV": (curve.share_negative, zone and zone.npv),
        "Coverage": (curve.share_ruled_out, zone and zone.coverage),
        "Sensitivity": (curve.share_of_positives_kept, zone and zone.sensitivity),
        "Specificity": (specificities, zone and zone.specificity),
    }
    by_threshold = Chart(
        "by-threshold",
        "NPV, coverage, sensitivity and specificity at each rule-out threshold.",
        "Rule-out threshold",
        "Share",
        [
            Series(name, curve.threshold, values, marked=[(zone.threshold, chosen or 0)] if zone else ())
            for name, (values, chosen) in rates.items()
        ],
        x_range=None,
        percent="y",
    )
    missed = [round((1 - kept) * result.positives) for kept in curve.share_of_positives_kept]
    rows = [
        [
            format_score(curve.threshold[index]),
            format_percent(curve.share_ruled_out[index]),
            format_count(missed[index]),
            format_percent(curve.share_negative[index]),
            format_lower_bound(curve.share_negative_lower_bound[index]),
            format_percent(curve.share_of_positives_kept[index]),
            format_percent(round(specificities[index], 12)),
        ]
        for index in _select_table_rows(curve.share_ruled_out)
    ]
    return [
        "A higher threshold spares more readings and misses more positives."
        + " Dots mark the selected threshold." * bool(zone),
        Panels([*build_selection_charts(curve, result), by_threshold]),
        Table(
            [
                "Threshold",
                "Coverage",
                "Missed positives",
                "NPV",
                "NPV supported",
                "Sensitivity",
                "Specificity",
            ],
            rows,
        ),
    ]


def _build_rule_in_chart(result: ThresholdReport, curve: RuleInTradeOff) -> Chart:
    zone, target = result.rule_in, result.targets.ppv or 1
    series = [
        Series(
            "PPV",
            curve.share_ruled_in,
            curve.ppv,
            lower=curve.ppv_lower_bound,
            upper=curve.ppv,
            marked=[(zone.coverage, zone.ppv)] if zone else (),
        ),
        Series(f"Target {format_target(target)}", (0, 1), (target, target), "target"),
    ]
    caption = "PPV against the share of cases ruled in."
    return Chart("ppv", caption, "Share of cases ruled in", "PPV", series, percent="xy")


def build_second_review_page(result: SecondReviewReport) -> Page:
    """Describe the page for `result`."""
    review = result.second_review
    headline = "No threshold meets the targets of the second review."
    sentences = [result.shortfall.reason] if result.shortfall else []
    if review:
        headline = (
            f"Reviewing {review.reviews:,} of "
            f"{format_count(result.initially_negative, 'negative first call')} rescues {review.rescued:,} "
            f"of {format_count(result.missed_positives, 'missed positive')}."
        )
        sentences.append(f"A case is reviewed if its score is at or above {format_score(review.threshold)}.")
        if needed := review.number_needed_to_review:
            sentences.append(f"Each rescued case takes {format_fixed(needed, 1)} reviews.")
    return Page(
        title="Second review",
        headline=headline,
        sentences=sentences,
        sections={
            "The selected threshold": [Facts(messages.describe_second_review(result))],
            "The trade-off": _build_review_section(result),
        },
        method=[
            "As in the BRAVE study, the rescue rate is the share of missed positives that is flagged, the "
            "burden is the share of negative first calls that is flagged, and the number needed to review is "
            'the flagged cases for each rescued one. "Supports" gives the one-sided lower confidence bound.',
            _OTHER_THRESHOLDS,
        ],
    )


def _build_review_section(result: SecondReviewReport) -> list[Part]:
    curve, review = result.trade_off, result.second_review
    if not curve.threshold:
        return ["No first call missed a positive, so there is no curve."]

    def build_series(label: str, field: str) -> Series:
        chosen = getattr(review, field, None)
        marked = [(review.threshold, chosen)] if review and chosen is not None else []
        return Series(label, curve.threshold, getattr(curve, field), marked=marked)

    charts = [
        build_rescue_chart((0, *curve.burden, 1), (0, *curve.rescue_rate, 1), result),
        Chart(
            "by-threshold",
            "Rescue rate and review burden at each threshold.",
            "Second-review threshold",
            "Share",
            [build_series("Rescue rate", "rescue_rate"), build_series("Review burden", "burden")],
            x_range=None,
            percent="y",
        ),
        Chart(
            "number-needed-to-review",
            "Reviews for each rescued case, at each threshold.",
            "Second-review threshold",
            "Number needed to review",
            [build_series("", "number_needed_to_review")],
            x_range=None,
            y_range=(0, max(curve.number_needed_to_review)),
        ),
    ]
    rows = [
        [
            format_score(curve.threshold[index]),
            *map(format_count, (curve.reviews[index], curve.rescued[index])),
            *map(format_percent, (curve.burden[index], curve.rescue_rate[index])),
            format_fixed(curve.number_needed_to_review[index], 1),
        ]
        for index in _select_table_rows(curve.rescue_rate)
    ]
    return [
        "A lower threshold rescues more missed positives and takes more reviews."
        + " Dots mark the selected threshold." * bool(review),
        Panels(charts),
        Table(["Threshold", "Reviews", "Rescued", "Burden", "Rescue rate", "Number needed to review"], rows),
    ]


def _select_table_rows(fractions: Sequence[float]) -> list[int]:
    """Return the first index at which the ascending `fractions`, which end at 1, reach each tenth."""
    return sorted({bisect_left(fractions, fraction - 1e-9) for fraction in _TABLE_FRACTIONS})
