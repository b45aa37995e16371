"""Joining the rows of a case file, by case_id, with the values that earlier files delivered."""

from dataclasses import dataclass

import polars as pl

from caselock.errors import FileError
from caselock.intake.cells import ROW
from caselock.storage.inputs import UNDECLARED, has_column_name, join_column_names
from caselock.storage.layouts import Layout, read_deliveries
from caselock.storage.ledger import Ledger
from caselock.storage.merges import PatientMerges
from caselock.tasks.ingestion.batch import Batch
from caselock.tasks.ingestion.case_columns import CaseColumns
from caselock.tasks.ingestion.comparison import OLD, has_changed
from caselock.tasks.ingestion.contradictions import overwrites_value

_IS_KNOWN = pl.col(OLD + "case_id").is_not_null()


@dataclass(frozen=True)
class Join:
    """The steps that turn the valid rows of `batch`, a file of `layout`, into complete case versions."""

    batch: Batch
    layout: Layout
    roles: CaseColumns

    def add_last_events(self, ledger: Ledger, states: pl.DataFrame) -> pl.DataFrame:
        """Add to `states` the last `event` in which a file with some of these columns supplied the case.

        It only matters for a file that came before, and is null for any other.
        """
        if not self.batch.earlier_batches or states.is_empty():
            return states.with_columns(event=pl.lit(None, pl.Int64))
        roles, deliveries = self.roles, read_deliveries(ledger, states["match_id"])
        names = [column.name for column in (*roles.identity[1:], *roles.file_columns)]
        names = list(filter(self.layout.has_column, names))
        related = deliveries.rows.filter(deliveries.is_from(lambda earlier: earlier.has_any_column(names)))
        return states.join(related.group_by("match_id").agg(pl.max("event")), on="match_id", how="left")

    def attach_states(self, states: pl.DataFrame, merges: PatientMerges) -> pl.DataFrame:
        """Return the valid rows with `states` in columns that start with `OLD`, and in their absent ones."""
        old = states.select("match_id", UNDECLARED, (~UNDECLARED).exclude("match_id").name.prefix(OLD))
        rows = self.batch.valid_rows.join(old, on="match_id", how="left", maintain_order="left")
        if states.is_empty():
            return rows
        patient, old_patient = pl.col("patient_id"), pl.col(OLD + "patient_id")
        new_id, old_id = (merges.resolve_ids(ids.str.to_uppercase()) for ids in (patient, old_patient))
        columns = {name: pl.col(OLD + name) for name in self.layout.absent}
        # A case keeps its id after a merge, so that its decision and audit draw stand.
        columns["patient_id"] = pl.when(new_id == old_id).then(old_patient).otherwise(patient)
        if not self.roles.has_accession(self.layout):
            columns["case_id"] = pl.coalesce(OLD + "case_id", "case_id")
            columns["patient_id"] = pl.coalesce(columns["patient_id"], old_patient)
            columns["accessioned_at"] = pl.coalesce("accessioned_at", OLD + "accessioned_at")
        return rows.with_columns(**columns)

    def assign_cohorts(self, rows: pl.DataFrame, move: bool) -> pl.DataFrame:
        """Return `rows` with their `cohort`.

        Raises:
            FileError: The batch names a cohort, some cases are in another, and `move` is false.
        """
        cohort = self.batch.cohort
        rows = rows.with_columns(cohort=pl.lit(cohort or "prospective"))
        in_other_cohort = rows.filter(pl.col(OLD + "cohort") != pl.col("cohort"))
        if in_other_cohort.is_empty() or (cohort and move):
            return rows
        names = " or ".join(sorted(in_other_cohort[OLD + "cohort"].unique()))
        count = f"{in_other_cohort.height:,} of its cases"
        if cohort:
            raise FileError(
                f"{self.batch.table.name}: {count}, first in row {in_other_cohort[ROW][0]}, are already in "
                f"the {names} cohort. No case or patient may be on both sides of a split.\n"
                f"Remove them from the file, or add --move to move them to the {cohort} cohort."
            )
        self.batch.notes.append(f"{count} are in the {names} cohort, and stay there.")
        return rows.with_columns(cohort=pl.coalesce(OLD + "cohort", "cohort"))

    def select_changed_rows(self, rows: pl.DataFrame, needs_version: pl.Expr, move: bool) -> pl.DataFrame:
        """Return the `rows` that differ from the ledger, or for which `needs_version` holds.

        `#supplement` is true for one that only delivers columns for the first time.
        """
        if not rows[OLD + "case_id"].count():
            return rows.with_columns(pl.lit(None, pl.Boolean).alias("#supplement"))
        names = ["patient_id", "accessioned_at", *(column.name for column in self.roles.stored)]
        names = [name for name in names if name not in self.layout.absent]
        is_moved = (pl.col("cohort") != pl.col(OLD + "cohort")).fill_null(False)
        overwrites = pl.any_horizontal(is_moved, *(overwrites_value(n, rows.schema[n]) for n in names))
        delivers = pl.any_horizontal(
            pl.col(OLD + "key").is_null() & self.roles.has_accession(self.layout),
            *(
                ~self._was_delivered(column.name)
                for column in self.roles.file_columns
                if self.layout.has_column(column.name) and not column.optional
            ),
        )
        differs = pl.any_horizontal(has_changed(name, rows.schema[name]) for name in names)
        rows = rows.filter(~_IS_KNOWN | is_moved | delivers | differs | needs_version).with_columns(
            pl.when(delivers & ~overwrites).then(True).alias("#supplement")
        )
        is_stale = self.batch.is_amended_since(pl.col(OLD + "event")) & pl.col("#supplement").is_null()
        if move or self.batch.corrects_patient_ids or not (stale_count := rows.filter(is_stale).height):
            return rows
        self.batch.notes.append(f"A later file changed {stale_count:,} of its cases, and that change stands.")
        return rows.filter(~is_stale)

    def list_blank_columns(self, rows: pl.DataFrame) -> pl.Expr:
        """Return the `blank_columns` of `rows`."""
        return join_column_names(
            {
                name: pl.col(name).is_null() & (self.layout.has_column(name) or self._was_delivered(name))
                for name in (column.name for column in self.roles.file_columns if not column.optional)
                if rows[name].has_nulls()
            }
        )

    def _was_delivered(self, name: str) -> pl.Expr:
        was_blank = has_column_name(pl.col(OLD + "blank_columns"), name).fill_null(True)
        return _IS_KNOWN & (pl.col(OLD + name).is_not_null() | was_blank)
