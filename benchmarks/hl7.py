"""The HL7 listener's rate of durable acknowledgements, and the time from a score to its sent decision."""

import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import hl7 as python_hl7

from benchmarks.timing import CASELOCK, Row, Run, build_row, require_agreement, run_module, run_process

_HOST = "127.0.0.1"
_MAX_MESSAGES = 5_000
_LATENCY_REPEATS = 5
TIMEOUT_S = 300


def hl7(scratch: Path, rows: int) -> Iterator[Row]:
    """Time `caselock listen` with up to `rows` messages on one connection, and with single scores.

    The baselines are a server that only parses with python-hl7 and appends to a synchronized file, and the
    commands `ingest cases` and `score` on a file of one case.
    """
    workspace, message_count = scratch / "study", min(rows, _MAX_MESSAGES)
    run_module("cohort", "workspace", workspace)
    run_process(
        CASELOCK, "-w", workspace, "mode", "live", "--by", "benchmark", "--reason", "timing", "--override"
    )
    peak_mb: list[float] = []
    with start_listener(workspace, peak_mb) as (port, results):
        idle = [_time_decision(port, results, f"idle-{n}") for n in range(_LATENCY_REPEATS)]
        burst = wait_for_decisions(port, results, [f"burst-{n}" for n in range(message_count)])
        loaded = [_time_decision(port, results, f"loaded-{n}") for n in range(_LATENCY_REPEATS)]
    with _start_server(peak_mb, sys.executable, "-m", "benchmarks.hl7", scratch / "messages.log") as port:
        plain = send_scores(port, [f"burst-{n}" for n in range(message_count)])
    commands = [_time_commands(workspace, f"file-{n}") for n in range(3)]

    row = build_row(
        f"{message_count:,} durable acknowledgements", [replace(burst, peak_mb=peak_mb[0])], [plain]
    )
    yield row | {"messages_per_s": message_count / burst.seconds}
    for name, runs in (
        ("score to sent decision", idle),
        (f"the same with {message_count:,} open cases", loaded),
    ):
        row = build_row(name, [replace(run, peak_mb=peak_mb[0]) for run in runs], commands)
        yield row | {"slowest_s": max(run.seconds for run in runs)}


@contextmanager
def start_listener(workspace: Path, peak_mb: list[float]) -> Iterator[tuple[int, "queue.Queue[str]"]]:
    """Run `caselock listen` with a receiver of its results. Yield its port, and the results' case ids.

    The listener's peak memory is appended to `peak_mb` afterwards.
    """
    results: queue.Queue[str] = queue.Queue()
    with socket.create_server((_HOST, 0)) as receiver:
        threading.Thread(target=_receive_results, args=[receiver, results], daemon=True).start()
        with (workspace / "caselock.toml").open("a") as file:
            file.write(f'\n[hl7.destination]\nhost = "{_HOST}"\nport = {receiver.getsockname()[1]}\n')
        with _start_server(peak_mb, CASELOCK, "-w", workspace, "listen", "--port", 0, "--json") as port:
            yield port, results


def wait_for_decisions(port: int, results: "queue.Queue[str]", case_ids: list[str]) -> Run:
    """Send a score for each of `case_ids`, and wait for all `results`. Return the sending's own run."""
    sending = send_scores(port, case_ids)
    require_agreement(sorted(results.get(timeout=TIMEOUT_S) for _ in case_ids), sorted(case_ids))
    return sending


def format_score_message(case_id: str) -> str:
    """Return an ORU message that accessions `case_id` now, with a score that rules it out."""
    now = datetime.now(UTC).strftime("%Y%m%d%H%M%S%z")
    return (
        f"MSH|^~\\&|LIS|LAB|caselock||{now}||ORU^R01|{case_id}|P|2.5.1\rPID|1||P-{case_id}^^^HOSP^MR\r"
        f"OBR|1||{case_id}|HIST|||{now}\rOBX|1|NM|score||0.01||||||F\r"
    )


@contextmanager
def _start_server(peak_mb: list[float], *command: object) -> Iterator[int]:
    """Yield the port that `command` prints as JSON, and afterwards append its peak memory to `peak_mb`."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        try:
            document = ""
            while not document.rstrip().endswith("}") and (line := process.stdout.readline()):
                document += line
            yield json.loads(document)["port"]
        finally:
            os.kill(process.pid, signal.SIGTERM)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            peak_mb.append(usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10))


def _iterate_frames(connection: socket.socket) -> Iterator[bytes]:
    buffer = b""
    while chunk := connection.recv(1 << 16):
        *frames, buffer = (buffer + chunk).split(b"\x1c\r")
        yield from (frame[1:] for frame in frames)


def _send_frame(connection: socket.socket, text: str) -> None:
    connection.sendall(b"\x0b" + text.encode() + b"\x1c\r")


def send_scores(port: int, case_ids: list[str]) -> Run:
    """Send a score for each of `case_ids`, each after the previous one's acknowledgement."""
    with socket.create_connection((_HOST, port), TIMEOUT_S) as connection:
        replies, start = _iterate_frames(connection), time.perf_counter()
        for case_id in case_ids:
            _send_frame(connection, format_score_message(case_id))
            require_agreement(next(replies).split(b"\r")[1].decode(), f"MSA|AA|{case_id}")
        return Run(time.perf_counter() - start, 0)


def _time_decision(port: int, results: "queue.Queue[str]", case_id: str) -> Run:
    time.sleep(1)  # so that the work of the previous case has ended
    start = time.perf_counter()
    wait_for_decisions(port, results, [case_id])
    return Run(time.perf_counter() - start, 0)


def _time_commands(workspace: Path, case_id: str) -> Run:
    path = workspace.with_name(f"{case_id}.csv")
    path.write_text(f"case_id,patient_id,accessioned_at,score\n{case_id},P-{case_id},2026-01-01,0.01\n")
    ingestion = run_process(CASELOCK, "-w", workspace, "ingest", "cases", path)
    scoring = run_process(CASELOCK, "-w", workspace, "score", "--json")
    require_agreement(scoring.json["endpoints"][0]["decided"], 1)
    return Run(ingestion.seconds + scoring.seconds, ingestion.peak_mb)


def _receive_results(server: socket.socket, results: "queue.Queue[str]") -> None:
    with suppress(OSError), server.accept()[0] as connection:
        for message in map(python_hl7.parse, _iterate_frames(connection)):
            results.put(message["OBR.F3"])
            _send_frame(connection, str(message.create_ack()))


def _serve_baseline(log: Path) -> None:
    with socket.create_server((_HOST, 0)) as server, log.open("ab", buffering=0) as file:
        print(json.dumps({"port": server.getsockname()[1]}), flush=True)
        with server.accept()[0] as connection:
            for frame in _iterate_frames(connection):
                acknowledgement = python_hl7.parse(frame).create_ack()
                file.write(frame)
                os.fsync(file.fileno())
                _send_frame(connection, str(acknowledgement))


if __name__ == "__main__":
    _serve_baseline(Path(sys.argv[1]))
