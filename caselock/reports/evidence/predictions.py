"""The page on a saved model's predictions, and the description of that model."""

from collections.abc import Iterator

from caselock.reports.formats import format_count, format_fixed, format_percent, format_time
from caselock.reports.page import Cell, Facts, Forest, Page, Part, Table
from caselock.reports.therapy import board
from caselock.reports.therapy.formatting import convert_to_points, describe_gain, format_estimate
from caselock.runtime.names import join_names
from caselock.schemas.columns import Column
from caselock.schemas.saved_model import ModelDescription, PatientPrediction, Predictions
from caselock.schemas.therapy import NO_PREFERENCE, BoardAdvice, TherapySettings

_MAX_SUMMARY_PATIENTS, _MAX_TABLE_PATIENTS, _MAX_LISTED_INPUTS, _MAX_DRIVERS = 10, 1_000, 80, 8
_METHOD = (
    "The file is scored by the same code as in a workspace, with the same limits on its inputs. A workspace "
    "also records each decision, monitors the outcomes and can suspend the model. A file does none of that, "
    "so it applies no threshold and rules nobody out. A person decides."
)


def build_page(result: Predictions) -> Page:
    """Return the page of one patient's result in full, or of a table of several patients."""
    model, patients = result.model, result.patients
    sections: dict[str, list[Part]]
    if len(patients) == 1:
        headline, sentences = _build_headline(patients[0], model), list(_build_sentences(patients[0], model))
        sections = _build_patient_sections(patients[0], model)
    else:
        scored_count = sum(patient.has_result for patient in patients)
        headline = (
            f"The model gives a result for {scored_count:,} of {format_count(len(patients), 'patient')}."
        )
        sentences = [
            f"{_format_patient(patient)}: {_build_headline(patient, model)}"
            for patient in patients[:_MAX_SUMMARY_PATIENTS]
        ] + ["--patients FILE.csv lists every patient."] * (len(patients) > _MAX_SUMMARY_PATIENTS)
        rows: list[list[Cell]] = [
            [_format_patient(patient), _build_headline(patient, model), _format_score(patient)]
            for patient in patients[:_MAX_TABLE_PATIENTS]
        ]
        caption = [f"The first {len(rows):,} are shown."] * (len(rows) < len(patients))
        sections = {"Patients": [*caption, Table(["Patient", "Result", "Prediction"], rows, labels=2)]}
    return Page(
        title=f"Prediction of a saved {model.name}",
        headline=headline,
        sentences=[*sentences, *model.attributions],
        sections={**sections, "The model": [Facts(list(describe_model(model)))]},
        method=[_METHOD],
    )


def describe_model(model: ModelDescription) -> Iterator[tuple[str, str]]:
    """Yield labelled sentences on the origin, the evidence and the content of `model`."""
    yield "Model", f"A {model.name}: {model.description}."
    lock = f", lock {model.lock_id[:12]}" if model.lock_id else ""
    yield "Trained on", f"{format_count(model.training_patients, 'patient')} of {model.source}{lock}."
    metrics = {"AUC": model.cv_auc, "C-index": model.c_index}
    findings = [f"{name} {format_fixed(value)}" for name, value in metrics.items() if value is not None]
    if model.gain:
        findings.append(describe_gain(model.gain, TherapySettings.from_scorer(model.scorer).outcome))
    yield "Evidence", f"Internal only, by {model.measured_by}: {'; '.join(findings) or 'none'}."
    yield "Patient data", describe_patient_data(model)
    for name, values in model.eligibility.items():
        yield "Applies if", f"{name} is {' or '.join(values)}."
    yield (
        "File",
        f"Format {model.format_version}, saved {format_time(model.saved_at)} by caselock "
        f"{model.software.get('caselock')}. SHA-256 {model.sha256}",
    )


def describe_patient_data(model: ModelDescription) -> str:
    """Return a sentence on what `model` contains of its training patients."""
    if not model.contains_patient_data:
        return "The file contains no training patient's row."
    content = (
        f"the rows of {format_count(model.training_rows, 'training patient')}, without identifiers"
        if model.training_rows
        else "no patient's row, but it has the sorted training values of each feature"
    )
    return f"The file contains {content}. Protect it as patient data."


def describe_inputs(model: ModelDescription) -> Iterator[tuple[str, str]]:
    """Yield the name of each input of `model`, with the values that it accepts."""
    for column in model.inputs[:_MAX_LISTED_INPUTS]:
        header = f' Also read as "{model.headers[column.name]}".' if column.name in model.headers else ""
        yield column.name, _describe_values(column) + header
    if (remaining_count := len(model.inputs) - _MAX_LISTED_INPUTS) > 0:
        yield "And", f"{format_count(remaining_count, 'more input')}, which --json lists."


def _describe_values(column: Column) -> str:
    if column.from_matrix:
        return f"An omics matrix: --matrix {column.name}=FILE."
    if column.kind == "number":
        is_bounded = column.minimum is not None and column.maximum is not None
        return f"A number from {column.minimum:g} to {column.maximum:g}." if is_bounded else "A number."
    return (
        f"One of: {join_names(column.levels)}."
        if column.levels
        else "A status, such as positive or negative."
    )


def _format_patient(patient: PatientPrediction) -> str:
    return patient.id or f"Row {patient.row}"


def _format_score(patient: PatientPrediction) -> str:
    """A recommender's score is the leading plan's probability of pCR, or minus its RCB score."""
    if patient.advice is None or patient.score is None:
        return format_fixed(patient.score)
    if patient.advice.outcome == "pcr":
        return f"pCR {format_percent(patient.score)}"
    return f"RCB {-patient.score:.2f}"


def _build_board_advice(patient: PatientPrediction, model: ModelDescription) -> BoardAdvice:
    return BoardAdvice(
        recommended=patient.recommended,
        reason=patient.failure or NO_PREFERENCE,
        advice=patient.advice,
        development_patient=False,
        settings=TherapySettings.from_scorer(model.scorer),
        gain=model.gain,
        training_patients=model.training_patients,
    )


def _build_headline(patient: PatientPrediction, model: ModelDescription) -> str:
    if model.kind == "therapy":
        return board.build_headline(_build_board_advice(patient, model))
    if patient.score is None:
        return f"No prediction: {patient.failure}."
    if model.scorer["learner"] == "cox":
        prediction = f"The risk score is {format_fixed(patient.score)}"
    else:
        event = "response" if model.kind == "response" else "the positive class"
        prediction = f"The predicted probability of {event} is {format_percent(patient.score)}"
    return f"For review, because {patient.failure}. {prediction}." if patient.failure else f"{prediction}."


def _build_sentences(patient: PatientPrediction, model: ModelDescription) -> Iterator[str]:
    if patient.advice:
        for plan in patient.advice.plans:
            if not plan.excluded:
                measure = "chance of pCR" if patient.advice.outcome == "pcr" else "expected RCB"
                yield f"{plan.plan}: {measure} {format_estimate(plan.predicted, patient.advice.outcome)}."
        sentences = board.build_sentences(_build_board_advice(patient, model))
        yield from (sentence for sentence in sentences if sentence not in model.attributions)
    for key, label in (("imputed", "Imputed"), ("missing", "Missing, and taken as typical")):
        if names := patient.details.get(key):
            yield f"{label}: {join_names(names)}."


def _build_patient_sections(patient: PatientPrediction, model: ModelDescription) -> dict[str, list[Part]]:
    drivers = list(patient.details.get("shap", {}).items())[:_MAX_DRIVERS]
    driver_table = Table(
        ["Feature", "SHAP value, log odds"], [[name, f"{value:+.2f}"] for name, value in drivers]
    )
    inputs = "; ".join(
        f"{name} {'missing' if value is None else value if isinstance(value, str) else f'{value:.10g}'}"
        for name, value in list(patient.inputs.items())[:_MAX_LISTED_INPUTS]
    )
    return {
        "Plans": list(_build_plan_parts(patient)),
        "What drove it": [driver_table] if drivers else [],
        "What the model was given": [f"{inputs}."] if inputs else [],
    }


def _build_plan_parts(patient: PatientPrediction) -> Iterator[Part]:
    if not (advice := patient.advice):
        return
    is_pcr = advice.outcome == "pcr"
    if rows := [
        (plan.plan, convert_to_points(plan.predicted) if is_pcr else plan.predicted)
        for plan in advice.plans
        if not plan.excluded
    ]:
        caption = "The mean outcome of such patients under each plan to consider, with 95% intervals."
        axis_label = "Chance of pCR, %" if is_pcr else "Expected RCB; lower is better"
        yield Forest("plans", caption, axis_label, rows, digits=1 if is_pcr else 2)
    yield Table(
        ["Plan", "Status", "Similar patients who received it"],
        [
            [
                plan.plan,
                f"Excluded. {plan.reason}" if plan.excluded else "To consider.",
                f"{plan.similar_recipients:,} of {advice.similar_patients:,}",
            ]
            for plan in advice.plans
        ],
        labels=2,
    )
