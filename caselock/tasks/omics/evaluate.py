"""Training and evaluation of a response model from files, without a workspace."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from caselock.errors import CaselockError
from caselock.runtime.step_logging import log_step
from caselock.schemas.evidence.report import Report
from caselock.schemas.layers import CLINICAL
from caselock.schemas.response import (
    MAX_LACKING_WEIGHT,
    CohortResult,
    CohortSpread,
    ExternalResult,
    RcbGroup,
    ResponsePlan,
    SharedInputsRefit,
)
from caselock.schemas.saved_model import ModelOrigin
from caselock.scorers.response import ResponseScorer, describe_training
from caselock.stats.rcb import RCB_CLASSES
from caselock.tabular.response import train_response, validate_externally
from caselock.tabular.response.evaluation import summarise_cohorts
from caselock.tabular.response.model import Prediction
from caselock.tabular.response.shared_inputs import concatenate_cohorts, select_shared_inputs
from caselock.tabular.response.training import TrainedResponse
from caselock.tasks.ingestion.source import Source
from caselock.tasks.omics.feature_table import Layout
from caselock.tasks.omics.patients import PatientTable
from caselock.tasks.omics.response_inputs import Files, ResponseInputs, read_inputs
from caselock.tasks.saved_models.files import check_model_path, save_model

__all__ = ["Files", "evaluate"]


@log_step("evaluate response", "rows", "analysed_rows")
def evaluate(
    source: Source,
    layout: Layout,
    plan: ResponsePlan | None = None,
    files: Files | None = None,
    stand_ins: Sequence[str] = (),
    progress: bool = False,
    *,
    shared_inputs: bool = False,
    model_path: Path | None = None,
) -> tuple[Report, pl.DataFrame]:
    """Train a response model on a table, and evaluate it by cross-validation and on external cohorts.

    Args:
        source: The training table, with a row for each patient.
        layout: Which of its columns are the outcome, the id, the subtype and the features.
        plan: The learners and the number of repeats.
        files: The matrices, gene sets and external cohorts.
        stand_ins: Patterns for the external columns that hold a proxy measurement.
        progress: Whether to show a progress bar.
        shared_inputs: Whether to train only on the columns and genes that every external cohort has too.
        model_path: The file in which to save the final model.

    Returns:
        The report, and a table of each patient's probability of response and SHAP values.

    Raises:
        CaselockError: If a file cannot be read, an external cohort contains training patients, a table of
            discovered features has no external cohort, or there are too few patients or no usable feature.
    """
    files, plan = files or Files(), plan or ResponsePlan()
    if shared_inputs and not files.external:
        raise CaselockError("--shared-inputs needs --external.")
    if model_path:
        check_model_path(model_path)
    inputs = read_inputs(source, layout, files, stand_ins)
    if shared_inputs:
        inputs = _restrict_inputs(inputs, range(len(inputs.externals)), plan)
    patients, notes = inputs.training.patients, inputs.notes
    trained = _train_model(inputs, plan, progress)
    if trained.duplicate_count:
        notes.append(
            f"Rows that repeat another's values, and so stay in its fold: {trained.duplicate_count:,}."
        )
    if inputs.training.cohort:
        notes.append(
            f"Cohorts are told apart by {inputs.training.cohort} (--cohort none uses random folds)."
            if trained.evaluation.left_out_cohorts
            else f"The folds are random, because too few cohorts of {inputs.training.cohort} can be left out."
        )

    results, patient_tables = (
        [],
        [_build_patient_table(patients, trained.model.predict(inputs.cohort), trained)],
    )
    refits: dict[str, TrainedResponse] = {}
    for index, (external, _) in enumerate(inputs.externals):
        result, predictions = _validate_model(trained, inputs, index)
        if result.lacking_weight > MAX_LACKING_WEIGHT and not shared_inputs:
            result = result.model_copy(update={"refit": _refit_model(inputs, index, plan, refits, progress)})
        results.append(result)
        patient_tables.append(_build_patient_table(external, predictions, None))
    evaluation = trained.evaluation.model_copy(
        update={
            "evidence": "external" if results else trained.evaluation.evidence,
            "external": tuple(results),
            "external_auc": results[0].auc.estimate if results else None,
            "external_spread": summarise_cohorts(list(map(_convert_to_cohort_result, results))),
            "pooled_cohorts": _leave_out_each_cohort(trained, inputs, progress) if len(results) > 1 else None,
            "rcb": _summarise_by_rcb(patients, trained),
        }
    )
    tables = (patients, *(external for external, _ in inputs.externals))
    data_note = " ".join(dict.fromkeys(filter(None, (table.data_note for table in tables)))) or None
    if model_path:
        notes.append(_save_model(model_path, trained, patients))
    report = evaluation.to_report(patients.name, data_note, patients.left_out, notes)
    return report, pl.concat(patient_tables, how="diagonal_relaxed")


def _list_cohort_names(inputs: ResponseInputs) -> list[str]:
    column, patients = inputs.training.cohort, inputs.training.patients
    if not column:
        return [patients.name] * len(patients.ids)
    return patients.table[column].str.to_uppercase().fill_null("(no cohort)").to_list()


def _train_model(
    inputs: ResponseInputs, plan: ResponsePlan, progress: bool, pooled_names: list[str] | None = None
) -> TrainedResponse:
    """Train on `inputs`. `pooled_names` has each row's cohort in a pooled table, which is only evaluated."""
    patients = inputs.training.patients
    return train_response(
        inputs.cohort,
        patients.responded,
        inputs.layers,
        plan,
        patients=patients.groups,
        subtype=inputs.training.subtype,
        gene_sets=inputs.gene_sets,
        impute_from=inputs.imputation_genes,
        # The readers have left out every suspect name that the options did not ask for.
        known_beforehand={
            *inputs.layers,
            *(gene for matrix in inputs.cohort.matrices.values() for gene in matrix.genes),
        },
        progress=progress,
        cohorts=pooled_names or _list_cohort_names(inputs),
        impute=pooled_names is None,
    )


def _validate_model(
    trained: TrainedResponse, inputs: ResponseInputs, index: int
) -> tuple[ExternalResult, list[Prediction]]:
    external, cohort = inputs.externals[index]
    return validate_externally(
        trained,
        cohort,
        external.responded,
        name=external.name,
        patients=external.groups,
        stand_ins=inputs.stand_ins,
        left_out=external.left_out,
    )


def _restrict_inputs(inputs: ResponseInputs, indices: Sequence[int], plan: ResponsePlan) -> ResponseInputs:
    """Return `inputs` with only the features that the external cohorts at `indices` have too."""
    externals = [inputs.externals[index][1] for index in indices]
    cohort, layers = select_shared_inputs(inputs.cohort, inputs.layers, externals, plan.learner)
    if not (layers or cohort.matrices):
        raise CaselockError(
            "The cohorts share no input on the same scale.\nCheck their columns' names and units."
        )
    return replace(inputs, cohort=cohort, layers=layers)


def _refit_model(
    inputs: ResponseInputs, index: int, plan: ResponsePlan, cache: dict[str, TrainedResponse], progress: bool
) -> SharedInputsRefit | None:
    """Evaluate the model of the inputs shared with external cohort `index`, or note why there is none."""
    try:
        shared = _restrict_inputs(inputs, [index], plan)
        key = repr([shared.layers, {layer: matrix.genes for layer, matrix in shared.cohort.matrices.items()}])
        if key not in cache:
            cache[key] = _train_model(shared, plan.model_copy(update={"beside": ()}), progress)
        result, evaluation = _validate_model(cache[key], shared, index)[0], cache[key].evaluation
    except CaselockError as error:
        name = inputs.externals[index][0].name
        inputs.notes.append(f"No model was refitted for {name}. {str(error).splitlines()[0]}")
        return None
    return SharedInputsRefit(
        features_by_layer=evaluation.features_by_layer,
        cv_auc=evaluation.cv_auc_interval,
        auc=result.auc,
        calibration_slope=result.calibration.slope if result.calibration else None,
    )


def _convert_to_cohort_result(result: ExternalResult) -> CohortResult:
    return CohortResult(
        name=result.name,
        cases=result.cases,
        responders=result.responders,
        auc=result.auc,
        clinical_auc=result.clinical_auc.estimate if result.clinical_auc else None,
        calibration_slope=result.calibration.slope if result.calibration else None,
    )


def _leave_out_each_cohort(
    trained: TrainedResponse, inputs: ResponseInputs, progress: bool
) -> CohortSpread | None:
    """Score each training and external cohort by a model of all the others. The final model is unaffected."""
    tables, names = [inputs.training.patients], _list_cohort_names(inputs)
    for number, (external, _) in enumerate(inputs.externals, 1):
        tables.append(external)
        names += [f"{external.name} ({number})" if external.name in names else external.name] * len(
            external.ids
        )
    offsets = np.cumsum([0, *(len(table.ids) for table in tables[:-1])])
    patients = replace(
        tables[0],
        responded=np.concatenate([table.responded for table in tables]),
        groups=np.concatenate([table.groups + offset for table, offset in zip(tables, offsets, strict=True)]),
    )
    pooled = replace(
        inputs,
        training=replace(inputs.training, patients=patients),
        cohort=concatenate_cohorts(
            trained.model, [inputs.cohort, *(cohort for _, cohort in inputs.externals)]
        ),
    )
    plan = trained.evaluation.plan.model_copy(update={"beside": (), "repeats": 1})
    try:
        return _train_model(pooled, plan, progress, names).evaluation.left_out_cohorts
    except CaselockError as error:
        inputs.notes.append(f"The cohorts were not pooled to leave out each. {str(error).splitlines()[0]}")
        return None


def _save_model(path: Path, trained: TrainedResponse, patients: PatientTable) -> str:
    """Save the final model to `path`, and return a note on what the file holds."""
    model, evaluation = trained.model, trained.evaluation
    columns: dict[str, list[str]] = {}
    for column, layer in zip(model.inputs.columns, model.inputs.layers, strict=True):
        columns.setdefault("" if column.levels else layer, []).append(column.name)
    scorer = ResponseScorer(
        **dict(evaluation.plan),
        kind="response",
        subtype=model.subtype_columns,
        clinical=columns.pop(CLINICAL, ()),
        categorical=columns.pop("", ()),
        layers=columns,
        matrices=[transform.layer for transform in model.transforms],
        score_other_platforms=model.ranks is not None,
    )
    origin = ModelOrigin(
        source=patients.name,
        training_patients=sum(subtype.patients for subtype in evaluation.subtypes),
        data_note=patients.data_note,
    )
    saved = save_model(path, scorer, describe_training(trained), origin)
    content = (
        f"{saved.training_rows:,} training patients' rows, which TabPFN needs"
        if saved.training_rows
        else "no patient's row, but sorted training values of each feature"
    )
    return f"The model is saved as {path.name}. It holds {content}."


def _summarise_by_rcb(patients: PatientTable, trained: TrainedResponse) -> tuple[RcbGroup, ...]:
    if patients.rcb is None:
        return ()
    groups = (trained.held_out[(patients.rcb == index) & ~np.isnan(trained.held_out)] for index in range(4))
    return tuple(
        RcbGroup(
            name=name,
            cases=probabilities.size,
            median_chance=np.median(probabilities) if probabilities.size else None,
        )
        for name, probabilities in zip(RCB_CLASSES, groups, strict=True)
    )


def _build_patient_table(
    patients: PatientTable, predictions: list[Prediction], trained: TrainedResponse | None
) -> pl.DataFrame:
    """Return a row for each patient. A training patient's `score` is held out, but the SHAP values are
    not.
    """
    scores = trained.held_out if trained else [prediction.probability for prediction in predictions]
    shap = pl.DataFrame(
        [
            {"": 0} | {f"shap {name}": v for name, v in (prediction.contributions or {}).items()}
            for prediction in predictions
        ],
        infer_schema_length=None,
    )
    return pl.DataFrame(
        {
            "patient_id": patients.ids,
            "cohort": "training" if trained else patients.name,
            "subtype": [prediction.subtype for prediction in predictions],
            "truth": patients.responded.astype(int),
            "score": pl.Series(scores, dtype=pl.Float64, nan_to_null=True),
            "problem": pl.Series([prediction.problem for prediction in predictions], dtype=pl.String),
            "imputed": ["; ".join(prediction.imputed) for prediction in predictions],
            "missing": ["; ".join(prediction.missing) for prediction in predictions],
        }
    ).hstack(shap.get_columns()[1:])
