"""Simulated cohorts as the tables that users have."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from benchmarks.therapy_simulation import PLANS, Scenario, simulate_cohort
from caselock.tasks.study import read_template

FEATURES = ["x1", "x2", "x3"]


def simulate_table(
    patients: int, seed: int = 0, scenario: Scenario = "interaction", prefix: str = "P"
) -> pl.DataFrame:
    """Return a simulated cohort with the columns of a user's file. IDs start with `prefix`."""
    cohort = simulate_cohort(patients, scenario, seed, features=5).cohort
    ids = [f"{prefix}{index}" for index in range(patients)]
    return pl.DataFrame(
        {
            "case_id": ids,
            "patient_id": ids,
            "her2_status": np.where(cohort.features[:, 0], "Positive", "Negative"),
            **{name: cohort.features[:, index].round(4) for index, name in enumerate(FEATURES, 1)},
            "received": np.array(PLANS)[cohort.received],
            "response": cohort.outcomes["pcr"].astype(int),
            "rcb": np.ceil(cohort.outcomes["rcb"] * 1e4) / 1e4,
        }
    )


def build_settings(learner: str = "shrinkage", extra_lines: str = "") -> str:
    """Return the therapy template, edited for the columns of `simulate_table`."""
    text = read_template("therapy")
    start, end = text.index("features = ["), text.index("min_similar")
    text = f"{text[:start]}features = {FEATURES}\nrefits = 10\nrepeats = 1\n{extra_lines}\n{text[end:]}"
    text = text.replace('learner = "tabpfn"', f'learner = "{learner}"').replace("# undated", "undated")
    return text.replace('# label = "resp.pCR"', 'label = "response"')


def write_table(frame: pl.DataFrame, path: Path) -> Path:
    """Write `frame` to `path` as CSV, and return `path`."""
    frame.write_csv(path)
    return path


@pytest.fixture(autouse=True)
def single_cross_fit(monkeypatch):
    """In a module that imports this, cross-fit on one split. More only reduce the dependence on the seed."""
    monkeypatch.setattr("caselock.stats.policy.analysis.MAX_CROSS_FITS", 1)
