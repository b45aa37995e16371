"""One endpoint's part of the monitoring report."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from itertools import zip_longest

import polars as pl

from caselock.policies import build_policy
from caselock.schemas.lock import StoredLock
from caselock.schemas.monitoring import EndpointMonitoring, Period
from caselock.schemas.safety import Drift
from caselock.storage import batches, decisions
from caselock.storage.cases import read_calibration_cases
from caselock.storage.id_index import CASE_NUMBER
from caselock.storage.ledger import Ledger
from caselock.storage.locks import Activation, EndpointLocks
from caselock.storage.outcomes import count_amended_members, get_event_time, get_last_event
from caselock.tasks.monitoring.counting import add_shadow_decisions, read_counted_decisions
from caselock.tasks.monitoring.drift import find_drift, list_watched_inputs
from caselock.tasks.monitoring.endpoint_cache import Detail
from caselock.tasks.monitoring.new_values import WATCHED_COLUMNS, list_new_values
from caselock.tasks.monitoring.performance import summarise_period
from caselock.tasks.monitoring.shadow import compare_shadow
from caselock.tasks.monitoring.snapshot import Snapshot, find_event_before
from caselock.tasks.monitoring.stopping_rule import (
    SafetyCases,
    select_worst_verdict,
)
from caselock.tasks.monitoring.strata import list_named_strata
from caselock.tasks.monitoring.timeline import LockCases, build_timeline
from caselock.tasks.scoring.decision_rule import get_audit_probability
from caselock.tasks.study import SOURCE_COLUMNS


def monitor_endpoint(
    ledger: Ledger,
    moment: Snapshot,
    name: str,
    roles: EndpointLocks,
    identifiers: bool,
    span: tuple[int, int] | None,
    detail: Detail,
) -> EndpointMonitoring:
    """Return the figures of the endpoint `name`, whose locks have `roles`, and limit the expiry of `moment`.

    `build_monitoring` documents the other parameters.
    """
    study, lock_cases = moment.study, _read_lock_cases(ledger, moment, roles, identifiers)
    suspensions = moment.controls.get_suspensions(name)
    is_harmful = any(suspension.zone != "all" for suspension in suspensions)
    current, rows = roles.current, lock_cases[-1][1] if lock_cases else pl.DataFrame()
    # The periods and the timeline take most of the time, and do not read the ledger.
    with ThreadPoolExecutor(2) as pool:
        period_futures = [
            pool.submit(_summarise_lock, moment, tested, counted, following, identifiers, span, detail)
            for (tested, counted), following in zip_longest(lock_cases, roles.activations[1:])
        ]
        strata = list_named_strata(study, [rows for _, rows in lock_cases])
        timeline = (
            pool.submit(build_timeline, moment, lock_cases, strata, span)
            if detail == Detail.TIMELINE
            else None
        )
        drift = _find_lock_drift(ledger, moment, current, rows) if current else ()
        version_counts = _count_versions(
            ledger, moment, name, roles.activations[0].stored.lock.locked_at if current else None
        )
        periods = [future.result() for future in reversed(period_futures)]
        return EndpointMonitoring(
            endpoint=name,
            verdict="harmful"
            if is_harmful
            else select_worst_verdict(period.verdict for period in periods[:1]),
            suspended_zones=moment.controls.get_suspended_zones(name),
            suspensions=suspensions,
            new_values=tuple(
                list_new_values(ledger, roles.activations[-1], moment.controls, rows) if current else ()
            ),
            shadow=compare_shadow(ledger, moment, roles.shadow, current, rows) if roles.shadow else None,
            audit_probability=get_audit_probability(study, moment.controls, name),
            **version_counts,
            outcomes_without_case=decisions.count_outcomes_without_case(ledger, name, moment.event),
            periods=tuple(periods),
            drift=drift,
            named_strata=strata,
            missed_after_resumption=_count_misses_after_resumption(ledger, moment, name, lock_cases),
            calibration_amended=count_amended_members(ledger, current.event, name, moment.event)
            if current
            else 0,
            timeline=timeline.result() if timeline else None,
        )


def _read_lock_cases(ledger: Ledger, moment: Snapshot, roles: EndpointLocks, identifiers: bool) -> LockCases:
    """Return, for each lock that has been current, its tested cases and its counted decisions."""
    lock_cases = []
    for activation in roles.activations:
        stored, is_current = activation.stored, activation is roles.activations[-1]
        columns = [
            *(list_watched_inputs(stored.lock) if is_current else ()),
            *build_policy(stored.lock.settings).case_columns,
            *moment.study.group_columns,
            *WATCHED_COLUMNS,
        ]
        rows = read_counted_decisions(ledger, stored, moment.event, columns, with_identifiers=identifiers)
        evidence = add_shadow_decisions(ledger, stored, moment.event, columns, rows) if is_current else rows
        tested = SafetyCases.from_decisions(moment.study, stored, evidence, moment.time, expiry=moment.expiry)
        lock_cases.append((tested, rows))
    return lock_cases


def _summarise_lock(
    moment: Snapshot,
    tested: SafetyCases,
    rows: pl.DataFrame,
    following: Activation | None,
    identifiers: bool,
    span: tuple[int, int] | None,
    detail: Detail,
) -> Period:
    controls = moment.controls.truncate_before(following.event) if following else moment.controls
    return summarise_period(
        moment.study,
        tested,
        rows.filter(pl.col("event").is_between(*span, closed="right")) if span else rows,
        tested.assess_zones(controls),
        following.at if following else None,
        identifiers,
        _count_earlier_misses(rows, span) if span else 0,
        with_breakdowns=detail >= Detail.BREAKDOWNS,
    )


def _find_lock_drift(
    ledger: Ledger, moment: Snapshot, stored: StoredLock, rows: pl.DataFrame
) -> tuple[Drift, ...]:
    source_names = {column.name for column in SOURCE_COLUMNS}
    sources = [column for column in moment.study.group_columns if column.name in source_names]
    return find_drift(
        stored.lock,
        read_calibration_cases(ledger, stored.event, [*sources, *list_watched_inputs(stored.lock)]),
        rows,
        batches.read_first_case_rows(ledger, stored.event, moment.event, sources),
        moment.study.settings.monitoring.max_quarantine_rate,
    )


def _count_versions(
    ledger: Ledger, moment: Snapshot, name: str, locked_at: datetime | None
) -> dict[str, int]:
    """No case has waited too long until `waiting_hours` after the endpoint's first lock, at `locked_at`."""
    max_wait = timedelta(hours=moment.study.settings.monitoring.waiting_hours)
    is_due = locked_at is not None and locked_at < moment.time - max_wait
    due_event = get_last_event(ledger, moment.time - max_wait) if is_due else 0
    counts = decisions.count_versions_by_state(ledger, name, moment.event, due_event)
    if counts["waiting"] > counts["waiting_too_long"]:
        moment.expiry.limit_to(get_event_time(ledger, due_event + 1) if is_due else locked_at, max_wait)
    return counts


def _count_earlier_misses(decisions: pl.DataFrame, span: tuple[int, int]) -> int:
    """Outcomes lag, so a miss would otherwise fall between two periods' reports."""
    is_reported_in_span = pl.col("outcome_event").is_between(*span, closed="right")
    return decisions.filter(pl.col("event") <= span[0], is_reported_in_span, "label", zone="rule_out")[
        CASE_NUMBER
    ].n_unique()


def _count_misses_after_resumption(ledger: Ledger, moment: Snapshot, name: str, lock_cases: LockCases) -> int:
    """They enter no test: those still pending at a resumption were picked by how late their outcomes are."""
    if not (resumed := moment.controls.get_resumption_event(name, "rule_out")):
        return 0
    recent = find_event_before(ledger, moment, timedelta(moment.study.settings.monitoring.overdue_days))
    is_late = (pl.col("event") < resumed) & (pl.col("outcome_event") > max(resumed, recent))
    misses = (rows.filter(is_late, "label", zone="rule_out", external=False) for _, rows in lock_cases)
    return len({number for rows in misses for number in rows[CASE_NUMBER]})
