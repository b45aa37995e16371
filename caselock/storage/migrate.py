"""The ledger's format version. Each file in migrations/ raises it by one."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import duckdb

from caselock.errors import CaselockError


@cache
def read_migrations() -> Sequence[str]:
    """Return the SQL of every migration, in order."""
    scripts = sorted((files("caselock.storage") / "migrations").iterdir(), key=lambda script: script.name)
    return tuple(script.read_text("utf-8") for script in scripts if script.name.endswith(".sql"))


def apply_migrations(connection: duckdb.DuckDBPyConnection, scripts: Sequence[str]) -> None:
    """Apply, in one transaction, those of `scripts` that the ledger's format predates.

    Raises:
        CaselockError: The ledger's format is newer than `scripts`.
    """
    connection.execute("CREATE TABLE IF NOT EXISTS format (version INTEGER NOT NULL)")
    [(version,)] = connection.execute("SELECT coalesce(max(version), 0) FROM format").fetchall()
    if version > len(scripts):
        raise CaselockError(
            f"The ledger has format {version}, and this caselock reads up to {len(scripts)}.\n"
            "Upgrade caselock."
        )
    if version < len(scripts):
        connection.begin()
        for number, script in enumerate(scripts[version:], version + 1):
            connection.execute(script)
            connection.execute(f"INSERT INTO format VALUES ({number})")
        connection.commit()


def list_missing_columns(connection: duckdb.DuckDBPyConnection) -> list[str]:
    """Return, as TABLE.COLUMN, what the migrations create and the ledger lacks or has with another type."""
    sql = """SELECT table_name || '.' || column_name, data_type FROM duckdb_columns()
             WHERE database_name = current_database() AND NOT internal"""
    with duckdb.connect() as reference:
        apply_migrations(reference, read_migrations())
        expected = reference.execute(sql).fetchall()
    stored = set(connection.execute(sql).fetchall())
    return [name for name, data_type in expected if (name, data_type) not in stored]
