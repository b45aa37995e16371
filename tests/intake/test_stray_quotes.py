"""Stray quote marks never merge rows silently."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caselock.errors import FileError
from caselock.intake.cells import FAULT
from caselock.intake.delimited import read_delimited
from caselock.intake.headers import ColumnRequest
from caselock.schemas.columns import Column
from caselock.schemas.settings import Conventions

HEADER = ["case_id", "site", "score", "note"]
REQUEST = ColumnRequest([Column(name="case_id", kind="id")])


def read_text(text):
    return read_delimited(text.encode(), REQUEST, Conventions()).frame


@given(
    opening=st.tuples(st.integers(0, 2), st.integers(1, 3)) | st.tuples(st.integers(1, 2), st.just(0)),
    closing=st.tuples(st.integers(1, 2), st.integers(0, 3), st.sampled_from(['"{}', '{}"', '"{}"'])),
    separator=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_two_stray_quotes_are_refused_with_their_lines(opening, closing, separator, line_end):
    rows = [list(HEADER), *([f"c{index}", "North", "1", "none"] for index in range(5))]
    (first_index, first_position), (distance, last_position, template) = opening, closing
    rows[first_index][first_position] = f'"{rows[first_index][first_position]}'
    rows[first_index + distance][last_position] = template.format("x")

    with pytest.raises(
        FileError, match=f"lines {first_index + 1} to {first_index + distance + 1} of the file"
    ):
        read_text("".join(separator.join(row) + line_end for row in rows))


def test_multiline_cells_are_read_and_shift_the_line_numbers():
    text = '"Two-line\ntitle"\ncase_id,site,score,"free\ntext"\na,"North,\nWing 2",1,"one,\ntwo, three"\n'
    assert read_text(text).select("case_id", FAULT).rows() == [("a", None)]
    with pytest.raises(FileError, match="opens in row 4 and merges lines 8 to 9"):
        read_text(text + 'b,"North,1,none\nc,South",1,none\n')


def test_a_ragged_row_says_that_it_spans_lines():
    faults = read_text('case_id,site,score,note\na,"North\nb,South",1\nc,South,1,none\n')[FAULT]
    assert "merges 2 lines into this row" in faults[0]
    assert faults[1] is None
