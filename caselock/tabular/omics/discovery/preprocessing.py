"""Conversion of each layer to the scale that it is tested on."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from caselock.errors import CaselockError
from caselock.schemas.discovery import DiscoveryPlan, Test
from caselock.schemas.layers import Layer
from caselock.stats.arrays import Floats, Ints
from caselock.tabular.omics.discovery.regions import choose_regions
from caselock.tabular.omics.genes import Expression
from caselock.tabular.omics.layer_transform import NOT_BETAS_MESSAGE, are_beta_values
from caselock.tabular.omics.normalisation import (
    MIN_DETECTED_FRACTION,
    QuantileReference,
    are_counts,
    detect_sample_scales,
)

_MIN_FULL_PROFILE_FEATURES = 500
"""With fewer features, a sample's distribution reflects the choice of panel, and is not normalised."""
_FOLD_CHANGE = "log2 fold change"


@dataclass(frozen=True)
class PreparedLayer:
    """A layer's values on the scale of its `test`, with a description of the `effect` that is measured."""

    test: Test
    effect: str
    tested: Expression
    per_sample: Expression
    """The same features, in values that depend on no other patient."""
    annotations: pl.DataFrame
    """For each feature its `gene`, and for a region how it was chosen."""
    counts: Floats | None = None


def prepare_layer(layer: Layer, matrix: Expression, plan: DiscoveryPlan, notes: list[str]) -> PreparedLayer:
    """Choose a layer's test, and transform its values for it. Methylation keeps all its regions.

    Args:
        layer: The kind of values.
        matrix: The values as they were read.
        plan: It may name the test for RNA.
        notes: A list to which remarks for the report are appended.

    Raises:
        CaselockError: If the values are infinite, mix scales, or do not suit the layer or the test.
    """
    values = matrix.values
    untransformed = PreparedLayer(
        "rank-sum", "difference in means", matrix, matrix, pl.DataFrame({"gene": matrix.genes})
    )
    if np.isinf(values).any():
        raise CaselockError(f"The {layer} values include infinity.\nLeave such cells empty.")
    if layer == "methylation":
        if not are_beta_values(values):
            raise CaselockError(f"Some methylation values are {NOT_BETAS_MESSAGE}.\nGive each as a fraction.")
        return replace(untransformed, effect="difference in mean beta")
    if layer == "mutation":
        if (values < 0).any():
            raise CaselockError("Some mutation values are negative.\nGive 1 if mutated, and 0 if not.")
        mutated = replace(matrix, values=np.sign(values))
        return PreparedLayer(
            "Fisher", "difference in share mutated", mutated, mutated, untransformed.annotations
        )
    if layer == "copy_number":
        return untransformed

    linear, present = _is_linear(layer, matrix), ~np.isnan(values).all(1)
    if layer == "rna" and ((linear and are_counts(values)) or plan.rna_test == "deseq2"):
        complete = not np.isnan(values[present]).any()
        if plan.rna_test == "deseq2" and not (linear and complete):
            raise CaselockError("DESeq2 needs counts, with no empty cell.\nLeave out --rna-test deseq2.")
        return _prepare_counts(
            untransformed, "DESeq2" if complete and plan.rna_test != "rank-sum" else "rank-sum"
        )
    if not linear:
        return untransformed
    logs = np.log2(values + (0.01 if layer == "rna" else 1))
    if layer != "rna":
        logs[:, (values[present] > 0).mean(0) < MIN_DETECTED_FRACTION] = np.nan
    normalise = layer != "rna" and len(matrix.genes) >= _MIN_FULL_PROFILE_FEATURES
    if normalise:
        # A 0 stays 0, or it would grow with the number of proteins that its sample lacks.
        logs = np.where(logs == 0, 0, QuantileReference.fit(logs).normalise_samples(logs))
    notes.append(
        f"The {layer} values look linear. They are tested as logarithms{', quantile-normalised' * normalise}."
    )
    return replace(untransformed, effect=_FOLD_CHANGE, tested=replace(matrix, values=logs))


def keep_one_region_per_gene(
    methylation: PreparedLayer, rna: PreparedLayer | None, groups: Ints, notes: list[str]
) -> PreparedLayer:
    """Reduce `methylation` to one region for each gene, and append a remark to `notes`.

    `choose_regions` describes `rna` and `groups`.
    """
    regions = methylation.tested
    chosen = choose_regions(regions, rna.tested if rna else None, groups)
    selected = regions.select_genes([regions.genes[index] for index in chosen["column"]])
    if multi_region_count := chosen.filter(pl.col("regions") > 1).height:
        by_variance_count = chosen.filter(pl.col("regions") > 1, pl.col("rho").is_null()).height
        notes.append(
            f"Of {len(regions.genes):,} methylation regions, {chosen.height:,} stand for their genes. Where "
            f"there was a choice, {multi_region_count - by_variance_count:,} were chosen by expression "
            f"and {by_variance_count:,} by variance."
        )
    return replace(methylation, tested=selected, per_sample=selected, annotations=chosen.drop("column"))


def _is_linear(layer: Layer, matrix: Expression) -> bool:
    present = np.flatnonzero(~np.isnan(matrix.values).all(1))
    if (matrix.values < 0).any():
        return False
    sample_scales = detect_sample_scales(matrix.values[present])
    if len(set(sample_scales)) > 1 and len(matrix.genes) >= _MIN_FULL_PROFILE_FEATURES:
        rare_scale = min(sorted(set(sample_scales)), key=sample_scales.count)
        sample = matrix.samples[present[sample_scales.index(rare_scale)]]
        raise CaselockError(
            f'The {layer} values of "{sample}" look to be on a {rare_scale} scale, unlike most samples.\n'
            "Give every sample in the same unit, or leave that one out."
        )
    return "linear" in sample_scales


def _prepare_counts(untransformed: PreparedLayer, test: Test) -> PreparedLayer:
    """Divide counts by DESeq2's size factors, estimated from the genes that most samples express."""
    matrix = untransformed.tested
    counts = matrix.values.round()
    present = ~np.isnan(counts).all(1)
    detected_fractions = (counts[present] > 0).mean(0)
    common = counts[:, detected_fractions >= min(np.quantile(detected_fractions, 0.9), 0.9)]
    for index in np.flatnonzero(present & ~(common > 0).any(1)):
        raise CaselockError(
            f'"{matrix.samples[index]}" has no counts for the commonly expressed genes.\n'
            "Leave that sample out."
        )
    logs, sizes = np.log(np.where(common > 0, common, np.nan)[present]), np.ones(len(counts))
    sizes[present] = np.exp(np.nanmedian(logs - np.nanmean(logs, 0), axis=1))
    tested = replace(matrix, values=np.log2(counts / sizes[:, None] + 1))
    per_million = replace(matrix, values=np.log2(counts / np.nansum(counts, 1, keepdims=True) * 1e6 + 1))
    return PreparedLayer(
        test,
        _FOLD_CHANGE,
        tested,
        per_million,
        untransformed.annotations,
        counts if test == "DESeq2" else None,
    )
