"""The shared log file, and the handlers' coexistence with libraries."""

import errno
import os
import subprocess
import sys
import warnings

import pytest

from caselock.runtime.log_handlers import LOG_FILE, log_to_workspace
from caselock.runtime.step_logging import log_event, log_step

WRITER_SCRIPT = """
import logging, pathlib, sys
import filelock
from caselock.runtime.log_handlers import SharedFileHandler

logging.root.addHandler(SharedFileHandler(pathlib.Path(sys.argv[1]), 2_000, int(sys.argv[2])))
sys.stdin.read()
for index in range(300):
    logging.getLogger("caselock").warning("%d", index)
"""
LIBRARY_SCRIPT = """
import logging
from caselock.runtime.log_handlers import log_to_console

with log_to_console(verbose=False):
    import prefect.main

    logging.getLogger("caselock.storage").warning("Waiting for the ledger.")
    logging.getLogger("some.library").error("MARKER")
"""
PROGRESS_SCRIPT = """
import sys
import caselock.runtime.progress
from tqdm.auto import tqdm

tqdm(disable=True)
assert "multiprocessing.resource_tracker" not in sys.modules
"""


def run_writers(path, process_count, backup_count):
    command = [sys.executable, "-c", WRITER_SCRIPT, path, str(backup_count)]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE) for _ in range(process_count)]
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * process_count
    return [process.pid for process in processes]


def test_concurrent_processes_rotate_the_file_without_losing_a_line(tmp_path):
    pids = run_writers(tmp_path / LOG_FILE, process_count=4, backup_count=100)
    paths = list((tmp_path / "logs").glob("caselock.log*"))
    messages = [line.split(" ", 2)[2] for path in paths for line in path.read_text().splitlines()]
    assert sorted(messages) == sorted(f"[{pid}] {index}" for pid in pids for index in range(300))
    assert len(paths) > 2
    if sys.platform != "win32":
        assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "logs", *paths))


def test_rotation_deletes_the_oldest_file(tmp_path):
    run_writers(tmp_path / LOG_FILE, process_count=1, backup_count=2)
    paths = sorted((tmp_path / "logs").glob("caselock.log*"))
    assert [path.name for path in paths] == ["caselock.log", "caselock.log.1", "caselock.log.2"]
    indices = [int(line.split()[-1]) for path in reversed(paths) for line in path.read_text().splitlines()]
    assert indices == list(range(indices[0], 300))


def test_a_full_disk_does_not_fail_a_step(tmp_path, monkeypatch, capsys):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with log_to_workspace(tmp_path):
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", raise_disk_full)
            assert log_step("count")(len)("abc") == 3
        log_event("space freed")
    [line] = (tmp_path / LOG_FILE).read_text().splitlines()
    assert line.endswith("space freed")
    assert capsys.readouterr().err == ""


@pytest.mark.filterwarnings("always")
def test_python_warnings_are_redacted_in_flow_runs(tmp_path):
    with log_to_workspace(tmp_path):
        warnings.warn("The column MARKER is constant.", stacklevel=1)
    log = (tmp_path / LOG_FILE).read_text()
    assert "logger=py.warnings" in log
    assert "MARKER" not in log


def test_warnings_are_still_printed_after_prefect_configures_logging(tmp_path):
    environment = os.environ | {"PREFECT_HOME": str(tmp_path), "DO_NOT_TRACK": "1"}
    result = subprocess.run(
        [sys.executable, "-c", LIBRARY_SCRIPT], capture_output=True, text=True, env=environment, check=True
    )
    assert result.stderr == "Waiting for the ledger.\n"


def test_a_progress_bar_starts_no_resource_tracker():
    assert subprocess.run([sys.executable, "-c", PROGRESS_SCRIPT]).returncode == 0
