"""Watching scores, inputs, zone shares and the quarantine rate, without waiting for outcomes."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from caselock.policies import build_policy
from caselock.policies.rates import encode_cells, select_first_cases
from caselock.schemas.columns import Column
from caselock.schemas.lock import Lock
from caselock.schemas.safety import Drift
from caselock.stats.drift import WINDOWS, detect_excess_fraction, detect_fraction_shift, detect_value_shift
from caselock.tasks.study import SOURCE_COLUMNS

ALPHA = 0.05
_MIN_REFERENCE_SIZE = 30
_MAX_GROUPS = 50
Watched = dict[str, tuple[Literal["median", "share"], pl.Expr]]
_SOURCE_NAMES = [column.name for column in SOURCE_COLUMNS]


class _Group(NamedTuple):
    """`members` is the value of `condition` in the frame that was grouped."""

    name: str | None
    condition: pl.Expr
    members: pl.Series
    alpha_fraction: float


def find_drift(
    lock: Lock,
    calibration: pl.DataFrame,
    decisions: pl.DataFrame,
    rows: pl.DataFrame,
    max_quarantine_rate: float,
) -> tuple[Drift, ...]:
    """Return the shifts in a lock's `decisions` against its `calibration` cohort, and in the quarantined
    `rows`.

    Over the lock's whole life, the probability of any false finding is at most `ALPHA`. A site or scanner is
    compared with its own calibration cases where it has enough, since sites differ in their case mix. Each
    patient's first case stands for them.
    """
    watched = _build_watched_values(lock)
    alpha = ALPHA / (len(watched) + 1)
    values = [expression.alias(name) for name, (_, expression) in watched.items()]
    calibration = calibration.filter(pl.col("patient_id").is_first_distinct())
    scored = decisions.lazy().filter(pl.col("decided_score").is_not_null(), external=False)
    cases = select_first_cases(scored.select("patient", *_SOURCE_NAMES, *values).collect())

    shifts = []
    for group in _iterate_groups(cases):
        group_calibration = calibration.filter(group.condition)
        reference = group_calibration if group_calibration.height >= _MIN_REFERENCE_SIZE else calibration
        before = reference.select(values)
        for name, (measure, _) in watched.items():
            test = detect_value_shift if measure == "median" else detect_fraction_shift
            stream = cases[name].filter(group.members).to_numpy()
            if shift := test(before[name].to_numpy(), stream, alpha * group.alpha_fraction):
                shifts.append(Drift(**dict(shift), watched=name, measure=measure, group=group.name))
    for group in _iterate_groups(rows):
        stream = rows["quarantined"].filter(group.members).to_numpy()
        if shift := detect_excess_fraction(max_quarantine_rate, stream, alpha * group.alpha_fraction):
            shifts.append(Drift(**dict(shift), watched="quarantine rate", measure="share", group=group.name))
    return tuple(shifts)


def list_watched_inputs(lock: Lock) -> list[Column]:
    """Return the inputs of `lock`'s model that have a distribution, which a file name does not."""
    return [column for column in lock.inputs if lock.model and column.required and column.kind != "text"]


def _build_watched_values(lock: Lock) -> Watched:
    policy = build_policy(lock.settings)
    # Only a calibration cohort is locked with scores to compare with.
    watched: Watched = (
        {"score": ("median", pl.col("decided_score"))} if policy.lock_cohort == "calibration" else {}
    )
    watched |= {name: ("share", condition) for name, condition in policy.build_drift_shares(lock).items()}
    for column in list_watched_inputs(lock):
        if column.levels is None:
            watched[f"input {column.name}"] = ("median", pl.col(column.name))
        for level in column.levels or ():
            watched[f"input {column.name}: {level}"] = ("share", pl.col(column.name) == level)
    return watched


def _iterate_groups(frame: pl.DataFrame) -> Iterator[_Group]:
    """All cases, then each site and scanner, with its share of the false-alarm budget.

    Shares go by order of first appearance, so they are fixed for good and sum to 1.
    """
    yield _Group(None, pl.lit(True), pl.repeat(True, frame.height, eager=True), 0.5)
    for column in _SOURCE_NAMES:
        if not frame[column].count():
            continue
        codes, spellings = encode_cells(frame[column])
        keys = pl.Series(spellings).str.to_lowercase().to_list()
        for number, key in enumerate(list(dict.fromkeys(keys))[:_MAX_GROUPS], 1):
            members = np.array([*(other == key for other in keys), False])[codes]
            if members.sum() >= WINDOWS[0]:
                yield _Group(
                    f"{column} {frame[column][int(members.argmax())]}",
                    pl.col(column).cast(pl.String).str.to_lowercase().eq_missing(key),
                    pl.Series(members),
                    0.5 / len(_SOURCE_NAMES) / (number * (number + 1)),
                )
