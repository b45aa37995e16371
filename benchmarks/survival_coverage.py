"""The coverage of the competing-risks intervals, and the size of Gray's test, where the truth is known.

python -m benchmarks.survival_coverage [RUNS]
"""

import math
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from caselock.schemas.estimates import Estimate
from caselock.stats.arrays import Flags, Floats
from caselock.stats.evidence.conditional_logistic import fit_conditional_logistic
from caselock.stats.evidence.cumulative_incidence import estimate_incidence
from caselock.stats.evidence.design import build_design
from caselock.stats.evidence.fine_gray import fit_fine_gray_model
from caselock.stats.evidence.follow_up import FollowUp, RiskTable
from caselock.stats.evidence.group_tests import run_gray_test

_LIFETIME_RISK, _EFFECT = 0.5, 0.5


def simulate_competing_risks(
    rng: Generator, linear: Floats, competing_rate: Floats | float = 1, delayed: bool = False
) -> tuple[FollowUp, Flags]:
    """Simulate Fine and Gray's design, in which `linear` is the log subdistribution hazard ratio.

    Returns:
        The follow-up of the observed patients, and their mask. With `delayed` entry, a patient whose
        follow-up ends before entry is never observed.
    """
    size = linear.size
    quantile = -np.expm1(np.log1p(-rng.random(size)) * np.exp(-linear)) / _LIFETIME_RISK
    is_event = quantile < 1
    time = np.where(is_event, -np.log1p(-quantile * is_event), rng.exponential(size=size) / competing_rate)
    censoring_time = rng.uniform(0, 4, size)
    is_uncensored, time = time < censoring_time, np.minimum(time, censoring_time)
    entry = rng.uniform(-0.5, 1, size).clip(0) if delayed else None
    strata = np.zeros(size, np.int64)
    is_observed = time > (0 if entry is None else entry)
    follow_up = FollowUp(time, is_event & is_uncensored, strata, entry, ~is_event & is_uncensored)
    return follow_up.select_patients(is_observed), is_observed


def _contains(interval: Estimate, truth: float) -> bool:
    return (
        interval.lower is not None
        and interval.upper is not None
        and interval.lower <= truth <= interval.upper
    )


def _check_incidence(size: int, delayed: bool, rng: Generator) -> bool:
    follow_up, _ = simulate_competing_risks(rng, np.zeros(size), delayed=delayed)
    incidence = estimate_incidence(RiskTable.from_follow_up(follow_up))
    return _contains(incidence.estimate_at(1), _LIFETIME_RISK * (1 - math.exp(-1)))


def _check_fine_gray_ratio(size: int, delayed: bool, rng: Generator) -> bool:
    scores = rng.normal(size=size)
    follow_up, is_observed = simulate_competing_risks(rng, _EFFECT * scores, delayed=delayed)
    model, _ = fit_fine_gray_model(
        follow_up, build_design({"score": scores[is_observed]}, follow_up.time.size)
    )
    return _contains(model.terms[0].hazard_ratio, math.exp(_EFFECT))


def _check_gray_test(size: int, delayed: bool, rng: Generator) -> bool:
    """The groups have one incidence and different competing hazards, so their cause-specific ones differ."""
    group = np.arange(size) % 3
    follow_up, is_observed = simulate_competing_risks(
        rng, np.zeros(size), np.exp2(group - 1, dtype=np.float64), delayed
    )
    test = run_gray_test(follow_up, group[is_observed])
    return test is not None and test.p_value >= 0.05


def _check_matched_odds_ratio(pair_count: int, rng: Generator) -> bool:
    scores, pairs = rng.normal(size=2 * pair_count), np.arange(2 * pair_count) // 2
    truth = rng.random(pairs.size) < expit(_EFFECT * scores + rng.normal(size=pair_count)[pairs])
    fit = fit_conditional_logistic(build_design({"score": scores}, pairs.size), truth, pairs)
    return _contains(fit.estimate_ratio(np.ones(1)), math.exp(_EFFECT))


DESIGNS: dict[str, Callable[[Generator], bool]] = {
    "Cumulative incidence, 60": partial(_check_incidence, 60, False),
    "Cumulative incidence, 300 before delayed entry": partial(_check_incidence, 300, True),
    "Fine-Gray ratio, 200": partial(_check_fine_gray_ratio, 200, False),
    "Fine-Gray ratio, 300 before delayed entry": partial(_check_fine_gray_ratio, 300, True),
    "Gray's test, 3 groups of 70": partial(_check_gray_test, 210, False),
    "Gray's test, 3 groups of 100 before delayed entry": partial(_check_gray_test, 300, True),
    "Conditional odds ratio, 150 pairs": partial(_check_matched_odds_ratio, 150),
}


def measure_coverage(name: str, runs: int) -> float:
    """Return the fraction of `runs` cohorts of the design `name` in which the truth is not rejected."""
    rng = np.random.default_rng(0)
    return sum(DESIGNS[name](rng) for _ in range(runs)) / runs


if __name__ == "__main__":
    for design_name in DESIGNS:
        print(
            f"{design_name:52} "
            f"{measure_coverage(design_name, int(sys.argv[1]) if sys.argv[1:] else 2000):6.1%}"
        )
