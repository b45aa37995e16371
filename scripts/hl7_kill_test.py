"""Kill the HL7 service at random moments, with its receiver down for a time, and check that nothing is lost.

    python scripts/hl7_kill_test.py [MESSAGES] [KILLS]

Linux only. The service runs in forks of this process, so that kills land in the work and not in the imports.
The parent runs no polars or DuckDB query, since their worker threads would not survive a fork.
The receiver is the MLLP server of python-hl7.
"""

import asyncio
import os
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import polars as pl
from hl7.mllp import HL7StreamReader, HL7StreamWriter, start_hl7_server

from caselock.intake.expectations import import_expectations
from caselock.interfaces.hl7.service import run_hl7
from caselock.storage import hl7_queue, hl7_spool
from caselock.tasks.governance import control
from caselock.tasks.governance.verify import verify_workspace
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.outcomes import ingest_outcomes
from caselock.tasks.locking.lock import lock_endpoint
from caselock.tasks.scoring.released_lists import read_released_lists
from caselock.tasks.study import Study

HOST = "127.0.0.1"
TIMEOUT_S = 600
SETTINGS = """
endpoints.malignancy.targets = {{ npv = 0.95, ppv = 0.9 }}
hl7.port = {0}
hl7.destination = {{ host = "127.0.0.1", port = {1}, retry_seconds = 0.1, max_retry_seconds = 1 }}
"""
type Change = tuple[str, str, str, str]
"""A case, and the identifier, value and status of its observation. An order has no observation."""


def generate_changes(message_count: int, generator: random.Random) -> list[Change]:
    """Return orders, scores, corrections and diagnoses of simulated cases, interleaved but in order."""
    timed: list[tuple[float, Change]] = []
    while len(timed) < message_count:
        case, score, start = f"K{len(timed)}", generator.random(), len(timed)
        changes = [(case, "", "", ""), (case, "score", f"{score:.4f}", "F")]
        if generator.random() < 0.3:
            score = (score + 0.5) % 1
            changes.append((case, "score", f"{score:.4f}", "C"))
        if generator.random() < 0.3:
            changes.append((case, "malignancy", "malignant" if score > 0.6 else "benign", "F"))
        delays = sorted(generator.uniform(0, message_count / 5) for _ in changes)
        timed += [(start + delay, change) for delay, change in zip(delays, changes, strict=True)]
    return [change for _, change in sorted(timed[:message_count])]


def build_frame(number: int, change: Change) -> bytes:
    """Return the framed message `number`."""
    case, identifier, value, status = change
    now = datetime.now(UTC).strftime("%Y%m%d%H%M%S%z")
    segments = [
        f"MSH|^~\\&|LIS||||{now}||{'ORU^R01' if identifier else 'ORM^O01'}|{number}|P|2.5.1",
        f"PID|1||P{case}",
        f"OBR|1||{case}|HIST|||{now[:8]}",
        *([f"OBX|1|ST|{identifier}||{value}||||||{status}"] if identifier else []),
    ]
    return b"\x0b" + "\r".join(segments).encode() + b"\r\x1c\r"


def start_child(job: Callable[[], None]) -> int:
    """Run `job` in a fork, and return its process id."""
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        try:
            job()
            sys.stdout.flush()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return child


def run_child(job: Callable[[], None]) -> None:
    """Run `job` in a fork, and require it to succeed."""
    assert os.waitpid(start_child(job), 0)[1] == 0


class Child:
    """A background process that runs `job`, and can be killed and started again."""

    def __init__(self, job: Callable[[], None]) -> None:
        self._job, self._pid = job, 0

    def start(self) -> None:
        """Start it, unless it is running."""
        self._pid = self._pid or start_child(self._job)

    def close(self) -> None:
        """Kill it, if it is running."""
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self._pid = 0


def create_study(directory: Path, ports: tuple[int, int]) -> None:
    """Create a live study in `directory`, which listens on the first of `ports` and sends to the second."""
    study, calibration = Study.create(directory, SETTINGS.format(*ports)), directory / "calibration.csv"
    rows = (f"c{n},c{n},2025-01-01,{n / 200},{int(n > 120)},2025-01-05\n" for n in range(200))
    calibration.write_text("case_id,patient_id,accessioned_at,score,label,reported_at\n" + "".join(rows))
    ingest_cases(study, calibration, "calibration")
    ingest_outcomes(study, calibration)
    lock_endpoint(study, "malignancy", by="kill test")
    control.set_mode(study, "live", "kill test", "to send results", override=True)


def run_service(directory: Path) -> None:
    """Run the HL7 service of the study in `directory` until it is killed."""
    with run_hl7(Study.open(directory)):
        signal.pause()


def run_receiver(port: int, log: Path) -> None:
    """Append the control id, case and decision of each result to `log`, and then acknowledge it."""

    async def serve_connection(reader: HL7StreamReader, writer: HL7StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError), closing(writer):
            while message := await reader.readmessage():
                with log.open("a") as file:
                    file.write(f"{message['MSH.F10']} {message['OBR.F3']} {message['OBX.F5']}\n")
                writer.writemessage(message.create_ack())

    async def serve_forever() -> None:
        await (await start_hl7_server(serve_connection, HOST, port, encoding="utf-8")).serve_forever()

    asyncio.run(serve_forever())


def poll_until_timeout() -> Iterator[None]:
    """Yield every 50 ms, and fail after `TIMEOUT_S` seconds."""
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        yield
        time.sleep(0.05)
    raise TimeoutError


def connect_when_listening(port: int) -> socket.socket:
    """Return a connection to `port`, as soon as it accepts one."""
    for _ in poll_until_timeout():
        with suppress(ConnectionRefusedError):
            return socket.create_connection((HOST, port), TIMEOUT_S)
    raise AssertionError


def is_accepted(connection: socket.socket, number: int) -> bool:
    """Return whether message `number` is acknowledged before the connection ends."""
    reply = b""
    with suppress(ConnectionError):
        while not reply.endswith(b"\x1c\r") and (chunk := connection.recv(4096)):
            reply += chunk
    assert not reply or f"MSA|AA|{number}\r".encode() in reply, reply
    return bool(reply)


def send_changes(changes: list[Change], kill_count: int, port: int, service: Child, receiver: Child) -> int:
    """Send each change until it is acknowledged, killing `service` on the way. Count the repeats."""
    generator, repeat_count = random.Random(1), 0
    kill_numbers = set(generator.sample(range(len(changes)), kill_count))
    connection = connect_when_listening(port)
    for number, change in enumerate(changes):
        receiver.close() if 0.3 <= number / len(changes) < 0.6 else receiver.start()
        connection.sendall(build_frame(number, change))
        if number not in kill_numbers:
            assert is_accepted(connection, number)
            continue
        # The short delay ends during the acknowledgement, and the long one during the work that follows.
        time.sleep(generator.uniform(0, 0.002 if generator.random() < 0.3 else 2))
        service.close()
        with connection:
            must_repeat = not is_accepted(connection, number) or generator.random() < 0.3
        service.start()
        connection = connect_when_listening(port)
        if must_repeat:
            repeat_count += 1
            connection.sendall(build_frame(number, change))
            assert is_accepted(connection, number)
    connection.close()
    return repeat_count


def check_study(directory: Path, log: Path, changes: list[Change]) -> None:
    """Wait until the service is idle, and compare the ledger and the receiver's `log` with `changes`."""
    study = Study.open(directory)
    with hl7_spool.open_spool(study.workspace) as spool, hl7_queue.open_queue(study.workspace) as queue:
        unscored = {change[0] for change in changes} - {change[0] for change in changes if change[1]}
        for _ in poll_until_timeout():
            if hl7_spool.has_pending_messages(spool) or hl7_queue.read_next_result(queue):
                continue
            lists = read_released_lists(study.workspace).filter(~pl.col("case_id").is_in(unscored))
            expected = dict(
                lists.select("case_id", pl.col("list").replace("ruled_out", "rule_out")).iter_rows()
            )
            received = [line.split() for line in log.read_text().splitlines()]
            if expected.items() <= {case: decision for _, case, decision in received}.items():
                break
        results = hl7_queue.read_results(queue, None)
    positions = {result.control_id: result.result_id for result in results}
    order = [positions[control_id] for control_id, _, _ in received]
    assert order == sorted(order)
    assert {result.result_id for result in results if result.state == "delivered"} <= set(order)

    with study.workspace.ledger(read_only=True) as ledger:
        assert (
            ledger.query("SELECT count(*), count(DISTINCT digest) FROM messages").row(0)
            == (len(changes),) * 2
        )
        versions = ledger.query(
            """SELECT case_id, "number:score" FROM cases WHERE case_id LIKE 'K%' ORDER BY case_id, key"""
        )
        outcomes = ledger.query(
            "SELECT case_id, label FROM outcomes WHERE case_id LIKE 'K%' ORDER BY case_id"
        )
        assert ledger.value("SELECT count(*) FROM quarantine") == 0
    by_case = sorted(changes, key=lambda change: change[0])
    assert versions.rows() == [
        (c, float(v) if v else None) for c, name, v, _ in by_case if name != "malignancy"
    ]
    assert outcomes.rows() == [(c, v == "malignant") for c, name, v, _ in by_case if name == "malignancy"]
    assert expected.keys() == {change[0] for change in changes} - unscored - set(outcomes["case_id"])
    assert verify_workspace(study).ok
    print(
        f"{len(changes):,} messages are in the ledger once. The receiver has the decision of all "
        f"{len(expected):,} open cases: {dict(Counter(expected.values()))}. "
        f"It got {len(set(order)):,} results in order, "
        f"{len(order) - len(set(order))} of them twice under the same control id."
    )


def main(message_count: int = 10_000, kill_count: int = 50) -> None:
    """Send `message_count` messages, kill the service `kill_count` times, and check the result."""
    import_expectations()
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        ports = first.getsockname()[1], second.getsockname()[1]
    changes = generate_changes(message_count, random.Random(0))
    with tempfile.TemporaryDirectory() as scratch:
        directory, log = Path(scratch, "study"), Path(scratch, "received.txt")
        log.touch()
        run_child(partial(create_study, directory, ports))
        with (
            closing(Child(partial(run_service, directory))) as service,
            closing(Child(partial(run_receiver, ports[1], log))) as receiver,
        ):
            service.start()
            repeat_count = send_changes(changes, kill_count, ports[0], service, receiver)
            run_child(partial(check_study, directory, log, changes))
    print(f"{kill_count} kills and {repeat_count} re-sent messages lost and duplicated nothing.")


if __name__ == "__main__":
    # Importing polars starts idle housekeeping threads, which the children do not need.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    main(*map(int, sys.argv[1:]))
