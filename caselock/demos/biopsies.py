"""The main demo: a study on real biopsies, from training to the monitoring report."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from caselock.demos.biopsy_data import ENDPOINT, load_wisconsin
from caselock.deployments.local import run_triage
from caselock.deployments.server import start_local_server
from caselock.errors import CaselockError
from caselock.reports.formats import format_count
from caselock.schemas.monitoring import Monitoring
from caselock.storage.files import write_private
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.outcomes import ingest_outcomes
from caselock.tasks.locking.lock import lock_endpoint
from caselock.tasks.locking.train import train_model
from caselock.tasks.monitoring.report import monitor_study
from caselock.tasks.study import Study

LATE_OUTCOMES = Path("data", "late-outcomes.csv")


def run_demo(directory: Path, progress: Callable[[str], None]) -> tuple[Monitoring, Path]:
    """Run the demo in `directory`, reporting each step to `progress`. Return the report and its page.

    Raises:
        CaselockError: `directory` is not empty.
    """
    if directory.exists() and any(directory.iterdir()):
        raise CaselockError(f"{directory} is not empty.\nName a new directory: `caselock demo DIR`.")
    data = load_wisconsin()
    study = Study.create(directory, data.settings)
    files = study.workspace.root / LATE_OUTCOMES.parent
    for name, content in {**data.development, LATE_OUTCOMES.name: data.late_outcomes}.items():
        write_private(files / name, content)

    progress("Starting Prefect, on this machine only")
    with start_local_server(study.workspace):
        ingest_cases(study, files / "training.csv", "training")
        ingest_cases(study, files / "calibration.csv", "calibration")
        ingest_outcomes(study, files / "outcomes.csv")
        model = train_model(study, ENDPOINT)
        progress(f"Trained on {model.training.cases} cases: cross-validated AUC {model.cv_auc:.3f}")
        locked = lock_endpoint(study, ENDPOINT, by="caselock demo")
        progress(f"Locked thresholds on {locked.lock.calibration.cases} other cases")

        for number, day in enumerate(data.days, 1):
            for name, content in day.items():
                _deliver_file(study.workspace.inbox / name, content)
            run = run_triage(study)
            [zones] = run.scoring.endpoints
            progress(
                f"Day {number}: {format_count(zones.decided, 'case')} decided ({zones.rule_out} ruled out, "
                f"{zones.review} to review, {zones.rule_in} ruled in), {run.inbox.quarantined} quarantined"
            )
        from caselock.flows.readers import reader_simulation

        reader_simulation(str(study.workspace.root))
        progress("Simulated eight readers on those cases, with and without the model")
    return monitor_study(study), Path(run.report)


def _deliver_file(path: Path, content: bytes) -> None:
    """Write the file with a past modification time, so that the flow need not wait for it to settle."""
    write_private(path, content)
    os.utime(path, (time.time() - 3600,) * 2)
