"""The reports that can be requested in a form, with their options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

from caselock.errors import CaselockError
from caselock.policies.base import EndpointPolicy
from caselock.schemas.accounts import Role
from caselock.schemas.report_jobs import ReportRequest
from caselock.tasks.evidence.kinds import KIND_NAMES, load_kind
from caselock.tasks.monitoring.snapshot import parse_time
from caselock.tasks.study import Study

REPORT_ROLES = (Role.CLINICAL_LEAD, Role.DATA_SCIENTIST, Role.AUDITOR)


@dataclass(frozen=True)
class Option:
    """The `label` and `hint` of an evidence report's option, and the `kind` of its value."""

    label: str
    hint: str = ""
    kind: Literal["list", "value", "flag"] = "list"


@dataclass(frozen=True)
class ReportType:
    """One report.

    Attributes:
        title: Its name for people.
        summary: What it answers.
        options: Its keys of `OPTIONS`.
        period: What the period selects; None if the report has none.
        applies_to: Whether it can describe an endpoint with a policy.
        roles: Who may run and read it.
    """

    title: str
    summary: str
    options: tuple[str, ...] = ()
    period: str | None = "Cases accessioned in this period. The calibration cohort is always complete."
    applies_to: Callable[[EndpointPolicy], bool] = lambda _: True
    roles: tuple[Role, ...] = REPORT_ROLES


def _has_classes(policy: EndpointPolicy) -> bool:
    return not policy.has_censoring


OPTIONS = {
    "cohort": Option("Cohorts", "Among calibration, external, prospective and replay."),
    "subgroup": Option(
        "Subgroups", "A column compares each value with the rest; COLUMN=VALUE only that one."
    ),
    "deferred": Option("Deferrals", "The COLUMN or COLUMN=VALUE that marks them.", "value"),
    "threshold": Option("Threshold", "The lowest score that the model calls positive.", "value"),
    "clinical": Option("Clinical variables"),
    "correlate": Option("Measurements to correlate"),
    "adjust": Option("Adjust for", "The covariates."),
    "categorical": Option("Categorical variables", "Those whose numbers are categories."),
    "reference": Option("Reference levels", "COLUMN=LEVEL. Default: the commonest level."),
    "per": Option("Units", "COLUMN=NUMBER: age=10 gives the ratio for 10 years."),
    "interaction": Option("Interactions", "COLUMN:MODIFIER."),
    "entry": Option("Delayed entry", "The column of the times at which observation began.", "value"),
    "horizon": Option("Horizon", "The time that the report leads with.", "value"),
    "variable": Option("Variables", "Default: the outcome, the subgroups and the model's inputs."),
    "rate": Option("Testing rates", "Fractions of the patients. Default: 0.1 to 0.9."),
    "model": Option("Models", "Case columns, lock ids, candidate, current, previous or shadow."),
    "group": Option("Group the curves by"),
    "strata": Option("Strata", "Patients are compared only within one value of this column.", "value"),
    "at": Option("Times to tabulate"),
    "by": Option(
        "Groups by", "Their column. Default: the cohort, or for standard plans HER2 status.", "value"
    ),
    "randomised": Option("Plans were assigned at random", kind="flag"),
    "visual": Option("Pathologists' TIL scores", "Their columns. Default: vtils."),
    "bootstraps": Option("Resamples", "Empty for the default.", "value"),
    "seed": Option("Seed", "Default: 0.", "value"),
}
_VARIABLES = ("adjust", "categorical", "cohort")
_FORMULA = (*_VARIABLES, "reference", "per", "interaction", "strata")
REPORT_TYPES = {
    "audit": ReportType(
        "Audit",
        "Verifies the record, recomputes every decision of a period, and lists each change and deviation.",
        period="What was recorded in this period.",
    ),
    "monitoring": ReportType(
        "Monitoring", "The safety verdict, missed positives, performance and drift.", period=None
    ),
    "changes": ReportType(
        "Changes", "Which amendments, late outcomes and new cases changed the figures.", period=None
    ),
    "readers": ReportType(
        "Reader study",
        "Accuracy, reading time and reliance in a stored reader study.",
        period=None,
        roles=(Role.CLINICAL_LEAD, Role.DATA_SCIENTIST),
    ),
    "validation": ReportType(
        "Validation",
        "AUC, calibration and the locked thresholds, by cohort and site.",
        ("cohort", "bootstraps", "seed"),
        applies_to=_has_classes,
    ),
    "model-card": ReportType(
        "Model card", "A lock's data, intended use, performance and limits.", period=None
    ),
    "characteristics": ReportType(
        "Characteristics",
        "The table of patient characteristics, by cohort or another group.",
        ("variable", "categorical", "by", "cohort"),
    ),
    "subgroups": ReportType(
        "Subgroups",
        "Difficult subgroups against the rest, and deferred cases.",
        ("subgroup", "deferred", "cohort"),
        applies_to=_has_classes,
    ),
    "compare": ReportType("Comparison", "Models, or locks, on the same cases.", ("model", "cohort")),
    "concordance": ReportType(
        "Concordance",
        "Biopsy against surgery, and the model against the pathologist.",
        ("threshold", "cohort"),
        applies_to=_has_classes,
    ),
    "prioritization": ReportType(
        "Prioritization",
        "Whom to test first: clinical, model and combined rankings.",
        ("clinical", "categorical", "rate", "cohort", "seed"),
        applies_to=_has_classes,
    ),
    "association": ReportType(
        "Association",
        "Correlations of the score, and what it adds to a logistic model.",
        ("correlate", *_FORMULA, "seed"),
        applies_to=_has_classes,
    ),
    "biomarkers": ReportType(
        "Biomarkers",
        "H&E biomarkers against response, by subtype and centre.",
        ("visual", *_VARIABLES),
        applies_to=_has_classes,
    ),
    "survival": ReportType(
        "Survival",
        "C-index, Kaplan-Meier curves and Cox regression.",
        (*_FORMULA, "group", "entry", "horizon", "at", "bootstraps", "seed"),
        applies_to=lambda policy: policy.has_censoring,
    ),
    "policy": ReportType(
        "Therapy policy",
        "Therapy recommendations against observed care.",
        (*_VARIABLES, "by", "randomised", "seed"),
        applies_to=lambda policy: policy.gives_advice,
    ),
}
# A newly added analysis is offered with its default options.
REPORT_TYPES |= {name: ReportType(name.capitalize(), "") for name in KIND_NAMES if name not in REPORT_TYPES}


def list_endpoints(study: Study, kind: str) -> list[str]:
    """Return the endpoints of `study` that the report `kind` can describe."""
    return [name for name, policy in study.policies.items() if REPORT_TYPES[kind].applies_to(policy)]


def parse_request(study: Study, kind: str, fields: Mapping[str, str]) -> ReportRequest:
    """Return the request for the report `kind` that the text `fields` of a form describe.

    Args:
        study: The study, in whose time zone the days and times are.
        kind: A key of `REPORT_TYPES`.
        fields: `first_day` and `last_day`, which are both included, `since`, `as_of`, `endpoint`, `lock`,
            `name`, and the report's options. Lists are separated by commas.

    Raises:
        CaselockError: A value is invalid, or the period ends before it starts.
    """
    report_type = REPORT_TYPES[kind]
    texts = {name: text.strip() for name, text in fields.items() if text.strip()}
    start = end = None
    if report_type.period:
        start, end = _parse_day(study, texts.get("first_day"), 0), _parse_day(study, texts.get("last_day"), 1)
        if start and end and start >= end:
            raise CaselockError("The period ends before it starts.\nCheck the two dates.")
    elif kind == "changes" and not (start := parse_time(study, texts.get("since"))):
        raise CaselockError("There is nothing to compare with.\nEnter the earlier time.")
    options = {
        name: [part.strip() for part in texts[name].split(",") if part.strip()]
        if OPTIONS[name].kind == "list"
        else texts[name]
        for name in report_type.options
        if name in texts
    }
    if kind in KIND_NAMES:
        load_kind(kind).options.from_user(options, "")
    return ReportRequest(
        kind=kind,
        start=start,
        end=end,
        as_of=parse_time(study, texts.get("as_of")),
        endpoint=texts.get("endpoint") if kind in KIND_NAMES else None,
        lock=texts.get("lock") if kind in KIND_NAMES else None,
        name=texts.get("name") if kind == "readers" else None,
        options=options,
    )


def format_request(study: Study, request: ReportRequest) -> dict[str, str]:
    """Return the fields from which `parse_request` gives `request`."""
    zone = ZoneInfo(study.settings.study.time_zone)
    times = {
        "first_day": (request.start, "%Y-%m-%d"),
        "last_day": (request.end and request.end - timedelta(minutes=1), "%Y-%m-%d"),
        "since": (request.start, "%Y-%m-%dT%H:%M"),
        "as_of": (request.as_of, "%Y-%m-%dT%H:%M"),
    }
    return {
        **{name: value.astimezone(zone).strftime(form) for name, (value, form) in times.items() if value},
        **request.model_dump(include={"endpoint", "lock", "name"}, exclude_none=True),
        **{
            name: value if isinstance(value, str) else ", ".join(value)
            for name, value in request.options.items()
        },
    }


def _parse_day(study: Study, text: str | None, offset_days: int) -> datetime | None:
    """Return the start of the day that is `offset_days` after the date `text`."""
    if text is None:
        return None
    try:
        day = date.fromisoformat(text)
    except ValueError:
        day = date.min
    if not 1900 <= day.year < 2100:
        raise CaselockError(f'"{text[:40]}" is not a date from 1900 to 2099.\nWrite it like 2027-01-31.')
    return datetime.combine(day + timedelta(offset_days), time(), ZoneInfo(study.settings.study.time_zone))
