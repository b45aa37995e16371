import gc
import json
import logging
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from filelock import FileLock
from hypothesis import settings

from caselock.cli import caselock as command
from caselock.storage import prefect_database
from tests.lab import Lab
from tests.prefect_migrations import run_migrations

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
os.environ.pop("PREFECT_API_URL", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers, which inherit it, already fill the cores
gc.set_threshold(100_000)  # as in the `caselock` command


def pytest_collection_modifyitems(items):
    """Start with the tests that run Prefect, so that no worker is left with a long test at the end."""
    items.sort(key=lambda item: "copy_prefect_database" not in getattr(item, "fixturenames", ()))


def pytest_make_parametrize_id(val, argname):
    """An HL7 message holds the time, and the workers must all collect the same test ids."""
    return argname if isinstance(val, str | bytes) and "MSH|" in str(val) else None


@pytest.fixture
def lab(tmp_path):
    """A plain workspace."""
    return Lab(tmp_path / "study")


@pytest.fixture(scope="session")
def _locked_once(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("locked") / "study")
    lab.edit("# ppv = 0.95 ", "ppv = 0.95 ")
    lab.calibrate()
    lab.lock()
    return lab


@pytest.fixture
def locked(_locked_once, tmp_path):
    """A workspace that rules out at or below 0.2 and rules in at or above 0.8."""
    return _locked_once.copy(tmp_path / "study")


@pytest.fixture(scope="session")
def _live_once(_locked_once, tmp_path_factory):
    lab = _locked_once.copy(tmp_path_factory.mktemp("live") / "study")
    lab.edit("audit_rate = 0.1 ", "audit_rate = 0.000001 ")
    lab.set_mode("live")
    return lab


@pytest.fixture
def live(_live_once, tmp_path):
    """The `locked` workspace in live mode, in which practically no rule-out is audited."""
    return _live_once.copy(tmp_path / "study")


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory, worker_id):
    """A directory that all the xdist workers share. Lock what is built in it."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory if worker_id == "master" else base_directory.parent


@pytest.fixture(scope="session")
def copy_prefect_database(shared_directory):
    """Give a workspace Prefect's empty database. The tests that use it start a server, and so run first."""
    home = shared_directory / "prefect-home"
    with FileLock(shared_directory / "prefect-home.lock"):
        home.mkdir(exist_ok=True)
        prefect_database.create_database(home)
        if not prefect_database.is_migrated(home):
            run_migrations(home)
            prefect_database.mark_migrated(home)

    def create_database(lab):
        (lab.root / "prefect").mkdir(mode=0o700, exist_ok=True)
        shutil.copy(home / prefect_database.DATABASE_NAME, lab.root / "prefect")

    return create_database


@pytest.fixture
def assert_log_omits(caplog):
    """Check that a step has been logged, and that no line so far has any of the patient data `markers`."""
    caplog.set_level(logging.DEBUG, "caselock")

    def check_log(step, *markers):
        assert f"{step} started" in caplog.messages
        log = "\n".join(caplog.messages).lower()
        assert [marker for marker in markers if marker.lower() in log] == []

    return check_log


@pytest.fixture
def cli():
    def invoke(*arguments, exit_code=0):
        result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return invoke


@pytest.fixture
def shared_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return directory
