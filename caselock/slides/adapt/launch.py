"""Run several local processes under torchrun. They rendezvous through files and listen only on loopback."""

import gc
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from caselock.errors import CaselockError
from caselock.runtime.atomic_files import atomic_write
from caselock.runtime.threads import count_cores
from caselock.schemas.adapt import OnProgress, Progress
from caselock.slides.adapt.job import Job

_POLL_S = 0.5


def launch_processes(job: Job, on_progress: OnProgress) -> Progress:
    """Run `job` under torchrun, calling `on_progress` periodically, and return the final progress.

    Raises:
        CaselockError: If a process fails or is killed.
    """
    count, log = job.resources.processes, job.work / "torchrun.log"
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {"OMP_NUM_THREADS": str(max(count_cores() // count, 1)), **os.environ}
    environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    environment |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with TemporaryDirectory() as scratch, log.open("wb") as output:
        directory = Path(scratch)
        (directory / "job.json").write_text(job.model_dump_json())
        command = [
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"),
            *(
                "--rdzv-backend=c10d",
                "--rdzv-conf=store_type=file",
                f"--rdzv-endpoint={directory / 'agents'}",
            ),
            *("--local-addr=127.0.0.1", "--module", __name__, scratch),
        ]
        with subprocess.Popen(command, env=environment, stdout=output, stderr=output) as torchrun:
            try:
                while torchrun.poll() is None:
                    time.sleep(_POLL_S)
                    with suppress(FileNotFoundError):
                        on_progress(_read_progress(directory))
            finally:
                torchrun.terminate()
        if torchrun.returncode == 0:
            return _read_progress(directory)
        if (directory / "failure.txt").exists():
            raise CaselockError((directory / "failure.txt").read_text("utf-8"))
    raise CaselockError(f"A training process died. Its output is in {log}\nRun again to resume.")


def _read_progress(directory: Path) -> Progress:
    return Progress.model_validate_json((directory / "progress.json").read_bytes())


def _run_worker(directory: Path) -> None:
    gc.set_threshold(100_000)  # collecting during the large imports is slow
    from caselock.slides.adapt.process_group import join_process_group
    from caselock.slides.adapt.training import train_adapter

    def write_progress(progress: Progress) -> None:
        with atomic_write(directory / "progress.json") as temporary_path:
            temporary_path.write_text(progress.model_dump_json())

    job = Job.model_validate_json((directory / "job.json").read_bytes())
    try:
        with join_process_group(job.resources.device, f"file://{directory / 'workers'}") as group:
            progress = train_adapter(job, group, write_progress)
            if group.rank == 0:
                write_progress(progress)
    except CaselockError as error:
        with atomic_write(directory / "failure.txt") as temporary_path:
            temporary_path.write_text(str(error), "utf-8")
        sys.exit(1)


if __name__ == "__main__":
    _run_worker(Path(sys.argv[1]))
