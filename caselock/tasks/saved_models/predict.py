"""Scoring new patients with a saved model, through the predictor and the guards of a workspace."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from caselock.errors import OptionError
from caselock.intake.cells import ROW
from caselock.intake.table import format_file_name
from caselock.policies.matching import match_ineligible
from caselock.runtime.names import join_names
from caselock.runtime.step_logging import log_step
from caselock.schemas.evidence.report import Report
from caselock.schemas.saved_model import ModelDescription, PatientPrediction, Predictions
from caselock.schemas.therapy import Advice
from caselock.tasks.ingestion.source import Source
from caselock.tasks.saved_models.adapter import MatrixFiles
from caselock.tasks.saved_models.files import LoadedModel, build_context
from caselock.tasks.saved_models.patients import ID, PROBLEM, list_table_columns, read_new_patients
from caselock.tasks.scoring.inference import infer_scores
from caselock.tasks.therapy.advice_table import flatten_advice


@log_step("predict with a saved model", "rows")
def predict_patients(
    model: LoadedModel, source: Source | None, matrices: MatrixFiles, cache: Path, device: str = "auto"
) -> tuple[Report, pl.DataFrame]:
    """Score each patient with `model`. A patient whose inputs it does not accept gets a `failure`.

    Args:
        model: From `load_model`.
        source: A row for each patient, or None if `matrices` hold every input.
        matrices: The patients' omics matrices.
        cache: A private directory for TabPFN's fit and the omics profiles. The caller deletes it.
        device: TabPFN's device.

    Returns:
        The report, and a frame with a row for each patient.

    Raises:
        CaselockError: An input is absent or unreadable, or the learner's library or weights are missing.
        IntegrityError: The model does not repeat the predictions that it made in training.
    """
    description = model.description
    patients = read_new_patients(source, description) if source else None
    notes = list(patients.notes if patients else ())
    with tempfile.TemporaryDirectory(dir=cache) as profile_directory:
        context = build_context(model.path, device, cache, Path(profile_directory))
        frame = model.adapter.attach_profiles(
            patients.frame if patients else None, matrices, Path(profile_directory), notes
        )
        if frame is None:
            raise OptionError(
                "No patient was given.\nName a table, or give --value NAME=VALUE for each of: "
                f"{join_names(column.name for column in list_table_columns(description))}."
            )
        frame = _add_absent_columns(frame, description)
        frame = frame.with_columns(pl.coalesce(PROBLEM, *_build_ineligibility(description)))
        # Rows with a problem are held, so that `infer_scores` skips them.
        results = infer_scores(
            model.adapter.scorer.load(model.adapter.model_file, context),
            frame.with_columns(held=pl.col(PROBLEM).is_not_null()),
            description.eligibility,
        )
    predictions = tuple(_build_predictions(frame, results, description))
    paths = [*([source.path] if source else []), *matrices.paths.values()]
    data_notes = dict.fromkeys(
        filter(None, [description.data_note, patients.data_note if patients else None])
    )
    scored_count = sum(prediction.has_result for prediction in predictions)
    report = Report.from_single_cohort(
        "predictions",
        Predictions(model=description, patients=predictions),
        " + ".join(map(format_file_name, paths)),
        " ".join(data_notes) or None,
        scored_count,
        {"the model gives no result": count} if (count := len(predictions) - scored_count) else {},
    )
    return report.model_copy(update={"remarks": tuple(notes)}), _build_patient_table(predictions)


def _add_absent_columns(frame: pl.DataFrame, model: ModelDescription) -> pl.DataFrame:
    kinds = {PROBLEM: "text"} | {c.name: c.kind for c in (*list_table_columns(model), *model.inputs)}
    return frame.with_columns(
        pl.lit(None, pl.Float64 if kind == "number" else pl.String).alias(name)
        for name, kind in kinds.items()
        if name not in frame
    )


def _build_ineligibility(model: ModelDescription) -> Iterator[pl.Expr]:
    for name, values in model.eligibility.items():
        reason = f"the model applies only if {name} is {' or '.join(values)}"
        yield pl.when(match_ineligible({name: values})).then(pl.lit(reason))


def _build_predictions(
    frame: pl.DataFrame, results: pl.DataFrame, model: ModelDescription
) -> Iterator[PatientPrediction]:
    names = [column.name for column in list_table_columns(model)]
    for patient, result in zip(frame.iter_rows(named=True), results.iter_rows(named=True), strict=True):
        details = json.loads(result["details"] or "{}")
        advice = Advice.model_validate(details) if details and model.kind == "therapy" else None
        failure = patient[PROBLEM] or result["failure"] or result["waiting"]
        yield PatientPrediction(
            row=patient[ROW],
            id=patient[ID],
            score=result["score"],
            failure=failure and failure.removesuffix("."),
            recommended=result["recommended"],
            advice=advice,
            details={} if advice else details,
            inputs={name: patient[name] for name in names},
        )


def _build_patient_table(predictions: tuple[PatientPrediction, ...]) -> pl.DataFrame:
    def flatten_prediction(prediction: PatientPrediction) -> dict[str, Any]:
        row = prediction.model_dump(include={"row", "id", "score", "failure"})
        if prediction.advice:
            return row | flatten_advice(prediction.advice)
        lists = {
            key: "; ".join(prediction.details[key])
            for key in ("imputed", "missing")
            if key in prediction.details
        }
        return row | lists

    overrides = {"id": pl.String, "score": pl.Float64, "failure": pl.String}
    return pl.DataFrame(
        list(map(flatten_prediction, predictions)), schema_overrides=overrides, infer_schema_length=None
    )
