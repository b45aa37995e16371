"""The evidence flow against a server that is already running, with the imports outside the clock.

python -m benchmarks.evidence_flow WORKSPACE
"""

import json
import sys
import time

from caselock.deployments.server import start_local_server
from caselock.tasks.study import Study

if __name__ == "__main__":
    with start_local_server(Study.open(sys.argv[1]).workspace):
        from caselock.flows.evidence import evidence

        start = time.perf_counter()
        evidence(sys.argv[1], "validation")
        print(json.dumps({"seconds": time.perf_counter() - start}))
