"""The MOPCR study's transforms of a matrix, with every mean, deviation and distribution frozen."""

from typing import Literal, Self

import numpy as np

from caselock.errors import CaselockError
from caselock.schemas.frozen import Frozen
from caselock.stats.arrays import Floats
from caselock.stats.evidence.ranks import compute_midranks
from caselock.tabular.json_array import JsonArray
from caselock.tabular.omics.genes import Expression

Scale = Literal["linear", "log"]
_MAX_LOG2_VALUE = 50
_SMALL_PANEL_GENES = 50
"""In a smaller panel, every gene of a linear sample may be below 50."""
_MIN_SAMPLES = 3
MIN_DETECTED_FRACTION = 0.1
_MIN_GENES_FOR_COUNTS = 20
"""With fewer genes, the counts cannot show how deeply each sample was sequenced."""
_MIN_INTEGERS_IN_COHORT, _MIN_INTEGERS_IN_SAMPLE = 0.25, 0.15
"""RSEM and Salmon divide reads between genes, so only some of their counts are integers."""


def detect_sample_scales(values: Floats) -> list[Scale]:
    """Return the scale of each row of `values`. Linear expression has a gene above 50, and log2 never
    does.
    """
    return ["linear" if maximum > _MAX_LOG2_VALUE else "log" for maximum in np.fmax.reduce(values, axis=1)]


def detect_cohort_scale(cohort: Expression) -> Scale:
    """Return the scale of most samples of `cohort`. A small panel is linear if any of its samples is."""
    sample_scales = detect_sample_scales(cohort.drop_empty_samples().values)
    if len(cohort.genes) < _SMALL_PANEL_GENES:
        return "linear" if "linear" in sample_scales else "log"
    return "linear" if 2 * sample_scales.count("linear") >= len(sample_scales) else "log"


def are_counts(linear: Floats) -> bool:
    """Return whether `linear`, samples by genes, has enough genes and integers to be read counts."""
    return (
        linear.shape[1] >= _MIN_GENES_FOR_COUNTS
        and _compute_integer_fraction(linear) > _MIN_INTEGERS_IN_COHORT
    )


def _compute_integer_fraction(values: Floats) -> float:
    is_positive = values > 0
    return float((is_positive & (values == np.floor(values))).sum() / max(is_positive.sum(), 1))


class QuantileReference(Frozen):
    """The distribution that quantile normalisation (Bolstad and others 2003) maps every sample to."""

    quantiles: JsonArray
    """The mean of the training samples' sorted values."""

    @classmethod
    def fit(cls, values: Floats) -> Self:
        """Average the sorted rows of `values`, samples by genes. A row with NaN is interpolated."""
        grid = np.linspace(0, 1, values.shape[1])
        measured = [row[~np.isnan(row)] for row in np.sort(values, axis=1)]
        curves = [np.interp(grid, np.linspace(0, 1, row.size), row) for row in measured if row.size]
        return cls(quantiles=np.mean(curves, axis=0))

    def normalise_samples(self, values: Floats) -> Floats:
        """Replace each of `values`, samples by genes, by the reference's value at the same rank."""
        ranks = compute_midranks(values)
        fractions = (ranks - 1) / ((ranks > 0).sum(1, keepdims=True) - 1).clip(1)
        normalised = np.interp(fractions, np.linspace(0, 1, self.quantiles.size), self.quantiles)
        return np.where(ranks > 0, normalised, np.nan)


class ExpressionReference(Frozen):
    """The statistics that convert a layer to z-scores.

    RNA becomes log2(x + 0.01). Protein becomes log2(x + 1), and is quantile-normalised.
    """

    genes: list[str]
    scale: Scale
    counts: bool = False
    """Whether the values are read counts, which are converted to counts per million."""
    pseudo_count: float
    quantiles: QuantileReference | None
    means: JsonArray
    deviations: JsonArray

    @classmethod
    def fit(
        cls, cohort: Expression, protein: bool = False, normalise: bool = False, scale: Scale | None = None
    ) -> Self:
        """Freeze the statistics, leaving out the genes that never vary.

        Args:
            cohort: The reference samples.
            protein: Whether the values are intensities. Proteins that over 90% of samples lack are left out.
            normalise: Whether to quantile-normalise RNA too.
            scale: The scale of the values. By default it is detected.

        Raises:
            CaselockError: If there are fewer than three samples, they differ in scale, or no gene varies.
        """
        cohort = cohort.drop_empty_samples()
        if len(cohort.samples) < _MIN_SAMPLES:
            raise CaselockError(
                f"A reference needs at least {_MIN_SAMPLES} samples, and has {len(cohort.samples)}."
            )
        scale, pseudo_count = scale or detect_cohort_scale(cohort), 1.0 if protein else 0.01
        counts = scale == "linear" and not protein and are_counts(cohort.values)
        _check_scales(cohort, scale, counts)
        is_included = np.fmax.reduce(cohort.values) > np.fmin.reduce(cohort.values)
        if protein:
            is_included &= (np.nan_to_num(cohort.values) != 0).mean(0) >= MIN_DETECTED_FRACTION
        if not is_included.any():
            raise CaselockError("No gene varies between the samples.\nCheck that they are different samples.")
        values = _convert_to_log2(cohort.values.compress(is_included, 1), scale, counts, pseudo_count)
        quantiles = QuantileReference.fit(values) if protein or normalise else None
        values = quantiles.normalise_samples(values) if quantiles else values
        deviations = np.nanstd(values, 0, ddof=1)
        return cls(
            genes=[gene for gene, keep in zip(cohort.genes, is_included, strict=True) if keep],
            scale=scale,
            counts=counts,
            pseudo_count=pseudo_count,
            quantiles=quantiles,
            means=np.nanmean(values, 0),
            deviations=np.where(deviations > 1e-9, deviations, 1),
        )

    def compute_logarithms(self, expression: Expression) -> Floats:
        """Return the log2 values of the reference's genes for each sample of `expression`."""
        return _convert_to_log2(
            expression.select_genes(self.genes).values, self.scale, self.counts, self.pseudo_count
        )

    def compute_z_scores(self, expression: Expression) -> Expression:
        """Return `expression` as z-scores of the reference's genes.

        Raises:
            CaselockError: If a sample is on another scale than the reference.
        """
        _check_scales(expression, self.scale, self.counts)
        values = self.compute_logarithms(expression)
        values = self.quantiles.normalise_samples(values) if self.quantiles else values
        return Expression(expression.samples, self.genes, (values - self.means) / self.deviations)


def find_scale_mismatches(values: Floats, scale: Scale, counts: bool) -> list[str | None]:
    """Describe how each sample's scale differs from a reference's.

    Args:
        values: Samples by genes.
        scale: The reference's scale.
        counts: Whether the reference holds read counts.

    Returns:
        A phrase for each sample that differs, and None for any other.
    """

    def describe_mismatch(sample_scale: Scale, row: Floats) -> str | None:
        if np.isnan(row).all():
            return None
        if sample_scale != scale and (sample_scale == "linear" or row.size >= _SMALL_PANEL_GENES):
            return f"on a {sample_scale} scale"
        if scale == "linear" and (row < 0).any():
            return "partly negative"
        return (
            "normalised already"
            if counts and _compute_integer_fraction(row) < _MIN_INTEGERS_IN_SAMPLE
            else None
        )

    return list(map(describe_mismatch, detect_sample_scales(values), values, strict=True))


def describe_scale(scale: Scale, counts: bool) -> str:
    """Return a phrase for error messages that names `scale`, or says that the values are `counts`."""
    return "in counts" if counts else f"on a {scale} scale"


def _check_scales(expression: Expression, scale: Scale, counts: bool) -> None:
    for sample, mismatch in zip(
        expression.samples, find_scale_mismatches(expression.values, scale, counts), strict=True
    ):
        if mismatch:
            raise CaselockError(
                f'The values of "{sample}" look {mismatch}, and the reference is '
                f"{describe_scale(scale, counts)}.\n"
                "Give every sample in the same unit."
            )


def _convert_to_log2(values: Floats, scale: Scale, counts: bool, pseudo_count: float) -> Floats:
    if counts:
        values = values * (1e6 / np.nansum(np.ascontiguousarray(values), 1, keepdims=True).clip(1))
    return np.log2(values + pseudo_count) if scale == "linear" else values
