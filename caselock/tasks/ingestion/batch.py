"""The steps that case files and outcome files share: validating rows, and recording the result."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import polars as pl

from caselock.intake.cells import ROW
from caselock.intake.table import Table, select_problems
from caselock.intake.validation import Check, validate_table
from caselock.schemas.records import BatchKind, BatchSummary, CheckResult, QuarantineCode, RowProblem
from caselock.storage import batches
from caselock.storage.erasures import ERASED_CHECK
from caselock.storage.layouts import Layout
from caselock.storage.ledger import Ledger
from caselock.storage.merges import PatientMerges
from caselock.tasks.erasure.repeated_rows import find_erased_rows
from caselock.tasks.ingestion.comparison import normalize_for_comparison
from caselock.tasks.ingestion.quarantine_matching import build_releases

AMENDS = "#amends"
_CONFLICT = "no two rows conflict"
IDENTITY_COLUMNS: dict[BatchKind, list[str]] = {"cases": ["match_id"], "outcomes": ["match_id", "endpoint"]}
_TRUNCATED = (
    "The file ends inside this row, without a line break, so it may be incomplete. Send the complete file, "
    "or add a final line break if nothing is missing."
)


@dataclass
class Batch:
    """A validated file. `valid_rows` has one row per case or report; `invalid_rows` also has `#reason` and
    `#code`.
    """

    kind: BatchKind
    table: Table
    valid_rows: pl.DataFrame
    invalid_rows: pl.DataFrame
    checks: list[CheckResult]
    cohort: str | None = None
    earlier_batches: list[int] = field(default_factory=list)
    repeated_quarantine_keys: list[int] = field(default_factory=list)
    """The open quarantine rows that this file merely repeats."""
    notes: list[str] = field(default_factory=list)
    corrects_patient_ids: bool = False
    layout: Layout | None = None
    """The columns of a case file."""
    uncorrected_quarantine_keys: list[int] = field(default_factory=list)
    """The open quarantine rows that this file lacks the columns to correct."""
    merges: PatientMerges = field(default_factory=lambda: PatientMerges({}))
    accepted_rows: pl.DataFrame = field(default_factory=pl.DataFrame)
    """The rows to store, with `AMENDS`. They are set once the batch has been compared with the ledger."""
    corrected_rows: dict[int, str] = field(default_factory=dict)
    """The keys of the quarantine rows that a person corrects with this batch, each with the reason."""
    other_tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    """Further rows to append in the same event."""
    erased_rows: list[int] = field(default_factory=list)
    """The numbers of the rows that were discarded, because their patient has been erased."""
    _open_rows: pl.DataFrame | None = None

    @classmethod
    def validate_rows(cls, kind: BatchKind, table: Table, suite: Sequence[Check]) -> Self:
        """Split the rows of `table` into valid and invalid ones, by `suite` and by conflicts between rows.

        Raises:
            FileError: A check could not be run.
        """
        last_row = table.unterminated
        # A truncated case_id may be another case's.
        truncated_row = (
            last_row.row if last_row and (last_row.is_truncated or last_row.column == "case_id") else None
        )
        is_truncated = pl.col(ROW).eq_missing(truncated_row)
        truncation = select_problems(
            table.values, is_truncated, None, "the last row is complete", pl.lit(_TRUNCATED)
        )
        table = replace(table, problems=pl.concat([truncation, table.problems]))
        problems, checks = validate_table(table, suite)
        rows = table.values.with_columns(match_id=pl.col("case_id").str.to_uppercase())
        identity = IDENTITY_COLUMNS[kind]
        date_columns = ["reported_at"] if kind == "outcomes" else []
        conflicts = problems.clear()
        if rows["match_id"].n_unique() < rows.height:
            duplicates = rows.drop_nulls(identity).filter(pl.len().over(identity) > 1)
            # Reports of different dates are a history, unless one of the case's has no date.
            dates = [pl.when(pl.col(c).is_not_null().all().over(identity)).then(c) for c in date_columns]
            duplicates = duplicates.with_columns(pl.struct(*identity, *dates).alias("#identity"))
            conflicts = _find_conflicts(duplicates, problems[ROW])
        checks.append(CheckResult(check=_CONFLICT, failed_rows=conflicts.height))

        reasons = (
            pl.concat([problems, conflicts])
            .group_by(ROW)
            .agg(pl.col("reason").str.join(" ").alias("#reason"))
        )
        is_malformed = pl.col(ROW).is_in(problems.filter(pl.col("column").is_null())[ROW].implode())
        codes: dict[QuarantineCode, pl.Expr] = {
            "truncated-row": is_truncated,
            "malformed-row": is_malformed,
            "invalid-value": pl.col(ROW).is_in(problems[ROW].implode()),
            "conflicting-rows": pl.lit(True),
        }
        code = pl.coalesce(pl.when(applies).then(pl.lit(name)) for name, applies in codes.items())
        invalid_rows = rows.join(reasons, on=ROW, maintain_order="left").with_columns(code.alias("#code"))
        valid_rows = rows.filter(~pl.col(ROW).is_in(reasons[ROW].implode())) if invalid_rows.height else rows
        if valid_rows["match_id"].n_unique() < valid_rows.height:
            valid_rows = valid_rows.unique([*identity, *date_columns], keep="first", maintain_order=True)
        return cls(kind, table, valid_rows, invalid_rows, checks, notes=list(table.notes))

    def discard_erased_rows(self, ledger: Ledger) -> None:
        """Discard the rows of erased patients, which count as repeated and fail a check."""
        if not ledger.has_rows("erased_ids"):
            return
        erased = find_erased_rows(ledger, self.table, self.invalid_rows[ROW])
        self.other_tables["erased_ids"], self.erased_rows = erased.new_id_rows, list(erased.row_numbers)
        self.table = replace(self.table, name=erased.ids.replace_ids(self.table.name))
        if not erased.row_numbers:
            return
        is_retained = ~pl.col(ROW).is_in(erased.row_numbers)
        self.valid_rows, self.invalid_rows = (
            self.valid_rows.filter(is_retained),
            self.invalid_rows.filter(is_retained),
        )
        self.checks.append(CheckResult(check=ERASED_CHECK, failed_rows=len(erased.row_numbers)))
        self.notes.append(
            f"Rows discarded, because their patient has been erased: {len(erased.row_numbers):,}. They get "
            "no decision and are on no list. Remove the patient at the source, or run `caselock readmit`."
        )

    def drop_known_invalid_rows(self, ledger: Ledger, active_ids: pl.Series | None = None) -> None:
        """Treat invalid rows that were quarantined before as repeats, and set `earlier_batches`.

        A file that was ingested before can add only what changed settings now read from it. In any other
        file, a repeated invalid row is quarantined again only if its case is among the stored, unheld
        `active_ids`.
        """
        self.earlier_batches = batches.find_file_batches(ledger, self.kind, self.table.sha256)
        if self.earlier_batches:
            is_known = pl.col(ROW).is_in(
                batches.list_quarantined_rows(ledger, self.earlier_batches).implode()
            )
            invalid_count = self.invalid_rows.filter(is_known).height
            invalid = f" {invalid_count:,} of its rows are still not valid." if invalid_count else ""
            self.notes.append(f"This file came before, as batch {self.earlier_batches[0]}.{invalid}")
            self.invalid_rows = self.invalid_rows.filter(~is_known)
        if self.invalid_rows.height:
            self._drop_quarantined_repeats(ledger, active_ids)

    def _drop_quarantined_repeats(self, ledger: Ledger, active_ids: pl.Series | None) -> None:
        """A cumulative export repeats its invalid rows every time, and must not reopen those that were
        closed.
        """
        rows = self._build_quarantine_rows()
        if active_ids is not None:
            rows = rows.filter(~pl.col("match_id").is_in(active_ids.implode()).fill_null(False))
        earlier = batches.find_quarantined_cells(ledger, self.kind, self.cohort, rows["cells"])
        matches = rows.join(earlier, on=["cells", "code"])
        outdated = pl.col("file_row").is_in(self._find_superseded_rows().implode())
        matches = matches.filter(pl.col("status").is_in(["open", "dismissed"]) | outdated)
        self.repeated_quarantine_keys = matches.filter(~outdated, status="open")["quarantine_key"].to_list()
        self.invalid_rows = self.invalid_rows.filter(~pl.col(ROW).is_in(matches["file_row"].implode()))
        if repeats := matches["file_row"].n_unique():
            self.notes.append(f"{repeats:,} of its rows are not valid, and were quarantined before.")

    def _find_superseded_rows(self) -> pl.Series:
        """Return the invalid reports that a later valid report in this file supersedes."""
        if self.kind == "cases":
            return self.invalid_rows[ROW].clear()
        pairs = self.invalid_rows.join(self.valid_rows, on=IDENTITY_COLUMNS[self.kind], suffix="#")
        return pairs.filter(pl.col("reported_at#") > pl.col("reported_at"))[ROW]

    def quarantine_rows(self, rows: pl.Series, code: QuarantineCode, check: str, reason: str) -> None:
        """Move valid rows to `invalid_rows` because of what the ledger holds.

        Args:
            rows: Their row numbers.
            code: The stored cause.
            check: The name of the failed check, which must not quote a cell.
            reason: The message for the user.
        """
        refused = pl.col(ROW).is_in(rows.implode())
        self.invalid_rows = pl.concat(
            [
                self.invalid_rows,
                self.valid_rows.filter(refused).with_columns(
                    pl.lit(reason).alias("#reason"), pl.lit(code).alias("#code")
                ),
            ]
        )
        self.valid_rows = self.valid_rows.filter(~refused)
        self.checks.append(CheckResult(check=check, failed_rows=rows.len()))

    def is_amended_since(self, event: pl.Expr) -> pl.Expr:
        """Return whether a row stored at `event` is from a later file, which re-sending this file must not
        undo.
        """
        if not self.earlier_batches:
            return pl.lit(False)
        return ((event > self.earlier_batches[0]) & ~event.is_in(self.earlier_batches)).fill_null(False)

    def read_open_rows(self, ledger: Ledger) -> pl.DataFrame:
        """Return the open quarantine rows, which are read once."""
        if self._open_rows is None:
            self._open_rows = self.merges.resolve_patients(batches.read_open_quarantine(ledger))
        return self._open_rows

    def append_to_ledger(
        self, ledger: Ledger, tables: Mapping[str, pl.DataFrame], by: str | None
    ) -> BatchSummary:
        """Append the batch, its quarantined rows and the quarantine rows that it closes, as one event.

        Args:
            ledger: The ledger, held exclusively.
            tables: The stored form of `accepted_rows`, by table.
            by: The person responsible, or None for the system's user.
        """
        releases = build_releases(self, self.read_open_rows(ledger))
        summary = self._build_summary(releases)
        if self.earlier_batches and not (summary.accepted or summary.quarantined):
            return summary
        record = summary.model_dump(include={"received", "accepted", "repeated", "quarantined"}) | {
            "checks": json.dumps({check.check: check.failed_rows for check in self.checks})
        }
        source = {
            "kind": self.kind,
            "cohort": self.cohort,
            "file_name": self.table.name,
            "file_sha256": self.table.sha256,
            "layout": self.layout and self.layout.to_json(),
        }
        rows = {
            "batches": pl.DataFrame([source | record]),
            **tables,
            "quarantine": self._build_quarantine_rows(),
            "releases": releases,
            **self.other_tables,
        }
        return summary.model_copy(update={"batch": ledger.append(f"ingest {self.kind}", rows, actor=by)})

    def predict_summary(self, ledger: Ledger) -> BatchSummary:
        """Return what `append_to_ledger` would, without a batch number and without storing anything."""
        return self._build_summary(build_releases(self, self.read_open_rows(ledger)))

    def _build_summary(self, releases: pl.DataFrame) -> BatchSummary:
        received, accepted = self.table.values.height, self.accepted_rows.height
        return BatchSummary(
            kind=self.kind,
            batch=None,
            received=received,
            accepted=accepted,
            repeated=received - accepted - self.invalid_rows.height,
            quarantined=self.invalid_rows.height,
            amended=self.accepted_rows.filter(AMENDS).height,
            released=releases.filter(status="corrected").height,
            checks=tuple(self.checks),
            first_problems=tuple(
                RowProblem(row=row, reason=reason)
                for row, reason in self.invalid_rows.select(ROW, "#reason").head(5).rows()
            ),
            notes=tuple(self.notes),
        )

    def get_cells(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the text of `rows` as the file has it."""
        return rows.select(ROW).join(self.table.text, on=ROW, maintain_order="left").drop(ROW)

    def _select_known_patient(self) -> pl.Expr:
        """Return a quarantined row's patient, if it is certain and the row belongs on the worklist."""
        code = pl.col("#code")
        is_listed = pl.lit(self.cohort in (None, "prospective")) | (code == "reused-id")
        is_certain = ~code.is_in(["malformed-row", "truncated-row"])
        return (
            pl.when(is_listed & is_certain).then(pl.col("patient_id").str.to_uppercase()).alias("patient_id")
        )

    def _build_quarantine_rows(self) -> pl.DataFrame:
        return self.invalid_rows.select(
            "match_id",
            "case_id",
            *(["endpoint", "reported_at"] if self.kind == "outcomes" else [self._select_known_patient()]),
            file_row=ROW,
            kind=pl.lit(self.kind),
            reason="#reason",
            code="#code",
            cells=self.get_cells(self.invalid_rows).to_struct().struct.json_encode(),
        )


def _find_conflicts(duplicates: pl.DataFrame, invalid: pl.Series) -> pl.DataFrame:
    """Return the rows of one identity that differ. A valid row conflicts with an invalid duplicate too."""
    content = [
        normalize_for_comparison(name, dtype)
        for name, dtype in duplicates.drop(ROW, "#identity").schema.items()
    ]
    versions = pl.struct(*content, pl.col(ROW).is_in(invalid.implode())).n_unique().over("#identity")
    listed = pl.col(ROW).head(10).cast(pl.String).str.join(", ").over("#identity")
    reason = pl.format("Rows {} say different things about the same case.", listed)
    return select_problems(duplicates.filter(versions > 1), pl.col(ROW) > 0, None, _CONFLICT, reason)
