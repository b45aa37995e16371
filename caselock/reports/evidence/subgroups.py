"""The page of the subgroups report."""

from collections.abc import Iterator

from caselock.reports.evidence.components import (
    AUC_METHOD,
    build_zones_table,
    describe_thresholds,
    is_significant,
)
from caselock.reports.formats import (
    format_count,
    format_fixed,
    format_p_clause,
    format_p_value,
    format_with_ci,
    format_with_interval,
    share,
)
from caselock.reports.page import Forest, Page, Part, Table, format_estimate_cell
from caselock.runtime.names import join_names
from caselock.schemas.evidence.subgroups import DeferredCases, Subgroup, Subgroups


def build_page(result: Subgroups) -> Page:
    """Describe the page for `result`."""
    groups, unsafe_count = result.subgroups, result.deferred.unsafe_rule_outs if result.deferred else 0
    return Page(
        title="Subgroups",
        headline=f"Among deferred cases, {format_count(unsafe_count, 'positive')} would be ruled out. "
        * bool(unsafe_count)
        + _build_headline(result),
        sentences=list(_build_summary(result)),
        missed=bool(unsafe_count),
        sections={
            "AUC in each subgroup": _build_auc_section(result) if groups else [],
            "Shift in the scores": _build_shift_section(result)
            if any(subgroup.ks_tests for subgroup in groups)
            else [],
            "Deferred cases": [_build_deferred_table(result.deferred)] if result.deferred else [],
            "At the fixed thresholds": [
                f"Applied unchanged: {describe_thresholds(result.thresholds)}.",
                build_zones_table(
                    "Subgroup", [(subgroup.name, subgroup.at_thresholds) for subgroup in groups]
                ),
            ]
            if result.thresholds and groups
            else [],
        },
        method=[
            "Each subgroup is compared with the rest of the cohort. BRAVE compares it with the whole cohort, "
            "which contains it; that test finds a shift too seldom, and is shown only for comparison.",
            "The Kolmogorov-Smirnov tests use one case of each patient. Holm's method adjusts the AUC "
            "tests as one family and the Kolmogorov-Smirnov tests as another. A test that is not "
            "significant does not show equivalence: the interval of the difference says how large a loss "
            "remains possible.",
            AUC_METHOD + " The interval of a difference combines those of its two sides (Newcombe).",
        ],
    )


def _differs_from_rest(group: Subgroup) -> bool:
    return is_significant(group.p_value_holm) or any(
        is_significant(test.p_value_holm) for test in group.ks_tests
    )


def _build_headline(result: Subgroups) -> str:
    total, differing_count = len(result.subgroups), sum(map(_differs_from_rest, result.subgroups))
    if not total:
        return "No subgroup is large enough to compare with the rest."
    if not any(
        subgroup.ks_tests or subgroup.auc_difference.p_value is not None for subgroup in result.subgroups
    ):
        return "No subgroup can be tested against the rest: a class is lacking on one side."
    if differing_count:
        return (
            f"AUC or scores differ from the rest of the cohort in {differing_count} of "
            f"{format_count(total, 'subgroup')}."
        )
    return f"No difference was detected in {format_count(total, 'subgroup')}. That does not show equivalence."


def _build_summary(result: Subgroups) -> Iterator[str]:
    yield f"The whole cohort has AUC {format_with_ci(result.auc)} in {format_count(result.cases, 'case')}."
    for subgroup in filter(_differs_from_rest, result.subgroups):
        shifted = [test.label for test in subgroup.ks_tests if is_significant(test.p_value_holm)]
        scores = f" Scores are shifted among {' and '.join(shifted)} cases." if shifted else ""
        yield (
            f"{subgroup.name}: AUC {format_with_interval(subgroup.auc)} against "
            f"{format_fixed(subgroup.auc_rest.estimate)} in the rest, adjusted "
            f"{format_p_clause(subgroup.p_value_holm)}.{scores}"
        )
    lower_limits = [
        (subgroup.auc_difference.lower, subgroup.name)
        for subgroup in result.subgroups
        if subgroup.auc_difference.lower
    ]
    if lower_limits and (worst := min(lower_limits))[0] < 0:
        yield (
            f"The data are compatible with an AUC up to {format_fixed(-worst[0])} lower than the rest "
            f"({worst[1]})."
        )
    if untestable_names := [
        subgroup.name for subgroup in result.subgroups if subgroup.auc_difference.lower is None
    ]:
        yield f"Too few cases of a class to compare AUCs: {join_names(untestable_names)}."
    if deferred := result.deferred:
        npv = f" NPV {share(deferred.npv)}." if deferred.npv else ""
        yield (
            f"Of {format_count(deferred.cases, 'deferred case')}, the threshold gives "
            f"{format_count(deferred.safe_rescues, 'safe rescue')} and "
            f"{format_count(deferred.unsafe_rule_outs, 'unsafe rule-out')}.{npv}"
        )
    if result.subgroups_not_shown:
        yield (
            f"Not shown, since one side is too small: {format_count(result.subgroups_not_shown, 'subgroup')}."
        )


def _build_auc_section(result: Subgroups) -> list[Part]:
    rows = [
        ("Whole cohort", result.auc),
        *((f"{subgroup.name} (n = {subgroup.cases:,})", subgroup.auc) for subgroup in result.subgroups),
    ]
    table = Table(
        ["Subgroup", "Cases", "Not known", "AUC", "The rest", "Difference", "p", "Holm"],
        [
            [
                subgroup.name,
                (
                    format_count(subgroup.cases),
                    "" if subgroup.positives is None else f"{subgroup.positives:,} positive",
                ),
                format_count(subgroup.unknown),
                *map(format_estimate_cell, (subgroup.auc, subgroup.auc_rest, subgroup.auc_difference)),
                *map(format_p_value, (subgroup.auc_difference.p_value, subgroup.p_value_holm)),
            ]
            for subgroup in result.subgroups
        ],
    )
    caption = "AUC by subgroup. The dashed line is the whole cohort's."
    return [Forest("auc", caption, "AUC", rows, result.auc.estimate), table]


def _build_shift_section(result: Subgroups) -> list[Part]:
    rows = [
        [
            subgroup.name,
            test.label,
            f"{test.patients:,} and {test.other_patients:,}",
            format_fixed(test.statistic),
            *map(format_p_value, (test.p_value, test.p_value_holm, test.p_value_against_whole)),
        ]
        for subgroup in result.subgroups
        for test in subgroup.ks_tests
    ]
    return [
        Table(
            ["Subgroup", "Class", "Patients in and out", "KS distance", "p", "Holm", "p as in BRAVE"],
            rows,
            labels=2,
        )
    ]


def _build_deferred_table(deferred: DeferredCases) -> Table:
    return Table(
        ["Deferred cases", "Count"],
        [
            ["Ruled out and negative: safe rescues", format_count(deferred.safe_rescues)],
            ["Ruled out but positive: unsafe rule-outs", format_count(deferred.unsafe_rule_outs)],
            ["Not ruled out", format_count(deferred.still_in_review)],
        ],
    )
