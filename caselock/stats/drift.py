"""Tests of a stream of values against a reference, with false alarms controlled over all looks."""

from collections.abc import Callable

import numpy as np
from scipy.special import gammaln, kolmogorov

from caselock.schemas.safety import Shift
from caselock.stats.arrays import Flags, Floats
from caselock.stats.binomial import compute_p_value

WINDOWS = 50 * 2 ** np.arange(8)
_MIN_DISTANCE = 0.1
_MIN_FRACTION_CHANGE = 0.05


def detect_value_shift(reference: Floats, stream: Floats, alpha: float) -> Shift | None:
    """Return the medians if Kolmogorov-Smirnov tests at `alpha` tell the recent `stream` from `reference`."""
    ordered = np.sort(reference)

    def test_window(window: Floats) -> float:
        window = np.sort(window)
        distance = max(
            np.abs(
                np.searchsorted(ordered, window, side) / ordered.size
                - np.searchsorted(window, window, side) / window.size
            ).max()
            for side in ("left", "right")
        )
        size = ordered.size * window.size / (ordered.size + window.size)
        return float(kolmogorov(distance * np.sqrt(size))) if distance >= _MIN_DISTANCE else 1.0

    return _scan_windows(stream, alpha, test_window, float(np.median(reference)), np.median)


def detect_fraction_shift(reference: Flags, stream: Flags, alpha: float) -> Shift | None:
    """Return the fractions if Fisher's exact tests at `alpha` tell the recent `stream` from `reference`."""

    def test_window(window: Floats) -> float:
        if abs(window.mean() - reference.mean()) < _MIN_FRACTION_CHANGE:
            return 1.0
        return _compute_fisher_p_value(int(window.sum()), window.size, int(reference.sum()), reference.size)

    return _scan_windows(stream.astype(np.float64), alpha, test_window, float(reference.mean()), np.mean)


def _compute_fisher_p_value(hits: int, size: int, other_hits: int, other_size: int) -> float:
    """Two-sided, as `scipy.stats.fisher_exact`, whose import would take a third of a report's time."""
    total = hits + other_hits
    possible = np.arange(max(0, total - other_size), min(size, total) + 1)
    cells = np.array([possible, size - possible, total - possible, other_size - total + possible])
    logs = -gammaln(cells + 1).sum(0)
    probabilities = np.exp(logs - logs.max())
    return float(probabilities[logs <= logs[possible == hits] + 1e-7].sum() / probabilities.sum())


def detect_excess_fraction(limit: float, stream: Flags, alpha: float) -> Shift | None:
    """Return the fractions if one-sided binomial tests at `alpha` put the recent `stream` above `limit`."""

    def test_window(window: Floats) -> float:
        return float(compute_p_value(window.sum(), window.size, limit))

    return _scan_windows(stream.astype(np.float64), alpha, test_window, limit, np.mean)


def _scan_windows(
    stream: Floats,
    alpha: float,
    test: Callable[[Floats], float],
    before: float,
    summarise: Callable[[Floats], np.floating],
) -> Shift | None:
    """Cut the stream into blocks of each window size, and test the latest whole block of each.

    Block j gets 1 / (j (j + 1)) of its size's share of `alpha`. Those sum to 1, and a block gives the same
    answer at every look, so the chance of ever raising a false alarm is at most `alpha`.
    """
    for size in WINDOWS[stream.size >= WINDOWS]:
        blocks = stream.size // size
        window = stream[(blocks - 1) * size : blocks * size]
        if (p := test(window)) <= alpha / (WINDOWS.size * blocks * (blocks + 1)):
            return Shift(cases=int(size), before=before, now=float(summarise(window)), p_value=p)
    return None
