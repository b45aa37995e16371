"""The evidence of harm of a lock's tests, interval by interval."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import polars as pl

from caselock.policies.rates import select_first_cases
from caselock.schemas.safety import ActingZone, Stratum
from caselock.schemas.timeline import EvidencePoint
from caselock.stats.surveillance import trace_zone
from caselock.storage.controls import Controls
from caselock.tasks.monitoring.calendar_axis import CalendarAxis
from caselock.tasks.monitoring.stopping_rule import SafetyCases, build_test_inputs

_EARLIER_INTERVAL = -2
"""That of the patients who enter the tests before the part that is shown."""


def trace_evidence(
    tested: SafetyCases,
    controls: Controls,
    zone: ActingZone,
    axis: CalendarAxis,
    case_time: pl.Expr,
    span: tuple[int, int],
) -> Iterator[tuple[Stratum | None, EvidencePoint]]:
    """Yield the evidence of the tests of `zone`, for all cases (None) and for each site and scanner.

    Args:
        tested: One lock's cases.
        controls: The changes. Each suspension and resumption changes the cases that are tested.
        zone: One of the lock's zones.
        axis: The intervals.
        case_time: A case's time on `axis`.
        span: Yield only the evidence after the first event, up to the second.
    """
    lock, (after, last) = tested.stored.lock, span
    tolerated = lock.stopping_rule.tolerated[zone]
    sensitivity = lock.monitored_sensitivity if zone == "rule_out" else None
    changes = [
        change.event
        for change in controls.changes
        if (change.endpoint, change.value) == (lock.endpoint, zone) and after < change.event <= last
    ]
    for since, until in pairwise([after, *changes, last + 1]):
        cases, _ = tested.split_cases(controls.truncate_before(until), zone)
        cases = cases.filter(pl.col("event") < until)
        # The tests take cases in the order of their decisions, in which accession times may go back.
        first_cases = select_first_cases(cases.select("event", "patient", time=case_time.cum_max()))
        is_shown = (first_cases["event"] > since).to_numpy()
        if not is_shown.any():
            continue
        history, strata = build_test_inputs(cases, zone)
        intervals = axis.find_intervals(first_cases["time"]).clip(0, axis.interval_count - 1).to_numpy()
        intervals = np.where(is_shown, intervals, _EARLIER_INTERVAL)
        for stratum, trace in trace_zone(history, intervals, tolerated, sensitivity, strata).items():
            for index in sorted(trace.keys() - {_EARLIER_INTERVAL}):
                start, end = axis.edges[index : index + 2]
                point = EvidencePoint(
                    start=start, end=end, zone=zone, since_event=since, evidence=trace[index]
                )
                yield stratum, point
