"""An open ledger: queries, and one sealed transaction for each event."""

import getpass
import json
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
import polars as pl

from caselock.errors import IntegrityError
from caselock.storage import clock
from caselock.storage.digests import GENESIS, digest_event, digest_rows
from caselock.storage.engine import Database, quote_identifier
from caselock.storage.files import write_private
from caselock.storage.outbox import prepare_commit

if TYPE_CHECKING:
    from caselock.storage.id_index import IdIndex
    from caselock.storage.workspace import Workspace

DAMAGE_REMEDY = (
    "Put the intact files back, or restore a backup into a new directory with `caselock restore`. If only "
    "ledger.head or the latest events are lost, `caselock recover --by NAME --reason TEXT` accepts the rest."
)
_SQL_TYPES = {"number": "DOUBLE", "text": "VARCHAR"}
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_FORWARD_JUMP_WARNING = timedelta(days=1)

_logger = logging.getLogger(__name__)


class Ledger:
    """A connection to the ledger, as `Workspace.ledger` yields it.

    In queries, `audit` and `outcomes` are views in which times recorded under a wrong clock are corrected.
    `audit.latest_at` is an event's latest possible time. `qualify_table` gives the rows as stored.

    Attributes:
        workspace: The workspace that the ledger belongs to.
        problems: What verification has found wrong. While there is any, nothing can be appended.
        timeline: The clock corrections. Index `i` is event `i + 1`, and the last index is the present.
        is_modified: Whether this connection has written anything.
        is_copy: Whether this is a private copy from `copy_ledger`, which holds no lock.
        reads_derived_files: Whether a stored result may be used instead of computing it from the rows.
        id_index: The last result of `read_id_index`.
        resources: What is released when the ledger is closed.
    """

    def __init__(self, database: Database, workspace: Workspace, read_only: bool) -> None:
        self._database = database
        self.workspace = workspace
        self.read_only = read_only
        self.problems: tuple[str, ...] = ()
        self.timeline = clock.Timeline()
        self.is_modified = False
        self.is_copy = False
        self.reads_derived_files = True
        self.id_index: IdIndex | None = None
        self.resources = ExitStack()

    @property
    def _connection(self) -> duckdb.DuckDBPyConnection:
        return self._database.connection

    def query(self, sql: str, **arguments: object) -> pl.DataFrame:
        """Run `sql`. A frame in `arguments` is a table of that name; any other value is `$name`.

        A small result is cached until the next write, so repeating a query costs nothing.
        """
        return self._database.query(sql, arguments)

    def value(self, sql: str, **arguments: object) -> Any:
        """Run `sql` as `query` does, and return its single value."""
        return self._database.query_value(sql, arguments)

    def get_columns(self, table: str) -> list[str]:
        """Return the column names of `table`."""
        return self._database.get_columns(table)

    def has_rows(self, *tables: str) -> bool:
        """Return whether any of `tables` may have a row. Planning a query of empty tables takes longer."""
        return any(map(self.estimate_row_count, tables))

    def estimate_row_count(self, table: str) -> int:
        """Return the size of `table` from the catalog. It is exact unless a row has been deleted."""
        sql = "SELECT table_name, estimated_size FROM duckdb_tables() WHERE database_name = $database"
        return int(dict(self.query(sql, database=self._database.name).iter_rows()).get(table, 1))

    def qualify_table(self, table: str) -> str:
        """Return the SQL name of the stored `table`, bypassing any view that corrects its times."""
        return f"{quote_identifier(self._database.name)}.main.{table}"

    def checkpoint(self) -> None:
        """Merge the write-ahead log into the database file, so that the file alone is the complete ledger."""
        self.is_modified = True
        self._connection.execute("CHECKPOINT")

    def contains_digest(self, digest: str) -> bool:
        """Return whether an audit event has this `digest`."""
        sql = f"SELECT count(*) FROM {self.qualify_table('audit')} WHERE digest = $digest"
        return bool(self.value(sql, digest=digest))

    def require_intact(self) -> None:
        """Raise `IntegrityError` if verification has found a problem."""
        if self.problems:
            raise IntegrityError(
                f"The ledger fails verification, so nothing is released or recorded: {self.problems[0]}\n"
                + DAMAGE_REMEDY
            )

    def append(self, action: str, rows: Mapping[str, pl.DataFrame], actor: str | None = None) -> int:
        """Add rows to several tables atomically, as one audit event.

        Cases whose release the rows could end are first recalled from the outbox.

        Args:
            action: The name of the event in the audit log.
            rows: The new rows by table, without `key` and `event`.
            actor: The person responsible. Default: the system's user.

        Returns:
            The event's number.

        Raises:
            IntegrityError: The ledger fails verification.
        """
        self.require_intact()
        if self.read_only:
            raise RuntimeError(f'"{action}" cannot be appended to a ledger opened with read_only=True.')
        prepare_commit(self, rows)
        event, digest = self.commit_event(action, rows, actor)
        self.write_head(digest)
        if self.timeline.last_step is not None:
            self.correct_times()
        return event

    def commit_event(
        self, action: str, rows: Mapping[str, pl.DataFrame], actor: str | None = None
    ) -> tuple[int, str]:
        """Commit an event as `append` does, touching no other file. Return its number and digest."""
        audit = self.qualify_table("audit")
        last = self.query(
            f"SELECT event, recorded_at, digest, uptime FROM {audit} ORDER BY event DESC LIMIT 1"
        )
        last_event, last_time, last_digest, last_uptime = (
            last.row(0) if last.height else (0, _EPOCH, GENESIS, None)
        )
        event: int = last_event + 1
        now, uptime = datetime.now(UTC), clock.read_uptime()
        elapsed_us = clock.measure_elapsed_us(clock.Reading(0, last_uptime), clock.Reading(0, uptime))
        if (
            elapsed_us is not None
            and (jump := now - last_time - elapsed_us * _MICROSECOND) > _FORWARD_JUMP_WARNING
        ):
            _logger.warning(
                "The system clock has jumped %d days forward. Check that it is correct.", jump.days
            )
        if now <= last_time <= now + clock.TOLERANCE:
            # Times must increase, so that "as of" selects a prefix of the chain.
            now = last_time.astimezone(UTC) + _MICROSECOND
        elif now < last_time and self.timeline.last_step is None:
            self.correct_times()
        actor = actor or _get_user_name()

        self.is_modified = True
        self._connection.begin()
        try:
            seals = json.dumps(
                {
                    table: self._insert_rows(table, frame, event)
                    for table, frame in rows.items()
                    if frame.height
                }
            )
            digest = digest_event(last_digest, event, now, actor, action, seals, uptime)
            self._connection.execute(
                f"""INSERT INTO {audit} (event, recorded_at, actor, action, seals, digest, uptime)
                    VALUES (?, ?, ?, ?, ?, ?, ?)""",
                [event, now, actor, action, seals, digest, uptime],
            )
        except BaseException:
            with suppress(duckdb.Error):
                self._connection.rollback()
            raise
        self._connection.commit()
        return event, digest

    def write_head(self, digest: str) -> None:
        """Write `digest` to both head files. A failure is only logged, since the event is committed."""
        for path in (self.workspace.head_file, self.workspace.head_copy_file):
            try:
                overwrite_small_file(path, f"{digest}\n".encode())
            except OSError as error:
                _logger.warning("%s could not be updated: %s.", path, error.strerror)

    def correct_times(self) -> None:
        """Compute `timeline`, and define the views that apply it."""
        audit, now_us = self.qualify_table("audit"), (datetime.now(UTC) - _EPOCH) // _MICROSECOND
        times = self.query(f"SELECT epoch_us(recorded_at) FROM {audit} ORDER BY event").to_series()
        if times.is_sorted() and (times <= now_us + clock.TOLERANCE // _MICROSECOND).all():
            self.timeline = clock.Timeline()
            self._connection.execute(
                f"CREATE OR REPLACE TEMP VIEW audit AS SELECT *, recorded_at AS latest_at FROM {audit}"
            )
            return
        uptimes = self.query(f"SELECT uptime FROM {audit} ORDER BY event").to_series()
        readings = [
            *map(clock.Reading, times, uptimes, strict=True),
            clock.Reading(now_us, clock.read_uptime()),
        ]
        confirmed = self.query("SELECT event - 1 FROM changes WHERE kind = 'clock'").to_series()
        self.timeline = clock.build_timeline(readings, set(confirmed))
        corrections = pl.DataFrame(
            [(index + 1, c.estimate_us, c.latest_us) for index, c in self.timeline.corrections.items()],
            schema=dict.fromkeys(("event", "estimate_us", "latest_us"), pl.Int64),
            orient="row",
        )
        self._connection.register("corrections", corrections.to_arrow())
        # An outcome's ranked_at is capped by the clock at its arrival, so it inherits the clock's error.
        self._connection.execute(
            f"""CREATE OR REPLACE TEMP TABLE corrected_times AS
                SELECT event, to_timestamp(0) + to_microseconds(estimate_us) AS estimate,
                    to_timestamp(0) + to_microseconds(latest_us) AS latest FROM corrections;
                CREATE OR REPLACE TEMP VIEW audit AS
                SELECT stored.* REPLACE (coalesce(estimate, recorded_at) AS recorded_at),
                    coalesce(latest, recorded_at) AS latest_at
                FROM {audit} stored LEFT JOIN corrected_times USING (event);
                CREATE OR REPLACE TEMP VIEW outcomes AS
                SELECT stored.* REPLACE (
                    CASE WHEN latest IS NULL OR ranked_at BETWEEN least(reported_at, estimate) AND latest
                    THEN ranked_at ELSE least(reported_at, estimate) END AS ranked_at)
                FROM {self.qualify_table("outcomes")} stored LEFT JOIN corrected_times USING (event)"""
        )
        self._connection.unregister("corrections")

    def get_current_time(self) -> datetime:
        """Return the system time, or the best estimate of it if the clock is behind the ledger."""
        now = datetime.now(UTC)
        if not self.timeline.corrections:
            return now
        return max(now, self.get_corrected_time(self.value("SELECT count(*) FROM audit") + 1) or now)

    def get_corrected_time(self, event: int) -> datetime | None:
        """Return the estimated time of `event`, or None if its stored time is trusted."""
        correction = self.timeline.corrections.get(event - 1)
        return _EPOCH + correction.estimate_us * _MICROSECOND if correction else None

    def _insert_rows(self, table: str, frame: pl.DataFrame, event: int) -> dict[str, int | str]:
        table = self.qualify_table(table)
        for name in sorted(set(frame.columns) - set(self.get_columns(table))):
            kind, _ = name.split(":", 1)
            self._connection.execute(
                f"ALTER TABLE {table} ADD COLUMN {quote_identifier(name)} {_SQL_TYPES[kind]}"
            )
        first_key = self.value(f"SELECT coalesce(max(key), 0) + 1 FROM {table}")
        frame = frame.with_columns(
            key=pl.int_range(first_key, first_key + frame.height), event=pl.lit(event, pl.Int64)
        )
        # `value` fetches the inserted count without building a frame.
        self.value(f"INSERT INTO {table} BY NAME FROM incoming", incoming=frame)
        return {"rows": frame.height, "sha256": digest_rows(frame)}


def overwrite_small_file(path: Path, content: bytes) -> None:
    """Write `content`, at most one disk sector, in place if the size is unchanged.

    Such a write is atomic and, unlike a replacement, succeeds on a full disk.
    """
    if not path.exists() or path.stat().st_size != len(content):
        write_private(path, content)
        return
    with path.open("r+b", buffering=0) as file:
        file.write(content)
        os.fsync(file.fileno())


def _get_user_name() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:  # a container's user may have no name
        return "unknown"
