import itertools
import shutil
from collections import defaultdict
from datetime import UTC, datetime
from itertools import pairwise, zip_longest

import duckdb
import polars as pl
import pytest

from caselock.errors import CaselockError, IntegrityError
from caselock.storage import connection, migrate
from caselock.storage.audit import list_sealed_tables, verify_rows
from caselock.storage.digests import digest_row_groups, digest_rows
from caselock.storage.engine import open_database
from caselock.storage.profiles import save_profiles
from caselock.tabular.omics.genes import Expression
from caselock.tasks.governance import control


@pytest.fixture(scope="module")
def _used(_locked_once, tmp_path_factory):
    lab = _locked_once.copy(tmp_path_factory.mktemp("used") / "study")
    lab.ingest_scores(a=0.1, b=0.9, c="x", d="-0.0")
    lab.score()
    lab.ingest_labels(a=1)
    lab.ingest_cases("a,p-a,2026-05-02,0.1", "c,p-c,2026-05-01,0.5")
    lab.set_mode("live")
    control.withdraw_patient(lab.study, "p-b", "nurse", "consent")
    with lab.study.workspace.ledger() as opened:
        read = pl.DataFrame({"reader_id": ["r"], "case_id": ["a"], "condition": ["assisted"]})
        opened.append(
            "readers", {"reader_studies": pl.DataFrame({"name": "s", "record": "{}"}), "reads": read}
        )
        opened.append("dismiss", {"outcome_dismissals": pl.DataFrame({"outcome_key": [1], "note": "other"})})
        digests = save_profiles(lab.study.workspace.profiles, Expression.create_missing(1))
        opened.append("rna", {"profiles": pl.DataFrame({"match_id": "A", "layer": "rna", "digest": digests})})
    lab.score()
    return lab


@pytest.fixture
def used(_used, tmp_path):
    return _used.copy(tmp_path / "study")


def test_an_untouched_ledger_verifies_and_every_table_is_sealed(used):
    assert used.verify().problems == ()
    with used.study.workspace.ledger(read_only=True) as ledger:
        sealed_tables = list_sealed_tables(ledger)
    assert {name for (name,) in used.execute_sql("SHOW TABLES")} == {*sealed_tables, "audit", "format"}


def fill_empty_tables(ledger):
    values = {pl.String: "x", pl.Boolean: True, pl.Datetime: datetime.now(UTC)}
    for table in list_sealed_tables(ledger):
        if (rows := ledger.query(f"FROM {table}").drop("key", "event")).is_empty():
            row = (
                pl.lit(values.get(kind.base_type(), 1), kind).alias(name)
                for name, kind in rows.schema.items()
            )
            ledger.write_head(ledger.commit_event("fill", {table: pl.select(row)})[1])


def test_an_edit_of_any_column_of_any_table_is_detected(used):
    with used.study.workspace.ledger() as ledger:
        fill_empty_tables(ledger)
        assert verify_rows(ledger).ok
    edits = {
        "VARCHAR": "coalesce({0}, '') || 'x'",
        "BOOLEAN": "{0} IS NOT TRUE",
        "BIGINT": "coalesce({0}, 0) + 1",
        "DOUBLE": "nextafter(coalesce({0}, 0), 2)",
        "TIMESTAMP WITH TIME ZONE": "coalesce({0}, now()) + INTERVAL 1 MICROSECOND",
    }
    columns = used.execute_sql(
        "SELECT table_name, column_name, data_type FROM duckdb_columns() WHERE NOT internal"
    )
    by_table = defaultdict(list)
    for table, column, kind in columns:
        if table != "format":
            by_table[table].append((table, column, edits[kind].format(f'"{column}"')))
    # A problem names its table, so one verification covers a column of each. The chain affects all tables.
    rounds = [[edit] for edit in by_table.pop("audit")]
    rounds += [list(filter(None, round_edits)) for round_edits in zip_longest(*by_table.values())]
    path, undetected = used.root / "ledger.duckdb", []
    original = path.read_bytes()
    for round_edits in rounds:
        with open_database(path) as database:
            for table, column, value in round_edits:
                assert (
                    database.query(f'UPDATE {table} SET "{column}" = {value} WHERE rowid = 0', {}).item() == 1
                )
        with used.study.workspace.ledger(allow_damaged=True) as ledger:
            problems = ledger.problems
        for table, column, _ in round_edits:
            if not any(table == "audit" or problem.startswith(f"{table}: ") for problem in problems):
                undetected.append((table, column))
        path.write_bytes(original)
    assert len(columns) > 60
    assert undetected == []


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM cases WHERE case_id = 'a'",
        "DELETE FROM outcomes WHERE case_id = 'a'",
        "DELETE FROM decisions WHERE zone = 'rule_out'",
        "DELETE FROM locks",
        "DELETE FROM audit WHERE event = 3",
        "DELETE FROM audit",
        "INSERT INTO outcomes FROM outcomes LIMIT 1",
        "INSERT INTO outcomes SELECT * REPLACE (99 AS event) FROM outcomes LIMIT 1",
        'ALTER TABLE cases DROP COLUMN "number:score"',
        "UPDATE decisions SET score = NULL WHERE key = 1",
    ],
)
def test_deletions_and_insertions_are_detected(used, statement):
    used.execute_sql(statement)
    assert not used.verify().ok


def test_a_dropped_table_is_an_integrity_error(used):
    used.execute_sql("DROP TABLE decisions")
    with pytest.raises(IntegrityError):
        used.verify()


def test_cutting_off_the_last_event_is_detected_and_cannot_be_written_over(used):
    head = used.verify().head
    used.execute_sql("DELETE FROM decisions WHERE event = (SELECT max(event) FROM audit)")
    used.execute_sql("DELETE FROM audit WHERE event = (SELECT max(event) FROM audit)")
    assert "cut off" in used.verify().problems[0]
    with pytest.raises(IntegrityError):
        used.score()
    (used.root / "ledger.head").unlink()
    assert not used.verify(head).ok


def test_an_earlier_head_still_verifies(used):
    head = used.verify().head
    used.ingest_scores(e=0.1)
    assert used.verify(head).ok


def test_a_missing_ledger_is_not_replaced_by_an_empty_one(used):
    (used.root / "ledger.duckdb").unlink()
    with pytest.raises(IntegrityError, match="missing"):
        used.verify()


def test_the_chain_says_who_did_what_and_holds_no_identifier(used):
    log = used.execute_sql("SELECT actor, action, seals FROM audit ORDER BY event")
    assert ("lead pathologist", "lock") in [row[:2] for row in log]
    assert "cal7" not in str(log)


def test_the_digest_of_rows_is_a_fixed_format():
    rows = pl.DataFrame(
        {
            "t": ["é", None],
            "n": [1, 2],
            "x": [0.1, -0.0],
            "b": [True, None],
            "at": [datetime(2026, 1, 1, tzinfo=UTC)] * 2,
        }
    )
    assert digest_rows(rows) == "e3a9d4ed851b573e21e49a1d0f4a78d252c7b191cd36090b61e4aeb5e4813591"
    assert digest_rows(rows.select(reversed(rows.columns)).with_columns(new=None)) == digest_rows(rows)
    assert digest_rows(pl.DataFrame({"t": ["ab", "c"]})) != digest_rows(pl.DataFrame({"t": ["a", "bc"]}))


def test_groups_of_rows_have_the_digests_that_they_have_alone():
    rows = pl.DataFrame(
        {
            "t": ["é", "", None, None, None, "", *"abcdefghi", None],
            "x": [None, None, 0.5, -0.0, None, 1.0, *[2.0] * 10],
            "b": [True, None] * 8,
        }
    )
    expected = [digest_rows(rows[start:end]) for start, end in pairwise([0, 2, 5, 6, 16])]
    assert digest_row_groups(rows, [2, 3, 1, 10]) == expected


def test_a_migration_runs_once_and_keeps_the_chain(used, monkeypatch):
    scripts = [*migrate.read_migrations(), "ALTER TABLE decisions ADD COLUMN extra INTEGER"]
    with monkeypatch.context() as patched:
        patched.setattr(connection, "read_migrations", lambda: scripts)
        assert used.verify().ok
        assert used.verify().ok
    with pytest.raises(CaselockError, match="Upgrade caselock"):
        used.verify()


def test_a_failed_migration_changes_nothing(used, monkeypatch):
    scripts = [*migrate.read_migrations(), "DELETE FROM decisions; SELECT error('stop')"]
    with monkeypatch.context() as patched:
        patched.setattr(connection, "read_migrations", lambda: scripts)
        with pytest.raises(duckdb.Error):
            used.verify()
    assert used.verify().ok


def test_a_workspace_can_be_moved(used, tmp_path):
    head = used.verify().head
    used.root = shutil.move(used.root, tmp_path / "données (2027) 'x'")
    assert used.verify().head == head


@pytest.mark.parametrize("changed_index", [None, 0, 299])
def test_many_groups_with_constant_columns_have_the_digests_of_each_group_alone(changed_index):
    sizes = [1, 2, 9, 3] * 30
    rows = pl.DataFrame({"key": range(sum(sizes)), "site": "North", "held": False, "row": 7})
    if changed_index is not None:
        rows = rows.with_columns(rows["site"].scatter(changed_index, "South"))
    starts = itertools.accumulate(sizes, initial=0)
    expected = [digest_rows(rows.slice(start, size)) for start, size in zip(starts, sizes, strict=False)]
    assert digest_row_groups(rows, sizes) == expected
