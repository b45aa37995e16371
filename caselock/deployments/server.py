"""The Prefect server that flows use: the configured one, or a local one for the workspace."""

import json
import os
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from caselock.deployments.server_process import spawn_server
from caselock.errors import CaselockError, LockTimeoutError
from caselock.flows import NO_TELEMETRY
from caselock.intake.expectations import validate_in_child_process
from caselock.storage import prefect_database
from caselock.storage.connection import report_stall
from caselock.storage.file_lock import acquire_lock, get_timeouts
from caselock.storage.files import write_private
from caselock.storage.workspace import Workspace

_START_TIMEOUT_S = 180
_STOP_TIMEOUT_S = 15


def get_configured_url() -> str | None:
    """The server that the user's environment or Prefect profile names."""
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    profiles = Path(os.environ.get("PREFECT_PROFILES_PATH", home / "profiles.toml"))
    # Importing Prefect takes a second, and fixes its home directory.
    if not (os.environ.get("PREFECT_API_URL") or profiles.exists() or Path("prefect.toml").exists()):
        return None
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


@contextmanager
def use_configured_server() -> Iterator[None]:
    """Check that the configured server answers before the block runs.

    Raises:
        CaselockError: It does not answer.
    """
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if client.api_healthcheck() is not None:
            raise CaselockError(
                f"The Prefect server at {client.api_url} does not answer.\n"
                "Start it, or unset PREFECT_API_URL to use the workspace's own."
            )
    yield


def get_password_file(workspace: Workspace) -> Path:
    """Return the file that holds the local server's `user:password`."""
    return workspace.prefect_home / "password"


@contextmanager
def start_local_server(
    workspace: Workspace, ui_port: int | None = None, history_days: int | None = None
) -> Iterator[str]:
    """Run a loopback server, with its state in the workspace, for the block's flows. Yield its address.

    Prefect's temporary server is not used, since it has no password and outlives a killed parent. If the
    inbox has files, a child process imports Great Expectations while the server starts.

    Args:
        workspace: The workspace.
        ui_port: With a port, the server also schedules runs and serves the UI. Without, the server of a
            running `serve` is reused.
        history_days: The server deletes the runs that ended longer ago, with their logs and artifacts.

    Raises:
        CaselockError: The server did not start, or the workspace is already being served.
    """
    home = workspace.prefect_home
    home.mkdir(mode=0o700, exist_ok=True)
    os.environ.setdefault("PREFECT_HOME", str(home))
    address_file = home / "address"
    with ExitStack() as stack:
        started = _acquire_server_lock(stack, workspace, address_file)
        if started:
            address_file.unlink(missing_ok=True)
            address = stack.enter_context(_run_server_process(workspace, ui_port, history_days))
        elif ui_port is None:
            address = address_file.read_text()
        else:
            raise CaselockError(f"This workspace is already being served, at {address_file.read_text()}")

        if ui_port is None and any(path.is_file() for path in workspace.inbox.glob("*")):
            stack.enter_context(validate_in_child_process())
        for name in ("caselock.flows.study", "caselock.reports.monitoring"):  # while the server starts
            import_module(name)
        _wait_until_up(address, workspace)
        stack.enter_context(_configure_client(address, get_password_file(workspace).read_text().strip()))
        if started:
            from caselock.deployments.recovery import recover_runs

            prefect_database.mark_migrated(home)
            recover_runs()
        if ui_port is not None:
            write_private(address_file, address.encode())
            stack.callback(address_file.unlink, missing_ok=True)
        yield address


def _acquire_server_lock(stack: ExitStack, workspace: Workspace, address_file: Path) -> bool:
    """Wait for another `run` to end. Return False if `serve` has the server, since that does not end."""
    timeouts = get_timeouts()
    # A `run` is idle while its server starts or the inbox settles, and `serve` until it has an address.
    timeouts = replace(timeouts, idle_s=timeouts.idle_s * 2)
    lock = acquire_lock(
        workspace.prefect_home / "server.lock",
        workspace.lock_holders,
        timeouts,
        cancel_if=address_file.exists,
    )
    try:
        stack.enter_context(lock)
    except LockTimeoutError as error:
        if address_file.exists():
            return False
        report_stall(workspace, "inbox-lock", error)
        raise
    return True


@contextmanager
def _run_server_process(workspace: Workspace, ui_port: int | None, history_days: int | None) -> Iterator[str]:
    home, password = workspace.prefect_home, get_password_file(workspace)
    if not password.exists():
        write_private(password, f"caselock:{secrets.token_urlsafe()}\n".encode())
    prefect_database.create_database(home)
    environment = {
        **NO_TELEMETRY,
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_API_AUTH_STRING": password.read_text().strip(),
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": str(not prefect_database.is_migrated(home)),
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": "",
        "PREFECT_SERVER_UI_ENABLED": str(ui_port is not None),
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": str(ui_port is not None),
    }
    if ui_port is None and not prefect_database.has_automations(home):
        environment["PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED"] = "false"
    if history_days:
        environment |= {
            "PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED": "events,flow_runs",
            "PREFECT_SERVER_SERVICES_DB_VACUUM_RETENTION_PERIOD": f"P{history_days}D",
        }
    configuration = {"port": ui_port or 0, "with_services": ui_port is not None, "environment": environment}
    with spawn_server() as server:
        assert server.stdin is not None
        assert server.stdout is not None
        try:
            with suppress(BrokenPipeError):
                os.write(server.stdin.fileno(), f"{json.dumps(configuration)}\n".encode())
            if not (port := server.stdout.readline().decode().strip()):
                raise CaselockError(f"Port {ui_port or 0} cannot be opened.\nChoose another with --port.")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.stdin.close()
            try:
                server.wait(_STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                server.kill()


def _wait_until_up(address: str, workspace: Workspace) -> None:
    """The port is already listening, so this one request is answered as soon as the server is ready."""
    import httpx

    try:
        httpx.get(f"{address}/api/health", timeout=_START_TIMEOUT_S, trust_env=False).raise_for_status()
    except httpx.HTTPError:
        raise CaselockError(
            f"The Prefect server did not start.\nSee {workspace.prefect_home / 'server.log'}. That directory "
            "holds no patient data and no decision, and may be deleted."
        ) from None


@contextmanager
def _configure_client(address: str, password: str) -> Iterator[None]:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    # A hospital's proxy must not be asked for, or shown, this machine's own server.
    bypass = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = ",".join(filter(None, [bypass, "127.0.0.1"]))
    with temporary_settings({PREFECT_API_URL: f"{address}/api", PREFECT_API_AUTH_STRING: password}):
        try:
            yield
        finally:
            APILogWorker.drain_all()
            EventsWorker.drain_all()
