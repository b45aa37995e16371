"""Reader studies: the kappa bootstrap, the power simulation, and whole analyses."""

import resource
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.timing import (
    CASELOCK,
    Row,
    Run,
    build_row,
    compare_runs,
    exclude_startup_time,
    require_agreement,
    run_module,
    run_process,
)

RESAMPLES, STUDIES = 5_000, 1_000


def readers(work_directory: Path, rows: int) -> Iterator[Row]:
    """Yield the reader-study benchmarks. The large study has `rows` / 10 reads."""
    for name, size in (
        ("3,824", []),
        (f"{rows // 10:,}", ["--preset", "panel", "--readers", 20, "--cases", rows // 400]),
    ):
        path = work_directory / "reads.csv"
        run_process(CASELOCK, "readers", "simulate", path, "--seed", 11, *size)
        yield from _benchmark_analysis(name, path)
    yield from _benchmark_kappa()
    yield from _benchmark_power()


def _benchmark_analysis(name: str, path: Path) -> Iterator[Row]:
    commands, calls, baseline_runs = [], [], []
    for _ in range(3 if path.stat().st_size < 1e6 else 1):
        commands.append(run_process(CASELOCK, "analyze", "readers", path, "--json"))
        calls.append(exclude_startup_time(run_module("readers", "ours", path)))
        baseline_runs.append(run_module("readers", "plain", path))
    require_agreement(
        round(commands[0].json["primary"]["differences"][0]["estimate"], 9),
        round(baseline_runs[0].json["difference"], 9),
    )
    yield build_row(f"{name} reads, command", commands, baseline_runs)
    yield build_row(
        f"{name} reads, Python", calls, [exclude_startup_time(baseline_run) for baseline_run in baseline_runs]
    )


def _benchmark_kappa() -> Iterator[Row]:
    import numpy as np
    from statsmodels.stats import inter_rater

    from caselock.stats.kappa import fleiss_kappa

    random = np.random.default_rng(5)

    def bootstrap_in_loop(table: Any) -> Any:
        kappas = [
            inter_rater.fleiss_kappa(table[random.integers(len(table), size=len(table))])
            for _ in range(RESAMPLES)
        ]
        return np.quantile(kappas, 0.025)

    for cases, raters, classes in ((100, 8, 2), (2_500, 20, 2), (240, 20, 5)):
        probabilities = 0.8 * np.eye(classes) + 0.2 / classes
        table = random.multinomial(raters, probabilities[random.integers(classes, size=cases)])
        require_agreement(abs(fleiss_kappa(table).lower - bootstrap_in_loop(table)) < 0.005, True)
        name = f"kappa, {cases:,} x {raters}, {classes} classes"
        yield compare_runs(
            name,
            partial(_time_call, partial(fleiss_kappa, table)),
            partial(_time_call, partial(bootstrap_in_loop, table)),
            5,
        )


def _benchmark_power() -> Iterator[Row]:
    from scipy.special import fdtrc

    from benchmarks.reference_jackknife import (
        compute_balanced_accuracies,
        compute_reader_aucs,
        run_obuchowski_rockette,
    )
    from caselock.stats.readers import Panel, RoeMetz, Sizing, power_by_simulation
    from caselock.stats.readers.obuchowski import UNSEEN_CASE_FRACTION
    from caselock.stats.readers.power import simulate_batches

    def simulate_in_loop(model: Panel | RoeMetz, metric: Any) -> float:
        rejected_count = 0
        for batch, truth in simulate_batches(model, 8, 100, STUDIES, seed=0):
            # caselock's test adds this variance to the published one: see docs/reader-methods.md.
            unseen_variance = (UNSEEN_CASE_FRACTION / 2 / min(truth.sum(), (~truth).sum())) ** 2
            for ratings in batch:
                result = run_obuchowski_rockette(ratings, truth, metric)
                statistic = result.difference**2 / (result.variance + unseen_variance)
                rejected_count += bool(fdtrc(1, min(result.df, 1e7), statistic) < 0.05)
        return rejected_count / STUDIES

    def simulate_vectorized(model: Panel | RoeMetz) -> float:
        return power_by_simulation(model, Sizing(readers=(8,), cases=(100,), studies=STUDIES)).grid[0].power

    jobs: list[tuple[str, Panel | RoeMetz, Any]] = [
        ("balanced accuracy", Panel(), compute_balanced_accuracies),
        ("AUC", RoeMetz(auc=(0.8, 0.87)), compute_reader_aucs),
    ]
    for name, model, metric in jobs:
        fast, slow = (
            [_time_call(partial(simulate_vectorized, model)) for _ in range(5)],
            _time_call(partial(simulate_in_loop, model, metric)),
        )
        require_agreement(fast[0].output, slow.output)
        yield build_row(f"power, {name}", fast, [slow])


def _time_call(job: Callable[[], object]) -> Run:
    start = time.perf_counter()
    result = job()
    return Run(
        time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, str(result)
    )


def _prepare_baseline(path: str) -> Callable[[], float]:
    """Return the paper's analysis and the primary test in pandas and statsmodels: a subset of caselock's."""
    import numpy as np
    import pandas as pd
    import statsmodels.api as sm
    from statsmodels.stats.inter_rater import fleiss_kappa

    from benchmarks.reference_jackknife import compute_balanced_accuracies, run_obuchowski_rockette

    def run_analysis() -> float:
        reads, random, differences = pd.read_csv(path), np.random.default_rng(0), []
        reads = reads.assign(correct=(reads.decision == reads.truth) * 1, log_seconds=np.log(reads.seconds))
        tasks = [task for _, task in reads.groupby("task")]
        for part in [reads, *tasks] if len(tasks) > 1 else tasks:
            for outcome in ("correct", "log_seconds", "confidence"):
                for extra in ("", " + sequence"):
                    family = sm.families.Binomial() if outcome == "correct" else sm.families.Gaussian()
                    formula = f"{outcome} ~ condition + period + task + experience{extra}"
                    sm.GEE.from_formula(
                        formula, "reader_id", part, family=family, cov_struct=sm.cov_struct.Exchangeable()
                    ).fit()
        for task in tasks:
            wide = task.pivot(index=["condition", "reader_id"], columns="case_id", values="decision")
            decisions = wide.to_numpy().reshape(2, -1, wide.shape[1])[::-1]
            truth = task.groupby("case_id").truth.first().to_numpy() == 1
            scored = np.where(np.isnan(decisions), ~truth, decisions)  # a timeout is wrong
            differences.append(run_obuchowski_rockette(scored, truth, compute_balanced_accuracies).difference)
            tables = np.stack(
                [(np.nan_to_num(decisions, nan=2) == category).sum(1) for category in range(3)], -1
            )
            for _ in range(RESAMPLES):
                [fleiss_kappa(table) for table in tables[:, random.integers(truth.size, size=truth.size)]]
        return float(np.mean(differences))

    return run_analysis


def _prepare_caselock(path: str) -> Callable[[], object]:
    import statsmodels.genmod.generalized_estimating_equations  # noqa: F401

    from caselock.stats.readers import analyze_readers
    from caselock.tasks.ingestion.source import Source
    from caselock.tasks.readers.files import load_reads

    return lambda: analyze_readers(*load_reads(Source(Path(path)))).primary.differences[0].estimate


if __name__ == "__main__":
    timed = _time_call((_prepare_caselock if sys.argv[1] == "ours" else _prepare_baseline)(sys.argv[2]))
    print(f'{{"seconds": {timed.seconds}, "difference": {timed.output}}}')
