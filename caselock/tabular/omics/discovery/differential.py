"""Differential tests of one layer in one subtype."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import polars as pl

from caselock.runtime.extras import require_extra
from caselock.schemas.discovery import Difference, LayerDifferences
from caselock.schemas.layers import Layer
from caselock.stats.arrays import Flags, Floats
from caselock.tabular.omics.discovery.preprocessing import PreparedLayer
from caselock.tabular.omics.discovery.univariate import compute_q_values, fisher_tests, rank_sum_tests

MIN_GROUP_SIZE = 3
"""The minimum number of patients in each group, and of patients with a mutation."""
MIN_REPORTED_ROWS = 20
NOMINAL_ALPHA = 0.05
_MIN_GROUP_FOR_RANK_CHECK = 10
"""From this group size the rank-sum test must confirm DESeq2, which is sensitive to outlying counts."""
_PLOT_CELLS = 60


@dataclass(frozen=True)
class LayerResult:
    """The test results of one layer in one subtype."""

    table: pl.DataFrame
    """A row for each feature that could be tested."""
    values: Floats
    """The subtype's patients by those features."""
    summary: LayerDifferences

    @property
    def genes(self) -> list[str]:
        """The gene of each tested feature."""
        return self.table["gene"].to_list()


def compare_groups(
    layer: Layer,
    prepared: PreparedLayer,
    rows: Flags,
    responded: Flags,
    network: Collection[str] | None,
    fdr: float,
) -> LayerResult | None:
    """Test each feature of a layer for a difference between responders and the others.

    Args:
        layer: The layer's name.
        prepared: Its values for all patients.
        rows: Which patients are in the subtype.
        responded: Whether each patient of the subtype responded.
        network: The genes that discoveries are restricted to, or None.
        fdr: The false discovery rate.

    Returns:
        The results, or None if no feature can be tested.
    """
    values = prepared.tested.values[rows]
    measured = ~np.isnan(values)
    usable = np.minimum(measured[responded].sum(0), measured[~responded].sum(0)) >= MIN_GROUP_SIZE
    usable &= np.fmax.reduce(values) > np.fmin.reduce(values)
    if prepared.test == "Fisher":
        usable &= np.nansum(values, 0) >= MIN_GROUP_SIZE
    if not usable.any():
        return None
    values, present = values[:, usable], measured.any(1)

    means = [np.nanmean(values[side], 0) for side in (responded, ~responded)]
    statistics = {"effect": means[0] - means[1]}
    if prepared.test == "Fisher":
        statistics["p_value"] = fisher_tests(values, responded)
    else:
        statistics["statistic"], statistics["p_value"] = rank_sum_tests(values, responded)
    statistics["q_value"] = compute_q_values(statistics["p_value"])
    if prepared.counts is not None:
        require_extra("omics")
        from caselock.tabular.omics.discovery.deseq2 import run_deseq2

        by_rank = {f"{name}_rank_sum": statistics[name] for name in ("p_value", "q_value")}
        statistics = {
            **run_deseq2(prepared.counts[rows][present][:, usable], responded[present], fdr),
            **by_rank,
        }
        if min((present & responded).sum(), (present & ~responded).sum()) >= _MIN_GROUP_FOR_RANK_CHECK:
            statistics["p_value"] = np.maximum(statistics["p_value"], statistics["p_value_rank_sum"])
            statistics["q_value"] = compute_q_values(statistics["p_value"])

    names = pl.DataFrame({"feature": prepared.tested.genes}).hstack(prepared.annotations).filter(usable)
    table = names.select("feature", "gene").with_columns(
        **statistics,
        responders=measured[responded][:, usable].sum(0),
        others=measured[~responded][:, usable].sum(0),
        mean_responders=means[0],
        mean_others=means[1],
    )
    table = _flag_discoveries(table, network, fdr).hstack(names.drop("feature", "gene")).fill_nan(None)
    ordered = table.drop_nulls("p_value").sort(~pl.col("discovery"), "p_value", "feature")
    row_count = max(int(table["discovery"].sum()), MIN_REPORTED_ROWS)
    summary = LayerDifferences(
        layer=layer,
        test=prepared.test,
        effect=prepared.effect,
        responders=(present & responded).sum(),
        others=(present & ~responded).sum(),
        tested=ordered.height,
        untested=usable.size - ordered.height,
        discoveries=table["discovery"].sum(),
        by_deseq2=(statistics["q_value_deseq2"] <= fdr).sum() if "q_value_deseq2" in statistics else None,
        unadjusted=(table["p_value"] < NOMINAL_ALPHA).sum(),
        strongest=ordered[
            :row_count, [name for name in Difference.model_fields if name in ordered]
        ].to_dicts(),
        background=_thin_plot_points(ordered[row_count:]),
    )
    return LayerResult(table, values, summary)


def _flag_discoveries(table: pl.DataFrame, network: Collection[str] | None, fdr: float) -> pl.DataFrame:
    """Add the column `discovery`. A `network` is chosen without these patients, so it is a valid family."""
    if network is None:
        return table.with_columns(discovery=table["q_value"].to_numpy() <= fdr)
    inside = table["gene"].is_in(list(network)).to_numpy()
    within = compute_q_values(np.where(inside, table["p_value"].to_numpy(), np.nan))
    return table.with_columns(in_network=inside, q_value_network=within, discovery=within <= fdr)


def _thin_plot_points(table: pl.DataFrame) -> list[tuple[float, ...]]:
    """Return one effect and p-value for each occupied cell of the volcano plot's grid."""

    def compute_cell(value: pl.Expr) -> pl.Expr:
        return ((value - value.min()) / (value.max() - value.min()) * _PLOT_CELLS).round()

    cells = pl.struct(x=compute_cell(pl.col("effect")), y=compute_cell(pl.col("p_value").clip(1e-300).log()))
    return table.filter(cells.is_first_distinct()).select("effect", "p_value").rows()
