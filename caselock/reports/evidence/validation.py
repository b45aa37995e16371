"""The page of the validation report."""

from collections.abc import Iterator, Sequence

from caselock.reports.evidence.components import (
    AUC_METHOD,
    DIAGONAL,
    MAX_GROUPS_IN_SUMMARY,
    build_observed_series,
    build_roc_chart,
    build_zones_table,
    describe_range,
    describe_thresholds,
    describe_zones,
    is_above_chance,
    is_below_chance,
)
from caselock.reports.formats import (
    format_count,
    format_fixed,
    format_percent,
    format_with_ci,
    format_with_interval,
    format_with_test,
    share,
)
from caselock.reports.page import Chart, Forest, Page, Panels, Part, Series, Table, format_estimate_cell
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.validation import Curves, Performance, Validation

_MAX_CURVES = 6


def build_page(result: Validation) -> Page:
    """Describe the page for `result`."""
    groups = _list_cohorts_and_pool(result)
    return Page(
        title="Validation",
        headline=build_headline(result),
        sentences=[*build_key_findings(result), *_build_summary(result), *result.notes],
        missed=bool(count_missed_positives(result)),
        sections={
            "Discrimination": list(build_discrimination_section(result)),
            "At the fixed thresholds": build_thresholds_section(result),
            "By site": list(_build_sites_section(result)),
            "Calibration and net benefit": _build_calibration_section(groups),
        },
        method=[
            AUC_METHOD,
            "The bootstrap draws whole patients, and its variance gives an interval in the same way. The "
            "plain symmetric and percentile intervals are shown for comparison with other work. With more "
            "than two classes, the macro-AUC is the mean of each class's AUC against the rest.",
            "Internal cohorts are never pooled with the others, and thresholds are the same everywhere. "
            "Shares have exact intervals, widened where a patient has several cases.",
            "A calibration intercept of 0 and a slope of 1 mean that the scores can be read as "
            "probabilities. Net benefit is true positives per case, less false positives weighted by the "
            "odds of the threshold. Both are given only for scores from 0 to 1.",
        ],
    )


def _get_metric_name(result: Validation) -> str:
    return "Macro-AUC" if result.classes else "AUC"


def count_missed_positives(result: Validation) -> int:
    """Return the number of pooled positive cases in `result` that the threshold rules out."""
    return result.at_thresholds.missed_positives if result.at_thresholds else 0


def _list_cohorts_and_pool(result: Validation) -> list[Performance]:
    """Return the cohorts, and the pooled performance if it is not that of a single cohort."""
    pooled = [] if any(cohort.name == result.name for cohort in result.cohorts) else [result]
    return [*result.cohorts, *pooled]


def build_headline(result: Validation) -> str:
    """State the positives that the rule-out threshold misses, or the AUC if `result` has no threshold."""
    zones = result.at_thresholds
    if not (zones and zones.coverage and zones.sensitivity):
        return _describe_discrimination(result)
    return (
        f"The threshold rules out {format_percent(zones.coverage.estimate)} of {_format_case_count(result)}, "
        f"and misses {zones.missed_positives:,} of {format_count(zones.sensitivity.total, 'positive')}: a "
        f"sensitivity of {share(zones.sensitivity)} and a specificity of {share(zones.specificity)}."
    )


def _format_case_count(result: Validation) -> str:
    kind = "internal " if result.internal else "held-out " if result.cohorts else ""
    return format_count(result.cases, f"{kind}case")


def _describe_discrimination(result: Validation) -> str:
    if result.auc.estimate is None:
        return (
            f"There is no {_get_metric_name(result)}: a class is absent from the "
            f"{_format_case_count(result)}."
        )
    verdict = "is not shown to separate the classes"
    if is_above_chance(result.auc):
        verdict = "separates the classes better than chance"
    elif is_below_chance(result.auc):
        verdict = "points the wrong way"
    positives = "" if result.positives is None else f", {format_count(result.positives)} positive"
    return (
        f"The score {verdict}: {_get_metric_name(result)} {format_with_ci(result.auc)} in "
        f"{_format_case_count(result)}{positives}."
    )


def build_key_findings(result: Validation) -> Iterator[str]:
    """Yield the AUC, if the headline lacks it, and warnings of internal cases or a reversed score."""
    if (separation := _describe_discrimination(result)) != build_headline(result):
        yield separation
    if result.internal:
        yield "The model or its thresholds were made from these cases. Other cases may do worse."
    if is_below_chance(result.auc):
        yield "Positive cases score lower than negative ones. Check which label is positive."


def _build_summary(result: Validation) -> Iterator[str]:
    if len(result.cohorts) > MAX_GROUPS_IN_SUMMARY:
        yield describe_range(_get_metric_name(result), "cohorts", [cohort.auc for cohort in result.cohorts])
    for cohort in result.cohorts if len(result.cohorts) <= MAX_GROUPS_IN_SUMMARY else ():
        difference = cohort.auc_minus_internal
        change = (
            f"; minus internal, {format_with_test(difference)}"
            if difference and difference.estimate is not None
            else ""
        )
        auc_text = f"{_get_metric_name(result)} {format_with_interval(cohort.auc)}"
        yield f"{cohort.name}: {auc_text} in {format_count(cohort.cases, 'case')}{change}."
    if result.thresholds:
        yield f"Thresholds: {describe_thresholds(result.thresholds)}."
        held_out: Sequence[Performance] = [cohort for cohort in result.cohorts if not cohort.internal]
        for group in held_out if 0 < len(held_out) <= MAX_GROUPS_IN_SUMMARY else [result]:
            if group.at_thresholds:
                name = f"{group.name}: " if result.cohorts else ""
                yield f"{name}{describe_zones(group.at_thresholds)}."
    if result.sd_site_auc is not None:
        yield (
            f"{describe_range(_get_metric_name(result), 'sites', [site.auc for site in result.sites])} Its "
            f"mean is {format_fixed(result.mean_site_auc)}, and its standard deviation "
            f"{format_fixed(result.sd_site_auc)}."
        )
    if result.calibration and result.positives is not None:
        yield (
            f"The mean score is {format_percent(result.calibration.mean_score)} where "
            f"{format_percent(result.positives / result.cases)} are positive; the calibration slope is "
            f"{format_with_ci(result.calibration.slope, 2)}."
        )


def build_discrimination_section(result: Validation) -> Iterator[Part]:
    """Yield the tables of AUCs, and the ROC and precision-recall charts, of `result`."""
    groups = _list_cohorts_and_pool(result)
    columns: dict[str, Sequence[Estimate | None]] = {
        _get_metric_name(result): [group.auc for group in groups],
        "By bootstrap": [group.auc_bootstrap for group in groups],
        "Symmetric DeLong": [group.auc_delong for group in groups],
        "Percentile bootstrap": [group.auc_bootstrap_percentile for group in groups],
        "Average precision": [group.average_precision for group in groups],
    }
    available_columns = {name: values for name, values in columns.items() if any(values)}
    yield Table(
        ["Cohort", "Cases", *available_columns],
        [
            [
                group.name,
                (format_count(group.cases), format_count(group.patients, "patient")),
                *map(format_estimate_cell, values),
            ]
            for group, *values in zip(groups, *available_columns.values(), strict=True)
        ],
    )
    if result.classes:
        yield Table(
            ["Class", "Cases", "AUC against the rest", "Average precision"],
            [
                [c.name, format_count(c.cases), *map(format_estimate_cell, (c.auc, c.average_precision))]
                for c in result.classes
            ],
        )
    plotted_groups = result.classes or (groups if len(groups) <= _MAX_CURVES else [result])
    if curves := [(group.name, group.auc.estimate, group.curves) for group in plotted_groups if group.curves]:
        yield Panels(_build_curve_charts(curves))


def build_thresholds_section(result: Validation) -> list[Part]:
    """Return the table of each cohort's performance at the thresholds of `result`, if it has any."""
    if result.thresholds is None or result.at_thresholds is None:
        return []
    return [
        f"Applied unchanged: {describe_thresholds(result.thresholds)}.",
        build_zones_table(
            "Cohort", [(group.name, group.at_thresholds) for group in _list_cohorts_and_pool(result)]
        ),
    ]


def _get_series_label(name: str, series_count: int) -> str:
    return name if series_count > 1 else ""


def _build_curve_charts(curves: Sequence[tuple[str, float | None, Curves]]) -> list[Chart]:
    labelled_curves = [(_get_series_label(name, len(curves)), auc, curve) for name, auc, curve in curves]
    # Each precision applies from the previous recall to its own, as in the average precision.
    recall = [
        Series(name, (0, *curve.sensitivity), (*curve.precision, curve.precision[-1]), "steps")
        for name, _, curve in labelled_curves
    ]
    return [
        build_roc_chart(labelled_curves),
        Chart("precision-recall", "Precision-recall curves.", "Recall", "Precision", recall),
    ]


def _build_sites_section(result: Validation) -> Iterator[Part]:
    if result.sites:
        rows: list[tuple[str, Estimate | None]] = [
            (f"{site.name} (n = {site.cases:,})", site.auc) for site in result.sites
        ]
        caption = f"{_get_metric_name(result)} by site. The dashed line is the pooled value."
        yield Forest(
            "sites", caption, _get_metric_name(result), [*rows, ("Pooled", result.auc)], result.auc.estimate
        )
        if result.at_thresholds:
            yield build_zones_table("Site", [(site.name, site.at_thresholds) for site in result.sites])


def _build_calibration_section(groups: Sequence[Performance]) -> list[Part]:
    calibrated_groups = [
        (group, group.calibration, group.decision_curve)
        for group in groups
        if group.calibration and group.decision_curve
    ]
    if not calibrated_groups:
        return []
    table = Table(
        ["Cohort", "Brier score", "Mean score", "Intercept", "Slope"],
        [
            [
                group.name,
                format_fixed(calibration.brier),
                format_percent(calibration.mean_score),
                format_estimate_cell(calibration.intercept, 2),
                format_estimate_cell(calibration.slope, 2),
            ]
            for group, calibration, _ in calibrated_groups
        ],
    )
    plotted_groups = calibrated_groups if len(calibrated_groups) <= 3 else calibrated_groups[-1:]
    reliability = [
        build_observed_series(_get_series_label(group.name, len(calibrated_groups)), calibration.bins)
        for group, calibration, _ in plotted_groups
    ]
    last_group, _, curve = calibrated_groups[-1]
    max_benefit = max(*curve.net_benefit, *curve.net_benefit_treat_all, 0.01)
    benefit = [
        Series("Act on the score", curve.threshold, curve.net_benefit),
        Series("Act on all", curve.threshold, curve.net_benefit_treat_all),
        Series("Act on none", (0, 1), (0, 0), "reference"),
    ]
    charts = [
        Chart(
            "calibration",
            "Observed share of positives by score, with 95% intervals.",
            "Mean score",
            "Share positive",
            [DIAGONAL, *reliability],
        ),
        Chart(
            "decision-curve",
            f"Decision curve ({last_group.name}).",
            "Threshold probability",
            "Net benefit",
            benefit,
            y_range=(-0.15 * max_benefit, 1.1 * max_benefit),
        ),
    ]
    return [table, Panels(charts)]
