"""Which errors a condition corrected, and which it introduced."""

from collections import Counter
from typing import get_args

import polars as pl

from caselock.schemas.readers import Move, State, Trajectory
from caselock.stats.readers.validation import CASE_KEY, POSITIVE

STATES: tuple[State, ...] = get_args(State)
_STATE_PREDICATES = {
    "timed_out": pl.col("timed_out"),
    "correct": pl.col("correct") == 1,
    "wrong_class": ~pl.col("binary"),
    "missed_positive": pl.col("truth") == POSITIVE,
    "false_positive": pl.lit(True),
}


def count_trajectories(reads: pl.DataFrame, conditions: list[str]) -> tuple[Trajectory, ...]:
    """Count answer changes from the first of `conditions` to each other one, regardless of reading order."""
    state = pl.coalesce(
        pl.when(predicate).then(pl.lit(name, pl.Enum(STATES)))
        for name, predicate in _STATE_PREDICATES.items()
    )
    key = ["reader_id", *CASE_KEY]
    frame = reads.drop_nulls("correct").select(
        *key, "condition", after=state, with_ai=pl.col("decision") == pl.col("ai_decision")
    )
    before = frame.filter(condition=conditions[0]).select(*key, before="after")
    paired = ((name, frame.filter(condition=name).join(before, on=key)) for name in conditions[1:])
    return tuple(_count_transitions(name, pairs) for name, pairs in paired if pairs.height)


def _count_transitions(condition: str, pairs: pl.DataFrame) -> Trajectory:
    counts = pairs.group_by("before", "after").len("pairs").sort("before", "after")
    moves = tuple(Move(**row) for row in counts.iter_rows(named=True))
    corrected = Counter({move.before: move.pairs for move in moves if move.after == "correct" != move.before})
    introduced = Counter({move.after: move.pairs for move in moves if move.before == "correct" != move.after})
    new_errors = pairs.filter(pl.col("before") == "correct", pl.col("after") != "correct")
    return Trajectory(
        condition=condition,
        pairs=pairs.height,
        errors_before=sum(move.pairs for move in moves if move.before != "correct"),
        errors_after=sum(move.pairs for move in moves if move.after != "correct"),
        corrected=corrected,
        introduced=introduced,
        introduced_with_ai=int(new_errors["with_ai"].sum()) if pairs["with_ai"].count() else None,
        moves=moves,
    )
