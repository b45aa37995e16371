"""The discovery analysis: every test, for every layer and subtype."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.schemas.discovery import (
    Discovery,
    DiscoveryPlan,
    Feature,
    Heatmap,
    MergedGene,
    SubtypeDiscovery,
)
from caselock.schemas.layers import Layer
from caselock.stats.arrays import Flags, as_flags
from caselock.tabular.leakage import check_gene_names
from caselock.tabular.omics.column_names import ALL_PATIENTS
from caselock.tabular.omics.discovery import feature_selection
from caselock.tabular.omics.discovery.differential import (
    MIN_GROUP_SIZE,
    MIN_REPORTED_ROWS,
    LayerResult,
    compare_groups,
)
from caselock.tabular.omics.discovery.gsea import compute_outcome_p_values, preranked_gsea
from caselock.tabular.omics.discovery.merged_pathways import MergedLayers
from caselock.tabular.omics.discovery.merging import DIRECTIONS
from caselock.tabular.omics.discovery.overview import sample_evenly
from caselock.tabular.omics.discovery.permutations import permute_outcomes, select_testable_sets
from caselock.tabular.omics.discovery.preprocessing import keep_one_region_per_gene, prepare_layer
from caselock.tabular.omics.discovery.univariate import compute_q_values
from caselock.tabular.omics.genes import Expression
from caselock.tabular.omics.pathways import GeneSets

TABLES = ("tests", "gsea", "merged_genes", "merged_pathways")
_GSEA_LAYERS: tuple[Layer, ...] = ("rna", "protein", "phosphoprotein")
_HEATMAP_FEATURES = 30


@dataclass(frozen=True)
class DiscoveryResult:
    """The results of `discover`."""

    summary: Discovery
    tables: dict[str, pl.DataFrame]
    """Each of `TABLES` that has rows, in full."""
    features: pl.DataFrame
    """The values of the listed features, with a row for each patient."""


def discover(
    layers: Mapping[Layer, Expression],
    responded: ArrayLike,
    subtypes: ArrayLike | None = None,
    *,
    gene_sets: GeneSets | None = None,
    network: Collection[str] | None = None,
    plan: DiscoveryPlan | None = None,
    known_beforehand: Collection[str] = (),
) -> DiscoveryResult:
    """Find the features and pathways that differ between responders and the others.

    The false discovery rate is controlled within each layer of each subtype.

    Args:
        layers: Matrices with one row for each patient, which is NaN if the patient lacks that layer.
        responded: Whether each patient responded.
        subtypes: Each patient's subtype. By default all patients are compared together.
        gene_sets: Gene symbols by pathway. Without them no pathway is tested.
        network: The genes within which features are discovered and the rate is controlled.
        plan: The false discovery rate, the tests and the seed.
        known_beforehand: Features that are not outcomes, although their names suggest it.

    Returns:
        The summary, the full tables, and each patient's values of the selected features.

    Raises:
        CaselockError: If the shapes disagree, a patient has several rows, a feature is named as an outcome,
            the values do not suit their layer, or nothing can be tested.
    """
    plan, gene_sets, notes = plan or DiscoveryPlan(), gene_sets or {}, list[str]()
    outcome = as_flags(responded, np.size(responded), "responded")
    names, subtype = np.unique(
        [ALL_PATIENTS] * outcome.size if subtypes is None else subtypes, return_inverse=True
    )
    if not layers or {subtype.size, *(len(matrix.values) for matrix in layers.values())} != {outcome.size}:
        raise CaselockError("Each layer, and the subtypes, must have a row for each patient.")
    for layer, matrix in layers.items():
        check_gene_names(matrix.genes, layer, set(known_beforehand))
        counts = Counter(sample.upper() for sample in matrix.samples if sample)
        if repeated := [sample for sample, count in counts.items() if count > 1]:
            raise CaselockError(
                f'The {layer} matrix has several rows for "{repeated[0]}", and the tests assume independent '
                "patients.\nGive one row for each patient."
            )
    prepared = {layer: prepare_layer(layer, matrix, plan, notes) for layer, matrix in layers.items()}
    if regions := prepared.get("methylation"):
        prepared["methylation"] = keep_one_region_per_gene(
            regions, prepared.get("rna"), 2 * subtype + outcome, notes
        )
    if network is not None and all(
        set(network).isdisjoint(prepared_layer.annotations["gene"]) for prepared_layer in prepared.values()
    ):
        raise CaselockError("No gene of the network is in the data.\nCheck that both use the same ids.")

    permutations = plan.permutations or int(np.clip(2 * len(gene_sets) / plan.fdr, 2000, 10_000))
    results, features = [], list[Feature]()
    tables = {name: list[pl.DataFrame]() for name in TABLES}
    for index, name in enumerate(map(str, names)):
        rows = subtype == index
        attempted = {
            layer: compare_groups(layer, prepared_layer, rows, outcome[rows], network, plan.fdr)
            for layer, prepared_layer in prepared.items()
        }
        tested = {layer: layer_result for layer, layer_result in attempted.items() if layer_result}
        if untested := [layer for layer in attempted if layer not in tested]:
            notes.append(f"In {name}, too few patients or none that differ to test: {', '.join(untested)}.")
        if tested:
            labellings = permute_outcomes(outcome[rows], permutations, plan.seed)
            result, subtype_tables = _analyse_subtype(name, tested, labellings, gene_sets, plan)
            results.append(result)
            features += feature_selection.select_features(name, tested, result.gsea, plan)
            for kind, table in subtype_tables.items():
                tables[kind].append(table.select(pl.lit(name).alias("subtype"), pl.all()))
    if not results:
        raise CaselockError(
            f"Nothing can be tested.\nA feature must vary, and be known in {MIN_GROUP_SIZE} responders "
            f"and {MIN_GROUP_SIZE} others of one subtype."
        )
    summary = Discovery(
        plan=plan,
        permutations=permutations,
        network_genes=None if network is None else len(network),
        subtypes=results,
        features=features,
        notes=[*notes, *_build_pathway_notes(results, gene_sets, plan, permutations)],
    )
    return DiscoveryResult(
        summary,
        {kind: pl.concat(parts, how="diagonal_relaxed") for kind, parts in tables.items() if parts},
        feature_selection.build_feature_table(features, prepared, gene_sets, plan.min_size),
    )


def _analyse_subtype(
    name: str,
    tested: Mapping[Layer, LayerResult],
    labellings: Flags,
    gene_sets: GeneSets,
    plan: DiscoveryPlan,
) -> tuple[SubtypeDiscovery, dict[str, pl.DataFrame]]:
    def concat_layers(parts: Mapping[Layer, pl.DataFrame]) -> pl.DataFrame:
        labelled_tables = (
            table.select(pl.lit(layer).alias("layer"), pl.all()) for layer, table in parts.items()
        )
        return pl.concat(labelled_tables, how="diagonal_relaxed")

    responded = labellings[0]
    ordered = {
        layer: layer_result.table.sort("p_value", "feature", nulls_last=True)
        for layer, layer_result in tested.items()
    }
    tables = {"tests": concat_layers(ordered)}
    enriched = {
        layer: enrichment
        for layer, layer_result in tested.items()
        if layer in _GSEA_LAYERS
        and (enrichment := _run_gsea(layer_result, gene_sets, labellings, plan)) is not None
    }
    if enriched:
        tables["gsea"] = concat_layers(enriched)
    genes = []
    if len(directed := {layer: tested[layer] for layer in DIRECTIONS if layer in tested}) > 1:
        merged = MergedLayers(directed)
        tables["merged_genes"] = table = merged.build_gene_table()
        row_count = max(int((table["q_value"] <= plan.fdr).sum()), MIN_REPORTED_ROWS)
        genes = table.head(row_count).select(*MergedGene.model_fields).to_dicts()
        if (pathways := merged.build_pathway_table(gene_sets, plan.min_size, labellings)) is not None:
            tables["merged_pathways"] = pathways
    result = SubtypeDiscovery(
        name=name,
        responders=responded.sum(),
        others=(~responded).sum(),
        layers=[layer_result.summary for layer_result in tested.values()],
        gsea=tables.get("gsea", pl.DataFrame()).to_dicts(),
        merged_genes=genes,
        merged_pathways=tables.get("merged_pathways", pl.DataFrame()).to_dicts(),
        heatmap=_build_heatmap(tested, responded),
    )
    return result, tables


def _run_gsea(
    tested: LayerResult, gene_sets: GeneSets, labellings: Flags, plan: DiscoveryPlan
) -> pl.DataFrame | None:
    if not (members := select_testable_sets(gene_sets, tested.genes, plan.min_size)):
        return None
    statistics = tested.table["statistic"].fill_null(0).to_numpy()
    table = preranked_gsea(tested.genes, statistics, gene_sets, plan.min_size, len(labellings) - 1, plan.seed)
    p_values = compute_outcome_p_values(tested.values, members, labellings)
    table.insert_column(4, pl.Series("p_value", p_values)).insert_column(
        5, pl.Series("q_value", compute_q_values(p_values))
    )
    return table.sort("p_value", -pl.col("nes").abs(), "pathway", nulls_last=True)


def _build_heatmap(tested: Mapping[Layer, LayerResult], responded: Flags) -> Heatmap | None:
    """Return the features with the lowest p-values, for at most 300 evenly spaced patients."""
    strongest = sorted(
        (not row.discovery, row.p_value, layer, row.feature)
        for layer, layer_result in tested.items()
        for row in layer_result.summary.strongest
    )[:_HEATMAP_FEATURES]
    if len(strongest) < 2:
        return None
    columns = [(tested[layer], name) for *_, layer, name in strongest]
    values = np.array(
        [
            layer_result.values[:, layer_result.table["feature"].index_of(name)]
            for layer_result, name in columns
        ]
    )
    scores = (values - np.nanmean(values, 1, keepdims=True)) / np.nanstd(values, 1, keepdims=True)
    # Patients are sorted by their values, so that a position does not identify one.
    patients = np.lexsort(scores)
    patients = sample_evenly(patients[~np.isnan(scores[:, patients]).all(0)])
    return Heatmap(
        features=[name if len(tested) == 1 else f"{name} ({layer})" for *_, layer, name in strongest],
        responded=responded[patients].tolist(),
        values=np.ma.masked_invalid(scores[:, patients].round(2)).tolist(),
    )


def _build_pathway_notes(
    results: list[SubtypeDiscovery], gene_sets: GeneSets, plan: DiscoveryPlan, permutations: int
) -> list[str]:
    set_count = max(
        len({row.pathway for row in rows})
        for result in results
        for rows in (result.gsea, result.merged_pathways)
    )
    if gene_sets and not set_count:
        return [
            f"No gene set has {plan.min_size} of its genes in a layer, so no pathway was tested. Ensembl ids "
            "need --gene-map, and small sets --min-size."
        ]
    if set_count / (permutations + 1) > plan.fdr:
        return [
            f"With {set_count:,} sets, one alone needs --permutations {set_count / plan.fdr:.0f} "
            "to reach the FDR."
        ]
    return []
