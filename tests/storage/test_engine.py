import os

import duckdb
import polars as pl
import pytest

from caselock.storage.engine import open_database


@pytest.fixture
def path(tmp_path):
    with open_database(tmp_path / "it's.duckdb") as database:
        database.query("CREATE TABLE numbers AS SELECT 1 AS n", {})
    return tmp_path / "it's.duckdb"


def test_a_cached_result_ends_with_any_write(path):
    with open_database(path) as database:

        def count_rows():
            sql = "SELECT count(*) FROM numbers"
            row_count = database.query_value(sql, {})
            assert database.query(sql, {}).rows() == [(row_count,)]
            return row_count

        assert count_rows() == 1
        database.query("INSERT INTO numbers VALUES (2)", {})
        assert count_rows() == 2
        database.connection.begin()
        database.query("DELETE FROM numbers; SELECT 1", {})
        assert count_rows() == 0
        database.connection.rollback()
        assert count_rows() == 2


def test_a_cached_result_depends_on_the_arguments_and_cannot_be_changed(path):
    with open_database(path) as database:
        types = [database.query("SELECT typeof($x)", {"x": value}).item() for value in (1, True, 1.0, "1")]
        assert len(set(types)) == 4
        for values in (range(100), [*range(50), -1, *range(51, 100)]):  # their repr is the same
            assert database.query("SELECT sum(n) FROM f", {"f": pl.DataFrame({"n": values})}).item() == sum(
                values
            )
        for _ in range(3):
            assert database.query("FROM numbers", {}).drop_in_place("n").to_list() == [1]


def test_a_reused_instance_retains_neither_views_nor_the_file(path):
    with open_database(path) as database:
        database.query("CREATE TEMP VIEW numbers AS SELECT 0 AS n", {})
    with duckdb.connect(path) as connection:
        connection.execute("UPDATE numbers SET n = 7")
    with open_database(path, read_only=True) as database:
        assert database.query("FROM numbers", {}).item() == 7
        assert database.query("SELECT current_setting('temp_directory')", {}).item() == f"{path}.tmp"
        with pytest.raises(duckdb.Error, match="read-only"):
            database.query("DELETE FROM numbers", {})
    assert list(path.parent.iterdir()) == [path]


def test_a_large_frame_uses_all_cores_and_gives_the_same_types(path):
    sql = """SELECT sum(n), max(n)::VARCHAR, list(n), TIMESTAMPTZ '2026-01-01', NULL, 0.5, '{}'::JSON, true,
             current_setting('threads') > 1 AS is_parallel FROM f"""
    with open_database(path) as database:
        small, large = (database.query(sql, {"f": pl.DataFrame({"n": range(n)})}) for n in (1, 50_000))
    assert small.schema == large.schema
    assert (small["is_parallel"].item(), large["is_parallel"].item()) == (False, os.process_cpu_count() > 1)


def test_has_rows_follows_appends(lab):
    with lab.study.workspace.ledger() as ledger:
        assert not ledger.has_rows("withdrawals", "cases")
        ledger.append("readers", {"reader_studies": pl.DataFrame({"name": "s", "record": "{}"})})
        assert ledger.has_rows("cases", "reader_studies")
    with lab.study.workspace.ledger(read_only=True) as ledger:
        assert (ledger.has_rows("reader_studies"), ledger.has_rows("cases")) == (True, False)
