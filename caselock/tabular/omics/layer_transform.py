"""The frozen transform from an omics matrix to features, with its check for out-of-distribution samples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from caselock.schemas.frozen import Frozen
from caselock.schemas.layers import MatrixLayer
from caselock.stats.arrays import Floats
from caselock.tabular.json_array import JsonArray
from caselock.tabular.omics.genes import Expression
from caselock.tabular.omics.normalisation import (
    ExpressionReference,
    Scale,
    describe_scale,
    find_scale_mismatches,
)
from caselock.tabular.omics.pathways import GeneSets, compute_ssgsea, select_scorable_sets

NOT_BETAS_MESSAGE = "outside 0 to 1, so they are not beta values"
_MAX_MEDIAN_Z = 2.5
"""A typical sample's median absolute z-score is 0.7. Another unit or platform shifts most genes."""
_MIN_GENES_FOR_LIMITS = 20
_MIN_COVERAGE = 0.8


class LayerTransform(Frozen):
    """The transform of one layer, with every statistic frozen from the training cohort."""

    layer: MatrixLayer
    genes: list[str]
    reference: ExpressionReference | None
    """None for methylation, whose beta values are used as they are."""
    gene_sets: dict[str, list[str]]
    """Empty if the features are the genes."""
    fewest_measured: float
    usual: JsonArray | None
    """The limits of a sample's mean, standard deviation and fraction of undetected genes."""

    @classmethod
    def fit(
        cls,
        layer: MatrixLayer,
        cohort: Expression,
        gene_sets: GeneSets | None = None,
        scale: Scale | None = None,
    ) -> Self:
        """Freeze the transform and the limits of a valid sample.

        Args:
            layer: The kind of matrix.
            cohort: The training samples.
            gene_sets: The sets to score. Without them, or for methylation, the features are the genes.
            scale: The scale of the values. By default it is detected.

        Raises:
            CaselockError: If the samples are too few or differ in scale, or no gene set can be scored.
        """
        reference = (
            None if layer == "methylation" else ExpressionReference.fit(cohort, layer != "rna", scale=scale)
        )
        genes = reference.genes if reference else cohort.genes
        measured = (~np.isnan(cohort.select_genes(genes).values)).sum(1)
        members = select_scorable_sets(gene_sets, genes) if reference and gene_sets else {}
        sets = {name: sorted(genes[index] for index in indices) for name, indices in members.items()}
        min_measured = _MIN_COVERAGE * np.quantile(measured[measured > 0], 0.05) if measured.any() else 1
        limits = None
        if reference and len(genes) >= _MIN_GENES_FOR_LIMITS:
            summaries = _summarise_samples(
                reference.compute_logarithms(cohort if measured.all() else cohort.select_rows(measured > 0))
            )
            # The margin allows for cell composition, but not for another unit or a failed run.
            margin = np.maximum(np.ptp(summaries, axis=0) / 2, [1, 0.15 * np.median(summaries[:, 1]), 0.15])
            margin[0] = np.inf if reference.quantiles else margin[0]
            limits = np.array([summaries.min(0) - margin, summaries.max(0) + margin]).clip(-1e9, 1e9)
        return cls(
            layer=layer,
            genes=genes,
            reference=reference,
            gene_sets=sets,
            fewest_measured=min_measured,
            usual=limits,
        )

    @property
    def names(self) -> list[str]:
        """The names of the features, prefixed by the layer."""
        return [f"{self.layer}: {name}" for name in self.gene_sets or self.genes]

    def compute_features(self, expression: Expression) -> Floats:
        """Return the features of each sample of `expression`, without screening it."""
        return self._score_gene_sets(self._standardise_genes(expression))

    def screen_samples(self, expression: Expression) -> tuple[Floats, list[str | None]]:
        """Compute the features of `expression`, and reject the samples that differ from the training cohort.

        Returns:
            The features, with NaN for each rejected sample, and each sample's cause of rejection or None.
        """
        if self.reference is None:
            causes = [None if are_beta_values(row) else NOT_BETAS_MESSAGE for row in expression.values]
        else:
            scale = self.reference.scale, self.reference.counts
            trained = f", and the model's were {describe_scale(*scale)}"
            causes = [
                mismatch and mismatch + trained
                for mismatch in find_scale_mismatches(expression.values, *scale)
            ]
        usable = mask_samples(expression, causes)
        standardised = self._standardise_genes(usable)
        has_enough_genes = (~np.isnan(standardised.values)).sum(1) >= self.fewest_measured
        for index in np.flatnonzero(~has_enough_genes & ~np.isnan(usable.values).all(1)):
            causes[index] = "lacking too many of the model's genes"
        if self.reference:
            is_outlier = np.nanmedian(np.abs(standardised.values[has_enough_genes]), axis=1) > _MAX_MEDIAN_Z
            if self.usual is not None:
                summaries = _summarise_samples(
                    self.reference.compute_logarithms(usable.select_rows(has_enough_genes))
                )
                is_outlier |= ((summaries < self.usual[0]) | (summaries > self.usual[1])).any(1)
            for index in np.flatnonzero(has_enough_genes)[is_outlier]:
                causes[index] = "far from the training cohort's, as if in another unit"
        problems = [cause and f"the {self.layer} values are {cause}" for cause in causes]
        return self._score_gene_sets(mask_samples(standardised, problems)), problems

    def _standardise_genes(self, expression: Expression) -> Expression:
        return (
            self.reference.compute_z_scores(expression)
            if self.reference
            else expression.select_genes(self.genes)
        )

    def _score_gene_sets(self, standardised: Expression) -> Floats:
        return compute_ssgsea(standardised, self.gene_sets).values if self.gene_sets else standardised.values


def _summarise_samples(logarithms: Floats) -> Floats:
    """Return each sample's mean, standard deviation, and fraction of genes at its minimum."""
    at_floor = (logarithms == np.fmin.reduce(logarithms, axis=1, keepdims=True)).sum(1)
    undetected = at_floor / (~np.isnan(logarithms)).sum(1)
    return np.column_stack([np.nanmean(logarithms, 1), np.nanstd(logarithms, 1), undetected])


def are_beta_values(values: Floats) -> bool:
    """Return whether all of `values`, apart from NaN, lie between 0 and 1."""
    return not ((values < 0) | (values > 1)).any()


def mask_samples(expression: Expression, problems: Sequence[str | None]) -> Expression:
    """Return `expression` with NaN for each sample whose entry in `problems` is not None."""
    if not any(problems):
        return expression
    is_rejected = np.array([problem is not None for problem in problems])
    return replace(expression, values=np.where(is_rejected[:, None], np.nan, expression.values))
