import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime

import polars as pl

from caselock.intake import expectations
from caselock.intake.validation import build_suite, run_suite
from caselock.schemas.columns import Column


def test_concurrent_batches_get_their_own_results():
    checks = build_suite([Column(name="score", kind="number", minimum=0, maximum=1)])

    def find_invalid_rows(invalid_index):
        values = pl.DataFrame({"score": [2.0 if index == invalid_index else 0.5 for index in range(8)]})
        return [row for result in run_suite(values, checks) for row in result.result["unexpected_index_list"]]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(find_invalid_rows, range(8))) == [[index] for index in range(8)]


def test_the_child_process_agrees_with_the_whole_library_and_may_fail(monkeypatch):
    """The child stubs most of Great Expectations' modules, which depends on that library's layout."""
    checks = build_suite(
        [
            Column(name="score", kind="number", required=True, minimum=0, maximum=1),
            Column(name="age", kind="number", minimum=0),
            Column(name="grade", kind="category", required=True, levels=("low", "high")),
            Column(name="accessioned_at", kind="time", required=True),
        ]
    )
    values = pl.DataFrame(
        {
            "score": [0.5, None, 1.5, -0.1, 1.0],
            "age": pl.Series([None] * 5, dtype=pl.Float64),
            "grade": ["low", "LOW", None, "high", "é"],
            "accessioned_at": [datetime(2026, 5, 1, tzinfo=UTC)] * 4 + [None],
        }
    )
    batches = [values, values.head(1), values.clear()]
    expected = [run_suite(batch, checks) for batch in batches]
    invalid_rows = [result.result["unexpected_index_list"] for result in expected[0]]
    assert invalid_rows == [[1], [2, 3], [], [2], [1, 4], [4]]

    with ExitStack() as stack:
        with monkeypatch.context() as patch:
            patch.delitem(sys.modules, "great_expectations")
            stack.enter_context(expectations.validate_in_child_process())
        with monkeypatch.context() as patch:
            patch.delattr(expectations, "_run_in_process")
            assert repr([run_suite(batch, checks) for batch in batches]) == repr(expected)
        expectations._child.kill()
        assert repr(run_suite(values, checks)) == repr(expected[0])


def test_the_batch_is_not_hashed(monkeypatch):
    """This depends on a constant of Great Expectations' pandas engine."""
    expectations.import_expectations()
    monkeypatch.delattr("great_expectations.execution_engine.pandas_execution_engine.hash_pandas_dataframe")
    checks = build_suite([Column(name="case_id", kind="id", required=True)])
    [result] = run_suite(pl.DataFrame({"case_id": ["a", None]}), checks)
    assert result.result["unexpected_index_list"] == [1]
