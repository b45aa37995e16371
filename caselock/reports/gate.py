"""The release gate's evidence and the shadow comparison, as lines for the terminal."""

from caselock.reports.formats import format_count, format_percent
from caselock.reports.names import VERDICTS
from caselock.schemas.release import GateEvidence, LockFigures, PairedDifference, ShadowComparison

_STATES = {"passed": "Passed", "needs_override": "Not yet", "refused": "REFUSED"}


def describe_gate_evidence(evidence: GateEvidence) -> list[tuple[str, str]]:
    """Return the result and the sentence of each check of `evidence`."""
    return [
        (_STATES[check.state], f"{check.endpoint}: {check.message}" if check.endpoint else check.message)
        for check in evidence.checks
    ]


def format_gate_evidence(evidence: GateEvidence) -> str:
    """Return `evidence` as text, with one line for each check."""
    return "\n".join(
        ["Release gate", *(f"  {state:8} {text}" for state, text in describe_gate_evidence(evidence))]
    )


def describe_shadow(comparison: ShadowComparison) -> list[tuple[str, str]]:
    """Return the labels and sentences that summarise `comparison`."""
    lines = [
        (
            "Shadow",
            f"Lock {comparison.lock_id[:12]} has decided {format_count(comparison.decided, 'case')} in "
            f"silence. Verdict: {VERDICTS[comparison.verdict].lower()}.",
        )
    ]
    if comparison.released is None or not comparison.paired:
        return lines
    moves = [
        f"{move.cases:,} from {move.released_zone} to {move.shadow_zone} ({move.positives:,} known positive)"
        for move in comparison.moves
        if move.released_zone != move.shadow_zone
    ]
    return [
        *lines,
        (
            "Paired",
            f"{format_count(comparison.paired, 'case')}. Moved: "
            f"{'; '.join(moves).replace('_', '-') or 'none'}.",
        ),
        ("Released", _describe_figures(comparison.released)),
        ("In shadow", _describe_figures(comparison.shadow)),
        *_describe_difference("Coverage", comparison.coverage_difference),
        *_describe_difference("Sensitivity", comparison.sensitivity_difference),
        *_describe_difference("Specificity", comparison.specificity_difference),
    ]


def _describe_figures(figures: LockFigures) -> str:
    coverage = f" ({format_percent(figures.coverage.estimate)} ruled out)" if figures.coverage else ""
    return (
        f"{format_count(figures.cases_to_read, 'case')} to read{coverage}, and "
        f"{format_count(figures.missed_positives, 'known missed positive')}."
    )


def _describe_difference(label: str, difference: PairedDifference | None) -> list[tuple[str, str]]:
    if difference is None:
        return []
    estimate, lower, upper = (
        f"{100 * value:+.1f}" for value in (difference.estimate, difference.lower, difference.upper)
    )
    return [(label, f"{estimate} points under the shadow lock (95% interval {lower} to {upper}).")]
