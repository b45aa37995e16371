"""A table of treated patients, for evaluating a recommender without a workspace."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from caselock.errors import CaselockError
from caselock.intake.cells import ROW
from caselock.intake.headers import MissingColumnsError, normalize_header
from caselock.intake.plans import fill_rcb_at_pcr, parse_plan_marks, parse_plan_name
from caselock.intake.table import format_file_name
from caselock.policies.therapy import MAX_RCB
from caselock.runtime.names import join_names
from caselock.schemas.therapy import TherapySettings
from caselock.tabular.therapy.inputs import UNKNOWN_PLAN, list_declared_columns, refuse_late_names
from caselock.tasks.evidence.rows import Field, Rows
from caselock.tasks.evidence.table_data import TableData
from caselock.tasks.ingestion.source import Source
from caselock.tasks.therapy.tables import HER2, fold_categories, map_column_aliases, read_source_headers

_NO_RCB = "Name it with --column rcb=THEIRS, or use --outcome pcr."
_REMEDY = (
    "Name it with --column OURS=THEIRS. Without --settings, the plans, the HER2 rules and the features "
    "are the template's: give your own with --plan and --feature."
)


@dataclass(frozen=True)
class Patients:
    """`rows` has the inputs, `received`, `response` and perhaps `rcb`."""

    rows: Rows
    origin: dict[str, Any]
    unlisted_her2: bool
    """The table has a HER2 status that is not among the inputs."""
    headers: dict[str, str]
    """The table's header for each input that has another name."""


def read_patients(
    source: Source, settings: TherapySettings, headers: Mapping[str, str], typed: bool
) -> Patients:
    """Read one row for each patient, dropping and counting those without a known plan or outcome.

    Args:
        source: The table.
        settings: The plans, inputs and outcome.
        headers: The settings file's header for each renamed column.
        typed: Whether numeric features must hold numbers. If false, one that holds text is a category.

    Raises:
        CaselockError: If a column is missing or unknown at diagnosis, no patient received a declared plan, or
            an RCB score is out of range.
    """
    plans, inputs = list(settings.plans), [column.name for column in list_declared_columns(settings)]
    names = ["received", "response", "rcb", "patient_id", *inputs]
    source = replace(
        source,
        mapping={name: header for name, header in headers.items() if name in names} | dict(source.mapping),
    )
    present = set(map(normalize_header, read_source_headers(source)))
    marked = "received" not in {*present, *source.mapping} and present >= set(map(normalize_header, plans))
    source, remarks = map_column_aliases(source, [*names[marked:], HER2])
    refuse_late_names(inputs, source.mapping, settings.never_features)
    data = TableData(source)
    try:
        rows = (
            data.read(list(_list_fields(settings, marked, typed)))
            .add_remarks(*remarks)
            .keep_first_per_patient()
        )
    except MissingColumnsError as error:
        remedy = _NO_RCB if error.missing == ["rcb"] else _REMEDY
        raise CaselockError(f"{str(error).splitlines()[0]}\n{remedy}") from None

    text_columns = [name for name in inputs if rows.frame[name].dtype == pl.String]
    frame = fold_categories(rows.frame, [*text_columns, *(plans if marked else ["received"])])
    marks = {plan: pl.col(plan) for plan in plans}
    frame = frame.with_columns(
        received=parse_plan_marks(marks) if marked else parse_plan_name(pl.col("received"), plans)
    )
    if not frame["received"].count():
        raise CaselockError(
            f"{format_file_name(source.path)}: no patient received {join_names(plans)}.\n{_REMEDY}"
        )
    rows = replace(rows, frame=frame).drop(frame["received"].is_null(), UNKNOWN_PLAN)
    listed = {normalize_header(source.mapping.get(name, name)) for name in inputs}
    unlisted = HER2 in rows and normalize_header(source.mapping.get(HER2, HER2)) not in listed
    rows = _reconcile_outcomes(
        replace(rows, frame=fold_categories(rows.frame, [HER2] * unlisted)), format_file_name(source.path)
    )
    if settings.outcome == "rcb":
        rows = rows.drop(pl.col("rcb").is_null(), "rcb is missing")
    renamed = {
        name: header for name, header in source.mapping.items() if name in (*inputs, HER2, "patient_id")
    }
    return Patients(rows, data.get_origin(), unlisted, renamed)


def _list_fields(settings: TherapySettings, marked: bool, typed: bool) -> Iterator[Field]:
    by_rcb, columns = settings.outcome == "rcb", list_declared_columns(settings)
    yield from (Field(name, "category", gaps=marked) for name in (settings.plans if marked else ["received"]))
    yield Field("response", "label", gaps=by_rcb, optional=by_rcb)
    yield Field("rcb", "number", gaps=True) if by_rcb else Field("rcb", "variable", gaps=True, optional=True)
    for column in columns:
        if column.kind == "category":
            yield Field(column.name, "category")
        else:
            yield Field(
                column.name, "number" if typed or column.name in settings.bounded_columns else "variable"
            )
    if all(column.name != HER2 for column in columns):
        yield Field(HER2, "category", gaps=True, optional=True)


def _reconcile_outcomes(rows: Rows, file_name: str) -> Rows:
    frame = rows.frame
    if "rcb" not in rows or frame["rcb"].dtype == pl.String:
        return replace(rows, frame=frame.drop("rcb", strict=False))
    if (invalid := frame.filter(~pl.col("rcb").is_between(0, MAX_RCB))).height:
        raise CaselockError(
            f"{file_name}, row {invalid[ROW][0]}: {invalid['rcb'][0]:g} is not an RCB score, which "
            f"is from 0 to {MAX_RCB}.\nCorrect it or leave it empty."
        )
    by_score = pl.col("rcb") == 0
    response = pl.coalesce("response", by_score) if "response" in rows else by_score
    rows = replace(
        rows, frame=frame.with_columns(response=response).with_columns(fill_rcb_at_pcr("response"))
    )
    return rows.drop((by_score != pl.col("response")).fill_null(False), "rcb and response disagree")
