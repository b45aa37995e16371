"""Supervision of a small child, with short timeouts."""

import os
import signal
import sys

import psutil
import pytest

from caselock.deployments import heartbeat, supervisor
from caselock.runtime.log_handlers import log_to_workspace
from caselock.storage.service_states import read_service_alarms
from caselock.storage.workspace import Workspace
from tests.deployments.service import list_child_ids, read_log, wait_until
from tests.lab import Lab

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sends signals and reads /proc")

# The first process has the fault that its argument names, and its successor is healthy.
CHILD_SCRIPT = """
import sys, time
from pathlib import Path
from caselock.deployments import heartbeat

heartbeat._INTERVAL_S, heartbeat._MAX_GROWTH_BYTES = 0.1, 2**24
root = Path(sys.argv[1])
fault = None if (root / "started").exists() else sys.argv[2]
with heartbeat.run_as_child(root, "child") as beat:
    beat.finish_startup()
    (root / "started").touch()
    leak = b"x" * 2**25 if fault == "leak" else b""
    if fault == "error":
        raise ValueError("MARKER")
    while not beat.is_recycling_due():
        beat.expect_progress(0.2)
        time.sleep(600 if fault == "deadlock" else 0.05)
sys.exit(heartbeat.RECYCLE_STATUS)
"""


@pytest.mark.parametrize(
    ("fault", "problem"),
    [("error", "unexpectedly"), ("deadlock", "responding"), ("stop", "responding"), ("leak", None)],
)
def test_a_faulty_child_is_replaced(tmp_path, monkeypatch, fault, problem):
    (tmp_path / "child.py").write_text(CHILD_SCRIPT)
    python_path = os.pathsep.join(map(os.path.abspath, [tmp_path, *sys.path]))
    service = supervisor.ChildService(
        "child", "Child", "child", "Running.", "child", [fault], environment={"PYTHONPATH": python_path}
    )
    lab, workspace = Lab(tmp_path), Workspace(tmp_path)
    with log_to_workspace(tmp_path), supervisor.supervise_child(workspace, service):
        wait_until((tmp_path / "started").exists)
        if problem == "responding":
            monkeypatch.setattr(supervisor, "_HEARTBEAT_TIMEOUT_S", 1)
        if fault == "stop":
            os.kill(list_child_ids(lab, "child")[0], signal.SIGSTOP)
        wait_until(lambda: len(list_child_ids(lab, "child")) > 1)
        alarms = read_service_alarms(workspace)
        assert [problem in alarm.message for alarm in alarms] == [True] * bool(problem)
        monkeypatch.undo()
        monkeypatch.setattr(supervisor, "_STABLE_AFTER_S", 0.2)
        wait_until(lambda: not read_service_alarms(workspace))
    assert not any(map(psutil.pid_exists, list_child_ids(lab, "child")))
    assert "MARKER" not in read_log(lab)


def test_the_processor_time_includes_that_of_running_children():
    before_s = heartbeat._measure_cpu_s() - sum(os.times()[:2])
    with psutil.Popen([sys.executable, "-c", "while True: pass"]) as child:
        try:
            wait_until(lambda: sum(child.cpu_times()[:2]) >= 0.1)
            assert heartbeat._measure_cpu_s() - sum(os.times()[:2]) - before_s >= 0.08
        finally:
            child.kill()
