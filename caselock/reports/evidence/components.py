"""Sentences, tables and charts that several evidence pages share."""

from collections.abc import Sequence
from itertools import groupby

from caselock.reports.formats import (
    format_count,
    format_fixed,
    format_limits,
    format_p_clause,
    format_percent,
    format_score,
    share,
)
from caselock.reports.page import Cell, Chart, Forest, Series, Table, format_proportion_cell
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.association import ChiSquare, Term
from caselock.schemas.evidence.validation import Curves, ScoreBin, ThresholdPerformance, Thresholds

SIGNIFICANCE_LEVEL = 0.05
MAX_GROUPS_IN_SUMMARY = 4
"""A summary describes up to this many groups individually. The tables list all of them."""
DIAGONAL = Series("", (0, 1), (0, 1), "reference")
AUC_METHOD = (
    "An AUC's interval rests on DeLong's variance, summed by patient where one has several cases. It is "
    "the usual symmetric interval if the smaller class has 30 patients and 5 expected errors, and "
    "otherwise a logit or score interval, since the symmetric one then covers too seldom."
)


FITTED_AUC_METHOD = (
    "The AUC of a fitted model is measured out of fold. Its interval, and that of a gain, spans DeLong's "
    "intervals out of fold and on the fitted cases, since either alone is too narrow."
)


def is_significant(value: float | None) -> bool:
    """Return whether the p-value `value` exists and is below `SIGNIFICANCE_LEVEL`."""
    return value is not None and value < SIGNIFICANCE_LEVEL


def is_above_chance(concordance: Estimate) -> bool:
    """Return whether the interval of `concordance`, an AUC or a C-index, lies above 0.5."""
    return concordance.lower is not None and concordance.lower > 0.5


def is_below_chance(concordance: Estimate) -> bool:
    """Return whether the interval of `concordance`, an AUC or a C-index, lies below 0.5."""
    return concordance.upper is not None and concordance.upper < 0.5


def describe_better_model(first: str, other: str, difference: Estimate | None) -> str:
    """Say which model is significantly better. `difference` is the metric of `first` minus `other`'s."""
    if difference and difference.estimate and is_significant(difference.p_value):
        return f"The better model is {first if difference.estimate > 0 else other}."
    return "Neither model is shown to be better."


def describe_range(measure: str, groups_noun: str, values: Sequence[Estimate]) -> str:
    """Give the range of `values`, a `measure` in many groups, in one sentence."""
    estimates = [value.estimate for value in values if value.estimate is not None]
    if not estimates:
        return f"None of the {groups_noun} has enough cases for its own {measure}."
    return (
        f"Across {len(estimates)} {groups_noun}, the {measure} runs from {format_fixed(min(estimates))} to "
        f"{format_fixed(max(estimates))}."
    )


def format_chi_square(result: ChiSquare) -> str:
    """Return the statistic, degrees of freedom and p-value of `result` as text."""
    return f"\u03c7\u00b2 {result.chi_square:.2f} on {result.df} df, {format_p_clause(result.p_value)}"


def describe_thresholds(thresholds: Thresholds) -> str:
    """Return the zones of `thresholds` and their source as text."""
    zones = [
        f"rule out at or below {format_score(thresholds.rule_out)}"
        if thresholds.rule_out is not None
        else "",
        f"rule in at or above {format_score(thresholds.rule_in)}" if thresholds.rule_in is not None else "",
    ]
    of_class = "" if thresholds.of_class == "positive" else f" of {thresholds.of_class}"
    return f"{', '.join(filter(None, zones))}{of_class} ({thresholds.source})"


def describe_zones(zones: ThresholdPerformance) -> str:
    """Return the counts and predictive values of `zones` as text."""
    parts = []
    if ruled_out := zones.coverage:
        npv = f", NPV {share(zones.npv)}" if zones.npv else ""
        missed = format_count(zones.missed_positives, "missed positive")
        parts.append(
            f"{format_count(ruled_out.count, 'case')} ruled out ({format_percent(ruled_out.estimate)}) with "
            f"{missed}{npv}"
        )
    if ruled_in := zones.ruled_in:
        parts.append(
            f"{format_count(ruled_in.count)} ruled in" + (f", PPV {share(zones.ppv)}" if zones.ppv else "")
        )
    return "; ".join(parts)


def build_zones_table(label_header: str, rows: Sequence[tuple[str, ThresholdPerformance | None]]) -> Table:
    """Tabulate performance at the thresholds for each of the named `rows` that has any."""
    available_rows = [(name, zones) for name, zones in rows if zones]
    columns: dict[str, list[Cell]] = {label_header: [name for name, _ in available_rows]}
    if any(zones.coverage for _, zones in available_rows):
        columns["Ruled out"] = [format_proportion_cell(zones.coverage) for _, zones in available_rows]
        columns["Missed positives"] = [format_count(zones.missed_positives) for _, zones in available_rows]
        columns["NPV"] = [format_proportion_cell(zones.npv) for _, zones in available_rows]
        columns["Sensitivity"] = [format_proportion_cell(zones.sensitivity) for _, zones in available_rows]
        columns["Specificity"] = [format_proportion_cell(zones.specificity) for _, zones in available_rows]
    if any(zones.ruled_in for _, zones in available_rows):
        columns["PPV of rule-in"] = [format_proportion_cell(zones.ppv) for _, zones in available_rows]
    return Table(list(columns), list(zip(*columns.values(), strict=True)))


def build_roc_chart(curves: Sequence[tuple[str, float | None, Curves]]) -> Chart:
    """Chart `curves`, each of which is a name that may be empty, an AUC and the points."""
    series = [
        Series(
            f"{name} AUC {format_fixed(auc)}".strip(),
            (0, *curve.false_positive_rate),
            (0, *curve.sensitivity),
        )
        for name, auc, curve in curves
    ]
    return Chart("roc", "ROC curves.", "1 \u2212 specificity", "Sensitivity", [DIAGONAL, *series])


def build_observed_series(label: str, bins: Sequence[ScoreBin]) -> Series:
    """Return the observed fraction of positives in `bins` against the mean score, with intervals."""
    y, lower, upper = (
        [getattr(score_bin.observed, key) for score_bin in bins] for key in ("estimate", "lower", "upper")
    )
    return Series(label, [score_bin.mean_score for score_bin in bins], y, "points", lower, upper)


def format_ratio_cell(value: Estimate | None) -> Cell:
    """Return a cell with an odds or hazard ratio, above its interval and p-value."""
    if value is None or value.estimate is None:
        return "" if value is None else "n/a"
    return format_fixed(value.estimate), "; ".join(
        filter(None, [format_limits(value), format_p_clause(value.p_value)])
    )


def build_ratio_forest(
    name: str,
    caption: str,
    measure: str,
    leading_rows: Sequence[tuple[str, Estimate]],
    terms: Sequence[tuple[Term, Estimate]],
) -> Forest:
    """Plot `leading_rows`, then the numeric `terms`, then each category under its reference level."""
    rows: list[tuple[str, Estimate | None]] = [
        *leading_rows,
        *((t.label, v) for t, v in terms if t.level is None),
    ]
    for heading, levels in groupby(terms, lambda pair: (pair[0].variable_label, pair[0].reference)):
        if heading[1] is not None:
            rows.append((f"{heading[0]} (vs {heading[1]})", None))
            rows += [(str(term.level), value) for term, value in levels]
    return Forest(name, caption, measure, rows, reference=1, ratio=True)
