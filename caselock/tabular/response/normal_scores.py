"""Conversion of each feature to the normal score of its rank in the training cohort.

The MOPCR study's z-scores let one extreme value dominate. Normal scores are bounded and invariant to monotone
transforms, so skewed counts need no logarithm.
"""

from typing import Self

import numpy as np
from scipy.special import ndtri

from caselock.schemas.frozen import Frozen
from caselock.stats.arrays import Floats
from caselock.tabular.json_array import JsonArray


class NormalScores(Frozen):
    """A piecewise linear map from each feature's values to normal scores."""

    knots: list[JsonArray]
    """For each feature, its training values and their scores."""

    @classmethod
    def fit(cls, values: Floats, max_knots: int = 200) -> Self:
        """Learn up to `max_knots` points for each feature of `values`, cases by features. NaN is ignored."""
        knots = []
        for column in values.T:
            levels, counts = np.unique(column[~np.isnan(column)], return_counts=True)
            pairs = np.array([levels, ndtri((counts.cumsum() - counts / 2) / counts.sum())])
            if levels.size > max_knots:
                pairs = pairs[:, np.linspace(0, levels.size - 1, max_knots).round().astype(int)]
            knots.append(pairs if levels.size else np.zeros((2, 1)))
        return cls(knots=knots)

    def transform(self, values: Floats, missing: float = 0) -> Floats:
        """Return the normal scores of `values`, with `missing` for NaN.

        The default is the median, so that a tree cannot learn from which patients lack a layer.
        """
        scores = np.empty(values.shape)
        for index, (column, knots) in enumerate(zip(values.T, self.knots, strict=True)):
            scores[:, index] = np.interp(column, *knots)
        return np.where(np.isnan(values), missing, scores)
