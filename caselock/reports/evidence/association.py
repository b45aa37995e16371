"""The page of the association report."""

from collections.abc import Iterator, Sequence

from caselock.reports.evidence.components import (
    FITTED_AUC_METHOD,
    build_observed_series,
    build_ratio_forest,
    format_chi_square,
    is_significant,
)
from caselock.reports.evidence.regression import (
    MAX_TERMS_IN_SUMMARY,
    TERMS_METHOD,
    build_joint_tests_section,
    build_ratio_table,
    describe_interactions,
    format_ratio,
)
from caselock.reports.formats import (
    format_count,
    format_fixed,
    format_p_value,
    format_score,
    format_with_ci,
    format_with_test,
)
from caselock.reports.page import Chart, Page, Panels, Part, Series, Table, format_estimate_cell
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.association import (
    PRODUCT_SIGN,
    AdjustedRegression,
    Association,
    Correlation,
    LogisticModel,
    MedianSplit,
    OddsTerm,
)

_SEPARATION_NOTE = (
    "Some value or category separates the classes completely, so the ordinary odds ratio is infinite. "
    "These come from Firth's penalised fit."
)


def build_page(result: Association) -> Page:
    """Describe the page for `result`."""
    return Page(
        title="Association",
        headline=_build_headline(result),
        sentences=list(_build_summary(result)),
        sections={
            "Logistic regression": list(_build_regression_section(result.logistic, result.univariable))
            if result.logistic
            else [],
            "Correlations and trends": list(_build_trends_section(result)),
            "Split at the median, as in PROACTING": list(_build_median_split_section(result.median_split))
            if result.median_split
            else [],
        },
        method=list(_describe_method(result)),
    )


def _describe_method(result: Association) -> Iterator[str]:
    yield (
        f"Each patient counts once. {TERMS_METHOD} Each odds ratio's interval and p-value are both Wald's, "
        "or under separation both the penalised profile likelihood's."
    )
    if result.stratified:
        yield "The regressions are conditional: they compare patients only within a stratum."
    if isinstance(result.logistic, AdjustedRegression):
        yield (
            "The likelihood-ratio test of the score is shown with the profile-likelihood interval that "
            "inverts it."
        )
        yield from [FITTED_AUC_METHOD] * bool(result.logistic.auc)
    if result.correlations:
        yield (
            "Spearman's correlations have a t test, which is not adjusted, and the interval that inverts it."
        )
    if result.median_split:
        yield (
            "PROACTING splits the score at its median, and keeps each covariate that changes the odds "
            "ratio by 10% or more. That loses information and its interval ignores the selection, so it is "
            "shown for comparison."
        )


def _build_headline(result: Association) -> str:
    if isinstance(model := result.logistic, AdjustedRegression):
        ratio, adjusted = model.odds_ratio_per_sd, ", after adjustment" if len(model.terms) > 1 else ""
        verdict = "The score is not shown to go with the outcome"
        if ratio.estimate is not None and is_significant(ratio.p_value):
            verdict = f"Higher scores go with {'more' if ratio.estimate > 1 else 'fewer'} positives"
        return f"{verdict}{adjusted}: odds ratio {format_with_ci(ratio, 2)} per standard deviation."
    if model:
        variables = {term.variable for term in model.terms if PRODUCT_SIGN not in term.variable}
        tests = [test for name, test in model.joint_tests.items() if name in variables]
        adjusted = ", each adjusted for the others" * (len(variables) > 1)
        return (
            f"The outcome is associated with {sum(is_significant(test.p_value) for test in tests)} of "
            f"{format_count(len(variables), 'variable')}{adjusted}."
        )
    significant_count = sum(
        is_significant(correlation.spearman.p_value) for correlation in result.correlations
    )
    return (
        f"The score is correlated with {significant_count} of "
        f"{format_count(len(result.correlations), 'measurement')}."
    )


def _describe_regression(model: LogisticModel) -> Iterator[str]:
    yield (
        f"The regression has {format_count(model.cases, 'patient')}, of whom {model.positives:,} are "
        "positive."
    )
    if model.missing:
        yield f"Left out of the regression for a missing value: {format_count(model.missing, 'patient')}."
    if isinstance(model, AdjustedRegression):
        yield (
            f"Per standard deviation of the score, the odds ratio is {format_ratio(model.odds_ratio_per_sd)}."
        )
        if gain := model.auc:
            yield (
                f"Out of fold, it takes the AUC from {format_fixed(gain.without_score)} to "
                f"{format_fixed(gain.with_score)}: a change of {format_with_ci(gain.gain)}."
            )
    else:
        for term in model.terms[:MAX_TERMS_IN_SUMMARY]:
            yield f"{term.label}: odds ratio {format_ratio(term.odds_ratio)}."
    yield from describe_interactions(model, "odds ratio")
    if model.penalised:
        yield _SEPARATION_NOTE


def _build_summary(result: Association) -> Iterator[str]:
    if result.logistic:
        yield from _describe_regression(result.logistic)
    for correlation in result.correlations:
        missing = f"; {correlation.missing:,} lack a value" if correlation.missing else ""
        yield (
            f"{correlation.variable}: Spearman {format_with_test(correlation.spearman)} in "
            f"{format_count(correlation.cases, 'patient')}{missing}."
        )
    if split := result.median_split:
        confounder_names = ", ".join(term.variable for term in split.confounders if term.kept)
        yield (
            f"Split at the median, the odds ratio is {format_with_test(split.adjusted_odds_ratio, 2)}, "
            f"{f'adjusted for {confounder_names}' if confounder_names else 'unadjusted'}."
        )
    yield from result.notes


def _build_regression_section(model: LogisticModel, univariable: Sequence[LogisticModel]) -> Iterator[Part]:
    def list_terms(*models: LogisticModel) -> list[tuple[OddsTerm, Estimate]]:
        return [
            (t, t.odds_ratio) for fitted in models for t in fitted.terms if t.variable != "score" or t.per
        ]

    score_rows = {}
    if isinstance(model, AdjustedRegression):
        score_rows[f"score, per SD ({model.score_sd:.3g})"] = model.odds_ratio_per_sd
    caption = "Odds ratios, each adjusted for the others." if univariable else "Odds ratios."
    yield build_ratio_forest(
        "odds-ratios", caption, "Odds ratio", list(score_rows.items()), list_terms(model)
    )
    ratios = score_rows | {term.label: ratio for term, ratio in list_terms(model)}
    crude = {term.label: ratio for term, ratio in list_terms(*univariable)}
    yield build_ratio_table(
        {"Multivariable": ratios, "Univariable": crude} if crude else {"Odds ratio": ratios}
    )
    yield from build_joint_tests_section(model, "Odds ratio", "odds-ratios")
    if isinstance(model, AdjustedRegression):
        yield from _build_score_section(model)


def _build_score_section(model: AdjustedRegression) -> Iterator[Part]:
    yield (
        "By the profile likelihood, the score's odds ratio is "
        f"{format_with_ci(model.profile_odds_ratio_per_sd, 2)} "
        f"per standard deviation, with likelihood-ratio {format_chi_square(model.likelihood_ratio)}."
    )
    gains = {
        "AUC, out of fold": model.auc,
        "Average precision, out of fold": model.average_precision,
        "AUC on the fitted cases": model.apparent_auc,
    }
    if any(gains.values()):
        yield Table(
            ["Measure", "Without the score", "With it", "Gain"],
            [
                [n, format_fixed(g.without_score), format_fixed(g.with_score), format_estimate_cell(g.gain)]
                for n, g in gains.items()
                if g
            ],
        )


def _build_trends_section(result: Association) -> Iterator[Part]:
    if result.correlations:
        yield Table(
            ["Measurement", "Patients", "Missing", "Spearman", "p"],
            [
                [
                    correlation.variable,
                    format_count(correlation.cases),
                    format_count(correlation.missing),
                    format_estimate_cell(correlation.spearman),
                    format_p_value(correlation.spearman.p_value),
                ]
                for correlation in result.correlations
            ],
        )
    charts = [
        _build_trend_chart(number, correlation)
        for number, correlation in enumerate(result.correlations, 1)
        if correlation.bins
    ]
    if result.trend:
        pearson = (
            ""
            if result.trend_pearson is None
            else f" The bins correlate at {format_fixed(result.trend_pearson)}."
        )
        caption = f"Share of positives by score.{pearson}"
        charts.insert(
            0,
            Chart(
                "trend",
                caption,
                "Mean score",
                "Share positive",
                [build_observed_series("", result.trend)],
                None,
            ),
        )
    if charts:
        yield Panels(charts)


def _build_trend_chart(number: int, correlation: Correlation) -> Chart:
    lower, medians, upper = zip(*(score_bin.quartiles for score_bin in correlation.bins), strict=True)
    series = Series(
        "", [score_bin.mean_score for score_bin in correlation.bins], medians, "points", lower, upper
    )
    caption = f"Median {correlation.variable} by score, with its quartiles."
    return Chart(f"trend-{number}", caption, "Mean score", correlation.variable, [series], None, None)


def _build_median_split_section(split: MedianSplit) -> Iterator[Part]:
    yield (
        f"Above {format_score(split.cutoff)} are {split.high:,} patients, against {split.low:,} at or "
        "below it."
    )
    if split.penalised:
        yield _SEPARATION_NOTE
    crude, final = split.crude_odds_ratio, split.adjusted_odds_ratio
    yield Table(
        ["Model", "Odds ratio", "Change", "Kept", "p"],
        [
            ["Unadjusted", format_estimate_cell(crude, 2), "", "", format_p_value(crude.p_value)],
            *(
                [
                    f"With {confounder.variable}",
                    format_fixed(confounder.odds_ratio, 2),
                    f"{confounder.change:+z.1%}",
                    "yes" if confounder.kept else "no",
                    "",
                ]
                for confounder in split.confounders
            ),
            [
                "With all that were kept",
                format_estimate_cell(final, 2),
                "",
                "",
                format_p_value(final.p_value),
            ],
        ],
    )
