"""Exports from the ledger, with identifiers. Every access to decisions is logged."""

import unicodedata
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl

from caselock.errors import CaselockError
from caselock.reports.spreadsheet import to_csv
from caselock.runtime.step_logging import log_step
from caselock.storage.audit import read_audit_log
from caselock.storage.cases import describe_versions, read_undecided_versions
from caselock.storage.controls import add_change, read_controls
from caselock.storage.decisions import read_decision_history
from caselock.storage.files import write_private
from caselock.storage.history import read_case_history
from caselock.storage.inputs import read_cases_without_accession
from caselock.storage.ledger import Ledger
from caselock.storage.locks import read_current_locks
from caselock.storage.outcomes import get_last_event
from caselock.storage.quarantine_history import read_quarantine_history
from caselock.storage.unmatched import read_case_ids
from caselock.tasks.ingestion.awaited_inputs import list_awaited_inputs
from caselock.tasks.ingestion.withheld import list_unmatched_outcomes
from caselock.tasks.monitoring.counting import read_counted_decisions
from caselock.tasks.monitoring.snapshot import take_snapshot
from caselock.tasks.study import Study

_MAX_LISTED_MATCHES = 10


@log_step("export decisions", count_name="rows")
def list_decisions(study: Study, by: str | None = None, reason: str | None = None) -> pl.DataFrame:
    """Return every decision, and log the access under the name `by` with its `reason`."""
    with study.workspace.ledger() as ledger:
        log_access(ledger, "export of decisions", by, reason)
        return _add_scored_fraction(read_decision_history(ledger, get_last_event(ledger)))


def _add_scored_fraction(decisions: pl.DataFrame) -> pl.DataFrame:
    """Add the fraction of each case's tissue that was scored as a column, if any decision records it."""
    fractions = decisions["details"].cast(pl.String).str.json_path_match("$.scored_fraction").cast(pl.Float64)
    return decisions.with_columns(scored_fraction=fractions) if fractions.count() else decisions


@log_step("export cases", count_name="rows")
def list_cases(
    study: Study,
    start: datetime | None = None,
    end: datetime | None = None,
    as_of: datetime | None = None,
    by: str | None = None,
    reason: str | None = None,
) -> pl.DataFrame:
    """Return the decisions behind a report, each with its outcome and how it was counted.

    Args:
        study: The study to read.
        start: The earliest decision time, inclusive.
        end: The latest decision time, exclusive.
        as_of: Read the ledger as it was at this time.
        by: The name under which the access is logged.
        reason: The logged reason, in silent mode.
    """
    with study.workspace.ledger() as ledger:
        moment = take_snapshot(study, ledger, as_of)
        log_access(ledger, "export of cases", by, reason)
        rows = _add_scored_fraction(read_decision_history(ledger, moment.event))
        counted = [
            read_counted_decisions(ledger, stored, moment.event).select(
                "decision_id", "label", "label_class", "time", "received", "rcb", "counted_as", "weight"
            )
            for stored in moment.locks
        ]
    if counted:
        rows = rows.join(pl.concat(counted), on="decision_id", maintain_order="left")
    decided_at = pl.col("decided_at")
    return rows.filter(start is None or decided_at >= pl.lit(start).dt.convert_time_zone("UTC")).filter(
        end is None or decided_at < pl.lit(end).dt.convert_time_zone("UTC")
    )


@log_step("export cases to test", count_name="rows")
def list_cases_to_test(study: Study, by: str | None = None, reason: str | None = None) -> pl.DataFrame:
    """Return the prospective cases at or above a locked testing threshold, highest first, then the unscored
    ones.

    The access is logged under the name `by` with its `reason`.

    Raises:
        CaselockError: No endpoint has a testing rate.
    """
    testing = [name for name, endpoint in study.settings.endpoints.items() if endpoint.testing]
    if not testing:
        raise CaselockError(
            "No endpoint has a testing rate.\nSet rate under [endpoints.NAME.testing], and lock."
        )
    with study.workspace.ledger() as ledger:
        log_access(ledger, "export of the test list", by, reason)
        rows = read_decision_history(ledger, get_last_event(ledger))
    listed = pl.col("prioritized") | pl.col("score").is_null()
    return (
        rows.filter("current", listed, pl.col("endpoint").is_in(testing), cohort="prospective")
        .sort("endpoint", "score", descending=[False, True], nulls_last=True)
        .with_columns(
            reason=pl.when("prioritized")
            .then(pl.lit("at or above the testing threshold"))
            .otherwise("reason")
        )
        .select(
            "case_id", "patient_id", "endpoint", "accessioned_at", "score", "reason", "lock_id", "decided_at"
        )
    )


@log_step("export waiting cases", count_name="rows")
def list_waiting_cases(study: Study) -> pl.DataFrame:
    """Return the cases that have no decision yet, with the files that they name and what is `awaited`."""
    with study.workspace.ledger(read_only=True) as ledger:
        frames, current = [], read_current_locks(ledger)
        for name, scorer in study.scorers.items():
            files = [column for column in scorer.columns if column.kind == "text"]
            keys = read_undecided_versions(ledger, name, []).select("case_key").sort("case_key")
            view = study.under_lock(current[name].lock) if name in current else study
            awaited = list_awaited_inputs(ledger, keys, view.list_inputs(name))
            versions = describe_versions(ledger, keys.select(key="case_key"), files).with_columns(
                endpoint=pl.lit(name),
                awaited=keys.join(awaited, "case_key", "left", maintain_order="left")["awaited"],
            )
            frames.append(versions)
        early = read_cases_without_accession(ledger, get_last_event(ledger))
        frames.append(early.with_columns(awaited=pl.lit("the accession")))
    return pl.concat(frames, how="diagonal")


@log_step("export quarantine", count_name="rows")
def list_quarantine(study: Study, include_closed: bool = False) -> pl.DataFrame:
    """Return the open quarantine rows and, with `include_closed`, the closed ones."""
    with study.workspace.ledger(read_only=True) as ledger:
        rows = read_quarantine_history(ledger, only_open=not include_closed)
    return rows if include_closed else rows.drop("note", "closed_at")


@log_step("export unmatched outcomes", count_name="rows")
def list_unmatched(study: Study) -> pl.DataFrame:
    """Return the outcomes that match no case, each with the ids of up to ten likely matches."""
    with study.workspace.ledger(read_only=True) as ledger:
        event = get_last_event(ledger)
        outcomes = list_unmatched_outcomes(study, ledger, event)
        case_ids = read_case_ids(ledger, event)
    candidates = pl.col("candidates").list
    case_id = pl.element().replace(case_ids["match_id"], case_ids["case_id"])
    return outcomes.select(
        *("outcome_id", "case_id", "endpoint"),
        label=pl.coalesce(pl.col("label").cast(pl.String), "label_text"),
        likely_matches=candidates.head(_MAX_LISTED_MATCHES).list.eval(case_id).list.join("; "),
        likely_match_count=candidates.len().fill_null(0),
        reported_at="reported_at",
        file="file",
        row="row",
        quarantine_id="quarantine_id",
    )


@log_step("export audit events", count_name="rows")
def list_audit_events(study: Study) -> pl.DataFrame:
    """Return the audit log."""
    with study.workspace.ledger(read_only=True, allow_damaged=True) as ledger:
        return read_audit_log(ledger)


@log_step("read case history", count_name="rows")
def list_case_history(study: Study, case_id: str, by: str | None = None) -> list[dict[str, Any]]:
    """Return every record of `case_id`, oldest first, with its kind under `what`. `by` is the logged name.

    Raises:
        CaselockError: Nothing is stored about the case.
    """
    with study.workspace.ledger() as ledger:
        records = read_case_history(ledger, unicodedata.normalize("NFKC", case_id).strip())
        if records["decision"].height:
            log_access(ledger, "history of one case", by)
    entries = [
        _build_history_entry(kind, row)
        for kind, rows in records.items()
        for row in rows.iter_rows(named=True)
    ]
    if not entries:
        raise CaselockError(f'Nothing is stored about the case "{case_id}".\nCheck its leading zeros.')
    return sorted(entries, key=lambda entry: entry["event"])


def _build_history_entry(kind: str, row: dict[str, Any]) -> dict[str, Any]:
    """Strip the ledger's prefix from input names, unless that would hide a field such as `at`."""
    entry = {"what": kind}
    for name, value in row.items():
        unprefixed = name.split(":", 1)[-1]
        if value is not None:
            entry[name if unprefixed in row or unprefixed in entry else unprefixed] = value
    return entry


def log_access(ledger: Ledger, action: str, by: str | None = None, reason: str | None = None) -> None:
    """Log an access to decisions as `action`, under the name `by`. In silent mode it is an unblinding with
    `reason`.

    In other modes it is logged too, because decisions show which cases are in the audit sample.
    """
    if read_controls(ledger).mode == "silent":
        add_change(ledger, "unblinding", action, by, reason)
    else:
        ledger.append(action, {}, actor=by)


def check_csv_name(path: Path) -> None:
    """Raise `CaselockError` unless `path` ends in .csv."""
    if path.suffix.lower() != ".csv":
        raise CaselockError(f"Exports are CSV files.\nEnd the name in .csv: {path.with_suffix('.csv')}")


def write_csv(study: Study, rows: pl.DataFrame, path: Path) -> None:
    """Write `rows` to a private CSV file at `path`, with the study's data note."""
    write_private(path, to_csv(rows, study.settings.study.data_note))
