"""A trained response model. A case's prediction depends on that case alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np
import polars as pl
from scipy.special import expit

from caselock.schemas.frozen import Frozen
from caselock.schemas.layers import CLINICAL, MatrixLayer
from caselock.schemas.response import ResponseLearner, ResponsePlan
from caselock.stats.arrays import Flags, Floats
from caselock.tabular.folds import Folds
from caselock.tabular.omics.column_names import ALL_PATIENTS, Strings, label_subtypes
from caselock.tabular.omics.genes import Expression
from caselock.tabular.omics.imputation import GenePanel, Lasso
from caselock.tabular.omics.layer_transform import LayerTransform, mask_samples
from caselock.tabular.response.cohort import Cohort, FeatureMatrix
from caselock.tabular.response.inputs import InputSchema
from caselock.tabular.response.learners import FittedLearner, TabPFNRuntime, TreeLearner, fit_learner
from caselock.tabular.response.normal_scores import NormalScores
from caselock.tabular.response.sample_ranks import RankTransform, SampleRanks
from caselock.tabular.response.subsets import MAX_FEATURES_PER_LAYER, select_top_columns
from caselock.tabular.response.transfer import TransferLearner

Problems = list[str | None]


class SubtypeModel(Frozen):
    """One subtype's feature selection, normal scores and learner, with its calibration intercept and
    slope.
    """

    columns: list[int]
    """The indices of the selected features, among all features."""
    scores: NormalScores
    fitted: FittedLearner
    calibration: tuple[float, float] = (0, 1)
    importance: tuple[float, ...] = ()
    """The fraction of the model's weight in each of `used_columns`. Empty in a model of caselock 0.1."""

    @classmethod
    def fit(
        cls,
        learner: ResponseLearner,
        features: FeatureMatrix,
        truth: Flags,
        folds: Folds,
        plan: ResponsePlan,
        runtime: TabPFNRuntime,
    ) -> Self:
        """Screen the features, and tune and fit a learner on their normal scores.

        Args:
            learner: The kind of model. The transfer learner has its own `fit`.
            features: The training cases' features.
            truth: Whether each case responded.
            folds: The folds for tuning.
            plan: The settings of the subset search and of TabPFN.
            runtime: Where TabPFN runs.
        """
        columns = select_top_columns(features.values, features.layers, truth, MAX_FEATURES_PER_LAYER)
        values, layers = features.values[:, columns], features.layers[columns]
        scores = NormalScores.fit(values)
        fitted = fit_learner(learner, scores.transform(values), layers, truth, folds, plan, runtime)
        return cls(columns=columns.tolist(), scores=scores, fitted=fitted)

    def record_importance(self, values: Floats) -> Self:
        """Return the model with each feature's mean absolute SHAP value in the training `values`.

        TabPFN has no SHAP values, so its features count equally.
        """
        shap = self.compute_shap(values)
        sizes = np.ones(len(self.columns)) if shap is None else np.abs(shap).mean(0)
        sizes = sizes[np.isin(self.columns, self.used_columns)]
        return self.model_copy(update={"importance": tuple((sizes / (sizes.sum() or 1)).tolist())})

    @property
    def used_columns(self) -> list[int]:
        """The indices, among all features, of those that the learner reads."""
        return (
            [self.columns[index] for index in self.fitted.columns]
            if isinstance(self.fitted, TreeLearner)
            else self.columns
        )

    def compute_normal_scores(self, values: Floats) -> Floats:
        """Return the normal scores of the selected columns of `values`, cases by all features."""
        missing = np.nan if isinstance(self.fitted, TransferLearner) else 0
        return self.scores.transform(values[:, self.columns], missing)

    def predict_log_odds(self, values: Floats, runtime: TabPFNRuntime) -> Floats:
        """Return the calibrated log odds of response for `values`, cases by all features."""
        intercept, slope = self.calibration
        return intercept + slope * self.fitted.predict_log_odds(self.compute_normal_scores(values), runtime)

    def compute_shap(self, values: Floats) -> Floats | None:
        """Return the SHAP values of `columns`, or None for TabPFN.

        A case's values sum to its log odds minus the training cohort's mean.
        """
        shap = self.fitted.compute_shap(self.compute_normal_scores(values))
        return None if shap is None else self.calibration[1] * shap


class RnaPredictors(Frozen):
    """The source of imputation's predictors: the RNA matrix's genes, or else the table's RNA columns."""

    source: GenePanel | NormalScores

    def compute_predictors(
        self, features: FeatureMatrix, matrices: Mapping[MatrixLayer, Expression]
    ) -> Floats:
        """Return each case's standardised predictors, from `matrices` or else from `features`."""
        if isinstance(self.source, GenePanel):
            return self.source.compute_predictors(matrices["rna"])
        columns = features.values[:, features.layers == "rna"]
        return np.where(np.isnan(columns), np.nan, self.source.transform(columns))


@dataclass(frozen=True)
class Prediction:
    """One case's probability of response, with its SHAP values in log odds as `contributions`."""

    subtype: str
    probability: float | None
    """None if the case's subtype has no model, or every input is missing."""
    problem: str | None = None
    """Why there is no probability, or which values were not used."""
    imputed: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    """Features that could not be imputed, and count as the training cohort's median."""
    incomplete_layers: tuple[str, ...] = ()
    contributions: Mapping[str, float] | None = None
    lacking_weight: float = 0
    """The fraction of the model's weight in the features that are `imputed` or `missing`."""
    platform_warning: str | None = None
    """How the RNA values differ from the training cohort's, if the score still uses their ranks."""


class ResponseModel(Frozen):
    """A complete response model: input limits, transforms, imputers, and a model for each subtype."""

    inputs: InputSchema
    subtype_columns: tuple[str, ...]
    subtypes: tuple[str, ...]
    transforms: tuple[LayerTransform, ...]
    models: dict[str, SubtypeModel]
    predictors: RnaPredictors | None
    imputers: dict[int, Lasso]
    ranks: RankTransform | None = None

    def predict(self, cohort: Cohort, runtime: TabPFNRuntime | None = None) -> list[Prediction]:
        """Return a prediction for each case of `cohort`. A case that cannot be scored has a `problem`."""
        subtypes = label_subtypes(cohort.table, self.subtype_columns)
        features, problems, matrices = self._build_features(cohort)
        is_missing, values = np.isnan(features.values), features.values.copy()
        if self.predictors and is_missing.any():
            predictors = self.predictors.compute_predictors(features, matrices)
            for index, imputer in self.imputers.items():
                values[is_missing[:, index], index] = imputer.predict(predictors[is_missing[:, index]])
        is_imputed, features = is_missing & ~np.isnan(values), replace(features, values=values)
        warnings: Problems = [None] * len(problems)
        if self.ranks:
            features, problems, warnings = self._rank_features(self.ranks, cohort, features, problems)
            values = features.values
            is_imputed = np.pad(is_imputed, ((0, 0), (0, len(self.ranks.signatures))))

        unscored_causes = {True: "the model was not trained on this subtype", False: "the subtype is missing"}
        predictions = [
            Prediction(subtype, None, unscored_causes[bool(subtype)]) for subtype in subtypes.tolist()
        ]
        for subtype in set(self.subtypes).intersection(subtypes):
            model, rows = (
                self.models.get(subtype) or self.models[ALL_PATIENTS],
                np.flatnonzero(subtypes == subtype),
            )
            probabilities = expit(model.predict_log_odds(values[rows], runtime or TabPFNRuntime()))
            shap, names = model.compute_shap(values[rows]), np.array(features.names, object)
            used, is_used = np.array(model.used_columns), np.isin(model.columns, model.used_columns)
            for index, row in enumerate(rows):
                missing, imputed = np.isnan(values[row, used]), is_imputed[row, used]
                if missing.all():
                    predictions[row] = replace(
                        predictions[row], problem=problems[row] or "every input is missing"
                    )
                    continue
                predictions[row] = Prediction(
                    subtype,
                    float(probabilities[index]),
                    problems[row],
                    tuple(names[used[imputed]]),
                    tuple(names[used[missing]]),
                    tuple(dict.fromkeys(features.layers[used[missing | imputed]].tolist())),
                    None
                    if shap is None
                    else dict(zip(names[used], shap[index, is_used].tolist(), strict=True)),
                    float(sum(compress(model.importance, missing | imputed))),
                    warnings[row],
                )
        return predictions

    @property
    def ranked_columns(self) -> list[str]:
        """The names of the table columns that are ranked within each case, so that any unit is valid."""
        names = self.inputs.feature_names
        return [names[index] for index in self.ranks.table_columns] if self.ranks else []

    def _rank_features(
        self, ranks: RankTransform, cohort: Cohort, features: FeatureMatrix, problems: Problems
    ) -> tuple[FeatureMatrix, Problems, Problems]:
        """Return the ranked `features`, the `problems` that remain, and those that ranking overcomes."""
        if ranks.table_columns:
            genes = self.inputs.encode_table(cohort.table).values[:, ranks.table_columns]
            blanks = (pl.lit(None, pl.Float64).alias(name) for name in self.ranked_columns)
            others = replace(cohort, table=cohort.table.with_columns(blanks))
        else:
            rna = cohort.matrices.get("rna") or Expression.create_missing(cohort.table.height)
            genes = rna.select_genes(ranks.genes).values
            others = replace(cohort, matrices={k: v for k, v in cohort.matrices.items() if k != "rna"})
        samples = SampleRanks.from_values(genes)
        remaining: Problems = problems
        if any(problems):
            screened, other_problems, _ = self._build_features(others)
            # Genes in another unit must not invalidate the other RNA columns.
            features = replace(
                features, values=np.where(features.layers == "rna", screened.values, features.values)
            )
            remaining = [
                other if has_ranks else problem
                for problem, other, has_ranks in zip(
                    problems, other_problems, samples.ranks.any(1), strict=True
                )
            ]
        warnings = [None if other else problem for problem, other in zip(problems, remaining, strict=True)]
        return ranks.transform_features(features, samples, self.transforms), remaining, warnings

    def _build_features(
        self, cohort: Cohort
    ) -> tuple[FeatureMatrix, Problems, dict[MatrixLayer, Expression]]:
        features, problems = self.inputs.screen_table(cohort.table)
        matrices = {}
        for transform in self.transforms:
            matrix = cohort.matrices.get(transform.layer) or Expression.create_missing(cohort.table.height)
            values, matrix_problems = transform.screen_samples(matrix)
            features = features.append_columns(transform.names, transform.layer, values)
            matrices[transform.layer] = mask_samples(matrix, matrix_problems)
            problems = [first or other for first, other in zip(problems, matrix_problems, strict=True)]
        if ALL_PATIENTS in self.models:
            features = append_subtype_indicators(
                features, label_subtypes(cohort.table, self.subtype_columns), self.subtypes
            )
        return features, problems, matrices


def append_subtype_indicators(
    features: FeatureMatrix, case_subtypes: Strings, subtypes: tuple[str, ...]
) -> FeatureMatrix:
    """Append to `features` a one-hot encoding of `case_subtypes`, if there are several `subtypes`."""
    if len(subtypes) < 2:
        return features
    flags = case_subtypes[:, None] == np.array(subtypes)
    return features.append_columns(
        [f"subtype = {subtype}" for subtype in subtypes], CLINICAL, flags.astype(np.float64)
    )
