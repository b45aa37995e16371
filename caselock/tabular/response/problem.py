"""The data and settings from which every fold's features and models are fitted."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from caselock.schemas.layers import MatrixLayer
from caselock.schemas.response import ResponseLearner, ResponsePlan, SelectionCheck
from caselock.stats.arrays import Flags, Ints
from caselock.tabular.folds import Folds, make_patient_folds
from caselock.tabular.omics.column_names import Strings
from caselock.tabular.omics.genes import Expression
from caselock.tabular.omics.layer_transform import LayerTransform
from caselock.tabular.omics.normalisation import detect_cohort_scale
from caselock.tabular.omics.pathways import GeneSets
from caselock.tabular.response.cohort import FeatureMatrix
from caselock.tabular.response.learners import TabPFNRuntime
from caselock.tabular.response.model import SubtypeModel, append_subtype_indicators
from caselock.tabular.response.preselection import check_preselection
from caselock.tabular.response.priors import flag_layer
from caselock.tabular.response.sample_ranks import (
    MIN_TRAINING_GENES,
    RankTransform,
    SampleRanks,
    find_gene_columns,
)
from caselock.tabular.response.transfer import TransferLearner

Candidate = tuple[ResponseLearner, str | None]
"""A learner, and the one layer that it uses, or None for all."""
_MIN_COHORTS_FOR_TUNING, _MAX_TRANSFER_REPEATS = 3, 5


@dataclass(frozen=True)
class FeatureSet:
    """Every case's features, with the transforms that made them."""

    plain: FeatureMatrix
    transforms: tuple[LayerTransform, ...]
    ranked: FeatureMatrix
    """The transfer learner's. They equal `plain` if `rank_transform` is None."""
    rank_transform: RankTransform | None

    def get_matrix(self, learner: ResponseLearner) -> FeatureMatrix:
        """Return the features that `learner` reads."""
        return self.ranked if learner == "transfer" else self.plain


@dataclass(frozen=True)
class TrainingProblem:
    """The training cases, and the settings."""

    table: FeatureMatrix
    matrices: Mapping[MatrixLayer, Expression]
    gene_sets: GeneSets | None
    truth: Flags
    patients: Ints
    subtypes: Strings
    groups: Strings
    """Which model each case belongs to."""
    cohorts: Ints
    plan: ResponsePlan
    runtime: TabPFNRuntime

    def build_features(self, train: Ints) -> FeatureSet:
        """Return every case's features, from transforms that are frozen from the rows `train`."""
        transforms = tuple(
            LayerTransform.fit(layer, matrix.select_rows(train), self.gene_sets, detect_cohort_scale(matrix))
            for layer, matrix in self.matrices.items()
        )
        features = self.table
        for transform in transforms:
            features = features.append_columns(
                transform.names, transform.layer, transform.compute_features(self.matrices[transform.layer])
            )
        if self.plan.pooled:
            features = append_subtype_indicators(features, self.subtypes, tuple(sorted(set(self.subtypes))))
        if self._ranked_genes is None:
            return FeatureSet(features, transforms, features, None)
        genes, table_columns, samples = self._ranked_genes
        ranks = RankTransform.fit(genes, table_columns, samples, train)
        return FeatureSet(
            features, transforms, ranks.transform_features(features, samples, transforms), ranks
        )

    def fit(self, candidate: Candidate, feature_set: FeatureSet, rows: Ints, repeats: int) -> SubtypeModel:
        """Fit `candidate` on the `rows` of `feature_set`, tuning it over `repeats` rounds of five folds."""
        learner, layer = candidate
        columns = np.flatnonzero(flag_layer(feature_set.get_matrix(learner), layer))
        features, truth = feature_set.get_matrix(learner).select_rows(rows), self.truth[rows]
        features = features.select_columns(columns) if layer else features
        if learner != "transfer":
            folds = self._make_random_folds(rows, repeats)
            model = SubtypeModel.fit(learner, features, truth, folds, self.plan, self.runtime)
            return model.model_copy(update={"columns": columns[model.columns].tolist()})
        cohorts = self.cohorts[rows]
        folds = [(np.flatnonzero(cohorts != k), np.flatnonzero(cohorts == k)) for k in np.unique(cohorts)]
        if len(folds) < _MIN_COHORTS_FOR_TUNING:
            folds = self._make_random_folds(rows, min(repeats, _MAX_TRANSFER_REPEATS))
        is_preselected = any(check.flagged for check in self.check_preselection(features, rows))
        fitted, selected, scores = TransferLearner.fit(features, truth, cohorts, folds, is_preselected)
        return SubtypeModel(columns=columns[selected].tolist(), scores=scores, fitted=fitted)

    def check_preselection(self, features: FeatureMatrix, rows: Ints) -> list[SelectionCheck]:
        """Check `features`, which hold the cases at `rows`, for selection on their outcomes."""
        subtypes = np.unique(self.subtypes[rows], return_inverse=True)[1]
        strata = subtypes * (self.cohorts.max() + 1) + self.cohorts[rows]
        return check_preselection(features, self.truth[rows], self.patients[rows], strata)

    def _make_random_folds(self, rows: Ints, repeats: int) -> Folds:
        return [
            fold
            for repeat in range(repeats)
            for fold in make_patient_folds(self.truth[rows], self.patients[rows], self.plan.seed + repeat)
        ]

    @cached_property
    def _ranked_genes(self) -> tuple[list[str], list[int], SampleRanks] | None:
        """The genes to rank, their table columns, and the ranks, which no fold changes."""
        if "transfer" not in self.plan.learners:
            return None
        if (rna := self.matrices.get("rna")) and len(rna.genes) >= MIN_TRAINING_GENES:
            return rna.genes, [], SampleRanks.from_values(rna.values)
        if genes := find_gene_columns(self.table):
            return [*genes.values()], [*genes], SampleRanks.from_values(self.table.values[:, [*genes]])
        return None
