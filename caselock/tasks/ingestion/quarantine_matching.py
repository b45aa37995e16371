"""Matching the rows of a batch to the open quarantine rows that they correct or replace."""

import json
from typing import TYPE_CHECKING

import polars as pl

from caselock.intake.cells import ROW

if TYPE_CHECKING:
    from caselock.tasks.ingestion.batch import Batch


def build_releases(batch: Batch, open_rows: pl.DataFrame) -> pl.DataFrame:
    """Return the quarantined `open_rows` that a row of `batch` replaces, each with its new status."""
    unaffected_keys = [*batch.repeated_quarantine_keys, *batch.uncorrected_quarantine_keys]
    open_rows = open_rows.filter(~pl.col("quarantine_key").is_in(unaffected_keys), kind=batch.kind)
    if open_rows.is_empty():
        return open_rows.select("quarantine_key", status=pl.lit(None, pl.String))
    accepted = batch.accepted_rows
    corrected = accepted if batch.earlier_batches else batch.valid_rows
    rows_without_id = open_rows.filter(pl.col("match_id").is_null())
    closures = [
        (open_rows.filter(pl.col("quarantine_key").is_in(list(batch.corrected_rows))), "corrected"),
        (_find_completed_rows(batch, open_rows, accepted), "corrected"),
        (_find_renumbered_rows(batch, open_rows, accepted), "corrected"),
        (_find_replaced_rows(batch, open_rows, corrected), "corrected"),
        (_match_ignoring_id(batch, rows_without_id, accepted), "corrected"),
        (_find_replaced_rows(batch, open_rows, batch.invalid_rows), "quarantined again"),
        (_match_ignoring_id(batch, rows_without_id, batch.invalid_rows), "quarantined again"),
    ]
    closed = pl.concat(rows.select("quarantine_key", status=pl.lit(status)) for rows, status in closures)
    if batch.corrected_rows:
        notes = pl.col("quarantine_key").replace_strict(batch.corrected_rows, default=None)
        closed = closed.with_columns(note=notes)
    return closed.unique("quarantine_key", keep="first").sort("quarantine_key")


def _find_replaced_rows(batch: Batch, open_rows: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the `open_rows` that `rows` replace. An older report replaces no quarantined amendment."""
    if batch.kind == "cases":
        # Another patient's row does not stand in for a quarantined patient.
        patient = pl.col("patient_id")
        new_patient = batch.merges.resolve_ids(patient.str.to_uppercase())
        # A row without a patient is about the stored case.
        is_same = (patient == pl.col("patient_id#")).fill_null(pl.col("code") != "reused-id")
        return open_rows.join(rows.select("match_id", new_patient), on="match_id", suffix="#").filter(
            patient.is_null() | is_same | batch.corrects_patient_ids
        )
    return open_rows.join(
        rows.select("match_id", "endpoint", "reported_at"), on="match_id", suffix="#"
    ).filter(
        (pl.col("endpoint") == pl.col("endpoint#")).fill_null(pl.col("endpoint").is_null()),
        (pl.col("reported_at#") >= pl.col("reported_at")).fill_null(True),
    )


def _find_completed_rows(batch: Batch, open_rows: pl.DataFrame, accepted: pl.DataFrame) -> pl.DataFrame:
    """Return the truncated rows that this file continues, even if the id itself was truncated."""
    truncated = open_rows.filter(code="truncated-row", file_name=batch.table.name)
    keys = []
    for key, row, cells in truncated.select("quarantine_key", "file_row", "cells").iter_rows():
        completed = batch.table.text.filter(pl.col(ROW) == row).to_dicts()
        is_same_file = completed and not batch.earlier_batches and not (accepted[ROW] < row).any()
        if is_same_file and all(
            (completed[0].get(name) or "").startswith(cell or "") for name, cell in json.loads(cells).items()
        ):
            keys.append(key)
    return truncated.filter(pl.col("quarantine_key").is_in(keys))


def _find_renumbered_rows(batch: Batch, open_rows: pl.DataFrame, accepted: pl.DataFrame) -> pl.DataFrame:
    """Return the quarantined patients whose row this file brings under a case_id of its own."""
    reused = open_rows.filter(
        pl.col("code").is_in(["reused-id", "conflicting-rows"]), pl.col("patient_id").is_not_null()
    )
    return (
        _match_ignoring_id(batch, reused, accepted.filter(pl.col("replaces").is_null()))
        if reused.height
        else reused
    )


def _match_ignoring_id(batch: Batch, open_rows: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the `open_rows` that equal one of `rows` in every cell but case_id. Each matches only once."""
    if open_rows.is_empty():
        return open_rows
    cells = batch.get_cells(rows).drop("case_id")
    quarantined_cells = open_rows["cells"].str.json_decode(pl.Struct(cells.schema)).struct.unnest()
    occurrence = pl.int_range(pl.len()).over(cells.columns).alias("#occurrence")
    return (
        quarantined_cells.with_columns(occurrence, open_rows["quarantine_key"])
        .filter(pl.any_horizontal(pl.col(cells.columns).is_not_null()))
        .join(
            cells.with_columns(occurrence),
            on=[*cells.columns, "#occurrence"],
            how="semi",
            nulls_equal=True,
        )
    )
