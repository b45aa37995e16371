"""Certified threshold selection, against SciPy's exact bound at each point of scikit-learn's ROC curve."""

import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.timing import Row, Run, compare_runs, require_agreement


def thresholds(scratch: Path, rows: int) -> Iterator[Row]:
    """Time the selection at 2,000 cases and at `rows`."""
    import numpy as np
    from scipy.stats import beta
    from sklearn.metrics import roc_curve

    from benchmarks.cohort import simulate_cases
    from caselock.stats import Targets, select_thresholds

    def select_with_caselock(scores: np.ndarray, truth: np.ndarray) -> float:
        zone = select_thresholds(scores, truth, Targets(npv=0.98)).rule_out
        return zone.coverage if zone else 0.0

    def select_with_peer(scores: np.ndarray, truth: np.ndarray) -> float:
        positives, negatives, _ = roc_curve(~truth, -scores, drop_intermediate=False)
        missed, correct = (positives * truth.sum()).round(), (negatives * (~truth).sum()).round()
        passes = beta.ppf(0.05, correct, missed + 1) >= 0.98
        start = 149
        return float((start - 1 + np.logical_and.accumulate(passes[start:]).sum()) / scores.size)

    def time_job(job: Callable[[], float]) -> Run:
        start = time.perf_counter()
        job()
        return Run(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)

    for size in (2_000, rows):
        cases = simulate_cases(size, first=1)
        data = cases["score"].to_numpy(), cases["label"].to_numpy() == 1
        require_agreement(round(select_with_caselock(*data), 2), round(select_with_peer(*data), 2))
        yield compare_runs(
            f"{size:,} cases, Python",
            partial(time_job, partial(select_with_caselock, *data)),
            partial(time_job, partial(select_with_peer, *data)),
        )
