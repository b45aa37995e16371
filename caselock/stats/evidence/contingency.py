"""Contingency tables: the test of independence, and the suppression of small cells."""

from typing import Any, Literal

import numpy as np
import scipy

from caselock.stats.arrays import Flags, Floats, Ints

_MIN_EXPECTED_COUNT = 5
_SIMULATED_TABLES = 10_000


def run_independence_test(
    table: Ints,
) -> tuple[Literal["chi-square", "Fisher", "Fisher, Monte Carlo"], float]:
    """Return the name and p-value of a test of `table`, which has no empty row or column.

    It is Pearson's test without a continuity correction, or Fisher's if an expected count is under 5. For
    a table larger than 2 by 2, Fisher's p-value is estimated from 10,000 tables with a fixed seed.
    """
    row_totals, column_totals = table.sum(axis=1), table.sum(axis=0)
    expected = np.outer(row_totals, column_totals) / table.sum()
    if expected.min() >= _MIN_EXPECTED_COUNT:
        df = (table.shape[0] - 1) * (table.shape[1] - 1)
        return "chi-square", float(scipy.special.chdtrc(df, (np.square(table - expected) / expected).sum()))
    # Given the margins, a table's probability is inversely proportional to the product of its factorials.
    log_factorials = scipy.special.gammaln(np.arange(table.sum() + 1) + 1)
    observed = log_factorials[table].sum() - 1e-7
    if table.shape == (2, 2):
        shifts = np.arange(-table.diagonal().min(), min(table[0, 1], table[1, 0]) + 1)
        statistics = log_factorials[table + shifts[:, None, None] * [[1, -1], [-1, 1]]].sum(axis=(1, 2))
        return "Fisher", min(float(scipy.special.softmax(-statistics)[statistics >= observed].sum()), 1)
    extreme_count = (_simulate_statistics(row_totals, column_totals, log_factorials) >= observed).sum()
    return "Fisher, Monte Carlo", float((extreme_count + 1) / (_SIMULATED_TABLES + 1))


def _simulate_statistics(row_totals: Ints, column_totals: Ints, log_factorials: Floats) -> Floats:
    """Return the sum of the cells' log factorials in random tables with these margins."""
    random, statistics = np.random.default_rng(0), np.zeros(_SIMULATED_TABLES)
    remaining = np.repeat(np.sort(column_totals)[:, None], _SIMULATED_TABLES, axis=1)
    for row_total in np.sort(row_totals)[:-1]:
        unassigned, in_later_columns = np.full(_SIMULATED_TABLES, row_total), remaining.sum(axis=0)
        for in_column in remaining:
            in_later_columns -= in_column
            cells = random.hypergeometric(in_column, in_later_columns, unassigned)
            statistics += log_factorials[cells]
            unassigned -= cells
            in_column -= cells
    return statistics + log_factorials[remaining].sum(axis=0)


def suppress_small_cells(counts: Ints, minimum: int, has_column_totals: bool = True) -> Flags:
    """Return the mask of the cells of `counts` to withhold. Its first column is the sum of the others.

    A cell from 1 to below `minimum` is withheld. So is the next smallest cell of a row, or of a column if
    `has_column_totals`, until no subtraction gives a withheld cell, or a withheld sum below `minimum`.
    """
    suppressed = (counts > 0) & (counts < minimum)
    lines: list[tuple[Any, Any]] = [*zip(counts, suppressed, strict=True)]
    if has_column_totals:
        lines += zip(counts.T, suppressed.T, strict=True)
    previous_count = 0
    while suppressed.sum() > previous_count:
        previous_count = int(suppressed.sum())
        for index, (cells, is_hidden) in enumerate(lines):
            is_sum_known = index >= len(counts) or not is_hidden[0]
            is_exposed = is_hidden.sum() == 1 or (is_sum_known and 0 < cells[is_hidden].sum() < minimum)
            # In reverse, so that a row's total is chosen last among equal cells.
            if is_exposed and (candidates := np.flatnonzero(~is_hidden & (cells > 0))[::-1]).size:
                is_hidden[candidates[cells[candidates].argmin()]] = True
    return suppressed
