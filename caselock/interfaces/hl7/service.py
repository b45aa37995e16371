"""The HL7 service: the listener, the worker and the sender, each in background threads."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta

from filelock import FileLock, Timeout

from caselock.intake.expectations import import_expectations
from caselock.interfaces.hl7.listener import Listener
from caselock.interfaces.hl7.mllp import create_tls_context
from caselock.interfaces.hl7.sender import Sender
from caselock.interfaces.hl7.worker import Job, Worker
from caselock.reports.formats import format_count
from caselock.schemas.services import ServiceState
from caselock.storage import hl7_queue, hl7_spool
from caselock.storage.service_states import clear_service_state, write_service_state
from caselock.tasks.hl7.corrections import SENDER_NAME, SENDER_TITLE, publish_unconfigured_state
from caselock.tasks.hl7.mapping import MessageMapper
from caselock.tasks.hl7.readers import get_hl7_settings
from caselock.tasks.study import Study

LISTENER_NAME = "hl7-in"
OUTAGE_ALARM_S = 60.0
"""How long deliveries may fail before an alarm."""
_SENDER_POLL_S = 0.05
_STATE_INTERVAL_S = 1.0
_STATE_LIFETIME = timedelta(minutes=2)
_SHUTDOWN_TIMEOUT_S = 20.0
_FLUSH_S = 5.0
"""How long a stopping service goes on delivering."""
_LEDGER_WAIT_S = 2.0
# After each system call, an acknowledgement waits this long for a busy thread. Python's default is 5 ms.
_SWITCH_INTERVAL_S = 0.0005


class CurrentSettings:
    """The last valid settings of a study. `problem` says if caselock.toml has since become invalid."""

    def __init__(self, study: Study) -> None:
        self.problem: str | None = None
        self._lock = threading.Lock()
        self._version = _read_settings_version(study)
        self._mapper = MessageMapper(Study.open(study.workspace.root), _LEDGER_WAIT_S)

    def get_mapper(self) -> MessageMapper:
        """Return the mapper, after reading caselock.toml again if it has changed."""
        with self._lock:
            if (version := _read_settings_version(self._mapper.study)) != self._version:
                self._version = version
                try:
                    study = Study.open(self._mapper.study.workspace.root)
                    self._mapper, self.problem = MessageMapper(study, _LEDGER_WAIT_S), None
                except Exception:  # messages must still be stored
                    self.problem = "caselock.toml is invalid. `caselock hl7 messages` gives the cause."
            return self._mapper

    def load_missing_locks(self) -> None:
        """Read the locks' inputs, if the ledger was locked when the mapper was created."""
        if not (mapper := self.get_mapper()).has_locks:
            complete = MessageMapper(mapper.study, max_wait_s=0)
            with self._lock:
                self._mapper = complete if self._mapper is mapper else self._mapper


def _read_settings_version(study: Study) -> tuple[int, int] | None:
    with suppress(OSError):
        status = study.workspace.settings_file.stat()
        return status.st_mtime_ns, status.st_size
    return None


@contextmanager
def run_hl7(study: Study, port: int | None = None, host: str | None = None) -> Iterator[Listener | None]:
    """Listen if a port is set, and send results if a destination is set, until the block ends.

    Args:
        study: The study.
        port: The listener's port, instead of that in [hl7]. 0 selects a free one.
        host: The address to bind, instead of that in [hl7].

    Yields:
        The listener, or None if no port is set.

    Raises:
        CaselockError: The mapping is invalid, the address cannot be bound, or the TLS files cannot be used.
    """
    settings, workspace = get_hl7_settings(study), study.workspace
    port, destination = settings.port if port is None else port, settings.destination
    if port is None:
        clear_service_state(workspace, LISTENER_NAME)
    if destination is None:
        publish_unconfigured_state(workspace)
    if port is None and destination is None:
        yield None
        return
    current, listener = CurrentSettings(study), None
    with ExitStack() as stack:  # the listener stops first, so that what it has acknowledged is still decided
        if destination:
            if destination.tls:
                create_tls_context(destination.tls, workspace.root, is_server=False)
            stack.enter_context(_run_thread("hl7-sender", lambda stopped: _send_results(current, stopped)))
        if port is not None:
            import_expectations()  # it takes seconds, which the first message must not wait for
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_SWITCH_INTERVAL_S)
            worker = Worker(workspace)
            listener = Listener(current.get_mapper, host or settings.host, port, worker.applying.request_run)
            report = _ListenerReport(current, listener, worker)
            stack.callback(report.publish_state, is_running=False)
            stack.enter_context(_run_thread("hl7-state", report.publish_until))
            stack.enter_context(_run_thread("hl7-scoring", worker.scoring.run_until))
            stack.enter_context(_run_thread("hl7-applying", worker.apply_until))
            stack.enter_context(_run_thread("hl7-listener", listener.accept_connections))
        yield listener


@contextmanager
def _run_thread(name: str, run_until: Callable[[threading.Event], None]) -> Iterator[None]:
    stopped = threading.Event()
    thread = threading.Thread(target=run_until, args=[stopped], name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(_SHUTDOWN_TIMEOUT_S)


class _Publisher:
    """Writes a service's state when it changes, and before the last one expires."""

    def __init__(self, current: CurrentSettings, name: str, title: str) -> None:
        self._workspace, self._name, self._title = current.get_mapper().study.workspace, name, title
        self._content: object = None
        self._next_renewal = 0.0

    def write_state(
        self, summary: str, problems: list[str | None], counts: dict[str, int], expires: bool = True
    ) -> None:
        problem, now = " ".join(filter(None, problems)) or None, datetime.now(UTC)
        if (summary, problem, counts) != self._content or time.monotonic() >= self._next_renewal:
            self._content = (summary, problem, counts)
            self._next_renewal = time.monotonic() + _STATE_LIFETIME.total_seconds() / 4
            state = ServiceState(
                name=self._name,
                title=self._title,
                summary=summary,
                problem=problem,
                counts=counts,
                updated_at=now,
                expires_at=now + _STATE_LIFETIME if expires else None,
            )
            write_service_state(self._workspace, state)


class _ListenerReport:
    def __init__(self, current: CurrentSettings, listener: Listener, worker: Worker) -> None:
        self._current, self._listener, self._worker = current, listener, worker
        self._publisher = _Publisher(current, LISTENER_NAME, "HL7 listener")

    def publish_until(self, stopped: threading.Event) -> None:
        job = Job(self._current.get_mapper().study.workspace, "Reporting", self.publish_state)
        job.run_once()
        while not stopped.wait(_STATE_INTERVAL_S):
            job.run_once()

    def publish_state(self, is_running: bool = True) -> None:
        self._current.load_missing_locks()
        mapper, listener, worker = self._current.get_mapper(), self._listener, self._worker
        with hl7_spool.open_spool(mapper.study.workspace) as spool:
            counts = hl7_spool.count_messages(spool) | listener.counts
        activity = f"Listening on {listener.host} port {listener.port}" if is_running else "Stopped"
        summary = (
            f"{activity}: {format_count(counts['received'], 'message')} received, "
            f"{counts['rejected']:,} rejected, {counts['unmapped']:,} unmapped and "
            f"{counts['pending']:,} pending."
        )
        failure = listener.storage_failure
        problems = [
            self._current.problem,
            failure and f"Messages cannot be stored ({failure}). Check the free disk space.",
            worker.applying.problem,
            worker.scoring.problem,
        ]
        # A listener that the settings do not ask for may be stopped without an alarm.
        expires = is_running or mapper.settings.port is not None or counts["pending"] > 0
        self._publisher.write_state(summary, problems, counts, expires)


def _send_results(current: CurrentSettings, stopped: threading.Event) -> None:
    workspace = current.get_mapper().study.workspace
    workspace.state.mkdir(mode=0o700, exist_ok=True)
    publisher, lock = (
        _Publisher(current, SENDER_NAME, SENDER_TITLE),
        FileLock(workspace.state / "hl7-sender.lock", mode=0o600),
    )

    def send_until_stopped() -> None:
        # `serve` and `listen` may both be running, and two senders would reorder the results.
        with suppress(Timeout), lock.acquire(timeout=0), hl7_queue.open_queue(workspace) as queue:
            sender, next_report = Sender(workspace, queue), 0.0
            with closing(sender):
                while not stopped.is_set():
                    mapper = current.get_mapper()
                    if not (destination := mapper.settings.destination):
                        publish_unconfigured_state(workspace)
                        return
                    is_delivered = sender.send_next_result(mapper.study, destination)
                    if time.monotonic() >= next_report:
                        next_report = time.monotonic() + _STATE_INTERVAL_S
                        _publish_sender_state(publisher, sender, hl7_queue.count_results(queue))
                    stopped.wait(0 if is_delivered else _SENDER_POLL_S)
                mapper, deadline = current.get_mapper(), time.monotonic() + _FLUSH_S
                while (destination := mapper.settings.destination) and time.monotonic() < deadline:
                    if not sender.send_next_result(mapper.study, destination):
                        break
                _publish_sender_state(publisher, sender, hl7_queue.count_results(queue))

    job = Job(workspace, "Sending results", send_until_stopped)
    while not stopped.is_set():
        if not job.run_once():
            publisher.write_state("No result is being sent.", [job.problem], {})
        stopped.wait(_STATE_INTERVAL_S)


def _publish_sender_state(publisher: _Publisher, sender: Sender, counts: dict[str, int]) -> None:
    summary = f"{format_count(counts['delivered'], 'result')} delivered, and {counts['queued']:,} queued."
    problems: list[str | None] = []
    if sender.failure and counts["queued"]:
        summary += f" The last attempt failed: {sender.failure}."
        if time.monotonic() - sender.failing_since >= OUTAGE_ALARM_S:
            problems.append(
                f"Results and corrections are not being delivered: {sender.failure}. Check the receiver."
            )
    if counts["refused"]:
        problems.append(
            f"The receiver has refused {format_count(counts['refused'], 'result')}. "
            "See `caselock hl7 results`."
        )
    if counts["erased"]:
        problems.append(
            f"An erasure has prevented the correction of {format_count(counts['erased'], 'rule-out')}. "
            "Withdraw the erased patient's rule-outs at the receiver, and then use `caselock hl7 skip` on "
            "each number in `caselock hl7 results --state erased`."
        )
    publisher.write_state(summary, problems, counts)
