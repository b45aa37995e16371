"""The `ingest` command as a real process, with this process as the worker of `serve`."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time

import pytest

from caselock.api.study import Study
from caselock.cli import ingest_channel, ingest_worker
from tests.lab import CASES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs an abstract socket")

TOKEN = secrets.token_hex()


@pytest.fixture
def listener(lab):
    (lab.root / ingest_channel.TOKEN_FILE).write_text(TOKEN)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(ingest_channel.derive_address(TOKEN))
        server.listen()
        server.settimeout(60)
        yield server


def start_client(lab, *arguments):
    script = "from caselock.cli import ingest_channel, main; ingest_channel._GREETING_TIMEOUT_S = 60; main()"
    environment = {"LOGNAME": "analyst", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.Popen(
        [sys.executable, "-c", script, "-w", lab.root.name, "ingest", *arguments],
        cwd=lab.root.parent,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def serve_client(listener, client):
    with client:
        with listener.accept()[0] as connection:
            ingest_worker.serve_connection(connection, TOKEN, ingest_channel.identify_installation())
        stdout, stderr = client.communicate()
    return client.returncode, stdout, stderr


def list_ingestion_actors(lab):
    return lab.execute_sql("SELECT actor FROM audit WHERE action = 'ingest cases'")


def test_the_worker_gives_the_output_status_and_user_of_the_command(lab, listener, cli, tmp_path, caplog):
    file = lab.write_file(CASES, "a,pé,2026-05-01,0.1", "b,q,2026-05-01,é")
    reference = lab.copy(tmp_path / "reference")
    expected = cli("-w", reference.root, "ingest", "cases", file)
    caplog.clear()
    assert serve_client(listener, start_client(lab, "cases", file.name)) == (0, expected, "")
    assert "ingest cases started" in caplog.messages
    assert list_ingestion_actors(lab) == [("analyst",)]
    assert os.environ.get("LOGNAME") != "analyst"

    expected = cli("-w", reference.root, "ingest", "outcomes", file, exit_code=1)
    assert serve_client(listener, start_client(lab, "outcomes", file.name)) == (1, "", expected)


def test_a_file_is_stored_once_if_the_worker_dies_after_its_commit(lab, listener, monkeypatch):
    def send_all_but_result(connection, **fields):
        if "exit_status" not in fields:
            ingest_channel.send_message(connection, **fields)

    monkeypatch.setattr(ingest_worker, "send_message", send_all_but_result)
    file = lab.write_file(CASES, "a,p,2026-05-01,0.1", "b,q,2026-05-01,7")
    exit_status, stdout, stderr = serve_client(listener, start_client(lab, "cases", file, "--json"))
    assert (exit_status, json.loads(stdout)["repeated"]) == (0, 2)
    assert "this command repeats it" in stderr
    assert len(list_ingestion_actors(lab)) == lab.quarantine().height == 1


def test_an_interrupted_client_aborts_the_ingestion(lab, listener, monkeypatch):
    client, steps = start_client(lab, "cases", lab.write_file(CASES, "a,p,2026-05-01,0.1")), []

    def interrupt_client(*_, **__):
        steps.append("started")
        client.kill()
        for _ in range(600):
            time.sleep(0.1)
        steps.append("finished")

    monkeypatch.setattr(Study, "ingest_cases", interrupt_client)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(BrokenPipeError):
        serve_client(listener, client)
    signal.signal(signal.SIGINT, previous_handler)
    assert steps == ["started"]


def test_neither_end_sends_anything_to_another_user(lab, listener, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert ingest_channel.forward_command(lab.root, lab.write_file(CASES), []) is None
    with listener.accept()[0] as connection:
        assert connection.recv(1) == b""
    worker_end, client_end = socket.socketpair()
    with client_end:
        with worker_end:
            ingest_worker.serve_connection(worker_end, TOKEN, [])
        assert client_end.recv(1) == b""


def test_a_busy_worker_gets_no_request(lab, listener, monkeypatch):
    monkeypatch.setattr(ingest_channel, "_GREETING_TIMEOUT_S", 0.01)
    assert ingest_channel.forward_command(lab.root, lab.write_file(CASES), []) is None
    with listener.accept()[0] as connection:
        assert connection.recv(1) == b""


@pytest.mark.parametrize("mismatch", ["file", "token"])
def test_the_worker_refuses_another_file_or_token(lab, mismatch):
    worker_end, client_end = socket.socketpair()
    with client_end:
        files = (
            {str(lab.write_file(CASES)): ingest_channel.identify_file(lab.root)} if mismatch == "file" else {}
        )
        token = "outdated" if mismatch == "token" else TOKEN
        ingest_channel.send_message(client_end, token=token, directory=str(lab.root), files=files)
        with worker_end:
            ingest_worker.serve_connection(worker_end, TOKEN, [])
        assert list(ingest_channel.read_messages(client_end)) == [{"installation": []}]
