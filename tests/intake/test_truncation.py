import gzip

import pytest

from caselock.intake.headers import ColumnRequest
from caselock.intake.redaction import join_remainder, redact_file
from caselock.intake.truncation import find_open_ending, is_truncated
from caselock.schemas.columns import Column
from caselock.schemas.settings import Conventions

REQUEST = ColumnRequest([Column(name=name, kind="text") for name in ("case_id", "seen_at", "score")])
CONTENT = "case_id,name,seen_at,score\n" + "".join(f"B-1{n},Doe,2026-05-1{n},0.9{n}\n" for n in range(5))


def test_every_truncation_inside_a_row_is_flagged_unless_the_row_is_complete():
    for length in range(1, len(CONTENT)):
        text = CONTENT[:length]
        if not text.endswith("\n") and CONTENT[length] != "\n":
            assert find_open_ending(text, ",").may_be_truncated, text
    for complete in (CONTENT.strip(), "id,site\na,North\nb,Geneva\nc,North"):
        assert not find_open_ending(complete, ",").may_be_truncated
    assert [is_truncated(f"id,{name}\na,0".encode(), ".csv") for name in ("score", "label")] == [True, False]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("0.12 0.97 0", True),
        ("0.12 0.97 0.", True),
        ("0.12 0.97 0.5", False),
        ("0.12 0.34 0.97 0.5", True),
        ("0.12 0.3 0.97 0.5", False),
        ("0 0.97 1", False),
        ("0.12 0.97 1", False),
        ("3/30/2026 3/31/2026 4/1/2026", False),
        ("1.2e-01 9.7e-01 9.7", True),
        ("2026-05-12 2026-05-1", True),
        ("3/14/2026 12/14/2026 3/4/2026", False),
        ("malignant malignant benign", False),
        ("malignant benign mal", True),
        ('a "b', True),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_last_cell_is_compared_with_those_above_it(values, expected, encoding):
    text = "id;value\n" + "\n".join(f"x;{value}" for value in values.split())
    assert is_truncated(text.encode(encoding), ".csv") == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_redacted_file_and_its_remainder_give_the_declared_cells(tmp_path, encoding):
    path, data = tmp_path / "cases.csv", CONTENT.encode(encoding)

    def redact_content(content):
        path.write_bytes(content)
        return redact_file(path, [REQUEST], Conventions()).data

    expected = CONTENT.replace("Doe", "").encode(encoding)
    for length in range(CONTENT.index("B-13"), len(CONTENT)):
        start = CONTENT[:length].encode(encoding)
        assert (
            redact_content(join_remainder(redact_content(start), data[len(start) :], REQUEST)) == expected
        ), start


@pytest.mark.parametrize("previous", [CONTENT, CONTENT.strip()])
@pytest.mark.parametrize("start", ["", "Export 2026\n", "2026,,,\n", "\ufeff"])
def test_a_new_file_of_the_same_name_is_not_a_remainder(previous, start):
    assert join_remainder(previous.encode(), (start + CONTENT).encode(), REQUEST) is None


def test_rows_under_unknown_headers_are_not_a_remainder():
    assert join_remainder(CONTENT.encode(), b"a,b,c,d\nB-20,Doe,2026-05-10,0.1\n", REQUEST) is None


def test_a_compressed_file_loses_its_titles_and_undeclared_cells(tmp_path):
    (path := tmp_path / "cases.csv.gz").write_bytes(gzip.compress(f"For Dr Doe\n{CONTENT}".encode()))
    redacted = redact_file(path, [REQUEST], Conventions())
    assert (redacted.name, redacted.data.decode()) == ("cases.csv", "\n" + CONTENT.replace("Doe", ""))
