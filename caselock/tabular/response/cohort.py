"""The input data of a response model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from caselock.schemas.layers import MatrixLayer
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.tabular.omics.column_names import Strings
from caselock.tabular.omics.genes import Expression


@dataclass(frozen=True)
class FeatureMatrix:
    """A matrix of `values`, cases by features, with the features' `names` and `layers`."""

    names: list[str]
    layers: Strings
    values: Floats

    def select_rows(self, rows: Ints | Flags) -> FeatureMatrix:
        """Return the cases at `rows`, which are indices or a mask."""
        return FeatureMatrix(self.names, self.layers, self.values[rows])

    def select_columns(self, columns: Ints) -> FeatureMatrix:
        """Return the features at the indices `columns`."""
        names = [self.names[index] for index in columns]
        return FeatureMatrix(names, self.layers[columns], self.values[:, columns])

    def append_columns(self, names: list[str], layer: str, values: Floats) -> FeatureMatrix:
        """Return the matrix with the columns `values` appended, under `names` and in `layer`."""
        layers = np.r_[self.layers, [layer] * len(names)]
        return FeatureMatrix(self.names + names, layers, np.hstack([self.values, values]))


@dataclass(frozen=True)
class Cohort:
    """A `table` with a row for each case, and `matrices` with the same rows, NaN where a case lacks one."""

    table: pl.DataFrame
    matrices: Mapping[MatrixLayer, Expression] = field(default_factory=dict)

    def select_rows(self, rows: Ints) -> Cohort:
        """Return the cases at the indices `rows`."""
        return Cohort(
            self.table[rows], {layer: matrix.select_rows(rows) for layer, matrix in self.matrices.items()}
        )
