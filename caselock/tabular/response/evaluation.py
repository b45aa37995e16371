"""The summary of a response model's cross-validation, with the limits of what it shows."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import expit

from caselock.schemas.estimates import Estimate
from caselock.schemas.layers import CLINICAL
from caselock.schemas.response import (
    CohortResult,
    CohortSpread,
    FeatureEffect,
    FinalModel,
    ImputationCheck,
    ModelPerformance,
    PriorEffect,
    ResponseEvaluation,
    SampleSize,
    SubtypeResult,
)
from caselock.stats.arrays import Flags
from caselock.stats.evidence.calibration import assess_calibration
from caselock.stats.evidence.delong import AucStatistic, compute_auc_interval, compute_paired_difference
from caselock.stats.sample_size import (
    DEFAULT_NAGELKERKE_R2,
    compute_max_r2,
    compute_sample_size,
    convert_auc_to_r2,
)
from caselock.stats.sweep import compute_auc
from caselock.tabular.response.cohort import FeatureMatrix
from caselock.tabular.response.cross_validation import HeldOutScores
from caselock.tabular.response.learners import TreeLearner
from caselock.tabular.response.model import SubtypeModel
from caselock.tabular.response.priors import ROUTINE_CLINICAL, flag_layer
from caselock.tabular.response.problem import Candidate, FeatureSet, TrainingProblem
from caselock.tabular.response.transfer import TransferLearner

_REPORTED_FEATURES, _REPORTED_PATIENTS = 15, 300
_MAX_ANTICIPATED_AUC = 0.99


def find_clinical_layer(features: FeatureMatrix) -> str | None:
    """Return the layer of the clinical-only model, or None if it would have none or all of `features`.

    In a table without layer prefixes every feature is clinical, so the routine ones are chosen by name.
    """
    layer = ROUTINE_CLINICAL if (features.layers == CLINICAL).all() else CLINICAL
    return layer if 0 < flag_layer(features, layer).sum() < features.layers.size else None


def summarise_cohorts(cohorts: Sequence[CohortResult]) -> CohortSpread | None:
    """Return the mean and the spread of the AUCs of `cohorts`, or None if fewer than two have one."""
    aucs = [cohort.auc.estimate for cohort in cohorts if cohort.auc.estimate is not None]
    if len(aucs) < 2:
        return None
    clinical = [cohort.clinical_auc for cohort in cohorts if cohort.auc.estimate is not None]
    return CohortSpread(
        mean_auc=np.mean(aucs),
        sd_auc=np.std(aucs, ddof=1),
        lowest_auc=min(aucs),
        highest_auc=max(aucs),
        mean_clinical_auc=np.mean([0.5 if auc is None else auc for auc in clinical])
        if any(clinical)
        else None,
        cohorts=cohorts,
    )


def build_evaluation(
    problem: TrainingProblem,
    feature_set: FeatureSet,
    held_out: HeldOutScores,
    finals: Mapping[tuple[Candidate, str], SubtypeModel],
    checks: list[ImputationCheck],
    untrained: Mapping[str, int],
    cohort_names: Sequence[str],
) -> ResponseEvaluation:
    """Summarise the cross-validation and the final models.

    Args:
        problem: The data and settings.
        feature_set: The final models' features.
        held_out: Each candidate's held-out scores.
        finals: The final model of each candidate and group.
        checks: The results of testing the imputers.
        untrained: The number of cases of each subtype that has no model.
        cohort_names: The name of each number in `problem.cohorts`.
    """
    plan, truth, features = problem.plan, problem.truth, feature_set.plain
    all_cases = np.ones(truth.size, np.bool_)
    areas = {
        candidate: held_out.compute_area(candidate, problem, all_cases) for candidate in held_out.log_odds
    }
    chosen, clinical_layer = areas[plan.learner, None], find_clinical_layer(features)
    assert chosen
    clinical = areas[plan.learner, clinical_layer] if clinical_layer else None
    _, subtype = np.unique(problem.subtypes, return_inverse=True)
    rates = (np.bincount(subtype, truth) / np.bincount(subtype))[subtype]
    missing_layer_counts = {
        layer: int(np.isnan(features.values[:, features.layers == layer]).all(1).sum())
        for layer in dict.fromkeys(features.layers.tolist())
    }
    selection = problem.check_preselection(features, np.arange(truth.size))
    is_preselected = any(check.flagged for check in selection)

    def describe_subtype(group: str) -> SubtypeResult:
        rows = problem.groups == group
        auc = compute_auc_interval(held_out.compute_area((plan.learner, None), problem, rows))
        sample_size = _compute_required_size(features, truth[rows], None if is_preselected else auc)
        return SubtypeResult(
            subtype=group,
            cases=int(rows.sum()),
            responders=int(truth[rows].sum()),
            cv_auc=auc,
            models=[
                _describe_model(
                    finals[(learner, None), group], feature_set.get_matrix(learner).select_rows(rows)
                )
                for learner in plan.learners
            ],
            patients=(patient_count := np.unique(problem.patients[rows]).size),
            sample_size=sample_size,
            too_small=patient_count < sample_size.required,
        )

    cohorts = [
        _evaluate_cohort(problem, held_out, clinical_layer, held_out.folds[0] == number, name)
        for number, name in enumerate(cohort_names)
        if held_out.by_cohort and number in held_out.folds[0]
    ]
    subtypes = [describe_subtype(group) for group in sorted(set(problem.groups))]
    return ResponseEvaluation(
        evidence="internal-external" if held_out.by_cohort else "internal",
        cv_auc=chosen.value,
        cv_auc_interval=compute_auc_interval(chosen),
        clinical_auc=compute_auc_interval(clinical) if clinical else None,
        gain_over_clinical=compute_paired_difference(chosen, clinical) if clinical else None,
        clinical_features=[
            features.names[i]
            for i in np.flatnonzero(flag_layer(features, clinical_layer or ROUTINE_CLINICAL))
        ],
        too_small=any(result.too_small for result in subtypes),
        seems_preselected=is_preselected,
        selection=selection,
        left_out_cohorts=summarise_cohorts(cohorts),
        published_protocol_auc=np.mean(held_out.leaked_aucs) if held_out.leaked_aucs else None,
        subtype_auc=compute_auc(rates, truth) if np.ptp(rates) else None,
        plan=plan,
        cases=truth.size,
        responders=int(truth.sum()),
        features_by_layer=Counter(features.layers.tolist()),
        lacking_layer={layer: cases for layer, cases in missing_layer_counts.items() if cases},
        performance=[
            ModelPerformance(
                learner=learner,
                layer=layer,
                auc=compute_auc_interval(area),
                shortfall=None if area is chosen else compute_paired_difference(chosen, area),
            )
            for (learner, layer), area in areas.items()
        ],
        subtypes=subtypes,
        untrained_subtypes=untrained,
        imputation=checks,
    )


def _compute_required_size(features: FeatureMatrix, truth: Flags, auc: Estimate | None) -> SampleSize:
    """Apply Riley's criteria. The anticipated fit is the default, or the lower limit of `auc` if better."""
    categories = {name.partition(" = ")[0] for name in features.names if " = " in name}
    prevalence = float(truth.mean())
    r2 = DEFAULT_NAGELKERKE_R2 * compute_max_r2(prevalence)
    if auc and auc.lower and auc.lower > 0.5:
        r2 = max(r2, convert_auc_to_r2(min(auc.lower, _MAX_ANTICIPATED_AUC), prevalence))
    return compute_sample_size(max(len(features.names) - len(categories), 1), prevalence, r2)


def _evaluate_cohort(
    problem: TrainingProblem, held_out: HeldOutScores, clinical_layer: str | None, rows: Flags, name: str
) -> CohortResult:
    truth, patients, learner = problem.truth[rows], problem.patients[rows], problem.plan.learner
    log_odds = held_out.log_odds[learner, None][0, rows]
    area = AucStatistic.from_scores(log_odds, truth, patients)
    clinical = held_out.compute_area((learner, clinical_layer), problem, rows) if clinical_layer else None
    return CohortResult(
        name=name,
        cases=truth.size,
        responders=int(truth.sum()),
        auc=compute_auc_interval(area),
        clinical_auc=clinical.value if clinical else None,
        calibration_slope=assess_calibration(expit(log_odds), truth, patients).slope if area else None,
    )


def _describe_model(model: SubtypeModel, features: FeatureMatrix) -> FinalModel:
    names, effects = [features.names[index] for index in model.columns], []
    if (shap := model.compute_shap(features.values)) is not None:
        sizes, scores = np.abs(shap).mean(0), np.nan_to_num(model.compute_normal_scores(features.values))
        step = -(-len(shap) // _REPORTED_PATIENTS)
        effects = [
            FeatureEffect(
                feature=names[index],
                mean_absolute=sizes[index],
                shap=shap[::step, index].round(4).tolist(),
                normal_scores=scores[::step, index].round(2).tolist(),
            )
            for index in np.argsort(-sizes, kind="stable")[:_REPORTED_FEATURES]
            if sizes[index]
        ]
    frequency = model.fitted.frequency if isinstance(model.fitted, TreeLearner) else {}
    return FinalModel(
        learner=model.fitted.learner,
        description=model.fitted.description,
        features=[features.names[index] for index in model.used_columns],
        selection_frequency={names[index]: fraction for index, fraction in frequency.items()},
        effects=effects,
        priors=[
            PriorEffect(
                name=term.name,
                features=[names[index] for index in term.columns],
                prior_effect=term.prior_effect,
                effect=term.effect,
                contradicted=term.contradicted,
            )
            for term in (model.fitted.terms if isinstance(model.fitted, TransferLearner) else ())
        ],
    )
