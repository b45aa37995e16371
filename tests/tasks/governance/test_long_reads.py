"""Verification, the audit and a backup read a copy of the ledger, and so block no other command."""

import shutil
import zipfile
from types import SimpleNamespace

import duckdb
import pytest

from caselock import Study
from caselock.errors import IntegrityError, LockTimeoutError
from caselock.storage import audit, connection
from caselock.storage.file_lock import TIMEOUT_VARIABLE
from caselock.tasks.governance.audit import build_audit
from caselock.tasks.governance.backup import create_backup, restore_backup
from caselock.tasks.scoring.released_lists import read_released_lists
from tests.lab import format_now

SIGNATURE = {"by": "clinical lead", "reason": "as agreed"}
JOBS = {
    "verify": lambda lab: lab.verify(),
    "audit": lambda lab: build_audit(lab.study).verification,
    "backup": lambda lab: create_backup(lab.study, lab.root.parent / "backup.zip"),
}


@pytest.fixture(scope="module")
def _decided_once(_live_once, tmp_path_factory):
    lab = _live_once.copy(tmp_path_factory.mktemp("long-reads") / "study")
    lab.ingest_cases(f"low,patient-1,{format_now()},0.1")
    lab.score()
    assert list_ruled_out(lab) == ["low"]
    return lab


@pytest.fixture
def live(_decided_once, tmp_path):
    return _decided_once.copy(tmp_path / "study")


def list_ruled_out(lab):
    return read_released_lists(lab.study.workspace).filter(list="ruled_out")["case_id"].to_list()


def run_during_verification(monkeypatch, step):
    """Any wait for a lock that the job holds times out at once."""
    verify_rows = audit.verify_rows

    def verify_after_step(*arguments):
        monkeypatch.setattr(audit, "verify_rows", verify_rows)
        step()
        return verify_rows(*arguments)

    monkeypatch.setenv(TIMEOUT_VARIABLE, "0")
    monkeypatch.setattr(audit, "verify_rows", verify_after_step)


@pytest.mark.parametrize("job", JOBS)
def test_a_suspension_during_a_long_read_is_recorded_at_once(live, monkeypatch, job):
    head, observations = (live.root / "ledger.head").read_text().strip(), []

    def suspend():
        with live.study.workspace.lock_inbox():
            Study.open(live.root).suspend("malignancy", **SIGNATURE)
        recorded = live.execute_sql("SELECT kind FROM changes ORDER BY key")[-1]
        observations.append((recorded, list_ruled_out(live), list(live.root.glob("cache/ledger/*/*"))))

    run_during_verification(monkeypatch, suspend)
    result = JOBS[job](live)
    assert observations == [(("suspend",), [], [])]
    assert (result.ok, result.head) == (True, head)
    if job == "backup":
        assert restore_backup(result.file, live.root.parent / "restored").head == head


def test_an_erasure_waits_for_a_backup(live, monkeypatch):
    def erase():
        with pytest.raises(LockTimeoutError, match="the archive"):
            Study.open(live.root).erase("patient-1", **SIGNATURE)

    run_during_verification(monkeypatch, erase)
    assert JOBS["backup"](live).ok


@pytest.mark.parametrize("job", JOBS)
def test_an_edit_under_a_forged_fingerprint_is_found_and_recalls_every_release(live, job):
    workspace = live.study.workspace
    live.execute_sql("UPDATE decisions SET score = 0.11")
    workspace.fingerprint_file.write_bytes(connection._compute_fingerprint(workspace))
    try:
        [problem, *_] = JOBS[job](live).problems
    except IntegrityError as error:
        problem = str(error)
    assert "decisions: rows of event" in problem
    assert list_ruled_out(live) == []
    assert not (live.root.parent / "backup.zip").exists()
    with pytest.raises(IntegrityError):
        live.score()


def test_without_disk_space_for_a_copy_the_ledger_itself_is_read(live, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert live.verify().ok
    with zipfile.ZipFile(JOBS["backup"](live).file) as archive:
        assert archive.read("ledger.duckdb") == (live.root / "ledger.duckdb").read_bytes()


@pytest.mark.parametrize("sql", ["FROM no_such_table", "SELECT no_such_column FROM cases"])
def test_a_faulty_query_is_not_reported_as_damage(live, sql):
    with pytest.raises(duckdb.Error, match="no_such"), live.study.workspace.ledger() as ledger:
        ledger.query(sql)
    assert list_ruled_out(live) == ["low"]
