"""Measure the biomarkers of a table of cases, without a workspace."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from caselock.errors import CaselockError, FileError, UnusableSlideError
from caselock.intake.headers import ColumnRequest, normalize_header
from caselock.intake.table import read_headers, read_table
from caselock.reports.spreadsheet import to_csv
from caselock.runtime.progress import create_progress_bar
from caselock.runtime.step_logging import log_step
from caselock.schemas.biomarkers import BIOMARKERS
from caselock.schemas.columns import Column
from caselock.schemas.settings import Conventions
from caselock.scorers.slides.files import parse_slide_names
from caselock.slides.biomarkers import pool
from caselock.storage.files import write_private
from caselock.tasks.biomarkers.files import MeasurementMethod, attribute_errors_to
from caselock.tasks.ingestion.source import find_empty_cells, raise_first_problem

_FILE_COLUMNS = ("slides", "masks", "slide", "mask")
_RESULT_SCHEMA = {
    **dict.fromkeys((*BIOMARKERS, "tumour_mm2"), pl.Float64),
    "scant_tumour": pl.Boolean,
    "problem": pl.String,
}


@log_step("measure biomarkers", count_name="cases")
def measure_cases(
    table: Path, output_path: Path, method: MeasurementMethod, mpp: float | None
) -> tuple[pl.DataFrame, str | None]:
    """Measure every case in a table, and write the results as CSV.

    Args:
        table: A file with `case_id`, `slides` or `masks`, and optionally `mpp` and `mitoses`.
        output_path: The CSV file to write.
        method: How each file is measured.
        mpp: The resolution in microns per pixel for cases that give none.

    Returns:
        One row for each case, and any data note. A case with an unusable file has a `problem` and no values.

    Raises:
        CaselockError: If `table` is invalid, or `output_path` is not a separate CSV file.
    """
    if output_path.suffix.lower() != ".csv" or output_path.resolve() == table.resolve():
        raise CaselockError(
            "--out must be a .csv file other than the --cases table.\nGive --out another name."
        )
    method, slide_mpp = replace(method, unstated_mpp=mpp), mpp if method.networks else None
    cases, rows, notes = _read_cases(table), [], dict[str | None, None]()
    with create_progress_bar("cases", cases["case_id"].n_unique(), enabled=method.progress) as bar:
        for (case_id,), case_rows in cases.group_by("case_id", maintain_order=True):
            try:
                slides = []
                for file, case_mpp, mitoses in dict.fromkeys(_list_case_files(case_rows, table.parent)):
                    with attribute_errors_to(file):
                        measurement = method.measure_file(file, case_mpp or slide_mpp, mitoses)
                    slides.append(measurement.biomarkers)
                    notes[measurement.mask.data_note] = None
                case = pool(slides, method.definitions)
                reasons = (f"{name}: {reason}" for name, reason in case.not_evaluable.items())
                rows.append({"case_id": case_id, **dict(case), "not_evaluable": "; ".join(reasons) or None})
            except (UnusableSlideError, FileError) as problem:
                rows.append({"case_id": case_id, "problem": str(problem).splitlines()[0]})
            bar.update()
    result = pl.DataFrame(
        rows, {"case_id": pl.String, **_RESULT_SCHEMA, "not_evaluable": pl.String, "caution": pl.String}
    )
    note = " ".join(filter(None, notes)) or None
    write_private(output_path, to_csv(result, note))
    return result, note


def _read_cases(path: Path) -> pl.DataFrame:
    headers = set(map(normalize_header, read_headers(path, ["case_id", *_FILE_COLUMNS], Conventions())))
    columns = [
        Column(name="case_id", kind="id"),
        Column(name="slides", kind="text"),
        Column(name="mpp", kind="number", optional=True),
        Column(name="mitoses", kind="text", optional=True),
    ]
    file_header = next((name for name in _FILE_COLUMNS if name in headers), "slides")
    table = read_table(
        path,
        ColumnRequest(columns, {"slides": file_header}),
        Conventions(),
        remedies={"number": "Use a decimal point"},
    )
    raise_first_problem(
        table.name, [table.problems, find_empty_cells(table, "case_id"), find_empty_cells(table, "slides")]
    )
    return table.values


def _list_case_files(
    rows: pl.DataFrame, base_directory: Path
) -> list[tuple[Path, float | None, Path | None]]:
    """Return each file with its mpp and mitoses file, from one cell or from several `rows`."""
    case_files: list[tuple[Path, float | None, Path | None]] = []
    for row in rows.iter_rows(named=True):
        files, marks = (
            [base_directory / name for name in parse_slide_names(row[key] or "")]
            for key in ("slides", "mitoses")
        )
        if marks and len(marks) != len(files):
            raise UnusableSlideError("the case does not list one file of mitoses for each mask")
        case_files += [
            (file, row["mpp"], marks[index] if marks else None) for index, file in enumerate(files)
        ]
    return case_files
