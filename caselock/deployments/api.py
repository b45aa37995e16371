"""The local Prefect server's process, which listens on a loopback port until its parent exits.

Its configuration is the first line of standard input, so that it can start before that is known.
"""

import asyncio
import gc
import json
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

from caselock.runtime.deferred_imports import stub_imports

# These read no setting of Prefect's, and are a third of the start-up.
_LIBRARIES = (
    "docket",
    "fastapi",
    "httpx",
    "pydantic_settings",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.orm",
    "uvicorn",
)
# FastAPI compiles every router that precedes the one that matches. A flow run needs only these.
_FIRST_ROUTERS = ("/flows", "/flow_runs", "/logs", "/artifacts", "/events", "/admin", "/csrf-token")


def main() -> None:
    """Import the libraries, read the configuration, and serve."""
    gc.disable()  # nothing that the start-up makes is garbage
    os.environ["PY_KEY_VALUE_DISABLE_BEARTYPE"] = "true"  # a library's type checks of its own functions
    with ThreadPoolExecutor(1) as pool:  # the parent waits for the port, but not for these imports
        request = pool.submit(_open_listener)
        for name in _LIBRARIES:
            import_module(name)
    listener, configuration = request.result()
    os.environ.update(configuration["environment"])
    os.chdir(os.environ["PREFECT_HOME"])
    with Path("server.log").open("wb") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    # The server imports every Prefect plugin for its block types. This one has none, and imports all of Dask.
    with stub_imports("prefect_dask"):
        _serve(listener, configuration["with_services"])
    sys.stderr.flush()
    os._exit(0)  # the parent waits for the exit, and the interpreter's teardown is slow


def _open_listener() -> tuple[socket.socket, dict[str, Any]]:
    """Read the configuration, listen on its `port` of 127.0.0.1 (0 for any free one), and print the port."""
    configuration = json.loads(sys.stdin.readline())
    listener = socket.create_server(("127.0.0.1", configuration["port"]))
    print(listener.getsockname()[1], flush=True)
    return listener, configuration


def _serve(listener: socket.socket, with_services: bool) -> None:
    """Serve on `listener` until standard input closes. `with_services` adds the scheduler and the UI."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads the pipe after the port
    os.environ["PREFECT_SERVER_UI_API_URL"] = "/api"

    import uvicorn
    from prefect.server.api import collections
    from prefect.server.api import server as prefect_server

    # No setting stops Prefect fetching these from GitHub. With empty URLs it uses its bundled copies.
    # tests/deployments/test_serve.py requests a view while recording every host contacted, which guards this
    # patch.
    collections.KNOWN_VIEWS.update(dict.fromkeys(collections.KNOWN_VIEWS, ""))
    if not with_services:
        routers = sorted(prefect_server.API_ROUTERS, key=lambda router: router.prefix not in _FIRST_ROUTERS)
        vars(prefect_server)["API_ROUTERS"] = tuple(routers)
    app = prefect_server.create_app(ephemeral=not with_services)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=3))
    gc.freeze()
    gc.enable()

    def stop_with_parent() -> None:
        # The pipe closes however the parent ends, so a kill leaves no server behind.
        os.read(sys.stdin.fileno(), 1)
        server.should_exit = True

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run(sockets=[listener])
    if not with_services:
        asyncio.run(_delete_expired_runs())


async def _delete_expired_runs() -> None:
    """Do the work of Prefect's vacuum service, which a server without services does not start."""
    from prefect.server.database import provide_database_interface
    from prefect.server.services.db_vacuum import vacuum_old_flow_runs
    from prefect.settings import get_current_settings

    if "flow_runs" in get_current_settings().server.services.db_vacuum.enabled_vacuum_types:
        database = provide_database_interface()
        try:
            await vacuum_old_flow_runs(db=database)
        finally:
            await (await database.engine()).dispose()


if __name__ == "__main__":
    main()
