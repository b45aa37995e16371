"""The selection of features for a response model, and their values."""

from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from caselock.schemas.discovery import DiscoveryPlan, Enrichment, Feature
from caselock.schemas.layers import Layer
from caselock.stats.arrays import Floats
from caselock.tabular.omics.column_names import LAYER_AFFIXES
from caselock.tabular.omics.discovery.differential import NOMINAL_ALPHA, LayerResult
from caselock.tabular.omics.discovery.preprocessing import PreparedLayer
from caselock.tabular.omics.pathways import GeneSets, compute_ssgsea

_PATHWAYS_PER_LAYER = 3
"""As in the MOPCR study."""


def select_features(
    subtype: str, layers: Mapping[Layer, LayerResult], gsea: Sequence[Enrichment], plan: DiscoveryPlan
) -> Iterator[Feature]:
    """Yield the top features and pathways of each layer.

    Args:
        subtype: The subtype's name.
        layers: Its test results.
        gsea: Its pathway results, in order of p-value.
        plan: How many features to take, and whether candidates count as well as discoveries.
    """
    for layer, tested in layers.items():
        table, filtered = tested.table, "in_network" in tested.table
        is_candidate = (pl.col("p_value") < NOMINAL_ALPHA) & (pl.col("in_network") if filtered else True)
        chosen = table.filter(is_candidate if plan.candidates else "discovery").sort("p_value", "feature")
        rows = chosen.head(plan.top).select(
            "feature", "p_value", "q_value_network" if filtered else "q_value"
        )
        pathways = [
            (enrichment.pathway, enrichment.p_value, enrichment.q_value)
            for enrichment in gsea
            if enrichment.layer == layer
            and (enrichment.p_value < NOMINAL_ALPHA if plan.candidates else enrichment.q_value <= plan.fdr)
        ]
        for name, p_value, q_value in [*rows.rows(), *pathways[:_PATHWAYS_PER_LAYER]]:
            column = f"{LAYER_AFFIXES[layer][0]}_{name}"
            yield Feature(
                subtype=subtype, layer=layer, feature=name, column=column, p_value=p_value, q_value=q_value
            )


def build_feature_table(
    features: Sequence[Feature], layers: Mapping[Layer, PreparedLayer], gene_sets: GeneSets, min_size: int
) -> pl.DataFrame:
    """Return a row for each patient and a column for each of `features`.

    A gene's values come from `layers`. A pathway's are its ssGSEA scores, from `gene_sets` with `min_size`.
    """
    columns: dict[str, Floats] = {}
    for layer, prepared in layers.items():
        layer_features = [feature for feature in features if feature.layer == layer]
        matrix = prepared.per_sample
        values_by_name = dict(zip(matrix.genes, matrix.values.T, strict=True))
        if sets := {
            feature.feature: gene_sets[feature.feature]
            for feature in layer_features
            if feature.feature not in values_by_name
        }:
            scores = compute_ssgsea(matrix, sets, min_size)
            values_by_name |= zip(scores.sizes, scores.values.T, strict=True)
        columns |= {feature.column: values_by_name[feature.feature] for feature in layer_features}
    return pl.DataFrame(columns).fill_nan(None)
