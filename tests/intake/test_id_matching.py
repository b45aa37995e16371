import polars as pl
import pytest

from caselock.intake.id_matching import find_likely_matches

CASE_IDS = [
    "000123",
    "S26-00457",
    "B-88",
    "123456789012",
    "98765432109876543",
    "3-12",
    "12E3",
    "MAR1",
    "771 A1",
]


@pytest.mark.parametrize(
    ("unmatched_id", "expected"),
    [
        ("123", "000123"),
        ("123.0", "000123"),
        ("'0123", "000123"),
        ("LAB-000123", "000123"),
        ("S26 457", "S26-00457"),
        ("S2600457", "S26-00457"),
        ("26-00457", "S26-00457"),
        ("457", "S26-00457"),
        ("S26-00457-A", "S26-00457"),
        ("771", "771 A1"),
        ("1,23457E+11", "123456789012"),
        ("98765432109876500", "98765432109876543"),
        ("1.20E+04", "12E3"),
        ("12000", "12E3"),
        ("12-MAR", "3-12"),
        ("2026-03-12T00:00:00", "3-12"),
        ("01-MAR", "MAR1"),
        ("C-88", None),
        ("124", None),
        ("---", None),
    ],
)
def test_a_reformatted_id_is_matched_with_its_case_only(unmatched_id, expected):
    pairs = find_likely_matches(pl.Series([unmatched_id]), pl.Series(CASE_IDS))
    assert pairs["candidate"].to_list() == ([expected] if expected else [])
