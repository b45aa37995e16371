"""The command `omics evaluate`."""

from typing import TYPE_CHECKING, Any

import click

from caselock.cli.layer_options import make_layer_option
from caselock.cli.output import print_api_result
from caselock.cli.paths import DIRECTORY, FILE, NEW_FILE
from caselock.cli.tables import add_table_options
from caselock.schemas.layers import MATRIX_LAYERS

if TYPE_CHECKING:
    from caselock.tasks.ingestion.source import Source

_LEARNERS = ["logistic", "lightgbm", "ensemble", "tabpfn", "transfer"]


@click.command()
@click.option("--outcome", required=True, metavar="COLUMN", help="pCR, or an RCB score or class.")
@click.option("--id", metavar="COLUMN", help="The patient. Default: the first column named like an id.")
@click.option(
    "--external", type=FILE, multiple=True, metavar="TABLE", help="A cohort to test on. It repeats."
)
@click.option("--repeats", type=int, help="Rounds of five-fold cross-validation. Default: 30.")
@click.option("--subtype", multiple=True, metavar="COLUMN", help="One model for each value. It repeats.")
@click.option("--pooled", is_flag=True, help="One model for all the subtypes.")
@click.option(
    "--cohort", metavar="COLUMN", help="Leave out each of its cohorts, or none. Default: one named like it."
)
@click.option("--shared-inputs", is_flag=True, help="Train only on what the external cohorts have too.")
@click.option("--feature", multiple=True, metavar="COLUMNS", help="Use only these. It repeats, and takes *.")
@click.option("--exclude", multiple=True, metavar="COLUMNS", help="Omit these. It repeats, and takes *.")
@click.option("--keep", multiple=True, metavar="COLUMNS", help="Use these, whatever their names suggest.")
@click.option("--categorical", multiple=True, metavar="COLUMNS", help="Their numbers are categories.")
@make_layer_option("--layer", "COLUMNS", (), "The layer of these columns. Default: by prefix.")
@make_layer_option("--matrix", "FILE", MATRIX_LAYERS, ", ".join(MATRIX_LAYERS))
@make_layer_option("--external-matrix", "FILE", MATRIX_LAYERS, "The same layer of the external cohort.")
@click.option("--gene-sets", type=FILE, metavar="GMT", help="Use pathway scores in place of the genes.")
@click.option("--gene-map", type=FILE, metavar="FILE", help="Other ids of genes, and their symbols.")
@click.option("--impute-from", type=FILE, metavar="FILE", help="The genes that imputation may use.")
@click.option("--stand-in", multiple=True, metavar="COLUMNS", help="External columns that hold RNA instead.")
@click.option(
    "--stand-in-reference",
    type=FILE,
    metavar="TABLE",
    help="The cohort to rank stand-ins in. Default: the external one.",
)
@click.option("--learner", type=click.Choice(_LEARNERS), help="The model. Default: logistic.")
@click.option(
    "--beside",
    type=click.Choice([*_LEARNERS, "none"]),
    multiple=True,
    help="A learner to compare with. Default: lightgbm.",
)
@click.option(
    "--search", type=click.Choice(["greedy", "exhaustive", "none"]), help="For LightGBM's features."
)
@click.option("--top", type=int, help="Features of each layer in that search. Default: 3.")
@click.option("--weights", metavar="FILE", help="TabPFN's weights. Default: v2, from the hub.")
@click.option("--seed", type=int, help="For the folds. Default: 0.")
@click.option("--report", type=NEW_FILE, metavar="PAGE.html", help="Write a page, with JSON beside it.")
@click.option("--figures", type=DIRECTORY, metavar="DIR", help="Write each figure as SVG.")
@click.option(
    "--patients", type=NEW_FILE, metavar="FILE.csv", help="Write each patient's score and SHAP values."
)
@click.option(
    "--save-model", type=NEW_FILE, metavar="FILE.caselock", help="Save the model for `model predict`."
)
@add_table_options
def evaluate(source: Source, options: dict[str, Any]) -> None:
    """Train a model of response, and evaluate it by nested cross-validation.

    FILE has a row for each patient. Every column that could be known before treatment is a feature.
    """
    from caselock.api.response import evaluate_response

    print_api_result(evaluate_response(source, progress=True, **options))
