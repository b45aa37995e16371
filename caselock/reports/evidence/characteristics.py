"""The table of cohort characteristics, as its own page and as a section of others."""

from collections.abc import Iterator

from caselock.reports.formats import format_count, format_fixed, format_p_value, format_percent, join_with_and
from caselock.reports.page import Cell, Page, Part, Table
from caselock.schemas.evidence.characteristics import (
    Characteristic,
    Characteristics,
    LevelCount,
    VariableSummary,
)

SECTION_TITLE = "Cohort characteristics"
_IMBALANCE = 0.1
_SUPPRESSED = "suppressed"


def build_page(result: Characteristics) -> Page:
    """Describe the page for `result`."""
    everyone, *groups = result.groups
    headline = f"The table describes {format_count(everyone.patients, 'patient')}"
    if groups:
        compared = [d for row in result.variables if (d := row.standardised_difference) is not None]
        headline += f" in {len(groups)} groups"
        if compared:
            headline += (
                f", with a standardised difference above {_IMBALANCE} in "
                f"{sum(difference > _IMBALANCE for difference in compared)} of "
                f"{format_count(len(compared), 'variable')}"
            )
    sizes = join_with_and([f"{group.name} ({group.patients:,})" for group in groups]) if groups else ""
    return Page(
        title="Characteristics",
        headline=f"{headline}.",
        sentences=[f"By {result.by}: {sizes}."] * bool(groups)
        + [_describe_variable(v) for v in result.variables],
        sections={SECTION_TITLE: build_characteristics_section(result)},
        method=[
            "Each patient counts once. A standardised difference is the difference of two groups' means over "
            "their pooled standard deviation, or for a category Yang and Dalton's distance. With more than "
            "two groups, the largest is shown. Unlike a p-value it does not depend on the cohort's size, "
            "and "
            f"above {_IMBALANCE} it is usually taken as an imbalance.",
            "Numbers are compared by the Kruskal-Wallis test. Categories are compared by Pearson's "
            "chi-square "
            "test, or by Fisher's if an expected count is under 5. The p-values are not adjusted.",
        ],
    )


def build_characteristics_section(result: Characteristics) -> list[Part]:
    """Return the table of `result`, followed by its legend."""
    head = ["Variable", "Value"]
    for group in result.groups:
        prefix = f"{result.by}: " if group.name.isdigit() else ""
        head.append(f"{prefix}{group.name} (n\u00a0=\u00a0{group.patients:,})")
    if result.by:
        head += ["Standardised difference", "p"]
    rows = [row[: len(head)] for variable in result.variables for row in _build_rows(variable)]
    legend = "Percentages are of the patients whose value is known."
    if any(variable.suppressed for variable in result.variables):
        legend += (
            f" A cell with under {result.min_group_size} patients is suppressed, with the cells, differences "
            "and tests that would reveal it."
        )
    return [Table(head, rows, labels=2), legend]


def _build_rows(variable: Characteristic) -> Iterator[list[Cell]]:
    summaries, lines = variable.summaries, list[list[Cell]]()
    if variable.kind == "number":
        lines.append([("Median", "IQR"), *map(_format_quartiles, summaries)])
    for cells in zip(*(summary.levels for summary in summaries), strict=True):
        lines.append([cells[0].level, *map(_format_level, cells)])
    if summaries[0].missing:
        lines.append(["Missing", *(format_count(summary.missing) for summary in summaries)])
    difference = variable.standardised_difference
    comparison = [
        "" if difference is None else f"{difference:.2f}",
        "" if variable.p_value is None else format_p_value(variable.p_value),
    ]
    for index, line in enumerate(lines):
        yield ["", *line, "", ""] if index else [variable.variable, *line, *comparison]


def _format_number(value: float | None) -> str:
    """Four digits have no separator, since they may be a year."""
    return f"{value:.4g}" if value is not None and abs(value) < 9999 else format_fixed(value, 0)


def _format_quartiles(summary: VariableSummary) -> tuple[str, str]:
    if summary.median is None:
        return _SUPPRESSED if summary.known else "", ""
    quartiles = " to ".join(map(_format_number, (summary.lower_quartile, summary.upper_quartile)))
    return _format_number(summary.median), quartiles


def _format_level(cell: LevelCount) -> str:
    if cell.count is None:
        return _SUPPRESSED
    return "" if cell.fraction is None else f"{cell.count:,} ({format_percent(cell.fraction)})"


def _describe_variable(variable: Characteristic) -> str:
    overall = variable.summaries[0]
    text = join_with_and(
        [f"{cell.level} in {_format_level(cell)}" for cell in overall.levels] or ["no value"], 6
    )
    if variable.kind == "number":
        median, quartiles = _format_quartiles(overall)
        text = f"median {median}" + f" (IQR {quartiles})" * bool(quartiles)
    if overall.missing:
        text += f"; {overall.missing:,} missing"
    if (difference := variable.standardised_difference) is not None:
        text += f"; standardised difference {difference:.2f}"
    return f"{variable.variable}: {text}."
