"""Telling an amendment from a contradiction between two systems.

A file does not name its sender, so its columns stand for it: see `CaseColumns.list_gaps`. A system may amend
what it has delivered, in the same layout or in one with fewer inputs. It may not overrule another system.
"""

import polars as pl

from caselock.intake.cells import ROW
from caselock.policies.matching import normalize_value
from caselock.schemas.columns import Column
from caselock.storage.layouts import Deliveries, Layout, list_layouts, read_deliveries
from caselock.storage.ledger import Ledger
from caselock.storage.merges import PatientMerges
from caselock.tasks.ingestion.batch import Batch
from caselock.tasks.ingestion.case_columns import CaseColumns
from caselock.tasks.ingestion.comparison import OLD, has_changed

_REUSED_ID = (
    "Another patient's case has this id. Send this patient under a new case_id. If the stored patient_id was "
    "mistyped, use `caselock ingest cases FILE --correct-patient-ids`. If both ids are one patient, use "
    "`caselock merge-patients`, and send the row again."
)


def overwrites_value(name: str, dtype: pl.DataType) -> pl.Expr:
    """Return whether the column `name` changes or empties the stored value in `OLD + name`."""
    return has_changed(name, dtype) & pl.col(OLD + name).is_not_null()


def find_other_patients(rows: pl.DataFrame, states: pl.DataFrame, merges: PatientMerges) -> pl.DataFrame:
    """Return the `ROW`, `match_id` and stored `cohort` of the `rows` whose patient differs from `states`'."""
    new, stored = (merges.resolve_ids(pl.col(name).str.to_uppercase()) for name in ("patient_id", "stored"))
    return (
        rows.select(ROW, "match_id", "patient_id")
        .join(states.select("match_id", "cohort", stored="patient_id"), on="match_id", maintain_order="left")
        .filter(new != stored)
    )


def refuse_reused_ids(batch: Batch, states: pl.DataFrame, merges: PatientMerges) -> pl.DataFrame:
    """Quarantine rows that would replace another patient's case.

    A retrospective case may change its patient if the batch names a retrospective cohort.

    Returns:
        `states` without the retrospective cases whose id was reused. The prospective ones are put on hold.
    """
    is_retrospective = (pl.col("cohort") != "prospective").fill_null(False)
    protected = states.filter(
        ~is_retrospective | (batch.cohort in (None, "prospective")), ~batch.is_amended_since(pl.col("event"))
    )
    reused = find_other_patients(batch.valid_rows, protected, merges)
    if reused.height:
        batch.quarantine_rows(reused[ROW], "reused-id", "case_id is not another patient's", _REUSED_ID)
    return states.join(reused.filter(is_retrospective), on="match_id", how="anti")


def refuse_contradictions(
    ledger: Ledger, batch: Batch, rows: pl.DataFrame, roles: CaseColumns, time_zone: str
) -> pl.DataFrame:
    """Quarantine the `rows` that contradict another system's value, and return the others.

    `rows` have the stored values in columns that start with `OLD`. The stored value is put back where a row
    differs only by an empty cell, by spacing, by a date without its time, or by a description that another
    system has since amended.
    """
    layout = batch.layout or Layout()
    if all(roles.list_gaps(earlier) == roles.list_gaps(layout) for earlier in list_layouts(ledger)):
        return rows  # there has been only one system
    identity = roles.identity[2:] if batch.corrects_patient_ids else roles.identity[1:]
    columns = [
        column
        for column in (*identity, *roles.file_columns)
        if layout.has_column(column.name) and column.name not in roles.shadow_inputs
    ]
    overwritten = rows.select(overwrites_value(c.name, rows.schema[c.name]).alias(c.name) for c in columns)
    columns = [column for column in columns if overwritten[column.name].any()]
    if not columns:
        return rows
    match_ids = rows["match_id"].filter(overwritten.select(pl.any_horizontal(pl.all())).to_series())
    deliveries = read_deliveries(ledger, match_ids, columns)
    for column in columns:
        name = column.name
        changes = rows.filter(overwrites_value(name, rows.schema[name]))
        changes = changes.join(_trace_sources(changes, column, deliveries, layout, roles), on="match_id")
        is_repeat = pl.col("#repeats") & ~batch.is_amended_since(pl.col(OLD + "event"))
        changes = changes.filter(~pl.col("#owns"), is_repeat | ~pl.col("#delivered"))
        agrees = pl.col(name).is_null() | (is_repeat & (name not in roles.inputs))
        if column.kind == "time":
            agrees |= _is_same_day(name, time_zone)
        elif column.kind == "text" and name not in roles.inputs:
            agrees |= normalize_value(pl.col(name)) == normalize_value(pl.col(OLD + name))
        is_unchanged = pl.col(ROW).is_in(changes.filter(agrees)[ROW].implode())
        rows = rows.with_columns(pl.when(is_unchanged).then(OLD + name).otherwise(name).alias(name))
        if (refused := changes.filter(~agrees)[ROW]).len():
            reason = (
                f"Another system sent a different {name} for this case. Correct the wrong value at its "
                f"source. If this one is right, send it in a file with only case_id and {name}, then "
                "send this row again."
            )
            batch.quarantine_rows(refused, "conflicting-values", f"{name} agrees with other systems", reason)
            rows = rows.filter(~pl.col(ROW).is_in(refused.implode()))
    return rows


def _trace_sources(
    changes: pl.DataFrame, column: Column, deliveries: Deliveries, layout: Layout, roles: CaseColumns
) -> pl.DataFrame:
    """Return, for each `match_id` of `changes`, how the system of `layout` is related to its `column`.

    It `#owns` the value if it set it. It `#repeats` if it has sent the new value before. It has `#delivered`
    the column if that came with all of the inputs that this file has.
    """
    name, dtype, gaps = column.name, changes.schema[column.name], roles.list_gaps(layout)
    is_same_system = deliveries.is_from(lambda earlier: roles.list_gaps(earlier) == gaps)
    history = (
        deliveries.rows.filter(~pl.col("held"), deliveries.is_from(lambda earlier: earlier.has_column(name)))
        .select("match_id", "event", pl.col(name).cast(dtype))
        .with_columns(pl.col(name).shift().over("match_id").alias(OLD + name))
        .with_columns(has_changed(name, dtype).alias("#sets"), pl.col(name).alias(OLD + name))
        .drop(name)
        .join(changes.select("match_id", name), on="match_id", maintain_order="left")
        .with_columns(has_changed(name, dtype).alias("#differs"), is_same_system.alias("#same"))
    )
    return history.group_by("match_id").agg(
        pl.col("#same").filter("#sets").last().fill_null(False).alias("#owns"),
        (pl.col("#same") & ~pl.col("#differs")).any().alias("#repeats"),
        deliveries.is_from(lambda earlier: roles.list_gaps(earlier) <= gaps).any().alias("#delivered"),
    )


def _is_same_day(name: str, time_zone: str) -> pl.Expr:
    """Return whether the new or the stored time in `name` is the date of the other."""
    new, stored = (pl.col(column).dt.convert_time_zone(time_zone) for column in (name, OLD + name))
    is_date = (new.dt.time() == pl.time(0)) | (stored.dt.time() == pl.time(0))
    return is_date & (new.dt.date() == stored.dt.date())
