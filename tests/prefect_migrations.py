"""Prefect's own creation of its database."""

import os
import subprocess
import sys

_MIGRATE_SCRIPT = """
import gc; gc.disable()
import anyio
from prefect.server.database.alembic_commands import alembic_upgrade
anyio.run(anyio.to_thread.run_sync, alembic_upgrade)
"""


def run_migrations(home):
    environment = os.environ | {"PREFECT_HOME": str(home), "DO_NOT_TRACK": "1"}
    subprocess.run([sys.executable, "-c", _MIGRATE_SCRIPT], env=environment, check=True)
