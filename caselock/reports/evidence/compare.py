"""The page that compares models by AUC."""

from collections.abc import Iterator

from caselock.reports.evidence.components import (
    AUC_METHOD,
    build_zones_table,
    describe_better_model,
    describe_thresholds,
    describe_zones,
    format_chi_square,
    is_significant,
)
from caselock.reports.formats import (
    format_count,
    format_fixed,
    format_p_clause,
    format_p_value,
    format_percent,
    format_with_ci,
    format_with_test,
)
from caselock.reports.page import Forest, Page, Part, Table, format_estimate_cell
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.comparison import CohortComparison, Comparison, ModelInCohort

_MAX_FOREST_ROWS = 40
_MIN_PAIRS = 6
"""With fewer, the two-sided signed-rank test cannot reach 0.05."""
_ACROSS_METHOD = (
    "Across held-out cohorts, rank 1 is the highest AUC. Wilcoxon's signed-rank test is exact, and takes "
    "the cohorts, or the tasks' mean AUCs, as independent. BRAVE's one-sided form is shown beside it."
)
_TASK_GAIN_METHOD = (
    "A task's gain is the difference between two models' AUCs, averaged over the task's cohorts. Its "
    "interval and test are DeLong's paired ones. They cover the sampling of these cohorts' patients, and "
    "neither other cohorts nor another run of training."
)


def build_page(result: Comparison) -> Page:
    """Describe the page for `result`."""
    first_model = result.models[0].model
    unique_misses = sum(
        decisions.missed_by_this_alone for decisions in result.decisions if decisions.model == first_model
    )
    return Page(
        title="Model comparison",
        headline=_build_headline(result)
        + (f" Positives that only {first_model} rules out: {unique_misses:,}." if unique_misses else ""),
        sentences=list(_build_summary(result)),
        missed=bool(unique_misses),
        sections={
            "Across cohorts": list(_build_across_cohorts_section(result))
            if len(result.ranked_cohorts) > 1
            else [],
            "Gain by task": list(_build_task_gain_section(result)),
            "Within each cohort": list(_build_within_cohorts_section(result)),
            "At each lock's thresholds": [
                *(
                    f"{decisions.model}: {describe_thresholds(decisions.thresholds)}."
                    for decisions in result.decisions
                ),
                build_zones_table(
                    "Lock", [(decisions.model, decisions.at_thresholds) for decisions in result.decisions]
                ),
            ]
            if result.decisions
            else [],
        },
        method=[
            f"Every model is judged on the same cases, and {first_model} is compared with each of the "
            "others. Within a cohort the test is DeLong's paired one. Holm's method adjusts for the number "
            "of comparisons. A test that is not significant does not show that two models are equally good.",
            *[_ACROSS_METHOD] * (len(result.ranked_cohorts) > 1),
            *[_TASK_GAIN_METHOD] * any(row.p_value_holm is not None for row in result.task_gains),
            AUC_METHOD,
        ],
    )


def _get_primary_comparison(result: Comparison) -> CohortComparison | None:
    """Return the pooled or only comparison if the cohorts are too few to rank, and otherwise None."""
    if len(result.ranked_cohorts) >= _MIN_PAIRS or result.cases is None:
        return None
    return result.pooled or (result.cohorts[0] if len(result.cohorts) == 1 else None)


def _format_auc_difference(row: ModelInCohort) -> str:
    difference = row.auc_difference
    return (
        "0"
        if difference is None or (difference.estimate == 0 and difference.se is None)
        else format_with_test(difference)
    )


def _build_headline(result: Comparison) -> str:
    if len(result.decisions) > 1 and all(lock.at_thresholds.coverage for lock in result.decisions):
        outcomes = (
            f"{lock.model} rules out {format_percent(coverage.estimate)} and misses "
            f"{lock.at_thresholds.missed_positives:,}"
            for lock in result.decisions
            if (coverage := lock.at_thresholds.coverage)
        )
        return f"On the same cases, {'; '.join(outcomes)}."
    if (primary := _get_primary_comparison(result)) is None:
        best_rank = min(model.mean_rank for model in result.models)
        names = " and ".join(model.model for model in result.models if model.mean_rank == best_rank)
        cohorts = format_count(len(result.ranked_cohorts), "cohort")
        return f"Ranked best over {cohorts}: {names}, with a mean rank of {best_rank:.2f}."
    first, *others = primary.models
    if len(others) == 1:
        [other] = others
        verdict = describe_better_model(first.model, other.model, other.auc_difference)
        cases = format_count(primary.cases or 0, "case")
        return (
            f"{verdict} In {cases}, the AUC of {first.model} minus that of {other.model} is "
            f"{_format_auc_difference(other)}."
        )
    differing_count = sum(is_significant(model.p_value_holm) for model in others)
    return (
        f"{first.model} has AUC {format_with_ci(first.auc)}. After Holm's adjustment, {differing_count} of "
        f"{len(others)} other models differ from it."
    )


def _build_summary(result: Comparison) -> Iterator[str]:
    first_model, primary = result.models[0].model, _get_primary_comparison(result)
    for row in primary.models if primary else ():
        difference_text = (
            f"; {first_model} minus this is {_format_auc_difference(row)}" if row.auc_difference else ""
        )
        yield f"{row.model}: AUC {format_with_ci(row.auc)}{difference_text}."
    for index, model in enumerate(() if primary else result.models):
        comparison_text = ""
        if wilcoxon := model.wilcoxon:
            significant_count = sum(
                is_significant(cohort.models[index].p_value_holm) for cohort in result.ranked_cohorts
            )
            paired = (
                f" DeLong's test finds a difference in {format_count(significant_count, 'cohort')}."
                if result.cases
                else ""
            )
            comparison_text = (
                f" {first_model} is higher in {wilcoxon.wins} and lower in {wilcoxon.losses} of "
                f"{wilcoxon.pairs} {'tasks' if result.tasks else 'cohorts'} "
                f"(Wilcoxon {format_p_clause(wilcoxon.p_value)}).{paired}"
            )
        yield (
            f"{model.model}: mean AUC {format_fixed(model.mean_auc)}, mean rank "
            f"{model.mean_rank:.2f}.{comparison_text}"
        )
    if not primary and (result.tasks or len(result.ranked_cohorts)) < _MIN_PAIRS:
        yield f"With fewer than {_MIN_PAIRS} pairs, Wilcoxon's test cannot be significant."
    for lock in result.decisions:
        unique_misses_text = (
            f" It alone misses {lock.missed_by_this_alone:,}." if lock.missed_by_this_alone else ""
        )
        yield f"{lock.model}: {describe_zones(lock.at_thresholds)}.{unique_misses_text}"
    yield from result.notes


def _build_across_cohorts_section(result: Comparison) -> Iterator[Part]:
    rows = []
    for model in result.models:
        tests = [""] * 4
        if wilcoxon := model.wilcoxon:
            p_values = wilcoxon.p_value, wilcoxon.p_value_holm, wilcoxon.p_value_one_sided
            tests = [format_fixed(wilcoxon.median_difference), *map(format_p_value, p_values)]
        rows.append([model.model, format_fixed(model.mean_auc), f"{model.mean_rank:.2f}", *tests])
    yield Table(
        ["Model", "Mean AUC", "Mean rank", "Median lead of the first", "Wilcoxon p", "Holm", "One-sided"],
        rows,
    )
    if result.friedman:
        yield f"Friedman's test that all rank alike: {format_chi_square(result.friedman)}."
    if not _get_primary_comparison(result):
        ranks = [(model.model, Estimate(estimate=model.mean_rank)) for model in result.models]
        yield Forest(
            "mean-ranks", "Mean ranks. Lower is better.", "Mean rank", ranks, (len(ranks) + 1) / 2, digits=2
        )


def _build_task_gain_section(result: Comparison) -> Iterator[Part]:
    first_model = result.models[0].model
    for number, other in enumerate(result.models[1:] if result.task_gains else (), 1):
        gains = sorted(
            (row for row in result.task_gains if row.model == other.model),
            key=lambda row: row.auc - row.first_auc,
        )
        is_tested = any(row.p_value_holm is not None for row in gains)
        if is_tested:
            higher = [row.first_auc > row.auc for row in gains if is_significant(row.p_value_holm)]
            yield (
                f"After Holm's adjustment, {first_model} is better than {other.model} in {sum(higher)} of "
                f"{format_count(len(gains), 'task')}, and worse in {higher.count(False)}."
            )
        caption = f"The AUC of {first_model} minus that of {other.model}, by task."
        yield Forest(f"task-gains-{number}", caption, "Gain in AUC", [(r.task, r.gain) for r in gains], 0)
        yield Table(
            ["Task", "AUCs averaged", first_model, other.model, *["p", "Holm"] * is_tested],
            [
                [
                    row.task,
                    format_count(row.cohorts),
                    *map(format_fixed, (row.first_auc, row.auc)),
                    *map(format_p_value, (row.gain.p_value, row.p_value_holm) * is_tested),
                ]
                for row in gains
            ],
        )


def _build_within_cohorts_section(result: Comparison) -> Iterator[Part]:
    forest_rows: list[tuple[str, Estimate | None]] = []
    cohorts = [*result.cohorts, *filter(None, [result.pooled])]
    for cohort in cohorts:
        forest_rows += [(cohort.name, None)] * (len(cohorts) > 1) + [(m.model, m.auc) for m in cohort.models]
    if len(forest_rows) <= _MAX_FOREST_ROWS:
        yield Forest("auc", "AUC of each model.", "AUC", forest_rows)
    yield Table(
        ["Cohort", "Model", "AUC", "Rank", f"Lead of {result.models[0].model}", "p", "Holm"],
        [
            [
                "" if index else (cohort.name, format_count(cohort.cases, "case") if cohort.cases else ""),
                row.model,
                format_estimate_cell(row.auc),
                f"{row.rank:g}",
                format_estimate_cell(difference := row.auc_difference),
                *(map(format_p_value, (difference.p_value, row.p_value_holm)) if difference else ("", "")),
            ]
            for cohort in cohorts
            for index, row in enumerate(cohort.models)
        ],
        labels=2,
    )
