"""The parts of a response model's page that describe its external cohorts."""

from collections import Counter
from collections.abc import Iterator, Sequence

from caselock.reports.evidence.components import DIAGONAL, build_observed_series, build_roc_chart
from caselock.reports.formats import (
    format_count,
    format_fixed,
    format_percent,
    format_with_ci,
    format_with_test,
)
from caselock.reports.page import Chart, Facts, Panels, Part, Table, format_estimate_cell
from caselock.runtime.names import join_names
from caselock.schemas.response import ExternalResult

LEARNER_NAMES = {
    "transfer": "Transfer model",
    "logistic": "Logistic regression",
    "lightgbm": "LightGBM",
    "ensemble": "Ensemble",
    "tabpfn": "TabPFN",
}


def summarise_external(cohorts: Sequence[ExternalResult]) -> Iterator[str]:
    """Yield the AUC in each of `cohorts`, and the inputs that they lack or measure differently."""
    for external in cohorts:
        cases = format_count(external.cases, "case")
        yield (
            f"{external.name}: AUC {format_with_ci(external.auc)} in {cases}.{_format_calibration(external)}"
        )
    if lacking := sum((Counter(cohort.lacking_layer) for cohort in cohorts), Counter[str]()):
        yield f"External cases with values that were imputed or left out: {format_layer_counts(lacking)}."
    if stand_ins := {name for cohort in cohorts for name in cohort.stand_ins}:
        yield (
            f"RNA stands in for {format_count(len(stand_ins), 'column')}, by its rank in a reference cohort. "
            "Without --stand-in-reference that is the external one, so its patients affect each other."
        )
    if off_scale := dict.fromkeys(name for cohort in cohorts for name in cohort.off_scale):
        yield (
            f"External values are on another scale, and were not used, in {join_names(off_scale, 4)}. If "
            "they are a declared stand-in, such as RNA for methylation, add --stand-in."
        )
    if ranked_count := sum(cohort.ranked_cases for cohort in cohorts):
        yield (
            f"The RNA of {format_count(ranked_count, 'external case')} is unlike the training cohort's, and "
            "was scored by its ranks. Another platform may shift every probability."
        )
    if problems := sum((Counter(cohort.problems) for cohort in cohorts), Counter[str]()):
        yield f"Values not used: {_format_causes(problems)}."
    if lacking["rna"] and not ranked_count:
        yield "If the RNA is from another platform, --learner transfer can score it by its ranks."


def _format_calibration(external: ExternalResult) -> str:
    if not (calibration := external.calibration):
        return ""
    return (
        f" It predicted {format_percent(calibration.mean_score)} responders, and there were "
        f"{format_percent(external.responders / external.cases)}."
    )


def format_layer_counts(cases: dict[str, int]) -> str:
    """Return the numbers of `cases` by layer as a list."""
    return ", ".join(f"{layer} {number:,}" for layer, number in cases.items())


def _format_causes(counts: dict[str, int]) -> str:
    return join_names([f"{number:,} where {cause}" for cause, number in counts.items()], 4)


def build_external_section(cohorts: Sequence[ExternalResult]) -> Iterator[Part]:
    """Yield the discrimination, calibration and unused inputs of `cohorts`."""
    if not cohorts:
        return
    learners = list(cohorts[0].auc_by_learner)
    yield Table(
        [
            "Cohort",
            "Responders",
            *(f"AUC, {LEARNER_NAMES[learner]}" for learner in learners),
            "AUC, clinical only",
        ],
        [
            [
                cohort.name,
                f"{cohort.responders:,} of {cohort.cases:,}",
                *(format_estimate_cell(cohort.auc_by_learner[learner]) for learner in learners),
                format_estimate_cell(cohort.clinical_auc) or "n/a",
            ]
            for cohort in cohorts
        ],
    )
    yield Table(
        ["Cohort", "Weight lacking", "Brier", "Calibration intercept", "Calibration slope"],
        [
            [
                cohort.name,
                format_percent(cohort.lacking_weight),
                *(
                    [
                        format_fixed(fit.brier),
                        format_estimate_cell(fit.intercept, 2),
                        format_estimate_cell(fit.slope, 2),
                    ]
                    if (fit := cohort.calibration)
                    else ["n/a"] * 3
                ),
            ]
            for cohort in cohorts
        ],
    )
    plotted = [cohort for cohort in cohorts if cohort.curves and cohort.calibration]
    if plotted:
        roc = build_roc_chart(
            [(cohort.name, cohort.auc.estimate, cohort.curves) for cohort in plotted if cohort.curves]
        )
        bins = [
            build_observed_series(cohort.name, cohort.calibration.bins)
            for cohort in plotted[:3]
            if cohort.calibration
        ]
        caption = "Responders by predicted chance, with 95% intervals."
        yield Panels(
            [roc, Chart("calibration", caption, "Mean chance", "Share responding", [DIAGONAL, *bins])]
        )
    for cohort in cohorts:
        lines = {
            "Gain over clinical": format_with_test(gain) if (gain := cohort.gain_over_clinical) else "",
            "Left out": _format_causes(cohort.left_out),
            "Absent": join_names(cohort.absent, 4),
            "On another scale": join_names(cohort.off_scale, 4),
            "Stand-ins": join_names(cohort.stand_ins, 4),
            "Imputed": join_names([f"{name} ({cases:,})" for name, cases in cohort.imputed.items()], 4),
        }
        if any(lines.values()):
            yield Facts([("Cohort", cohort.name), *((label, text) for label, text in lines.items() if text)])
