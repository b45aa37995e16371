"""The manifest of a model file that is used outside a workspace, and that model's predictions."""

from typing import Any, Literal

from pydantic import AwareDatetime, Field

from caselock.schemas.columns import Column
from caselock.schemas.estimates import Estimate
from caselock.schemas.frozen import Frozen
from caselock.schemas.therapy import Advice

SavedKind = Literal["therapy", "response", "tabular"]


class ModelOrigin(Frozen):
    """What a saved model was trained on, and the conventions of those data."""

    source: str
    """The name of the training table, or of the study and its endpoint."""
    training_patients: int = Field(ge=1)
    headers: dict[str, str] = Field(default_factory=dict)
    """The training table's header for each input that has another name."""
    data_note: str | None = None
    eligibility: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    lock_id: str | None = None


class ModelManifest(ModelOrigin):
    """Everything in a model file but the fitted model."""

    name: str
    kind: SavedKind
    scorer: dict[str, Any]
    """The scorer's settings, as in a lock."""
    description: str
    measured_by: str
    cv_auc: float | None
    c_index: float | None
    gain: Estimate | None
    saved_at: AwareDatetime
    software: dict[str, str]


class ModelDescription(ModelManifest):
    """A manifest, with what was read from the fitted model itself."""

    format_version: int
    sha256: str
    """The digest in the file's header, which identifies the model."""
    inputs: tuple[Column, ...]
    contains_patient_data: bool
    training_rows: int
    """The number of training patients' rows in the file."""
    attributions: tuple[str, ...]


class PatientPrediction(Frozen):
    """A saved model's result for one row."""

    row: int
    id: str | None
    """The row's `case_id`, or else its `patient_id`."""
    score: float | None
    """As in a workspace: higher means that the positive class is more likely."""
    failure: str | None
    """Why a person must review the patient. A response model may give a score with it."""
    recommended: str | None
    advice: Advice | None
    details: dict[str, Any]
    """Of a response model: the subtype, the imputed and missing features, and the SHAP values."""
    inputs: dict[str, float | str | None]
    """The values as they were parsed."""

    @property
    def has_result(self) -> bool:
        """Whether the model accepted the inputs."""
        return self.score is not None or self.advice is not None


class Predictions(Frozen):
    """A saved model, and its result for each patient."""

    model: ModelDescription
    patients: tuple[PatientPrediction, ...]
