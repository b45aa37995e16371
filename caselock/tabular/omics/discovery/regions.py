"""The choice of one methylation region to represent each gene."""

import numpy as np
import polars as pl
from scipy.special import stdtr

from caselock.stats.arrays import Floats, Ints
from caselock.tabular.omics.genes import Expression
from caselock.tabular.omics.ranks import CentredRanks

_MIN_DF = 3
_VALUES_PER_CHUNK = 2_000_000


def get_region_gene(region: str) -> str:
    """Return the gene of `region`, which is named GENE@ANYTHING or GENE."""
    return region.partition("@")[0]


def choose_regions(methylation: Expression, rna: Expression | None, groups: Ints) -> pl.DataFrame:
    """Choose for each gene the region that is most significantly anticorrelated with its expression.

    Spearman's correlation is taken within groups. Across them, a gene whose expression differs with response
    would select the region that differs by chance. Without expression the most variable region is chosen.
    Neither choice depends on the difference that is then tested.

    Args:
        methylation: Beta values of all regions.
        rna: The same patients' expression, or None.
        groups: Each patient's combination of subtype and response.

    Returns:
        A row for each gene, with the chosen `column`, its `rho` and `p_value_rho`, and the number of
        `regions`.
    """
    genes = [get_region_gene(name) for name in methylation.genes]
    rho, p_values, variances = np.full((3, len(genes)), np.nan)
    step = max(_VALUES_PER_CHUNK // groups.size, 1)
    for part in (slice(start, start + step) for start in range(0, len(genes), step)):
        betas = methylation.values[:, part]
        variances[part] = np.ma.masked_invalid(betas).var(0).filled(0)
        if rna:
            rho[part], p_values[part] = _test_anticorrelation(
                betas, rna.select_genes(genes[part]).values, groups
            )
    regions = pl.DataFrame({"gene": genes, "rho": rho, "p_value_rho": p_values, "spread": variances})
    return (
        regions.with_row_index("column")
        .fill_nan(None)
        .with_columns(regions=pl.len().over("gene"))
        .sort("gene", "p_value_rho", "rho", -pl.col("spread"), "column", nulls_last=True)
        .unique("gene", keep="first", maintain_order=True)
        .drop("spread")
    )


def _test_anticorrelation(first: Floats, second: Floats, groups: Ints) -> tuple[Floats, Floats]:
    """Return each column's correlation within `groups`, and the one-sided p-value that it is negative."""
    both = ~np.isnan(first) & ~np.isnan(second)
    x, y = (CentredRanks(np.where(both, matrix, np.nan)).centred for matrix in (first, second))
    df = both.sum(0) - 1
    for members in (groups == group for group in np.unique(groups)):
        sizes = both[members].sum(0)
        df -= sizes > 0
        for ranks in (x, y):
            ranks[members] -= ranks[members].sum(0) / sizes.clip(1) * both[members]
    scale = np.sqrt(np.square(x).sum(0) * np.square(y).sum(0))
    rho = ((x * y).sum(0) / np.where((scale > 1e-9) & (df >= _MIN_DF), scale, np.nan)).clip(-1, 1)
    with np.errstate(divide="ignore"):
        return rho, stdtr(df, rho * np.sqrt(df / (1 - rho**2)))
