"""Centred ranks of patients within each feature, from which rank-sum statistics follow."""

import numpy as np

from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.evidence.ranks import compute_midranks


class CentredRanks:
    """The midranks of `values`, patients by features, centred on 0. NaN is left out of its feature."""

    def __init__(self, values: Floats) -> None:
        self.measured = ~np.isnan(values)
        self.sizes = self.measured.sum(0)
        self.centred = compute_midranks(values.T).T
        np.subtract(self.centred, (self.sizes + 1) / 2, out=self.centred, where=self.measured)
        self.squares = np.einsum("ij,ij->j", self.centred, self.centred)

    def compute_null_sd(self, responders: Ints | Floats) -> Floats:
        """Return the null standard deviation of a sum of `responders` ranks, or infinity if it is
        constant.
        """
        pairs = (self.sizes * (self.sizes - 1)).clip(1)
        variance = responders * (self.sizes - responders) / pairs * self.squares
        return np.sqrt(np.where(variance > 0, variance, np.inf))

    def compute_z(self, responded: Flags) -> Floats:
        """Return each feature's rank-sum z, which is positive if it is higher where `responded` is true."""
        z: Floats = responded @ self.centred / self.compute_null_sd(self.measured[responded].sum(0))
        return z
