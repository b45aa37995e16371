"""Writing a plan's directory of blinded reading sheets, and reading the completed sheets."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import polars as pl

from caselock.errors import CaselockError, FileError
from caselock.intake.cells import ROW
from caselock.intake.table import READERS, format_file_name
from caselock.reports.spreadsheet import to_csv, to_xlsx
from caselock.schemas.reader_models import Protocol
from caselock.stats.readers.plan import Plan
from caselock.stats.readers.table import COLUMNS, list_levels, reject_rows
from caselock.storage.files import write_private
from caselock.tasks.ingestion.source import Source
from caselock.tasks.readers.columns import locate_columns

SHEETS_DIRECTORY, KEY_FILE = "sheets", "key.csv"
_ANSWERS = ("decision", "rating", "confidence", "seconds", "timed_out")


def write_plan(
    plan: Plan,
    protocol: Protocol,
    directory: Path,
    file_format: Literal["csv", "xlsx"] = "csv",
    data_note: str | None = None,
) -> None:
    """Write the files of `plan` to `directory`, with sheets in `file_format`.

    Raises:
        CaselockError: `directory` is not empty. Another plan's key may be the only way to unblind its sheets.
    """
    if directory.exists() and any(directory.iterdir()):
        raise CaselockError(f"{directory} is not empty.\nName a new directory with --output.")
    for name, table in (("schedule.csv", plan.schedule), ("cases.csv", plan.cases), (KEY_FILE, plan.key)):
        write_private(directory / name, to_csv(table, data_note))
    write_private(directory / "protocol.json", protocol.model_dump_json(indent=1).encode())
    write_private(directory / "instructions.txt", _format_instructions(plan, protocol).encode())
    stems = {reader: re.sub(r"[^\w-]+", "_", reader)[:60] for reader, _ in plan.sheets}
    if len({stem.casefold() for stem in stems.values()}) < len(stems):
        stems = {reader: f"{number}-{stem}" for number, (reader, stem) in enumerate(stems.items(), 1)}
    for (reader, period), sheet in plan.sheets.items():
        content = (to_xlsx if file_format == "xlsx" else to_csv)(sheet, data_note)
        write_private(
            directory / SHEETS_DIRECTORY / f"{stems[reader]}-period-{period}.{file_format}", content
        )


def _format_instructions(plan: Plan, protocol: Protocol) -> str:
    classes = list_levels(plan.cases["truth"])
    periods = plan.schedule.select("period", "opens", "closes").unique().sort("period").iter_rows()
    lines = [
        "Read the cases in the order of your sheet, and change only its empty columns.",
        "",
        *(f"Period {period}: {opens} to {closes}" for period, opens, closes in periods),
        "",
        f"decision: {'positive or negative' if classes == ['0', '1'] else 'one of ' + ', '.join(classes)}.",
        *(["rating: from 0 (surely negative) to 100 (surely positive)."] if protocol.ratings else []),
        "confidence: from 1 (a guess) to 10 (certain).",
        "seconds: your reading time as one number, such as 199. Not 3:19.",
        "timed_out: 1 if a time limit ended the read. Otherwise leave it empty.",
        "",
        "If you are unsure, give your best answer with a low confidence.",
    ]
    return "\n".join(lines) + "\n"


def read_plan(source: Source, key: Path | None) -> pl.DataFrame:
    """Return the unblinded reads in `source`, which is a plan directory or its sheets directory.

    Raises:
        FileError: `key` (by default the plan's) is missing, or a sheet has an unsupported format.
    """
    directory = source.path / SHEETS_DIRECTORY if (source.path / SHEETS_DIRECTORY).is_dir() else source.path
    key = key or directory.resolve().parent / KEY_FILE
    if not key.is_file():
        raise FileError(
            f"{source.path} is not a plan: it has no {KEY_FILE}.\nName a file, or the key with --key."
        )
    # Spreadsheet programs keep lock files beside an open one.
    files = [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file() and not path.name.startswith((".", "~$"))
    ]
    if unsupported := [path for path in files if path.suffix.lower() not in READERS]:
        raise FileError(
            f"{format_file_name(unsupported[0])} is among the sheets, and cannot be read.\n"
            "Save it as CSV or xlsx, or move it."
        )
    return unblind_sheets([replace(source, path=path) for path in files if not path.samefile(key)], key)


def unblind_sheets(sheets: Sequence[Source], key: Path) -> pl.DataFrame:
    """Return every read in `key`, with its answer if `sheets` has one. Only answers are read.

    Raises:
        CaselockError: There are no sheets, or a sheet has a reader and code that `key` lacks.
    """
    locations = locate_columns(Source(key), [*COLUMNS, "code"])
    for name in ("reader_id", "code", "case_id", "truth", "condition"):
        locations.require_any(name)
    match = [pl.col(name).str.to_uppercase().alias(f"#{name}") for name in ("reader_id", "code")]
    planned = locations.read_table().values.with_columns(match).drop(ROW, "code")
    if not sheets:
        raise FileError(f"There are no reading sheets.\nPut them in the plan's directory {SHEETS_DIRECTORY}.")
    answers = pl.concat(map(_read_sheet_answers, sheets), how="diagonal_relaxed").with_columns(match)
    join_columns = ["#reader_id", "#code"]
    reject_rows(
        answers.join(planned, on=join_columns, how="anti", maintain_order="left"),
        pl.lit(True),
        "the key has no case {code} for reader {reader_id}.",
        "Restore the sheet's reader_id and case_id, and check that the key is this plan's.",
    )
    answers = answers.drop("reader_id", "code")
    return planned.join(answers, on=join_columns, how="left", maintain_order="left_right").drop(join_columns)


def _read_sheet_answers(sheet: Source) -> pl.DataFrame:
    locations = locate_columns(sheet, ["reader_id", "case_id", *_ANSWERS])
    for alternatives in (["reader_id"], ["case_id"], ["decision", "rating"]):
        locations.require_any(*alternatives)
    answer_columns = [name for name in _ANSWERS if name in locations.positions]
    rows = locations.read_table().values.filter(pl.any_horizontal(pl.col(answer_columns).is_not_null()))
    row_label = pl.col(ROW).cast(pl.String) + pl.lit(f" of {format_file_name(sheet.path)}")
    return rows.select(row_label, "reader_id", *answer_columns, code="case_id")
