"""Described ratings, lesions within cases and JAFROC workbooks give the result of the plain table."""

import polars as pl
import pytest
import xlsxwriter

from caselock.errors import CaselockError
from caselock.stats.readers import RoeMetz, analyze_readers, simulate_readers
from caselock.tasks.ingestion.source import Source
from caselock.tasks.readers.files import AGREEMENT_COLUMNS, load_reads

RATING, IS_POSITIVE = pl.col("rating"), pl.col("truth") == 1
WORDS = {1: "definitely benign", 2: "probably benign", 3: "equivocal", 4: "suspicious", 5: "malignant"}


@pytest.fixture(scope="module")
def reads():
    simulated = simulate_readers(RoeMetz(readers=3, cases=24))
    rating = (5 * (RATING.rank("ordinal") - 1) // pl.len() + 1).cast(pl.Int64)
    return simulated.select(
        "reader_id", "case_id", "condition", pl.col("truth").cast(pl.Int64), rating=rating
    )


def compute_primary(table):
    return analyze_readers(*load_reads(Source(table))).primary


def write_sheets(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, table in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate([table.columns, *table.rows()]):
                sheet.write_row(index, 0, row)
    return path


def write_jafroc(path, reads, marks, **truth_columns):
    marks = marks.rename({"reader_id": "ReaderID", "condition": "ModalityID", "case_id": "CaseID"})
    cases = reads.unique("case_id", maintain_order=True)
    return write_sheets(
        path,
        TP=marks.filter(IS_POSITIVE).rename({"truth": "LesionID", "rating": "TP_Rating"}),
        FP=marks.remove(IS_POSITIVE).drop("truth").rename({"rating": "FP_Rating"}),
        Truth=cases.select(CaseID="case_id", LesionID="truth", Weight="truth", **truth_columns),
    )


@pytest.mark.parametrize("template", ["{0} - {1}", "{0}: {1}", "{0} ({1})", "{1} ({0})", "{0}\u2013{1}"])
def test_a_described_rating_is_its_number(reads, template):
    described = reads.with_columns(
        RATING.replace_strict({n: template.format(n, w) for n, w in WORDS.items()})
    )
    assert load_reads(Source(described))[0]["rating"].to_list() == reads["rating"].to_list()
    wide = described.pivot("reader_id", values="rating")
    assert load_reads(Source(wide))[0]["rating"].sort().to_list() == reads["rating"].sort().to_list()


@pytest.mark.parametrize("ratings", [["4a", "4b"], ["4 - low", "4 - high"], ["3 or 4", "1"], ["3 - 4", "1"]])
def test_a_rating_that_is_not_one_number_is_refused(reads, ratings):
    with pytest.raises(CaselockError, match="is not a number"):
        load_reads(Source(reads.head(2).with_columns(rating=pl.Series(ratings))))


def test_lesions_are_units_clustered_by_case(reads):
    index = pl.col("case_id").rank("dense")
    nested = reads.with_columns(case_id=pl.format("C{}", index % 8), lesion_id=index // 8)
    explicit = nested.with_columns(patient_id="case_id", case_id=pl.format("{}/{}", "case_id", "lesion_id"))
    assert compute_primary(nested) == compute_primary(explicit.drop("lesion_id")) != compute_primary(reads)


def test_a_jafroc_workbook_is_one_study(reads, tmp_path):
    assert compute_primary(write_jafroc(tmp_path / "roc.xlsx", reads, reads)) == compute_primary(reads)
    incomplete = reads.slice(1)
    path = write_jafroc(tmp_path / "incomplete.xlsx", reads, incomplete)
    assert compute_primary(path) == compute_primary(incomplete)
    with pytest.raises(CaselockError, match="is not on the Truth sheet"):
        compute_primary(write_jafroc(tmp_path / "unknown.xlsx", reads.filter(IS_POSITIVE), reads))


def test_a_free_response_study_gives_each_case_its_highest_rating(reads, tmp_path):
    marked = reads.filter(RATING > 1)
    with_weaker_marks = pl.concat(
        [marked.with_columns(RATING - 0.5, truth=pl.lit(0, pl.Int64)), marked], how="vertical_relaxed"
    )
    assert compute_primary(write_jafroc(tmp_path / "a.xlsx", reads, with_weaker_marks)) == compute_primary(
        reads
    )
    path = write_jafroc(tmp_path / "b.xlsx", reads, marked, Paradigm=pl.lit("FROC"))
    assert compute_primary(path) == compute_primary(reads)


def test_unanswered_reads_of_one_class_stop_the_analysis(reads):
    with pytest.raises(CaselockError, match="would bias"):
        compute_primary(reads.with_columns(pl.when(IS_POSITIVE | (RATING > 4)).then(RATING)))
    with pytest.raises(CaselockError, match="may stand for the other class"):
        compute_primary(reads.with_columns(decision=pl.when(RATING > 2).then(1)).drop("rating"))


def test_no_sheet_is_chosen_among_equals(tmp_path):
    grades = pl.DataFrame({"A": [1, 2], "B": [1, 3]})
    path = write_sheets(tmp_path / "grades.xlsx", pilot=grades, final=grades.rename({"A": "C", "B": "D"}))
    with pytest.raises(CaselockError, match='"pilot" and "final" could each be the table'):
        load_reads(Source(path), names=AGREEMENT_COLUMNS)
