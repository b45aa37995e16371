"""When the watcher of `serve` considers a file complete."""

import os
import sys
from types import SimpleNamespace

import pytest

from caselock.tasks.ingestion import watcher as watcher_module
from caselock.tasks.ingestion.inbox import ingest_inbox
from caselock.tasks.ingestion.watcher import InboxWatcher
from tests.lab import CASES

SETTLE_S = 5


@pytest.fixture
def clock(monkeypatch):
    """A clock that only `sleep` advances."""
    state = SimpleNamespace(now=0.0)
    state.monotonic = lambda: state.now
    state.sleep = lambda seconds: setattr(state, "now", state.now + seconds)
    monkeypatch.setattr(watcher_module, "time", state)
    return state


def scan_after(watcher, clock, seconds):
    clock.sleep(seconds)
    watcher.scan_inbox()
    return watcher.has_new_files.is_set()


def write_backdated_file(path, *lines):
    """As `cp -p` or a sender with a slow clock does."""
    path.write_text("\n".join([*lines, ""]))
    os.utime(path, (1e9, 1e9))


def test_a_file_is_new_once_it_has_been_unchanged_for_the_settle_time(tmp_path, clock):
    watcher = InboxWatcher(tmp_path, SETTLE_S)
    write_backdated_file(tmp_path / "cases.csv.part", CASES)
    write_backdated_file(tmp_path / "cases.csv", CASES)
    assert [scan_after(watcher, clock, seconds) for seconds in (0, 4)] == [False, False]
    write_backdated_file(tmp_path / "cases.csv", CASES, "a,p,2026-05-01,0.1")
    assert [scan_after(watcher, clock, seconds) for seconds in (0, 4, 1)] == [False, False, True]
    assert list(watcher.take_settled_files(SETTLE_S)) == [tmp_path / "cases.csv"]

    assert not scan_after(watcher, clock, 60)  # a file that a run has left starts no further run
    watcher.retry_files()
    assert scan_after(watcher, clock, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_open_file_is_new_when_it_is_closed(tmp_path, clock):
    watcher = InboxWatcher(tmp_path, SETTLE_S)
    with (tmp_path / "cases.csv").open("w"):
        assert [scan_after(watcher, clock, seconds) for seconds in (0, 60)] == [False, False]
        watcher.take_settled_files(SETTLE_S)
    assert scan_after(watcher, clock, 0)


def test_a_watched_run_leaves_an_unsettled_file_and_a_tick_waits_for_it(lab, clock):
    inbox = lab.study.workspace.inbox
    watcher = InboxWatcher(inbox, SETTLE_S)
    write_backdated_file(inbox / "complete.csv", CASES, "a,p,2026-05-01,0.1")
    scan_after(watcher, clock, 0)
    write_backdated_file(inbox / "copying.csv", CASES, "b,q,2026-05-01,0.1")
    assert scan_after(watcher, clock, SETTLE_S)

    watcher.claim_new_files()
    summary = ingest_inbox(lab.study, watcher.take_settled_files(SETTLE_S))
    assert (summary.files, summary.still_being_written, clock.now) == (1, 1, SETTLE_S)
    assert list(watcher.take_settled_files(SETTLE_S)) == [inbox / "copying.csv"]
    assert clock.now == 2 * SETTLE_S
