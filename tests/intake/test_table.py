import io
import json
import zipfile
from datetime import UTC, datetime

import openpyxl
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caselock.errors import FileError
from caselock.intake import cells, records, table, workbook
from caselock.intake.headers import ColumnRequest
from caselock.schemas.columns import Column
from caselock.schemas.settings import Conventions

COLUMNS = [
    Column(name="case_id", kind="id"),
    Column(name="seen_at", kind="time"),
    Column(name="score", kind="number"),
    Column(name="site", kind="text", optional=True),
]
CLEAN = "case_id,seen_at,score,site\n00101,2026-03-14,0.25,Lefèvre\n00102,2026-03-04,1234.5,Main\n"
EXPECTED = [
    ("00101", datetime(2026, 3, 14, tzinfo=UTC), 0.25, "Lefèvre"),
    ("00102", datetime(2026, 3, 4, tzinfo=UTC), 1234.5, "Main"),
]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")

    def read_content(data, name="cases.csv", mapping=None, **conventions):
        (directory / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return table.read_table(
            directory / name, ColumnRequest(COLUMNS, mapping or {}), Conventions(**conventions)
        )

    return read_content


def get_rows(result):
    return result.values.drop(cells.ROW).rows()


def get_reasons(result):
    return dict(result.problems.select(cells.ROW, "reason").iter_rows())


def build_workbook(formats=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, lines in sheets.items():
        sheet = book.create_sheet(name)
        for line in lines:
            sheet.append(line)
        for cell, number_format in formats:
            sheet[cell].number_format = number_format
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def build_parquet(frame):
    frame.write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


SAVED_AS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": SEMICOLONS,
    "thousands": SEMICOLONS.replace("1234", "1.234"),
    "cp1252": CLEAN.encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "titles": "sep=;\nScore, by site, for March\n;;;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("\n00102", "\n\n,,,\n  \n00102") + ",,,\n\n",
    "headers as words": CLEAN.replace("case_id,seen_at,score", " Case ID ,SeenAt,SCORE"),
    "stray spaces": CLEAN.replace(",", " ,\u00a0"),
    "quotes after spaces": "\n".join('"' + line.replace(",", '", "') + '"' for line in CLEAN.splitlines()),
    "ids as formulas": CLEAN.replace("00101", '="00101"'),
    "another column": CLEAN.replace("\n", ',"a note,\nin two lines"\n'),
    "day first": CLEAN.replace("2026-03-14", "14/03/2026").replace("2026-03-04", "04/03/2026"),
    "month first": CLEAN.replace("2026-03-14", "3/14/2026").replace("2026-03-04", "3/4/2026"),
    "separate accents": CLEAN.replace("è", "e\u0300"),
}


@pytest.mark.parametrize("data", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, data):
    result = read(data)
    assert get_rows(result) == EXPECTED
    assert get_reasons(result) == {}


HEADER = [column.name for column in COLUMNS]
TYPED = [[case, time.replace(tzinfo=None), score, site] for case, time, score, site in EXPECTED]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in TYPED]
FORMATS = {
    "cases.XLSX": build_workbook(
        Notes=[["About the score"]], Data=[["Export"], [], HEADER, TYPED[0], [], TYPED[1]]
    ),
    "zeros.xlsx": build_workbook(
        [("A2", "00000"), ("A3", "00000")], Data=[HEADER, *([int(row[0]), *row[1:]] for row in TYPED)]
    ),
    "cases.parquet": build_parquet(pl.DataFrame(RECORDS)),
    "zoned.parquet": build_parquet(
        pl.DataFrame(RECORDS).with_columns(pl.col("seen_at").dt.convert_time_zone("Asia/Tokyo"))
    ),
    "cases.jsonl": "\n\n".join(json.dumps(record, default=str) for record in RECORDS),
    "keys.jsonl": json.dumps(RECORDS[0], default=str)
    + "\n"
    + json.dumps({key.upper(): value for key, value in reversed(RECORDS[1].items())}, default=str),
    "array.json": json.dumps(RECORDS, default=str, indent=2),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_reads_alike(read, name):
    assert get_rows(read(FORMATS[name], name)) == EXPECTED


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.jsonl"])
def test_a_typed_number_is_exact_whatever_the_decimal_setting(read, name):
    numbers = [1.234, 4e-12, 0.1234567890123456]
    records = [{"case_id": 7.0, "seen_at": "2026-01-01", "score": number} for number in numbers]
    data = {
        "a.xlsx": build_workbook(Data=[HEADER[:3], *(list(record.values()) for record in records)]),
        "a.parquet": build_parquet(pl.DataFrame(records)),
        "a.jsonl": "\n".join(map(json.dumps, records)),
    }[name]
    result = read(data, name, decimal=",")
    assert result.values.select("case_id", "score").rows() == [("7", number) for number in numbers]


@pytest.mark.parametrize("site", ["µm ℃", "教康贾冲" * 5, "Зути", "é"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_never_taken_for_cp1252(read, site, encoding):
    assert read(CLEAN.replace("Lefèvre", site).encode(encoding)).values["site"][0] == site


def test_rows_are_numbered_as_a_spreadsheet_shows_them(read):
    result = read(
        "Title\n\n" + CLEAN + "\n3,2026-01-01,0,93,Main\n4,2026-01-01\n1.2E+11,2026-01-01,high,Main\n"
    )
    assert result.values[cells.ROW].to_list() == [4, 5, 7, 8, 9]
    assert "4 cells and the row 5" in get_reasons(result)[7]
    assert "the row 2" in get_reasons(result)[8]
    assert result.problems.filter(pl.col(cells.ROW) == 9)["column"].to_list() == ["case_id", "score"]


def test_a_decimal_comma_cannot_hide_in_an_unnamed_column(read):
    assert "wrong columns" in get_reasons(read("case_id,seen_at,score,\n1,2026-01-01,0,93\n"))[2]


def test_a_spreadsheet_error_is_named(read):
    result = read(build_workbook(Data=[HEADER, ["1", 46095, "#DIV/0!"]]), "a.xlsx")
    assert get_reasons(result) == {2: '"#DIV/0!" in score is not a number.'}
    assert result.values["seen_at"].item() == datetime(2026, 3, 14, tzinfo=UTC)


def test_one_broken_json_line_leaves_the_others(read):
    result = read(FORMATS["keys.jsonl"] + '\n{"case_id": \n' + "[" * 100_000, "a.jsonl")
    assert get_rows(result)[:2] == EXPECTED
    assert list(get_reasons(result)) == [3, 4]


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (
            "case_id,seen_at,score\n1,03/04/2026,1",
            "a.csv",
            r'row 2: "03/04/2026".*3 April 2026 or 4 March.*\n.*date_order',
        ),
        ('case_id,seen_at,score\n1,2026-01-01,"1,234"', "a.csv", r"could be 1234 or 1.234.\n.*decimal"),
        ("case_id;seen_at;score\n1;2026-01-01;1.234", "a.csv", "could be 1.234 or 1234"),
        ("Report\nid,seen_at,prob\n", "a.csv", "no column case_id, score. It has: id, seen_at, prob"),
        ("case_id,seen_at,Score,SCORE\n", "a.csv", "columns 3 and 4"),
        (CLEAN.replace("Lef", '"Lef'), "a.csv", "quote mark opens in row 2"),
        (CLEAN.replace("00101", '"00101'), "a.csv", "quote mark opens in row 2"),
        ("", "a.csv", "empty"),
        (CLEAN, "a.xls", "Save it as"),
        (CLEAN, "a.xlsx", "not xlsx"),
        (CLEAN, "a.parquet", "not Parquet"),
        (build_parquet(pl.DataFrame([RECORDS[0] | {"site": ["a", "b"]}])), "a.parquet", "holds lists"),
        (build_workbook(March=[HEADER], April=[HEADER]), "a.xlsx", '"March" and "April"'),
    ],
    ids=lambda value: "" if len(value) > 12 else None,
)
def test_an_unreadable_file_is_refused_with_its_cause(read, data, name, message):
    with pytest.raises(FileError, match=message):
        read(data, name)


def test_an_open_quote_is_found_in_an_unrequested_column_of_a_wide_file(read):
    header = "case_id,seen_at,score," + ",".join(f"x{index}" for index in range(2000))
    rows = (f'{number},2026-01-01,0.5,"a\nb","c"' + ",d" * 1998 for number in range(3))
    content = "\n".join([header, *rows, ""])
    assert read(content).values["case_id"].to_list() == ["0", "1", "2"]
    with pytest.raises(FileError, match="quote mark opens in row 2"):
        read(content.replace('"a\nb","c"', '"a,c', 1).replace('"a\nb","c"', "a,c"))


def test_settings_resolve_what_the_file_cannot(read):
    result = read(
        "Nr;seen_at;score\n1;03/04/2026;1.234", mapping={"case_id": "nr"}, date_order="mdy", decimal=","
    )
    assert get_rows(result) == [("1", datetime(2026, 3, 4, tzinfo=UTC), 1234, None)]
    assert get_rows(read(build_workbook(A=[HEADER], B=[HEADER, *TYPED]), "a.xlsx", sheet="B")) == EXPECTED


def test_limits_are_enforced(read, monkeypatch):
    monkeypatch.setattr(cells, "MAX_ROWS", 1)
    for name, data in {"a.csv": CLEAN, **FORMATS}.items():
        with pytest.raises(FileError, match="limit"):
            read(data, name)
    with pytest.raises(FileError, match="limit"):
        read("case_id" + "," * 99_000)
    with pytest.raises(FileError, match="cells, which is the limit"):
        read(CLEAN[:26] + "," * 5_000 + "\n" * 100_000)
    monkeypatch.setattr(workbook, "MAX_UNPACKED_BYTES", 1 << 20)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", bytes(2 << 20))
    with pytest.raises(FileError, match="unpacks"):
        read(buffer.getvalue(), "a.xlsx")


@pytest.mark.parametrize("text", ["x" * (2 << 20), "<r><t>x</t></r>" * 100_000], ids=["plain", "rich"])
def test_a_huge_cell_is_refused_before_it_is_parsed(read, text):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", f"<sst><si>{text}</si></sst>")
    with pytest.raises(FileError, match="cell of more than 32,767 characters"):
        read(buffer.getvalue(), "a.xlsx")


@given(st.sampled_from([("a.csv", CLEAN), ("b.csv", SEMICOLONS), *FORMATS.items()]), st.data())
@settings(max_examples=200)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(read, sample, data):
    name, content = sample
    damaged = bytearray(content.encode() if isinstance(content, str) else content)
    for _ in range(data.draw(st.integers(1, 4))):
        offset = data.draw(st.integers(0, len(damaged)))
        patch = st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b",", b"\x00", b"\\ud800", b"e999"])
        damaged[offset : offset + data.draw(st.integers(0, 3))] = data.draw(patch)
    try:
        result = read(bytes(damaged), name)
    except FileError as error:
        assert str(error).startswith(name)  # noqa: PT017
    else:
        assert result.values[cells.ROW].is_unique().all()
        assert result.values["score"].is_finite().all()


def test_a_wide_row_is_not_parsed_as_one_long_cell(tmp_path):
    path = tmp_path / "wide.csv"
    names = [f"expression_of_gene_{index}" for index in range(20_000)]
    path.write_text(",".join(names) + "\n" + ",".join(["0.12345678901234567"] * 20_000) + "\n")
    result = table.read_table(path, ColumnRequest([Column(name=names[-1], kind="number")]), Conventions())
    assert result.values[names[-1]].to_list() == [0.12345678901234567]


def test_grouped_columns_retain_their_values_and_problems(tmp_path):
    path = tmp_path / "wide.csv"
    path.write_text("a;b;c;d\n1;2,5;x;4\n5;;7;8%\n")
    request = ColumnRequest([Column(name=name, kind="number", optional=True) for name in "abecd"])
    result = table.read_table(path, request, Conventions())
    assert get_rows(result) == [(1, 2.5, None, None, 4), (5, None, None, 7, 0.08)]
    assert get_reasons(result) == {2: '"x" in c is not a number.'}


def test_a_text_stored_once_for_many_cells_counts_at_its_full_size(read, monkeypatch):
    monkeypatch.setattr(records, "MAX_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(FileError, match="unpacks"):
        read(build_parquet(pl.DataFrame([RECORDS[0] | {"site": "x" * 2_000}] * 1_000)), "a.parquet")
