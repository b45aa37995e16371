"""Prefect flows: the order of the steps, and nothing else."""

import atexit
import gc
import os

from caselock.runtime.garbage_collection import skip_final_collection

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "GX_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}
# Prefect reads these when it is first imported.
os.environ.update(NO_TELEMETRY)

if "PREFECT__FLOW_RUN_ID" in os.environ:  # a process for one run, which the `caselock` command has not tuned
    gc.set_threshold(100_000)
    atexit.register(skip_final_collection)
