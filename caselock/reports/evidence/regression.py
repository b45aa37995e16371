"""Sentences and tables that the logistic, Cox and Fine-Gray regressions share."""

from collections.abc import Iterator, Mapping

from caselock.reports.evidence.components import format_chi_square, format_ratio_cell
from caselock.reports.formats import format_fixed, format_p_value, format_with_test
from caselock.reports.page import Forest, Part, Table
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.association import PRODUCT_SIGN, ChiSquare, Interaction, Regression

TERMS_METHOD = (
    "Numbers enter linearly. A category is compared with its reference level, which by default is the "
    "commonest. In an interaction, a measurement is centred at its median."
)
MAX_TERMS_IN_SUMMARY = 12


def format_ratio(value: Estimate) -> str:
    """Return an odds or hazard ratio with its interval and p-value, for a sentence."""
    return "not finite" if value.estimate is None else format_with_test(value, 2)


def build_ratio_table(columns: Mapping[str, Mapping[str, Estimate]]) -> Table:
    """Tabulate the ratios of each titled model in `columns`, with a row for each term's label."""
    labels = dict.fromkeys(label for ratios in columns.values() for label in ratios)
    rows = [
        [label, *(format_ratio_cell(ratios.get(label)) for ratios in columns.values())] for label in labels
    ]
    return Table(["Term", *columns], rows)


def build_tests_table(label_header: str, tests: Mapping[str, ChiSquare]) -> Table:
    """Tabulate the named chi-square `tests`."""
    return Table(
        [label_header, "\u03c7\u00b2", "df", "p"],
        [
            [name, format_fixed(test.chi_square, 2), str(test.df), format_p_value(test.p_value)]
            for name, test in tests.items()
        ],
    )


def describe_interactions(model: Regression, measure: str) -> Iterator[str]:
    """Yield a sentence for each interaction of `model`. `measure` names its ratios, such as "odds ratio"."""
    for interaction in model.interactions:
        yield (
            f"Interaction of {interaction.variable} and {interaction.modifier}, on the {measure}: "
            f"{_format_test(interaction)}."
        )


def build_joint_tests_section(model: Regression, measure: str, figure_name: str) -> Iterator[Part]:
    """Yield the tests of the variables with several terms in `model`, and a plot of each interaction.

    `measure` labels the plots' axis, and `figure_name` is the start of their names.
    """
    if tests := {
        name: test for name, test in model.joint_tests.items() if test.df > 1 or PRODUCT_SIGN in name
    }:
        yield build_tests_table("All terms together, adjusted", tests)
    for number, interaction in enumerate(model.interactions, 1):
        rows: dict[tuple[str, str], tuple[str, Estimate | None]] = {}
        for ratio in interaction.ratios:
            rows[ratio.label, ""] = ratio.label, None
            rows[ratio.label, ratio.modifier_value] = (
                f"{interaction.modifier} = {ratio.modifier_value}",
                ratio.ratio,
            )
        caption = (
            f"Effect of {interaction.variable} by {interaction.modifier}. "
            f"Interaction: {_format_test(interaction)}."
        )
        if rows:
            yield Forest(
                f"{figure_name}-interaction-{number}", caption, measure, [*rows.values()], 1, ratio=True
            )


def _format_test(interaction: Interaction) -> str:
    return format_chi_square(interaction.test) if interaction.test else "it cannot be tested"
