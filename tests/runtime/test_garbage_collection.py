import subprocess
import sys
from importlib.util import find_spec

import pytest


@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton, which torch installs on Linux")
def test_a_command_that_loaded_triton_exits_without_leak_warnings():
    script = "from caselock.cli import tune_garbage_collector; tune_garbage_collector(); import triton"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""
