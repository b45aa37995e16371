"""The methods of `caselock.Study`, in a process that stays loaded."""

import itertools
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import caselock
from benchmarks.interfaces.workload import Job, Workload, build_job

_SIGNATURE: dict[str, Any] = {"by": "benchmark", "reason": "timing"}


def iterate_jobs(workload: Workload) -> Iterator[Job]:
    """Yield a job for each method that a live study of imported scores can use."""
    study, since = caselock.Study.open(workload.root), datetime.now(UTC) - timedelta(30)

    def take_id(column: str) -> str:
        return workload.take_open_case()[column]

    def ingest_batch() -> None:
        study.ingest_cases(workload.create_cases())

    case_id, patient_id = partial(take_id, "case_id"), partial(take_id, "patient_id")
    yield build_job("Study.ingest_cases", study.ingest_cases, lambda: workload.create_cases().to_pandas())
    yield build_job("Study.score", lambda _: study.score(), ingest_batch)
    yield build_job("Study.ingest_outcomes", study.ingest_outcomes, workload.create_outcomes)
    yield build_job("Study.get_status", lambda _: study.get_status(check=False), ingest_batch)
    yield build_job("Study.report_monitoring", lambda _: study.report_monitoring(), ingest_batch)
    yield build_job("Study.report_audit", partial(study.report_audit, check=False))
    for name in ("report_changes", "export_changes"):
        yield build_job(f"Study.{name}", partial(getattr(study, name), since))
    for name in (
        *("report_validation", "report_model_card", "report_characteristics", "verify"),
        *("export_decisions", "export_cases", "export_quarantine", "export_unmatched", "export_waiting"),
        "export_log",
    ):
        yield build_job(f"Study.{name}", getattr(study, name))
    yield build_job("Study.get_history", study.get_history, case_id)
    yield build_job("Study.backup", study.backup, partial(workload.create_path, ".zip"))
    yield build_job("Study.cancel_case", partial(study.cancel_case, **_SIGNATURE), case_id)
    yield build_job(
        "Study.merge_patients", partial(study.merge_patients, **_SIGNATURE), patient_id, patient_id
    )
    yield build_job("Study.withdraw", partial(study.withdraw, **_SIGNATURE), patient_id)
    yield build_job("Study.erase", partial(study.erase, **_SIGNATURE), patient_id)
    sites = itertools.cycle(["North", "South"])  # one for each of a job's two runs
    for name, options in (("suspend", _SIGNATURE), ("resume", _SIGNATURE | {"override": True})):
        method = partial(getattr(study, name), "malignancy", **options)
        yield build_job(f"Study.{name}", lambda site, method=method: method(site=site), sites.__next__)
