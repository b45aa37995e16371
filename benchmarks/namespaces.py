"""A Dask cluster whose workers each have a network namespace, and reach the scheduler over a veth pair.

The calling process must itself run under `ISOLATE`, so that no interface of the machine is changed and
nothing listens outside. This needs Linux with user namespaces, util-linux and iproute2.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ISOLATE = "unshare", "--user", "--map-root-user", "--net"
_SCHEDULER_HOST = "10.77.255.1"
_STARTUP_TIMEOUT_S = 300
# The worker reports that its namespace exists, and waits until its end of the veth pair has been moved there.
_WORKER_SCRIPT = """set -e; echo; read reply
ip link set lo up; ip address add $1.2/30 dev uplink; ip link set uplink up; ip route add default via $1.1
shift; exec "$@" >&2"""


@dataclass(frozen=True)
class NamespacedCluster:
    """The scheduler's `address` and process, a connected `client`, and each worker's process by its host."""

    address: str
    scheduler: subprocess.Popen[bytes]
    workers: dict[str, subprocess.Popen[bytes]]
    client: Any


@contextmanager
def start_cluster(worker_count: int, scratch: Path) -> Iterator[NamespacedCluster]:
    """Start a scheduler and `worker_count` workers of one thread, which write their logs to `scratch`.

    Raises:
        RuntimeError: This process has the machine's network, or two workers share a namespace.
    """
    from distributed import Client

    if subprocess.check_output(["ip", "link", "show", "up"]):
        # In a new namespace even the loopback interface is down.
        raise RuntimeError(f"Run this under `{' '.join(ISOLATE)}`.")
    address, workers = f"tcp://{_SCHEDULER_HOST}:8786", {}
    with ExitStack() as stack:
        log = stack.enter_context((scratch / "dask.log").open("wb"))

        def start_process(*command: str) -> subprocess.Popen[bytes]:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        # A worker's veth pair disappears with the worker, so the scheduler's address has a pair of its own.
        _run_ip("link add scheduler type veth peer name unused")
        _run_ip(f"address add {_SCHEDULER_HOST}/32 dev scheduler")
        for interface in ("lo", "scheduler", "unused"):
            _run_ip(f"link set {interface} up")
        dask = sys.executable, "-m", "dask"
        private_options = "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        for index in range(worker_count):
            subnet = f"10.77.{index}"
            command = [*dask, "worker", address, "--host", f"{subnet}.2", "--no-nanny", "--nthreads", "1"]
            command += ["--memory-limit", "0", "--local-directory", str(scratch), *private_options]
            worker = start_process("unshare", "--net", "sh", "-c", _WORKER_SCRIPT, "sh", subnet, *command)
            assert worker.stdin is not None
            assert worker.stdout is not None
            worker.stdout.readline()
            _run_ip(f"link add worker{index} type veth peer name uplink netns {worker.pid}")
            _run_ip(f"address add {subnet}.1/30 dev worker{index}")
            _run_ip(f"link set worker{index} up")
            worker.stdin.write(b"\n")
            worker.stdin.flush()
            workers[f"{subnet}.2"] = worker
        scheduler = start_process(*dask, "scheduler", "--host", address, *private_options)
        processes = [scheduler, *workers.values()]
        if len({Path(f"/proc/{process.pid}/ns/net").readlink() for process in processes}) != len(processes):
            raise RuntimeError("Two processes of the cluster share a network namespace.")
        client: Any = stack.enter_context(Client(address, timeout=_STARTUP_TIMEOUT_S, set_as_default=False))  # type: ignore[no-untyped-call]
        client.wait_for_workers(worker_count, _STARTUP_TIMEOUT_S)
        yield NamespacedCluster(address, scheduler, workers, client)


def _run_ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)
