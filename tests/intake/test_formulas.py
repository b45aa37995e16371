"""A formula that was never calculated is not read as 0 or as missing."""

import io
import zipfile

import openpyxl
import pytest
import xlsxwriter

from caselock.errors import FileError
from caselock.intake.headers import ColumnRequest
from caselock.intake.lines import read_lines
from caselock.intake.redaction import redact_file
from caselock.intake.table import read_table
from caselock.schemas.columns import Column
from caselock.schemas.settings import Conventions
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.study import Study

ROWS = [
    ["case_id", "patient_id", "accessioned_at", "score", "percent"],
    ["A", "P1", "2026-03-14", 0, "=D2*100"],
    ["B", "P2", "2026-03-14", "=E3/100", 97],
]
REQUEST = ColumnRequest([Column(name="case_id", kind="id"), Column(name="score", kind="number")])


def write_with_xlsxwriter(path, result=0):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for index, row in enumerate(ROWS):
            sheet.write_row(index, 0, row)
        sheet.write_formula("D3", ROWS[2][3], None, result)


def write_with_openpyxl(path):
    book = openpyxl.Workbook()
    for row in ROWS:
        book.active.append(row)
    book.save(path)


@pytest.mark.parametrize("write", [write_with_xlsxwriter, write_with_openpyxl])
def test_an_uncalculated_formula_is_named(tmp_path, write):
    write(path := tmp_path / "cases.xlsx")
    table = read_table(path, REQUEST, Conventions())
    assert table.values["score"].to_list() == [0, None]
    assert table.problems["reason"][0].startswith("Cell D3 has a formula that was never calculated.")
    assert redact_file(path, [REQUEST], Conventions()).data.endswith(b"B,#UNCALCULATED!\n")
    with pytest.raises(FileError, match="Cell E2 has a formula"):
        read_lines(path)


def test_its_case_is_quarantined(tmp_path):
    write_with_xlsxwriter(path := tmp_path / "cases.xlsx")
    batch = ingest_cases(Study.create(tmp_path / "study"), path)
    assert (batch.accepted, batch.quarantined) == (1, 1)


def test_a_calculated_result_is_read(tmp_path):
    write_with_xlsxwriter(path := tmp_path / "cases.xlsx", 0.97)
    assert read_table(path, REQUEST, Conventions()).values["score"].to_list() == [0, 0.97]

    write_with_xlsxwriter(buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as original, zipfile.ZipFile(path, "w") as recalculated:
        for name in original.namelist():
            recalculated.writestr(name, original.read(name).replace(b' fullCalcOnLoad="1"', b""))
    assert read_table(path, REQUEST, Conventions()).values["score"].to_list() == [0, 0]
