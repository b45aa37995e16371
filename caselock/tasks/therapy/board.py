"""Pages for the tumour board. Files are named by decision ID, never by user-supplied text."""

import shutil
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from caselock.errors import CaselockError
from caselock.policies import build_policy
from caselock.reports.spreadsheet import to_csv
from caselock.runtime.step_logging import log_step
from caselock.schemas.therapy import Advice, BoardPage, TherapySettings
from caselock.storage.decisions import read_decision_history, read_decisions_by_id
from caselock.storage.files import write_private
from caselock.storage.ledger import Ledger
from caselock.storage.locks import read_all_locks
from caselock.storage.outcomes import get_last_event
from caselock.tasks.biomarkers.inputs import split_details
from caselock.tasks.governance.export import log_access
from caselock.tasks.report_files import publish_report
from caselock.tasks.study import Study

_LIST_FILE, _PAGE_DIRECTORY = "recommendations.csv", "board"


@log_step("report board", count_name="pages")
def write_board_pages(
    study: Study, case_id: str, by: str | None = None, reason: str | None = None
) -> list[tuple[BoardPage, Path]]:
    """Write a case's page for each therapy endpoint, from its stored decision, and log the access.

    Args:
        study: The workspace.
        case_id: Matched without regard to letter case.
        by: Who is viewing. In silent mode the access is logged as an unblinding.
        reason: Why, for the log.

    Returns:
        Each page and its path.

    Raises:
        CaselockError: If no therapy endpoint has decided the current version of the case.
    """
    from caselock.reports.therapy.board import render_board

    normalised_id = unicodedata.normalize("NFKC", case_id).strip().upper()
    with study.workspace.ledger() as ledger:
        decided = read_decision_history(ledger, get_last_event(ledger))
        ids = decided.filter("current", pl.col("case_id").str.to_uppercase() == normalised_id)["decision_id"]
        pages = list(_build_pages(study, ledger, ids.to_list()))
        if not pages:
            raise CaselockError(
                f'No recommender has decided the case "{case_id}" as it now stands.\n'
                "Run `caselock score`. If it still has not, `caselock history` may show why."
            )
        log_access(ledger, "tumour-board page of one case", by, reason)
    report_directory = study.workspace.reports
    return [
        (page, publish_report(report_directory / f"board-{page.decision_id}.html", page, render_board(page)))
        for page in pages
    ]


def release_recommendations(study: Study, ledger: Ledger, decision_ids: Sequence[int]) -> None:
    """Write the list and the pages of `decision_ids` to the outbox, and delete those of any other
    decision.
    """
    outbox = study.workspace.outbox
    if not decision_ids:
        (outbox / _LIST_FILE).unlink(missing_ok=True)
        shutil.rmtree(outbox / _PAGE_DIRECTORY, ignore_errors=True)
        return
    from caselock.reports.therapy.board import render_board

    decisions = read_decisions_by_id(ledger, decision_ids, [])
    present = {path.stem: path for path in (outbox / _PAGE_DIRECTORY).glob("*.html")}
    for stale in present.keys() - set(map(str, decision_ids)):
        present[stale].unlink()
    for page in _build_pages(
        study, ledger, [decision_id for decision_id in decision_ids if str(decision_id) not in present]
    ):
        write_private(outbox / _PAGE_DIRECTORY / f"{page.decision_id}.html", render_board(page).encode())
    listed = decisions.select(
        "case_id",
        "patient_id",
        "decided_at",
        "recommended",
        "reason",
        page=pl.format(_PAGE_DIRECTORY + "/{}.html", "decision_id"),
    )
    write_private(outbox / _LIST_FILE, to_csv(listed, study.settings.study.data_note))


def _build_pages(study: Study, ledger: Ledger, decision_ids: Sequence[int]) -> Iterator[BoardPage]:
    for stored in read_all_locks(ledger):
        lock = stored.lock
        if not (build_policy(lock.settings).gives_advice and lock.model):
            continue
        settings = TherapySettings.from_scorer(lock.settings.scorer)
        decisions = read_decisions_by_id(ledger, decision_ids, lock.inputs).filter(lock_key=stored.key)
        for row in decisions.iter_rows(named=True):
            # A suspended study withholds what the scorer said.
            advice, measured = split_details(row["details"])
            has_advice = row["mode"] != "suspended" and advice
            yield BoardPage(
                **{
                    name: row[name]
                    for name in (
                        "case_id",
                        "patient_id",
                        "decision_id",
                        "decided_at",
                        "mode",
                        "reason",
                        "recommended",
                        "development_patient",
                    )
                },
                advice=Advice.model_validate(advice) if has_advice else None,
                inputs={name: measured[name] for name in settings.features if name in measured}
                | {column.name: row[column.name] for column in lock.inputs},
                settings=settings,
                gain=lock.model.gain,
                training_patients=lock.model.training.patients,
                lock_id=stored.lock_id,
                study=study.settings.study.name,
                time_zone=study.settings.study.time_zone,
                data_note=study.settings.study.data_note,
            )
