"""Exporting a workspace's model to one file."""

from pathlib import Path

from caselock.errors import CaselockError
from caselock.runtime.names import join_names
from caselock.runtime.step_logging import log_step
from caselock.schemas.lock import StoredLock, TrainedModel
from caselock.schemas.saved_model import ModelDescription, ModelOrigin
from caselock.scorers import make_scorer
from caselock.scorers.protocol import Training
from caselock.storage.controls import read_controls
from caselock.storage.ledger import Ledger
from caselock.storage.locks import load_model_file, read_current_locks, read_latest_model
from caselock.storage.model_members import count_withdrawn_members
from caselock.tasks.governance.export import log_access
from caselock.tasks.saved_models.adapter import ADAPTERS, create_adapter
from caselock.tasks.saved_models.files import check_model_path, save_model
from caselock.tasks.study import Study


@log_step("export model")
def export_model(
    study: Study,
    path: Path,
    endpoint: str | None = None,
    latest: bool = False,
    by: str | None = None,
    reason: str | None = None,
) -> ModelDescription:
    """Save the model of an endpoint's current lock to `path`, or without a lock the one last trained.

    Args:
        study: The workspace.
        path: The model file to write.
        endpoint: The endpoint, if several have a model that can be saved.
        latest: Save the model last trained, even if another is locked.
        by: The name under which the export is logged. In silent mode it is an unblinding.
        reason: Why, for the log.

    Raises:
        CaselockError: There is no such model, it is suspended, or it holds a withdrawn patient's data.
    """
    check_model_path(path)
    endpoint = _select_endpoint(study, endpoint)
    with study.workspace.ledger() as ledger:
        stored = None if latest else read_current_locks(ledger).get(endpoint)
        model = stored.lock.model if stored else read_latest_model(ledger, endpoint)
        if model is None:
            raise CaselockError(f"{endpoint} has no trained model.\nRun `caselock train {endpoint}`.")
        model_file = load_model_file(study.workspace.models, model.digest)
        _check_exportable(ledger, model, model_file)
        log_access(ledger, "export of a model", by, reason)
    training = Training(
        model_file, model.description, model.measured_by, model.cv_auc, c_index=model.c_index, gain=model.gain
    )
    return save_model(
        path, make_scorer(model.scorer, endpoint), training, _build_origin(study, model, stored)
    )


def _select_endpoint(study: Study, endpoint: str | None) -> str:
    if endpoint is not None:
        study.get_endpoint(endpoint)  # raises for an unknown name
        return endpoint
    names = [name for name in study.scorers if study.get_endpoint(name).scorer["kind"] in ADAPTERS]
    if len(names) != 1:
        raise CaselockError(
            f"Endpoints of a kind that can be saved ({join_names(ADAPTERS)}): {join_names(names) or 'none'}."
            + "\nName one with --endpoint." * bool(names)
        )
    return names[0]


def _check_exportable(ledger: Ledger, model: TrainedModel, model_file: bytes) -> None:
    if model.scorer["kind"] not in ADAPTERS or "biomarkers" in model.fixed:
        raise CaselockError(
            f"{model.endpoint} reads slides, so its model runs only in a workspace.\n"
            "Move the workspace with `caselock backup` and `caselock restore`."
        )
    controls = read_controls(ledger)
    if controls.mode == "suspended" or controls.get_suspensions(model.endpoint):
        raise CaselockError(
            f"{model.endpoint} is suspended, and a model file would not obey the suspension.\n"
            "Export it after a clinical lead has resumed it."
        )
    withdrawn_count = count_withdrawn_members(ledger, model)
    if withdrawn_count and create_adapter(model.scorer, model_file).contains_patient_data():
        raise CaselockError(
            f"The model holds the data of withdrawn or erased patients: {withdrawn_count:,}.\n"
            f"Run `caselock train {model.endpoint}`, and then lock it or add --latest."
        )


def _build_origin(study: Study, model: TrainedModel, stored: StoredLock | None) -> ModelOrigin:
    settings = stored.lock.settings if stored else study.get_endpoint(model.endpoint)
    headers = study.settings.intake.cases | (stored.lock.headers if stored else {})
    return ModelOrigin(
        source=f"{study.settings.study.name}, endpoint {model.endpoint}",
        training_patients=model.training.patients,
        headers={name: header for name, header in headers.items() if name != header},
        data_note=study.settings.study.data_note,
        eligibility=settings.eligibility,
        lock_id=stored.lock_id if stored else None,
    )
