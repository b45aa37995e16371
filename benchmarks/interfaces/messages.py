"""HL7 messages on a connection and in a file, and FHIR bundles."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import caselock
from benchmarks.hl7 import TIMEOUT_S, format_score_message, send_scores, start_listener, wait_for_decisions
from benchmarks.interfaces.workload import Job, Workload, build_job


def iterate_jobs(workload: Workload) -> Iterator[Job]:
    """Yield a job for each way in which the laboratory system sends or gets cases."""
    study = caselock.Study.open(workload.root)

    def create_ids() -> list[str]:
        return workload.create_cases()["case_id"].to_list()

    def write_messages() -> Path:
        (path := workload.create_path(".hl7")).write_text("".join(map(format_score_message, create_ids())))
        return path

    def write_bundle() -> Path:
        resources = (_build_resources(case) for case in workload.create_cases().iter_rows(named=True))
        entries = [{"resource": resource} for group in resources for resource in group]
        bundle = {"resourceType": "Bundle", "type": "collection", "entry": entries}
        (path := workload.create_path(".json")).write_text(json.dumps(bundle))
        return path

    with start_listener(workload.root, []) as (port, results):
        send_scores(port, first_ids := create_ids()[:1])
        while results.get(timeout=TIMEOUT_S) not in first_ids:  # the listed cases' results are sent first
            pass
        decide_cases = partial(wait_for_decisions, port, results)
        yield build_job("HL7: from one score to its decision", decide_cases, lambda: create_ids()[:1])
        yield build_job("HL7: from a batch of scores to its decisions", decide_cases, create_ids)
    yield build_job("HL7: ingest a file", study.ingest_hl7, write_messages)
    yield build_job("FHIR: ingest a bundle", study.ingest_fhir, write_bundle)
    export_month = partial(study.export_fhir, start=datetime.now(UTC) - timedelta(30))
    yield build_job("FHIR: export a month", export_month, partial(workload.create_path, ".json"))


def _build_resources(case: dict[str, object]) -> list[dict[str, object]]:
    case_id = case["case_id"]
    return [
        {"resourceType": "Patient", "id": case_id, "identifier": [{"value": case["patient_id"]}]},
        {
            "resourceType": "Specimen",
            "id": case_id,
            "accessionIdentifier": {"value": case_id},
            "subject": {"reference": f"Patient/{case_id}"},
            "receivedTime": case["accessioned_at"],
        },
        {
            "resourceType": "Observation",
            "status": "final",
            "code": {"coding": [{"code": "score"}]},
            "specimen": {"reference": f"Specimen/{case_id}"},
            "valueQuantity": {"value": case["score"]},
        },
    ]
