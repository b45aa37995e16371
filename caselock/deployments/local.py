"""Running flows from the command line: once, or on their schedules."""

import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress

from caselock.deployments.server import get_configured_url, start_local_server, use_configured_server
from caselock.deployments.supervisor import ChildService, supervise_child
from caselock.errors import CaselockError
from caselock.flows.redaction import StepFailedError
from caselock.runtime.log_handlers import log_to_workspace
from caselock.runtime.step_logging import log_step
from caselock.schemas.records import RunSummary
from caselock.tasks.study import Study

_DEFAULT_PORT = 4200

type ReadyCallback = Callable[[str, bool, str | None], None]


def run_once(study: Study) -> RunSummary:
    """Run the triage flow for `study` on the configured Prefect server, or else on a local one."""
    with use_configured_server() if get_configured_url() else _start_study_server(study, None):
        return run_triage(study)


def run_triage(study: Study) -> RunSummary:
    """Run the triage flow on the current server. A failed step raises its original message and exit code."""
    from caselock.flows.study import triage

    try:
        return triage(str(study.workspace.root))
    except StepFailedError as failure:
        error = CaselockError(failure.read_message())
        error.exit_code = failure.exit_code
        raise error from None


def serve_deployments(
    study: Study,
    port: int | None,
    on_ready: ReadyCallback,
    web_port: int | None = None,
    workers: Sequence[ChildService] = (),
) -> None:
    """Run the schedules, the web application, the configured services and the watchdog until interrupted.

    Args:
        study: The study.
        port: The UI's port. Default: 4200 if it is free, or else any free port.
        on_ready: Called with the Prefect server's address, whether that is the workspace's local server,
            and the web application's address, which is None if it is disabled.
        web_port: The web application's port. Default: that of the settings.
        workers: Further child processes to supervise.
    """
    with log_to_workspace(study.workspace.root):
        _run_service(study, port, on_ready, web_port, workers)


@log_step("service")
def _run_service(
    study: Study,
    port: int | None,
    on_ready: ReadyCallback,
    web_port: int | None,
    workers: Sequence[ChildService],
) -> None:
    from caselock.deployments.web_process import supervise_web_server
    from caselock.interfaces.dicom.service import run_dicom
    from caselock.interfaces.hl7.service import run_hl7
    from caselock.interfaces.notifications.service import run_notifications

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    url = get_configured_url()
    port = _choose_port() if port is None else port
    with (
        suppress(KeyboardInterrupt),
        run_notifications(study),  # first, so that a fault is reported whatever else fails
        use_configured_server() if url else _start_study_server(study, port) as local_address,
        ExitStack() as services,
    ):
        web_url = services.enter_context(supervise_web_server(study, web_port))
        services.enter_context(run_hl7(study))
        services.enter_context(run_dicom(study))
        for worker in workers:
            services.enter_context(supervise_child(study.workspace, worker))
        from caselock.deployments.schedules import register_deployments

        run_deployments = services.enter_context(register_deployments(study, is_shared_server=bool(url)))
        on_ready(str(url or local_address), not url, web_url)
        run_deployments()


def _start_study_server(study: Study, ui_port: int | None) -> AbstractContextManager[str]:
    return start_local_server(study.workspace, ui_port, study.settings.retention.history_days)


def _choose_port() -> int:
    with suppress(OSError), socket.create_server(("127.0.0.1", _DEFAULT_PORT)):
        return _DEFAULT_PORT
    return 0
