"""Creating the local Prefect server's database without replaying its migrations, which takes seconds.

Prefect migrates the first database on a machine. Its schema, without any row, is then cached for the others.
"""

import os
import sqlite3
import zlib
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

from caselock.storage.files import write_private

DATABASE_NAME = "prefect.db"
# Path.home() raises RuntimeError for a user without a home directory.
_CACHE_ERRORS = (OSError, RuntimeError, UnicodeError, sqlite3.Error)


def create_database(home: Path) -> None:
    """Create a missing database in Prefect's directory `home` from the cached schema, if there is one."""
    if (path := home / DATABASE_NAME).exists():
        return
    draft = path.with_suffix(".new")
    with suppress(*_CACHE_ERRORS):
        schema = _get_cache_file().read_text("utf-8")
        for leftover in home.glob(f"{draft.name}*"):
            leftover.unlink()
        draft.touch(mode=0o600)
        with closing(sqlite3.connect(draft)) as connection:
            connection.executescript(schema)
        draft.replace(path)


def is_migrated(home: Path) -> bool:
    """Return whether the installed Prefect is the last that migrated the database in `home`."""
    with suppress(sqlite3.Error), closing(_connect(home)) as connection:
        return bool(connection.execute("PRAGMA user_version").fetchone() == (_encode_prefect_version(),))
    return False


def mark_migrated(home: Path) -> None:
    """Record that the installed Prefect has migrated the database in `home`, and cache its schema."""
    with suppress(*_CACHE_ERRORS), closing(_connect(home)) as connection:
        connection.execute(f"PRAGMA user_version = {_encode_prefect_version():d}")
        if not (cache_file := _get_cache_file()).exists():
            cache_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_private(cache_file, _dump_schema(connection).encode())


def has_automations(home: Path) -> bool:
    """Return whether the database in `home` has an automation, or cannot tell."""
    with suppress(sqlite3.Error), closing(_connect(home)) as connection:
        return connection.execute("SELECT 1 FROM automation").fetchone() is not None
    return True


def _dump_schema(connection: sqlite3.Connection) -> str:
    """Return the SQL that creates the tables, indices and migration state of `connection`."""
    rows = connection.execute(
        """SELECT sql FROM (SELECT sql FROM sqlite_schema WHERE name NOT LIKE 'sqlite%' ORDER BY rowid)
           UNION ALL
           SELECT 'INSERT INTO alembic_version VALUES (' || quote(version_num) || ')' FROM alembic_version"""
    )
    statements = (f"PRAGMA user_version = {_encode_prefect_version():d}", *(sql for (sql,) in rows))
    return ";\n".join(["BEGIN", *statements, "COMMIT;"])


def _get_cache_file() -> Path:
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return directory / "caselock" / f"prefect-{version('prefect')}.sql"


def _connect(home: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{(home / DATABASE_NAME).absolute().as_uri()}?mode=rw", uri=True)


def _encode_prefect_version() -> int:
    return zlib.crc32(version("prefect").encode()) >> 1  # user_version is a signed 32-bit integer
