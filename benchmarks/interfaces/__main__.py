"""python -m benchmarks.interfaces create|pages|messages|methods WORKSPACE CASES [PART_OF_JOB_NAME]"""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks.interfaces.workload import Workload, create_workspace

area, root, case_count, *selection = sys.argv[1:]
if area == "create":
    create_workspace(Path(root), int(case_count))
else:
    seconds: dict[str, list[float]] = {}
    workload = Workload(Path(root).resolve(), int(case_count))
    for name, prepare_job in import_module(f"benchmarks.interfaces.{area}").iterate_jobs(workload):
        for _ in range(2) if all(text in name for text in selection) else ():
            run_job, start = prepare_job(), time.perf_counter()
            run_job()
            seconds.setdefault(name, []).append(time.perf_counter() - start)
    print(json.dumps(seconds))
