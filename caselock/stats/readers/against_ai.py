"""The standalone performance of the AI, and its comparison with the readers."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from caselock.schemas.readers import AgainstAi, Metric, ReaderAnalysis
from caselock.stats.arrays import Floats
from caselock.stats.readers.comparison import assess_differences, to_estimate
from caselock.stats.readers.grid import Grid
from caselock.stats.readers.obuchowski import Block, compute_contrast
from caselock.stats.wald import build_wald_estimate


def compare_with_ai(tasks: Sequence[Grid], analysis: ReaderAnalysis) -> dict[Metric, AgainstAi]:
    """Return, by metric, the AI's performance over `tasks` and its difference from the readers.

    The AI replaces each reader on that reader's cases, as an additional condition (Chakraborty's method). The
    test therefore treats readers and cases as random, and the AI as fixed.
    """
    standalone: defaultdict[Metric, list[Block]] = defaultdict(list)
    paired: defaultdict[Metric, list[Block]] = defaultdict(list)
    for grid in tasks:
        scores, correct = grid.get_ai_results()
        single = (None if values is None else values[None, None] for values in (scores, correct))
        for metric, performance in grid.compute_accuracies(next(single), next(single), analysis.covariance):
            if not np.isnan(performance.value).any():
                standalone[metric].append(Block(performance, grid.units))
        stacked = _stack_with_ai(grid, "rating", scores), _stack_with_ai(grid, "correct", correct)
        for metric, performance in grid.compute_accuracies(*stacked, analysis.covariance):
            paired[metric].append(Block(performance, grid.units))

    conditions = tasks[0].conditions
    signs = np.eye(2 * len(conditions))
    results = {}
    for metric, blocks in standalone.items():
        if len(blocks) < len(tasks):
            continue
        contrasts = {
            name: compute_contrast(paired[metric], signs[len(conditions) + index] - signs[index])
            for index, name in enumerate(conditions)
            if len(paired[metric]) == len(tasks)
        }
        ai = compute_contrast(blocks, np.ones(1))
        results[metric] = AgainstAi(
            ai=build_wald_estimate(
                float(ai.estimate), float(ai.variance), confidence=analysis.confidence, within=(0, 1)
            ),
            differences=tuple(
                assess_differences(
                    [("AI", name)],
                    [to_estimate(difference, metric, analysis, 0)],
                    metric,
                    analysis,
                    [difference],
                )[0]
                for name, difference in contrasts.items()
                if not np.isnan(difference.estimate)
            ),
        )
    return results


def _stack_with_ai(grid: Grid, column: str, ai: Floats | None) -> Floats | None:
    """Stack the readers' values of `column` and then `ai` on the condition axis, where both have a value."""
    if ai is None or not grid.frame[column].count():
        return None
    readers = grid.to_array(grid.frame[column])
    answered_by_both = ~np.isnan(readers) & ~np.isnan(ai)
    return np.concatenate(
        [np.where(answered_by_both, readers, np.nan), np.where(answered_by_both, ai, np.nan)]
    )
