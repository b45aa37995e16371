"""`serve` as a process, and a client of its real Prefect server."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime

import httpx

from caselock.runtime.log_handlers import LOG_FILE

POLL_INTERVAL_S = 0.2


def wait_until(condition, timeout_s=150):
    """The timeout is counted in polls, so a pause of the machine does not use it up."""
    for _ in range(int(timeout_s / POLL_INTERVAL_S)):
        if result := condition():
            return result
        time.sleep(POLL_INTERVAL_S)
    raise TimeoutError(f"The condition did not hold within {timeout_s} s.")


class Server:
    def __init__(self, process, address, password):
        self.process, self.address, self.password = process, address, password
        self.http = httpx.Client(base_url=f"{address}/api", auth=tuple(password.split(":")), timeout=300)

    def post(self, path, **body):
        return self._send_request("POST", path, body)

    def _send_request(self, method, path, body=None):
        """The server answers 503 while its database is busy, and Prefect's own client asks again too."""

        def try_request():
            response = self.http.request(method, path, json=body)
            return response.status_code != httpx.codes.SERVICE_UNAVAILABLE and response

        response = wait_until(try_request).raise_for_status()
        return response.content and response.json()

    def get_deployment(self, flow, name="local"):
        return self._send_request("GET", f"/deployments/name/caselock-{flow}/{name}")

    def start_run(self, flow, name="local", **body):
        return self.post(f"/deployments/{self.get_deployment(flow, name)['id']}/create_flow_run", **body)[
            "id"
        ]

    def get_state(self, run):
        return self.http.get(f"/flow_runs/{run}").json().get("state_type")

    def list_runs(self, state):
        return [run["id"] for run in self.post("/flow_runs/filter") if run["state_type"] == state]

    def list_due_runs(self, states=("SCHEDULED",)):
        is_due = {"before_": datetime.now(UTC).isoformat()}
        run_filter = {"state": {"type": {"any_": states}}, "expected_start_time": is_due}
        return [run["id"] for run in self.post("/flow_runs/filter", flow_runs=run_filter)]

    def is_idle(self):
        """Ask in one request, because a run could change its state between two."""
        return not self.list_due_runs(("SCHEDULED", "PENDING", "RUNNING"))

    def list_watched_runs(self, state):
        runs = self.post("/flow_runs/filter", flow_runs={"tags": {"all_": ["inbox"]}})
        return [run["id"] for run in runs if run["state_type"] == state]

    def list_alarm_subjects(self, kind):
        page = self.post("/events/filter", filter={"event": {"prefix": [f"caselock.alarm.{kind}"]}})
        return [event["payload"]["subject"] for event in page["events"]]

    def wait_for_run(self, run):
        return wait_until(
            lambda: {self.get_state(run)} & {"COMPLETED", "FAILED", "CRASHED", "CANCELLED"}
        ).pop()

    def is_healthy(self):
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False


@contextmanager
def start_process(*command, environment):
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def start_serve(lab, **environment):
    command = (sys.executable, "-m", "caselock", "-w", lab.root, "serve", "--port", "0", "--web-port", "0")
    environment["CASELOCK_LOCK_TIMEOUT_S"] = "600"  # the tests hold the inbox in order to pause a run
    with start_process(*command, environment=environment) as process:
        address = next(
            match[0] for line in process.stdout if (match := re.search(r"http://127.0.0.1:\d+", line))
        )
        password = (
            environment.get("PREFECT_API_AUTH_STRING") or (lab.root / "prefect/password").read_text().strip()
        )
        yield Server(process, address, password)


def write_inbox_file(lab, name, *lines):
    (lab.root / "inbox" / name).write_text("\n".join(lines) + "\n")


def read_log(lab):
    return (lab.root / LOG_FILE).read_text() if (lab.root / LOG_FILE).exists() else ""


def list_child_ids(lab, log_name):
    return list(map(int, re.findall(rf"{log_name} started: process=(\d+)", read_log(lab))))
