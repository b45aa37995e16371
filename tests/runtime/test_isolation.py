import os
import signal
import sys
from itertools import count
from pathlib import Path

import psutil
import pytest

from caselock.errors import CaselockError
from caselock.runtime import isolation
from caselock.runtime.isolation import TIMEOUT_VARIABLE, ReaderFailedError, call_isolated, stream_isolated
from tests.native_faults import run_slowly, trigger_fault


def test_one_child_serves_successive_calls_and_survives_an_exception():
    process_id = call_isolated(trigger_fault, "good")
    with pytest.raises(ValueError, match="invalid literal"):
        call_isolated(int, "text")
    assert call_isolated(trigger_fault, "good") == process_id != os.getpid()


@pytest.mark.parametrize(
    ("name", "reason"),
    [("crash", "SIGSEGV"), ("hang", "no progress for 1 seconds"), ("killed", "was killed")],
)
def test_a_native_fault_fails_one_call_and_leaves_no_process(monkeypatch, name, reason):
    child = psutil.Process(call_isolated(trigger_fault, "good"))
    monkeypatch.setenv(TIMEOUT_VARIABLE, "1" if name == "hang" else "")
    with pytest.raises(ReaderFailedError, match=reason):
        call_isolated(trigger_fault, name)
    child.wait(60)
    assert call_isolated(trigger_fault, "good") != child.pid


def test_progress_restarts_the_timeout(monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "2")
    assert call_isolated(run_slowly, 3) == 3


def test_the_death_of_an_idle_child_fails_no_file():
    os.kill(call_isolated(trigger_fault, "good"), signal.SIGKILL)
    assert call_isolated(abs, -1) == 1


def test_an_abandoned_stream_leaves_no_items_for_the_next_call():
    stream = stream_isolated(count)
    assert next(stream) == 0
    stream.close()
    assert list(stream_isolated(range, 3)) == [0, 1, 2]


def test_relative_paths_follow_the_working_directory(tmp_path, monkeypatch):
    call_isolated(abs, 0)
    monkeypatch.chdir(tmp_path)
    Path("file").write_text("content")
    assert call_isolated(Path("file").read_text) == "content"


def test_a_child_that_cannot_start_is_not_blamed_on_the_file(monkeypatch):
    monkeypatch.setattr(isolation, "_idle_readers", {})
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(ChildProcessError, match="did not start"):
        call_isolated(abs, 0)


def test_an_invalid_timeout_is_refused(monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "soon")
    with pytest.raises(CaselockError, match="positive number of seconds"):
        call_isolated(abs, 0)
