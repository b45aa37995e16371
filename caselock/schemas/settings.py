"""The schema of caselock.toml."""

from typing import Annotated, Any, Literal, Self
from zoneinfo import available_timezones

from pydantic import BeforeValidator, Field, field_validator, model_validator

from caselock.schemas.biomarkers import BiomarkerSettings
from caselock.schemas.columns import Labels
from caselock.schemas.dicom import DicomSettings
from caselock.schemas.evidence.checklist import ITEM_KEYS
from caselock.schemas.fhir import FhirSettings
from caselock.schemas.frozen import Frozen, suggest_close_match
from caselock.schemas.hl7 import Hl7Settings
from caselock.schemas.notifications import NotificationSettings
from caselock.schemas.retention import BackupSettings, RetentionSettings
from caselock.schemas.targets import SecondReviewTargets, Share, Targets
from caselock.schemas.web import WebSettings

Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")]
EndpointName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")]
CardText = Annotated[str, Field(max_length=20_000)]
OutcomeField = Literal["case_id", "endpoint", "label", "time", "received", "rcb", "reported_at"]
_EVENT_LABELS = {
    "positive": ("1", "true", "yes", "event", "dead", "died", "deceased", "1:deceased"),
    "negative": ("0", "false", "no", "censored", "alive", "living", "0:living"),
}
PCR_LABELS = {
    "positive": ("1", "true", "yes", "pcr"),
    "negative": ("0", "false", "no", "rd", "non-pcr", "no pcr", "residual disease"),
}


READING = "reading"


def _convert_to_texts(values: Any) -> Any:
    items = values if isinstance(values, list | tuple) else [values]
    return [str(item) if isinstance(item, int | float) else item for item in items]


EligibleValues = Annotated[tuple[Name, ...], BeforeValidator(_convert_to_texts), Field(min_length=1)]


class StudySettings(Frozen):
    """The [study] table."""

    name: Name = "Unnamed study"
    time_zone: str = "UTC"
    data_note: str | None = None
    """Says on every output that the data are simulated, constructed or replayed."""

    @field_validator("time_zone")
    @classmethod
    def _check_time_zone(cls, name: str) -> str:
        zones = {"utc": "UTC"} if name == "UTC" else {zone.lower(): zone for zone in available_timezones()}
        if name.lower() not in zones:
            raise ValueError(f'"{name}" is not a time zone; use a name such as "Europe/Paris"')
        return zones[name.lower()]


class Conventions(Frozen):
    """How to read what a file leaves ambiguous."""

    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None
    patient_id_pattern: str | None = None
    """A regular expression whose first group is the patient, within the `patient_id` column."""


class IntakeSettings(Conventions):
    """The [intake] table."""

    cases: dict[str, Name] = Field(default_factory=dict)
    """The file's header for each of caselock's column names."""
    outcomes: dict[OutcomeField, Name] = Field(default_factory=dict)
    subgroups: tuple[Name, ...] = ()
    settle_seconds: float = Field(5, ge=0, le=3600)
    """How long a file in the inbox, or a slide, must have been unchanged."""
    slide_folder: str = Field("slides", pattern=r"^[^\x00-\x1f]+$")
    gene_map: Name | None = None
    """A table of Ensembl ids and symbols, for omics matrices."""
    undated: bool = False
    """Files may lack dates, as research tables do. Undated outcomes never count as prospective."""


class SecondReviewSettings(SecondReviewTargets):
    """An endpoint's second-review targets, and the `column` that holds the pathologist's first call."""

    column: Name = "initial"


class StoppingSettings(Frozen):
    """Unset rates are what the targets allow."""

    max_miss_rate: float | None = Field(None, ge=0, lt=1)
    min_sensitivity: Share | None = None
    max_false_rate: float | None = Field(None, ge=0, lt=1)
    alpha: float = Field(0.05, gt=0, le=0.5)


class MonitoringSettings(Frozen):
    """The [monitoring] table."""

    audit_rate: Share = 0.1
    overdue_days: float = Field(14, gt=0, le=3650)
    quiet_hours: float = Field(96, gt=0, le=87_600)
    waiting_hours: float = Field(24, gt=0, le=87_600)
    """How long a case may wait for its decision before an alarm."""
    max_quarantine_rate: float = Field(0.05, gt=0, lt=1)
    min_group_size: int = Field(10, ge=1)


class ScheduleSettings(Frozen):
    """Cron expressions, in the study's time zone. An empty expression disables the schedule."""

    scoring: str = "*/15 * * * *"
    monitoring: str = "0 6 * * *"
    watch_inbox: bool = True
    """Under `serve`, also score as soon as a file in the inbox has settled, unless `scoring` is empty."""


class ComputeSettings(Frozen):
    """Where slides are embedded. It changes no score."""

    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    cluster: Annotated[int, Field(ge=1, le=256, strict=True)] | Name | None = None
    """A Dask scheduler's address, or how many workers to start on this machine."""


class ReleaseSettings(Frozen):
    """The [release] table."""

    countersign: bool = False
    """A second person must sign `mode live`, `release`, `resume` and `admit`."""


class SurvivalSettings(Frozen):
    """The outcome is an event, or its absence, after a follow-up time."""

    time_unit: Literal["days", "months", "years"]
    high_risk_share: float = Field(0.5, gt=0, lt=1)


class TestingSettings(Frozen):
    """An endpoint that prioritizes cases for a confirmatory test."""

    rate: float = Field(gt=0, lt=1)
    """The share of cases that can be sent for the test."""


class EndpointSettings(Frozen):
    """One [endpoints.NAME] table."""

    intended_use: str | None = None
    eligibility: dict[Name, EligibleValues] = Field(default_factory=dict)
    """For each case column, the values of the cases that the endpoint is for."""
    spares: Annotated[str, Field(pattern=r"^[^\x00-\x1f]*\w[^\x00-\x1f]*$", max_length=60)] | None = None
    """What a rule-out makes unnecessary: "reading", or the name of a stain or test."""
    labels: Labels = Labels()
    scorer: dict[str, Any] = Field(default_factory=lambda: {"kind": "imported"})
    """Checked by the scorer that `kind` names."""
    targets: Targets = Targets()
    second_review: SecondReviewSettings | None = None
    stopping: StoppingSettings = StoppingSettings()
    survival: SurvivalSettings | None = None
    testing: TestingSettings | None = None
    biomarkers: BiomarkerSettings | None = None
    """How the scorer's biomarkers are measured. Default: the top-level [biomarkers] table."""
    policy: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The settings of each policy that has no key of its own above, by its registered name."""

    @model_validator(mode="before")
    @classmethod
    def _set_default_labels(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "labels" in values:
            return values
        if isinstance(scorer := values.get("scorer"), dict) and scorer.get("plans"):
            return values | {"labels": PCR_LABELS}
        return values | {"labels": _EVENT_LABELS} if values.get("survival") else values

    @property
    def plans(self) -> list[str]:
        """The therapy plans among which the scorer recommends; empty for other endpoints."""
        return list(plans) if isinstance(plans := self.scorer.get("plans"), dict) else []


class Settings(Frozen):
    """The complete settings of a study."""

    study: StudySettings = StudySettings()
    intake: IntakeSettings = IntakeSettings()
    monitoring: MonitoringSettings = MonitoringSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    compute: ComputeSettings = ComputeSettings()
    release: ReleaseSettings = ReleaseSettings()
    web: WebSettings = WebSettings()
    hl7: Hl7Settings | None = None
    dicom: DicomSettings | None = None
    fhir: FhirSettings = FhirSettings()
    notifications: NotificationSettings | None = None
    backup: BackupSettings = BackupSettings()
    retention: RetentionSettings = RetentionSettings()
    biomarkers: BiomarkerSettings | None = None
    endpoints: dict[EndpointName, EndpointSettings] = Field(min_length=1)
    # Omitted when empty, so that the recorded settings of a study without it do not change.
    model_card: dict[EndpointName, dict[str, CardText]] = Field(
        default_factory=dict, exclude_if=lambda texts: not texts
    )
    """For each endpoint, the authors' text for the items of its model card. No lock holds it."""

    @model_validator(mode="after")
    def _check_model_card_keys(self) -> Self:
        for endpoint, texts in self.model_card.items():
            if endpoint not in self.endpoints:
                suggestion = suggest_close_match(endpoint, list(self.endpoints))
                raise ValueError(f"model_card.{endpoint}: there is no such endpoint{suggestion}")
            for key in (key for key in texts if key not in ITEM_KEYS):
                suggestion = suggest_close_match(key, list(ITEM_KEYS)) or "; the card shows each item's key"
                raise ValueError(f"model_card.{endpoint}.{key}: unknown key{suggestion}")
        return self

    @model_validator(mode="before")
    @classmethod
    def _apply_shared_scorer(cls, values: Any) -> Any:
        """A [scorer] table at the top serves every endpoint that does not name a kind of its own."""
        if not isinstance(values, dict) or not isinstance(values.get("endpoints"), dict):
            return values
        if not isinstance(shared := values.get("scorer"), dict):
            return values
        endpoints = {
            name: endpoint | {"scorer": shared | overrides}
            if isinstance(endpoint, dict)
            and isinstance(overrides := endpoint.get("scorer", {}), dict)
            and "kind" not in overrides
            else endpoint
            for name, endpoint in values["endpoints"].items()
        }
        return {key: value for key, value in values.items() if key != "scorer"} | {"endpoints": endpoints}
