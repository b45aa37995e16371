import pytest

from caselock.demos.slide_data import SETTINGS, draw_case, is_malignant, write_untrained_encoder
from caselock.tasks.locking.train import train_model
from tests.lab import SLIDE_CASES, Lab


@pytest.fixture(scope="session")
def _slides_locked_once(tmp_path_factory):
    settings = SETTINGS.replace("npv = 0.9", 'npv = 1.0\nmethod = "empirical"').replace(
        "ppv = 0.85", "ppv = 1.0"
    )
    settings = settings.replace('kind = "slides"', 'kind = "slides"\ntraining.max_epochs = 8')
    lab = Lab(tmp_path_factory.mktemp("slides") / "study", settings)
    write_untrained_encoder(lab.root / "untrained-encoder")
    rows = [draw_case(lab.root / "slides", number) for number in range(42)]
    lab.ingest_cases(*rows[:28], "lost,lost,2026-01-01,lost.tif", header=SLIDE_CASES, cohort="training")
    lab.ingest_cases(*rows[28:], header=SLIDE_CASES, cohort="calibration")
    lab.ingest_labels(lost=1, **{f"G{number:03}": int(is_malignant(number)) for number in range(42)})
    train_model(lab.study, "malignancy")
    lab.locked = lab.lock().lock
    (lab.root / "slides").rename(lab.root.parent / "development")
    (lab.root / "slides").mkdir()
    return lab


@pytest.fixture
def slide_lab(_slides_locked_once, tmp_path):
    """A workspace with a locked slide model and an empty slide directory."""
    lab = _slides_locked_once.copy(tmp_path / "study")
    lab.locked, lab.development = _slides_locked_once.locked, _slides_locked_once.root.parent / "development"
    return lab
