"""The table of cohort characteristics: summaries by group, standardised differences and tests."""

from itertools import combinations
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.schemas.evidence.characteristics import (
    Characteristic,
    Characteristics,
    GroupSize,
    LevelCount,
    VariableSummary,
)
from caselock.stats.arrays import Flags, Floats, Ints
from caselock.stats.evidence.contingency import run_independence_test, suppress_small_cells
from caselock.stats.evidence.covariates import (
    LARGEST_NUMBER,
    Covariates,
    check_level_count,
    encode_groups,
    find_known_values,
    is_numeric,
)
from caselock.stats.evidence.ranks import compute_midranks

_MAX_CODED_LEVELS = 5
"""Whole numbers with at most this many values, such as grades, are counted as categories."""
_RANGE_ORDER = {"<": -1, "\u2264": -1, ">": 1, "\u2265": 1}


def describe_characteristics(
    variables: Covariates, groups: ArrayLike | None = None, *, by: str = "group", min_group_size: int = 1
) -> Characteristics:
    """Summarise each of `variables` for all patients and for each group. One row is one patient.

    Args:
        variables: Numbers or categories by name, with NaN or None where missing.
        groups: Each patient's group.
        by: The name of the grouping variable, for the report.
        min_group_size: A count below this is suppressed, with any other that would reveal it by
            subtraction. So is a summary of fewer numbers than this.

    Raises:
        CaselockError: There is no variable, the lengths differ, a number is extreme, or a category has over
            30 levels.
    """
    if not variables:
        raise CaselockError("There is no variable to describe.\nName one with --variable.")
    size = int(np.size(next(iter(variables.values()))))
    names, group = encode_groups(groups, size, by)
    check_level_count(names, by)
    columns = [GroupSize(name="All", patients=size)]
    if len(names) > 1:
        columns += [
            GroupSize(name=n, patients=count) for n, count in zip(names, np.bincount(group), strict=True)
        ]

    characteristics = []
    for name, values in variables.items():
        column, known = find_known_values(values, size, name)
        column, known_group = column[known], group[known]
        is_number = is_numeric(column) and (np.unique(column).size > _MAX_CODED_LEVELS or (column % 1).any())
        describe = _describe_numbers if is_number else _describe_category
        statistics, fields = describe(name, column, known_group, len(names), min_group_size)
        known_counts = [column.size, *np.bincount(known_group, minlength=len(names))]
        summaries = [
            VariableSummary(group=c.name, known=count, missing=c.patients - count, **summary)
            for c, count, summary in zip(columns, known_counts, statistics, strict=False)
        ]
        characteristics.append(Characteristic(variable=name, summaries=summaries, **fields))
    return Characteristics(
        by=by if len(names) > 1 else None,
        groups=columns,
        min_group_size=min_group_size,
        variables=characteristics,
    )


def _describe_numbers(
    name: str, values: Floats, group: Ints, group_count: int, min_group_size: int
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return the statistics of all `values` and of each group, and the other fields of `Characteristic`."""
    if (largest := np.abs(values).max()) > LARGEST_NUMBER:
        raise CaselockError(f"{name} reaches {largest:g}, whose variance overflows.\nRescale it.")
    samples = [values, *(values[group == index] for index in range(group_count))]
    sizes = np.array([sample.size for sample in samples])
    is_suppressed = suppress_small_cells(sizes[None], min_group_size, has_column_totals=False)[0]
    statistics: list[dict[str, Any]] = [
        {
            **dict(
                zip(
                    ("lower_quartile", "median", "upper_quartile"),
                    np.quantile(sample, [0.25, 0.5, 0.75]),
                    strict=True,
                )
            ),
            "mean": sample.mean(),
            "sd": sample.std(ddof=1) if sample.size > 1 else None,
        }
        if sample.size and not hidden
        else {}
        for sample, hidden in zip(samples, is_suppressed, strict=True)
    ]
    fields: dict[str, Any] = {"kind": "number", "suppressed": bool(is_suppressed.any())}
    if not is_suppressed.any() and np.count_nonzero(sizes[1:]) > 1 and np.ptp(values):
        moments = [
            (np.array([sample.mean()]), np.array([[sample.var(ddof=1)]]))
            for sample in samples[1:]
            if sample.size > 1
        ]
        fields |= {
            "standardised_difference": _find_largest_difference(moments),
            "test": "Kruskal-Wallis",
            "p_value": _run_kruskal_wallis_test(values, group),
        }
    return statistics, fields


def _describe_category(
    name: str, values: ArrayLike, group: Ints, group_count: int, min_group_size: int
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return the level counts of all `values` and of each group, and the other fields of `Characteristic`."""
    levels, codes = encode_groups(values, group.size, name)
    check_level_count(levels, name)
    by_group = np.bincount(codes * group_count + group, minlength=len(levels) * group_count)
    order = sorted(range(len(levels)), key=lambda index: _RANGE_ORDER.get(levels[index][:1], 0))
    levels, by_group = [levels[index] for index in order], by_group.reshape(len(levels), group_count)[order]
    counts = np.column_stack([by_group.sum(axis=1), by_group])
    is_suppressed: Flags = suppress_small_cells(counts, min_group_size)
    statistics: list[dict[str, Any]] = [
        {
            "levels": [
                LevelCount(
                    level=level,
                    count=None if hidden else count,
                    fraction=None if hidden or not column.any() else count / column.sum(),
                )
                for level, count, hidden in zip(levels, column, hidden_cells, strict=True)
            ]
        }
        for column, hidden_cells in zip(counts.T, is_suppressed.T, strict=True)
    ]
    fields: dict[str, Any] = {"kind": "category", "suppressed": bool(is_suppressed.any())}
    table = by_group[:, by_group.any(axis=0)]
    if not is_suppressed.any() and min(table.shape) > 1:
        moments = [(p, np.diag(p) - np.outer(p, p)) for p in (table / table.sum(axis=0)).T]
        fields["standardised_difference"] = _find_largest_difference(moments)
        fields["test"], fields["p_value"] = run_independence_test(table)
    return statistics, fields


def _find_largest_difference(moments: list[tuple[Floats, Floats]]) -> float | None:
    """Return the largest Mahalanobis distance between two groups' means (Yang and Dalton 2012).

    It is None if two groups differ in a direction in which neither varies, where it is infinite.
    """
    distances = []
    for (first_mean, first_covariance), (second_mean, second_covariance) in combinations(moments, 2):
        difference, covariance = first_mean - second_mean, (first_covariance + second_covariance) / 2
        solution = np.linalg.pinv(covariance, 1e-12, hermitian=True) @ difference
        if not np.allclose(covariance @ solution, difference):
            return None
        distances.append(float(np.sqrt(max(float(solution @ difference), 0))))
    return max(distances, default=None)


def _run_kruskal_wallis_test(values: Floats, group: Ints) -> float:
    """Return the p-value, with ties corrected. For two groups it is that of the rank-sum test."""
    ranks = compute_midranks(values)
    ranks = ranks - ranks.mean()
    sizes = np.bincount(group)
    between = (np.square(np.bincount(group, ranks)[sizes > 0]) / sizes[sizes > 0]).sum()
    return float(scipy.special.chdtrc(np.count_nonzero(sizes) - 1, between / ranks.var(ddof=1)))
