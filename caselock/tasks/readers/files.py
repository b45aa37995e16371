"""A file of reads, in any of its layouts, as one long table."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from caselock.errors import CaselockError, FileError
from caselock.intake.imrmc import IMRMC_COLUMNS, describe_count_mismatches
from caselock.intake.spelling import describe_near_spellings
from caselock.intake.table import format_file_name, get_format, load_bytes
from caselock.schemas.readers import ReaderAnalysis
from caselock.stats.readers.table import COLUMNS, normalize_answers
from caselock.tasks.evidence.attrition import check_attrition, check_blank_class
from caselock.tasks.ingestion.source import Source
from caselock.tasks.readers.columns import locate_columns
from caselock.tasks.readers.jafroc import find_jafroc_sheets, read_jafroc
from caselock.tasks.readers.sheets import read_plan, unblind_sheets
from caselock.tasks.readers.wide import read_wide_table

AGREEMENT_COLUMNS = ("reader_id", "case_id", "condition", "task", "truth", "decision", "rating", "timed_out")


@dataclass(frozen=True)
class Layout:
    """Options for file layouts that cannot be inferred from the file."""

    readers: Sequence[str] = ()
    """With a column for each reader: their names, or patterns such as "R*". Default: all other columns."""
    header: bool | None = None
    """Whether such a table's first row names the readers."""
    key: Path | None = None
    """The plan's unblinding key, if the file holds completed reading sheets."""


def load_reads(
    source: Source,
    layout: Layout | None = None,
    analysis: ReaderAnalysis | None = None,
    names: Sequence[str] = COLUMNS,
) -> tuple[pl.DataFrame, ReaderAnalysis]:
    """Load a long table, a table with one column per reader, an iMRMC or JAFROC file, or a plan directory.

    Args:
        source: The file or directory, with its column mapping.
        layout: Options for wide tables and reading sheets.
        analysis: The options of the analysis.
        names: The standard columns to look for.

    Returns:
        One row per read, and `analysis` with notes on how the file was interpreted.
    """
    layout, analysis = layout or Layout(), analysis or ReaderAnalysis(labels=source.labels)
    if source.path.is_dir():
        return read_plan(source, layout.key), analysis
    if layout.key:
        return unblind_sheets([source], layout.key), analysis
    if sheets := find_jafroc_sheets(source):
        reads, notes = read_jafroc(source, sheets)
    else:
        reads, notes = _read_table(source, layout, names)
    return reads, analysis.model_copy(update={"notes": (*analysis.notes, *notes)})


def _read_table(source: Source, layout: Layout, names: Sequence[str]) -> tuple[pl.DataFrame, list[str]]:
    locations = locate_columns(source, [*names, "lesion_id"])
    if locations.positions.keys() & {"reader_id", "decision", "rating"}:
        for alternatives in (["reader_id"], ["case_id"], ["decision", "rating"]):
            locations.require_any(*alternatives)
        table = locations.read_table()
        reads, notes = table.values, [*table.notes, *locations.describe_unused_columns()]
        if get_format(source.path) == ".imrmc" and set(IMRMC_COLUMNS) <= set(reads.columns):
            notes += describe_count_mismatches(load_bytes(source.path), reads)
    else:
        reads, notes = read_wide_table(locations, layout.readers, layout.header)
    if "lesion_id" in reads:
        reads, note = _split_cases_by_lesion(reads, locations.headers[locations.positions["lesion_id"]])
        notes.append(note)
    for name in ("truth", "decision", "experience"):
        if name in reads:
            notes += describe_near_spellings(reads[name], name)
    return reads, [*notes, *_check_unanswered_reads(reads)]


def _split_cases_by_lesion(reads: pl.DataFrame, header: str) -> tuple[pl.DataFrame, str]:
    """Make each lesion a unit, clustered by patient or case, if a reader rated several lesions of a case."""
    read_key = [name for name in ("reader_id", "case_id", "condition", "task") if name in reads]
    lesion, case = pl.col("lesion_id"), pl.col("case_id")
    if not reads.select((lesion.drop_nulls().n_unique().over(read_key) > 1).any()).item():
        return reads.drop("lesion_id"), f"{header} is not used, since no read has two of them in one case."
    has_patients = "patient_id" in reads and reads["patient_id"].count() > 0
    patient = (
        pl.coalesce(pl.col("patient_id").drop_nulls().first().over(case), case) if has_patients else case
    )
    reads = reads.with_columns(patient_id=patient, case_id=pl.coalesce(case + "/" + lesion, case))
    cluster = "patient" if has_patients else "case"
    return reads.drop("lesion_id"), f"Each {header} of a case is analysed as a case, clustered by {cluster}."


def _check_unanswered_reads(reads: pl.DataFrame) -> list[str]:
    """Apply `check_attrition` to the reads without an answer, which the analysis leaves out."""
    answers = [normalize_answers(reads[name]) for name in ("decision", "rating") if name in reads]
    is_unanswered = pl.DataFrame(answers).select(pl.all_horizontal(pl.all().is_null())).to_series()
    if "timed_out" in reads:
        is_unanswered &= ~reads["timed_out"].cast(pl.String).is_in(["1", "true", "yes", "y", "x"]).fill_null(
            False
        )
    if "rating" not in reads or not reads["rating"].count():
        check_blank_class(answers[0].filter(answers[0].is_not_null() | is_unanswered))
    if "truth" not in reads or ("task" in reads and reads["task"].n_unique() > 1):
        return []
    return check_attrition([normalize_answers(reads["truth"])], is_unanswered, "they have no answer")


@contextmanager
def prefix_row_errors(path: Path) -> Iterator[None]:
    """Prefix the name of `path` to any error about one of its rows."""
    try:
        yield
    except CaselockError as error:
        if str(error).startswith("Row "):
            raise FileError(f"{format_file_name(path)}, r{str(error)[1:]}") from None
        raise
