"""The page that compares risk scores by C-index."""

from caselock.reports.evidence.components import describe_better_model, is_significant
from caselock.reports.formats import format_count, format_p_value, format_with_ci, format_with_test
from caselock.reports.page import Cell, Forest, Page, Table, format_estimate_cell
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.comparison import SurvivalComparison


def build_page(result: SurvivalComparison) -> Page:
    """Describe the page for `result`."""
    first_model = result.models[0].model
    forest_rows: list[tuple[str, Estimate | None]] = [(model.model, model.c_index) for model in result.models]
    rows: list[list[Cell]] = [
        [
            ""
            if index
            else (
                cohort.name,
                f"{format_count(cohort.cases, 'patient')}, {format_count(cohort.events, 'event')}",
            ),
            row.model,
            format_estimate_cell(row.c_index),
            format_estimate_cell(difference := row.c_index_difference),
            *(map(format_p_value, (difference.p_value, row.p_value_holm)) if difference else ("", "")),
        ]
        for cohort in (result, *result.cohorts)
        for index, row in enumerate(cohort.models)
    ]
    return Page(
        title="Model comparison",
        headline=_build_headline(result),
        sentences=[
            *(f"{model.model}: C-index {format_with_ci(model.c_index)}." for model in result.models),
            *result.notes,
        ],
        sections={
            "Discrimination": [
                Forest("c-index", "C-index of each model.", "C-index", forest_rows, reference=0.5),
                Table(["Cohort", "Model", "C-index", f"Lead of {first_model}", "p", "Holm"], rows, labels=2),
            ]
        },
        method=[
            "Every model is judged on the same patients by Harrell's C-index. Intervals and tests rest on "
            f"the variance of {result.resamples:,} bootstrap resamples, which the models share. Holm's "
            "method adjusts for the number of models. A test that is not significant does not show that two "
            "models are equally good."
        ],
    )


def _build_headline(result: SurvivalComparison) -> str:
    first, *others = result.models
    if len(others) == 1 and (difference := others[0].c_index_difference):
        return (
            f"{describe_better_model(first.model, others[0].model, difference)} "
            f"In {format_count(result.cases, 'patient')} with {format_count(result.events, 'event')}, the "
            f"C-index of {first.model} minus that of {others[0].model} is {format_with_test(difference)}."
        )
    differing_count = sum(is_significant(model.p_value_holm) for model in others)
    return (
        f"{first.model} has C-index {format_with_ci(first.c_index)}. After Holm's adjustment, "
        f"{differing_count} of {len(others)} other models differ from it."
    )
