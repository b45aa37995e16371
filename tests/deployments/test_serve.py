"""`serve`, as a process, against its real Prefect server."""

import os
import re
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import httpx
import psutil
import pytest

from tests.deployments.service import (
    list_child_ids,
    read_log,
    start_process,
    start_serve,
    wait_until,
    write_inbox_file,
)
from tests.lab import CASES, OUTCOMES

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends signals")

DISTANT_CRON = f"0 {(datetime.now(UTC).hour + 12) % 24} * * *"
FREQUENT_CRON = "* * * * * */3"
WEB_DISABLED = "[web]\nenabled = false\n"
# Loaded by every Python process that the test starts, Prefect's own included.
RECORD_HOSTS_SCRIPT = """
import os, sys

def note(event, arguments):
    host = None
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host:
        with open(os.environ["HOSTS_SEEN"], "a") as seen:
            print(os.fsdecode(host), file=seen)

sys.addaudithook(note)
"""


def test_the_service(locked, tmp_path, copy_prefect_database):
    """One test, since each start of a server costs more than all that is asked of it."""
    guest = locked.copy(tmp_path / "guest")
    copy_prefect_database(locked)
    locked.edit("*/15 * * * *", DISTANT_CRON)
    locked.edit("[intake]", "[intake]\nsettle_seconds = 1")
    locked.edit("[intake]", "[backup]\ndirectory = '..'\nschedule = ''\nallow_unencrypted = true\n[intake]")
    killed_run, missed_ticks = kill_service_during_run(locked)

    (tmp_path / "sitecustomize.py").write_text(RECORD_HOSTS_SCRIPT)
    python_path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    with start_serve(locked, PYTHONPATH=python_path, HOSTS_SEEN=str(tmp_path / "hosts")) as server:
        assert server.get_state(killed_run) == "CRASHED"
        assert {server.get_state(run) for run in missed_ticks} <= {None, "CANCELLED"}
        wait_until(lambda: server.list_runs("COMPLETED"))
        assert locked.read_zones() == {"a": "rule_out"}
        check_http_endpoints(server)
        check_ingest_command_uses_the_worker(locked)
        check_settled_files_start_a_run(locked, server)
        check_changed_schedule_and_dropped_tick(locked, server)
        check_killed_worker_is_replaced(locked, server)
        assert run_command(locked, "run").returncode == 0
        check_guest_uses_the_server_itself_and_through_a_work_pool(guest, server, tmp_path / "home")
        check_other_deployments(locked, server, tmp_path)
        assert "already being served" in run_command(locked, "serve").stderr
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(60) == 0
        assert not server.is_healthy()
    assert not psutil.pid_exists(list_child_ids(locked, "triage worker")[-1])

    stored = b"".join(path.read_bytes() for path in (locked.root / "prefect").iterdir() if path.is_file())
    assert b"validate inbox" in stored
    assert not re.search(rb"(?i)(?<!bio)marker|0\.123456", stored)

    log = read_log(locked)
    [service_pid] = re.findall(r"\[(\d+)\] service finished", log)
    assert int(service_pid) == server.process.pid
    assert service_pid not in re.findall(r"\[(\d+)\] score finished", log)
    assert "zone suspended: endpoint=malignancy zone=rule_out" in log
    assert "report audit finished" in log
    assert not re.search(r"(?i)marker|0\.123456", log)
    assert set((tmp_path / "hosts").read_text().split()) == {"127.0.0.1"}


def run_command(lab, *arguments, environment=None):
    command = [sys.executable, "-m", "caselock", "-w", lab.root, *arguments]
    return subprocess.run(command, env=os.environ | (environment or {}), capture_output=True, text=True)


def disable_web(lab):
    lab.edit("[intake]", WEB_DISABLED + "[intake]")


def kill_service_during_run(lab):
    """Return the run that was in progress, and the ticks, which are made overdue by a day."""
    disable_web(lab)
    write_inbox_file(lab, "cases.csv", CASES, "a,p,2026-05-01,0.1")
    # Holding the inbox keeps the first run in its first task.
    with lab.study.workspace.lock_inbox(), start_serve(lab) as server:
        [killed_run] = wait_until(lambda: server.list_runs("RUNNING"))
        wait_until(lambda: server.list_runs("SCHEDULED"))
        children = psutil.Process(server.process.pid).children()
        os.killpg(server.process.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, children)))
        assert not server.is_healthy()
    lab.edit(WEB_DISABLED, "")
    missed_ticks = backdate_ticks(lab, timedelta(days=1), "expected_start_time", "next_scheduled_start_time")
    assert missed_ticks
    return killed_run, missed_ticks


def backdate_ticks(lab, age, *columns):
    assignments = ", ".join(f"{column} = ?1" for column in columns)
    return lab.execute_prefect_sql(
        f"UPDATE flow_run SET {assignments} WHERE id = (SELECT id FROM flow_run WHERE auto_scheduled "
        "AND state_type = 'SCHEDULED' ORDER BY expected_start_time LIMIT 1) RETURNING id",
        f"{datetime.now(UTC) - age:%Y-%m-%d %H:%M:%S.%f}",
    )


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def check_http_endpoints(server):
    web_line = next(line for line in server.process.stdout if "Web application" in line)
    assert httpx.get(f"{web_line.split()[-1].rstrip('/')}/health", timeout=120).status_code == 200
    assert httpx.post(f"{server.address}/api/flows/filter").status_code == 401
    foreign = server.http.get("/health", headers={"Origin": "http://localhost:1"})
    assert "access-control-allow-origin" not in foreign.headers
    assert "<html" in httpx.get(server.address, follow_redirects=True).text
    assert "prefect" in server.http.get("/collections/views/aggregate-worker-metadata").json()


def check_ingest_command_uses_the_worker(lab):
    if sys.platform == "linux":
        file = lab.write_file(CASES, "b,q,2026-05-01,0.1")
        marker = f"[{list_child_ids(lab, 'ingest worker')[-1]}] ingest cases finished"
        wait_until(lambda: marker in run_command(lab, "ingest", "cases", file, "-v").stderr)


def check_settled_files_start_a_run(lab, server):
    rows = [f"MARKER{n},MARKERp{n},2026-05-01,0.123456,MARKERsite" for n in range(60)]
    write_inbox_file(lab, "MARKER-cases.csv", CASES + ",site", *rows, "MARKERbad,MARKER,MARKER,MARKER,MARKER")
    wait_until(lambda: server.list_watched_runs("COMPLETED"))
    labels = (f"MARKER{n},malignancy,1,2026-05-02" for n in range(9))
    write_inbox_file(lab, "MARKER-labels.csv", OUTCOMES, *labels)
    write_inbox_file(lab, "MARKER-junk.csv", "MARKER,MARKER")
    assert wait_until(lambda: server.list_alarm_subjects("harm")) == ["rule_out"]
    assert set(lab.read_zones().values()) == {"rule_out"}
    assert {"inbox", "validation", "zones", "safety"} <= {a["key"] for a in server.post("/artifacts/filter")}
    wait_until(lambda: not list((lab.root / "inbox").iterdir()) and server.is_idle())


def check_changed_schedule_and_dropped_tick(lab, server):
    def list_crons():
        return [entry["schedule"]["cron"] for entry in server.get_deployment("triage")["schedules"]]

    completed_count = len(server.list_runs("COMPLETED"))
    earlier_count = server.list_alarm_subjects("stalled").count("dropped-ticks")
    with lab.study.workspace.lock_inbox():  # the first tick waits, so the next is dropped
        lab.edit(DISTANT_CRON, FREQUENT_CRON)
        [tick] = wait_until(lambda: server.list_runs("RUNNING"))
        assert list_crons() == [FREQUENT_CRON]
        backdate_ticks(lab, timedelta(seconds=20), "next_scheduled_start_time")
        wait_until(lambda: server.list_alarm_subjects("stalled").count("dropped-ticks") > earlier_count)
        assert server.list_runs("RUNNING") == [tick]
        wait_until(lambda: len(server.list_due_runs()) > 1)
        lab.edit(FREQUENT_CRON, DISTANT_CRON)
        wait_until(lambda: list_crons() == [DISTANT_CRON])
    assert server.wait_for_run(tick) == "COMPLETED"
    wait_until(server.is_idle)
    # One run does the work of all the ticks that became due meanwhile.
    assert len(server.list_runs("COMPLETED")) - completed_count <= 2


def check_killed_worker_is_replaced(lab, server):
    worker_ids = list_child_ids(lab, "triage worker")
    with lab.study.workspace.lock_inbox():
        write_inbox_file(lab, "late.csv", CASES, "late,r,2026-05-01,0.9")
        [killed_run] = wait_until(lambda: server.list_runs("RUNNING"))
        os.kill(worker_ids[-1], signal.SIGKILL)
    wait_until(lambda: "triage-worker" in server.list_alarm_subjects("service"))
    wait_until(lambda: server.get_state(killed_run) == "CRASHED" and not list((lab.root / "inbox").iterdir()))
    wait_until(server.is_idle)
    assert lab.read_zones()["late"] == "rule_in"
    assert len(list_child_ids(lab, "triage worker")) == len(worker_ids) + 1

    with lab.study.workspace.lock_inbox():
        cancelled_run = server.start_run("triage")
        wait_until(lambda: server.get_state(cancelled_run) == "RUNNING")
        server.post(f"/flow_runs/{cancelled_run}/set_state", state={"type": "CANCELLING"})
        assert server.wait_for_run(cancelled_run) == "CANCELLED"


def check_other_deployments(lab, server, backup_directory):
    runs = [server.start_run("audit", parameters={"start": start}) for start in ("2026-01-01", "never")]
    reads = [
        f"r{reader},MARKER{case},{condition},{case % 2},{(case + ((reader + case) % odds == 0)) % 2}"
        for reader in range(4)
        for case in range(30)
        for condition, odds in (("unaided", 4), ("aided", 7))
    ]
    file = lab.root / "reads.csv"
    file.write_text("\n".join(["reader_id,case_id,condition,truth,decision", *reads]))
    runs.append(server.start_run("reader-study", parameters={"file": str(file), "analysis": {"margin": 0.1}}))
    runs.append(server.start_run("backup"))
    assert [*map(server.wait_for_run, runs)] == ["COMPLETED", "FAILED", "COMPLETED", "COMPLETED"]
    assert len(list(lab.root.glob("reports/audit-from-20260101*.html"))) == 1
    assert (lab.root / "reports" / "readers-study.html").exists()
    assert len(list(backup_directory.glob("study-*.zip"))) == 1

    lab.execute_sql("UPDATE decisions SET zone = 'review' WHERE key = 1")
    assert server.wait_for_run(server.start_run("monitoring")) == "FAILED"
    assert set(wait_until(lambda: server.list_alarm_subjects("integrity"))) == {"damaged-ledger"}
    assert "fails verification" in (lab.root / "reports" / "monitoring.html").read_text()


def check_guest_uses_the_server_itself_and_through_a_work_pool(guest, server, home):
    disable_web(guest)
    guest.edit("*/15 * * * *", "")
    guest.edit("[intake]", "[intake]\nsettle_seconds = 0")
    write_inbox_file(guest, "cases.csv", CASES, "a,p,2026-05-01,0.9")
    client = {
        "PREFECT_API_URL": f"{server.address}/api",
        "PREFECT_API_AUTH_STRING": server.password,
        "PREFECT_HOME": str(home),
        "DO_NOT_TRACK": "1",
    }
    slug = guest.study.workspace.slug
    with start_serve(guest, **client) as served:
        assert served.address == server.address
        assert server.wait_for_run(server.start_run("monitoring", slug)) == "COMPLETED"
        served.process.terminate()
        assert served.process.wait(60) == 0
    assert (guest.root / "inbox" / "cases.csv").exists()  # scoring is on demand, so the inbox is not watched
    assert server.get_deployment("triage", slug)["paused"]

    assert "no work pool" in run_command(guest, "deploy", "--pool", "gpu", environment=client).stderr
    worker = (sys.executable, "-m", "prefect", "worker", "start", "--pool", "gpu", "--type", "process")
    with start_process(*worker, environment=client | {"PREFECT_WORKER_QUERY_SECONDS": "1"}):
        wait_until(lambda: server.http.get("/work_pools/gpu").is_success)
        assert run_command(guest, "deploy", "--pool", "gpu", environment=client).returncode == 0
        assert server.wait_for_run(server.start_run("triage", slug)) == "COMPLETED"
    assert guest.read_zones() == {"a": "rule_in"}
    assert not (guest.root / "prefect" / "prefect.db").exists()


def test_the_systemd_unit_quotes_its_path(cli, tmp_path):
    cli("init", tmp_path / '50% "$x"')
    assert '50%% \\"$$x\\"" "serve"' in cli("-w", tmp_path / '50% "$x"', "systemd")
