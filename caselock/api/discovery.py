"""Discovery of the omics features that differ with response."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from caselock.api.arguments import (
    Data,
    FormatOptions,
    Names,
    PathInput,
    build_source,
    convert_to_names,
    expand_keywords,
    resolve_optional_path,
    validate_options,
)
from caselock.api.evidence import build_report_result
from caselock.api.model_arguments import (
    LayerColumns,
    Matrices,
    list_layer_columns,
    resolve_matrices,
)
from caselock.api.result import Result
from caselock.errors import OptionError
from caselock.runtime.names import check_choice
from caselock.schemas.layers import LAYERS

if TYPE_CHECKING:
    from caselock.tasks.omics.discovery_inputs import DiscoveryInputs

_MAX_NETWORK_STEPS = 5


class DiscoveryOptions(TypedDict, total=False):
    """The settings of a discovery analysis.

    Attributes:
        pooled: Compare all the patients, whatever their subtype.
        gene_sets: A GMT file, for GSEA and the merged pathways.
        seeds: A file of genes from which to grow a network, as a filter.
        edges: A file of pairs of genes that interact.
        steps: The network's radius, from 0 to 5 edges. Default: 1.
        fdr: The false discovery rate. Default: 0.05.
        rna_test: "deseq2" or "rank-sum". Default: DESeq2 for counts.
        permutations: The number of permutations for pathways. Default: 2,000 to 10,000.
        min_size: The minimum number of a set's genes in a layer. Default: 15.
        top: The number of features to list, for each layer and subtype. Default: 10.
        candidates: List the features with an unadjusted p under 0.05, instead of the discoveries.
        seed: The seed for the permutations and the t-SNE map. Default: 0.
        perplexity: The effective number of neighbours in the t-SNE map. Default: 5.
        plot: The genes whose values are drawn as box plots.
        signatures: A catalogue of mutational signatures over the 96 channels, such as COSMIC's.
        signature: The signatures of that catalogue to use. Default: all.
        mutation_counts: A table of the 96 channels, or a MAF file. Default: the mutation layer's MAF file.
        genome: The reference genome's FASTA file, for a MAF file without flanking bases.
        exposures: A matrix of samples by signatures that another tool has fitted.
        output: A directory in which to write the page and the tables. Default: none.
        figures: A directory in which to write each figure as SVG.
    """

    pooled: bool | None
    gene_sets: PathInput | None
    seeds: PathInput | None
    edges: PathInput | None
    steps: int | None
    fdr: float | None
    rna_test: Literal["deseq2", "rank-sum"] | None
    permutations: int | None
    min_size: int | None
    top: int | None
    candidates: bool | None
    seed: int | None
    perplexity: float | None
    plot: Names | None
    signatures: PathInput | None
    signature: Names | None
    mutation_counts: PathInput | None
    genome: PathInput | None
    exposures: PathInput | None
    output: PathInput | None
    figures: PathInput | None


class TableDiscoveryOptions(DiscoveryOptions, FormatOptions, total=False):
    """The settings of a discovery analysis, and how to read its table."""


@expand_keywords(TableDiscoveryOptions)
def discover_features(
    data: Data,
    *,
    outcome: str = "pCR",
    id: str | None = None,
    subtype: Names | None = None,
    matrix: Matrices | None = None,
    layer: LayerColumns | None = None,
    gene_map: PathInput | None = None,
    regions: PathInput | None = None,
    **options: Unpack[TableDiscoveryOptions],
) -> Result:
    """Find the genes and pathways that differ with response, as `caselock omics discover` does.

    Args:
        data: A path or a frame with a row for each patient. Without `matrix`, its columns are the layers,
            with names such as `rna_ESR1` and `meth_CDKN2A@region`.
        outcome: The column of pCR, or of an RCB score or class.
        id: The column of the patient. Default: the first that is named like an id.
        subtype: The columns that define the subtypes. Default: `subtype`, or ER and HER2.
        matrix: A matrix for each layer, in either orientation, such as {"rna": "counts.tsv"}.
        layer: The columns of `data` that are each layer, such as {"rna": "gene_*"}.
        gene_map: A file of other ids of genes, and their symbols.
        regions: A file of methylation regions or probes, and their genes.
        **options: See `TableDiscoveryOptions`.

    Returns:
        The discoveries of each subtype. It has a table for each CSV file that the command writes.

    Raises:
        CaselockError: An option is invalid, a file cannot be read, or nothing can be tested.
    """
    from caselock.tasks.omics.discovery_inputs import read_file_inputs
    from caselock.tasks.omics.feature_table import Layout

    source, matrices = build_source(data, options), resolve_matrices(matrix, LAYERS)
    if source.mapping:
        raise OptionError("Name columns with --outcome, --id and --subtype, in place of --column.")
    layout = validate_options(
        Layout, outcome=outcome, id=id, subtype=subtype, layer=list_layer_columns(layer)
    )
    for layer_name, _ in layout.layer:
        check_choice("The layer of a column", layer_name, LAYERS)
    gene_map_path, regions_path = resolve_optional_path(gene_map), resolve_optional_path(regions)
    has_signatures = options.get("signatures") or options.get("exposures")
    return run_discovery_analysis(
        partial(
            read_file_inputs,
            source,
            layout,
            matrices,
            gene_map_path,
            regions_path,
            needs_layers=not has_signatures,
        ),
        [source.path, *matrices.values(), gene_map_path, regions_path],
        options,
    )


def run_discovery_analysis(
    read_inputs: Callable[..., DiscoveryInputs], input_paths: list[Path | None], options: Mapping[str, Any]
) -> Result:
    """Analyse `read_inputs(pooled=...)` with the `DiscoveryOptions` in `options`.

    Raises:
        CaselockError: An option is invalid, or the output would replace one of `input_paths`.
    """
    from caselock.schemas.discovery import DiscoveryPlan
    from caselock.tasks.omics import discover as step
    from caselock.tasks.omics.signature_inputs import SignatureFiles

    gene_sets, seeds, edges, directory = (
        resolve_optional_path(options.get(name)) for name in ("gene_sets", "seeds", "edges", "output")
    )
    if edges and not seeds:
        raise OptionError("A network grows from seed genes. Give them with --seeds.")
    plan = validate_options(DiscoveryPlan, **{name: options.get(name) for name in DiscoveryPlan.model_fields})
    if options.get("steps") not in (None, *range(_MAX_NETWORK_STEPS + 1)):
        raise OptionError(
            f"steps is {options['steps']!r}.\nGive a whole number from 0 to {_MAX_NETWORK_STEPS}."
        )
    radius = {} if options.get("steps") is None else {"steps": options["steps"]}
    network = step.NetworkFiles(seeds, edges, **radius) if seeds else None
    catalogue, counts, genome, exposures = (
        resolve_optional_path(options.get(name))
        for name in ("signatures", "mutation_counts", "genome", "exposures")
    )
    signatures = SignatureFiles(
        catalogue, counts, genome, exposures, convert_to_names(options.get("signature"))
    )
    if directory:
        step.check_output_directory(
            directory, [path for path in (*input_paths, gene_sets, seeds, edges, *signatures.paths) if path]
        )
    report, tables = step.run_discovery(
        read_inputs(pooled=bool(options.get("pooled"))), gene_sets, network, plan, signatures
    )
    if directory:
        step.write_tables(directory, tables, report.data_note)
    page = directory and directory / step.PAGE_NAME
    return build_report_result(report, page, options.get("figures"), tables=tables)
