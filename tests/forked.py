"""Running Python code in real processes, which are forks of one that has done the imports.

Importing polars starts idle housekeeping threads, about which fork() warns. Its worker threads start only in
the children, since the parent runs no query.
"""

import atexit
import json
import os
import subprocess
import sys
import traceback
import warnings
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks")
_PRELOADED_MODULES = (
    "api.study",
    "tasks.ingest_cases",
    "tasks.decide",
    "tasks.governance.audit",
    "tasks.governance.backup",
)


def run_forked(*scripts):
    """Run `scripts` concurrently, each in a new process. Return the exit code and the output of each."""
    server = _start_server()
    print(json.dumps(scripts), file=server.stdin, flush=True)
    return [tuple(result) for result in json.loads(server.stdout.readline())]


def build_command_script(*arguments, setup=""):
    """Return a script that runs the code `setup`, and then the `caselock` command with `arguments`."""
    argv = ["caselock", *map(str, arguments)]
    return f"import sys\n{setup}\nsys.argv = {argv!r}\nfrom caselock.cli import main\nmain()"


@cache
def _start_server():
    command = [sys.executable, "-B", "-c", f"from {__name__} import _serve_scripts; _serve_scripts()"]
    server = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[1]
    )
    atexit.register(server.communicate)
    return server


def _serve_scripts():
    import_module("caselock.cli").tune_garbage_collector()
    for name in _PRELOADED_MODULES:
        import_module(f"caselock.{name}")
    import_module("caselock.intake.expectations").import_expectations()
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    for line in sys.stdin:
        results = []
        for child, descriptor in [_fork_script(script) for script in json.loads(line)]:
            with os.fdopen(descriptor) as pipe:
                output = pipe.read()
            results.append((os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), output))
        print(json.dumps(results), flush=True)


def _fork_script(script):
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        return child, reader
    exit_code = 0
    for stream in (sys.stdout, sys.stderr):
        os.dup2(writer, stream.fileno())
    try:
        exec(script, {"__name__": "__main__"})
    except SystemExit as error:
        exit_code = error.code or 0
    except BaseException:
        traceback.print_exc()
        exit_code = 100
    sys.stdout.flush()
    os._exit(exit_code)
