"""The command `omics discover`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caselock.cli.layer_options import make_layer_option
from caselock.cli.output import open_study, print_api_result
from caselock.cli.paths import DIRECTORY, FILE
from caselock.cli.tables import build_table_options
from caselock.schemas.layers import LAYERS

if TYPE_CHECKING:
    from caselock.tasks.ingestion.source import Source


@click.command()
@click.option("--outcome", metavar="COLUMN", help="pCR, or an RCB score or class. Default: pCR.")
@click.option("--id", metavar="COLUMN", help="The patient. Default: the first column named like an id.")
@click.option("--subtype", multiple=True, metavar="COLUMN", help="Default: subtype, or ER and HER2.")
@click.option("--pooled", is_flag=True, help="Compare all the patients, whatever their subtype.")
@make_layer_option("--matrix", "FILE", LAYERS, ", ".join(LAYERS))
@make_layer_option("--layer", "COLUMNS", LAYERS, "The columns of FILE that are a layer. It takes *.")
@click.option("--endpoint", metavar="NAME", help="The response endpoint, if a workspace has several.")
@click.option("--gene-sets", type=FILE, metavar="GMT", help="For GSEA and the merged pathways.")
@click.option("--gene-map", type=FILE, metavar="FILE", help="Other ids of genes, and their symbols.")
@click.option("--regions", type=FILE, metavar="FILE", help="Methylation regions or probes, and their genes.")
@click.option("--seeds", type=FILE, metavar="FILE", help="Genes to grow a network from, as a filter.")
@click.option("--edges", type=FILE, metavar="FILE", help="Pairs of genes that interact.")
@click.option("--steps", type=int, help="The network's radius, from 0 to 5 edges. Default: 1.")
@click.option("--fdr", type=float, help="The false discovery rate. Default: 0.05.")
@click.option("--rna-test", type=click.Choice(["deseq2", "rank-sum"]), help="Default: DESeq2 for counts.")
@click.option("--permutations", type=int, help="For pathways. Default: 2,000 to 10,000.")
@click.option("--min-size", type=int, help="The minimum number of a set's genes in a layer. Default: 15.")
@click.option("--top", type=int, help="Features to list, for each layer and subtype. Default: 10.")
@click.option("--candidates", is_flag=True, help="List those with an unadjusted p under 0.05.")
@click.option("--seed", type=int, help="For the permutations and the t-SNE map. Default: 0.")
@click.option("--perplexity", type=float, help="The neighbours of a patient in the t-SNE map. Default: 5.")
@click.option("--plot", multiple=True, metavar="GENE", help="Draw its values as box plots. Can be repeated.")
@click.option("--signatures", type=FILE, metavar="FILE", help="A catalogue of mutational signatures to fit.")
@click.option("--signature", multiple=True, metavar="NAME", help="Fit only this one. Can be repeated.")
@click.option(
    "--mutation-counts", type=FILE, metavar="FILE", help="96 channels, or a MAF. Default: the mutation MAF."
)
@click.option("--genome", type=FILE, metavar="FASTA", help="The reference, for a MAF without flanking bases.")
@click.option("--exposures", type=FILE, metavar="FILE", help="Signatures that another tool has fitted.")
@click.option(
    "-o", "--output", type=DIRECTORY, metavar="DIR", help="Default: discovery, or with --json none."
)
@click.option("--figures", type=DIRECTORY, metavar="DIR", help="Write each figure as SVG.")
@build_table_options(optional=True)
def discover(source: Source | None, options: dict[str, Any]) -> None:
    """Find the genes and pathways that differ with response, in each subtype.

    FILE has a row for each patient. The layers are matrices, in either orientation, or else FILE's own
    columns, marked as in rna_ESR1 and meth_CDKN2A@region. Without FILE, it takes the workspace's training
    cohort.
    """
    from caselock.api.discovery import discover_features

    writes_by_default = not click.get_current_context().meta.get("json")
    if source:
        options.pop("endpoint", None)
        options.setdefault("output", Path("discovery") if writes_by_default else None)
        print_api_result(discover_features(source, **options))
        return
    options.pop("outcome", None)
    if options.pop("matrix") or options.keys() & {"id", "subtype", "layer", "gene_map", "regions"}:
        raise click.UsageError("Those options are for a table of patients. Give it as FILE.")
    study = open_study()
    options.setdefault("output", study.workspace.reports / "discovery" if writes_by_default else None)
    print_api_result(study.discover_features(**options))
