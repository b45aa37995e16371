from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from benchmarks import safety_scenarios as scenarios
from benchmarks.safety_scenarios import assess_history, build_history
from caselock.stats import proportion
from caselock.stats.sequential import Bets, compute_harm_evidence, compute_safety_evidence
from caselock.stats.surveillance import is_prevalence_exceeded, monitor_zone


def repeat_simulation(simulate, runs, **options):
    random = np.random.default_rng(0)
    return np.array([simulate(random, **options) for _ in range(runs)])


def assess_errors(errors, tolerated=0.01, **options):
    """`errors` has 1, 0, or NaN for a pending outcome."""
    errors = np.array(errors, dtype=float)
    history = build_history(np.ones(errors.size, dtype=bool), errors == 1, pending=np.isnan(errors))
    return monitor_zone(replace(history, **options), tolerated)


def test_harm_evidence_is_the_weighted_sum_of_likelihood_ratios_from_every_start():
    random = np.random.default_rng(0)
    errors, weights = random.random(60) < 0.1, random.random(60)
    expected = 0
    for odds_ratio, prior in ((2.5, 0.65), (1.6, 0.15), (5, 0.2)):
        rate = 0.02 * odds_ratio / (0.98 + 0.02 * odds_ratio)
        for start, weight in enumerate([0.3, *weights[:-1]]):
            counts = errors[start:].sum(), 60 - start
            expected += prior * weight * binom.pmf(*counts, rate) / binom.pmf(*counts, 0.02)
    bets = Bets.from_errors(errors, np.ones(60, dtype=bool), 0.02)
    evidence = compute_harm_evidence(bets, weights, 0.3, np.union1d(np.flatnonzero(errors), 59))
    assert evidence[-1] == pytest.approx(expected)


@given(st.lists(st.tuples(*[st.booleans()] * 4), max_size=40), st.integers(0, 200))
def test_pending_outcomes_never_raise_the_evidence_of_harm(cases, decided_count):
    in_zone, positive, pending, sampled = np.array(cases * 5, dtype=bool).reshape(-1, 4).T
    earlier = build_history(in_zone, positive, sampled, 0.5, pending)[:decided_count]
    complete = build_history(in_zone, positive, sampled, 0.5)
    for early, late in zip(*(monitor_zone(h, 0.3, 0.7).tests for h in (earlier, complete)), strict=True):
        assert early.evidence <= late.evidence * (1 + 1e-9)


@pytest.mark.parametrize(("audit_rate", "pending"), [(1, (0, 0)), (0.1, (0, 0)), (1, (0, 0.2))])
def test_all_tests_together_alarm_falsely_in_at_most_5_percent_of_years(audit_rate, pending):
    alarms = repeat_simulation(
        scenarios.has_false_alarm, 200, audit_rate=audit_rate, pending_fractions=pending
    )
    assert alarms.mean() <= 0.05


def test_a_rate_on_the_limit_is_shown_safe_in_at_most_5_percent_of_years():
    random = np.random.default_rng(0)
    evidence = [compute_safety_evidence(random.random(3650) < 0.01, 0.01, 0) for _ in range(2000)]
    assert 0.01 < np.mean(np.array(evidence) >= 20) <= 0.05


def test_a_useless_score_of_a_rare_cancer_is_harmful_within_20_cancers():
    assert np.median(repeat_simulation(scenarios.simulate_useless_score, 30)) <= 20


@pytest.mark.parametrize(("miss_rate", "alarm", "withdrawal"), [(0.047, 500, 250), (0.1, 130, 120)])
def test_a_late_change_withdraws_acceptable_and_then_alarms(miss_rate, alarm, withdrawal):
    delays = repeat_simulation(scenarios.simulate_late_change, 60, miss_rate=miss_rate)
    assert (np.median(delays, axis=0) <= [alarm, withdrawal]).all()


def test_a_miss_rate_of_half_the_limit_is_acceptable_nearly_always():
    random = np.random.default_rng(0)
    histories = (
        build_history(*scenarios.simulate_rule_outs(random, np.full(4000, 0.01))) for _ in range(100)
    )
    assert sum(assess_history(history).verdict == "acceptable" for history in histories) >= 92


@pytest.mark.parametrize(("miss_rate", "alarm"), [(0.047, 1300), (0.1, 330)])
def test_the_audit_grows_with_the_evidence_and_finds_a_late_change(miss_rate, alarm):
    delays, audited = repeat_simulation(
        scenarios.simulate_live_change, 30, miss_rate=miss_rate, before=5000
    ).T
    assert np.median(delays) <= alarm
    assert 0.1 < audited.mean() <= 0.12


def test_one_bad_scanner_of_five_is_harmful_within_400_of_its_rule_outs():
    assert np.median(repeat_simulation(scenarios.simulate_bad_scanner, 50)) <= 400


def test_a_failing_second_review_alarms_within_70_first_call_misses():
    delays = repeat_simulation(scenarios.simulate_failing_second_review, 100)
    assert delays.min() > 0
    assert np.median(delays) <= 70


def test_the_prevalence_alarm_is_rare_at_the_limit_and_prompt_above_it():
    random = np.random.default_rng(0)
    assert sum(is_prevalence_exceeded(random.random(3650) < 0.3, 0.3) for _ in range(400)) <= 20
    assert sum(is_prevalence_exceeded(random.random(1000) < 0.4, 0.3) for _ in range(100)) >= 95


@pytest.mark.parametrize(
    ("errors", "verdict"),
    [
        ([], "insufficient_evidence"),
        ([0] * 414, "insufficient_evidence"),
        ([0] * 415, "acceptable"),
        ([0] * 500 + [np.nan] * 200, "acceptable"),
        ([0, 0, 0, np.nan] * 500, "insufficient_evidence"),
        ([0] * 500 + [1, *[0] * 39] * 6, "insufficient_evidence"),
        ([0] * 9000 + [1] * 4 + [np.nan] * 300, "insufficient_evidence"),
        ([0] * 9000 + [1] * 9, "harmful"),
    ],
)
def test_verdicts(errors, verdict):
    assert assess_errors(errors).verdict == verdict


def test_one_error_is_harmful_where_none_is_tolerated():
    assert assess_errors([0, 1], tolerated=0).verdict == "harmful"


def test_a_good_year_does_not_cover_recent_overdue_outcomes():
    errors = [0] * 9000 + [np.nan] * 20
    assert assess_errors(errors).verdict == "acceptable"
    assert assess_errors(errors, overdue=np.isnan(errors)).verdict == "insufficient_evidence"


def test_misses_found_outside_the_audit_sample_count():
    indices = np.arange(200)
    assert assess_errors(indices % 10 == 1, sampled=indices % 10 == 0).verdict == "harmful"


def test_weighted_sensitivity_is_unbiased_and_its_interval_covers():
    random = np.random.default_rng(3)
    estimates = []
    for _ in range(1000):
        detected = random.random(300) < 0.95
        verified = detected[detected | (random.random(300) < 0.1)]
        estimates.append(proportion(verified, weights=np.where(verified, 1, 10), largest_weight=10))
    assert np.mean([estimate.estimate for estimate in estimates]) == pytest.approx(0.95, abs=0.005)
    assert np.mean([estimate.lower <= 0.95 <= estimate.upper for estimate in estimates]) >= 0.95
