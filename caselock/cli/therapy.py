"""Commands on therapy recommendations."""

from typing import TYPE_CHECKING, Any

import click

from caselock.cli.output import (
    Command,
    add_json_option,
    open_study,
    print_api_result,
)
from caselock.cli.paths import DIRECTORY, FILE, NEW_FILE
from caselock.cli.tables import add_table_options

if TYPE_CHECKING:
    from caselock.tasks.ingestion.source import Source

_LEARNERS = "shrinkage, lightgbm, catboost, xgboost, neural_network, linear, random_forest, svr, causal_tree"


def _normalise_choice(
    context: click.Context, option: click.Parameter, value: str | tuple[str, ...] | None
) -> Any:
    if isinstance(value, tuple):
        return tuple(_normalise_choice(context, option, choice) for choice in value)
    return value and value.lower().replace("-", "_")


@click.group()
def therapy() -> None:
    """Evaluate a recommender of neoadjuvant therapy. Built with PriorLabs-TabPFN."""


_SHARED_OPTIONS = (
    click.option(
        "--settings", type=FILE, metavar="FILE", help="A caselock.toml. Default: the therapy template."
    ),
    click.option("--plan", multiple=True, metavar="NAME", help="The plans to use. It repeats."),
    click.option(
        "--categorical", multiple=True, metavar="COLUMNS", help="Features whose numbers are categories."
    ),
    click.option("--exclude", multiple=True, metavar="COLUMNS", help="Leave these out of the features."),
    click.option("--outcome", type=click.Choice(["rcb", "pcr"], False), help="Default: rcb, if FILE has it."),
    click.option(
        "--strategy",
        callback=_normalise_choice,
        metavar="NAME",
        help="single (the default, the paper's) or per_plan.",
    ),
    click.option("--weights", metavar="FILE", help="TabPFN's. Default: v2, from the hub."),
    click.option("--device", metavar="NAME", help="For TabPFN. Default: a GPU, if there is one."),
    click.option(
        "--min-similar", type=int, help="Similar patients who must have received a plan. Default: 10."
    ),
    click.option("--randomised", is_flag=True, help="Plans were given at random."),
    click.option("--folds", type=int, help="Default: 5."),
    click.option("--seed", type=int, help="Default: 0."),
    click.option("--report", type=NEW_FILE, metavar="PAGE.html", help="Write a page, with JSON beside it."),
    click.option("--figures", type=DIRECTORY, metavar="DIR", help="As SVG."),
)


def _add_shared_options(command: Command) -> Command:
    for add_option in reversed(_SHARED_OPTIONS):
        command = add_option(command)
    return command


@therapy.command()
@click.option("--external", type=FILE, metavar="TABLE", help="A cohort to test on, once.")
@click.option("--feature", multiple=True, metavar="COLUMNS", help="A name, NAME* or FIRST..LAST. It repeats.")
@click.option("--signed", multiple=True, metavar="COLUMNS", help="May be negative, though none is in FILE.")
@click.option(
    "--learner", callback=_normalise_choice, metavar="NAME", help=f"tabpfn (the default), {_LEARNERS}."
)
@click.option(
    "--compare",
    multiple=True,
    callback=_normalise_choice,
    metavar="LEARNER",
    help="Another to show beside it. It repeats.",
)
@click.option(
    "--repeats", type=int, help="Splits into folds. Default: 20; fewer for TabPFN or many patients."
)
@click.option("--patients", type=NEW_FILE, metavar="FILE.csv", help="Each one's predictions and advice.")
@click.option("--save-model", type=NEW_FILE, metavar="FILE.caselock", help="For `caselock model predict`.")
@_add_shared_options
@add_table_options
def evaluate(source: Source, options: dict[str, Any]) -> None:
    """Cross-validate a recommender, and judge its policy against observed care.

    FILE has a row for each patient: the features, the plan in received (or a 0/1 column for each plan), and
    rcb, response (1 = pCR) or both.
    """
    from caselock.api.therapy import evaluate_therapy

    print_api_result(evaluate_therapy(source, progress=True, **options))


@therapy.command()
@click.option("--external", type=FILE, metavar="TABLE", help="A second cohort, to test within and on.")
@click.option(
    "--feature-set",
    multiple=True,
    metavar="SET=COLUMNS",
    help="COLUMNS is a name, NAME* or FIRST..LAST. It repeats.",
)
@click.option(
    "--learner",
    multiple=True,
    callback=_normalise_choice,
    metavar="NAME",
    help=f"It repeats. Default: all that are available of tabpfn, {_LEARNERS}.",
)
@click.option("--repeats", type=int, help="Splits into folds. Default: 5; fewer for many patients.")
@_add_shared_options
@add_table_options
def compare(source: Source, options: dict[str, Any]) -> None:
    """Compare every learner on every feature set, as in Table 3 of the FDR paper.

    FILE is as for `therapy evaluate`.
    """
    from caselock.api.therapy import compare_therapy
    from caselock.reports.evidence.therapy_comparison import format_cau_lines

    feature_sets: dict[str, list[str]] = {}
    for name, _, columns in (pair.partition("=") for pair in options.pop("feature_set", ())):
        if not columns:
            raise click.UsageError("Write --feature-set as SET=COLUMNS, as in clinical=age..grade.")
        feature_sets.setdefault(name.strip(), []).append(columns)
    result = compare_therapy(source, feature_set=feature_sets, progress=True, **options)
    print_api_result(result, *format_cau_lines(result.raw.result))


@click.command()
@click.argument("case_id")
@click.option("--by", metavar="NAME", help="Who looks, for the log. Default: the system's user.")
@click.option("--reason", help="Why, for the log of an unblinding.")
@add_json_option
def board(case_id: str, by: str | None, reason: str | None) -> None:
    """One patient's therapy advice, for the tumour board. It is logged."""
    print_api_result(open_study().report_board(case_id, by=by, reason=reason))
