"""The input files of the FDA's iMRMC: free text, "BEGIN DATA:", then reader, case, modality and score."""

import re
from collections.abc import Iterator

import polars as pl

from caselock.errors import FileError
from caselock.intake.cells import FAULT, ROW, Cells, check_row_count
from caselock.intake.headers import ColumnRequest
from caselock.intake.text import decode_text
from caselock.schemas.settings import Conventions

_HEADER_COUNTS = {"N0": "negative cases", "N1": "positive cases", "NR": "readers", "NM": "modalities"}
IMRMC_COLUMNS = ("reader_id", "case_id", "condition", "rating")


def read_imrmc(data: bytes, requested: ColumnRequest, _: Conventions) -> Cells:
    """Parse the `requested` columns of an iMRMC file. Truths remain rows of the reader "-1" or "truth".

    Raises:
        FileError: `data` has no "BEGIN DATA:" line, or too many rows.
    """
    header, body = _split_header(data)
    positions = requested.locate_columns([*IMRMC_COLUMNS, "data_note"])
    simulation_note = re.search(r"(?im)^.{0,150}simulat.{0,150}", header)
    data_note = positions.pop("data_note", None) is not None and simulation_note
    check_row_count(body.count("\n"))
    separator = next((mark for mark in ";\t" if body.count(mark) >= max(body.count(","), 1)), ",")
    lines = pl.DataFrame({"line": body.split("\n")}).with_row_index(ROW, header.count("\n") + 1)
    # iMRMC ignores spaces, so that "reader 1" is "reader1".
    line = pl.col("line").str.replace_all(rf'[[\s"]--[{separator}]]', "").str.strip_chars_end(separator)
    cells = pl.col("line").str.split(separator)
    frame = (
        lines.with_columns(line)
        .filter(pl.col("line") != "")
        .select(
            pl.col(ROW).cast(pl.Int64),
            *(cells.list.get(index, null_on_oob=True).alias(name) for name, index in positions.items()),
            pl.when(cells.list.len() != len(IMRMC_COLUMNS))
            .then(pl.lit("The row is not a reader, a case, a modality and a score."))
            .alias(FAULT),
        )
    )
    if data_note:
        frame = frame.with_columns(data_note=pl.lit(data_note[0]))
    return Cells(frame, comma_is_likely_decimal=separator == ";")


def describe_count_mismatches(data: bytes, rows: pl.DataFrame) -> Iterator[str]:
    """Yield a note for each header count in `data` that differs from `rows`. iMRMC also only warns."""
    is_truth = pl.col("reader_id").str.to_lowercase().is_in(["-1", "truth"])
    truths, reads = rows.filter(is_truth).unique("case_id")["rating"], rows.filter(~is_truth)
    actual_counts = [
        (truths == 0).sum(),
        (truths == 1).sum(),
        *(reads[c].n_unique() for c in ("reader_id", "condition")),
    ]
    header = _split_header(data)[0]
    for (key, noun), number in zip(_HEADER_COUNTS.items(), actual_counts, strict=True):
        stated = re.search(rf'(?im)^[ \t"]*{key}[ \t]*[:=][ \t]*([0-9]{{1,9}})\b', header)
        if stated and int(stated[1]) != number:
            yield (
                f"The header counts {int(stated[1]):,} {noun} ({key}), and the data have {number:,}. "
                "Check that the file is complete."
            )


def _split_header(data: bytes) -> tuple[str, str]:
    text = decode_text(data).replace("\r\n", "\n").replace("\r", "\n")
    start = re.search(r'(?im)^[ \t"]*BEGIN[ \t]*DATA[ \t]*:?[ \t",;]*$', text)
    if start is None:
        raise FileError('it has no line "BEGIN DATA:", which an iMRMC file has above its reads.')
    return text[: start.start()], text[start.end() :]
