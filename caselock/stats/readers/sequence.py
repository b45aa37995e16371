"""Tests of whether the order of the conditions affected the results."""

import math

import numpy as np
import polars as pl

from caselock.schemas.estimates import Estimate
from caselock.schemas.readers import Outcome, ReaderAnalysis, SequenceEffect
from caselock.stats.readers.gee import OUTCOMES, fit_gee
from caselock.stats.readers.table import list_levels
from caselock.stats.wald import build_wald_estimate

_MAX_SEQUENCES = 24


def estimate_sequence_effect(
    reads: pl.DataFrame, outcome: Outcome, conditions: list[str], analysis: ReaderAnalysis
) -> SequenceEffect | None:
    """Run Grizzle's carry-over test on `outcome`, adjusted for experience, and fit the GEE's sequence term.

    Sequences are assigned to readers, so the test uses one value per reader: their mean over all conditions.

    Returns:
        The effect, or None unless there are 2 to 24 sequences.
    """
    frame = reads.with_columns(y=OUTCOMES[outcome]).drop_nulls(["y", "sequence"])
    sequences = list_levels(frame["sequence"])
    if not 2 <= len(sequences) <= _MAX_SEQUENCES:
        return None
    display_mean = pl.col("y").mean().exp() if outcome == "time" else pl.col("y").mean()
    means = {(s, c): y for s, c, y in frame.group_by("sequence", "condition").agg(display_mean).iter_rows()}
    # Centred, so that a reader who missed a task or a period does not get a biased mean.
    readers = (
        frame.with_columns(pl.col("y") - pl.col("y").mean().over("task", "condition"))
        .group_by("reader_id", "sequence", maintain_order=True)
        .agg(pl.col("y").mean(), pl.col("experience").first().fill_null(""))
    )
    return SequenceEffect(
        means={s: {c: means[s, c] for c in conditions if (s, c) in means} for s in sequences},
        differences=_compare_sequences(readers, sequences, outcome == "time", analysis.confidence),
        gee=fit_gee(
            frame, outcome, "sequence", sequences, ("condition", "period", "task", "experience"), analysis
        ),
    )


def _compare_sequences(
    readers: pl.DataFrame, sequences: list[str], ratio: bool, confidence: float
) -> dict[str, Estimate]:
    # A reader with one sequence in each task is compared with themself.
    within = "reader_id" if readers["reader_id"].is_duplicated().any() else "experience"
    adjusted = readers.select(within).to_dummies().to_numpy()
    design = np.column_stack([*(readers["sequence"] == name for name in sequences[1:]), adjusted]).astype(
        float
    )
    df = len(design) - design.shape[1]
    if df < 1 or np.linalg.matrix_rank(design) < design.shape[1]:
        cause = "There are too few readers to tell sequence from experience and chance."
        return dict.fromkeys(sequences[1:], Estimate(estimate=None, note=cause))
    y, inverse = readers["y"].to_numpy(), np.linalg.inv(design.T @ design)
    effects = inverse @ design.T @ y
    variances = ((y - design @ effects) ** 2).sum() / df * inverse.diagonal()
    return {
        name: build_wald_estimate(effects[index], variances[index], df, confidence, 0, (-700, 700), math.exp)
        if ratio
        else build_wald_estimate(effects[index], variances[index], df, confidence, 0)
        for index, name in enumerate(sequences[1:])
    }
