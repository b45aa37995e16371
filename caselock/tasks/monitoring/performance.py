"""How one lock's decisions compare with the outcomes."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import get_args

import polars as pl

from caselock.policies import build_policy
from caselock.policies.base import EndpointPolicy, PeriodCases
from caselock.policies.rates import count_patients, encode_cells, estimate_proportion
from caselock.reports.messages import describe_lock_inputs
from caselock.schemas.monitoring import Evidence, MissedPositive, Performance, Period, Slice, ZoneCounts
from caselock.schemas.safety import ZoneSafety
from caselock.schemas.thresholds import Proportion
from caselock.stats import compute_trade_off
from caselock.storage.id_index import CASE_NUMBER
from caselock.tasks.monitoring.counting import IDENTIFYING_COLUMNS, WAITING_SINCE
from caselock.tasks.monitoring.stopping_rule import (
    SafetyCases,
    select_internal_verdicts,
    select_worst_verdict,
)
from caselock.tasks.study import Study

_POSITIVE = pl.col("label")
_RULED_OUT = pl.col("zone") == "rule_out"
_KIND = pl.col("counted_as")
_MAX_GROUPS = 24


def summarise_period(
    study: Study,
    tested: SafetyCases,
    decisions: pl.DataFrame,
    safety: tuple[ZoneSafety, ...],
    ended_at: datetime | None,
    identifiers: bool,
    missed_before_period: int,
    with_breakdowns: bool,
) -> Period:
    """Return the figures of one lock.

    Args:
        study: The study.
        tested: The lock, the time of the report, and the decisions that enter the safety tests.
        decisions: Those of the reported period, from `counted_decisions`, with the study's group columns and
            the policy's case columns.
        safety: The verdicts on the lock's zones.
        ended_at: When the next lock replaced this one.
        identifiers: Whether to name the missed positives by case id.
        missed_before_period: Earlier rule-outs that were reported positive during the period.
        with_breakdowns: Also compute the trade-off curve and the figures by subgroup and month.
    """
    lock, policy = tested.stored.lock, build_policy(tested.stored.lock.settings)
    counted = decisions.filter(_KIND != "replaced").drop(IDENTIFYING_COLUMNS, strict=False)
    cases = PeriodCases(lock, study.get_labels(lock), counted, tested.cases)
    waits = counted.select(WAITING_SINCE.filter(_KIND == "pending").alias("since"))
    overdue_after, first_since = timedelta(study.settings.monitoring.overdue_days), waits.min().item()
    overdue = waits["since"] < tested.time - overdue_after
    tested.expiry.limit_to(waits.filter(~overdue).min().item(), overdue_after)
    longest_pending_days = None if first_since is None else max((tested.time - first_since).days, 0)
    tested.expiry.limit_to(first_since, timedelta((longest_pending_days or 0) + 1))
    missed = _list_missed_positives(decisions, identifiers)
    largest_weight = decisions.select(pl.col("weight").max()).item()
    groups = {kind: counted.filter(counted_as=kind) for kind in get_args(Evidence) if policy.sorts_cases}
    period = Period(
        lock_id=tested.stored.lock_id,
        lock=lock,
        ended_at=ended_at,
        verdict=select_worst_verdict(test.verdict for test in select_internal_verdicts(safety)),
        safety=safety,
        cases=counted.height,
        missed_positives=len(missed),
        missed_before_period=missed_before_period,
        missed=missed,
        performance=tuple(
            _measure_performance(
                study,
                policy,
                kind,
                replace(cases, counted=group),
                1 if kind == "external" else largest_weight,
                with_breakdowns,
            )
            for kind, group in groups.items()
            if group.height
        ),
        zones=tuple(_count_zone(counted, zone) for zone in ("rule_out", "review", "rule_in")),
        unscored=counted["decided_score"].null_count() - int(counted["is_score_erased"].sum()),
        second_reviews=int(counted["second_review"].sum()),
        pending=waits.height,
        # Follow-up takes years, and an untested case never has a result.
        overdue=int(overdue.sum()) if policy.sorts_cases else 0,
        longest_pending_days=longest_pending_days,
        development_patients=int(counted["development_patient"].sum()),
        **policy.summarise_period(cases),
    )
    presentation = policy.present_period(period).model_copy(
        update={
            "lock_summary": (*policy.describe_lock(lock), *describe_lock_inputs(lock)),
            "has_verdict": policy.sorts_cases,
            "drift_reference": policy.lock_cohort,
        }
    )
    is_review_harmful = period.second_review_safety and period.second_review_safety.state == "harmful"
    return period.model_copy(
        update={"presentation": presentation, "verdict": "harmful" if is_review_harmful else period.verdict}
    )


def select_missed_decisions(decisions: pl.DataFrame) -> pl.DataFrame:
    """Return one of `decisions` for each positive case that was ever ruled out, whatever followed."""
    return (
        decisions.filter(_RULED_OUT, _POSITIVE)
        .sort(_KIND != "replaced", "decision_id")
        .unique(CASE_NUMBER, keep="last")
        .sort("decision_id")
    )


def _list_missed_positives(decisions: pl.DataFrame, identifiers: bool) -> tuple[MissedPositive, ...]:
    missed = select_missed_decisions(decisions).select(
        "decision_id", "decided_at", _KIND, case_id="case_id" if identifiers else None, score="decided_score"
    )
    return tuple(MissedPositive(**row) for row in missed.iter_rows(named=True))


def _count_zone(cases: pl.DataFrame, zone: str) -> ZoneCounts:
    known = _KIND.is_in(get_args(Evidence))
    counts = (
        cases.select("zone", "label", _KIND)
        .filter(zone=zone)
        .select(
            cases=pl.len(),
            positive=(_POSITIVE & known).sum(),
            negative=(~_POSITIVE & known).sum(),
            censored=(_KIND == "censored").sum(),
            pending=(_KIND == "pending").sum(),
            not_audited=(_KIND == "not_audited").sum(),
            development_patients=(_KIND == "development_patient").sum(),
        )
    )
    return ZoneCounts.model_validate({"zone": zone, **counts.row(0, named=True)})


def estimate_rates(cases: pl.DataFrame, largest_weight: float) -> dict[str, Proportion | None]:
    """Return the NPV, PPV, coverage, sensitivity and specificity of `cases`.

    `largest_weight` is as in `estimate_proportion`.
    """
    return _estimate_zone_rates(cases) | {
        "sensitivity": estimate_proportion(cases, ~_RULED_OUT, _POSITIVE, largest_weight),
        "specificity": estimate_proportion(cases, _RULED_OUT, ~_POSITIVE, largest_weight),
    }


def _estimate_zone_rates(cases: pl.DataFrame) -> dict[str, Proportion | None]:
    return {
        "npv": estimate_proportion(cases, ~_POSITIVE, _RULED_OUT),
        "ppv": estimate_proportion(cases, _POSITIVE, pl.col("zone") == "rule_in"),
        "coverage": estimate_proportion(cases, _RULED_OUT),
    }


def _count_cases_and_misses(cases: pl.DataFrame) -> dict[str, object]:
    return {"cases": cases.height, "missed_positives": cases.select((_RULED_OUT & _POSITIVE).sum()).item()}


def _measure_performance(
    study: Study,
    policy: EndpointPolicy,
    evidence: Evidence,
    group: PeriodCases,
    largest_weight: float,
    with_breakdowns: bool,
) -> Performance:
    cases = group.counted
    weighted = largest_weight > 1
    scores, truth, patients = cases.select("decided_score", "label", "patient").drop_nulls()
    return Performance.model_validate(
        {
            **_count_cases_and_misses(cases),
            **estimate_rates(cases, largest_weight),
            "evidence": evidence,
            "patients": count_patients(cases),
            "positives": cases["label"].sum(),
            **policy.measure_performance(group, largest_weight),
            # A sample of the low scores alone would bend the curve.
            "trade_off": compute_trade_off(scores, truth, patients)
            if with_breakdowns and scores.len() and not weighted
            else None,
            "weighted": weighted,
            "slices": tuple(_build_slices(study, cases)) if with_breakdowns else (),
        }
    )


def _build_slices(study: Study, cases: pl.DataFrame) -> Iterator[Slice]:
    local = pl.col("accessioned_at").dt.convert_time_zone(study.settings.study.time_zone)
    columns = {column.name: pl.col(column.name).cast(pl.String) for column in study.group_columns}
    columns["month of accession"] = local.dt.date().dt.month_start()
    for by, values in columns.items():
        named = cases.select("zone", "label", "patient", "weight", name=values)
        if not named["name"].count():
            continue
        keys = named["name"]
        if keys.dtype == pl.String:
            codes, spellings = encode_cells(keys)
            keys = pl.Series([None, *spellings]).str.to_lowercase().rank("dense").gather(codes + 1)
        groups = named.with_columns(key=keys).partition_by("key")
        groups.sort(key=lambda group: (group["key"][0] is not None, group["key"][0]))
        large, small = _split_small_groups(groups, study.settings.monitoring.min_group_size)
        for group in large:
            name = group["name"][0]
            label = "not given" if name is None else name if isinstance(name, str) else f"{name:%Y-%m}"
            yield _build_slice(by, label, group)
        if large and small:
            yield _build_slice(by, "smaller groups", pl.concat(small))


def _build_slice(by: str, name: str, cases: pl.DataFrame) -> Slice:
    return Slice.model_validate(
        {"by": by, "name": name, **_count_cases_and_misses(cases), **_estimate_zone_rates(cases)}
    )


def _split_small_groups(
    groups: list[pl.DataFrame], min_size: int
) -> tuple[list[pl.DataFrame], list[pl.DataFrame]]:
    """Small groups are merged, with the next smallest if need be, so that no subtraction reveals them."""
    sizes = list(map(count_patients, groups))
    order = sorted(range(len(groups)), key=lambda index: -sizes[index])
    large_indices = [index for index in order[:_MAX_GROUPS] if sizes[index] >= min_size]
    if large_indices and 0 < sum(sizes) - sum(sizes[index] for index in large_indices) < min_size:
        large_indices.pop()
    return [groups[index] for index in sorted(large_indices)], [
        group for index, group in enumerate(groups) if index not in large_indices
    ]
