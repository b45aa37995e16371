"""The workbooks of JAFROC and RJafroc: marks on lesions, other marks and the truth, on three sheets."""

from dataclasses import replace

import polars as pl

from caselock.errors import FileError
from caselock.intake.cells import ROW
from caselock.intake.headers import normalize_header
from caselock.intake.table import format_file_name, get_format, load_bytes, read_headers
from caselock.intake.workbook import list_sheet_names
from caselock.schemas.columns import Column
from caselock.stats.readers.table import reject_rows
from caselock.tasks.evidence.attrition import check_attrition
from caselock.tasks.ingestion.source import Source, find_empty_cells, raise_first_problem, read_source

_SHEET_NAMES = (("tp", "ll"), ("fp", "nl"), ("truth",))
_READ = ["reader_id", "condition", "case_id"]


def find_jafroc_sheets(source: Source) -> list[str] | None:
    """Return the names of the TP, FP and Truth sheets, or None if `source` is no JAFROC workbook."""
    if get_format(source.path) not in (".xlsx", ".xlsm") or source.conventions.sheet:
        return None
    try:
        titles = {normalize_header(title): title for title in list_sheet_names(load_bytes(source.path))}
    except FileError:
        return None  # the table reader reports it, with the file's name
    sheets = [next((titles[name] for name in names if name in titles), "") for names in _SHEET_NAMES]
    return sheets if all(sheets) else None


def read_jafroc(source: Source, sheets: list[str]) -> tuple[pl.DataFrame, list[str]]:
    """Return one row for each read, and notes. A free-response study gives each case its highest rating.

    Raises:
        CaselockError: A sheet lacks a column or a value, or contradicts the Truth sheet.
    """
    truth_rows = _read_truth(source, sheets[2])
    has_lesion = pl.col("lesion_id") > 0
    reject_rows(
        truth_rows,
        has_lesion != has_lesion.first().over("case_id"),
        "case {case_id} has both a lesion and the LesionID 0, which means none.",
    )
    cases = truth_rows.group_by("case_id", maintain_order=True).agg(
        pl.col("reader_id", "condition").first().name.prefix("planned "), truth=has_lesion.any()
    )
    marks = pl.concat(
        _read_marks(source, sheet).with_columns(on_lesion=sheet == sheets[0]) for sheet in sheets[:2]
    ).join(cases, on="case_id", how="left", maintain_order="left")
    reject_rows(marks, pl.col("truth").is_null(), "case {case_id} is not on the Truth sheet.")
    reject_rows(
        marks, pl.col("on_lesion") & ~pl.col("truth"), "case {case_id} has no lesion on the Truth sheet."
    )

    ratings = marks.group_by(_READ, maintain_order=True).agg(pl.col(ROW).first(), pl.col("rating").max())
    planned = marks.select("reader_id", "condition").unique(maintain_order=True).join(cases, how="cross")
    reads = planned.join(ratings, on=_READ, how="left", maintain_order="left").filter(
        pl.col("rating").is_not_null() | (_is_planned("reader_id") & _is_planned("condition"))
    )
    notes = [f"The sheets {', '.join(sheets[:2])} and {sheets[2]} are read as one JAFROC study."]
    paradigms = set(truth_rows["paradigm"].drop_nulls())
    has_free_marks = ratings.height < marks.height or (marks["truth"] & ~marks["on_lesion"]).any()
    if "roc" in paradigms:
        reject_rows(
            marks, ~pl.struct(_READ).is_first_distinct(), "case {case_id} is rated twice in an ROC study."
        )
    if "froc" in paradigms or (has_free_marks and "roc" not in paradigms):
        reads = reads.with_columns(pl.col("rating").fill_null(pl.col("rating").min() - 1))
        notes.append(
            "It is a free-response study. Each case has its highest rating, or less than any rating if it "
            "has no mark. The result is the inferred ROC, which ignores localisation, and not the AFROC."
        )
    notes += check_attrition([reads["truth"]], reads["rating"].is_null(), "they have no rating")
    row_label = pl.col(ROW).fill_null(pl.format("of case {} on sheet {}", "case_id", pl.lit(sheets[2])))
    return reads.select(row_label, *_READ, pl.col("truth").cast(pl.Int8), "rating"), notes


def _is_planned(name: str) -> pl.Expr:
    """Return whether the Truth sheet lists the row's reader or modality for its case, or lists none."""
    listed = pl.col(f"planned {name}").str.extract_all(r"[^,\s](?:[^,]*[^,\s])?")
    return listed.list.contains(pl.col(name)).fill_null(True)


def _read_truth(source: Source, sheet: str) -> pl.DataFrame:
    columns = [
        Column(name="case_id", kind="id"),
        Column(name="lesion_id", kind="number"),
        *(Column(name=name, kind="text", optional=True) for name in ("reader_id", "modality_id")),
        Column(name="paradigm", kind="category", optional=True),
    ]
    return _read_sheet(_select_sheet(source, sheet), columns)


def _read_marks(source: Source, sheet: str) -> pl.DataFrame:
    source = _select_sheet(source, sheet)
    columns = [Column(name=name, kind="id") for name in ("reader_id", "modality_id", "case_id")]
    headers = read_headers(source.path, [column.name for column in columns], source.conventions)
    rating_header = next((header for header in headers if "rating" in header.casefold()), f"{sheet}_Rating")
    source = replace(source, mapping={"rating": rating_header})
    return _read_sheet(source, [*columns, Column(name="rating", kind="number")])


def _select_sheet(source: Source, sheet: str) -> Source:
    return replace(source, mapping={}, conventions=source.conventions.model_copy(update={"sheet": sheet}))


def _read_sheet(source: Source, columns: list[Column]) -> pl.DataFrame:
    sheet, required = source.conventions.sheet, [column.name for column in columns if not column.optional]
    try:
        table = read_source(source, columns)
        raise_first_problem(table.name, (find_empty_cells(table, name) for name in required))
    except FileError as error:
        name = format_file_name(source.path)
        raise FileError(f"{name}, sheet {sheet}{str(error).removeprefix(name)}") from None
    row_label = pl.col(ROW).cast(pl.String) + pl.lit(f" of sheet {sheet}")
    return table.values.with_columns(row_label).rename({"modality_id": "condition"})
