"""The evidence analyses. Each is an `analyze` command for a table, and a `report` command for a workspace."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from caselock.cli.output import (
    add_json_option,
    open_study,
    print_api_result,
)
from caselock.cli.paths import DIRECTORY, NEW_FILE
from caselock.cli.tables import add_table_options

if TYPE_CHECKING:
    from caselock.tasks.ingestion.source import Source

Option = Callable[[Callable[..., None]], Callable[..., None]]
_FRACTION = click.FloatRange(0, 1, min_open=True)


def _make_repeatable_option(name: str, text: str, metavar: str = "COLUMN") -> Option:
    return click.option(name, multiple=True, metavar=metavar, help=f"{text} Can be repeated.")


_COHORT = _make_repeatable_option("--cohort", "Use only this cohort.", "NAME")
_SEED = click.option("--seed", type=int, help="The seed for resampling and folds. Default: 0.")
_CATEGORICAL = _make_repeatable_option("--categorical", "A variable whose numbers are categories.")
_ADJUST = _make_repeatable_option("--adjust", "A covariate.")
_FORMULA = (
    _ADJUST,
    _CATEGORICAL,
    _make_repeatable_option("--reference", "A category's reference level.", "COLUMN=LEVEL"),
    _make_repeatable_option("--per", "The change that a ratio refers to, as in age=10.", "COLUMN=NUMBER"),
    _make_repeatable_option("--interaction", "Let a variable's effect depend on another.", "COLUMN:MODIFIER"),
    click.option(
        "--strata", metavar="COLUMN", help="Compare patients only within a stratum, such as a site."
    ),
)
_FIGURES = click.option(
    "--figures",
    type=DIRECTORY,
    metavar="DIR",
    help="Write each figure as SVG.",
)
_THRESHOLDS = (
    click.option("--rule-out", type=float, metavar="SCORE", help="A fixed rule-out threshold."),
    click.option("--rule-in", type=float, metavar="SCORE", help="A fixed rule-in threshold."),
    click.option(
        "--npv", type=_FRACTION, help="Certify a rule-out threshold for this NPV on the internal cohort."
    ),
    click.option("--sensitivity", type=_FRACTION, help="Certify it for this sensitivity. With --npv: 0.95."),
    click.option(
        "--ppv", type=_FRACTION, help="Certify a rule-in threshold for this PPV on the internal cohort."
    ),
    click.option(
        "--prevalence", type=_FRACTION, help="The expected prevalence. Default: the internal cohort's."
    ),
)
_TABLE_OPTIONS = (
    click.option("--report", type=NEW_FILE, metavar="PAGE.html", help="Write a page, with JSON beside it."),
    _FIGURES,
    _make_repeatable_option(
        "--internal", "A cohort used in development. Default: training, internal and the like.", "NAME"
    ),
    click.option(
        "--join", multiple=True, type=NEW_FILE, metavar="FILE", help="Another table with more columns."
    ),
    _make_repeatable_option(
        "--on", "The ids to join by, in FILE and in the other. Default: patient_id.", "FIRST=OTHER"
    ),
)
_WORKSPACE_OPTIONS = (
    click.option("--endpoint", metavar="NAME", help="The endpoint, if several are locked."),
    click.option("--lock", metavar="ID", help="A prefix of the lock's id. Default: the latest."),
    click.option("--as-of", metavar="TIME", help="Use only what had been recorded by then."),
    _FIGURES,
)


@dataclass(frozen=True)
class Analysis:
    """The command line of one kind of report. `table_options` apply only to its `analyze` command."""

    kind: str
    """Its module in `tasks.evidence.kinds`, whose `Options` take these options by name."""
    summary: str
    columns: str | None
    """The columns that a table needs, for the help text. None if the analysis needs a workspace."""
    options: Sequence[Option] = ()
    table_options: Sequence[Option] = ()


ANALYSES = (
    Analysis(
        "characteristics",
        "The table of patient characteristics, by cohort or another group.",
        "to describe; optionally patient_id and cohort",
        (
            _make_repeatable_option("--variable", "A column to describe. Default: all but identifiers."),
            _CATEGORICAL,
            click.option("--by", metavar="COLUMN", help="The groups to compare. Default: cohort."),
            _COHORT,
        ),
        (click.option("--min-group-size", type=int, metavar="COUNT", help="Suppress smaller cells."),),
    ),
    Analysis(
        "validation",
        "AUC, calibration and fixed thresholds, by cohort and site.",
        "score and truth, or truth and score_CLASS for each class; optionally patient_id, cohort and site",
        (
            _COHORT,
            click.option(
                "--bootstraps",
                type=int,
                help="The number of resamples. Default: 2,000, or 0 above 100,000 cases.",
            ),
            _SEED,
        ),
        _THRESHOLDS,
    ),
    Analysis(
        "subgroups",
        "Difficult subgroups against the rest, and deferred cases.",
        "score, truth and the subgroups; optionally patient_id and cohort",
        (
            _make_repeatable_option(
                "--subgroup", "Compare each value, or only VALUE, with the rest.", "COLUMN[=VALUE]"
            ),
            click.option("--deferred", metavar="COLUMN[=VALUE]", help="Marks deferrals. Default: deferred."),
            _COHORT,
        ),
        _THRESHOLDS,
    ),
    Analysis(
        "concordance",
        "Biopsy against surgery, and the model against the pathologist.",
        "biopsy and surgery; optionally score, patient_id and cohort",
        (
            click.option("--threshold", type=float, help="The lowest score that the model calls positive."),
            _COHORT,
        ),
    ),
    Analysis(
        "prioritization",
        "Whom to test first: clinical, model and combined rankings.",
        "score, truth and the clinical variables; optionally patient_id and cohort",
        (
            _make_repeatable_option("--clinical", "A clinical variable."),
            _CATEGORICAL,
            click.option(
                "--rate", multiple=True, type=_FRACTION, help="A testing rate. Default: 0.1 to 0.9."
            ),
            _COHORT,
            _SEED,
        ),
        (click.option("--threshold", type=float, help="A threshold on the score that is already fixed."),),
    ),
    Analysis(
        "association",
        "Logistic regression, and what a score is correlated with and adds to it.",
        "truth and the variables; optionally score, patient_id and cohort",
        (
            _make_repeatable_option("--correlate", "A measurement to correlate."),
            *_FORMULA,
            _COHORT,
            _SEED,
        ),
    ),
    Analysis(
        "compare",
        "Models, or locks, on the same cases.",
        "truth, or time and event, and a score for each model; optionally patient_id, cohort and task",
        (
            _make_repeatable_option(
                "--model",
                "A column; in a workspace also candidate, current, previous or a lock's id.",
                "NAME",
            ),
            _COHORT,
        ),
        (
            click.option(
                "--aucs", is_flag=True, default=None, help="Each row is a cohort, with each model's AUC."
            ),
        ),
    ),
    Analysis(
        "survival",
        "Kaplan-Meier curves, Cox regression, competing risks and a score's C-index.",
        "time and event; optionally group, patient_id, cohort and score, where higher is worse",
        (
            *_FORMULA,
            _make_repeatable_option("--group", "Compare the curves of this column's values."),
            click.option(
                "--entry", metavar="COLUMN", help="The time at which a patient came under observation."
            ),
            click.option(
                "--horizon", type=float, metavar="TIME", help="Lead with the estimate at this time."
            ),
            click.option(
                "--at", multiple=True, type=float, metavar="TIME", help="When to tabulate survival."
            ),
            _COHORT,
            click.option(
                "--bootstraps",
                type=int,
                help="The number of resamples. Default: 5,000, or the jackknife above 20,000 patients.",
            ),
            _SEED,
        ),
        (
            click.option(
                "--cutoff", type=float, help="The lowest high-risk score. Default: the internal median."
            ),
            click.option(
                "--time-unit", metavar="WORD", help="The unit of time: days, weeks, months or years."
            ),
            _make_repeatable_option("--competing-event", "The code in event of a competing event.", "CODE"),
        ),
    ),
    Analysis(
        "policy",
        "Therapy recommendations against observed care.",
        "received, recommended and response (1 = pCR); optionally rcb, her2_status, patient_id and run",
        (
            _make_repeatable_option(
                "--adjust", "A covariate known at diagnosis that affects the plan or the outcome."
            ),
            _CATEGORICAL,
            click.option(
                "--by", metavar="COLUMN", help="Groups that each have a standard plan. Default: HER2 status."
            ),
            click.option("--randomised", is_flag=True, default=None, help="Plans were given at random."),
            _COHORT,
            _SEED,
        ),
        (
            click.option(
                "--rules",
                metavar="FILE",
                help='Count violations of the rules in a caselock.toml, or in "template".',
            ),
        ),
    ),
    Analysis(
        "biomarkers",
        "H&E biomarkers against response: by subtype and centre, adjusted, and against visual scores.",
        "truth and any of ctils, ltr, itr and mtr; optionally subtype, centre, tumour_mm2, vtils and cohort",
        (
            _make_repeatable_option("--visual", "A pathologist's TIL score. Default: vtils."),
            _ADJUST,
            _CATEGORICAL,
            _COHORT,
        ),
    ),
    Analysis("model-card", "A lock's data, intended use, performance and limits.", None),
)


def build_table_commands() -> Iterator[click.Command]:
    """Return an `analyze` subcommand for each analysis that can read a table."""
    return (_build_table_command(analysis) for analysis in ANALYSES if analysis.columns)


def build_workspace_commands() -> Iterator[click.Command]:
    """Return a `report` subcommand for each analysis."""
    return (_build_workspace_command(analysis) for analysis in ANALYSES)


def _build_table_command(analysis: Analysis) -> click.Command:
    @add_table_options
    def analyse_table(source: Source, options: dict[str, Any]) -> None:
        from caselock.api.evidence import analyze

        print_api_result(analyze(analysis.kind, source, **options))

    text = f"{analysis.summary}\n\nFILE has the columns {analysis.columns}."
    return _build_command(
        analysis.kind, text, analyse_table, [*analysis.options, *analysis.table_options, *_TABLE_OPTIONS]
    )


def _build_workspace_command(analysis: Analysis) -> click.Command:
    @add_json_option
    def analyse_workspace(**options: Any) -> None:
        set_options = {name: value for name, value in options.items() if value != ()}
        print_api_result(open_study(progress=True).report(analysis.kind, **set_options))

    return _build_command(
        analysis.kind, analysis.summary, analyse_workspace, [*analysis.options, *_WORKSPACE_OPTIONS]
    )


def _build_command(
    name: str, text: str, callback: Callable[..., None], options: Sequence[Option]
) -> click.Command:
    for option in reversed(options):
        callback = option(callback)
    return click.command(name, help=text)(callback)
