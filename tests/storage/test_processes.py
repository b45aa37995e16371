from pathlib import Path

import pytest

from caselock.tasks.ingest_cases import ingest_cases
from tests.forked import build_command_script, requires_fork, run_forked
from tests.lab import CASES

pytestmark = requires_fork

# Dies without any clean-up just before statement or file write number `point` of its events.
KILLED_SCRIPT = """
import os
from caselock.storage import ledger
from caselock.tasks import decide
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.study import Study

calls = iter(range({point}))
def exit_before(function):
    return lambda *a, **k: os._exit(9) if next(calls, None) is None else function(*a, **k)
ledger.digest_rows = exit_before(ledger.digest_rows)
ledger.overwrite_small_file = exit_before(ledger.overwrite_small_file)
ingest_cases(Study.open("{root}"), "{file}")
decide.score(Study.open("{root}"))
"""


def read_counts(lab):
    with lab.study.workspace.ledger() as ledger:
        tables = ("cases", "quarantine", "decisions")
        rows = [ledger.value(f"SELECT count(*) FROM {table} WHERE event > 6") for table in tables]
    return lab.verify().ok, *rows


def test_a_batch_is_atomic_under_a_kill_and_the_next_run_completes_it(locked, tmp_path):
    file = locked.write_file(CASES, *(f"k{n},k{n},2026-05-01,{n / 40}" for n in range(50)))
    killed_states = set()
    for point in range(50):
        lab = locked.copy(tmp_path / f"killed-{point}")
        [result] = run_forked(KILLED_SCRIPT.format(point=point, root=lab.root, file=file))
        if result == (0, ""):
            break
        assert result == (9, "")
        killed_states.add(read_counts(lab))
        ingest_cases(lab.study, file)
        lab.score()
        assert read_counts(lab) == (True, 41, 9, 41)
    assert killed_states == {(True, 0, 0, 0), (True, 41, 9, 0), (True, 41, 9, 41)}


def test_concurrent_commands_are_serialized(locked):
    files = [locked.write_file(CASES, *(f"{c}{n},p{n},2026-05-01,0.1" for n in range(100))) for c in "xy"]
    locked.ingest_scores(first=0.1)
    commands = [["ingest", "cases", file] for file in (*files, files[0])] + [["score"]] * 3 + [["verify"]]
    results = run_forked(*(build_command_script("-w", locked.root, *command) for command in commands))
    assert [exit_code for exit_code, _ in results] == [0] * len(commands), results
    locked.score()
    decisions = locked.read_decisions()
    assert decisions["case_id"].n_unique() == decisions.height == 201
    assert locked.verify().ok


def test_kills_at_random_moments():
    path = Path(__file__).parents[2] / "scripts" / "kill_test.py"
    [(_, output)] = run_forked(f"import runpy; runpy.run_path('{path}')['main'](5)")
    assert "5 kills lost and duplicated nothing" in output


@pytest.mark.parametrize("limit_kb", [1, 300, 2500])
def test_a_full_disk_leaves_the_ledger_clean(locked, limit_kb):
    row_count = 40_000 if limit_kb > 300 else 8_000
    file = locked.write_file(CASES, *(f"k{n},p{n},2026-05-01,{n / row_count}" for n in range(row_count)))
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit_kb * 1024},) * 2)"
    [(_, output)] = run_forked(build_command_script("-w", locked.root, "ingest", "cases", file, setup=limit))
    assert "Traceback" not in output
    assert locked.verify().ok
    assert locked.monitor().cases.accepted - 340 in (0, row_count)
    if limit_kb == 1:
        assert "free disk space" in output
    ingest_cases(locked.study, file)
    assert locked.score().decided == row_count
