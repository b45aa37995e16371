"""Erasure in the stores beside the ledger."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from caselock.errors import CaselockError
from caselock.runtime.id_search import IdSearch
from caselock.storage import (
    access_log,
    case_index,
    claims,
    dashboard,
    derived_files,
    dicom_index,
    hl7_queue,
    hl7_spool,
    reading,
)
from caselock.storage.engine import quote_identifier

if TYPE_CHECKING:
    from caselock.storage.workspace import Workspace

STORES = (
    case_index,
    claims,
    access_log,
    dicom_index,
    reading,
    dashboard,
    derived_files,
    hl7_spool,
    hl7_queue,
)
"""The modules that have `erase_cases`."""
_FREE_TEXT_COLUMNS = ("cause", "comment", "detail", "error", "note", "reason", "source")
_COLUMNS = "SELECT t.name, c.name FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.type = 'table'"
_BUSY_TIMEOUT_S = 30


def list_databases(workspace: Workspace) -> list[Path]:
    """Return the SQLite databases of `workspace`."""
    directories = (workspace.databases, workspace.cache)
    return sorted(
        path for d in directories for suffix in ("sqlite", "sqlite3") for path in d.glob(f"*.{suffix}")
    )


def erase_from_databases(workspace: Workspace, search: IdSearch) -> int:
    """Erase the ids of `search` from every store, and return the number of changed records.

    The caller holds the inbox and the ledger, and has refreshed the outbox.

    Raises:
        CaselockError: A database is damaged, or a reader keeps its write-ahead log from being emptied.
    """
    try:
        case_index.check_index_current(workspace)  # deletes a damaged index
        count = sum(store.erase_cases(workspace, search.case_ids, search.patient_ids) for store in STORES)
        for path in list_databases(workspace):
            with closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S, autocommit=True)) as connection:
                count += _replace_in_free_text(connection, search)
                connection.execute("VACUUM")  # a split page can keep a stale copy of a key
                if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    raise CaselockError(f"Another program is reading {path.name}.\nClose it there.")
    except sqlite3.Error as error:
        raise CaselockError(f"A database could not be changed ({error.sqlite_errorname}).") from None
    return count


def _replace_in_free_text(connection: sqlite3.Connection, search: IdSearch) -> int:
    connection.create_function("has_id", 1, lambda text: isinstance(text, str) and search.occurs_in(text))
    connection.create_function("replace_ids", 1, search.replace_ids)
    for table, column in connection.execute(_COLUMNS).fetchall():
        if column.endswith(_FREE_TEXT_COLUMNS):
            name = quote_identifier(column)
            connection.execute(
                f"UPDATE {quote_identifier(table)} SET {name} = replace_ids({name}) WHERE has_id({name})"
            )
    return connection.total_changes


def count_uncorrected_results(workspace: Workspace) -> int:
    """Count the erased rule-outs that an HL7 receiver may hold, and that nobody has acknowledged."""
    if not hl7_queue.get_queue_path(workspace).exists():
        return 0
    with hl7_queue.open_queue(workspace) as queue:
        return hl7_queue.count_results(queue).get("erased", 0)


def is_in_databases(workspace: Workspace, search: IdSearch) -> bool:
    """Return whether a `patient_id` column of any database, or a retained HL7 message, has the patient."""
    for path in list_databases(workspace):
        with closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S)) as connection:
            for table, column in connection.execute(_COLUMNS).fetchall():
                if column in ("patient_id", "record", "content"):
                    sql = f"SELECT {column} FROM {quote_identifier(table)} WHERE {column} IS NOT NULL"
                    texts = (str(value) for (value,) in connection.execute(sql))
                    if any(search.is_patient(text) or search.occurs_in(text) for text in texts):
                        return True
    return False
