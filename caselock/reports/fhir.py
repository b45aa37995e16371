"""Decisions as the resources of a FHIR R4 bundle."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, BinaryIO
from uuid import NAMESPACE_URL, uuid4, uuid5

import polars as pl

from caselock.reports.names import ZONES
from caselock.schemas.fhir import CODE_SYSTEM_PREFIX
from caselock.schemas.lock import StoredLock
from caselock.schemas.settings import Settings

type Element = dict[str, Any]

_TERMINOLOGY = "http://terminology.hl7.org/CodeSystem/"
# Relative references need a base. This reserved domain never resolves, because no server holds the resources.
_BASE_URL = "https://caselock.invalid/fhir"
_RELEASE_NOTES = {
    "released": None,
    "closed": "The case has an outcome. This is the record of its decision, and needs no action.",
    "not-released": "This decision is not released. Do not act on it.",
}
_encode_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode


class _CleanElement(dict[str, Any]):
    """An element that many resources share. `_remove_empty` has nothing to do in it, and skips it."""


def write_bundle(
    file: BinaryIO, decisions: pl.DataFrame, locks: Mapping[str, StoredLock], settings: Settings
) -> None:
    """Write a bundle of the type "collection" to `file`, one entry at a time.

    Args:
        file: Receives UTF-8 JSON.
        decisions: One row for each case and endpoint, with `case_id`, `patient_id`, `endpoint`, `cohort`,
            `accessioned_at`, `decided_at`, `lock_id`, `zone`, `second_review` and `release`, and where they
            may be shown `score`, `reason`, `spares`, `risk_group`, `prioritized` and `recommended`.
        locks: The locks by id.
        settings: Gives the identifier systems, the study's name and its data note.
    """
    builder = _ResourceBuilder(settings, locks)
    bundle = {
        "resourceType": "Bundle",
        "id": str(uuid4()),
        "meta": _build_meta(settings.study.data_note),
        "type": "collection",
        "timestamp": _format_instant(datetime.now(UTC)),
    }
    file.write(_encode_element(bundle).removesuffix(b"}"))
    separator = b', "entry": [\n'  # FHIR forbids an empty array
    for decision in decisions.iter_rows(named=True):
        for resource in builder.build_resources(decision):
            entry = {
                "fullUrl": f"{_BASE_URL}/{_build_reference(resource)['reference']}",
                "resource": resource,
            }
            file.write(separator + _encode_element(entry))
            separator = b",\n"
    file.write(b"\n]}\n" if decisions.height else b"}\n")


class _ResourceBuilder:
    """Builds each resource once. Its id derives from what it stands for, so every export has the same."""

    def __init__(self, settings: Settings, locks: Mapping[str, StoredLock]) -> None:
        self._settings, self._locks = settings, locks
        self._written_ids: set[str] = set()
        self._devices = {lock_id: self._start_resource("Device", lock_id) for lock_id in locks}

    def build_resources(self, decision: Mapping[str, Any]) -> Iterator[Element]:
        """Yield the resources of `decision`, after those that it is the first to refer to."""
        fhir, stored = self._settings.fhir, self._locks[decision["lock_id"]]
        accession = _build_identifier("ACSN", fhir.case_system, decision["case_id"])
        patient = self._start_resource("Patient", decision["patient_id"])
        patient["identifier"] = [_build_identifier("MR", fhir.patient_system, decision["patient_id"])]
        specimen: Element = self._start_resource("Specimen", decision["case_id"]) | {
            "accessionIdentifier": accession,
            "subject": _build_reference(patient),
            "receivedTime": _format_instant(decision["accessioned_at"]),
        }
        device = self._devices[stored.lock_id]
        for resource in (device, patient, specimen):
            if resource["id"] not in self._written_ids:
                self._written_ids.add(resource["id"])
                yield resource | _describe_lock(stored) if resource is device else resource

        tags = ("release", decision["release"]), ("cohort", decision["cohort"])
        observation, report, provenance = (
            self._start_resource(name, decision["case_id"], decision["endpoint"], tags=tags)
            for name in ("Observation", "DiagnosticReport", "Provenance")
        )
        decided_at, zone = _format_instant(decision["decided_at"]), decision["zone"]
        result = {
            "status": "preliminary" if decision["release"] == "not-released" else "final",
            "code": _build_concept("decision", decision["endpoint"], f"Decision for {decision['endpoint']}"),
            "subject": _build_reference(patient),
            "effectiveDateTime": decided_at,
            "issued": decided_at,
        }
        value = _build_concept("zone", zone, ZONES[zone])
        notes = [_RELEASE_NOTES[decision["release"]], self._settings.study.data_note]
        yield (observation | result) | {
            "category": [_build_standard_concept("observation-category", "laboratory")],
            "valueCodeableConcept": value,
            "note": [{"text": note} for note in notes if note],
            "specimen": _build_reference(specimen),
            "device": _build_reference(device),
            "component": list(_build_components(decision)),
        }
        yield (report | result) | {
            "identifier": [accession],
            "category": [_build_standard_concept("v2-0074", "SP")],
            "specimen": [_build_reference(specimen)],
            "result": [_build_reference(observation)],
            "conclusion": " ".join(filter(None, [_describe_zone(decision), *notes])),
            "conclusionCode": [value],
        }
        author = _build_standard_concept("provenance-participant-type", "author")
        yield provenance | {
            "target": [_build_reference(observation), _build_reference(report)],
            "occurredDateTime": decided_at,
            "recorded": decided_at,
            "policy": [f"{CODE_SYSTEM_PREFIX}lock:{stored.lock_id}"],
            "agent": [{"type": author, "who": _build_reference(device)}],
            "entity": [{"role": "source", "what": _build_reference(specimen)}],
        }

    def _start_resource(
        self, resource_type: str, *keys: str, tags: Sequence[tuple[str, str]] = ()
    ) -> Element:
        study = self._settings.study
        name = json.dumps([study.name, resource_type, *map(str.upper, keys)])
        resource_id = str(uuid5(NAMESPACE_URL, CODE_SYSTEM_PREFIX + name))
        return {"resourceType": resource_type, "id": resource_id, "meta": _build_meta(study.data_note, *tags)}


def _describe_lock(stored: StoredLock) -> Element:
    lock = stored.lock
    zones = {"rule-out": lock.thresholds.rule_out, "rule-in": lock.thresholds.rule_in}
    versions = {"caselock": lock.software.get("caselock"), "model": lock.model.digest if lock.model else None}
    return {
        "identifier": [{"system": f"{CODE_SYSTEM_PREFIX}lock", "value": stored.lock_id}],
        "deviceName": [
            {"name": f"{lock.endpoint}, lock {stored.lock_id[:12]}", "type": "user-friendly-name"}
        ],
        "type": _build_concept("device", "lock", "A model locked with its thresholds"),
        "manufactureDate": _format_instant(lock.locked_at),
        "version": [{"type": {"text": name}, "value": value} for name, value in versions.items() if value],
        "property": [
            {
                "type": _build_concept("device", f"{name}-threshold"),
                "valueQuantity": [{"value": zone.threshold}],
            }
            for name, zone in zones.items()
            if zone
        ],
        "note": [{"text": lock.settings.intended_use}],
    }


def _describe_zone(decision: Mapping[str, Any]) -> str:
    spared = f" It spares: {decision['spares']}." if decision["spares"] else ""
    second_review = " A second review is requested." * decision["second_review"]
    return f"{ZONES[decision['zone']]} for {decision['endpoint']}.{spared}{second_review}"


def _build_components(decision: Mapping[str, Any]) -> Iterator[Element]:
    for name in ("score", "second_review", "spares", "risk_group", "prioritized", "recommended", "reason"):
        code = _build_concept("component", name)
        match decision[name]:
            case bool() as flag:
                yield {"code": code, "valueBoolean": flag}
            case float() as number:
                yield {"code": code, "valueQuantity": {"value": number}}
            case str() as text if text.strip():
                yield {"code": code, "valueString": text}


def _build_identifier(type_code: str, system: str | None, value: str) -> Element:
    return {"type": _build_standard_concept("v2-0203", type_code), "system": system, "value": value}


def _build_coding(system: str, code: str, display: str | None = None) -> Element:
    return {"system": CODE_SYSTEM_PREFIX + system, "code": code, "display": display}


@lru_cache(maxsize=256)
def _build_concept(system: str, code: str, text: str | None = None) -> Element:
    return _CleanElement(_remove_empty({"coding": [_build_coding(system, code)], "text": text}))


@lru_cache(maxsize=256)
def _build_standard_concept(system: str, code: str) -> Element:
    return _CleanElement({"coding": [{"system": _TERMINOLOGY + system, "code": code}]})


@lru_cache(maxsize=256)
def _build_meta(data_note: str | None, *tags: tuple[str, str]) -> Element | None:
    """Each of `tags` is a system and a code."""
    codings = [_build_coding(*tag) for tag in tags]
    codings += [_build_coding("data", "data-note", data_note)] if data_note else []
    return _CleanElement(_remove_empty({"tag": codings})) if codings else None


def _build_reference(resource: Element) -> Element:
    return {"reference": f"{resource['resourceType']}/{resource['id']}"}


def _format_instant(time: datetime | None) -> str | None:
    return time.astimezone(UTC).isoformat(timespec="milliseconds") if time else None


def _encode_element(element: Element) -> bytes:
    return _encode_json(_remove_empty(element)).encode()


def _remove_empty(value: Any) -> Any:
    """FHIR's JSON has no null, no empty object, array or string, and no control character."""
    kind = type(value)
    if kind is str:
        return (value if value.isprintable() else re.sub(r"[\x00-\x1f]", " ", value)).strip() or None
    if kind is dict:
        return {k: cleaned for k, v in value.items() if (cleaned := _remove_empty(v)) is not None} or None
    if kind is list:
        return [cleaned for item in value if (cleaned := _remove_empty(item)) is not None] or None
    return value
