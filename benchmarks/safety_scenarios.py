"""Simulated cohorts for the safety scenarios of docs/thresholds.md and docs/monitoring.md.

A case's latent score is N(0, 1) if it is negative and N(shift, 1) if it is positive.
"""

import numpy as np
from numpy.random import Generator
from scipy.stats import norm

from caselock.schemas.safety import RateTest
from caselock.stats import Targets, select_thresholds
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.surveillance import ZoneHistory, monitor_second_review, monitor_zone

SHIFT = 2.772  # an AUC of 0.975
TOLERATED, SENSITIVITY, AUDIT_RATE = 0.02, 0.95, 0.1
NEVER = 10**9
type Strata = dict[str, tuple[Ints, list[str]]]


def simulate_cohort(
    random: Generator, size: int, prevalence: float = 0.3, shift: float = SHIFT
) -> tuple[Floats, Flags]:
    """Return the scores and labels of `size` cases."""
    truth = random.random(size) < prevalence
    return random.normal(size=size) + shift * truth, truth


def simulate_locks(
    random: Generator,
    runs: int,
    size: int,
    prevalence: float = 0.3,
    shift: float = SHIFT,
    prevalence_in_use: float | None = None,
    stated: bool = False,
) -> tuple[Floats, Floats, Floats]:
    """Return the population's coverage, fraction of cancers ruled out and NPV under each run's threshold."""
    in_use = prevalence_in_use or prevalence
    targets = Targets(npv=0.98, prevalence=in_use if stated else None)
    zones = (
        select_thresholds(*simulate_cohort(random, size, prevalence, shift), targets).rule_out
        for _ in range(runs)
    )
    thresholds = np.array([zone.threshold if zone else -np.inf for zone in zones])
    missed = norm.cdf(thresholds - shift)
    coverage = (1 - in_use) * norm.cdf(thresholds) + in_use * missed
    return coverage, missed, 1 - in_use * missed / np.maximum(coverage, 1e-300)


def build_history(
    in_zone: Flags,
    positive: Flags,
    sampled: Flags | None = None,
    probability: Floats | float | None = None,
    pending: Flags | None = None,
) -> ZoneHistory:
    """Return the history of these patients. Outside the audit sample no outcome arrives."""
    none = np.zeros(in_zone.size, dtype=bool)
    sampled = ~none if sampled is None else sampled | ~in_zone
    pending = none if pending is None else pending & sampled
    known = positive & sampled & ~pending
    return ZoneHistory(
        in_zone=in_zone,
        error=known & in_zone,
        pending=pending,
        overdue=none,
        detected=known & ~in_zone,
        sampled=sampled,
        probability=np.where(in_zone, np.nan if probability is None else probability, np.nan),
    )


def simulate_rule_outs(
    random: Generator, miss_rates: Floats, detected_per_rule_out: float = 0.5
) -> tuple[Flags, Flags]:
    """One rule-out for each of `miss_rates`, among detected cancers. Other reviews enter no test."""
    in_zone = np.ones(len(miss_rates), dtype=bool)
    indices = random.integers(0, in_zone.size, random.poisson(detected_per_rule_out * in_zone.size))
    return np.insert(in_zone, indices, False), np.insert(
        random.random(in_zone.size) < miss_rates, indices, True
    )


def assess_history(history: ZoneHistory, strata: Strata | None = None) -> RateTest:
    """Return the verdict under the default settings."""
    return monitor_zone(history, TOLERATED, SENSITIVITY, strata=strata)


def find_alarm_index(history: ZoneHistory, strata: Strata | None = None) -> int | None:
    """Return the number of patients of `history` after which the verdict is first `harmful`."""
    indices = []
    for test in assess_history(history, strata).tests:
        if test.trials_at_alarm:
            trials = history.in_zone if test.measure == "error_rate" else history.error | history.detected
            if test.stratum and strata:
                codes, names = strata[test.stratum.column]
                trials = trials & (codes == names.index(test.stratum.name))
            indices.append(int(np.flatnonzero(trials)[test.trials_at_alarm - 1]) + 1)
    return min(indices, default=None)


def simulate_useless_score(random: Generator) -> int:
    """Return the number of cancers until `harmful`, after a lock on 3,000 cases."""
    zone = select_thresholds(*simulate_cohort(random, 3000), Targets(npv=0.98)).rule_out
    assert zone is not None
    scores, truth = simulate_cohort(random, 20_000, prevalence=0.012, shift=0)
    [_, test] = assess_history(build_history(scores <= zone.threshold, truth)).tests
    return test.trials_at_alarm or NEVER


def simulate_late_change(random: Generator, miss_rate: float, before: int = 10_000) -> list[int]:
    """Return the rule-outs from the change until `harmful`, and until `acceptable` is withdrawn."""
    in_zone, positive = simulate_rule_outs(random, np.repeat([0.01, miss_rate], [before, 2000]))
    history, rule_outs = build_history(in_zone, positive), in_zone.cumsum()
    start = int(np.searchsorted(rule_outs, before))
    alarm = find_alarm_index(history)
    ends = range(start + 30, in_zone.size, 30)
    withdrawal = next((end for end in ends if assess_history(history[:end]).verdict != "acceptable"), None)
    return [rule_outs[end - 1] - before if end else NEVER for end in (alarm, withdrawal)]


def simulate_live_change(
    random: Generator, miss_rate: float, before: int = 10_000, batch_size: int = 150
) -> tuple[int, float]:
    """Return the rule-outs until `harmful`, and the fraction audited before the change.

    The audit probability is set after each batch of `batch_size` patients, two thirds of them rule-outs.
    """
    in_zone, positive = simulate_rule_outs(random, np.repeat([0.01, miss_rate], [before, 4000]))
    draws, probability = random.random(in_zone.size), np.full(in_zone.size, AUDIT_RATE)
    rule_outs = in_zone.cumsum()
    for end in range(batch_size, in_zone.size, batch_size):
        # Evidence that raises the audit fades within a few hundred audited patients.
        recent = slice(max(end - 1500, 0), end)
        sampled = draws[recent] < probability[recent]
        result = assess_history(
            build_history(in_zone[recent], positive[recent], sampled, probability[recent])
        )
        if any(test.state != "quiet" for test in result.tests):
            probability[end : end + batch_size] = 1
    alarm = find_alarm_index(build_history(in_zone, positive, draws < probability, probability))
    audited = float((draws < probability)[in_zone][:before].mean())
    return int(rule_outs[alarm - 1]) - before if alarm else NEVER, audited


def simulate_bad_scanner(random: Generator) -> int:
    """Return the bad scanner's rule-outs until `harmful`: it misses at 6%, and four others at 0.5%."""
    scanners = random.integers(0, 5, 10_000)
    in_zone, positive = simulate_rule_outs(random, np.where(scanners == 0, 0.06, 0.005))
    codes = random.integers(0, 5, in_zone.size)
    codes[in_zone] = scanners
    end = find_alarm_index(build_history(in_zone, positive), {"scanner": (codes, list("ABCDE"))})
    return int((in_zone & (codes == 0))[:end].sum()) if end else NEVER


def simulate_failing_second_review(random: Generator) -> int:
    """Return the first-call misses until the alarm, after the rescue rate falls from 93% to 21.5%."""
    unflagged = random.random(600) >= np.repeat([0.93, 0.215], [200, 400])
    test = monitor_second_review(build_history(unflagged, np.ones(600, dtype=bool)), 0.4)
    return (test.trials_at_alarm or NEVER) - 200


def has_false_alarm(
    random: Generator, audit_rate: float = 1.0, pending_fractions: tuple[float, float] = (0, 0)
) -> bool:
    """A year with the miss rate and the sensitivity both on their limits, in three sites and five
    scanners.
    """
    detected_per_rule_out = TOLERATED * SENSITIVITY / (1 - SENSITIVITY)
    in_zone, positive = simulate_rule_outs(random, np.full(3650, TOLERATED), detected_per_rule_out)
    size = in_zone.size
    pending = random.random(size) < np.where(in_zone, *pending_fractions)
    history = build_history(in_zone, positive, random.random(size) < audit_rate, audit_rate, pending)
    strata = {"site": (random.integers(0, 3, size), list("abc"))}
    strata["scanner"] = random.integers(0, 5, size), list("ABCDE")
    return assess_history(history, strata).verdict == "harmful"
