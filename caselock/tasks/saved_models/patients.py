"""Reading the patients that a saved model scores, with the reader and the missing values of a case file."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from caselock.errors import FileError
from caselock.intake.cells import ROW
from caselock.intake.headers import ColumnRequest, normalize_header
from caselock.intake.table import read_headers, read_table
from caselock.runtime.names import join_names
from caselock.schemas.columns import Column
from caselock.schemas.saved_model import ModelDescription
from caselock.tasks.ingestion.categories import mask_missing_categories
from caselock.tasks.ingestion.source import DATA_NOTE, Source, check_mapping, get_data_note

ID, PROBLEM = "#id", "#problem"
MAX_PATIENTS = 100_000
_ID_COLUMNS = tuple(Column(name=name, kind="id", optional=True) for name in ("case_id", "patient_id"))
_REMEDY = "Add it, or name it with --column OURS=THEIRS. `caselock model show` lists the inputs."


@dataclass(frozen=True)
class NewPatients:
    """`frame` has `ROW`, `ID`, the inputs, and the first unreadable cell of each row as its `PROBLEM`."""

    frame: pl.DataFrame
    data_note: str | None
    notes: tuple[str, ...]


def list_table_columns(model: ModelDescription) -> list[Column]:
    """Return the columns that `model` reads from a table: its inputs, and those of its eligibility."""
    columns = {name: Column(name=name, kind="text") for name in model.eligibility}
    return list(
        (columns | {column.name: column for column in model.inputs if not column.from_matrix}).values()
    )


def read_new_patients(source: Source, model: ModelDescription) -> NewPatients:
    """Read one patient from each row of `source`. An unreadable cell affects only its own row.

    Raises:
        CaselockError: The table is unreadable, lacks a column, or has no rows or over `MAX_PATIENTS`.
    """
    inputs = list_table_columns(model)
    columns = list({column.name: column for column in (*_ID_COLUMNS, DATA_NOTE, *inputs)}.values())
    names = [column.name for column in columns]
    check_mapping(source, names)
    headers = read_headers(
        source.path, [*names, *model.headers.values(), *source.mapping.values()], source.conventions
    )
    mapping = _select_training_headers(model.headers, headers) | dict(source.mapping)
    table = read_table(
        source.path,
        ColumnRequest(columns, mapping, _REMEDY),
        source.conventions,
        remedies={"number": 'Add --decimal "." or ","'},
    )
    if not 0 < table.values.height <= MAX_PATIENTS:
        raise FileError(
            f"{table.name}: it has {table.values.height:,} rows, and 1 to {MAX_PATIENTS:,} are accepted."
            "\nGive one row for each patient, below a header."
        )
    table, notes = mask_missing_categories(table, inputs), list(table.notes)
    present = set(map(normalize_header, headers))
    if absent := [c.name for c in inputs if normalize_header(mapping.get(c.name, c.name)) not in present]:
        notes.append(f"Inputs that {table.name} has no column for: {join_names(absent)}.")
    problems = table.problems.group_by(ROW).agg(pl.col("reason").first().alias(PROBLEM))
    frame = table.values.with_columns(pl.coalesce("case_id", "patient_id").alias(ID))
    frame = frame.join(problems.cast({ROW: frame.schema[ROW]}), on=ROW, how="left", maintain_order="left")
    if (last_row := table.unterminated) and last_row.column:
        ending = f"the file ends in {last_row.column} without a line break"
        if last_row.is_truncated:
            problem = pl.when(pl.col(ROW) == last_row.row).then(pl.lit(f"{ending}, and is truncated"))
            frame = frame.with_columns(pl.coalesce(PROBLEM, problem))
        elif last_row.is_short:
            notes.append(f"Check row {last_row.row}: {ending}, so its last value may be truncated.")
    return NewPatients(frame, get_data_note(table), tuple(notes))


def _select_training_headers(training_headers: Mapping[str, str], headers: list[str]) -> dict[str, str]:
    """A table may spell an input as the training table did, or by the input's own name."""
    present = set(map(normalize_header, headers))
    return {name: header for name, header in training_headers.items() if normalize_header(header) in present}
