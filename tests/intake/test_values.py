from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caselock.intake.numbers import detect_decimal_marks, parse_numbers
from caselock.intake.times import parse_times


def parse_number_cells(*cells, decimal=None):
    text = pl.Series(cells, dtype=pl.String)
    return parse_numbers(text, detect_decimal_marks([text]), decimal, False)["value"].to_list()


def parse_time_cells(*cells, zone="UTC", order=None):
    return parse_times(pl.Series(cells, dtype=pl.String), zone, order)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234", "2"], [1.234, 2]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "0.5"], [None, 0.5]),
        (["1.234", "0,5"], [None, 0.5]),
        (["0,125", "1,5E-01", "12,5 %"], [0.125, 0.15, 0.125]),
        (["1 234,5", "1,234.5", "1'234.5", "1.234.567"], [1234.5, 1234.5, 1234.5, 1234567]),
        (["\u22123", "\uff11.\uff15", "+.5"], [-3, 1.5, 0.5]),
        (["inf", "1e999", "NAN", "<0.01", "1,2,3", "0.5 mm", "1_0", "0x1"], [None] * 8),
        (["0.5", "0."], [0.5, None]),
    ],
)
def test_numbers(cells, expected):
    assert parse_number_cells(*cells) == expected


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.sampled_from(".,"))
def test_any_float_round_trips_exactly(values, mark):
    assert parse_number_cells(*(repr(value).replace(".", mark) for value in values), decimal=mark) == values


SPELLINGS = {
    "%Y-%m-%d %H:%M:%S": None,
    "%Y-%m-%dT%H:%M": None,
    "%Y/%m/%d %H:%M:%S.%f": None,
    "%Y%m%d%H%M": None,
    "%d.%m.%Y %H:%M": None,
    "%d %b %Y %H:%M": None,
    "%d-%b-%y %H:%M": None,
    "%B %d, %Y %I:%M %p": None,
    "%d%b%Y:%H:%M:%S": None,
    "%d/%m/%y %H:%M": "dmy",
    "%m/%d/%Y %I:%M:%S %p": "mdy",
    "%y-%m-%d %H:%M": "ymd",
}
moments = st.integers(0, 28_000_000).map(lambda minutes: datetime.fromtimestamp(6e8 + minutes * 60, UTC))


@given(st.lists(moments, min_size=1, max_size=20), st.sampled_from(list(SPELLINGS)))
def test_any_time_round_trips_in_any_format(values, spelling):
    local = [value.astimezone(ZoneInfo("Asia/Kolkata")).strftime(spelling) for value in values]
    assert (
        parse_time_cells(*local, zone="Asia/Kolkata", order=SPELLINGS[spelling])["value"].to_list() == values
    )


@given(moments, st.sampled_from(["America/St_Johns", "Europe/Paris", "UTC"]))
def test_an_offset_outranks_the_study_time_zone(value, zone):
    assert (
        parse_time_cells(value.astimezone(ZoneInfo(zone)).isoformat(), zone="Asia/Tokyo")["value"].item()
        == value
    )


@pytest.mark.parametrize(
    ("cell", "complaint"),
    [
        ("03/04/2026", "could be 3 April 2026 or 4 March 2026"),
        ("26-03-14", "could be 26 March 2014 or 14 March 2026"),
        ("2026-03-29 02:30", "clocks changed"),
        ("2026-10-25 02:30:00", "clocks changed"),
        ("2026-02-30", "not a date"),
        ("0026-01-01", "not a date"),
        ("2026-01-01 25:00", "not a date"),
        ("2026", "not a date"),
    ],
)
def test_an_ambiguous_or_invalid_time_is_not_guessed(cell, complaint):
    value, actual_complaint, _ = parse_time_cells(cell, zone="Europe/Paris").row(0)
    assert value is None
    assert complaint in actual_complaint


def test_a_column_that_mixes_orders_settles_nothing():
    assert parse_time_cells("14/03/2026", "03/15/2026", "03/04/2026")["ambiguous"].to_list() == [
        False,
        False,
        True,
    ]


def test_a_date_is_the_start_of_its_day_even_where_midnight_was_skipped():
    assert parse_time_cells("2026-09-06", zone="America/Santiago")["value"].item() == datetime(
        2026, 9, 6, 4, tzinfo=UTC
    )


@given(st.lists(st.text("0123456789-/.,:+ TZeEjanpm%\u0663\uff11", max_size=24), min_size=1, max_size=30))
def test_every_cell_gets_a_value_or_a_complaint(cells):
    text = pl.Series(cells)
    for parsed in (
        parse_time_cells(*cells, zone="Europe/Paris"),
        parse_numbers(text, detect_decimal_marks([text]), None, False),
    ):
        assert (parsed["value"].is_null() == parsed["complaint"].is_not_null()).all()
