import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm

from benchmarks.safety_scenarios import simulate_locks
from caselock.errors import CaselockError
from caselock.stats import Targets, select_thresholds


def build_ranked_cohort(*runs):
    """Scores 0, 1, 2... for runs of (label, length)."""
    truth = np.concatenate([np.full(length, label) for label, length in runs])
    return np.arange(truth.size), truth


def simulate_binormal(random, size, auc, prevalence=0.3):
    shift = np.sqrt(2) * norm.ppf(auc)
    truth = random.random(size) < prevalence
    return random.normal(size=size) + shift * truth, truth, shift


def compute_true_rule_out(threshold, shift, prevalence=0.3):
    """The population's coverage and NPV."""
    negative, positive = (1 - prevalence) * norm.cdf(threshold), prevalence * norm.cdf(threshold - shift)
    return negative + positive, negative / (negative + positive)


def test_braves_68_of_101_and_the_bound_it_really_supports():
    cohort = build_ranked_cohort((0, 68), (1, 32), (0, 1))
    zone = select_thresholds(*cohort, Targets(npv=1, method="empirical")).rule_out
    assert (zone.cases, zone.missed_positives, zone.npv) == (68, 0, 1)
    assert (round(zone.coverage, 3), round(zone.npv_lower_bound, 3)) == (0.673, 0.957)

    certified = select_thresholds(*cohort, Targets(npv=0.98))
    assert certified.rule_out is None
    assert certified.comparison.rule_out == zone
    [shortfall] = certified.shortfalls
    assert shortfall.cases_needed == 149
    assert 149 / 68 * 101 <= shortfall.cohort_needed <= 250


@pytest.mark.parametrize(("negatives", "ruled_out"), [(148, None), (149, 149), (200, 200)])
def test_the_smallest_cohort_that_certifies(negatives, ruled_out):
    zone = select_thresholds(*build_ranked_cohort((0, negatives), (1, 100)), Targets(npv=0.98)).rule_out
    assert (zone and zone.cases) == ruled_out


def test_agrees_with_a_plain_loop_of_exact_tests():
    random = np.random.default_rng(0)
    for _ in range(15):
        scores, truth, _ = simulate_binormal(random, 110, 0.95)
        ordered, gains = truth[np.argsort(scores)], {}
        for size in range(29, 111):
            missed = int(ordered[:size].sum())
            if binomtest(missed, size, 0.1, alternative="less").pvalue > 0.05:
                break
            is_sensitive = binomtest(missed, int(truth.sum()), 0.2, alternative="less").pvalue <= 0.05
            if is_sensitive and not ordered[size - 1]:
                gains[size] = size - 2 * missed
        zone = select_thresholds(scores, truth, Targets(npv=0.9, sensitivity=0.8)).rule_out
        assert (zone and zone.cases) == max(gains, key=gains.get, default=None)


def test_a_nearly_perfect_score_spends_no_allowance_on_obvious_cancers():
    coverage, missed, _ = simulate_locks(np.random.default_rng(0), 200, 1000, shift=7)
    assert missed.mean() <= 0.002
    assert coverage.mean() >= 0.69


def test_no_certified_zone_ends_on_cases_of_the_wrong_class():
    selection = select_thresholds(*build_ranked_cohort((0, 700), (1, 300)), Targets(npv=0.95, ppv=0.9))
    assert (selection.rule_out.cases, selection.rule_in.cases) == (700, 300)


def test_an_npv_alone_also_certifies_the_sensitivity_of_a_rare_cancer():
    coverage, missed, _ = simulate_locks(np.random.default_rng(0), 2000, 10_000, prevalence=0.03)
    assert np.mean(missed > 0.05) <= 0.05
    assert coverage.mean() >= 0.75


def test_a_stated_prevalence_keeps_the_npv_and_recovers_coverage():
    random = np.random.default_rng(0)
    _, _, npv = simulate_locks(random, 600, 3000, 0.3, prevalence_in_use=0.4, stated=True)
    assert np.mean(npv < 0.98) <= 0.05
    coverage, _, npv = simulate_locks(random, 600, 1000, 0.5, prevalence_in_use=0.3, stated=True)
    assert np.mean(npv < 0.98) <= 0.05
    assert coverage.mean() >= 0.5


def test_a_stated_prevalence_applies_to_the_ppv():
    random = np.random.default_rng(0)
    scores, truth, shift = simulate_binormal(random, 20_000, 0.975, prevalence=0.5)
    selection = select_thresholds(scores, truth, Targets(ppv=0.9, prevalence=0.1))
    true, false = (
        0.1 * norm.sf(selection.rule_in.threshold - shift),
        0.9 * norm.sf(selection.rule_in.threshold),
    )
    assert 0.9 <= true / (true + false) <= 0.93
    assert selection.assumed_prevalence == 0.1


@pytest.mark.parametrize(
    ("size", "auc", "coverage"), [(1000, 0.975, 0.43), (400, 0.95, 0), (5000, 0.975, 0.55)]
)
def test_certified_npv_is_missed_in_at_most_5_percent_of_simulated_cohorts(size, auc, coverage):
    random = np.random.default_rng(size)
    results = []
    for _ in range(1000):
        scores, truth, shift = simulate_binormal(random, size, auc)
        zone = select_thresholds(scores, truth, Targets(npv=0.98)).rule_out
        results.append(compute_true_rule_out(zone.threshold, shift) if zone else (0, 1))
    coverages, npvs = np.transpose(results)
    assert np.mean(npvs < 0.98) <= 0.05
    assert coverages.mean() >= coverage


def test_the_empirical_rule_misses_its_target_far_more_often():
    random = np.random.default_rng(2)
    missed = 0
    for _ in range(300):
        scores, truth, shift = simulate_binormal(random, 1000, 0.975)
        zone = select_thresholds(scores, truth, Targets(npv=0.98, method="empirical")).rule_out
        missed += compute_true_rule_out(zone.threshold, shift)[1] < 0.98
    assert missed > 100


def test_certified_sensitivity_and_ppv_hold_in_simulation():
    random = np.random.default_rng(3)
    low_sensitivity = low_ppv = zones = 0
    for _ in range(2000):
        scores, truth, shift = simulate_binormal(random, 600, 0.95)
        chosen = select_thresholds(scores, truth, Targets(npv=0.9, sensitivity=0.95, ppv=0.9))
        low_sensitivity += norm.sf(chosen.rule_out.threshold - shift) < 0.95
        if chosen.rule_in:
            zones += 1
            true, false = (
                0.3 * norm.sf(chosen.rule_in.threshold - shift),
                0.7 * norm.sf(chosen.rule_in.threshold),
            )
            low_ppv += true / (true + false) < 0.9
    assert max(low_sensitivity, low_ppv) <= 100
    assert zones > 1000


def test_a_score_that_is_flat_at_just_below_the_target_is_rarely_certified():
    """The hardest case for restarts: every start has a chance to pass wrongly."""
    random = np.random.default_rng(4)
    chance = np.where(np.arange(4000) < 3000, 0.0501, 0.9)
    certified = sum(
        select_thresholds(np.arange(4000), random.random(4000) < chance, Targets(npv=0.95)).rule_out
        is not None
        for _ in range(1500)
    )
    assert certified <= 75


def test_the_guarantee_holds_with_several_cases_for_each_patient():
    random = np.random.default_rng(5)
    missed = {"known": 0, "ignored": 0}
    for _ in range(600):
        scores, truth, shift = simulate_binormal(random, 400, 0.95)
        patients = np.repeat(np.arange(400), 5)
        scores = 0.3 * random.normal(size=2000) + np.sqrt(0.91) * (scores - shift * truth)[patients]
        scores += shift * truth[patients]
        for name, groups in (("known", patients), ("ignored", None)):
            targets = Targets(npv=0.95, sensitivity=0.5)  # so that the NPV is the limit
            zone = select_thresholds(scores, truth[patients], targets, groups).rule_out
            missed[name] += bool(zone) and compute_true_rule_out(zone.threshold, shift)[1] < 0.95
    assert missed["known"] <= 30 < missed["ignored"]


def test_the_guarantee_holds_for_cases_when_positive_patients_have_more_of_them():
    random = np.random.default_rng(7)
    npvs = []
    for _ in range(600):
        scores, truth, shift = simulate_binormal(random, 1500, 0.975, prevalence=0.15)
        patients = np.repeat(np.arange(1500), np.where(truth, 3, 1))
        if zone := select_thresholds(scores[patients], truth[patients], Targets(npv=0.98), patients).rule_out:
            npvs.append(compute_true_rule_out(zone.threshold, shift, prevalence=0.45 / 1.3)[1])
            assert zone.npv_lower_bound < zone.npv
    assert np.sum(np.array(npvs) < 0.98) <= 30
    assert len(npvs) > 300


def test_one_mislabelled_low_score_does_not_void_a_large_cohort():
    zone = select_thresholds(
        *build_ranked_cohort((0, 3), (1, 1), (0, 1400), (1, 600)), Targets(npv=0.98)
    ).rule_out
    assert zone.cases >= 1404


cohorts = st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=2, max_size=60).map(
    lambda cases: (np.array([score + 3 * label for score, label in cases]), np.array([y for _, y in cases]))
)


@given(cohorts, st.sampled_from([0.8, 0.9, 1.0]))
def test_empirical_zone_is_the_widest_of_all_thresholds_and_never_splits_a_tie(cohort, npv):
    scores, truth = cohort
    chosen = select_thresholds(scores, truth, Targets(npv=npv, method="empirical"))
    allowed = [t for t in np.unique(scores) if np.mean(~truth[scores <= t]) >= npv]
    usable = allowed and (chosen.auc or 0) > 0.5 and max(allowed) < scores.max()
    assert (chosen.rule_out and chosen.rule_out.threshold) == (max(allowed) if usable else None)
    if chosen.rule_out:
        assert chosen.rule_out.cases == np.sum(scores <= max(allowed))


@given(cohorts, st.randoms(use_true_random=False), st.sampled_from(["certified", "empirical"]))
def test_zones_never_overlap_and_ignore_the_order_of_rows(cohort, random, method):
    scores, truth = cohort
    targets = Targets(npv=0.6, ppv=0.6, method=method)
    order = random.sample(range(scores.size), scores.size)
    chosen = select_thresholds(scores, truth, targets)
    assert chosen == select_thresholds(scores[order], truth[order], targets)
    if chosen.rule_out and chosen.rule_in:
        assert chosen.rule_out.threshold < chosen.rule_in.threshold


def test_a_reversed_score_is_refused():
    scores, truth, _ = simulate_binormal(np.random.default_rng(6), 300, 0.9)
    with pytest.raises(CaselockError, match="wrong way"):
        select_thresholds(-scores, truth, Targets(npv=0.95))


@pytest.mark.parametrize(
    ("cohort", "targets", "cause"),
    [
        (build_ranked_cohort((0, 500)), Targets(npv=0.95), "one class"),
        ((np.zeros(500), np.arange(500) < 10), Targets(npv=0.95), "does not separate"),
        (build_ranked_cohort((0, 2000), (1, 10)), Targets(npv=0.98, method="empirical"), "rule out everyone"),
        (build_ranked_cohort((0, 2000), (1, 10)), Targets(npv=0.98), "59 positive cases"),
        (build_ranked_cohort((0, 500), (1, 200)), Targets(npv=1), "No cohort of any size"),
        (build_ranked_cohort((0, 500), (1, 50)), Targets(npv=0.95, sensitivity=0.98), "149 positive cases"),
        (build_ranked_cohort((1, 1), (0, 50), (1, 50)), Targets(npv=1, method="empirical"), "lowest scores"),
    ],
)
def test_no_zone_and_why(cohort, targets, cause):
    chosen = select_thresholds(*cohort, targets)
    assert chosen.rule_out is None
    assert cause in chosen.shortfalls[0].reason


@pytest.mark.parametrize(
    ("scores", "truth"),
    [([], []), ([np.nan, 1], [0, 1]), ([0, 1], [0, 2]), ([0, 1], [0, None]), ([0, 1], [1])],
)
def test_bad_arrays_are_refused(scores, truth):
    with pytest.raises(CaselockError):
        select_thresholds(scores, truth, Targets(npv=0.9))
