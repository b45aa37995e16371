"""Specimens, sites and scanners that a lock was not calibrated on."""

from collections.abc import Iterator

import polars as pl

from caselock.policies.matching import match_values, normalize_value, normalize_values
from caselock.schemas.columns import Column
from caselock.schemas.safety import NewValue
from caselock.storage.cases import has_any_value, read_calibration_values, read_distinct_values
from caselock.storage.controls import Controls
from caselock.storage.ledger import Ledger
from caselock.storage.locks import Activation
from caselock.tasks.study import SOURCE_COLUMNS, SPECIMEN_COLUMN

WATCHED_COLUMNS = (SPECIMEN_COLUMN, *SOURCE_COLUMNS)


def build_new_value_conditions(
    ledger: Ledger, activation: Activation, controls: Controls
) -> dict[str, pl.Expr]:
    """Return, by watched column, whether a case has a value that is new to the lock of `activation`.

    A value is known if the lock's calibration had it, or a person has admitted it for the endpoint. If
    calibration did not record the column, the values that were stored when the lock went live are known,
    and a release adds none. A column that was never recorded by then is not watched.
    """
    stored, conditions = activation.stored, {}
    if stored.lock.thresholds.rule_out is None:
        return {}
    for column in (column for column in WATCHED_COLUMNS if has_any_value(ledger, column)):
        calibration = read_calibration_values(ledger, WATCHED_COLUMNS)
        known = calibration[column.name].filter(calibration["event"] == stored.event).to_list()
        if not any(normalize_values(known)):
            known = _read_values_when_live(ledger, activation, controls, column)
        if any(normalize_values(known)):
            admissions = (
                c for c in controls.changes if (c.kind, c.endpoint) == ("admit", stored.lock.endpoint)
            )
            known += [c.scope.values[column.name] for c in admissions if column.name in c.scope.values]
            conditions[column.name] = ~match_values(column.name, known)
    return conditions


def list_new_values(
    ledger: Ledger, activation: Activation, controls: Controls, decisions: pl.DataFrame
) -> Iterator[NewValue]:
    """Yield the new values among the lock's `decisions`, from `read_counted_decisions`, most frequent
    first.
    """
    is_ruled_out = pl.col("zone") == "rule_out"
    conditions = build_new_value_conditions(ledger, activation, controls) if decisions.height else {}
    for column, is_new in conditions.items():
        if not decisions.select(is_new.any()).item():
            continue
        scored = pl.col("decided_score").is_not_null()
        groups = decisions.filter(
            is_new, scored, pl.col("counted_as") != "replaced", external=False
        ).group_by(key=normalize_value(pl.col(column)), maintain_order=True)
        counts = groups.agg(
            value=pl.col(column).first().cast(pl.String).fill_null(""),
            cases=pl.len(),
            rule_outs_with_outcome=(is_ruled_out & pl.col("label").is_not_null()).sum(),
            missed_positives=(is_ruled_out & pl.col("label")).sum(),
        )
        for row in (
            counts.drop("key").sort("cases", descending=True, maintain_order=True).iter_rows(named=True)
        ):
            yield NewValue(column=column, **row)


def _read_values_when_live(
    ledger: Ledger, activation: Activation, controls: Controls, column: Column
) -> list[str | None]:
    """A released lock keeps the endpoint's earliest values, so that a release does not admit a new one."""
    if not controls.has_releases:
        return []
    live_event = min(c.event for c in controls.changes if (c.kind, c.value) == ("mode", "live"))
    release = ("release", activation.stored.lock.endpoint)
    release_events = [c.event for c in controls.changes if (c.kind, c.endpoint) == release]
    is_released = activation.event in release_events
    for event in [live_event, *release_events] if is_released else [activation.event]:
        values = read_distinct_values(ledger, column, max(event, live_event)).to_list()
        if any(normalize_values(values)):
            return ["", *values]
    return []
