"""The safety tests of a zone, of a second review and of the prevalence, from outcomes that arrive late.

A pending outcome counts against whichever claim is tested. The evidence is then never higher than complete
data would give, whatever determines when outcomes arrive.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from caselock.schemas.safety import HarmTest, Measure, RateTest, Stratum, Verdict
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.sequential import (
    MAX_LOG_EVIDENCE,
    Bets,
    compute_harm_evidence,
    compute_safety_evidence,
)

PATIENTS_PER_YEAR = 3650
"""All tests of a zone together alarm falsely with probability `alpha` in this many patients of the zone."""
FIRST_CALL_MISSES_PER_YEAR = 100

# The fractions of alpha: for all patients, and for the strata of each of the two stratifying columns.
_ALPHA_FRACTIONS: dict[Measure, tuple[float, float]] = {
    "error_rate": (0.54, 0.13),
    "sensitivity": (0.14, 0.03),
}
_INITIAL_FRACTION = 0.15
_STRATA_WITH_INITIAL_WEIGHT = 8
# Errors that come to light outside the audit sample have a test of their own, with this part of the weight.
_UNSAMPLED_FRACTION = 0.2
# CUSUM values. One error adds 0.9, so the audit grows after two errors close together.
_AUDIT_CUSUM, _STRATUM_AUDIT_CUSUM, _WARNING_CUSUM = 1.2, 2.0, 3.0
# "Recent" is the number of patients in which the tolerated rate gives this many errors: 500 at 2%.
_RECENT_ERRORS = 10


@dataclass(frozen=True)
class ZoneHistory:
    """One element for each patient, in the order of their first decisions.

    Attributes:
        in_zone: The patient has a case in the zone.
        error: The outcome of such a case shows that it is in the wrong zone.
        pending: The patient is in the sample, has no known error, and an outcome is still awaited.
        overdue: The awaited outcome should have arrived.
        detected: The patient has a positive case outside the zone, and no error.
        sampled: The patient's cases are read: always outside the zone, and at random inside it.
        probability: The probability of `sampled`, where there was a draw; otherwise NaN.
    """

    in_zone: Flags
    error: Flags
    pending: Flags
    overdue: Flags
    detected: Flags
    sampled: Flags
    probability: Floats

    def __getitem__(self, index: Flags | Ints | slice) -> Self:
        if isinstance(index, np.ndarray) and index.dtype == np.bool_:
            index = np.flatnonzero(index)  # once for all the arrays
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))


@dataclass(frozen=True)
class _Design:
    """One test for harm. `weights` has an element for each of its patients."""

    measure: Measure
    limit: float
    weights: Floats
    initial_weight: float
    stratum: Stratum | None = None
    unsampled_fraction: float = _UNSAMPLED_FRACTION


def monitor_zone(
    history: ZoneHistory,
    tolerated: float,
    sensitivity: float | None = None,
    alpha: float = 0.05,
    strata: Mapping[str, tuple[Ints, list[str]]] | None = None,
) -> RateTest:
    """Test a zone's error rate and sensitivity, for all patients and in each stratum.

    Args:
        history: The patients that the lock scored.
        tolerated: The highest allowed fraction of errors among the zone's patients.
        sensitivity: The lowest allowed fraction of positive patients outside the zone; None to omit the test.
        alpha: The probability of a false `harmful` verdict in `PATIENTS_PER_YEAR`, over all tests together,
            and of ever giving a false `acceptable` verdict.
        strata: For at most two columns: each patient's index into the column's names (-1 if the value is
            missing), and those names.

    Returns:
        The verdict, with the tests for all patients and those strata's tests that show signs of harm.
    """
    limits = _build_limits(tolerated, sensitivity)
    tests = [
        _run_test(patients, design, alpha)
        for patients, _, design in _design_tests(history, limits, strata or {})
        if design.stratum is None or patients.error.any()
    ]

    zone = history[history.in_zone]
    safety = _compute_zone_safety(zone, tolerated) if tolerated else 1.0
    is_recently_safe = _is_recent_rate_within(zone, tolerated) and (
        sensitivity is None or _is_recent_sensitivity_within(history, limits["sensitivity"])
    )
    verdict: Verdict = "insufficient_evidence"
    if any(test.state == "harmful" for test in tests):
        verdict = "harmful"
    elif safety >= 1 / alpha and is_recently_safe and all(test.state != "warning" for test in tests):
        verdict = "acceptable"
    return RateTest(
        verdict=verdict,
        tolerated_rate=tolerated,
        evidence_of_harm=max(test.evidence for test in tests),
        evidence_of_safety=safety,
        evidence_needed=1 / alpha,
        patients=zone.error.size,
        sampled=int(zone.sampled.sum()),
        errors=int(zone.error.sum()),
        pending=int(zone.pending.sum()),
        tests=tuple(test for test in tests if test.stratum is None or test.state != "quiet"),
    )


def trace_zone(
    history: ZoneHistory,
    intervals: Ints,
    tolerated: float,
    sensitivity: float | None = None,
    strata: Mapping[str, tuple[Ints, list[str]]] | None = None,
) -> dict[Stratum | None, dict[int, float]]:
    """Return the evidence of harm of `monitor_zone`'s tests in each interval, overall and by stratum.

    An interval's value is the highest of any test after an error in it or after its last patient. `intervals`
    has each patient's interval, in ascending order. The other arguments are those of `monitor_zone`.
    """
    traces: dict[Stratum | None, dict[int, float]] = {}
    limits = _build_limits(tolerated, sensitivity)
    for patients, members, design in _design_tests(history, limits, strata or {}):
        numbers = intervals[members]
        indices = np.flatnonzero(patients.error | (np.diff(numbers, append=-1) != 0))
        trace = traces.setdefault(design.stratum, {})
        evidence, _ = _compute_evidence(patients, design, indices, with_cusum=False)
        for number, value in zip(numbers[indices].tolist(), evidence.tolist(), strict=True):
            trace[number] = max(trace.get(number, 0.0), value)
    return traces


def monitor_second_review(history: ZoneHistory, minimum: float, alpha: float = 0.05) -> HarmTest:
    """Test whether a second review flags less than the `minimum` fraction of the positive patients.

    The zone of `history` is the unflagged cases. The test alarms falsely with probability `alpha` in
    `FIRST_CALL_MISSES_PER_YEAR` positive patients.
    """
    weights = (history.error | history.detected) * (1 - _INITIAL_FRACTION) / FIRST_CALL_MISSES_PER_YEAR
    # Unflagged cases are often diagnosed again in routine work, so those outside the sample weigh more.
    design = _Design("rescue_rate", round(1 - minimum, 12), weights, _INITIAL_FRACTION, None, 0.5)
    return _run_test(history, design, alpha)


def is_prevalence_exceeded(positive: Flags, limit: float, alpha: float = 0.05) -> bool:
    """Return whether the latest `PATIENTS_PER_YEAR` patients show a prevalence above `limit`.

    `positive` is in the order of the decisions, and is false where the outcome is not known. The alarm is
    false with probability `alpha` in `PATIENTS_PER_YEAR` patients.
    """
    recent = positive[-PATIENTS_PER_YEAR:]
    if not recent.any():
        return False
    bets, weights = (
        Bets.from_errors(recent, np.ones_like(recent), limit),
        np.full(recent.size, 1 / PATIENTS_PER_YEAR),
    )
    return bool(compute_harm_evidence(bets, weights, 0, np.flatnonzero(recent)).max() >= 1 / alpha)


def _build_limits(tolerated: float, sensitivity: float | None) -> dict[Measure, float]:
    limits: dict[Measure, float] = {"error_rate": tolerated}
    return limits if sensitivity is None else limits | {"sensitivity": round(1 - sensitivity, 12)}


def _design_tests(
    history: ZoneHistory, limits: Mapping[Measure, float], strata: Mapping[str, tuple[Ints, list[str]]]
) -> Iterator[tuple[ZoneHistory, Ints | slice, _Design]]:
    """Yield each test's patients, their indices and its design. A measure's test of all patients is first."""
    weights = history.in_zone * (1 - _INITIAL_FRACTION) / PATIENTS_PER_YEAR
    # A column's weight goes to the overall test while that column does not yet divide the patients.
    unused_columns = np.full(weights.size, 2.0)
    groups = []
    for column, (codes, names) in strata.items():
        is_dividing = np.logical_or.accumulate(codes != codes[:1]) & (codes >= 0)
        unused_columns -= is_dividing
        for rank, members in enumerate(_split_strata(codes) if is_dividing.any() else ()):
            initial = _INITIAL_FRACTION * (rank < _STRATA_WITH_INITIAL_WEIGHT) / _STRATA_WITH_INITIAL_WEIGHT
            stratum = Stratum(column=column, name=names[codes[members[0]]])
            groups.append(
                (history[members], members, weights[members] * is_dividing[members], initial, stratum)
            )
    for measure, limit in limits.items():
        overall_fraction, column_fraction = _ALPHA_FRACTIONS[measure]
        overall_weights = weights * (overall_fraction + unused_columns * column_fraction)
        initial = overall_fraction * _INITIAL_FRACTION
        yield history, slice(None), _Design(measure, limit, overall_weights, initial)
        for patients, members, group_weights, initial, stratum in groups:
            design = _Design(
                measure, limit, column_fraction * group_weights, column_fraction * initial, stratum
            )
            yield patients, members, design


def _split_strata(codes: Ints) -> list[Ints]:
    """Return the indices of the patients of each non-negative code, in the order of first appearance."""
    narrow_codes = codes.astype(np.min_scalar_type(-codes.max() - 1))  # NumPy radix-sorts up to 16 bits
    order = np.argsort(narrow_codes, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(narrow_codes[order])) + 1)
    return sorted((group for group in groups if codes[group[0]] >= 0), key=lambda group: group[0])


def _compute_evidence(
    history: ZoneHistory, design: _Design, indices: Ints, with_cusum: bool = True
) -> tuple[Floats, float]:
    """Return the evidence after the patients at `indices`, which include every error, and the last CUSUM."""
    if not (design.limit and indices.size):
        return history.error[indices] * np.exp(MAX_LOG_EVIDENCE), 0.0
    build_bets = _build_rate_bets if design.measure == "error_rate" else _build_sensitivity_bets
    unsampled = design.unsampled_fraction
    fractions = (1.0,) if history.sampled.all() else (unsampled, 1 - unsampled)
    evidence, cusum = np.zeros(indices.size), 0.0
    for fraction, is_sample in zip(fractions, (False, True), strict=False):
        worst_case, known = build_bets(history, design.limit, is_sample)
        evidence += fraction * compute_harm_evidence(
            worst_case, design.weights, design.initial_weight, indices
        )
        cusum = max(cusum, known.compute_cusum()) if with_cusum else 0.0
    return evidence, cusum


def _run_test(history: ZoneHistory, design: _Design, alpha: float) -> HarmTest:
    measure, stratum = design.measure, design.stratum
    trials = history.in_zone if measure == "error_rate" else history.error | history.detected
    errors = np.flatnonzero(history.error)
    evidence, cusum = _compute_evidence(history, design, errors)
    alarms = errors[evidence >= 1 / alpha]
    audit_cusum = _STRATUM_AUDIT_CUSUM if stratum else _AUDIT_CUSUM
    state = "warning" if cusum >= _WARNING_CUSUM else "elevated" if cusum >= audit_cusum else "quiet"
    return HarmTest(
        measure=measure,
        stratum=stratum,
        state="harmful" if alarms.size else state,
        tolerated_rate=design.limit,
        trials=int(trials.sum()),
        errors=int(history.error.sum()),
        evidence=float(evidence.max(initial=0)),
        trials_at_alarm=int(trials[: alarms[0] + 1].sum()) if alarms.size else None,
    )


def _build_rate_bets(history: ZoneHistory, limit: float, is_sample: bool) -> tuple[Bets, Bets]:
    """Return the bets on the sample, or else on all patients: with pending outcomes as correct, and
    without.
    """
    observed = history.in_zone & history.sampled if is_sample else history.in_zone
    worst_case = Bets.from_errors(history.error, observed, limit)
    return worst_case, Bets(worst_case.gains * ~history.pending, limit)


def _build_sensitivity_bets(history: ZoneHistory, limit: float, is_sample: bool) -> tuple[Bets, Bets]:
    """As `_build_rate_bets`, over the positive patients.

    A sampled error stands for `1 / probability` errors. The bet is scaled by the previous draw's probability,
    which is known in advance, so that it stays close to the likelihood ratio.
    """
    errors = _weight_sampled_errors(history) if is_sample else history.error
    scale = _get_previous_probabilities(history) if is_sample else 1
    gains = errors * ((1 - limit) / limit) - history.detected
    # An outcome that is awaited outside the zone may be a detected positive.
    is_possibly_detected = history.pending & ~(history.in_zone | history.overdue | history.detected)
    return Bets(scale * (gains - is_possibly_detected), limit), Bets(scale * gains, limit)


def _weight_sampled_errors(history: ZoneHistory) -> Floats:
    return np.asarray((history.error & history.sampled) / np.fmin(history.probability, 1))


def _get_previous_probabilities(history: ZoneHistory) -> Floats:
    draws = np.flatnonzero(~np.isnan(history.probability))
    run_lengths = np.diff(draws, prepend=-1, append=history.probability.size - 1)
    return np.repeat(np.append(1.0, history.probability[draws]), run_lengths)


def _compute_zone_safety(zone: ZoneHistory, tolerated: float) -> float:
    """Safety needs a prefix that is safe at worst and has every overdue patient, and a safe known total."""
    sample = zone[zone.sampled]
    overdue_end = int(np.flatnonzero(sample.pending & sample.overdue).max(initial=-1)) + 1
    worst_case = compute_safety_evidence(sample.error | sample.pending, tolerated, overdue_end)
    return min(worst_case, compute_safety_evidence(sample.error, tolerated, sample.error.size))


def _is_recent_rate_within(zone: ZoneHistory, tolerated: float) -> bool:
    is_resolved = zone.sampled & (~zone.pending | zone.overdue)
    recent = (zone.error | zone.pending)[is_resolved][-round(_RECENT_ERRORS / (tolerated or 1)) :]
    return bool(recent.sum() <= tolerated * recent.size)


def _is_recent_sensitivity_within(history: ZoneHistory, limit: float) -> bool:
    errors = _weight_sampled_errors(history)
    positives = errors + history.detected
    expected_errors = limit * positives * _get_previous_probabilities(history)
    is_recent = expected_errors[::-1].cumsum()[::-1] <= _RECENT_ERRORS
    return bool(errors[is_recent].sum() <= limit * positives[is_recent].sum())
