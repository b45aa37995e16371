"""Detection of quote marks that merge several rows of delimited text into one cell."""

from collections.abc import Mapping, Sequence

import polars as pl

from caselock.errors import FileError
from caselock.intake.cells import ROW

_SCHEMA = {ROW: pl.Int64, "position": pl.Int64, "cell_count": pl.Int64, "text": pl.String}
_LINE_BREAK = r"\r\n?|\n"
_MAX_COUNTED_SEPARATORS = 200


def list_multiline_cells(table: pl.DataFrame, other_rows: Mapping[int, Sequence[str]]) -> pl.DataFrame:
    """Return the `ROW`, `position`, `text` and row's `cell_count` of each cell that contains a line break.

    Args:
        table: `ROW`, and every cell of the well-formed rows, in columns named by position.
        other_rows: The cells of the remaining rows, by row number.
    """
    records = [
        (number, position, len(cells), cell)
        for number, cells in other_rows.items()
        for position, cell in enumerate(cells)
        if "\n" in cell or "\r" in cell
    ]
    frames = [pl.DataFrame(records, _SCHEMA, orient="row")]
    if table.height:
        multiline_rows = table.filter(pl.any_horizontal(pl.exclude(ROW).str.contains("[\r\n]")))
        cells = multiline_rows.unpivot(index=ROW, variable_name="position", value_name="text")
        cells = cells.filter(pl.col("text").str.contains("[\r\n]")).with_columns(cell_count=table.width - 1)
        frames.append(cells.select(*_SCHEMA).cast(pl.Schema(_SCHEMA)))
    return pl.concat(frames).sort(ROW, "position")


def refuse_merged_rows(cells: pl.DataFrame, separator: str, width: int, title_line_breaks: int) -> None:
    """Raise `FileError` if one of the multiline `cells` reads as parts of several rows of `width` cells.

    That is so if a later line of the cell is a complete row, or if its first and last lines each complete
    one with the cells beside them. `title_line_breaks` counts the line breaks within cells above the header.
    """
    separator_counts = (
        pl.col("text")
        .str.replace_all(_LINE_BREAK, "\n")
        .str.split("\n")
        .list.eval(pl.element().str.count_matches(separator, literal=True).cast(pl.Int64))
    )
    counts, position, line_breaks = pl.col("counts"), pl.col("position"), pl.col("counts").list.len() - 1
    encloses_row = counts.list.slice(1).list.max() >= min(width - 1, _MAX_COUNTED_SEPARATORS)
    joins_rows = (position + counts.list.first() >= width - 1) & (
        counts.list.last() + pl.col("cell_count") - position >= width
    )
    last_line = pl.col(ROW) + title_line_breaks + line_breaks.cum_sum()
    merged = (
        cells.with_columns(counts=separator_counts)
        .with_columns(first_line=last_line - line_breaks, last_line=last_line)
        .filter(encloses_row | joins_rows)
    )
    for number, first_number, last_number in merged.select(ROW, "first_line", "last_line").iter_rows():
        raise FileError(
            f"a quote mark opens in row {number} and merges lines {first_number} to {last_number} of the "
            "file into one cell, although they look like separate rows.\n"
            "Close or remove it. If the cell is right, save the table as xlsx."
        )
