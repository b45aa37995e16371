"""The reader of patient tables whose columns are not declared in advance."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from caselock.errors import FileError
from caselock.intake.cells import ROW
from caselock.intake.headers import ColumnRequest
from caselock.intake.missing import mask_missing_values
from caselock.intake.spelling import describe_near_spellings
from caselock.intake.table import Table, read_table
from caselock.schemas.columns import Column, normalize_category
from caselock.stats.arrays import Flags, Ints, as_patients
from caselock.tasks.ingestion.source import DATA_NOTE, Source, get_data_note, raise_first_problem
from caselock.tasks.omics.outcomes import read_responses

NO_OUTCOME = "the outcome is missing"


@dataclass(frozen=True)
class PatientTable:
    """The rows of a table that have an outcome."""

    name: str
    table: pl.DataFrame
    ids: list[str]
    groups: Ints
    """Rows of one patient have the same number."""
    responded: Flags
    rcb: Ints | None
    left_out: dict[str, int]
    """The number of rows that were dropped, by cause."""
    data_note: str | None
    near_spellings: dict[str, list[str]] = field(default_factory=dict)
    """For each categorical column, sentences on its levels that are probably misspelt."""


def read_patients(
    source: Source,
    features: Mapping[str, str],
    outcome: str | None,
    ids: Sequence[str],
    categories: Collection[str],
    numbers: Collection[str] = (),
) -> PatientTable:
    """Read a table's ids, outcome and features. A feature's type is that of most of its cells.

    Args:
        source: The file, with its conventions and label spellings.
        features: The file's header for each feature name.
        outcome: The outcome's header, or None to keep every row.
        ids: Id headers. The first identifies the rows, and the last the patients.
        categories: The features that are declared categorical.
        numbers: The features that are declared numeric.

    Raises:
        FileError: If a column is absent, a cell cannot be read, or no row has an outcome.
    """
    # Columns are read under numbered names, since a header may be any text.
    keys = {name: f"column {index + 1}" for index, name in enumerate(features)}
    role_headers = {"outcome": outcome} if outcome else {}
    role_headers |= {"case_id": ids[0], "patient_id": ids[-1]} if ids else {}
    columns = [
        Column(name=key, kind="category" if name in categories else "number") for name, key in keys.items()
    ]
    columns += [Column(name=name, kind="category" if name == "outcome" else "id") for name in role_headers]
    mapping = {key: features[name] for name, key in keys.items()}
    request = ColumnRequest(
        [*columns, DATA_NOTE], mapping | role_headers, "Name it as the training table does."
    )
    try:
        table = read_table(
            source.path, request, source.conventions, remedies={"number": 'Add --decimal "." or ","'}
        )
        declared = {*categories, *numbers}
        text_keys = _find_text_columns(table, {key for name, key in keys.items() if name not in declared})
        text = table.text
        if text_keys:  # as numbers, they have lost levels such as "None" and "-"
            text_request = replace(
                request,
                columns=[
                    column.model_copy(update={"kind": "category"}) if column.name in text_keys else column
                    for column in request.columns
                ],
            )
            text = read_table(source.path, text_request, source.conventions).text
    except FileError as error:
        raise FileError(re.sub(r"(?<=in |or )column \d+", lambda key: mapping[key[0]], str(error))) from None
    levels = {
        name: mask_missing_values(text[key])
        for name, key in keys.items()
        if name in categories or key in text_keys
    }
    values = table.values.with_columns(
        _normalise_levels(cells).alias(keys[name]) for name, cells in levels.items()
    )
    responded, rcb = read_responses(table, outcome, source.labels) if outcome else (values[ROW] < 0, None)
    has_outcome, by_row = responded.is_not_null(), pl.format("row {}", ROW)
    case = pl.coalesce("case_id", by_row) if ids else by_row
    if not has_outcome.any():
        raise FileError(f"{table.name}: no row has a value in {outcome or 'any column'}.")
    identifiers = values.select(case=case, patient=pl.coalesce("patient_id", case) if ids else case).filter(
        has_outcome
    )
    return PatientTable(
        name=table.name,
        table=pl.DataFrame([values[ROW], *(values[key].alias(name) for name, key in keys.items())]).filter(
            has_outcome
        ),
        ids=identifiers["case"].to_list(),
        groups=as_patients(identifiers["patient"].str.to_uppercase().to_list(), identifiers.height),
        responded=responded.filter(has_outcome).to_numpy(),
        rcb=None if rcb is None else rcb.filter(has_outcome).to_numpy(),
        left_out={} if has_outcome.all() else {NO_OUTCOME: int((~has_outcome).sum())},
        data_note=get_data_note(table),
        near_spellings={name: describe_near_spellings(cells, name) for name, cells in levels.items()},
    )


def _find_text_columns(table: Table, undeclared: Collection[str]) -> list[str]:
    """Return the `undeclared` columns that are mostly text. A few words among numbers are errors."""
    is_feature = pl.col("column").str.starts_with("column ").fill_null(False)
    text_columns, errors = [], [table.problems.filter(~is_feature)]
    for (key,), problems in table.problems.filter(is_feature).group_by("column"):
        if key in undeclared and 2 * problems.height > table.text[key].count():
            text_columns.append(key)
        else:
            errors.append(
                problems.with_columns(pl.col("reason") + "\nCorrect it, or use --categorical or --exclude.")
            )
    raise_first_problem(table.name, errors)
    return text_columns


def _normalise_levels(cells: pl.Series) -> pl.Series:
    return pl.Series(cells.name, [cell and normalize_category(cell) for cell in cells], pl.String)
