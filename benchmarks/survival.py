"""Cumulative incidence and Cox regression, against lifelines, on simulated competing risks."""

import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.survival_coverage import simulate_competing_risks
from benchmarks.timing import Row, Run, build_row, require_agreement
from caselock.stats.evidence.cox import fit_cox_model
from caselock.stats.evidence.cumulative_incidence import estimate_incidence
from caselock.stats.evidence.design import build_design
from caselock.stats.evidence.fine_gray import fit_fine_gray_model
from caselock.stats.evidence.follow_up import RiskTable

type Job = Callable[[], list[float]]


def survival(_scratch: Path, rows: int) -> Iterator[Row]:
    """Yield timings for 3,000 patients and for a tenth of `rows`, without the imports."""
    for size in dict.fromkeys((3_000, max(rows // 10, 3_000))):
        yield from _measure_cohort(size)


def _measure_cohort(size: int) -> Iterator[Row]:
    import pandas as pd
    from lifelines import AalenJohansenFitter, CoxPHFitter

    rng = np.random.default_rng(0)
    covariates = {f"x{index}": rng.normal(size=size) for index in range(5)}
    follow_up, _ = simulate_competing_risks(rng, 0.5 * covariates["x0"])
    frame = pd.DataFrame({"time": follow_up.time, "event": follow_up.event, **covariates})

    def run_incidence() -> list[float]:
        curve = estimate_incidence(RiskTable.from_follow_up(follow_up))
        curve.compute_limits(np.arange(curve.time.size))
        return [curve.probability[-1], np.sqrt(curve.variance[size // 2])]

    def run_peer_incidence(with_variance: bool) -> list[float]:
        status = follow_up.event + 2 * ~(follow_up.event | follow_up.is_censored)
        fitted = AalenJohansenFitter(calculate_variance=with_variance).fit(follow_up.time, status, 1)
        errors = [np.sqrt(fitted.variance_.iloc[size // 2])] if with_variance else []
        return [fitted.cumulative_density_.iloc[-1, 0], *errors]

    def run_cox() -> list[float]:
        return [*fit_cox_model(follow_up, build_design(covariates, size))[1]]

    def run_peer_cox() -> list[float]:
        fitted = CoxPHFitter().fit(frame, "time", "event")
        return [*fitted.params_]

    def run_fine_gray() -> list[float]:
        fit_fine_gray_model(follow_up, build_design(covariates, size))
        return []

    # The variance of lifelines takes quadratic time, so the peer omits it in the large cohort.
    with_variance = size <= 3_000
    label = "Aalen-Johansen" + ("" if with_variance else " (peer without intervals)")
    yield _compare_jobs(f"{label}, {size:,}", run_incidence, lambda: run_peer_incidence(with_variance))
    yield (cox := _compare_jobs(f"Cox, 5 covariates, {size:,}", run_cox, run_peer_cox))
    peer_cox = Run(float(cox["baseline_s"]), 0)
    yield build_row(f"Fine-Gray against lifelines' Cox, {size:,}", [_time_job(run_fine_gray)[0]], [peer_cox])


def _compare_jobs(name: str, ours: Job, peer: Job) -> Row:
    (peer_run, expected), (our_run, actual) = _time_job(peer), _time_job(ours)
    require_agreement(bool(np.allclose(actual[: len(expected)], expected, atol=1e-4)), True)
    return build_row(name, [our_run], [peer_run])


def _time_job(job: Job) -> tuple[Run, list[float]]:
    """The peak memory is that of this whole process, which includes the peer's."""
    start = time.perf_counter()
    values = job()
    return Run(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024), values
