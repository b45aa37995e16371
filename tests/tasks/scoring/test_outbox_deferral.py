import logging

import pytest

from caselock.storage import faults
from caselock.storage.controls import add_change
from caselock.tasks.ingestion.inbox import ingest_inbox
from caselock.tasks.scoring import outbox_deferral
from caselock.tasks.scoring.outbox_deferral import defer_outbox_refresh
from caselock.tasks.scoring.released_lists import read_released_lists
from caselock.tasks.scoring.worklist import refresh_outbox
from tests.lab import CASES, format_now


@pytest.fixture(scope="module")
def _decided_once(_live_once, tmp_path_factory):
    lab = _live_once.copy(tmp_path_factory.mktemp("decided") / "study")
    ingest_today(lab, out=0.1)
    lab.score()
    return lab


@pytest.fixture
def live(_decided_once, tmp_path):
    return _decided_once.copy(tmp_path / "study")


def ingest_today(lab, **scores):
    lab.ingest_cases(*(f"{case},p-{case},{format_now()},{score}" for case, score in scores.items()))


def read_lists(lab):
    return dict(read_released_lists(lab.study.workspace).select("case_id", "list").iter_rows())


def list_alarms(lab):
    return [alarm.subject for alarm in faults.read_fault_alarms(lab.study.workspace)]


def test_the_files_of_an_inbox_cost_one_refresh(live, caplog):
    live.edit("[intake]\n", "[intake]\nsettle_seconds = 0\n")
    for name in "abc":
        (live.root / "inbox" / f"{name}.csv").write_text(f"{CASES}\n{name},p-{name},{format_now()},0.5\n")
    caplog.set_level(logging.DEBUG, "caselock")
    assert ingest_inbox(live.study).accepted == 3
    assert caplog.messages.count("refresh outbox started") == 1
    assert read_lists(live) == {"out": "ruled_out"} | dict.fromkeys("abc", "not_scored")


def test_scoring_serves_the_deferred_request_and_no_alarm_stands_meanwhile(live, caplog):
    caplog.set_level(logging.DEBUG, "caselock")
    with defer_outbox_refresh(live.study.workspace):
        ingest_today(live, a=0.5)
        assert (read_lists(live), list_alarms(live)) == ({"out": "ruled_out"}, [])
        live.score()
        assert read_lists(live) == {"out": "ruled_out", "a": "review"}
        faults.record_fault(live.study.workspace, "outbox")
        assert list_alarms(live) == ["outbox"]
    assert caplog.messages.count("refresh outbox started") == 1


def test_a_commit_that_recalls_a_case_is_not_deferred(live):
    with defer_outbox_refresh(live.study.workspace):
        ingest_today(live, a=0.5)
        live.ingest_labels(out=0)
        assert read_lists(live) == {"a": "not_scored"}


def ingest_and_raise(lab, error_type):
    with defer_outbox_refresh(lab.study.workspace):
        ingest_today(lab, a=0.1)
        raise error_type


def test_a_failing_block_still_lists_its_cases(live):
    with pytest.raises(ZeroDivisionError):
        ingest_and_raise(live, ZeroDivisionError)
    assert (read_lists(live)["a"], list_alarms(live)) == ("not_scored", [])


def test_an_interrupted_block_raises_the_alarm(live):
    with pytest.raises(SystemExit):
        ingest_and_raise(live, SystemExit)
    assert (read_lists(live), list_alarms(live)) == ({"out": "ruled_out"}, ["outbox"])


def test_a_long_backlog_is_listed_as_it_is_ingested(live, monkeypatch):
    with defer_outbox_refresh(live.study.workspace):
        ingest_today(live, a=0.5)
        monkeypatch.setattr(outbox_deferral, "MAX_DEFERRAL_S", 0)
        ingest_today(live, b=0.5)
        assert read_lists(live).keys() == {"out", "a", "b"}


def test_a_commit_raises_the_alarm_only_if_its_writer_leaves_the_outbox_outdated(live):
    with live.study.workspace.ledger() as ledger:
        add_change(ledger, "mode", "suspended", "safety board", "as agreed")
        assert faults.has_fault(live.study.workspace, "outbox")
        assert list_alarms(live) == []
    assert list_alarms(live) == ["outbox"]

    with live.study.workspace.ledger() as ledger:
        add_change(ledger, "mode", "live", "safety board", "as agreed")
        assert list_alarms(live) == ["outbox"]
        refresh_outbox(live.study, ledger)
        assert list_alarms(live) == []
