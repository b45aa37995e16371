import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import fisher_exact, ks_2samp, kstwobign

from caselock.stats.drift import (
    _compute_fisher_p_value,
    detect_excess_fraction,
    detect_fraction_shift,
    detect_value_shift,
)


def test_agrees_with_scipys_kolmogorov_smirnov_distance():
    random = np.random.default_rng(0)
    reference, stream = random.integers(0, 9, 200) * 1.0, random.integers(4, 12, 50) * 1.0
    expected = kstwobign.sf(ks_2samp(reference, stream).statistic * np.sqrt(200 * 50 / 250))
    assert detect_value_shift(reference, stream, 0.05).p_value == pytest.approx(expected)


def test_false_alarms_stay_within_alpha_over_all_looks():
    random = np.random.default_rng(1)
    alarms = np.zeros(3)
    for _ in range(100):
        reference, stream = random.random(300), random.random(1500)
        looks = [stream[:size] for size in range(50, 1501, 50)]
        alarms += [
            any(detect_value_shift(reference, look, 0.05) for look in looks),
            any(detect_fraction_shift(reference < 0.6, look < 0.6, 0.05) for look in looks),
            any(detect_excess_fraction(0.05, look < 0.05, 0.05) for look in looks),
        ]
    assert alarms.max() <= 5


def test_a_recent_shift_is_found_after_a_long_steady_run():
    random = np.random.default_rng(2)
    stream = np.concatenate([random.normal(size=5000), random.normal(1, size=400)])
    assert detect_value_shift(random.normal(size=500), stream, 0.005).now > 0.7


@given(*[st.integers(0, 400)] * 4)
def test_fishers_test_agrees_with_scipy(a, b, c, d):
    assert _compute_fisher_p_value(a, a + b, c, c + d) == pytest.approx(
        fisher_exact([[a, b], [c, d]]).pvalue, rel=1e-8
    )
