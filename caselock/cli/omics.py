"""The command group `omics`, and its command `pathways`."""

from pathlib import Path
from typing import Literal

import click

from caselock.cli.output import add_json_option, print_result
from caselock.cli.paths import FILE, NEW_FILE
from caselock.cli.tables import decimal_option, sheet_option


@click.group()
def omics() -> None:
    """Work with omics matrices."""


@omics.command()
@click.argument("matrix", type=FILE)
@click.option("--gene-sets", type=FILE, required=True, metavar="GMT", help="Such as the Hallmark sets.")
@click.option(
    "-o",
    "--output",
    type=NEW_FILE,
    metavar="FILE.csv",
    help="Default: pathways.csv, or with --json none.",
)
@click.option("--reference", type=FILE, metavar="MATRIX", help="First standardise each gene by this cohort.")
@click.option("--gene-map", type=FILE, metavar="FILE", help="Other ids of genes, and their symbols.")
@click.option(
    "--min-size",
    type=click.IntRange(min=1),
    default=15,
    show_default=True,
    help="The minimum number of a set's genes in the matrix.",
)
@decimal_option
@sheet_option
@add_json_option
def pathways(
    matrix: Path,
    gene_sets: Path,
    output: Path | None,
    reference: Path | None,
    gene_map: Path | None,
    min_size: int,
    decimal: Literal[".", ","] | None,
    sheet: str | None,
) -> None:
    """Score each sample for each gene set, by ssGSEA.

    MATRIX has genes in its rows or in its columns. A sample's scores do not depend on the others.
    """
    from caselock.reports.formats import format_count
    from caselock.schemas.settings import Conventions
    from caselock.tasks.omics.pathways import score_pathways

    if output is None and not click.get_current_context().meta.get("json"):
        output = Path("pathways.csv")
    if output and output.resolve() in [path.resolve() for path in (matrix, reference, gene_map) if path]:
        raise click.UsageError(f"{output} is an input. Name another file with --output.")
    result = score_pathways(
        matrix, gene_sets, reference, gene_map, min_size, Conventions(decimal=decimal, sheet=sheet)
    )
    if output:
        result.write_csv(output)
    scores = {row.pop("sample"): row for row in result.scores.iter_rows(named=True)}
    summary = f"{format_count(len(scores), 'sample')} for {format_count(len(result.sizes), 'set')}"
    print_result(
        {
            "scores": scores,
            "genes": result.genes,
            "set_sizes": result.sizes,
            "notes": result.notes,
            "file": output,
        },
        [
            f"Scored {summary}, on {format_count(result.genes, 'gene')}.",
            *(("Note", note) for note in result.notes),
            f"Wrote {output}",
        ],
    )
