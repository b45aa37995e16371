"""Faults of a live study under default settings. Each must fail safe, and say so."""

import csv
import errno
import json
import os
import shutil
import sys
import threading
import time
import zipfile
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import duckdb
import openpyxl
import pytest
from click.testing import CliRunner

from caselock.cli import caselock
from caselock.errors import CaselockError, IntegrityError, LockTimeoutError
from caselock.storage import audit, clock, outbox
from caselock.storage import ledger as ledger_module
from caselock.storage.file_lock import TIMEOUT_VARIABLE
from caselock.tasks.governance import control, export, release
from caselock.tasks.governance.backup import create_backup, restore_backup
from caselock.tasks.ingestion.outcomes import ingest_outcomes
from caselock.tasks.monitoring import snapshot
from caselock.tasks.monitoring.status import read_status
from caselock.tasks.scoring import worklist
from tests.forked import build_command_script, run_forked
from tests.lab import OUTCOMES, Lab, format_now

YEAR = timedelta(days=365)
LOW_SCORE_CASES = {f"low{index}" for index in range(12)}


class Killed(BaseException):
    """Stands for SIGKILL: no `except Exception` handles it."""


def kill_process(*_):
    raise Killed


def ingest_scores(lab, **scores):
    lab.ingest_cases(*(f"{case},p-{case},{format_now()},{score}" for case, score in scores.items()))


def read_case_ids(lab, name):
    path = lab.root / "outbox" / name
    rows = csv.DictReader(path.read_text().splitlines()) if path.exists() else []
    return {row["case_id"] for row in rows}


def get_alarm_kinds(lab):
    return {alarm.kind for alarm in read_status(lab.study)[0].alarms}


def assert_all_cases_recalled(lab):
    assert read_case_ids(lab, "ruled-out.csv") == set()
    assert read_case_ids(lab, "worklist.csv") >= {*LOW_SCORE_CASES, "middle"}


@pytest.fixture(scope="module")
def _live_once(_locked_once, tmp_path_factory):
    lab = _locked_once.copy(tmp_path_factory.mktemp("live") / "study")
    lab.set_mode("live")
    for name in ("ledger.duckdb", "ledger.head"):
        shutil.copy(lab.root / name, lab.root / f"older-{name}")
    ingest_scores(lab, **dict.fromkeys(sorted(LOW_SCORE_CASES), 0.1), middle=0.5, diagnosed=0.1)
    lab.score()
    lab.ingest_labels(diagnosed=1)
    assert read_case_ids(lab, "ruled-out.csv")
    return lab


@pytest.fixture
def live(_live_once, tmp_path):
    return _live_once.copy(tmp_path / "study")


def put_back_older(lab, *names):
    for name in names:
        shutil.copy(lab.root / f"older-{name}", lab.root / name)


DAMAGE = {
    "older ledger": lambda lab: put_back_older(lab, "ledger.duckdb"),
    "older ledger and head": lambda lab: put_back_older(lab, "ledger.duckdb", "ledger.head"),
    "edited zone": lambda lab: lab.execute_sql("UPDATE decisions SET zone = 'rule_out', audited = false"),
    "deleted outcome": lambda lab: lab.execute_sql("DELETE FROM outcomes WHERE case_id = 'diagnosed'"),
    "deleted change": lambda lab: lab.execute_sql("DELETE FROM changes"),
    "dropped table": lambda lab: lab.execute_sql("DROP TABLE withdrawals"),
    "missing head": lambda lab: (lab.root / "ledger.head").unlink(),
    "empty head": lambda lab: (lab.root / "ledger.head").write_text(""),
    "truncated ledger": lambda lab: os.truncate(lab.root / "ledger.duckdb", 300_000),
    "empty ledger": lambda lab: os.truncate(lab.root / "ledger.duckdb", 0),
    "missing ledger and head": lambda lab: [path.unlink() for path in lab.root.glob("ledger.*")],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_ledger_releases_nothing_until_it_is_put_back(live, cli, damage):
    released = read_case_ids(live, "ruled-out.csv")
    intact = {name: (live.root / name).read_bytes() for name in ("ledger.duckdb", "ledger.head")}
    DAMAGE[damage](live)

    assert "nothing is released" in cli("-w", live.root, "score", exit_code=3)
    assert_all_cases_recalled(live)
    workbook = openpyxl.load_workbook(live.root / "outbox" / "worklist.xlsx")
    assert {cell.value for cell in workbook.active["B"]} >= released
    status = cli("-w", live.root, "status", "--json", exit_code=3)
    assert (status["mode"], status["alarms"][0]["kind"]) == ("live", "integrity")

    for name, content in intact.items():
        (live.root / name).write_bytes(content)
    live.score()
    assert read_case_ids(live, "ruled-out.csv") == released
    assert not get_alarm_kinds(live) & {"integrity", "stalled"}


def test_an_edit_with_a_restored_modification_time_is_detected(live):
    status = (live.root / "ledger.duckdb").stat()
    live.execute_sql("UPDATE decisions SET audited = NOT audited WHERE key = 1")
    os.utime(live.root / "ledger.duckdb", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(IntegrityError):
        live.score()


def test_ordinary_commands_do_not_verify_all_rows(live, monkeypatch):
    monkeypatch.setattr(audit, "verify_rows", kill_process)
    ingest_scores(live, new=0.5)
    read_status(live.study)
    assert [live.score().decided, live.score().decided] == [1, 0]


def test_a_kill_between_the_commit_and_the_head_is_no_failure(live, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ledger_module.Ledger, "write_head", kill_process)
        with pytest.raises(Killed):
            ingest_scores(live, new=0.5)
    assert live.score().decided == 1
    assert live.verify().ok


def test_recovery_accepts_lost_events_but_no_edit(live, cli):
    edited = live.copy(live.root.parent / "edited")
    DAMAGE["edited zone"](edited)
    cli("-w", edited.root, "recover", "--by", "IT", "--reason", "disk", exit_code=3)

    DAMAGE["older ledger"](live)
    assert cli("-w", live.root, "recover", "--by", "IT", "--reason", "disk", "--json")["ok"]
    assert read_status(live.study)[0].mode == "suspended"
    assert "low0" in (live.root / "reports" / "worklist-before-recovery.csv").read_text()


@contextmanager
def hold_lock(context_manager):
    """Hold a lock in an idle thread."""
    acquired, released = threading.Event(), threading.Event()

    def hold_until_released():
        with context_manager:
            acquired.set()
            released.wait()

    thread = threading.Thread(target=hold_until_released)
    thread.start()
    assert acquired.wait(30)
    try:
        yield
    finally:
        released.set()
        thread.join()


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "0.05")


def test_a_wait_for_the_ledger_times_out_and_names_the_holder(live, short_timeout):
    with hold_lock(live.study.workspace.ledger()):
        [alarm] = read_status(live.study)[0].alarms
        assert (alarm.kind, f"process {os.getpid()} " in alarm.message) == ("stalled", True)
        with pytest.raises(LockTimeoutError, match=f"process {os.getpid()} .* for \\d+ s"):
            live.score()
        assert_all_cases_recalled(live)
    assert "stalled" in get_alarm_kinds(live)
    live.score()
    assert read_case_ids(live, "ruled-out.csv")
    assert "stalled" not in get_alarm_kinds(live)


def test_waits_for_the_inbox_and_for_another_program_time_out(live, short_timeout):
    workspace = live.study.workspace
    with hold_lock(workspace.lock_inbox()), pytest.raises(LockTimeoutError, match="the inbox"):
        create_backup(live.study, live.root.parent / "backup.zip")
    with duckdb.connect(workspace.ledger_file), pytest.raises(LockTimeoutError, match="another program"):
        live.score()


def test_a_busy_holder_is_waited_for_beyond_the_idle_timeout(live, monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "1")
    acquired = threading.Event()

    def hold_while_busy():
        with live.study.workspace.ledger():
            acquired.set()
            deadline = time.monotonic() + 1.5
            while time.monotonic() < deadline:
                pass

    threading.Thread(target=hold_while_busy).start()
    assert acquired.wait(30)
    assert live.score().decided == 0


def test_readers_share_the_ledger(live, short_timeout):
    with hold_lock(live.study.workspace.ledger(read_only=True)):
        assert read_status(live.study)[1] is not None
        with pytest.raises(LockTimeoutError):
            live.score()


def test_a_suspension_passes_a_holder_which_then_records_it(live, short_timeout):
    with live.study.workspace.ledger() as ledger:
        live.set_mode("suspended")
        assert_all_cases_recalled(live)
        assert read_status(live.study)[0].mode == "suspended"
        worklist.refresh_outbox(live.study, ledger)
        assert_all_cases_recalled(live)
    assert live.execute_sql("SELECT value, reason FROM changes ORDER BY key")[-1] == (
        "suspended",
        "as agreed",
    )


def test_a_holder_cannot_publish_a_list_computed_before_a_suspension(live, monkeypatch):
    to_csv = worklist.to_csv

    def suspend_meanwhile(*arguments):
        monkeypatch.setattr(worklist, "to_csv", to_csv)
        release.request_suspension(live.study.workspace, release.build_suspension_request("board", "harm"))
        monkeypatch.setattr(worklist, "record_pending_suspension", kill_process)
        return to_csv(*arguments)

    monkeypatch.setattr(worklist, "to_csv", suspend_meanwhile)
    with pytest.raises(Killed):
        live.score()
    assert_all_cases_recalled(live)


@pytest.mark.parametrize("broken_file", ["ledger.duckdb", "caselock.toml"])
def test_a_suspension_passes_a_broken_workspace(live, cli, broken_file):
    intact = (live.root / broken_file).read_bytes()
    (live.root / broken_file).write_text("[")
    cli("-w", live.root, "mode", "suspended", "--by", "board", "--reason", "harm")
    assert_all_cases_recalled(live)
    (live.root / broken_file).write_bytes(intact)
    assert live.monitor().mode == "suspended"


def test_a_suspension_recalls_a_backlog_case(live):
    live.ingest_scores(**{f"backlog{index}": 0.1 for index in range(12)})
    live.score()
    live.set_mode("suspended")
    assert_all_cases_recalled(live)
    assert {f"backlog{index}" for index in range(12)} <= read_case_ids(live, "worklist.csv")


RECALLING_STEPS = {
    "suspension": lambda lab, _: lab.set_mode("suspended"),
    "withdrawal": lambda lab, case: control.withdraw_patient(lab.study, f"p-{case}", "nurse", "consent"),
    "amendment": lambda lab, case: lab.ingest_cases(f"{case.upper()},p-{case},2026-05-01,0.9"),
    "quarantine": lambda lab, case: lab.ingest_cases(f"{case},p-{case},2026-05-01,bad"),
    "unmatched outcome": lambda lab, case: lab.ingest_labels(
        "2026-05-01", **{case.replace("low", "low-"): 1}
    ),
    "outcome": lambda lab, case: lab.ingest_labels(datetime.now(UTC).date().isoformat(), **{case: 1}),
}


@pytest.mark.parametrize("step", RECALLING_STEPS)
def test_a_kill_after_a_commit_leaves_the_case_recalled_and_the_retry_repairs(live, monkeypatch, step):
    case = min(read_case_ids(live, "ruled-out.csv"))
    uninterrupted = live.copy(live.root.parent / "uninterrupted")
    RECALLING_STEPS[step](uninterrupted, case)
    with monkeypatch.context() as patch:
        patch.setattr(ledger_module.Ledger, "write_head", kill_process)
        with pytest.raises(Killed):
            RECALLING_STEPS[step](live, case)
    assert case not in read_case_ids(live, "ruled-out.csv")
    assert read_case_ids(live, "ruled-out.csv") <= read_case_ids(uninterrupted, "ruled-out.csv")
    assert case in read_case_ids(live, "worklist.csv")
    assert "stalled" in get_alarm_kinds(live)

    RECALLING_STEPS[step](live, case)
    for name in ("ruled-out.csv", "worklist.csv"):
        assert read_case_ids(live, name) == read_case_ids(uninterrupted, name)
    assert "stalled" not in get_alarm_kinds(live)


def test_an_outcome_file_that_is_retried_after_a_kill_applies_the_stopping_rule(live, monkeypatch):
    cases = [f"missed{index}" for index in range(400)]
    ingest_scores(live, **dict.fromkeys(cases, 0.1))
    live.score()
    path = live.write_file(OUTCOMES, *(f"{case},malignancy,1,{format_now()}" for case in cases))
    with monkeypatch.context() as patch:
        patch.setattr(ledger_module.Ledger, "write_head", kill_process)
        with pytest.raises(Killed):
            ingest_outcomes(live.study, path)
    assert ingest_outcomes(live.study, path).repeated == len(cases)
    assert read_status(live.study)[0].endpoints[0].suspended_zones == ("rule_out",)
    assert_all_cases_recalled(live)


def test_a_committed_step_succeeds_if_the_outbox_cannot_be_written(live, monkeypatch, caplog):
    def fail_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    released = read_case_ids(live, "ruled-out.csv")
    with monkeypatch.context() as patch:
        patch.setattr(worklist, "write_list", fail_write)
        patch.setattr(outbox, "write_private", fail_write)
        ingest_scores(live, new=0.5)
    assert "No space left" in caplog.text
    assert (read_case_ids(live, "ruled-out.csv"), read_case_ids(live, "recalled.csv")) == (set(), released)
    assert "stalled" in get_alarm_kinds(live)
    assert live.score().decided == 1
    assert (read_case_ids(live, "ruled-out.csv"), read_case_ids(live, "recalled.csv")) == (released, set())


@contextmanager
def shift_clock(offset):
    class ShiftedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + offset

    with pytest.MonkeyPatch.context() as patch:
        for module in (ledger_module, snapshot, sys.modules["caselock.tasks.ingestion.outcomes"]):
            patch.setattr(module, "datetime", ShiftedDatetime)
        yield


@pytest.mark.parametrize("offset", [YEAR, -YEAR], ids=["fast", "slow"])
def test_one_command_under_a_wrong_clock_changes_no_figure(live, offset):
    before = datetime.now(UTC)
    earlier_report = live.monitor(as_of=before)
    ingest_scores(live, during=0.5, known=0.5)
    with shift_clock(offset):
        live.score()
    assert "clock" in get_alarm_kinds(live)
    ingest_scores(live, after=0.5)
    live.score()
    live.ingest_labels(during=0, after=0)
    live.ingest_labels(before.isoformat(), known=0)

    times = export.list_audit_events(live.study)["recorded_at"]
    assert times.is_sorted()
    assert before - timedelta(hours=1) < times.min() < times.max() < datetime.now(UTC)
    counted_as = dict(export.list_cases(live.study).select("case_id", "counted_as").iter_rows())
    assert (counted_as["after"], counted_as["known"]) == ("prospective", "replay")
    assert counted_as["during"] == "prospective" or clock.read_uptime() is None
    assert live.monitor(as_of=before) == earlier_report
    with shift_clock(timedelta(days=5)):
        assert "quiet-feed" in get_alarm_kinds(live)
    assert live.verify().ok

    result = CliRunner().invoke(caselock, f"-w {live.root} confirm-clock --by IT --reason checked --json")
    assert json.loads(result.stdout)["confirmed"]
    assert "clock" not in get_alarm_kinds(live)


@pytest.mark.parametrize("offsets", [(YEAR, timedelta()), (timedelta(), -YEAR)], ids=["fast", "slow"])
def test_an_amended_outcome_stands_whatever_the_clock(live, offsets):
    for offset, label in zip(offsets, (0, 1), strict=True):
        with shift_clock(offset):
            live.ingest_labels((datetime.now(UTC) + max(offset, timedelta())).isoformat(), middle=label)
    assert export.list_cases(live.study).filter(case_id="middle")["label"].item()


@pytest.mark.skipif(clock.read_uptime() is None, reason="needs the time since boot")
def test_cases_that_arrived_under_a_fast_clock_do_not_silence_the_quiet_feed_alarm(live):
    with shift_clock(YEAR):
        ingest_scores(live, during=0.5)
    with shift_clock(timedelta(days=5)):
        assert get_alarm_kinds(live) >= {"clock", "quiet-feed"}


def test_a_suspension_under_a_fast_clock_recalls_every_recent_case(live):
    with shift_clock(YEAR):
        ingest_scores(live, during=0.1)
        live.score()
        live.set_mode("suspended")
    assert_all_cases_recalled(live)


def test_months_without_events_raise_no_clock_alarm(live):
    with shift_clock(timedelta(days=120)):
        ingest_scores(live, later=0.5)
        assert "clock" not in get_alarm_kinds(live)


@pytest.mark.parametrize(
    ("days", "confirmed", "distrusted"),
    [
        ([1, 2, 200, 201], [], []),
        ([1, 2, 367, 3], [], [2]),
        ([1, 2, 367, 367.001, 367.002, 30], [], [2, 3, 4]),  # as format 6 stamped later events
        ([1, 2, 367, 3, 368, 4], [], [2, 4]),
        ([1, 2, 367, 3, 100, 200, 300, 400], [], [2]),  # time passes the wrong reading
        ([400, 500, 600, 700, 335, 701], [], [4]),
        ([1, 100, 101, 50, 102], [], [3]),  # slow, but at first indistinguishable from fast
        ([1, 2, 30, 60, 90, 50], [], [5]),
        ([1, 2, 30, 60, 90, 50, 51], [5], [3, 4]),
    ],
)
def test_which_clock_readings_are_distrusted(days, confirmed, distrusted):
    readings = [clock.Reading(round(day * 86_400e6)) for day in days]
    corrections = clock.build_timeline(readings, confirmed).corrections
    assert sorted(corrections) == distrusted
    times = [corrections[i].estimate_us if i in corrections else r.wall_us for i, r in enumerate(readings)]
    assert times == sorted(set(times))


def test_a_backup_holds_the_files_that_the_settings_name(tmp_path):
    external = tmp_path / "genes.csv"
    external.write_text("old,new\n")
    lab = Lab(tmp_path / "study")
    lab.edit("[intake]", f"[intake]\ngene_map = '{external}'")
    lab.monitor()
    lab.edit(str(external), "maps/genes.csv")
    (lab.root / "maps").mkdir()
    (lab.root / "maps" / "genes.csv").write_text("a,b\n")
    create_backup(lab.study, tmp_path / "backup.zip")
    restore_backup(tmp_path / "backup.zip", tmp_path / "restored")
    contents = {path.read_text() for path in (tmp_path / "restored").rglob("genes.csv")}
    assert contents == {"old,new\n", "a,b\n"}
    assert (tmp_path / "restored" / "maps" / "genes.csv").exists()


def run_until_zipfile_call(method, *arguments):
    setup = f"""
import os, zipfile
original = zipfile.ZipFile.{method}
zipfile.ZipFile.{method} = lambda *arguments: (original(*arguments), os._exit(9))"""
    return run_forked(build_command_script(*arguments, setup=setup))[0][0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
def test_a_killed_backup_or_restore_leaves_no_hidden_file(live, tmp_path):
    (directory := tmp_path / "backups").mkdir()
    archive = directory / "b.zip"
    assert run_until_zipfile_call("writestr", "-w", live.root, "backup", archive) == 9
    assert list(directory.iterdir()) == []

    create_backup(live.study, archive)
    assert zipfile.is_zipfile(archive)
    assert run_until_zipfile_call("extractall", "restore", archive, directory / "copy") == 9
    assert {path.name for path in directory.iterdir()} == {"b.zip", "copy.incomplete-restore"}
    restore_backup(archive, directory / "copy")
    assert {path.name for path in directory.iterdir()} == {"b.zip", "copy"}
    with pytest.raises(CaselockError, match="not empty"):
        restore_backup(archive, directory / "copy")
