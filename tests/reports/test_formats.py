import pytest

from caselock.reports.formats import format_fixed, format_p_clause, format_percent, shorten_label


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (format_fixed(-0.00004, 2), "-0.00004"),
        (format_fixed(-1e-15, 2), "0.00"),
        (format_fixed(1234.5, 1), "1,234.5"),
        (format_fixed(3e80), "3.0e+80"),
        (format_percent(0.9999), ">99.9%"),
        (format_p_clause(0.0497), "p = 0.0499"),
        (format_p_clause(1e-9), "p < 0.001"),
        (shorten_label("Royal Infirmary, ward 12", 12), "Royal I\u2026d 12"),
    ],
)
def test_shortening_never_changes_the_meaning(shown, expected):
    assert shown == expected
