"""Storing the rows of a case file as new versions of their cases."""

from dataclasses import dataclass

import polars as pl

from caselock.intake.cells import ROW
from caselock.reports.formats import format_count
from caselock.runtime.names import join_names
from caselock.storage import batches, inputs
from caselock.storage.cancellations import read_cancelled_ids
from caselock.storage.ledger import Ledger
from caselock.storage.outcomes import get_last_event
from caselock.storage.profiles import join_profiles
from caselock.tasks.ingestion import holds
from caselock.tasks.ingestion.comparison import OLD
from caselock.tasks.ingestion.contradictions import (
    find_other_patients,
    refuse_contradictions,
    refuse_reused_ids,
)
from caselock.tasks.ingestion.joining import Join
from caselock.tasks.ingestion.remapping import find_remapped_cases
from caselock.tasks.ingestion.unconfirmed import list_unconfirmed_columns
from caselock.tasks.study import Study


@dataclass(frozen=True)
class NewVersions:
    """The `accepted` rows of a case file, and the rows to append to each of the ledger's `tables`."""

    accepted: pl.DataFrame
    tables: dict[str, pl.DataFrame]


def build_versions(
    study: Study, ledger: Ledger, join: Join, unconfirmed_row: int | None, move: bool, amend: bool
) -> NewVersions:
    """Compare the rows of `join.batch` with the ledger, and quarantine those that contradict it.

    Args:
        study: The study.
        ledger: The ledger, held exclusively.
        join: The validated file.
        unconfirmed_row: The number of a last row whose last value may be truncated.
        move: Move stored cases to the batch's cohort.
        amend: Take every changed value as an amendment.

    Raises:
        FileError: The batch has cases of another cohort.
    """
    batch, roles, last_event = join.batch, join.roles, get_last_event(ledger)
    states = _read_states(ledger, join)
    batch.valid_rows = join_profiles(ledger, batch.valid_rows, study.matrix_layers)
    rows = join.attach_states(states, batch.merges)
    if states.height and not amend:
        rows = refuse_contradictions(ledger, batch, rows, roles, study.settings.study.time_zone)
    rows = join.assign_cohorts(rows, move)
    cancelled_ids = read_cancelled_ids(ledger, last_event) if states.height else states["match_id"]
    is_cancelled = pl.col("match_id").is_in(cancelled_ids.implode())
    doubted = holds.find_doubted_cases(batch, states, roles).filter(~is_cancelled)
    batch.drop_known_invalid_rows(ledger, active_ids=doubted["match_id"])

    uncorrected = holds.find_uncorrected_rows(batch.read_open_rows(ledger), join.layout, roles)
    batch.uncorrected_quarantine_keys = uncorrected["quarantine_key"].to_list()
    rows = rows.with_columns(
        holds.is_still_doubted(uncorrected, roles).alias("#doubted"),
        unconfirmed_columns=list_unconfirmed_columns(rows, batch.table, unconfirmed_row, join.layout),
        replaces=OLD + "key",
    )
    needs_version = pl.lit(False)
    if states.height:
        needs_version = (pl.col(OLD + "held") & ~pl.col("#doubted")) | _is_outdated(
            study, ledger, join, states, last_event
        )
    accepted = join.select_changed_rows(rows, needs_version.fill_null(False), move)
    accepted = accepted.with_columns(blank_columns=join.list_blank_columns(accepted))
    doubted = holds.find_doubted_cases(batch, states, roles).filter(~batch.is_amended_since(pl.col("event")))
    if cancelled_count := accepted.filter(is_cancelled).height:
        batch.notes.append(
            f"Cancelled, and so not decided: {format_count(cancelled_count, 'case')}. "
            "`caselock reinstate-case` undoes a cancellation."
        )
    return NewVersions(accepted, _build_tables(ledger, join, accepted, doubted))


def _read_states(ledger: Ledger, join: Join) -> pl.DataFrame:
    """Return what is stored for the batch's cases, after quarantining the rows of other patients."""
    batch = join.batch
    match_ids = pl.concat([batch.valid_rows["match_id"], batch.invalid_rows["match_id"]])
    states = join.add_last_events(ledger, inputs.read_case_states(ledger, match_ids, join.roles.stored))
    if not batch.corrects_patient_ids:
        return refuse_reused_ids(batch, states, batch.merges)
    if not join.roles.has_accession(join.layout):
        return states
    # Inputs that were sent for another patient do not become this patient's.
    others = find_other_patients(batch.valid_rows, states.filter(pl.col("key").is_null()), batch.merges)
    if others.height:
        batch.notes.append(
            f"{others.height:,} of its cases had inputs under another patient_id, which must be sent again."
        )
    return states.join(others, on="match_id", how="anti")


def _is_outdated(study: Study, ledger: Ledger, join: Join, states: pl.DataFrame, last_event: int) -> pl.Expr:
    """Return whether a row must be stored even if its values are the stored ones.

    That is so if it confirms a value that may be truncated, or one that was read under another mapping.
    """
    keys = states["key"].drop_nulls()
    remapped = [
        find_remapped_cases(view, ledger, name, keys)
        for view in (study, *study.locked_views)
        for name in view.scorers
        if join.layout.has_any_column([column.name for column in view.list_inputs(name)])
    ]
    stored, remaining = pl.col(OLD + "unconfirmed_columns"), pl.col("unconfirmed_columns")
    # A version from before `unconfirmed_columns` has only the flag.
    is_flagged = pl.col("match_id").is_in(batches.find_unconfirmed_cases(ledger, last_event).implode())
    confirms = ((is_flagged | stored.is_not_null()) & remaining.is_null()) | (
        remaining.str.len_chars() < stored.str.len_chars()
    ).fill_null(False)
    return confirms | pl.col(OLD + "key").is_in(pl.concat([keys.clear(), *remapped]).implode())


def _build_tables(
    ledger: Ledger, join: Join, accepted: pl.DataFrame, doubted: pl.DataFrame
) -> dict[str, pl.DataFrame]:
    """Return the new rows of `cases` and `early_inputs`, and add the batch's notes about them."""
    roles, notes = join.roles, join.batch.notes
    versions, early = accepted, accepted.clear()
    if not roles.has_accession(join.layout):
        versions, early = accepted.drop_nulls("replaces"), accepted.filter(pl.col("replaces").is_null())
    file_row = pl.col(ROW).alias("file_row")
    is_unconfirmed = pl.when(pl.col("unconfirmed_columns").is_not_null()).then(True).alias("unconfirmed")
    fields = (
        "replaces",
        "cohort",
        pl.col("#supplement").alias("supplement"),
        file_row,
        is_unconfirmed,
        pl.lit(False).alias("held"),
    )
    frames = [inputs.to_stored_rows(versions, roles.stored, *fields), holds.build_held_versions(doubted)]
    if versions["#doubted"].any():
        keys = pl.int_range(pl.len()) + inputs.get_last_case_key(ledger) + 1
        still_doubted = versions.with_columns(key=keys).filter("#doubted")
        frames.append(holds.build_held_versions(still_doubted))
        notes.append(f"{still_doubted.height:,} of its cases are held until another file's row is corrected.")
    if doubted.height:
        notes.append(
            f"{doubted.height:,} stored cases came again with an error or another patient, and are now held."
        )
    if accepted["unconfirmed_columns"].count():
        notes.append(
            "The last row has no line break, so its last value may be truncated. That case is not "
            "released as a rule-out unless it is sent again with a final line break."
        )
    if early.height:
        absent = [c.name for c in roles.identity if c.required and c.name in join.layout.absent]
        notes.append(
            f"Waiting for their accession, a row with {' and '.join(absent)}: "
            f"{format_count(early.height, 'case')}."
            + (
                " If no file has dates, set undated = true under [intake]."
                if absent == ["accessioned_at"]
                else ""
            )
        )
    absent = [c.name for c in roles.file_columns if c.name in join.layout.absent and not c.optional]
    if awaited := [name for name in absent if versions[name].has_nulls()]:
        notes.append(f"It has no column {join_names(awaited, 5)}, which another file may bring.")
    return {
        "cases": pl.concat(frames, how="diagonal_relaxed"),
        "early_inputs": inputs.to_stored_rows(early, roles.stored, file_row),
    }
