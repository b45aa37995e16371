"""The coverage of the evidence reports' 95% intervals, in simulation.

python -m benchmarks.evidence_coverage [RUNS]
"""

import sys
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cache, partial
from itertools import product

import numpy as np
from numpy.random import Generator
from scipy.special import expit, ndtri

from caselock import stats
from caselock.schemas.estimates import Estimate
from caselock.stats.arrays import Flags, Floats
from caselock.stats.evidence.association import compute_spearman
from caselock.stats.evidence.c_index import compute_c_indices
from caselock.stats.evidence.calibration import assess_calibration
from caselock.stats.evidence.cases import Cases
from caselock.stats.evidence.cox import fit_cox_model
from caselock.stats.evidence.curves import compute_precision_recall
from caselock.stats.evidence.delong import (
    compute_auc_interval,
    compute_symmetric_interval,
    compute_unpaired_difference,
)
from caselock.stats.evidence.design import build_design
from caselock.stats.evidence.follow_up import FollowUp
from caselock.stats.evidence.out_of_fold import assign_folds, predict_out_of_fold
from caselock.stats.kappa import cohen_kappa
from caselock.stats.wald import build_wald_estimate

Intervals = Estimate | tuple[Estimate, Estimate]
"""The interval of caselock, and the conventional one if that differs."""
Design = Callable[[Generator, int], Intervals]
"""Simulates a cohort of the design's size times a multiplier, and returns its intervals."""


@dataclass(frozen=True)
class Coverage:
    """The coverage of our interval and of the conventional one, and the ratio of their mean widths."""

    covered: float
    reference_covered: float
    relative_width: float


def simulate_binormal(
    rng: Generator, positives: int, negatives: int, auc: float, positive_sd: float = 1
) -> tuple[Floats, Flags]:
    """Return normal scores with the true `auc`, and the outcomes. The negatives' deviation is 1."""
    truth = np.arange(positives + negatives) < positives
    noise = rng.normal(size=truth.size) * np.where(truth, positive_sd, 1)
    return noise + truth * ndtri(auc) * (1 + positive_sd**2) ** 0.5, truth


def simulate_follow_up(
    rng: Generator, size: int, effect: float = 1, censoring: float = 1
) -> tuple[Floats, Flags, Floats]:
    """Return times, events, and a score with the log hazard ratio `effect`. `censoring` is a rate."""
    scores = rng.normal(size=size)
    event_time, censoring_time = (
        rng.exponential(np.exp(-effect * scores)),
        rng.exponential(1 / censoring, size),
    )
    return np.minimum(event_time, censoring_time), event_time < censoring_time, scores


def _compute_both_intervals(cases: Cases) -> Intervals:
    return compute_auc_interval(area := cases.compute_auc()), compute_symmetric_interval(area)


def _simulate_auc(positives: int, negatives: int, auc: float, rng: Generator, multiplier: int) -> Intervals:
    return _compute_both_intervals(
        Cases.from_arrays(*simulate_binormal(rng, positives * multiplier, negatives * multiplier, auc), None)
    )


def _simulate_clustered_auc(rng: Generator, multiplier: int) -> Intervals:
    scores, truth = simulate_binormal(rng, 40 * multiplier, 60 * multiplier, 0.85)
    patients = np.repeat(np.arange(truth.size), rng.integers(1, 5, truth.size))
    return _compute_both_intervals(
        Cases.from_arrays(scores[patients] + rng.normal(0, 0.5, patients.size), truth[patients], patients)
    )


def _simulate_macro_auc(separation: float, rng: Generator, multiplier: int) -> Intervals:
    truth = np.repeat([0, 1, 2], [20 * multiplier, 50 * multiplier, 80 * multiplier])
    return _compute_both_intervals(
        Cases.from_arrays(
            {str(k): rng.normal(size=truth.size) + separation * (truth == k) for k in range(3)}, truth, None
        )
    )


def _simulate_bootstrap(rng: Generator, multiplier: int) -> Intervals:
    cohort = simulate_binormal(rng, 30 * multiplier, 70 * multiplier, 0.9)
    return stats.bootstrap_auc(*cohort, resamples=400), stats.bootstrap_auc(
        *cohort, resamples=400, percentile=True
    )


def _simulate_paired_difference(rng: Generator, multiplier: int) -> Intervals:
    scores, truth = simulate_binormal(rng, 40 * multiplier, 70 * multiplier, 0.85)
    return stats.auc_difference(scores, scores + rng.normal(size=truth.size), truth)


def _simulate_subgroup_difference(rng: Generator, multiplier: int) -> Intervals:
    cases = Cases.from_arrays(*simulate_binormal(rng, 80 * multiplier, 160 * multiplier, 0.9), None)
    inside = np.arange(cases.size) % 8 == 0
    sides = cases.select_cases(inside).compute_auc(), cases.select_cases(~inside).compute_auc()
    return (ours := compute_unpaired_difference(*sides)), build_wald_estimate(
        ours.estimate or 0, (ours.se or 0) ** 2
    )


def _simulate_average_precision(rng: Generator, multiplier: int) -> Intervals:
    return compute_precision_recall(
        *simulate_binormal(rng, 30 * multiplier, 170 * multiplier, 0.85), np.arange(200 * multiplier)
    )[1]


def _simulate_calibration_slope(rng: Generator, multiplier: int) -> Intervals:
    linear = rng.normal(-1, 1.5, 200 * multiplier)
    return assess_calibration(
        expit(linear), rng.random(linear.size) < expit(0.8 * linear), np.arange(linear.size)
    ).slope


def _simulate_kappa(rng: Generator, multiplier: int) -> Intervals:
    surgery = rng.random(120 * multiplier) < 0.25
    biopsy = surgery ^ (rng.random(surgery.size) < 0.04)
    kappa = cohen_kappa(biopsy, surgery)
    return kappa, build_wald_estimate(kappa.estimate or 0, (kappa.se or 0) ** 2, within=(-1, 1))


def _simulate_spearman(rng: Generator, multiplier: int) -> Intervals:
    scores = rng.normal(size=60 * multiplier)
    return compute_spearman(scores, np.exp(scores + rng.normal(size=scores.size)))


def _simulate_auc_gain(rng: Generator, multiplier: int) -> Intervals:
    features = rng.normal(size=(300 * multiplier, 4))
    truth = rng.random(len(features)) < expit(features @ [0.5, 1, 0, 0] - 1)
    fold = assign_folds(features, truth, 0)
    full, without = (
        predict_out_of_fold(features, truth, fold),
        predict_out_of_fold(features[:, 1:], truth, fold),
    )
    return full.estimate_auc_gain(without, truth), stats.auc_difference(
        full.held_out, without.held_out, truth
    )


def _simulate_c_index(
    size: int, effect: float, censoring: float, rng: Generator, multiplier: int
) -> Intervals:
    ours = stats.c_index(
        *simulate_follow_up(rng, size * multiplier, effect, censoring), resamples=256 * (multiplier == 1)
    )
    return ours, build_wald_estimate(ours.estimate or 0, (ours.se or 0) ** 2, within=(0, 1))


def _simulate_c_index_difference(rng: Generator, multiplier: int) -> Intervals:
    time, event, scores = simulate_follow_up(rng, 100 * multiplier)
    models = [scores, scores + rng.normal(size=scores.size)]
    return compute_c_indices(time, event, models, resamples=256 * (multiplier == 1))[1][0]


def _simulate_hazard_ratio(rng: Generator, multiplier: int) -> Intervals:
    time, event, scores = simulate_follow_up(rng, 100 * multiplier)
    model, _ = fit_cox_model(
        FollowUp(time, event, np.zeros(time.size, np.int64)), build_design({"score": scores}, time.size)
    )
    return model.terms[0].hazard_ratio


DESIGNS: dict[str, Design] = {
    "AUC 0.75, 41 + 72": partial(_simulate_auc, 41, 72, 0.75),
    "AUC 0.85, 100 + 300": partial(_simulate_auc, 100, 300, 0.85),
    "AUC 0.85, 10 + 40": partial(_simulate_auc, 10, 40, 0.85),
    "AUC 0.98, 20 + 200": partial(_simulate_auc, 20, 200, 0.98),
    "AUC, 100 patients with 1 to 4 cases": _simulate_clustered_auc,
    "Macro-AUC 0.86, 20 + 50 + 80": partial(_simulate_macro_auc, 1.5),
    "Macro-AUC 0.97, 20 + 50 + 80": partial(_simulate_macro_auc, 2.7),
    "Bootstrap AUC 0.9, 30 + 70": _simulate_bootstrap,
    "Paired difference, 40 + 70": _simulate_paired_difference,
    "Subgroup of 30 minus 210 others": _simulate_subgroup_difference,
    "Average precision, 30 + 170": _simulate_average_precision,
    "Calibration slope, 200": _simulate_calibration_slope,
    "Kappa, 120 with 4% discordant": _simulate_kappa,
    "Spearman, 60": _simulate_spearman,
    "Gain in AUC, 300": _simulate_auc_gain,
    "C-index, 300 with half censored": partial(_simulate_c_index, 300, 1, 1),
    "C-index, 100 with about 20 events": partial(_simulate_c_index, 100, 2, 10),
    "Difference of C-indices, 100": _simulate_c_index_difference,
    "Hazard ratio, 100": _simulate_hazard_ratio,
}


def _make_pair(intervals: Intervals) -> tuple[Estimate, Estimate]:
    return intervals if isinstance(intervals, tuple) else (intervals, intervals)


@cache
def measure_coverage(name: str, runs: int) -> Coverage:
    """Measure the coverage of the design `name` in `runs` cohorts. A missing interval counts as a miss.

    The true value is taken as the estimate in a cohort `runs` times as large.
    """
    rng = np.random.default_rng(0)
    truth = _make_pair(DESIGNS[name](rng, runs))[0].estimate
    return _summarise_coverage([_make_pair(DESIGNS[name](rng, 1)) for _ in range(runs)], truth)


def measure_auc_grid(runs: int) -> list[Coverage]:
    """Measure the coverage of AUC intervals in `runs` cohorts of each of 90 binormal designs."""
    rng = np.random.default_rng(1)
    sizes = (8, 40), (15, 60), (20, 200), (25, 25), (30, 70), (50, 100), (50, 500), (100, 100), (150, 300)
    return [
        _summarise_coverage(
            [
                _make_pair(
                    _compute_both_intervals(
                        Cases.from_arrays(*simulate_binormal(rng, *size, auc, positive_sd), None)
                    )
                )
                for _ in range(runs)
            ],
            auc,
        )
        for size, auc, positive_sd in product(sizes, (0.7, 0.8, 0.9, 0.95, 0.98), (1, 1.6))
    ]


def _summarise_coverage(pairs: list[tuple[Estimate, Estimate]], truth: float | None) -> Coverage:
    lower, upper = (
        np.array([[getattr(e, side) for e in pair] for pair in pairs], float) for side in ("lower", "upper")
    )
    covered, widths = ((lower <= truth) & (truth <= upper)).mean(axis=0), np.nanmean(upper - lower, axis=0)
    return Coverage(covered[0], covered[1], widths[0] / widths[1])


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 2000
    line = "{:40} {:6.1%}   usual {:6.1%}   width x{:.2f}"
    for entry in DESIGNS:
        print(line.format(entry, *astuple(measure_coverage(entry, runs))))
    grid = np.array([astuple(entry) for entry in measure_auc_grid(runs)])
    for label, part in (("all", grid), ("usual covers 93%", grid[grid[:, 1] >= 0.93])):
        for summary in (np.min, np.median, np.max):
            print(line.format(f"{len(part)} AUCs, {label}: {summary.__name__}", *summary(part, axis=0)))
    print(f"Under 93%: {(grid[:, 0] < 0.93).sum()}")
