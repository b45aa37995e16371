"""The workbook reader against openpyxl's cell-by-cell reading of generated workbooks."""

import io
import re
import warnings
import zipfile
from datetime import datetime

import openpyxl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.utils.datetime import from_excel

from caselock.errors import FileError
from caselock.intake import sheet_xml
from caselock.intake.cells import format_cell
from caselock.intake.formulas import UNCALCULATED
from caselock.intake.headers import ColumnRequest
from caselock.intake.workbook import read_workbook
from caselock.schemas.columns import Column
from caselock.schemas.settings import Conventions

KINDS = {"case_id": "id", "seen_at": "time", "unread": None, "score": "number", "site": "text"}
REQUEST = ColumnRequest([Column(name=name, kind=kind) for name, kind in KINDS.items() if kind])
SHEET, STRINGS = "xl/worksheets/sheet1.xml", "xl/sharedStrings.xml"
FORMATS = ["General", "00000", "0.00", "0%", "yyyy-mm-dd", "dd/mm/yyyy hh:mm", "hh:mm", "[h]:mm", "@"]
TEXTS = st.text("ab1 \t\r\n\xa0&<>\"'é😀", min_size=1, max_size=6) | st.sampled_from(
    ["00101", "_x000D_", "</row>", "a xmlns", "<c r=", " "]
)
NUMBERS = (
    st.floats(allow_nan=False, allow_infinity=False, width=32)
    | st.floats(-2, 80_000)
    | st.integers(-5, 200)
    | st.sampled_from([4e-12, 1.234, 59, 60, 61, 1e15, 12345678901234567, 46_000.999999999])
)
CELLS = st.one_of(
    st.none(),
    st.tuples(st.just("number"), NUMBERS, st.sampled_from(FORMATS)),
    st.tuples(st.sampled_from(["string", "rich_string"]), TEXTS, st.just("General")),
    st.tuples(st.just("boolean"), st.booleans(), st.just("General")),
    st.tuples(st.just("blank"), st.none(), st.sampled_from(FORMATS)),
    st.tuples(
        st.just("formula"),
        st.sampled_from([0, 0.5, "#DIV/0!", "#N/A", "a & b", True]),
        st.sampled_from(FORMATS),
    ),
)
# Each rewrites the XML as another program would, and changes no value.
DIALECTS = {
    "unchanged": lambda xml: xml,
    "indented": lambda xml: re.sub(r"(<(?:row|c|si)[ >]|</row>)", r"\n \1", xml),
    "prefixed": lambda xml: re.sub(r"<(/?)(?=\w)", r"<\1x:", xml).replace("xmlns=", "xmlns:x="),
    "type before style": lambda xml: re.sub(r'( s="\d+")( t="\w+")', r"\2\1", xml),
    "character references": lambda xml: xml.replace("é", "&#233;"),
    "late comment": lambda xml: xml.replace('<row r="5"', '<!-- <c r="A4"/></row> --><row r="5"'),
    "single quotes": lambda xml: re.sub(r' t="(\w+)"', r" t='\1'", xml),
    "no first reference": lambda xml: re.sub(r'<c r="A\d+"', "<c", xml),
    "understated dimension": lambda xml: re.sub(r'<dimension ref="[^"]*"', '<dimension ref="A1"', xml),
}


def write_workbook(rows, is_inline=False, is_1904=False, is_merged=False):
    options = {"constant_memory": is_inline, "date_1904": is_1904}
    with xlsxwriter.Workbook(buffer := io.BytesIO(), options) as book:
        sheet, bold = book.add_worksheet(), book.add_format({"bold": True})
        formats = {code: book.add_format({"num_format": code}) for code in FORMATS}
        sheet.write_row(0, 0, list(KINDS))
        for row_index, row in enumerate(rows, 1):
            for position, (method, value, code) in ((i, cell) for i, cell in enumerate(row) if cell):
                arguments = {
                    "rich_string": (value, bold, "x"),
                    "formula": ("=1/2", formats[code], value),
                }.get(method, (value, formats[code]))
                getattr(sheet, f"write_{method}")(row_index, position, *arguments)
        if is_merged:
            sheet.merge_range(len(rows) + 1, 0, len(rows) + 1, 3, "merged")
    return buffer.getvalue()


def rewrite_parts(data, rewrite, names=(SHEET, STRINGS)):
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(buffer := io.BytesIO(), "w") as target:
        for name in source.namelist():
            xml = source.read(name).decode()
            target.writestr(name, rewrite(xml) if name in names else xml)
    return buffer.getvalue()


def format_expected(cell, kind, epoch):
    value = cell.value
    if isinstance(value, str):
        return value.strip()
    if type(value) in (int, float):
        if kind == "time" and 0 < value <= 73_050:
            value = from_excel(value, epoch)
        elif kind == "id" and abs(value) >= 1e15:
            return f"{value:.14E}"
        elif kind == "id" and value == int(value) and cell.number_format == "00000":
            return f"{int(value):05}"
    return format_cell(value, kind)


def read_with_openpyxl(data, uncalculated=()):
    """Return each row's number and texts. `uncalculated` has the row numbers and positions of such cells."""
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    book.active.reset_dimensions()
    with warnings.catch_warnings(action="ignore"):  # about dates beyond the calendar
        rows = list(book.active.iter_rows(min_row=2, max_col=len(KINDS)))
    return [
        (
            number,
            *(
                UNCALCULATED
                if (number, position) in uncalculated
                else format_expected(cell, kind, book.epoch)
                for position, (cell, kind) in enumerate(zip(row, KINDS.values(), strict=True))
                if kind
            ),
        )
        for number, row in enumerate(rows, 2)
        if any(cell.value is not None and str(cell.value).strip() for cell in row)
    ]


def read_rows(data):
    return [row[:-1] for row in read_workbook(data, REQUEST, Conventions()).frame.rows()]


@settings(max_examples=60)
@given(
    rows=st.lists(st.lists(CELLS, min_size=5, max_size=5) | st.just([]), min_size=4, max_size=10),
    options=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    dialect=st.sampled_from(list(DIALECTS)),
    block_bytes=st.sampled_from([700, 1 << 20]),
)
def test_values_equal_those_of_openpyxl(rows, options, dialect, block_bytes):
    data = rewrite_parts(write_workbook(rows, *options), DIALECTS[dialect])
    uncalculated = {
        (number, position)
        for number, row in enumerate(rows, 2)
        for position, cell in enumerate(row)
        if cell and cell[:2] == ("formula", 0)
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sheet_xml, "_BLOCK_BYTES", block_bytes)
        assert read_rows(data) == read_with_openpyxl(data, uncalculated)


@pytest.mark.parametrize("dialect", list(DIALECTS)[:5])
@pytest.mark.parametrize("is_inline", [False, True])
def test_usual_markup_does_not_need_the_slow_parser(monkeypatch, dialect, is_inline):
    monkeypatch.delattr(sheet_xml, "_parse_cells")
    monkeypatch.setattr("openpyxl.reader.strings.read_string_table", None)
    row = [
        ("number", 101, "00000"),
        ("number", 44_633.5, "yyyy-mm-dd"),
        ("formula", "#DIV/0!", "General"),
        ("number", 4e-12, "0.00"),
        ("rich_string", "é & ", "General"),
    ]
    data = rewrite_parts(write_workbook([row, [("blank", None, "@")]], is_inline, True), DIALECTS[dialect])
    assert read_rows(data) == [(2, "00101", "2026-03-14T12:00:00", "4e-12", "é & x")]


def test_iso_dates_and_phonetic_guides_are_read():
    book = openpyxl.Workbook(iso_dates=True)
    book.active.append(list(KINDS))
    book.active.append(["a", datetime.fromisoformat("2026-03-14T09:30"), None, True, "site name"])
    book.save(buffer := io.BytesIO())
    guide = 'name</t><rPh sb="0" eb="1"><t>guide</t></rPh>'
    data = rewrite_parts(buffer.getvalue(), lambda xml: xml.replace("name</t>", guide))
    assert read_rows(data) == [(2, "a", "2026-03-14T09:30:00", "True", "site name")]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<v>777</v>", "<v>7x7</v>"),
        ("<v>777</v>", "<v>777"),
        ("<v>777</v>", "<v>&undefined;</v>"),
        ("><v>777</v>", ' t="s"><v>777</v>'),
        ("><v>777</v>", ' t="d"><v>March</v>'),
        ("</sheetData>", ""),
        ("</worksheet>", ""),
        ("<worksheet", '<!DOCTYPE a [<!ENTITY a "b">]><worksheet'),
        ('<row r="402"', '<row r="401"'),  # openpyxl would drop this row
    ],
)
def test_damage_after_the_header_rows_and_in_an_unread_column_is_refused(long_workbook, old, new):
    with pytest.raises(FileError, match="it is damaged"):
        read_rows(rewrite_parts(long_workbook, lambda xml: xml.replace(old, new), [SHEET]))


@pytest.fixture(scope="module")
def long_workbook():
    row = [("number", 1, "General")] * 5
    data = write_workbook([row] * 400 + [[None, None, ("number", 777, "General")]])
    assert len(read_rows(data)) == 401
    return data
