"""The access log: written to SQLite at once, and sealed into the ledger in batches."""

import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import polars as pl

from caselock.schemas.accounts import AccessRecord
from caselock.storage.sqlite import connect_database, write_transaction

if TYPE_CHECKING:
    from caselock.storage.ledger import Ledger
    from caselock.storage.workspace import Workspace

ERASED_CASE = "(erased)"
_FILE_NAME = "access.sqlite"
_SEALED_COLUMNS = {
    "record_id": pl.Int64(),
    "occurred_at": pl.Datetime("us", "UTC"),
    **dict.fromkeys(("user_name", "role", "action", "detail", "address"), pl.String()),
    "status": pl.Int64(),
}
_IDENTITY = ["record_id", "occurred_at"]
_SEAL_BATCH_SIZE = 50_000
_MIGRATIONS = (
    """
    CREATE TABLE records (
        id INTEGER PRIMARY KEY AUTOINCREMENT, occurred_at TEXT NOT NULL, user_name TEXT NOT NULL,
        role TEXT NOT NULL, action TEXT NOT NULL, detail TEXT NOT NULL, case_id TEXT, match_id TEXT,
        address TEXT NOT NULL, status INTEGER, event INTEGER
    );
    CREATE INDEX records_by_case ON records (match_id) WHERE match_id IS NOT NULL;
    CREATE INDEX records_by_user ON records (user_name COLLATE NOCASE);
    CREATE INDEX unsealed_records ON records (id) WHERE event IS NULL;
    """,
)


@dataclass(frozen=True)
class AccessFilter:
    """Which records to read. None matches any value; `end` and `before_id` are exclusive."""

    user_name: str | None = None
    case_id: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    before_id: int | None = None


def connect_access_log(workspace: Workspace) -> closing[sqlite3.Connection]:
    """Open the log, as a context manager. While one connection is open, others close without a checkpoint."""
    return closing(connect_database(workspace.databases / _FILE_NAME, _MIGRATIONS))


def insert_records(workspace: Workspace, records: Iterable[AccessRecord]) -> None:
    """Append `records` durably. It does not wait for the ledger."""
    sql = """INSERT INTO records (occurred_at, user_name, role, action, detail, case_id, match_id, address,
             status) VALUES (:occurred_at, :user_name, :role, :action, :detail, :case_id, :match_id, :address,
             :status)"""
    rows = [
        vars(record)
        | {"occurred_at": _format_time(record.occurred_at), "match_id": _to_match_id(record.case_id)}
        for record in records
    ]
    with connect_access_log(workspace) as connection, write_transaction(connection):
        connection.executemany(sql, rows)


def read_records(workspace: Workspace, selection: AccessFilter, limit: int = -1) -> list[AccessRecord]:
    """Return at most `limit` records that match `selection`, the newest first. -1 is no limit."""
    conditions = {
        "user_name = ? COLLATE NOCASE": selection.user_name,
        "match_id = ?": _to_match_id(selection.case_id),
        "occurred_at >= ?": selection.start and _format_time(selection.start),
        "occurred_at < ?": selection.end and _format_time(selection.end),
        "id < ?": selection.before_id,
    }
    values = {condition: value for condition, value in conditions.items() if value is not None}
    sql = f"SELECT * FROM records WHERE {' AND '.join(['true', *values])} ORDER BY id DESC LIMIT ?"
    with connect_access_log(workspace) as connection:
        return list(map(_build_record, connection.execute(sql, (*values.values(), limit))))


def count_unsealed_records(workspace: Workspace) -> int:
    """Return the number of records that the ledger does not have yet."""
    with connect_access_log(workspace) as connection:
        return int(connection.execute("SELECT count(*) FROM records WHERE event IS NULL").fetchone()[0])


def seal_records(ledger: Ledger) -> int:
    """Append the oldest unsealed records to `ledger` as one event, and return their number.

    Records that a killed process had appended, but not marked as sealed, are only marked.
    """
    with connect_access_log(ledger.workspace) as connection:
        oldest = f"id IN (SELECT id FROM records WHERE event IS NULL ORDER BY id LIMIT {_SEAL_BATCH_SIZE})"
        pending = pl.concat(_read_frames(connection, oldest))
        if pending.is_empty():
            return 0
        sql = "SELECT record_id, occurred_at, event FROM access_log WHERE record_id >= $first"
        pending = pending.join(ledger.query(sql, first=pending["record_id"][0]), _IDENTITY, "left")
        rows = ledger.query(
            """SELECT pending.* EXCLUDE (match_id, is_erased, event), case_key FROM pending LEFT JOIN (
                   SELECT match_id, min(key) AS case_key FROM cases SEMI JOIN pending USING (match_id)
                   GROUP BY match_id
               ) USING (match_id) WHERE pending.event IS NULL ORDER BY record_id""",
            pending=pending,
        )
        event = ledger.append("access", {"access_log": rows}) if rows.height else 0
        with write_transaction(connection):
            marks = pending.select(pl.col("event").fill_null(event), "record_id").iter_rows()
            connection.executemany("UPDATE records SET event = ? WHERE id = ?", marks)
    return pending.height


def read_sealed_records(ledger: Ledger) -> pl.DataFrame:
    """Return the records as the ledger has them, each with the `case_id` of its case."""
    return ledger.query(
        """SELECT access_log.* EXCLUDE (key, case_key), case_id FROM access_log
           LEFT JOIN cases ON cases.key = case_key ORDER BY access_log.key"""
    )


def find_altered_records(workspace: Workspace, sealed: pl.DataFrame) -> list[AccessRecord]:
    """Return those of the `sealed` records that the SQLite database has lost or holds in another form."""
    with connect_access_log(workspace) as connection:
        stored = pl.concat(_read_frames(connection, "true"))
    is_other_case = pl.col("case_id").str.to_uppercase().ne_missing(pl.col("match_id"))
    altered = sealed.join(
        stored, list(_SEALED_COLUMNS), "left", nulls_equal=True, maintain_order="left"
    ).filter(
        pl.col("is_erased").is_null()
        | (is_other_case & pl.col("case_id").is_not_null() & ~pl.col("is_erased"))
    )
    altered = altered.drop("match_id", "is_erased").rename({"record_id": "id"})
    return [AccessRecord(**row) for row in altered.iter_rows(named=True)]


def erase_cases(workspace: Workspace, case_ids: Collection[str], patient_ids: Collection[str]) -> int:
    """Remove the upper-case `case_ids` from the log, and return the number of records changed.

    Who acted, and when, stays recorded. The log holds none of the `patient_ids`.
    """
    if not (workspace.databases / _FILE_NAME).exists():
        return 0
    with connect_access_log(workspace) as connection:
        with write_transaction(connection):
            sql = "UPDATE records SET case_id = ?, match_id = NULL WHERE match_id = ?"
            cursor = connection.executemany(sql, [(ERASED_CASE, case_id) for case_id in case_ids])
        if changed_count := max(cursor.rowcount, 0):
            connection.execute("VACUUM")  # page splits leave copies of index entries in unused space
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return changed_count


def _read_frames(connection: sqlite3.Connection, condition: str) -> Iterator[pl.DataFrame]:
    """Yield the records that meet the SQL `condition`, oldest first, in at least one batch.

    `match_id`, by which searches find a record, is null if it differs from the id that is displayed.
    """
    schema = _SEALED_COLUMNS | dict.fromkeys(("occurred_at", "case_id", "match_id"), pl.String())
    cursor = connection.cursor()
    cursor.row_factory = None
    cursor.execute(f"SELECT id, {', '.join(list(schema)[1:])} FROM records WHERE {condition} ORDER BY id")
    while True:
        rows = cursor.fetchmany(_SEAL_BATCH_SIZE)
        yield pl.DataFrame(rows, schema, orient="row").select(
            pl.col("occurred_at").str.to_datetime(
                "%Y-%m-%dT%H:%M:%S%.f%:z", time_unit="us", time_zone="UTC", strict=False
            ),
            pl.exclude("occurred_at", "case_id", "match_id"),
            pl.when(pl.col("case_id").str.to_uppercase() == pl.col("match_id")).then("match_id"),
            is_erased=pl.col("case_id").eq_missing(ERASED_CASE),
        )
        if len(rows) < _SEAL_BATCH_SIZE:
            return


def _to_match_id(case_id: str | None) -> str | None:
    return case_id and case_id.upper()


def _format_time(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="microseconds")


def _build_record(row: sqlite3.Row) -> AccessRecord:
    values: dict[str, Any] = dict(row) | {"occurred_at": datetime.fromisoformat(row["occurred_at"])}
    del values["match_id"]
    return AccessRecord(**values)
