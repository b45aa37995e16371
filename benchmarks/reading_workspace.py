"""The workspace and the server of the reader-study benchmarks. The slides and the readers are simulated."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.timing import find_free_port
from caselock.demos.reader_study import write_case
from caselock.schemas.reading import ReadingProtocol, ReadingTask
from caselock.tasks.reading.case_tables import CaseTable
from caselock.tasks.reading.drafts import create_draft
from caselock.tasks.reading.locking import lock_protocol
from caselock.tasks.study import Study

NAME = "study"


def create_locked_study(
    directory: Path, tasks: Sequence[ReadingTask], reader_count: int, size_px: int
) -> tuple[Study, dict[str, CaseTable]]:
    """Lock a crossover of `tasks` in a new workspace, and return it with the case table of each task.

    The cases share 20 slide files of `size_px` a side, on 2 of which the AI is wrong. The washout is 1 s.
    """
    study = Study.create(directory)
    templates = [write_case(study, n, 0.2 * (n % 2), n not in (4, 7), size_px) for n in range(20)]
    tables = {
        task.name: [
            templates[n % 20] | {"case_id": f"{task.name}-{n}", "patient_id": f"P-{task.name}-{n}"}
            for n in range(task.cases + 4)
        ]
        for task in tasks
    }
    readers = {f"simulated-reader-{n}": "senior" if n % 2 else "junior" for n in range(reader_count)}
    protocol = ReadingProtocol(
        title="Benchmark", tasks=tuple(tasks), readers=readers, washout_days=1 / 86_400
    )
    create_draft(study.workspace, NAME, protocol, tables)
    lock_protocol(study, NAME, "benchmark", seed=0)
    return study, tables


class WebServer:
    """`caselock web` for `study` in a child process, on a loopback port that it keeps across restarts."""

    def __init__(self, study: Study) -> None:
        root, port = str(study.workspace.root), find_free_port()
        self._command = [sys.executable, "-m", "caselock", "-w", root, "web", "--port", str(port), "--json"]
        self.url = f"http://127.0.0.1:{port}"
        self.start()

    def start(self) -> None:
        """Start the server, and wait until it has printed its address."""
        self.process = subprocess.Popen(self._command, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout is not None
        output = ""
        while not output.rstrip().endswith("}"):
            if not (line := self.process.stdout.readline()):
                raise RuntimeError(f"The server exited with {self.process.wait()}.")
            output += line
        assert json.loads(output)["web_url"] == self.url

    def close(self) -> None:
        """End the server with SIGKILL."""
        with self.process:
            self.process.kill()
