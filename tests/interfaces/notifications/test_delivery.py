"""Alarms, as a real mail server and a webhook receive them."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from caselock.errors import CaselockError
from caselock.interfaces.notifications import service
from caselock.schemas.services import ServiceState
from caselock.storage.faults import clear_fault, record_fault
from caselock.storage.file_lock import hold_lock_if_free
from caselock.storage.service_states import read_service_states, write_service_state
from caselock.tasks.governance import export
from caselock.tasks.monitoring.status import read_status
from caselock.tasks.notifications import delivery, detection
from caselock.tasks.notifications.acknowledgement import acknowledge_alarms, read_acknowledgements
from caselock.tasks.notifications.delivery import deliver_alarms
from tests.lab import OUTCOMES, format_now
from tests.peers.receivers import start_mail_server, start_webhook, wait_until

TOKEN = "s3cret-t0ken"
ROUTES = """
[notifications]
link = "https://caselock.example.org/dashboard"
# heartbeat
[notifications.routes.board]
url = { env = "BOARD_URL" }
kinds = ["harm"]
[notifications.routes.it]
url = { env = "IT_URL" }
kinds = ["integrity", "stalled", "service"]
"""
HARM_SUBJECT = "caselock: harm alarm for malignancy"


def add_rule_outs(lab, prefix="MARKER"):
    case_ids = [f"{prefix}{index}" for index in range(30)]
    lab.ingest_scores(**dict.fromkeys(case_ids, 0.1))
    lab.score()
    return case_ids


def append_settings(lab, text):
    with (lab.root / "caselock.toml").open("a") as file:
        file.write(text)


@pytest.fixture(scope="module")
def _live_once(_locked_once, tmp_path_factory):
    lab = _locked_once.copy(tmp_path_factory.mktemp("live") / "study")
    append_settings(lab, ROUTES)
    lab.set_mode("live")
    add_rule_outs(lab)
    return lab


@pytest.fixture(scope="module")
def _harmed_once(_live_once, tmp_path_factory):
    lab = _live_once.copy(tmp_path_factory.mktemp("harmed") / "study")
    lab.ingest_labels(**{f"MARKER{index}": 1 for index in range(30)})
    return lab


@pytest.fixture
def live(_live_once, tmp_path):
    return _live_once.copy(tmp_path / "study")


@pytest.fixture
def harmed(_harmed_once, tmp_path):
    """A workspace whose rule-out zone was suspended after 30 missed positives."""
    return _harmed_once.copy(tmp_path / "study")


@pytest.fixture(autouse=True)
def mail(monkeypatch):
    with start_mail_server() as server:
        monkeypatch.setenv("BOARD_URL", server.url)
        yield server


@pytest.fixture(autouse=True)
def webhook(monkeypatch):
    with start_webhook() as server:
        monkeypatch.setenv("IT_URL", f"json://{server.address}/{TOKEN}")
        yield server


@pytest.fixture
def advance_clock(monkeypatch):
    """Return a function that moves the sender's clock forward."""
    offsets = []

    class ShiftedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(UTC) + sum(offsets, timedelta())

    monkeypatch.setattr(delivery, "datetime", ShiftedDatetime)
    return lambda **duration: offsets.append(timedelta(**duration))


@contextmanager
def hold_ledger(lab):
    is_held, is_done = threading.Event(), threading.Event()

    def hold_until_done():
        with lab.study.workspace.ledger():
            is_held.set()
            is_done.wait()

    with ThreadPoolExecutor() as pool:
        pool.submit(hold_until_done)
        assert is_held.wait(60)
        try:
            yield
        finally:
            is_done.set()


def test_an_alarm_goes_once_to_its_route_without_patient_data(harmed, mail, webhook):
    harmed.edit("[study]", '[study]\ndata_note = "Simulated data."')
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(deliver_alarms, [harmed.study] * 3))
    assert sorted(report.sent_count for report in reports) == [0, 0, 1]
    [message] = mail.messages
    body = message.get_body(["plain"]).get_content()
    assert message["Subject"].startswith(HARM_SUBJECT)
    assert message["To"] == "board@example.org"
    for expected in ("suspended", "Simulated data.", "https://caselock.example.org/dashboard"):
        assert expected in body
    assert "marker" not in (body + message["Subject"]).lower()
    assert webhook.posts == []


def test_reminders_continue_until_the_acknowledgement(harmed, mail, cli, advance_clock):
    for minutes, expected_count in [(0, 1), (59, 1), (2, 2), (30, 2), (31, 3)]:
        advance_clock(minutes=minutes)
        deliver_alarms(harmed.study, detect=minutes == 0)
        assert len(mail.messages) == expected_count
    assert len(mail.list_subjects("reminder of harm alarm")) == 2

    result = cli("-w", harmed.root, "acknowledge", "--by", "clinical lead", "--note", "Seen.", "--json")
    assert [(row["endpoint"], row["acknowledged_by"]) for row in result["acknowledged"]] == [
        ("malignancy", "clinical lead")
    ]
    [record] = acknowledge_alarms(harmed.study, "safety board")
    assert (record.acknowledged_by, record.note) == ("clinical lead", "Seen.")
    advance_clock(days=1)
    deliver_alarms(harmed.study)
    assert len(mail.messages) == 3
    events = export.list_audit_events(harmed.study).filter(action="acknowledge harm alarm of malignancy")
    assert events["actor"].to_list() == ["clinical lead"]
    assert read_status(harmed.study)[0].endpoints[0].suspended_zones == ("rule_out",)


def test_a_second_suspension_is_a_new_alarm_even_if_no_check_saw_the_resumption(harmed, mail):
    deliver_alarms(harmed.study)
    acknowledge_alarms(harmed.study, "clinical lead")
    assert list(read_acknowledgements(harmed.study.workspace)) == [("malignancy", "rule_out")]
    harmed.record_change("resume", "rule_out", "malignancy")
    with pytest.raises(CaselockError, match="No harm alarm is active"):
        acknowledge_alarms(harmed.study, "clinical lead")
    harmed.ingest_labels(**dict.fromkeys(add_rule_outs(harmed, "second"), 1))
    assert read_acknowledgements(harmed.study.workspace) == {}
    deliver_alarms(harmed.study)
    assert len(mail.list_subjects(HARM_SUBJECT)) == 2


def test_a_failed_delivery_is_shown_reported_and_retried(harmed, mail, webhook, cli, advance_clock):
    mail.is_refusing = True
    assert "route board has failed" in cli("-w", harmed.root, "notify", "send", exit_code=1)
    assert "route board has failed" in cli("-w", harmed.root, "status")
    assert deliver_alarms(harmed.study).failures["board"].attempt_count == 1
    advance_clock(seconds=61)
    assert deliver_alarms(harmed.study, detect=False).failures["board"].attempt_count == 2
    assert "route board has failed" in webhook.posts[0]["message"]

    mail.is_refusing = False
    advance_clock(minutes=5)
    assert cli("-w", harmed.root, "notify", "send", "--json") == {"sent": 1, "problems": []}
    assert len(mail.list_subjects(HARM_SUBJECT)) == 1
    assert [state.problem for state in read_service_states(harmed.study.workspace)] == [None]


def test_a_further_problem_of_a_service_is_sent_once(live, webhook, advance_clock):
    notifier, versions = service.Notifier(live.study), []
    refused, outage = "The receiver has refused {} results.", "Results are not being delivered."
    for problem, expected_count in [
        (refused.format(2), 1),
        (refused.format("1,003"), 1),
        (f"{outage} {refused.format(4)}", 2),
        (refused.format(4), 2),
        (outage, 2),
    ]:
        state = ServiceState(
            name="hl7-out", title="HL7 results", summary="", problem=problem, updated_at=datetime.now(UTC)
        )
        write_service_state(live.study.workspace, state)
        versions.append(notifier._read_version())
        advance_clock(seconds=61)
        deliver_alarms(live.study)
        assert len(webhook.posts) == expected_count
    assert versions[0] == versions[1] != versions[2]
    assert outage in webhook.posts[1]["message"]
    assert webhook.posts[1]["title"] == webhook.posts[0]["title"]


def test_a_locked_ledger_stops_neither_alarms_nor_reminders_nor_acknowledgement(
    harmed, mail, webhook, monkeypatch, advance_clock
):
    deliver_alarms(harmed.study)
    monkeypatch.setattr(detection, "LEDGER_WAIT_S", 0.1)
    with hold_ledger(harmed):
        with hold_lock_if_free(harmed.study.workspace.outbox_commit_file):
            record_fault(harmed.study.workspace, "outbox")
            deliver_alarms(harmed.study)
            clear_fault(harmed.study.workspace, "outbox")
        assert webhook.posts == []  # a writer at work is no alarm
        record_fault(harmed.study.workspace, "ledger-lock")
        advance_clock(hours=1)
        deliver_alarms(harmed.study)
        assert [post["type"] for post in webhook.posts] == ["failure"]
        assert len(mail.list_subjects("reminder")) == 1
        acknowledge_alarms(harmed.study, "clinical lead")
    advance_clock(hours=1)
    deliver_alarms(harmed.study)
    assert len(mail.messages) == 2
    assert export.list_audit_events(harmed.study)["actor"][-1] == "clinical lead"


def test_a_damaged_ledger_is_reported_once(live, webhook):
    (live.root / "ledger.duckdb").write_bytes(b"truncated")
    for _ in range(2):
        deliver_alarms(live.study)
    assert [post["title"].split(" (")[0] for post in webhook.posts] == ["caselock: integrity alarm"]


def test_an_unusable_database_does_not_stop_an_alarm(harmed, mail):
    (harmed.root / "databases").mkdir(exist_ok=True)
    (harmed.root / "databases" / "notifications.sqlite").write_bytes(b"not a database" * 100)
    reports = [deliver_alarms(harmed.study) for _ in range(2)]
    assert len(mail.list_subjects(HARM_SUBJECT)) == 1
    assert "notifications.sqlite is unusable" in reports[1].list_problems()[0]


def test_a_command_delivers_the_alarm_that_it_raises(live, mail, cli):
    rows = (f"MARKER{index},malignancy,1,{format_now()}" for index in range(30))
    cli("-w", live.root, "ingest", "outcomes", live.write_file(OUTCOMES, *rows), "--json")
    assert len(mail.list_subjects(HARM_SUBJECT)) == 1


def test_a_flow_step_that_fails_still_delivers(live, webhook, monkeypatch):
    from caselock.flows import steps

    monkeypatch.setattr(steps, "emit_fault_alarms", lambda *_: None)  # it needs a Prefect server
    (live.root / "ledger.duckdb").write_bytes(b"truncated")
    with pytest.raises(steps.StepFailedError):
        steps.verify_ledger.fn(str(live.root))
    assert "integrity alarm" in webhook.posts[0]["title"]


def test_the_service_delivers_another_writers_alarm_and_sends_the_heartbeat(live, mail, webhook, monkeypatch):
    monkeypatch.setattr(service, "_PAUSE_FACTOR", 0)
    live.edit("# heartbeat", 'heartbeat_url = { secret_file = "heartbeat.txt" }')
    (live.root / "heartbeat.txt").write_text(f"http://{webhook.address}/ping\n")
    with service.run_notifications(live.study):
        wait_until(lambda: webhook.gets)
        assert (webhook.gets[0], mail.messages) == ("/ping", [])
        live.ingest_labels(**{f"MARKER{index}": 1 for index in range(30)})
        wait_until(lambda: mail.list_subjects(HARM_SUBJECT))
        live.edit("[study]", "[study")
        state_file = live.root / "state" / "service-notifications.json"
        wait_until(lambda: "caselock.toml is invalid" in state_file.read_text())
    assert len(mail.messages) == 1


def test_the_heartbeat_is_withheld_while_a_harm_alarm_reaches_nobody(harmed, mail, webhook, monkeypatch):
    harmed.edit("# heartbeat", 'heartbeat_url = { env = "HEARTBEAT_URL" }')
    monkeypatch.setenv("HEARTBEAT_URL", f"http://{webhook.address}/ping")
    mail.is_refusing = True
    service.Notifier(harmed.study).poll()
    assert webhook.gets == []
    assert "heartbeat is withheld" in read_service_states(harmed.study.workspace)[0].problem


def test_a_flow_run_does_not_clear_the_failed_heartbeat_of_the_service(live, webhook, monkeypatch):
    live.edit("# heartbeat", 'heartbeat_url = { env = "HEARTBEAT_URL" }')
    monkeypatch.setenv("HEARTBEAT_URL", f"http://{webhook.address}/{TOKEN}")
    webhook.status = 404
    service.Notifier(live.study).poll()
    delivery.notify_if_configured(live.study)
    [state] = read_service_states(live.study.workspace)
    assert state.problem.startswith("The heartbeat failed: the server answered with HTTP status 404.")


@pytest.mark.parametrize(
    ("url", "expected_cause"),
    [
        ("json://{address}/" + TOKEN + "?optional=yes", "the server answered with HTTP status 403"),
        (f"unknown://{TOKEN}", "its secret is not one valid Apprise URL"),
        ("", "the environment variable IT_URL is missing or empty"),
    ],
)
def test_the_test_command_names_the_cause_and_never_the_url(
    live, mail, webhook, cli, monkeypatch, caplog, url, expected_cause
):
    caplog.set_level(logging.INFO)
    webhook.status = 403
    monkeypatch.setenv("IT_URL", url.format(address=webhook.address))
    assert cli("-w", live.root, "notify", "test", "--json", exit_code=1)["deliveries"] == [
        {"route": "board", "ok": True, "cause": None},
        {"route": "it", "ok": False, "cause": expected_cause},
    ]
    assert len(mail.list_subjects("test message")) == 1
    assert TOKEN not in caplog.text
    assert not [p for p in live.root.rglob("*") if p.is_file() and TOKEN.encode() in p.read_bytes()]

    webhook.status = 200
    monkeypatch.setenv("IT_URL", f"json://{webhook.address}/{TOKEN}")
    cli("-w", live.root, "notify", "test", "it")
    assert [state.problem for state in read_service_states(live.study.workspace)] == [None]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('{ env = "IT_URL" }', f'"json://127.0.0.1/{TOKEN}"', "must hold no secret"),
        ('["harm"]', '["harms"]', 'did you mean "harm"'),
        ('["harm"]', '["drift"]', "no route receives harm alarms"),
    ],
)
def test_unsafe_settings_are_refused(live, old, new, expected):
    live.edit(old, new)
    with pytest.raises(CaselockError, match=expected) as raised:
        _ = live.study
    assert TOKEN not in str(raised.value)
