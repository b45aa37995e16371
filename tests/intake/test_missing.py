"""The vocabulary of missing values, and the detection of misspelt levels."""

import polars as pl
import pytest

from caselock.intake.headers import ColumnRequest
from caselock.intake.missing import mask_missing_values
from caselock.intake.spelling import describe_near_spellings
from caselock.intake.table import read_table
from caselock.schemas.columns import Column
from caselock.schemas.settings import Conventions
from caselock.tasks.ingestion.categories import mask_missing_categories

TOKENS = ["[Not Available]", "[Unknown]", "not reported", "Not Reported", "'--", "--", "unknown", "N/A", "-"]


def test_every_token_is_missing_in_numbers_times_and_categories(tmp_path):
    rows = ["1.5,2026-03-14,None", ",,AC-T", *(f"{token},{token},{token}" for token in TOKENS)]
    (path := tmp_path / "table.csv").write_text("\n".join(["number,time,category", *rows, ""]))
    columns = [Column(name=kind, kind=kind) for kind in ("number", "time", "category")]
    table = read_table(path, ColumnRequest(columns), Conventions())
    assert table.problems.is_empty()
    assert (table.values["number"].count(), table.values["time"].count()) == (1, 1)
    assert mask_missing_values(table.text["category"]).drop_nulls().to_list() == ["None", "AC-T"]


@pytest.mark.parametrize("plus", ["+", "2+", "++"])
def test_a_dash_is_a_level_only_in_a_column_with_a_plus(tmp_path, plus):
    assert mask_missing_values(pl.Series([plus, "-", "\u2212", "'--"])).to_list() == [plus, "-", "-", None]
    (path := tmp_path / "table.csv").write_text(f"er,age\n{plus},50\n-,-\n")
    columns = [Column(name=name, kind="number") for name in ("er", "age")]
    text = read_table(path, ColumnRequest(columns), Conventions()).text
    assert text.select("er", "age").rows() == [(plus, "50"), ("-", None)]


def test_a_declared_level_is_not_missing():
    assert mask_missing_values(pl.Series(["ND", "unknown", "-"]), ["nd", "-"]).to_list() == ["ND", None, "-"]


@pytest.mark.parametrize(
    ("rare", "frequent", "is_named"),
    [
        *((rare, "Positive", True) for rare in ("Positve", "Postiive", "Possitive", "Posotive")),
        ("LuminalA", "Luminal A", True),
        ("Luminal B", "Luminal A", False),
        ("LumB", "LumA", False),
        ("Stage IIIB", "Stage IIIA", False),
        ("Stage III", "Stage II", False),
        ("HER2+", "HER2-", False),
        ("Male", "Female", False),
        ("Perimenopausal", "Premenopausal", False),
        ("Micrometastasis", "Macrometastasis", False),
        ("Grade 1", "Grade 2", False),
    ],
)
def test_a_rare_near_spelling_is_named(rare, frequent, is_named):
    sentences = describe_near_spellings(pl.Series([rare] * 4 + [frequent] * 50 + [None]), "ER")
    assert [f'"{rare}" in ER (4 rows)' in sentence and frequent in sentence for sentence in sentences] == [
        True
    ] * is_named


def test_an_ingested_category_keeps_its_dashes_and_locked_levels(tmp_path):
    (path := tmp_path / "cases.csv").write_text(
        "er,grade\n-,unknown\n[Not Available],not reported\nunknown,2\n"
    )
    columns = [
        Column(name="er", kind="category"),
        Column(name="grade", kind="category", levels=("2", "unknown")),
    ]
    table = mask_missing_categories(read_table(path, ColumnRequest(columns), Conventions()), columns)
    assert table.values.select("er", "grade").rows() == [("-", "unknown"), (None, None), (None, "2")]
