"""One use of caselock, and what it costs in a process of its own."""

import os
import re
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

from benchmarks.timing import CASELOCK

# `-X importtime` indents what a module imports in turn, so the lines without indent add up to the whole.
_OUTERMOST_IMPORT = re.compile(r"^import time: +\d+ \| +(\d+) \| \S", re.MULTILINE)
_WITH_SERVER = """
from caselock.cli import tune_garbage_collector; tune_garbage_collector()
from caselock.deployments.server import start_local_server
from caselock.tasks.study import Study
study = Study.open({workspace!r})
with start_local_server(study.workspace):
    {code}
"""


@dataclass(frozen=True)
class Job:
    """A named use of caselock, as the arguments of a Python process."""

    name: str
    size: str
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Cost:
    """The wall, import and CPU seconds of a job, and its peak memory."""

    seconds: float
    imports_s: float
    cpu_s: float
    peak_mb: float


def build_command_job(name: str, size: str, rest: str = "", workspace: str | None = None) -> Job:
    """Return the job `caselock [-w WORKSPACE] NAME REST`. Paths are relative to the area's directory."""
    before = ["-w", workspace] if workspace else []
    return Job(name, size, (CASELOCK, *before, *name.split(), *shlex.split(rest)))


def build_python_job(name: str, size: str, code: str) -> Job:
    """Return a job that runs `code`: a flow, or a function that no command calls."""
    return Job(name, size, ("-c", code))


def build_server_job(name: str, size: str, code: str, workspace: str) -> Job:
    """Return a job that starts the Prefect server of `workspace` and runs `code`, which may use `study`."""
    return build_python_job(name, size, _WITH_SERVER.format(workspace=workspace, code=code))


def measure_job(job: Job, directory: Path) -> Cost:
    """Run `job` in `directory`, and return its cost. Raise `RuntimeError` if it fails."""
    start = time.perf_counter()
    with TemporaryFile("w+") as log:
        arguments = [sys.executable, "-X", "importtime", *job.arguments]
        with subprocess.Popen(arguments, cwd=directory, stdout=subprocess.DEVNULL, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        seconds = time.perf_counter() - start
        log.seek(0)
        stderr = log.read()
    if process.returncode:
        cause = [line for line in stderr.splitlines() if not line.startswith("import time:")]
        raise RuntimeError("\n".join([f"`{job.name}` failed on {job.size}:", *cause[-20:]]))
    imports_s = sum(map(int, _OUTERMOST_IMPORT.findall(stderr))) / 1e6
    return Cost(seconds, imports_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
