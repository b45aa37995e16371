"""The cached schema of Prefect's database, against Prefect's own migrations."""

import sqlite3
from contextlib import closing

from caselock.storage import prefect_database
from tests.prefect_migrations import run_migrations


def dump_database(home):
    with closing(sqlite3.connect(home / "prefect.db")) as connection:
        return sorted(connection.iterdump())


def test_a_later_database_is_what_the_migrations_create_and_has_no_row_of_the_first(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first, later = tmp_path / "first", tmp_path / "later"
    later.mkdir()
    prefect_database.create_database(later)
    assert list(later.iterdir()) == []

    run_migrations(first)
    expected = dump_database(first)
    with closing(sqlite3.connect(first / "prefect.db")) as connection, connection:
        connection.execute("INSERT INTO flow (name) VALUES ('private')")
    assert not prefect_database.is_migrated(first)
    prefect_database.mark_migrated(first)
    assert prefect_database.is_migrated(first)

    prefect_database.create_database(later)
    assert dump_database(later) == expected
    assert prefect_database.is_migrated(later)
    assert not prefect_database.has_automations(later)
