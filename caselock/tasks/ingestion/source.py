"""Tables for analysis. An unreadable cell is an error, because there is no quarantine to account for it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from caselock.errors import CaselockError, FileError
from caselock.intake.cells import ROW
from caselock.intake.frames import TableInput, resolve_table
from caselock.intake.headers import ColumnRequest
from caselock.intake.missing import mask_missing_values
from caselock.intake.table import Table, quote_cell, read_table, select_problems
from caselock.runtime.names import join_names
from caselock.schemas.columns import Column, Labels
from caselock.schemas.settings import Conventions

DATA_NOTE = Column(name="data_note", kind="text", optional=True)
"""Our exports carry it when their data are simulated, constructed or replayed."""


@dataclass(frozen=True, init=False)
class Source:
    """A table to analyse, and how to read it.

    Args:
        path: A file, or a pandas or polars frame, which is validated exactly as a file is.
        mapping: The table's header for each of caselock's column names, where they differ.
        labels: The spellings of the positive and the negative class.
        conventions: The date order, decimal mark, sheet and patient id pattern.
    """

    path: Path
    mapping: Mapping[str, str]
    labels: Labels
    conventions: Conventions

    def __init__(
        self,
        path: TableInput,
        mapping: Mapping[str, str] | None = None,
        labels: Labels | None = None,
        conventions: Conventions | None = None,
    ) -> None:
        object.__setattr__(self, "path", resolve_table(path))
        object.__setattr__(self, "mapping", mapping or {})
        object.__setattr__(self, "labels", labels or Labels())
        object.__setattr__(self, "conventions", conventions or Conventions())


def read_source(
    source: Source,
    columns: Sequence[Column],
    labelled: Sequence[str] = (),
    positions: Mapping[str, int] | None = None,
    scales: Sequence[str] = (),
) -> Table:
    """Read `columns` and `DATA_NOTE` from `source`.

    Args:
        source: The table.
        columns: The columns to read.
        labelled: The names of the category columns to convert to booleans. A label such as "pending" is
            missing.
        positions: Column positions that are already known from `read_headers`.
        scales: The number columns whose cells may add a description, as in "3 - equivocal".

    Raises:
        FileError: The table or one of its cells cannot be read.
        CaselockError: The source's mapping names an unknown column.
    """
    check_mapping(source, [column.name for column in columns])
    remedy = "Name it with --column OURS=THEIRS, as in --column truth=label."
    request = ColumnRequest([*columns, DATA_NOTE], source.mapping, remedy, positions or {}, scales)
    table = read_table(
        source.path, request, source.conventions, remedies={"number": 'Add --decimal "." or ","'}
    )

    truth = source.labels.truth
    advice = pl.lit(
        f"is not one of: {join_names(list(truth))}.\n"
        "Give the spellings with --positive and --negative. If the row holds totals, remove it."
    )
    unknown, labels = [], []
    for name in labelled:
        cells = mask_missing_values(table.values[name], truth)
        classes = _classify_labels(cells.drop_nulls().unique().to_list(), truth)
        labels.append(cells.replace_strict(classes, default=None, return_dtype=pl.Boolean))
        is_unknown = pl.lit(cells.is_not_null() & labels[-1].is_null())
        unknown.append(
            select_problems(table.values, is_unknown, name, "", quote_cell(pl.col(name), name) + advice)
        )
    raise_first_problem(table.name, [table.problems, *unknown])
    return replace(table, values=table.values.with_columns(labels))


def _classify_labels(spellings: Sequence[str], truth: Mapping[str, bool]) -> dict[str, bool]:
    """Return `truth` with the `spellings` that state their class: "+", "-" and codes as in "1:Recurred"."""
    classes = dict(truth)
    if "+" in spellings and truth.get("positive") and truth.get("negative") is False:
        classes = {"+": True, "-": False} | classes
    for spelling in spellings:
        match = re.fullmatch(r"([01]) ?: ?(\D.*)", spelling)
        if match and match[1] in truth and truth.get(match[2], truth[match[1]]) == truth[match[1]]:
            classes.setdefault(spelling, truth[match[1]])
    return classes


def check_mapping(source: Source, names: Sequence[str]) -> None:
    """Raise `CaselockError` if the mapping of `source` has a key that is not in `names`."""
    for name in source.mapping.keys() - names:
        raise CaselockError(
            f'--column: "{name}" is not one of {join_names(names, 20)}.\nWrite it as OURS=THEIRS.'
        )


def raise_first_problem(file_name: str, problems: Iterable[pl.DataFrame]) -> None:
    """Raise `FileError` for the first row of `file_name` that is in `problems`, if there is one."""
    sorted_problems = pl.concat(problems).sort(ROW, maintain_order=True)
    if sorted_problems.height:
        other_count = sorted_problems[ROW].n_unique() - 1
        more = f"\n{other_count:,} more rows cannot be read either." if other_count else ""
        raise FileError(f"{file_name}, row {sorted_problems[ROW][0]}: {sorted_problems['reason'][0]}{more}")


def find_empty_cells(table: Table, name: str) -> pl.DataFrame:
    """Return a problem for each empty cell in the column `name`."""
    return select_problems(table.text, pl.col(name).is_null(), name, "", pl.lit(f"{name} is empty."))


def get_data_note(table: Table) -> str | None:
    """Return the first five distinct values of the table's data note, joined, or None."""
    return " ".join(table.values[DATA_NOTE.name].drop_nulls().unique(maintain_order=True).head(5)) or None
