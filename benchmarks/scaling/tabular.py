"""Omics: pathway scores, discovery, the response model, and a study that scores matrices."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.discovery_cohort import simulate_cohort
from benchmarks.scaling.job import Job, build_command_job
from caselock.tabular.omics.genes import Expression
from caselock.tasks.study import Study, read_template

GENES, FEWER_GENES = 20_000, 2_000


def jobs(directory: Path, scale: int) -> Iterator[Job]:
    """Write the inputs for 50 times `scale` patients to `directory`, and yield the commands to time."""
    patients = 50 * scale
    _write_inputs(directory, patients)
    matrix, sets = f"{patients:,} x {GENES:,} genes", "--gene-sets sets.gmt"
    yield build_command_job("omics pathways", matrix, f"rna.csv {sets}")

    def name_variant(job: Job, name: str) -> Job:
        return replace(job, name=f"{job.name}, {name}")

    layers = " ".join(f"--matrix {name}={name}.csv" for name in ("rna", "methylation", "protein", "mutation"))
    job = build_command_job("omics discover", f"{matrix}, 4 layers", f"patients.csv {layers} {sets}")
    yield name_variant(job, "page")
    job = build_command_job("omics discover", matrix, "patients.csv --matrix rna=counts.csv --json")
    yield name_variant(job, "counts")

    job = build_command_job(
        "omics evaluate", f"{patients:,} x 30, 1 repeat", "table.csv --outcome pCR --repeats 1"
    )
    yield name_variant(job, "table")
    quick = "--outcome pCR --repeats 1 --beside none"
    job = build_command_job(
        "omics evaluate", f"{patients:,} x {FEWER_GENES:,}, 1 repeat", f"wide.csv {quick}"
    )
    yield name_variant(job, "wide")
    job = build_command_job(
        "omics evaluate", f"{matrix}, 1 repeat", f"patients.csv --matrix rna=rna.csv {sets} {quick}"
    )
    yield name_variant(job, "matrix")

    _prepare_study(directory, patients)
    yield build_command_job("ingest matrix", matrix, "rna.csv --layer rna", "study")
    yield name_variant(build_command_job("train", f"{matrix}, 1 repeat", "pcr", "study"), "response")
    yield name_variant(
        build_command_job("lock", f"{patients // 5:,} calibration cases", "pcr --by me", "study"), "response"
    )
    _send_new_cases(directory, patients, "first")
    yield name_variant(build_command_job("score", matrix, "", "study"), "response")
    _send_new_cases(directory, patients // 10, "second")
    yield name_variant(build_command_job("run", f"{patients // 10:,} new profiles", "", "study"), "response")
    yield name_variant(
        build_command_job("verify", f"{patients * 21 // 10:,} profiles", "", "study"), "response"
    )


def _write_matrix(path: Path, matrix: Expression) -> None:
    table = pl.DataFrame(matrix.values.T.round(4), matrix.samples, orient="row", nan_to_null=True)
    table.insert_column(0, pl.Series("gene", matrix.genes)).write_csv(path)


def _write_inputs(directory: Path, patients: int) -> None:
    cohort, small = (simulate_cohort(patients, genes, 10, 40, effect=0.8) for genes in (GENES, FEWER_GENES))
    rna, random = cohort.layers["rna"], np.random.default_rng(0)
    _write_matrix(directory / "rna.csv", rna)
    _write_matrix(directory / "counts.csv", cohort.counts)
    for layer in ("methylation", "protein", "mutation"):
        _write_matrix(directory / f"{layer}.csv", small.layers[layer])
    sets = cohort.gene_sets | {f"OTHER{n}": random.choice(rna.genes, 40 + 4 * n).tolist() for n in range(40)}
    (directory / "sets.gmt").write_text(
        "".join("\t".join([n, "", *genes]) + "\n" for n, genes in sets.items())
    )

    table = pl.DataFrame(
        {"id": rna.samples, "pCR": cohort.responded * 1, "grade": random.integers(1, 4, patients)}
    )
    table.write_csv(directory / "patients.csv")
    columns = {f"rna_G{index}": rna.values[:, index].round(4) for index in range(FEWER_GENES)}
    table.with_columns(**columns).write_csv(directory / "wide.csv")
    columns = {f"meth_G{index}": small.layers["methylation"].values[:, index] for index in range(15)}
    columns |= {f"rna_G{index}": rna.values[:, index] for index in range(14)}
    table.with_columns(**columns).write_csv(directory / "table.csv")


def _convert_to_cases(table: pl.DataFrame) -> pl.DataFrame:
    return table.select("grade", case_id="id", patient_id="id", accessioned_at=pl.lit("2026-01-05"))


def _prepare_study(directory: Path, patients: int) -> None:
    from caselock.tasks.ingest_cases import ingest_cases
    from caselock.tasks.ingestion.outcomes import ingest_outcomes

    settings = read_template("response")
    for old, new in {
        'subtype = ["er", "her2"]': "repeats = 1\nbeside = []",
        '["T", "N", "G3"]': '["grade"]',
        "hallmark.gmt": "../sets.gmt",
        "[intake]\n": "[intake]\nsettle_seconds = 0\n",
    }.items():
        settings = settings.replace(old, new)
    Study.create(directory / "study", settings)
    study, table = Study.open(directory / "study"), pl.read_csv(directory / "patients.csv")
    _convert_to_cases(table[patients // 5 :]).write_csv(directory / "training.csv")
    _convert_to_cases(table[: patients // 5]).write_csv(directory / "calibration.csv")
    ingest_cases(study, directory / "training.csv", "training")
    ingest_cases(study, directory / "calibration.csv", "calibration")
    outcomes = table.select(case_id="id", label="pCR", reported_at=pl.lit("2026-06-01"))
    outcomes.write_csv(directory / "outcomes.csv")
    ingest_outcomes(study, directory / "outcomes.csv")


def _send_new_cases(directory: Path, patients: int, batch: str) -> None:
    """The first batch is ingested here, and the second waits in the inbox."""
    from caselock.tasks.ingestion.inbox import ingest_inbox

    ids, inbox = [f"{batch}{index}" for index in range(patients)], directory / "study" / "inbox"
    rna = simulate_cohort(patients, GENES, 10, 40, effect=0.8, seed=patients + 1).layers["rna"]
    (inbox / "rna").mkdir(exist_ok=True)
    _write_matrix(inbox / "rna" / f"{batch}.csv", replace(rna, samples=ids))
    _convert_to_cases(pl.DataFrame({"id": ids, "grade": 2})).write_csv(inbox / f"{batch}.csv")
    if batch == "first":
        ingest_inbox(Study.open(directory / "study"))
