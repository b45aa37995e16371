"""The page of the concordance report."""

from collections.abc import Iterator

from caselock.reports.evidence.components import is_significant
from caselock.reports.formats import (
    format_aligned,
    format_count,
    format_fixed,
    format_p_clause,
    format_p_value,
    format_percent,
    format_score,
    format_with_ci,
    format_with_test,
    share,
)
from caselock.reports.page import Forest, Page, Part, Table, format_estimate_cell, format_proportion_cell
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.concordance import Concordance, ModelAgainstPathologist


def build_page(result: Concordance) -> Page:
    """Describe the page for `result`."""
    contingency_table = Table(
        ["Biopsy", *(f"Surgery: {name}" for name in result.categories)],
        [[name, *map(format_count, row)] for name, row in zip(result.categories, result.table, strict=True)],
    )
    agreement = result.agreement
    return Page(
        title="Concordance",
        headline=(
            f"Biopsy and surgery agree in {agreement.count:,} of {format_count(agreement.total, 'patient')}: "
            f"{share(agreement)}."
        ),
        sentences=list(_build_summary(result)),
        sections={
            "Biopsy against surgery": [contingency_table],
            "The model against the pathologist": list(_build_model_section(result.model))
            if result.model
            else [],
        },
        method=[
            "Surgery is the reference, and each patient counts once. Shares have exact intervals. Kappa "
            "has its large-sample interval, or a Jeffreys interval if disagreements, or agreements outside "
            "the commonest category, are few.",
            "McNemar's test is exact; with more than two categories it is Bowker's test of symmetry. "
            "Neither can show that there is no bias.",
            "Balanced accuracy is the mean of sensitivity and specificity. The model and the pathologist are "
            "compared on the same patients, by DeLong's paired test and, within each class, by McNemar's.",
        ],
    )


def _build_summary(result: Concordance) -> Iterator[str]:
    weighted = (
        f", and {format_with_ci(result.weighted_kappa)} with quadratic weights"
        if result.weighted_kappa
        else ""
    )
    yield f"Cohen's kappa is {format_with_ci(result.kappa)}{weighted}. {result.kappa.note or ''}".strip()
    if result.agreement.count < result.agreement.total:
        yield _describe_disagreements(result)
    if (model := result.model) is None or model.auc.estimate is None:
        return
    yield (
        f"Against surgery the model has AUC {format_with_ci(model.auc)} in "
        f"{format_count(model.cases, 'patient')} with a score."
    )
    if model.model and model.balanced_accuracy_difference and model.threshold is not None:
        yield (
            f"At or above {format_score(model.threshold)} its balanced accuracy is "
            f"{format_fixed(model.model.balanced_accuracy.estimate)}, and the pathologist's is "
            f"{format_fixed(model.pathologist.balanced_accuracy.estimate)}: a difference of "
            f"{format_with_test(model.balanced_accuracy_difference)}."
        )
    else:
        yield "Give a threshold to compare its calls with the pathologist's."
    if rescued := model.rescued:
        yield (
            f"It flags {rescued.count:,} of the {rescued.total:,} that the biopsy missed "
            f"({format_percent(rescued.estimate)})."
        )


def _describe_disagreements(result: Concordance) -> str:
    symmetry_p_value = result.mcnemar.p_value
    verdict = "lean one way" if is_significant(symmetry_p_value) else "show no clear direction"
    if result.categories != ("negative", "positive"):
        return f"The disagreements {verdict} (test of symmetry {format_p_clause(symmetry_p_value)})."
    return (
        f"The biopsy was negative in {result.table[0][1]:,} who were positive at surgery, and positive in "
        f"{result.table[1][0]:,} who were negative. These {verdict} (McNemar "
        f"{format_p_clause(symmetry_p_value)})."
    )


def _build_model_section(result: ModelAgainstPathologist) -> Iterator[Part]:
    readers = {"Pathologist": result.pathologist} | ({"Model": result.model} if result.model else {})
    rows = [
        [
            name,
            format_proportion_cell(accuracy.sensitivity),
            format_proportion_cell(accuracy.specificity),
            format_estimate_cell(accuracy.balanced_accuracy),
        ]
        for name, accuracy in readers.items()
    ]
    tests = (result.mcnemar_sensitivity, result.mcnemar_specificity, result.balanced_accuracy_difference)
    if result.model:
        rows.append(
            ["p for the difference", *(format_p_value(test.p_value if test else None) for test in tests)]
        )
    yield Table(["Against surgery", "Sensitivity", "Specificity", "Balanced accuracy"], rows)

    forest_rows: list[tuple[str, Estimate | None]] = []
    for measure in ("sensitivity", "specificity", "balanced_accuracy"):
        forest_rows.append((measure.replace("_", " ").capitalize(), None))
        for name, accuracy in readers.items():
            if value := getattr(accuracy, measure):
                forest_rows.append(
                    (name, Estimate(estimate=value.estimate, lower=value.lower, upper=value.upper))
                )
    yield Forest("accuracy", "Accuracy against surgery, with 95% intervals.", "Share correct", forest_rows)
    medians = [cell.median_score for cell in result.scores]
    cells_with_medians = zip(
        result.scores, format_aligned(medians, max(map(abs, medians), default=0)), strict=True
    )
    yield Table(
        ["Surgery", "Biopsy", "Patients", "Median score"],
        [
            [cell.surgery, cell.biopsy, format_count(cell.cases), median]
            for cell, median in cells_with_medians
        ],
        labels=2,
    )
