"""Connections to a DuckDB file, tuned for ledgers whose queries take longer to plan than to run.

Starting a DuckDB instance takes 15 times as long as attaching a file to one, so idle instances are reused.
An instance has at most one file attached, and holds nothing of it after detaching.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any, cast

import duckdb
import polars as pl

_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "storage_compatibility_version": "v1.4.0",
    # Checkpoint only on closing: a checkpoint that fails inside COMMIT reports a durable commit as failed.
    "wal_autocheckpoint": "1TB",
    "threads": 1,
}
# Below these sizes, scheduling work on several threads costs more than it saves.
_LARGE_FILE_BYTES = 8 * 2**20
_LARGE_FRAME_ROWS = 50_000
_MAX_IDLE_INSTANCES = 4
_MAX_CACHED_ROWS = 10_000
_MAX_PARSED_SQL = 1_000
_SCALAR_TYPES = (str, int, float, date, type(None))

type Parameters = dict[str, object]

_parsed_sql: dict[str, list[duckdb.Statement]] = {}
_idle_instances: list[duckdb.DuckDBPyConnection] = []
_inherited_instances: list[duckdb.DuckDBPyConnection] = []


def quote_identifier(identifier: str) -> str:
    """Return `identifier` quoted for SQL."""
    return '"' + identifier.replace('"', '""') + '"'


class Database:
    """A DuckDB file, as `open_database` yields it.

    No other connection can write the file meanwhile, so the result of a SELECT is cached until any other
    kind of statement runs. Queries must therefore not call volatile functions such as `now()`.

    Attributes:
        name: The database's name in SQL, which is the file's stem.
        uses_all_cores: Whether the file, or a frame passed to `query`, was large enough to need them.
    """

    def __init__(self, connection: duckdb.DuckDBPyConnection, name: str) -> None:
        self._connection = connection
        self._results: dict[str, object] = {}
        self.name = name
        self.uses_all_cores = False

    @property
    def connection(self) -> duckdb.DuckDBPyConnection:
        """The connection, for a statement that changes something. Each access clears the cached results."""
        self._results.clear()
        return self._connection

    def use_all_cores(self) -> None:
        """Run the following statements on all cores."""
        if not self.uses_all_cores:
            self.uses_all_cores = True
            self._connection.execute("RESET threads")

    def query(self, sql: str, arguments: Mapping[str, object]) -> pl.DataFrame:
        """Run `sql`. A frame in `arguments` is a table of that name; any other value is `$name`."""
        return self._run_statements(sql, arguments, self._fetch_frame).clone()

    def query_value(self, sql: str, arguments: Mapping[str, object]) -> Any:
        """Run `sql` as `query` does, and return its single value. A frame would cost a second statement."""
        return self._run_statements(sql, arguments, self._fetch_value)

    def get_columns(self, table: str) -> list[str]:
        """Return the column names of `table`, which is an SQL name."""
        columns: list[str] = self._connection.table(table).columns
        return columns

    def _run_statements[Result](
        self,
        sql: str,
        arguments: Mapping[str, object],
        fetch: Callable[[duckdb.Statement, Parameters], Result],
    ) -> Result:
        is_cacheable = all(isinstance(value, _SCALAR_TYPES) for value in arguments.values())
        cache_key = repr((fetch.__name__, sql, arguments)) if is_cacheable else ""
        if cache_key in self._results:
            return cast(Result, self._results[cache_key])
        *earlier_statements, statement = _parse_sql(self._connection, sql)
        if earlier_statements or statement.type != duckdb.StatementType.SELECT:
            is_cacheable = False
            self._results.clear()
        frames = {name: value for name, value in arguments.items() if isinstance(value, pl.DataFrame)}
        for name, frame in frames.items():
            if frame.height >= _LARGE_FRAME_ROWS:
                self.use_all_cores()
            self._connection.register(name, frame.to_arrow())
        for earlier_statement in earlier_statements:
            self._connection.execute(earlier_statement)
        result = fetch(statement, {name: arguments[name] for name in arguments.keys() - frames})
        for name in frames:
            self._connection.unregister(name)
        if is_cacheable and not (isinstance(result, pl.DataFrame) and result.height > _MAX_CACHED_ROWS):
            self._results[cache_key] = result
        return result

    def _fetch_value(self, statement: duckdb.Statement, parameters: Parameters) -> Any:
        [(value,)] = self._connection.execute(statement, parameters).fetchall()
        return value

    def _fetch_frame(self, statement: duckdb.Statement, parameters: Parameters) -> pl.DataFrame:
        # `sql` binds a statement twice. `execute` binds it once, and copies the rows instead.
        if self.uses_all_cores and statement.type == duckdb.StatementType.SELECT:
            result: pl.DataFrame = self._connection.sql(statement, params=parameters).pl()
            return result
        return pl.DataFrame(self._connection.execute(statement, parameters).to_arrow_table())


@contextmanager
def open_database(path: Path, read_only: bool = False) -> Iterator[Database]:
    """Open the DuckDB file `path`, creating it if necessary, and checkpoint it after the block.

    Raises:
        duckdb.Error: It is unreadable, or open elsewhere in a conflicting mode.
    """
    warnings.filterwarnings("ignore", "Arrow output on a DB-API result")
    instance, name, is_reusable = _acquire_instance(), quote_identifier(path.stem), False
    try:
        # A cursor is a separate connection, so its temporary views end with it.
        with instance.cursor() as connection:
            # By default an in-memory instance would spill rows into the working directory.
            connection.execute(
                f"""SET temp_directory = {quote_text(f"{path}.tmp")};
                    SET TimeZone = 'UTC';
                    SET enable_progress_bar = false;
                    ATTACH {quote_text(str(path))} AS {name} (READ_ONLY {read_only});
                    USE {name}"""
            )
            database = Database(connection, path.stem)
            if path.stat().st_size >= _LARGE_FILE_BYTES:
                database.use_all_cores()
            yield database
        # If the checkpoint fails, the write-ahead log still holds every commit.
        with suppress(duckdb.Error):
            instance.execute(f"DETACH {name}")
            is_reusable = not (database.uses_all_cores or Path(f"{path}.tmp").exists())
    finally:
        if is_reusable and len(_idle_instances) < _MAX_IDLE_INSTANCES:
            _idle_instances.append(instance)
        else:
            instance.close()


def _parse_sql(connection: duckdb.DuckDBPyConnection, sql: str) -> list[duckdb.Statement]:
    if (statements := _parsed_sql.get(sql)) is None:
        if len(_parsed_sql) >= _MAX_PARSED_SQL:
            _parsed_sql.clear()
        statements = _parsed_sql[sql] = connection.extract_statements(sql)
    return statements


def _acquire_instance() -> duckdb.DuckDBPyConnection:
    try:
        return _idle_instances.pop()
    except IndexError:
        return duckdb.connect(config=_CONFIG)


def quote_text(text: str) -> str:
    """Return `text` as a SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def _abandon_instances() -> None:
    """Keep a forked child from using or closing its parent's instances, whose threads it lacks."""
    _inherited_instances.extend(_idle_instances)
    _idle_instances.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_instances)
