"""An endpoint's rates and evidence of harm over time, with its locks and suspensions."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cache
from itertools import pairwise
from typing import get_args

import numpy as np
import polars as pl

from caselock.policies import build_policy
from caselock.policies.matching import normalize_values
from caselock.policies.rates import STRATUM_COLUMNS
from caselock.reports.changes import describe_change, describe_lock_event, name_signatories
from caselock.schemas.lock import Lock
from caselock.schemas.monitoring import Evidence
from caselock.schemas.safety import Stratum
from caselock.schemas.thresholds import Proportion
from caselock.schemas.timeline import EvidencePoint, Marker, Timeline, TimePoint, TimeSeries
from caselock.stats import proportion
from caselock.stats.arrays import Flags, Ints, as_patients
from caselock.tasks.monitoring.calendar_axis import CalendarAxis, build_case_time
from caselock.tasks.monitoring.evidence_trace import trace_evidence
from caselock.tasks.monitoring.performance import select_missed_decisions
from caselock.tasks.monitoring.snapshot import Snapshot
from caselock.tasks.monitoring.stopping_rule import SafetyCases
from caselock.tasks.monitoring.strata import normalize_cells

LockCases = Sequence[tuple[SafetyCases, pl.DataFrame]]
_MAX_STRATA = 24
_PATIENT_SAMPLE_SIZE = 1000
_KIND = pl.col("counted_as")


def build_timeline(
    moment: Snapshot, lock_cases: LockCases, strata: Sequence[Stratum], span: tuple[int, int] | None = None
) -> Timeline | None:
    """Return one endpoint's timeline, or None if it has no zone or has decided none of the study's cases.

    Args:
        moment: The state of the study.
        lock_cases: For each lock, its tested cases and its frame from `read_counted_decisions`.
        strata: The result of `list_named_strata` for those frames.
        span: Cover only the decisions and changes after the first event, up to the second.
    """
    after, last = span or (0, moment.event)
    lock_cases = [pair for pair in lock_cases if build_policy(pair[0].stored.lock.settings).sorts_cases]
    if not any(tested.stored.lock.stopping_rule.tolerated for tested, _ in lock_cases):
        return None
    case_time = build_case_time([rows for _, rows in lock_cases])
    frames = {
        tested.stored.lock_id: _select_cases(rows, case_time, after, last) for tested, rows in lock_cases
    }
    if not any(frame.height for frame in frames.values()):
        return None
    times = pl.concat(frame.select("event", "time") for frame in frames.values())
    axis = CalendarAxis.from_times(times["time"], moment.study.settings.study.time_zone)
    frames = {
        lock_id: frame.with_columns(interval=axis.find_intervals(frame["time"]).clip(0)).sort(
            "interval", maintain_order=True
        )
        for lock_id, frame in frames.items()
    }

    get_key = cache(_get_key)
    evidence: dict[tuple[str, str] | None, list[EvidencePoint]] = {}
    for tested, _ in lock_cases:
        # Decisions in shadow count as evidence, but are not drawn over those of the released lock.
        first = frames[tested.stored.lock_id].select(pl.col("event").min()).item()
        for zone in tested.stored.lock.stopping_rule.tolerated if first else ():
            for stratum, point in trace_evidence(
                tested, moment.controls, zone, axis, case_time, (first - 1, last)
            ):
                evidence.setdefault(get_key(stratum), []).append(point)
    min_size = moment.study.settings.monitoring.min_group_size
    series = []
    for stratum in (None, *_list_strata(strata, list(frames.values()))):
        key = _get_key(stratum)
        points = [
            point
            for lock_id, frame in frames.items()
            for point in _build_points(
                frame.filter(pl.col(key[0]) == key[1]) if key else frame, lock_id, axis, min_size
            )
        ]
        if points or stratum is None:
            points.sort(key=lambda point: (point.start, point.end))
            series.append(
                TimeSeries(stratum=stratum, points=tuple(points), evidence=tuple(evidence.get(key, ())))
            )
    current = lock_cases[-1][0].stored.lock
    return Timeline(
        interval=axis.interval,
        start=axis.edges[0],
        end=axis.edges[-1],
        time_zone=axis.time_zone,
        series=tuple(series),
        markers=tuple(_build_markers(moment, current.endpoint, times, axis, after, last)),
        targets=_list_targets(current),
        evidence_needed=1 / current.stopping_rule.alpha,
    )


def _get_key(stratum: Stratum | None) -> tuple[str, str] | None:
    return (stratum.column, normalize_values([stratum.name])[0]) if stratum else None


def _select_cases(decisions: pl.DataFrame, case_time: pl.Expr, after: int, last: int) -> pl.DataFrame:
    """A replaced decision is kept only if it is a missed positive, and then enters no rate."""
    decisions = decisions.filter(pl.col("event").is_between(after, last, closed="right"), external=False)
    is_missed = pl.col("decision_id").is_in(select_missed_decisions(decisions)["decision_id"].implode())
    ruled_out = pl.col("zone") == "rule_out"
    is_reread = pl.col("second_review") | pl.col("second_review_audited").fill_null(False)
    return decisions.select(
        "event",
        "patient",
        "weight",
        *(normalize_cells(decisions[column]) for column in STRATUM_COLUMNS),
        time=case_time,
        counted=_KIND != "replaced",
        known=_KIND.is_in(get_args(Evidence)),
        pending=_KIND == "pending",
        positive=pl.col("label").fill_null(False),
        missed=is_missed,
        ruled_out=ruled_out,
        ruled_in=pl.col("zone") == "rule_in",
        to_read=~ruled_out | pl.col("audited").fill_null(False) | is_reread,
    ).filter(pl.col("counted") | pl.col("missed"))


def _list_strata(strata: Sequence[Stratum], frames: list[pl.DataFrame]) -> Iterator[Stratum]:
    """Yield the largest `strata` of each column that divides the cases."""
    for column in STRATUM_COLUMNS:
        cells = pl.concat(frame[column] for frame in frames)
        if (cells != cells[0]).any():
            yield from [stratum for stratum in strata if stratum.column == column][:_MAX_STRATA]


def _build_points(
    cases: pl.DataFrame, lock_id: str, axis: CalendarAxis, min_size: int
) -> Iterator[TimePoint]:
    """Yield the points of one lock's `cases`, which are sorted by interval."""
    intervals, patients = cases["interval"].to_numpy(), cases["patient"].to_numpy()
    for start, end in pairwise(_find_boundaries(intervals, patients, min_size)):
        yield TimePoint.model_validate(
            {
                "start": axis.edges[intervals[start]],
                "end": axis.edges[intervals[end - 1] + 1],
                "lock_id": lock_id,
                **_measure_cases(cases[start:end]),
            }
        )


def _find_boundaries(intervals: Ints, patients: Ints, min_size: int) -> list[int]:
    """Return the row indices that cut between intervals and leave `min_size` patients in each part."""
    boundaries = [0]
    for end in (np.flatnonzero(np.diff(intervals, append=-1)) + 1).tolist():
        part = patients[boundaries[-1] : end]
        if any(np.unique(sample).size >= min_size for sample in (part[:_PATIENT_SAMPLE_SIZE], part)):
            boundaries.append(end)
    return [*boundaries[:-1], intervals.size] if len(boundaries) > 1 else []


def _measure_cases(cases: pl.DataFrame) -> dict[str, object]:
    counted, known, positive, ruled_out, ruled_in, to_read = (
        cases[name].to_numpy()
        for name in ("counted", "known", "positive", "ruled_out", "ruled_in", "to_read")
    )
    weights = cases["weight"].to_numpy()
    numbers = as_patients(cases["patient"].to_numpy(), cases.height)
    patients = numbers if numbers.max() + 1 < cases.height else None

    def estimate_rate(
        success: Flags, among: Flags, is_weighted: bool = True, largest: float = 1
    ) -> Proportion | None:
        return proportion(
            success[among],
            None if patients is None else patients[among],
            weights=weights[among] if is_weighted else None,
            largest_weight=largest,
        )

    return {
        "cases": int(counted.sum()),
        "ruled_out": int((counted & ruled_out).sum()),
        "to_read": int((counted & to_read).sum()),
        "pending": cases["pending"].sum(),
        "missed_positives": cases["missed"].sum(),
        "npv": estimate_rate(~positive, known & ruled_out),
        "sensitivity": estimate_rate(~ruled_out, known & positive, largest=float(weights.max())),
        "specificity": estimate_rate(ruled_out, known & ~positive, largest=float(weights.max())),
        "ppv": estimate_rate(positive, known & ruled_in),
        "coverage": estimate_rate(ruled_out, counted, is_weighted=False),
        "workload": estimate_rate(to_read, counted, is_weighted=False),
    }


def _build_markers(
    moment: Snapshot, endpoint: str, times: pl.DataFrame, axis: CalendarAxis, after: int, last: int
) -> list[Marker]:
    """`times` has the `event` and the `time` of each decision."""
    batches = times.group_by("event").agg(first=pl.min("time"), last=pl.max("time")).sort("event")

    def find_position(event: int, at: datetime) -> datetime:
        earlier, later = (batches.filter(side) for side in (pl.col("event") < event, pl.col("event") > event))
        # It lies between the cases decided before it and the next ones.
        at = max([min([at, *later["first"].head(1)]), *earlier["last"].top_k(1)])
        return min(max(at, axis.get_edge_time(0)), axis.get_edge_time(-1))

    events: dict[int, dict[str, object]] = {
        stored.event: {
            "at": stored.lock.locked_at,
            "kind": "lock",
            "description": describe_lock_event(endpoint, stored.lock_id, stored.made_as_shadow),
            "by": stored.lock.locked_by,
        }
        for stored in moment.locks
        if stored.lock.endpoint == endpoint
    }
    kinds = {"suspend": "suspension", "resume": "resumption", "mode": "mode", "release": "lock"}
    for change in moment.controls.changes:
        if change.kind in kinds and change.endpoint in (None, endpoint):
            events[change.event] = {
                "at": change.at,
                "kind": "suspension" if change.value == "suspended" else kinds[change.kind],
                "description": describe_change(change),
                "by": name_signatories(change),
            }
    markers = [Marker.model_validate(fields | {"position": fields["at"]}) for fields in events.values()]
    return [
        marker.model_copy(update={"position": find_position(event, marker.at)})
        for event, marker in sorted(zip(events, markers, strict=True), key=lambda pair: pair[0])
        if after < event <= last
    ]


def _list_targets(lock: Lock) -> dict[str, float]:
    tolerated, targets = lock.stopping_rule.tolerated, dict[str, float]()
    if "rule_out" in tolerated:
        targets |= {"npv": 1 - tolerated["rule_out"], "sensitivity": lock.monitored_sensitivity}
    return targets | ({"ppv": 1 - tolerated["rule_in"]} if "rule_in" in tolerated else {})
