"""The inputs that a training cohort shares with external ones, and the cohorts combined into one."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from caselock.schemas.layers import MatrixLayer
from caselock.schemas.response import ResponseLearner
from caselock.tabular.omics.genes import Expression
from caselock.tabular.omics.layer_transform import LayerTransform
from caselock.tabular.response.cohort import Cohort
from caselock.tabular.response.external import align_columns
from caselock.tabular.response.inputs import InputSchema
from caselock.tabular.response.model import ResponseModel
from caselock.tabular.response.sample_ranks import MIN_TRAINING_GENES, find_gene_columns


def select_shared_inputs(
    training: Cohort, layers: Mapping[str, str], externals: Sequence[Cohort], learner: ResponseLearner
) -> tuple[Cohort, dict[str, str]]:
    """Keep the columns and genes that every external cohort has, on a usable scale. No outcome is read.

    Args:
        training: The training cases.
        layers: The layer of each of their feature columns.
        externals: The external cohorts.
        learner: The transfer learner can use RNA on any scale.

    Returns:
        `training` with only the shared genes, and the shared part of `layers`.
    """
    tables = [cohort.table for cohort in (training, *externals)]
    shared = {n: layer for n, layer in layers.items() if all(n in t.columns and t[n].count() for t in tables)}
    matrices = {}
    for layer, matrix in training.matrices.items():
        others = [cohort.matrices.get(layer) or Expression.create_missing(1) for cohort in externals]
        is_shared = np.all([~np.isnan(m.select_genes(matrix.genes).values).all(0) for m in others], axis=0)
        matrix = matrix.select_genes([matrix.genes[index] for index in np.flatnonzero(is_shared)])
        is_ranked = learner == "transfer" and layer == "rna" and len(matrix.genes) >= MIN_TRAINING_GENES
        if is_ranked or (matrix.genes and _accepts_all(layer, matrix, others)):
            matrices[layer] = matrix
    if shared:
        inputs = InputSchema.from_table(training.table, shared)
        features = inputs.encode_table(training.table)
        ranked = [features.names[i] for i in find_gene_columns(features)] if learner == "transfer" else []
        off_scale = {name for other in externals for name in align_columns(inputs, other.table, ranked)[2]}
        shared = {name: layer for name, layer in shared.items() if name not in off_scale}
    return Cohort(training.table, matrices), shared


def _accepts_all(layer: MatrixLayer, training: Expression, others: Sequence[Expression]) -> bool:
    transform = LayerTransform.fit(layer, training)
    return all(not np.isnan(transform.screen_samples(other)[0]).all() for other in others)


def concatenate_cohorts(model: ResponseModel, cohorts: Sequence[Cohort]) -> Cohort:
    """Stack `cohorts`, of which the first trained `model`. A column on another scale becomes missing."""
    names = [*(column.name for column in model.inputs.columns), *model.subtype_columns]
    tables = [align_columns(model.inputs, cohort.table, model.ranked_columns)[0] for cohort in cohorts]
    # The first column keeps the number of rows in a table without features.
    names = list(dict.fromkeys([tables[0].columns[0], *names]))
    matrices = {}
    for layer, first in cohorts[0].matrices.items():
        parts = [
            (cohort.matrices.get(layer) or Expression.create_missing(cohort.table.height)).select_genes(
                first.genes
            )
            for cohort in cohorts
        ]
        samples = [sample for part in parts for sample in part.samples]
        matrices[layer] = Expression(samples, first.genes, np.vstack([part.values for part in parts]))
    selected = [pl.DataFrame([table[name] for name in names]) for table in tables]
    return Cohort(pl.concat(selected, how="vertical_relaxed"), matrices)
