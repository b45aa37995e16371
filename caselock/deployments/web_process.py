"""Running the web application: in this process, or in a supervised child process."""

import atexit
import errno
import gc
import os
import signal
import socket
import ssl
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from caselock.deployments.heartbeat import run_as_child
from caselock.deployments.supervisor import ChildService, supervise_child
from caselock.errors import CaselockError
from caselock.reports.formats import format_time
from caselock.runtime.log_handlers import log_to_workspace
from caselock.runtime.step_logging import describe_error
from caselock.schemas.web import WebSettings, is_loopback
from caselock.storage.service_states import clear_service_state
from caselock.storage.workspace import Workspace
from caselock.tasks.study import Study

if TYPE_CHECKING:
    import uvicorn
    from fastapi import FastAPI

DEFAULT_PORT = 8600
_SERVICE_NAME = "web"
_LOG_NAME = "web server"
_REQUEST_DRAIN_TIMEOUT_S = 5


def open_listener(settings: WebSettings, port: int | None) -> socket.socket:
    """Return a socket that listens on `settings.host`.

    Args:
        settings: The [web] table.
        port: Default: that of `settings`, or else 8600. If that default is in use and there is no
            `public_url`, any free port.

    Raises:
        CaselockError: The address cannot be opened.
    """
    port = settings.port if port is None else port
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    address = (settings.host, DEFAULT_PORT if port is None else port)
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE and not settings.public_url:
            return open_listener(settings, 0)
        raise CaselockError(
            f"The web server cannot listen on {address[0]}, port {address[1]}: {describe_error(error)}.\n"
            "Stop the program that uses it, or change host or port under [web] in caselock.toml."
        ) from None
    # asyncio omits this for such a socket, and a response would wait 40 ms for the acknowledgement of its
    # header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(settings: WebSettings, listener: socket.socket) -> str:
    """Return the address at which users open the application that `listener` serves under `settings`."""
    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if ":" in host and is_loopback(host) else host
    return settings.public_url or f"{'https' if settings.uses_https else 'http'}://{host}:{port}"


def build_server(app: FastAPI, settings: WebSettings, workspace: Workspace) -> uvicorn.Server:
    """Return the server of `app`, with the TLS files that `settings` name relative to `workspace`."""
    import uvicorn

    certificate, key = _find_tls_files(settings, workspace) or (None, None)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        proxy_headers=False,  # the application reads them, from trusted_proxies only
        server_header=False,
        ws="none",
        lifespan="on",
        ssl_certfile=certificate,
        ssl_keyfile=key,
        timeout_graceful_shutdown=_REQUEST_DRAIN_TIMEOUT_S,
    )
    return uvicorn.Server(config)


def serve_web(study: Study, port: int | None, on_ready: Callable[[str], None]) -> None:
    """Run the web application, and any notifications, in this process until Ctrl-C or SIGTERM.

    Args:
        study: The study.
        port: As for `open_listener`.
        on_ready: Called with the application's address, once connections are accepted.

    Raises:
        CaselockError: The address, a TLS file or the OpenID Connect secret cannot be used.
    """
    from caselock.interfaces.notifications.service import run_notifications

    settings, workspace = study.settings.web, study.workspace
    _check_secrets(settings, workspace)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        open_listener(settings, port) as listener,
        log_to_workspace(workspace.root),
        run_notifications(study),
    ):
        server = _load_server(workspace)
        on_ready(format_url(settings, listener))
        server.run([listener])


@contextmanager
def supervise_web_server(study: Study, port: int | None) -> Iterator[str | None]:
    """Run the web application in a child process until the block ends. Yield its address, if it is enabled.

    This process holds the socket, so requests wait during a restart instead of being refused.

    Raises:
        CaselockError: The address, a TLS file or the OpenID Connect secret cannot be used.
    """
    settings, workspace = study.settings.web, study.workspace
    clear_service_state(workspace, _SERVICE_NAME)
    if not settings.enabled:
        yield None
        return
    _check_secrets(settings, workspace)
    with open_listener(settings, port) as listener:
        url, now = format_url(settings, listener), datetime.now(UTC)
        service = ChildService(
            name=_SERVICE_NAME,
            title="Web application",
            log_name=_LOG_NAME,
            summary=f"Started at {url} on {format_time(now, study.settings.study.time_zone)}.",
            module=__name__,
            arguments=[str(listener.fileno())],
            descriptors=[listener.fileno()],
        )
        with supervise_child(workspace, service):
            yield url


def _load_server(workspace: Workspace) -> uvicorn.Server:
    from caselock.web.app import create_app

    app = create_app(workspace)
    gc.freeze()  # a full collection of the imported modules would delay a request
    atexit.register(gc.unfreeze)  # otherwise extension modules report their frozen objects as leaks
    return build_server(app, app.state.caselock.settings, workspace)


def _find_tls_files(settings: WebSettings, workspace: Workspace) -> tuple[Path, Path] | None:
    if not (settings.tls_certificate and settings.tls_key and settings.tls_key.secret_file):
        return None
    certificate, key = Path(settings.tls_certificate), Path(settings.tls_key.secret_file)
    return workspace.root / certificate.expanduser(), workspace.root / key.expanduser()


def _check_secrets(settings: WebSettings, workspace: Workspace) -> None:
    if settings.oidc:
        settings.oidc.client_secret.read_value(workspace.root)
    if files := _find_tls_files(settings, workspace):
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*files, password="")
        except OSError as error:
            cause = "they are not a matching pair" if isinstance(error, ssl.SSLError) else error.strerror
            raise CaselockError(
                f"The certificate {files[0]} and the key {files[1]} cannot be used: {cause}.\n"
                "Give PEM files, with no passphrase on the key, as tls_certificate and tls_key under [web]."
            ) from None


def _serve_as_child(workspace: Workspace, descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    with run_as_child(workspace.root, _LOG_NAME), log_to_workspace(workspace.root):
        _load_server(workspace).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve_as_child(Workspace(Path(sys.argv[1])), int(sys.argv[2]))
