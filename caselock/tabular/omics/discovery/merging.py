"""Directional merging of each gene's p-values across layers, as ActivePathways' DPM does."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc, chdtri
from scipy.stats import rankdata

from caselock.schemas.layers import Layer
from caselock.stats.arrays import Floats

DIRECTIONS: dict[Layer, int] = {"methylation": -1, "rna": 1, "protein": 1, "phosphoprotein": 0}
"""How the layers should agree, as in the MOPCR study. A phosphoprotein may go either way."""


@dataclass(frozen=True)
class BrownDistribution:
    """Brown's scaled chi-square, which replaces Fisher's distribution when the layers are correlated."""

    scale: float
    df: float

    @classmethod
    def from_p_values(cls, p_values: Floats) -> Self:
        """Estimate the distribution from `p_values`, genes by layers. Negative covariance counts as none."""
        gene_count, layer_count = p_values.shape
        fisher_terms = -2 * np.log(rankdata(p_values, "max", axis=0) / gene_count)
        covariance = np.cov(fisher_terms.T) if gene_count > 1 else np.zeros((layer_count, layer_count))
        scale = max(1 + (covariance.sum() - np.trace(covariance)) / (4 * layer_count), 1)
        return cls(scale, 2 * layer_count / scale)

    def compute_p_values(self, statistics: Floats) -> Floats:
        """Return the upper tail probability of each of `statistics`."""
        return np.asarray(chdtrc(self.df, statistics / self.scale))

    def compute_critical_value(self, p_value: float) -> float:
        """Return the statistic whose upper tail probability is `p_value`."""
        return float(chdtri(self.df, p_value) * self.scale)


def compute_directional_sum(signed: list[NDArray[Any]], directions: list[int]) -> NDArray[Any]:
    """Sum the layers' -2 ln p, each `signed` as its effect. Those that contradict `directions` cancel."""
    pairs = list(zip(signed, directions, strict=True))
    agreeing = sum((terms * direction for terms, direction in pairs if direction), np.zeros_like(signed[0]))
    total: NDArray[Any] = np.abs(agreeing) + sum(np.abs(terms) for terms, direction in pairs if not direction)
    return total


def merge_p_values(p_values: Floats, effects: Floats, directions: list[int]) -> Floats:
    """Merge each gene's p-values across layers, penalising effects in conflicting directions.

    Args:
        p_values: Genes by layers. NaN counts as 1.
        effects: Genes by layers. Only their signs are used.
        directions: For each layer, 1 or -1 if it should agree with or oppose the others, and 0 if it may do
            either.

    Returns:
        One p-value for each gene.
    """
    known = np.nan_to_num(p_values, nan=1).clip(1e-300)
    signs = np.where(np.equal(directions, 0), 1, np.sign(np.nan_to_num(effects)))
    return BrownDistribution.from_p_values(known).compute_p_values(
        compute_directional_sum(list((-2 * np.log(known) * signs).T), directions)
    )
