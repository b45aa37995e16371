"""Tables with a row for each case and a column for each reader."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from caselock.errors import FileError
from caselock.intake.cells import ROW
from caselock.intake.missing import mask_missing_values
from caselock.intake.numbers import detect_decimal_marks, parse_numbers, strip_scale_descriptions
from caselock.intake.table import Table, clean_cells, format_file_name
from caselock.runtime.names import join_names
from caselock.stats.readers.table import TIMEOUT_LABELS, fold_text
from caselock.stats.readers.validation import MAX_READERS
from caselock.tasks.ingestion.source import DATA_NOTE, Source
from caselock.tasks.readers import reader_columns
from caselock.tasks.readers.columns import ColumnLocations

_MIN_LABEL_FRACTION = 0.95


def read_wide_table(
    locations: ColumnLocations, patterns: Sequence[str], header: bool | None
) -> tuple[pl.DataFrame, list[str]]:
    """Return one row per read, and notes on how the columns were interpreted.

    Args:
        locations: The standard columns of the file.
        patterns: Names or glob patterns of the reader columns. Default: the remaining columns.
        header: Whether the first row names the readers. None infers it.

    Raises:
        FileError: The columns or values are ambiguous.
    """
    try:
        reader_indices = reader_columns.select_reader_columns(
            locations.headers, set(locations.positions.values()), patterns
        )
    except FileError as error:
        raise FileError(f"{format_file_name(locations.source.path)}: {error}") from None
    if len(reader_indices) > 2 * MAX_READERS:
        raise FileError(
            f"{format_file_name(locations.source.path)}: {len(reader_indices):,} columns would be readers, "
            f"and the limit is {MAX_READERS:,} readers.\n{reader_columns.READER_COLUMN_REMEDY}"
        )
    if len(reader_indices) < 2:
        locations.require_any("reader_id")
    with_readers = replace(
        locations, positions=locations.positions | {f"#{index}": index for index in reader_indices}
    )
    table = with_readers.read_table()
    try:
        reads, readers = _unpivot_readers(table, locations, reader_indices, bool(patterns), header)
    except FileError as error:
        raise FileError(f"{table.name}{',' if str(error).startswith('row ') else ':'} {error}") from None
    return reads, [
        *table.notes,
        f"Columns taken as readers: {join_names(readers, 30)}.",
        *with_readers.describe_unused_columns(),
    ]


def _unpivot_readers(
    table: Table, locations: ColumnLocations, reader_indices: list[int], confirmed: bool, header: bool | None
) -> tuple[pl.DataFrame, list[str]]:
    cells = table.text.unpivot(
        [f"#{index}" for index in reader_indices], index=ROW, variable_name="#column", value_name="cell"
    )
    cells = cells.with_columns(pl.col("#column").str.slice(1).cast(pl.Int64))
    cases = table.values.select(ROW, *locations.positions, DATA_NOTE.name)
    first_row = pl.DataFrame({"cell": [locations.headers[index] for index in reader_indices]})
    first_row = clean_cells(first_row["cell"], "category").to_frame()
    if header is None:
        header = bool(locations.positions) or confirmed or _is_header(first_row["cell"], cells["cell"])
    if header:
        readers = {index: locations.headers[index] for index in reader_indices if locations.headers[index]}
    else:
        first = (cases[ROW].head(1).to_list() or [2])[0] - 1
        first_row = first_row.with_columns(
            pl.lit(first, pl.Int64).alias(ROW), pl.Series("#column", reader_indices)
        )
        cells = pl.concat([first_row, cells], how="diagonal")
        cases = pl.concat([first_row.head(1).select(ROW), cases], how="diagonal")
        readers = {index: f"column {index + 1}" for index in reader_indices}

    if "case_id" not in cases.columns:
        if "condition" in cases.columns:
            raise FileError("nothing says which rows are one case.\nName it with --column case_id=THEIRS.")
        cases = cases.with_columns(case_id=pl.int_range(1, pl.len() + 1).cast(pl.String))
    names = reader_columns.parse_reader_headers(
        list(readers.values()), "condition" in cases.columns, confirmed
    )
    reader_table = pl.DataFrame({"#column": list(readers), **names}, schema_overrides={"#column": pl.Int64})
    in_use = pl.col("cell").is_not_null().any().over("#column")
    reads = cells.filter(in_use).join(reader_table, on="#column").join(cases, on=ROW).sort(ROW, "#column")
    reads = _parse_answers(reads, locations.source)
    if not confirmed:
        reader_columns.reject_outlier_columns(reads, readers)
    return reads.drop("#column", "cell"), list(readers.values())


def _is_header(first_row: pl.Series, cells: pl.Series) -> bool:
    """Return whether `first_row` holds reader names, that is, values that mostly do not occur in `cells`."""
    names, numbers = fold_text(first_row).drop_nulls(), _parse_numeric_cells(first_row, None)
    if numbers.count() == names.len():
        if numbers.to_list() not in ([*range(len(first_row))], [*range(1, len(first_row) + 1)]):
            return False
        if not names.is_in(fold_text(cells).implode()).all():
            return True
        raise FileError(
            "its first row could be the readers' numbers or the first case.\nAdd --header or --no-header."
        )
    return 2 * names.is_in(fold_text(cells).implode()).sum() <= names.len()


def _parse_numeric_cells(text: pl.Series, decimal: str | None) -> pl.Series:
    return parse_numbers(text, detect_decimal_marks([text]), decimal, comma_is_likely_decimal=False)["value"]


def _parse_answers(reads: pl.DataFrame, source: Source) -> pl.DataFrame:
    """Numbers are ratings, unless nearly all are labels or the truth has several classes."""
    reads = reads.with_columns(mask_missing_values(reads["cell"], source.labels.truth))
    labels, words = list(source.labels.truth), fold_text(reads["cell"])
    timed_out = words.is_in(TIMEOUT_LABELS)
    numbers = _parse_numeric_cells(strip_scale_descriptions(reads["cell"]), source.conventions.decimal)
    truths = reads["truth"] if "truth" in reads.columns else pl.Series(dtype=pl.String)
    labelled = words.is_in([*labels, *TIMEOUT_LABELS]).sum() >= _MIN_LABEL_FRACTION * words.count()
    multiclass = truths.is_in(labels).sum() < _MIN_LABEL_FRACTION * truths.count()
    if labelled or multiclass or 2 * numbers.count() < words.count():
        return reads.with_columns(decision=words)
    unparsed = reads.filter(numbers.is_null() & ~timed_out & (words != "-"))
    if unparsed.height:
        row, column, cell = unparsed.select(ROW, "#column", "cell").row(0)
        raise FileError(
            f'row {row}: "{cell[:60]}" in column {column + 1} is not clearly a number, as most are.\n'
            f"Correct it, or add --decimal. {reader_columns.READER_COLUMN_REMEDY}"
        )
    return reads.with_columns(rating=numbers, timed_out=timed_out)
