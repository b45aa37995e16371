"""The page of the prioritization report."""

from collections.abc import Iterator, Sequence

from caselock.reports.evidence.components import FITTED_AUC_METHOD, MAX_GROUPS_IN_SUMMARY
from caselock.reports.formats import (
    format_count,
    format_fixed,
    format_percent,
    format_score,
    format_target,
    format_with_ci,
    share,
)
from caselock.reports.page import (
    Cell,
    Chart,
    Page,
    Panels,
    Part,
    Series,
    Table,
    format_estimate_cell,
    format_proportion_cell,
)
from caselock.schemas.evidence.prioritization import Prioritization, Ranking, TestingYield

_TYPICAL_RATE = 0.2


def build_page(result: Prioritization) -> Page:
    """Describe the page for `result`. The headline uses the testing rate nearest to 20%."""
    # Use the ranking with the most inputs: selecting the best of three would bias the headline upwards.
    headline_ranking = result.rankings[-1]
    rate_index = min(
        range(len(headline_ranking.rates)),
        key=lambda index: abs((headline_ranking.rates[index].rate or 0) - _TYPICAL_RATE),
    )
    headline_yield = headline_ranking.rates[rate_index]
    aucs = Table(
        ["Ranking", "AUC", "Minus clinical"],
        [
            [
                ranking.name,
                format_estimate_cell(ranking.auc),
                format_estimate_cell(ranking.auc_minus_clinical),
            ]
            for ranking in result.rankings
        ],
    )
    rate = format_target(headline_yield.rate or 0)
    return Page(
        title="Test prioritisation",
        headline=f"Testing the top {rate} by the {headline_ranking.name} ranking finds "
        f"{headline_yield.found:,} of {format_count(result.positives, 'positive')} in "
        f"{format_count(headline_yield.tested, 'test')}."
        if headline_yield.tested
        else f"The top {rate} cannot be chosen: more than that share the top score.",
        sentences=list(_build_summary(result, rate_index)),
        sections={
            "The rankings": [aucs, Panels(_build_charts(result))],
            "At each testing rate": [
                _build_yield_table("Ranking", [(ranking.name, ranking) for ranking in result.rankings])
            ],
            "The model's thresholds in other cohorts": [
                "Each threshold is unchanged, so the share tested may differ from the rate that it was set "
                "for.",
                _build_yield_table(
                    "Cohort", [(external.cohort, external.model) for external in result.external]
                ),
            ]
            if result.external
            else [],
        },
        method=[
            "Each patient counts once. At each rate, the model's threshold is the lowest with at most that "
            "share of the patients at or above it; tied patients stay together. Enrichment is PPV over "
            "prevalence.",
            f"The clinical and combined rankings are ridge logistic regressions in {result.folds} folds: no "
            "patient is ranked by a model that saw them. Where a rate splits patients who tie in these, "
            "it finds its share of their positives. Shares have exact intervals, which take the ranking as "
            "given.",
            FITTED_AUC_METHOD,
            "To act on the model's ranking, set rate under [endpoints.NAME.testing] in caselock.toml and "
            "lock the endpoint. Then 'caselock export tests FILE.csv' lists whom to test.",
        ],
    )


def _describe_yield(testing_yield: TestingYield) -> str:
    if not testing_yield.tested:
        return "nobody is tested"
    if not testing_yield.found:
        return f"none is found in {format_count(testing_yield.tested, 'test')}"
    return (
        f"PPV {share(testing_yield.ppv)}, sensitivity "
        f"{format_percent(testing_yield.sensitivity.estimate if testing_yield.sensitivity else None)}, "
        "specificity "
        f"{format_percent(testing_yield.specificity.estimate if testing_yield.specificity else None)}, "
        f"{format_fixed(testing_yield.enrichment, 2)}-fold enrichment, "
        f"{format_fixed(testing_yield.tests_per_positive, 1)} tests for each found"
    )


def _build_summary(result: Prioritization, rate_index: int) -> Iterator[str]:
    patients = format_count(result.cases, "internal patient" if result.external else "patient")
    yield f"Of {patients}, {format_percent(result.prevalence)} are positive. At that testing rate:"
    yield from (
        f"{ranking.name}: {_describe_yield(ranking.rates[rate_index])}." for ranking in result.rankings
    )
    if gain := result.rankings[-1].auc_minus_clinical:
        yield f"Adding the score to the clinical variables changes the AUC by {format_with_ci(gain)}."
    if len(result.external) > MAX_GROUPS_IN_SUMMARY:
        yield f"The last table carries the model's thresholds to {len(result.external)} other cohorts."
        yield from result.notes
        return
    for external in result.external:
        external_yield = external.model.rates[rate_index]
        yield (
            f"In {external.cohort}, the model's threshold tests "
            f"{format_percent(external_yield.share_tested)}: {_describe_yield(external_yield)}."
        )
    named_rankings = [(external.cohort, external.model) for external in result.external] or [
        ("these", r) for r in result.rankings
    ]
    for name, ranking in named_rankings:
        if (fixed_yield := ranking.at_threshold) and fixed_yield.threshold is not None:
            yield (
                f"The fixed threshold, {format_score(fixed_yield.threshold)}, tests "
                f"{format_percent(fixed_yield.share_tested)} of {name} patients: "
                f"{_describe_yield(fixed_yield)}."
            )
    yield from result.notes


def _build_yield_table(label_header: str, rankings: Sequence[tuple[str, Ranking]]) -> Part:
    yields = [
        (testing_yield, name)
        for name, ranking in rankings
        for testing_yield in (*ranking.rates, ranking.at_threshold)
        if testing_yield
    ]
    rows: list[list[Cell]] = [
        [
            "fixed" if testing_yield.rate is None else format_target(testing_yield.rate),
            name,
            "" if testing_yield.threshold is None else format_score(testing_yield.threshold),
            (format_count(testing_yield.tested), format_percent(testing_yield.share_tested)),
            format_proportion_cell(testing_yield.ppv),
            format_proportion_cell(testing_yield.sensitivity),
            format_proportion_cell(testing_yield.specificity),
            format_fixed(testing_yield.enrichment, 2),
            format_fixed(testing_yield.tests_per_positive, 1),
        ]
        for testing_yield, name in sorted(yields, key=lambda pair: pair[0].rate or 0)
    ]
    return Table(
        [
            "Rate",
            label_header,
            "Threshold",
            "Tested",
            "PPV",
            "Sensitivity",
            "Specificity",
            "Enrichment",
            "Tests per find",
        ],
        rows,
        labels=2,
    )


def _build_charts(result: Prioritization) -> list[Chart]:
    def build_chart(measure: str, label: str, by_chance: tuple[float, float]) -> Chart:
        series = [Series("At random", (0, 1), by_chance, "reference")]
        for ranking in result.rankings:
            yields = [testing_yield for testing_yield in ranking.rates if testing_yield.tested]
            values = [getattr(testing_yield, measure).estimate for testing_yield in yields]
            series.append(
                Series(
                    ranking.name, [testing_yield.share_tested for testing_yield in yields], values, "points"
                )
            )
        return Chart(measure, f"{label} against the share tested.", "Share of patients tested", label, series)

    return [
        build_chart("ppv", "PPV", (result.prevalence,) * 2),
        build_chart("sensitivity", "Sensitivity", (0, 1)),
    ]
