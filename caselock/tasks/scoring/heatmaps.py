"""Heatmaps of decisions. Each directory is named by its decision ID, never by text from a user."""

import shutil
import tempfile
import unicodedata
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from caselock.errors import CaselockError
from caselock.runtime.step_logging import log_step
from caselock.runtime.threads import map_in_threads
from caselock.schemas.lock import StoredLock
from caselock.scorers.protocol import Predictor
from caselock.storage.decisions import read_decisions_with_details
from caselock.storage.ledger import Ledger
from caselock.storage.locks import read_all_locks
from caselock.tasks.governance.export import log_access
from caselock.tasks.monitoring.snapshot import find_recent_event
from caselock.tasks.scoring.inference import load_locked_predictor
from caselock.tasks.scoring.worklist import refresh_outbox
from caselock.tasks.study import Study


@log_step("draw heatmaps", count_name="cases")
def write_heatmaps(study: Study) -> int:
    """Draw the missing heatmaps of recent prospective decisions in `study`, and return their count."""
    with study.workspace.ledger(read_only=True) as ledger:
        decisions_by_lock = list(_find_explainable_decisions(study, ledger, find_recent_event(study, ledger)))
    drawn_count = sum(
        _draw_heatmaps(study, predictor, cases.filter(external=False))
        for _, predictor, cases in decisions_by_lock
    )
    if drawn_count:
        with study.workspace.ledger() as ledger:
            refresh_outbox(study, ledger)
    return drawn_count


@log_step("export heatmaps", count_name="files")
def export_heatmaps(
    study: Study, case_id: str, output_directory: Path, by: str | None = None, reason: str | None = None
) -> list[Path]:
    """Copy one case's heatmaps out of the workspace. In silent mode, this is logged as an unblinding.

    Args:
        study: The workspace.
        case_id: The case.
        output_directory: Gets a subdirectory for each endpoint and decision.
        by: Who asks, for the audit log.
        reason: Why, for the audit log.

    Returns:
        The files written.

    Raises:
        CaselockError: If no slide model has scored the case.
    """
    with study.workspace.ledger() as ledger:
        decisions_by_lock = list(
            _find_explainable_decisions(study, ledger, 0, unicodedata.normalize("NFKC", case_id).strip())
        )
        if not any(cases.height for _, _, cases in decisions_by_lock):
            raise CaselockError(
                f'No slide model has scored the case "{case_id}".\n`caselock history` may show why.'
            )
        log_access(ledger, "heatmaps of one case", by, reason)
    paths = []
    for stored, predictor, cases in decisions_by_lock:
        for case in cases.iter_rows(named=True):
            _draw_heatmap(study, predictor, case)
            target = output_directory / f"{stored.lock.endpoint}-{case['decision_id']}"
            shutil.copytree(study.workspace.heatmaps / str(case["decision_id"]), target, dirs_exist_ok=True)
            paths += sorted(target.iterdir())
    return paths


def draw_case_heatmaps(study: Study, case_id: str) -> None:
    """Draw the missing heatmaps of the current decisions of `case_id` into the workspace."""
    with study.workspace.ledger(read_only=True) as ledger:
        decisions_by_lock = list(_find_explainable_decisions(study, ledger, 0, case_id))
    for _, predictor, cases in decisions_by_lock:
        _draw_heatmaps(study, predictor, cases)


def _find_explainable_decisions(
    study: Study, ledger: Ledger, after_event: int, case_id: str | None = None
) -> Iterator[tuple[StoredLock, Predictor, pl.DataFrame]]:
    for stored in read_all_locks(ledger):
        lock = stored.lock
        if lock.model is None and lock.settings.biomarkers is None:
            continue
        cases = read_decisions_with_details(ledger, lock.endpoint, lock.inputs, after_event, case_id)
        cases = cases.filter(pl.col("decided_score").is_not_null(), lock_key=stored.key)
        if cases.height and (predictor := load_locked_predictor(study, lock)).explain:
            yield stored, predictor, cases


def _draw_heatmaps(study: Study, predictor: Predictor, cases: pl.DataFrame) -> int:
    """Draw the heatmaps that `cases` lack, and return their count."""
    root = study.workspace.heatmaps
    missing = [case for case in cases.iter_rows(named=True) if not (root / str(case["decision_id"])).exists()]
    draw_case, thread_count = partial(_draw_heatmap, study, predictor), predictor.explain_threads
    return sum(
        map_in_threads(draw_case, missing, thread_count) if thread_count > 1 else map(draw_case, missing)
    )


def _draw_heatmap(study: Study, predictor: Predictor, case: Mapping[str, Any]) -> bool:
    heatmap_directory = study.workspace.heatmaps / str(case["decision_id"])
    if heatmap_directory.exists() or predictor.explain is None:
        return False
    heatmap_directory.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=heatmap_directory.parent, prefix=".") as scratch:
        temporary_directory = Path(scratch, "draft")
        temporary_directory.mkdir(mode=0o700)
        predictor.explain(case, temporary_directory)
        if not heatmap_directory.exists():  # another run may have drawn it meanwhile
            temporary_directory.rename(heatmap_directory)
    return True
