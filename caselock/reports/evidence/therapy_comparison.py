"""The page that compares learners and feature sets: Table 3 and Figure 2 of Vu and others (2025)."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from caselock.reports.formats import format_count, format_fixed, format_percent, join_with_and
from caselock.reports.page import Cell, Facts, Page, Panels, Part, Picture, Table
from caselock.reports.therapy import policy
from caselock.reports.therapy.formatting import MEASURES, format_cell, format_change
from caselock.runtime.names import join_names
from caselock.schemas.attribution import list_attributions
from caselock.schemas.estimates import Estimate
from caselock.schemas.policy import Outcome
from caselock.schemas.therapy import format_learner
from caselock.schemas.therapy_comparison import ComparisonCell, Evaluation, LearnerComparison

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TITLES: dict[Evaluation, str] = {
    "training": "Training",
    "external": "External",
    "pooled": "Pooled",
    "transfer": "Transfer",
}


def build_page(result: LearnerComparison) -> Page:
    """Return the report page of `result`."""
    better_count = sum(_is_better(cell.leading_difference, result.outcome) for cell in result.cells)
    cell_count = format_count(len(result.cells), "combination")
    sections: dict[str, list[Part]] = {
        "CAU of the plain best prediction": [
            "In percentage points, with 95% intervals. Training, external and pooled are cross-validated; "
            "transfer is trained on the first table and tested on the second.",
            _build_cau_table(result),
        ]
    }
    for evaluation, cohort in result.evaluations.items():
        cells = [cell for cell in result.cells if cell.evaluation == evaluation]
        sections[f"{_TITLES[evaluation]}: {cohort.name}"] = [
            f"{format_count(cohort.patients, 'patient')}. Splits averaged: {cohort.runs}. A change is in the "
            f"{MEASURES[result.outcome]}, against observed care.",
            _build_detail_table(cells, result.outcome),
            Panels([_build_following_picture(cells, name, result.outcome) for name in result.feature_sets]),
        ]
    features = [(name, f"{join_names(members, 100)}.") for name, members in result.feature_sets.items()]
    return Page(
        title="Therapy learners and feature sets",
        headline=(
            f"In {better_count:,} of {cell_count}, the best supported plan is estimated to beat observed "
            "care, without allowance for multiple tests."
            if better_count
            else f"In none of {cell_count} is the best supported plan shown to beat observed care."
        ),
        sentences=list(_build_sentences(result)),
        sections={**sections, "Feature sets": [Facts(features)]},
        method=[
            "The plain best prediction is the paper's policy: the plan with the best predicted outcome, "
            "whatever the rules and the evidence. The best supported plan is the best of those that are "
            "eligible and that enough similar patients received, without the test of stability of an "
            f"evaluation of one learner. All cells of a table have the same patients and {result.folds} "
            "folds, and their values are adjusted for the features of every set.",
            *policy.METHOD,
        ],
    )


def _is_better(difference: Estimate, outcome: Outcome) -> bool:
    if difference.lower is None or difference.upper is None:
        return False
    return difference.lower > 0 if outcome == "pcr" else difference.upper < 0


def _build_sentences(result: LearnerComparison) -> Iterator[str]:
    for name in result.feature_sets:
        if caus := [
            c.cau.estimate for c in result.cells if c.feature_set == name and c.cau.estimate is not None
        ]:
            lowest, highest = (format_change(cau, "pcr") for cau in (min(caus), max(caus)))
            yield f'With the feature set "{name}", the CAU is from {lowest} to {highest} points.'
    unanswered_count = sum(cell.plain_difference.lower is None for cell in result.cells)
    yield (
        "The CAU rewards prognosis, and is no evidence of an effect. The data cannot judge the plain best "
        f"prediction in {unanswered_count:,} of the combinations."
    )
    if violations := [cell.ineligible_share for cell in result.cells if cell.ineligible_share]:
        yield f"It breaks an eligibility rule for up to {format_percent(max(violations))} of the patients."
    yield "The highest of many results is optimistic. A learner that is chosen from them needs a new cohort."
    for reason in dict.fromkeys(result.not_run.values()):
        names = [format_learner(learner) for learner, cause in result.not_run.items() if cause == reason]
        yield f"Not run: {join_with_and(names)}. {reason}"
    yield from list_attributions(result.learners)


def _build_cau_table(result: LearnerComparison) -> Table:
    caus = {(cell.evaluation, cell.feature_set, cell.learner): cell.cau for cell in result.cells}
    rows: list[list[Cell]] = [
        [
            (format_learner(learner), name),
            *(format_cell(caus[evaluation, name, learner], "pcr", True) for evaluation in result.evaluations),
        ]
        for name in result.feature_sets
        for learner in result.learners
    ]
    return Table(["Learner", *(_TITLES[evaluation] for evaluation in result.evaluations)], rows)


def format_cau_lines(result: LearnerComparison) -> list[str]:
    """Return the table of CAUs for a terminal, without the intervals."""
    table = _build_cau_table(result)
    labels = [", ".join(row[0]) for row in table.rows]
    values = [[cell if isinstance(cell, str) else cell[0] for cell in row[1:]] for row in table.rows]
    return [
        label.ljust(max(map(len, labels))) + "".join(value.rjust(10) for value in row)
        for label, row in zip(["CAU, points", *labels], [table.head[1:], *values], strict=True)
    ]


def _build_detail_table(cells: Sequence[ComparisonCell], outcome: Outcome) -> Table:
    def format_difference(difference: Estimate) -> Cell:
        return "cannot answer" if difference.lower is None else format_cell(difference, outcome, True)

    rows: list[list[Cell]] = [
        [
            (format_learner(cell.learner), cell.feature_set),
            format_fixed(cell.auc),
            format_fixed(cell.recovery_ratio.estimate, 2),
            format_percent(cell.ineligible_share),
            format_difference(cell.plain_difference),
            format_difference(cell.leading_difference),
        ]
        for cell in cells
    ]
    head = ["Learner", "AUC for pCR", "Recovery ratio", "Breaks a rule", "Change, plain", "Change, supported"]
    return Table(head, rows)


def _build_following_picture(cells: Sequence[ComparisonCell], feature_set: str, outcome: Outcome) -> Picture:
    selected = [cell for cell in cells if cell.feature_set == feature_set]

    def draw_following() -> Figure:
        from caselock.reports.figures.therapy import plot_following

        return plot_following({format_learner(cell.learner): cell for cell in selected}, outcome)

    index = list(dict.fromkeys(cell.feature_set for cell in cells)).index(feature_set) + 1
    caption = (
        f"{feature_set}: patients who did and did not receive the plain best prediction, with 95% intervals."
    )
    return Picture(f"{selected[0].evaluation}-following-{index}", caption, draw_following)
