"""Therapy: evaluating a recommender and a policy, and a study that advises the tumour board."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import polars as pl

from benchmarks.scaling.job import Job, build_command_job
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.outcomes import ingest_outcomes
from caselock.tasks.study import Study
from tests.tasks.therapy.cohorts import build_settings, simulate_table


def jobs(directory: Path, scale: int) -> Iterator[Job]:
    """Yield the jobs, with the shrinkage learner. `benchmarks therapy` times TabPFN."""
    patients, new = 400 * scale, 20 * scale
    size, past, today = f"{patients:,} patients", simulate_table(patients), simulate_table(new, 1, prefix="N")
    usual = pl.when(her2_status="Positive").then(pl.lit("TP1")).otherwise(pl.lit("TP2"))
    past.with_columns(recommended=usual).write_csv(directory / "past.csv")
    today.write_csv(directory / "today.csv")
    yield build_command_job(
        "therapy evaluate", size, "past.csv --feature 'x*' --learner shrinkage --repeats 1 --report page.html"
    )
    yield build_command_job("analyze policy", size, "past.csv --adjust x1 --adjust x2 --adjust x3")

    study = Study.create(directory / "study", build_settings())
    ingest_cases(study, directory / "past.csv", "training")
    ingest_outcomes(study, directory / "past.csv")
    yield replace(build_command_job("train", size, "therapy", "study"), name="train, therapy")
    yield replace(build_command_job("lock", size, "therapy --by me", "study"), name="lock, therapy")
    ingest_cases(study, directory / "today.csv")
    yield replace(build_command_job("score", f"{new:,} new patients", "", "study"), name="score, therapy")
    ingest_outcomes(study, directory / "today.csv")
    yield build_command_job("report board", f"1 of {new:,} patients", "N1", "study")
    yield build_command_job("report policy", f"{new:,} patients", "", "study")
