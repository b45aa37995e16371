"""Simulated cases. Made in a process of their own, since a child's peak memory starts at its parent's.

python -m benchmarks.cohort cases FILE ROWS FIRST | outcomes FILE ROWS FIRST | workspace DIR
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit

from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.outcomes import ingest_outcomes
from caselock.tasks.locking.lock import lock_endpoint
from caselock.tasks.study import Study

CASE_COLUMNS = ("case_id", "patient_id", "accessioned_at", "score", "site", "scanner")


def simulate_cases(rows: int, first: int) -> pl.DataFrame:
    """Binormal scores with AUC 0.975 and prevalence 0.3. One score in 1,000 is out of range."""
    random = np.random.default_rng(first)
    label = random.random(rows) < 0.3
    score = expit(random.normal(size=rows) + 2.77 * label - 2)
    number = pl.int_range(first, first + rows, eager=True)
    when = pl.datetime(2020, 1, 1) + pl.duration(seconds=pl.lit(number) * 15)
    return pl.select(
        # Scrambled, so that no range of ids can be skipped in a look-up.
        case_id="S" + (number * 7_919_993 % 10**9).cast(pl.String).str.zfill(9),
        patient_id="P" + pl.Series(random.integers(0, 10**9, rows)).cast(pl.String),
        accessioned_at=when,
        score=pl.Series(np.where(random.random(rows) < 0.001, 1.5, score)),
        site=pl.Series(["North", "South", "East"]).gather(random.integers(0, 3, rows)),
        scanner=pl.Series(["A", "B"]).gather(random.integers(0, 2, rows)),
        endpoint=pl.lit("malignancy"),
        label=pl.Series(label).cast(pl.Int8),
        reported_at=when + pl.duration(days=3),
    )


def write_simulated_file(kind: str, path: Path, rows: int, first: int) -> Path:
    """Write `rows` simulated cases or outcomes, numbered from `first`, to `path`, and return it."""
    columns = CASE_COLUMNS if kind == "cases" else ("case_id", "endpoint", "label", "reported_at")
    simulate_cases(rows, first).select(columns).write_csv(path, datetime_format="%Y-%m-%d %H:%M:%S")
    return path


def create_locked_workspace(directory: Path) -> None:
    """Create a workspace in `directory`, locked on 2,000 simulated cases."""
    study = Study.create(directory)
    ingest_cases(study, write_simulated_file("cases", directory / "calibration.csv", 2_000, 0), "calibration")
    ingest_outcomes(study, write_simulated_file("outcomes", directory / "outcomes.csv", 2_000, 0))
    lock_endpoint(study, "malignancy", by="benchmark")


if __name__ == "__main__":
    if sys.argv[1] == "workspace":
        create_locked_workspace(Path(sys.argv[2]))
    else:
        write_simulated_file(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
