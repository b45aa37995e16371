"""Great Expectations suites built from column specifications."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from caselock.errors import FileError
from caselock.intake.cells import ROW
from caselock.intake.expectations import ExpectationResult, ExpectationSpec, run_expectations
from caselock.intake.table import PROBLEMS, Table, quote_cell, select_problems
from caselock.runtime.names import join_names
from caselock.schemas.columns import Column
from caselock.schemas.records import CheckResult


@dataclass(frozen=True)
class Check:
    """One expectation on a `column`, with its `name` for reports and the `complaint` for a row that fails
    it.
    """

    column: str
    name: str
    complaint: str
    expectation: ExpectationSpec


def build_suite(columns: Sequence[Column]) -> list[Check]:
    """Return the checks for presence, range and known levels that `columns` specify."""
    checks = []
    for column in columns:
        name = column.name
        if column.required:
            present = ExpectationSpec("ExpectColumnValuesToNotBeNull", {"column": name})
            checks.append(Check(name, f"{name} is present", f"{name} is missing.", present))
        if column.minimum is not None or column.maximum is not None:
            between = ExpectationSpec(
                "ExpectColumnValuesToBeBetween",
                {"column": name, "min_value": column.minimum, "max_value": column.maximum},
            )
            limits = " to ".join(
                "any" if end is None else f"{end:g}" for end in (column.minimum, column.maximum)
            )
            checks.append(Check(name, f"{name} is in range", f"is outside its range, {limits}.", between))
        if column.levels is not None:
            known = ExpectationSpec(
                "ExpectColumnValuesToBeInSet", {"column": name, "value_set": list(column.levels)}
            )
            checks.append(
                Check(name, f"{name} is a known value", f"is not one of: {join_names(column.levels)}.", known)
            )
    return checks


def run_suite(values: pl.DataFrame, checks: Sequence[Check]) -> list[ExpectationResult]:
    """Run `checks` on `values`, and return one result for each, in the same order."""
    batch = values.select({check.column: None for check in checks}.keys()).to_arrow()
    return run_expectations(batch, [check.expectation for check in checks])


def validate_table(table: Table, checks: Sequence[Check]) -> tuple[pl.DataFrame, list[CheckResult]]:
    """Run `checks` on `table`.

    Returns:
        Every problem, including the reader's, and the number of rows that failed each check.

    Raises:
        FileError: A check could not be run.
    """
    problems = [table.problems]
    for check, result in zip(checks, run_suite(table.values, checks), strict=True):
        rows = result.result.get("unexpected_index_list")
        # An expectation that errors names no rows, and would otherwise let them all through.
        if rows is None or len(rows) != result.result["unexpected_count"] or result.success != (not rows):
            raise FileError(
                f'{table.name}: the check "{check.name}" could not be run, so no row was stored.\n'
                f"Check the settings of {check.column} in caselock.toml."
            )
        if rows:
            cell = pl.col(check.column)
            reason = pl.concat_str(quote_cell(cell, check.column), pl.lit(check.complaint), ignore_nulls=True)
            problems.append(
                select_problems(table.text[rows], pl.col(ROW) > 0, check.column, check.name, reason)
            )

    # Report one problem per cell, and for a malformed row only the problem of the row.
    malformed = pl.col("column").is_null()
    distinct_problems = (
        pl.concat([pl.DataFrame(schema=PROBLEMS), *problems])
        .unique([ROW, "column"], keep="first", maintain_order=True)
        .filter(malformed | ~malformed.any().over(ROW))
    )
    failures = dict.fromkeys((check.name for check in checks), 0) | dict(
        distinct_problems.group_by("check", maintain_order=True).len().iter_rows()
    )
    return distinct_problems, [CheckResult(check=name, failed_rows=count) for name, count in failures.items()]
