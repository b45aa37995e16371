"""The comparison of a shadow lock with the released lock, for the reports and the dashboard."""

from caselock.reports.formats import format_count, format_percent
from caselock.reports.names import ZONES
from caselock.reports.page import Cell, Table, format_proportion_cell
from caselock.schemas.release import PairedDifference, ShadowComparison

METHOD = (
    "Both locks decided the same cases. A difference is the shadow lock's rate minus the released lock's, in "
    "percentage points, with a paired 95% interval. A positive that the released lock ruled out is known "
    "only if it was read."
)


def summarise_shadow(comparison: ShadowComparison) -> str:
    """Return what the shadow lock of `comparison` would have changed, in one sentence."""
    shadow, released = comparison.shadow, comparison.released
    if released is None or not comparison.paired:
        return (
            f"The shadow lock has decided {format_count(comparison.decided, 'case')}, and none that a "
            "released lock has decided too."
        )
    change = shadow.cases_to_read - released.cases_to_read
    workload = f"{abs(change):,} {'more' if change > 0 else 'fewer'}" if change else "the same number"
    return (
        f"Of {format_count(comparison.paired, 'case')}, the shadow lock would have left {workload} to read. "
        f"It misses {format_count(shadow.missed_positives, 'known positive')}, against "
        f"{released.missed_positives:,} for the released lock."
    )


def build_shadow_tables(comparison: ShadowComparison) -> dict[str, Table]:
    """Return, by title, the two locks' figures and the moves between zones; nothing without paired cases."""
    if comparison.released is None or not comparison.paired:
        return {}
    locks = released, shadow = comparison.released, comparison.shadow
    rows: list[list[Cell]] = [
        [
            label,
            *(format_count(getattr(lock, field)) for lock in locks),
            _format_change(shadow, released, field),
        ]
        for label, field in (("Missed positives", "missed_positives"), ("Cases to read", "cases_to_read"))
    ]
    rows += [
        [
            label,
            *(format_proportion_cell(getattr(lock, field)) for lock in locks),
            _format_difference(difference),
        ]
        for label, field, difference in (
            ("Sensitivity", "sensitivity", comparison.sensitivity_difference),
            ("Specificity", "specificity", comparison.specificity_difference),
            ("NPV", "npv", None),
            ("Coverage", "coverage", comparison.coverage_difference),
        )
    ]
    moves: list[list[Cell]] = [
        [
            ZONES[move.released_zone],
            "Unchanged" if move.shadow_zone == move.released_zone else ZONES[move.shadow_zone],
            (format_count(move.cases), format_percent(move.cases / comparison.paired)),
            *map(format_count, (move.with_outcome, move.positives)),
        ]
        for move in sorted(comparison.moves, key=lambda move: move.shadow_zone == move.released_zone)
    ]
    return {
        "On the same cases": Table(["Measure", "Released", "Shadow", "Difference"], rows),
        "Moves between zones": Table(
            ["Released", "Shadow", "Cases", "With an outcome", "Positive"], moves, 2
        ),
    }


def _format_change(shadow: object, released: object, field: str) -> str:
    change = getattr(shadow, field) - getattr(released, field)
    return f"{change:+,}" if change else "0"


def _format_difference(difference: PairedDifference | None) -> Cell:
    if difference is None:
        return ""
    return (
        f"{100 * difference.estimate:+z.1f} points",
        f"{100 * difference.lower:+.1f} to {100 * difference.upper:+.1f}",
    )
