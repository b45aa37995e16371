"""Scoring one new patient with full-size TabPFN v2 (random weights), against the package's default calls."""

import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import polars as pl

from benchmarks.therapy_defaults import fit_default_model, predict_plans
from benchmarks.therapy_simulation import PLANS, simulate_cohort
from benchmarks.timing import CASELOCK, Row, Run, build_row, run_module, run_process
from caselock.schemas.therapy import Method
from caselock.stats.arrays import Floats
from caselock.stats.policy.comparisons import compute_sample_size
from caselock.tabular.therapy import Recommender
from caselock.tabular.therapy.counterfactuals import Runtime
from caselock.tabular.therapy.evaluation import cross_validate
from caselock.tasks.locking.train import train_model
from caselock.tasks.study import Study, read_template
from tests.tiny_tabpfn import FULL_SIZE, write_checkpoint

PATIENTS, FEATURES = 147, 60  # as in TransNEO
_ROUNDING = 1e-4
_HALF_PRECISION = 0.05  # the package's default on some processors


def _time_calls(work: Callable[[], Any], repeats: int) -> tuple[list[Run], Any]:
    runs = []
    for _ in range(repeats):
        start, result = time.perf_counter(), work()
        runs.append(
            Run(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        )
    return runs, result


def _check_agreement(actual: Floats, expected: Floats, tolerance: float) -> None:
    if not (difference := np.abs(actual - expected).max()) < tolerance:
        raise RuntimeError(f"The predictions differ by {difference}: {actual} against {expected}")


def therapy(scratch: Path, rows: int) -> Iterator[Row]:
    """Time one patient's predictions, with both models fitted beforehand."""
    weights = write_checkpoint(scratch, "regressor", FULL_SIZE)
    import torch

    population = simulate_cohort(PATIENTS + 1, "interaction", 0, FEATURES).cohort
    cohort, patient = population[np.arange(PATIENTS)], population[np.array([PATIENTS])]
    training_arrays, new = (cohort.features, cohort.received, cohort.outcomes["rcb"]), patient.features
    recommender, default = (
        Recommender(cohort, Method(weights=str(weights))),
        fit_default_model(weights, *training_arrays),
    )
    predictions, predicted = _time_calls(lambda: recommender.predict(new), 7)
    advice, _ = _time_calls(lambda: recommender.choose_plans(new, patient.allowed), 5)
    one_call, expected = _time_calls(lambda: predict_plans(default, new, batched=True), 2)
    by_plan, _ = _time_calls(lambda: predict_plans(default, new, batched=False), 1)
    if default.use_autocast_:
        expected = predict_plans(
            fit_default_model(weights, *training_arrays, inference_precision=torch.float32), new, True
        )
    _check_agreement(predicted, expected, _ROUNDING)
    yield build_row("four plans, against one call", predictions, one_call)
    yield build_row("four plans, against a call for each", predictions, by_plan)
    yield build_row("with 20 refits, against a call for each", advice, by_plan)


def therapy_study(scratch: Path, rows: int) -> Iterator[Row]:
    """Time scoring in new processes. The baseline script gives no interval and stores no record."""
    weights, workspace_directory = write_checkpoint(scratch, "regressor", FULL_SIZE), scratch / "study"
    cohort = simulate_cohort(PATIENTS + 3, "interaction", 0, FEATURES).cohort
    ids = [f"P{index}" for index in range(len(cohort))]
    table = pl.DataFrame(cohort.features, list(cohort.feature_names), orient="row").with_columns(
        pl.col("her2_status").cast(pl.Int8),
        case_id=pl.Series(ids),
        patient_id=pl.Series(ids),
        received=pl.Series(np.array(PLANS)[cohort.received]),
        label=cohort.outcomes["pcr"],
        rcb=cohort.outcomes["rcb"],
    )
    text = read_template("therapy").replace("# undated", "undated")
    start, end = text.index("features = ["), text.index("min_similar")
    Study.create(
        workspace_directory,
        f"{text[:start]}features = {list(cohort.feature_names[1:])}\nweights = '{weights}'\n"
        f"repeats = 1\n{text[end:]}",
    )
    parts = {"training": table[:PATIENTS], "first": table[-3], "second": table[-2], "third": table[-1]}
    for name, part in parts.items():
        part.write_csv(scratch / f"{name}.csv")
    command = (CASELOCK, "-w", workspace_directory)
    run_process(*command, "ingest", "cases", scratch / "training.csv", "--cohort", "training")
    run_process(*command, "ingest", "outcomes", scratch / "training.csv")
    # Training is not timed, so its cross-validation may use a quick learner.
    quick = Method(learner="shrinkage")
    with patch(
        "caselock.scorers.therapy.cross_validate_recommendations",
        lambda patients, *_: cross_validate(patients, quick, Runtime()),
    ):
        train_model(Study.open(workspace_directory), "therapy")
    run_process(*command, "lock", "therapy", "--by", "benchmark")
    run_process(*command, "ingest", "cases", scratch / "first.csv")

    scored = run_process(*command, "score")
    script = run_module("therapy_defaults", weights, scratch / "training.csv", scratch / "first.csv")
    advice = run_process(*command, "report", "board", ids[PATIENTS], "--json").json["advice"]["plans"]
    _check_agreement(
        np.array([plan["predicted"]["estimate"] for plan in advice]), np.array(script.json), _HALF_PRECISION
    )
    yield build_row("a lock's first score, against a script", [scored], [script])
    run_process(*command, "ingest", "cases", scratch / "second.csv")
    yield build_row("a later score, against a script", [run_process(*command, "score")], [script])
    (scratch / "third.csv").rename(workspace_directory / "inbox" / "third.csv")
    time.sleep(Study.open(workspace_directory).settings.intake.settle_seconds)
    yield build_row("caselock run, against a script", [run_process(*command, "run")], [script])


def therapy_sizes(scratch: Path, rows: int) -> Iterator[Row]:
    """Time the number of patients for a comparison, at 50 frequencies of the rarer plan."""
    from statsmodels.stats.power import NormalIndPower

    fractions = np.linspace(0.05, 0.5, 50)
    ours, sizes = _time_calls(
        lambda: np.array([compute_sample_size(f[None], 1 - f[None], 1, 0.5) for f in fractions]), 5
    )
    baseline, expected = _time_calls(
        lambda: np.array(
            [NormalIndPower().solve_power(0.5, None, 0.05, 0.8, (1 - f) / f) / f for f in fractions]
        ),
        3,
    )
    _check_agreement(sizes, expected, 0.01)
    yield build_row("against statsmodels", ours, baseline)
