"""Evidence reports on a simulated cohort, as a table and in a workspace, and a simulated reader study."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from benchmarks.evidence_peers import simulate_table
from benchmarks.scaling.job import Job, build_command_job, build_server_job
from caselock.stats.readers import Panel, Task, simulate_readers
from caselock.tasks.decide import score
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.outcomes import ingest_outcomes
from caselock.tasks.ingestion.source import Source
from caselock.tasks.locking.lock import lock_endpoint
from caselock.tasks.readers.studies import ingest_reads
from caselock.tasks.study import Study

_SETTINGS = """
[intake]
subgroups = ["age", "stage"]
[endpoints.malignancy]
targets = { npv = 0.9 }
second_review = {}
[endpoints.relapse.survival]
time_unit = "days"
"""
_OPTIONS = {
    "validation": "",
    "subgroups": "--subgroup stage",
    "concordance": "",
    "prioritization": "--clinical age --clinical stage",
    "association": "--adjust age --adjust stage --correlate age",
    "survival": "--adjust age --adjust stage",
}


def jobs(directory: Path, scale: int) -> Iterator[Job]:
    """Yield the evidence and reader jobs on 2,000 times `scale` cases, with files in `directory`."""
    cases = 2_000 * scale
    size = f"{cases:,} cases"
    simulate_table(str(directory / "cases.csv"), cases)
    table = pl.read_csv(directory / "cases.csv").with_columns(case_id="c" + pl.row_index().cast(pl.String))
    table.write_csv(directory / "cases.csv")
    for kind, options in (_OPTIONS | {"compare": "--model score --model rival"}).items():
        yield build_command_job(f"analyze {kind}", size, f"cases.csv {options}")

    study = _create_workspace(directory, table)
    for kind, options in (_OPTIONS | {"compare": "", "model-card": ""}).items():
        endpoint = "relapse" if kind == "survival" else "malignancy"
        yield build_command_job(f"report {kind}", size, f"{options} --endpoint {endpoint}", "study")
    code = "from caselock.flows.evidence import evidence; evidence('study')"
    yield build_server_job("flow evidence", size, code, "study")
    yield from _iterate_reader_jobs(study, directory, 200 * scale)


def _create_workspace(directory: Path, table: pl.DataFrame) -> Study:
    """Half the cases calibrate, and half are external. Malignancy has two locks, to compare."""
    study = Study.create(directory / "study", _SETTINGS)
    table = table.with_columns(
        patient_id="case_id", accessioned_at=pl.lit("2020-01-01"), reported_at=pl.lit("2026-01-01")
    )
    table.gather_every(2).write_csv(file := directory / "rows.csv")
    ingest_cases(study, file, "calibration")
    table.gather_every(2, offset=1).write_csv(file)
    ingest_cases(study, file, "external")
    table.drop("time").with_columns(endpoint=pl.lit("malignancy"), label="truth").write_csv(file)
    ingest_outcomes(study, file)
    table.with_columns(endpoint=pl.lit("relapse"), label="event").write_csv(file)
    ingest_outcomes(study, file)
    for endpoint in ("malignancy", "malignancy", "relapse"):
        lock_endpoint(study, endpoint, by="benchmark")
    score(study)
    return study


def _iterate_reader_jobs(study: Study, directory: Path, case_count: int) -> Iterator[Job]:
    size, design = f"{20 * case_count:,} reads", f"--readers 10 --cases {case_count}"
    simulate_readers(Panel(readers=10, tasks=(Task(cases=case_count),))).write_csv(directory / "reads.csv")
    yield build_command_job("readers simulate", size, f"simulated.csv --preset panel {design}")
    yield build_command_job("readers plan", size, f"cases.csv {design} --seed 0")
    yield build_command_job("readers size", f"1,000 studies of {size}", design)
    yield build_command_job("analyze readers", size, "reads.csv")
    yield build_command_job("analyze agreement", size, "reads.csv")
    yield build_command_job("ingest reads", size, "reads.csv --name new", "study")
    ingest_reads(study, Source(directory / "reads.csv"), "stored")
    yield build_command_job("report readers", size, "--name stored", "study")
    yield build_command_job("export reads", size, "exported.csv --name stored", "study")
    simulation = f"endpoint='malignancy', settings={{'readers': 10, 'cases': {case_count}}}"
    for name, arguments in (("reader_study", "'../reads.csv'"), ("reader_simulation", simulation)):
        code = f"from caselock.flows.readers import {name}; {name}('study', {arguments})"
        yield build_server_job(f"flow {name}", size, code, "study")
