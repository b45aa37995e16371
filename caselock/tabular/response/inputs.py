"""A response model's input columns, and the screening of values that do not fit them."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import polars as pl

from caselock.schemas.columns import Column
from caselock.schemas.frozen import Frozen
from caselock.schemas.layers import CLINICAL
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.tabular.encoding import encode_columns, fit_column_limits, list_encoded_names
from caselock.tabular.json_array import JsonArray
from caselock.tabular.omics.layer_transform import NOT_BETAS_MESSAGE
from caselock.tabular.response.cohort import FeatureMatrix

_MIN_VALUES_FOR_SHIFT = 10


class InputSchema(Frozen):
    """The table columns that a model reads, with their layers and each feature's training range."""

    columns: tuple[Column, ...]
    layers: tuple[str, ...]
    lowest: JsonArray
    highest: JsonArray
    whole: tuple[bool, ...]
    """Which features were integers in training. In those, 0.7 is a fraction given for a percentage."""

    @classmethod
    def from_table(cls, table: pl.DataFrame, layers: Mapping[str, str]) -> Self:
        """Learn the limits of each column of `table` that `layers` maps to a layer."""
        columns = []
        for name, layer in layers.items():
            column = Column(name=name, kind="number" if table[name].dtype.is_numeric() else "category")
            limits = {"minimum": 0, "maximum": 1} if layer == "methylation" else {}
            # Codes, counts and fractions are never negative. Anything else may be a logarithm.
            observed = table[name].drop_nulls().to_numpy()
            signed = column.kind == "number" and not (
                _is_mostly_integer(observed) or (layer == CLINICAL and (observed <= 1).all())
            )
            column = fit_column_limits(column, table[name], signed=signed)
            columns.append(column.model_copy(update=limits))
        values = encode_columns(table, columns)
        return cls(
            columns=columns,
            layers=layers.values(),
            lowest=np.fmin.reduce(values),
            highest=np.fmax.reduce(values),
            whole=[
                _is_mostly_integer(feature_values) and not ((feature_values > 0) & (feature_values < 1)).any()
                for feature_values in values.T
            ],
        )

    @property
    def feature_names(self) -> list[str]:
        """The names of the features that encode `columns`."""
        return [name for column in self.columns for name in list_encoded_names(column)]

    def encode_table(self, table: pl.DataFrame) -> FeatureMatrix:
        """Return the features of `table`, without screening them."""
        return FeatureMatrix(
            self.feature_names,
            np.array(self.layers, np.str_)[self._source_columns],
            encode_columns(table, self.columns),
        )

    def screen_table(self, table: pl.DataFrame) -> tuple[FeatureMatrix, list[str | None]]:
        """Return the features of `table` with NaN for invalid values, and each case's first problem or
        None.
        """
        features = self.encode_table(table)
        impossible, unseen = self._flag_outliers(table, features.values)
        problems: list[str | None] = [None] * table.height
        for layer in dict.fromkeys(self.layers):
            inside = features.layers == layer
            measured = (~np.isnan(features.values[:, inside])).sum(1)
            if layer == "methylation":
                is_rejected, cause = impossible[:, inside].any(1), NOT_BETAS_MESSAGE
            else:
                is_rejected = (measured >= _MIN_VALUES_FOR_SHIFT) & (2 * unseen[:, inside].sum(1) > measured)
                cause = "mostly outside the training cohort's, as if in another unit"
            impossible[np.ix_(is_rejected, inside)] = True
            for row in np.flatnonzero(is_rejected):
                problems[row] = problems[row] or f"the {layer} values are {cause}"
        for row, index in np.argwhere(impossible):
            name = self.columns[self._source_columns[index]].name
            problems[row] = problems[row] or f"{name} is outside what the model has seen"
        return FeatureMatrix(
            features.names, features.layers, np.where(impossible, np.nan, features.values)
        ), problems

    def find_off_scale_columns(self, table: pl.DataFrame) -> list[str]:
        """Return the columns of `table` with so many invalid values that the others cannot be trusted."""
        values = encode_columns(table, self.columns)
        impossible, unseen, measured = (
            flags.sum(0) for flags in (*self._flag_outliers(table, values), ~np.isnan(values))
        )
        is_off_scale = (5 * impossible > measured) | (
            (measured >= _MIN_VALUES_FOR_SHIFT) & (2 * unseen > measured)
        )
        betas = np.array(self.layers, np.str_)[self._source_columns] == "methylation"
        if 2 * (is_off_scale & betas).sum() > (betas & (measured > 0)).sum():
            is_off_scale |= betas & (measured > 0)
        return [self.columns[index].name for index in np.unique(self._source_columns[is_off_scale])]

    @property
    def _source_columns(self) -> Ints:
        """The index of the column that each feature encodes."""
        return np.repeat(
            np.arange(len(self.columns)), [len(list_encoded_names(column)) for column in self.columns]
        )

    def _flag_outliers(self, table: pl.DataFrame, values: Floats) -> tuple[Flags, Flags]:
        """Return which `values` are invalid for their column, and which are outside its training range."""
        limits = np.array([(c.minimum, c.maximum) for c in self.columns], np.float64).reshape(-1, 2)
        impossible = (values < limits[self._source_columns, 0]) | (values > limits[self._source_columns, 1])
        impossible |= (values > 0) & (values < 1) & np.array(self.whole, np.bool_)
        for index, column in enumerate(self.columns):
            if column.levels:
                new = ~table[column.name].is_in(column.levels).fill_null(True).to_numpy()
                impossible[np.ix_(new, self._source_columns == index)] = True
        return impossible, (values < self.lowest) | (values > self.highest)


def _is_mostly_integer(values: Floats) -> bool:
    observed = values[~np.isnan(values)]
    return bool(observed.size and (observed % 1 == 0).mean() >= 0.9)
