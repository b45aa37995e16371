"""Training a response model, and estimating its performance by nested cross-validation."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from caselock.errors import CaselockError
from caselock.schemas.layers import CLINICAL
from caselock.schemas.response import ImputationCheck, ResponseEvaluation, ResponseLearner, ResponsePlan
from caselock.stats.arrays import Floats, as_flags, as_patients
from caselock.tabular.omics.column_names import ALL_PATIENTS, label_subtypes
from caselock.tabular.omics.imputation import GenePanel, Lasso, fit_imputers
from caselock.tabular.omics.layer_transform import NOT_BETAS_MESSAGE, are_beta_values
from caselock.tabular.omics.pathways import GeneSets
from caselock.tabular.response.checks import check_leakage, check_matrix_sizes, flag_trainable_cases
from caselock.tabular.response.cohort import Cohort, FeatureMatrix
from caselock.tabular.response.cross_validation import HeldOutScores, cross_validate
from caselock.tabular.response.evaluation import build_evaluation, find_clinical_layer
from caselock.tabular.response.inputs import InputSchema
from caselock.tabular.response.learners import TabPFNRuntime, fit_blend_weights
from caselock.tabular.response.model import ResponseModel, RnaPredictors, SubtypeModel
from caselock.tabular.response.normal_scores import NormalScores
from caselock.tabular.response.overlap import TrainingRows, extract_ids
from caselock.tabular.response.problem import Candidate, TrainingProblem

MAX_COHORTS = 50
_PRIOR_SLOPE = {"lightgbm": 0.3}
"""The study's trees fit their training patients perfectly, so their log odds are far too large."""


@dataclass(frozen=True)
class TrainedResponse:
    """The final model of each learner, with the cross-validated `evaluation`."""

    models: dict[ResponseLearner, ResponseModel]
    evaluation: ResponseEvaluation
    held_out: Floats
    """Each case's mean held-out probability. NaN if its subtype has no model."""
    rows: TrainingRows
    duplicate_count: int
    """Patients whose values repeat another patient's, and who therefore share that patient's fold."""
    clinical_model: ResponseModel | None = None
    """The chosen learner on the clinical features alone, if there are both those and others."""

    @property
    def model(self) -> ResponseModel:
        """The model of the learner that the plan chose."""
        return self.models[self.evaluation.plan.learner]


def train_response(
    cohort: Cohort,
    responded: ArrayLike,
    layers: Mapping[str, str],
    plan: ResponsePlan | None = None,
    *,
    patients: ArrayLike | None = None,
    subtype: Sequence[str] = (),
    gene_sets: GeneSets | None = None,
    impute_from: Collection[str] = (),
    known_beforehand: Collection[str] = (),
    machine: TabPFNRuntime | None = None,
    progress: bool = False,
    cohorts: ArrayLike | None = None,
    impute: bool = True,
) -> TrainedResponse:
    """Train a response model, and evaluate the whole procedure by nested cross-validation.

    Rows of one patient, and rows with the same measurements, always share a fold.

    Args:
        cohort: The training cases.
        responded: Whether each case had a complete response.
        layers: The layer of each column of the table that is a feature.
        plan: The learners and the number of repeats.
        patients: Each case's patient. By default every case is a different patient.
        subtype: The columns whose combinations each get a model.
        gene_sets: Gene symbols by pathway. With them, the matrices' features are pathway scores.
        impute_from: The genes that imputation may use. By default it may use any.
        known_beforehand: Columns and genes that precede treatment, although their names suggest otherwise.
        machine: Where TabPFN runs.
        progress: Whether to show a progress bar.
        cohorts: Each case's cohort. With several, cross-validation leaves out one cohort at a time.
        impute: Whether to fit the final model's imputers, which the evaluation does not use.

    Returns:
        The final models, their evaluation, and each case's held-out probability.

    Raises:
        CaselockError: If a feature copies the outcome or is named as a post-treatment one, the values do not
            suit their layer, or no subtype has five patients with each outcome.
    """
    plan, case_count = plan or ResponsePlan(), cohort.table.height
    truth, groups = as_flags(responded, case_count, "responded"), as_patients(patients, case_count)
    if not (layers or cohort.matrices):
        raise CaselockError("There is no feature to train on.\nGive a feature column or a matrix.")
    cohort_names, cohort_numbers = np.unique(
        np.zeros(case_count, np.str_) if cohorts is None else np.asarray(cohorts, np.str_),
        return_inverse=True,
    )
    if cohort_numbers.shape != (case_count,) or cohort_names.size > MAX_COHORTS:
        raise CaselockError(f"cohorts must name one of up to {MAX_COHORTS} cohorts for each case.")
    check_leakage(cohort, truth, list(layers), subtype, set(known_beforehand))
    training_rows = TrainingRows(cohort, list(layers), extract_ids(patients))
    declared_groups, groups = groups, training_rows.merge_duplicates(groups)
    subtypes = label_subtypes(cohort.table, subtype)
    usable = flag_trainable_cases(subtypes, truth, groups, plan.pooled)
    rows = np.flatnonzero(usable)
    cohort = cohort.select_rows(rows)
    check_matrix_sizes(cohort)
    inputs = InputSchema.from_table(
        cohort.table, {name: layers[name] for name in layers if cohort.table[name].count()}
    )
    problem = TrainingProblem(
        inputs.encode_table(cohort.table),
        cohort.matrices,
        gene_sets,
        truth[rows],
        as_patients(groups[rows], rows.size),
        subtypes[rows],
        np.full(rows.size, ALL_PATIENTS) if plan.pooled else subtypes[rows],
        cohort_numbers[rows],
        plan,
        machine or TabPFNRuntime(),
    )
    feature_set = problem.build_features(np.arange(rows.size))
    features = feature_set.plain
    if not are_beta_values(features.values[:, features.layers == "methylation"]):
        raise CaselockError(
            f"Some methylation values are {NOT_BETAS_MESSAGE}.\nConvert them, or name another layer."
        )

    present, clinical_layer = list(dict.fromkeys(features.layers.tolist())), find_clinical_layer(features)
    fitted: list[Candidate] = [(learner, None) for learner in plan.learners]
    fitted += [(plan.learner, clinical_layer)] if clinical_layer else []
    by_layer = [(plan.learner, layer) for layer in present if len(present) > 1]
    held_out, finals = cross_validate(
        problem, list(dict.fromkeys([*fitted, *by_layer])), fitted, feature_set, progress
    )
    finals = {
        (candidate, group): _calibrate_model(model, held_out, problem, candidate, group).record_importance(
            feature_set.get_matrix(candidate[0]).values[problem.groups == group]
        )
        for (candidate, group), model in finals.items()
    }
    imputed_models = list(finals.values()) if impute else []
    predictors, imputers, checks = _fit_imputation(problem, features, imputed_models, impute_from)
    models = {
        candidate: ResponseModel(
            inputs=inputs,
            subtype_columns=subtype,
            subtypes=sorted(set(problem.subtypes)),
            transforms=feature_set.transforms,
            models={group: model for (key, group), model in finals.items() if key == candidate},
            predictors=predictors,
            imputers=imputers,
            ranks=feature_set.rank_transform if candidate == ("transfer", None) else None,
        )
        for candidate in fitted
    }
    probabilities = np.full(case_count, np.nan)
    for group, model in models[plan.learner, None].models.items():
        inside, (intercept, slope) = problem.groups == group, model.calibration
        probabilities[rows[inside]] = expit(
            intercept + slope * held_out.log_odds[plan.learner, None][:, inside]
        ).mean(0)
    untrained = Counter(subtypes[~usable].tolist())
    return TrainedResponse(
        {learner: models[learner, None] for learner in plan.learners},
        build_evaluation(problem, feature_set, held_out, finals, checks, untrained, cohort_names.tolist()),
        probabilities,
        training_rows,
        int(declared_groups.max() - groups.max()),
        models[plan.learner, clinical_layer] if clinical_layer else None,
    )


def _calibrate_model(
    model: SubtypeModel, held_out: HeldOutScores, problem: TrainingProblem, candidate: Candidate, group: str
) -> SubtypeModel:
    """Fit Platt's scaling on the outer folds' scores, which no selection step has seen.

    The transfer learner is exempt, because scores from the same cohort would undo its shrinkage.
    """
    rows = (problem.groups == group) & (held_out.folds[0] >= 0)
    if candidate[0] == "transfer" or not rows.any():
        return model
    scores, truth = held_out.log_odds[candidate][:, rows], problem.truth[rows]
    calibration = fit_blend_weights(
        scores.ravel(), np.tile(truth, len(scores)), truth.size, [_PRIOR_SLOPE.get(candidate[0], 1.0)]
    )
    return model.model_copy(update={"calibration": tuple(calibration)})


def _fit_imputation(
    problem: TrainingProblem, features: FeatureMatrix, models: list[SubtypeModel], genes: Collection[str]
) -> tuple[RnaPredictors | None, dict[int, Lasso], list[ImputationCheck]]:
    # The signature scores come after `features`, and are RNA.
    used = sorted({index for model in models for index in model.used_columns if index < features.layers.size})
    targets = {
        features.names[index]: index for index in used if features.layers[index] not in ("rna", CLINICAL)
    }
    if not targets or "rna" not in features.layers:
        return None, {}, []
    predictors = RnaPredictors(
        source=GenePanel.fit(problem.matrices["rna"], genes)
        if "rna" in problem.matrices
        else NormalScores.fit(features.values[:, features.layers == "rna"])
    )
    imputers, checks = fit_imputers(
        predictors.compute_predictors(features, problem.matrices),
        {name: features.values[:, index] for name, index in targets.items()},
        problem.patients,
        problem.plan.seed,
    )
    return predictors, {targets[name]: imputer for name, imputer in imputers.items()}, checks
