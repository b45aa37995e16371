"""Cut-offs that put a given share of cases above them: for risk groups, and for a test list."""

import polars as pl

from caselock.errors import CaselockError
from caselock.reports.formats import format_count, format_percent, format_score, format_target
from caselock.schemas.lock import CutOff
from caselock.schemas.monitoring import Period
from caselock.stats.evidence.prioritization import find_testing_threshold


def select_cut_off(scored: pl.DataFrame, share: float) -> CutOff:
    """Return the lowest score with at most `share` of the `scored` cases at or above it. Ties stay together.

    Cases without an outcome count: those that were tested or followed up are seldom a fair sample.

    Raises:
        CaselockError: There are too few cases, or too many have the highest score.
    """
    scores, labels = scored.select("score", "label")
    if (threshold := find_testing_threshold(scores, share)) is None:
        raise CaselockError(
            f"No threshold leaves {share * 100:g}% or less of the {scores.len():,} calibration cases above "
            "it: there are too few, or too many share the highest score.\nAdd cases, or raise the share."
        )
    above = labels.filter(scores >= threshold)
    return CutOff(
        threshold=threshold,
        wanted_share=share,
        cases=scores.len(),
        above=above.len(),
        labelled_above=above.count(),
        positives_above=int(above.sum()),
        positives=int(labels.sum()),
    )


def describe_cut_off(cut_off: CutOff) -> str:
    """Return `cut_off` with the calibration cases at or above it, as the start of a sentence."""
    return (
        f"Score at or above {format_score(cut_off.threshold)}: {format_count(cut_off.above)} of "
        f"{format_count(cut_off.cases, 'case')} ({format_percent(cut_off.above / cut_off.cases)}; the target "
        f"is {format_target(cut_off.wanted_share)})"
    )


def describe_unscored(period: Period) -> list[str]:
    """Return a sentence on the cases of `period` that no cut-off could rank, if there are any."""
    return [f"Without a score: {format_count(period.unscored, 'case')}."] if period.unscored else []
