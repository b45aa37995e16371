"""Quarantined rows and unmatched outcomes: listing, correcting and dismissing them."""

from collections.abc import Mapping
from dataclasses import replace
from http import HTTPStatus
from typing import Any

import polars as pl
from fastapi import APIRouter, HTTPException, Request, Response

from caselock.errors import CaselockError, FileError
from caselock.reports.formats import format_count
from caselock.reports.spreadsheet import to_csv
from caselock.schemas.records import BatchSummary
from caselock.storage.quarantine_history import read_quarantine_history, search_quarantine
from caselock.storage.receipts import read_closures
from caselock.tasks.governance.export import list_quarantine, list_unmatched
from caselock.tasks.study import Study
from caselock.tasks.uploads import corrections
from caselock.tasks.uploads.corrections import ConfirmationError, Correction, QuarantinedRow
from caselock.tasks.uploads.quarantine import CAUSES, dismiss_selection
from caselock.web.context import CurrentStudy, FormValues
from caselock.web.data_pages import (
    DataScientist,
    parse_number,
    read_selected_ids,
    render_data_page,
    select_page,
)
from caselock.web.guards import record_access
from caselock.web.rendering import redirect_to, render_page

router = APIRouter(prefix="/data")
_CELL_PREFIX = "cell:"


@router.get("/quarantine")
def view_quarantine(request: Request, _: DataScientist, study: CurrentStudy) -> Response:
    """List the open quarantine rows."""
    return _render_quarantine(request, study, {})


@router.post("/quarantine")
def filter_quarantine(request: Request, _: DataScientist, study: CurrentStudy, form: FormValues) -> Response:
    """List the rows that match a search, which is posted because it may hold a case id."""
    return _render_quarantine(request, study, form)


@router.post("/quarantine/export")
def export_quarantine(request: Request, _: DataScientist, study: CurrentStudy) -> Response:
    """Download the open rows as CSV."""
    rows = list_quarantine(study)
    _record_cases(request, "export quarantine", rows)
    return Response(
        to_csv(rows, study.settings.study.data_note),
        media_type="text/csv",
        headers={"Content-Disposition": 'attachment; filename="quarantine.csv"'},
    )


@router.post("/quarantine/dismiss")
def dismiss_rows(request: Request, user: DataScientist, study: CurrentStudy, form: FormValues) -> Response:
    """Dismiss the selected rows."""
    ids = read_selected_ids(request)
    try:
        count = dismiss_selection(study, ids, user.name, form.get("reason", ""), are_outcomes=False)
    except CaselockError as error:
        return _render_quarantine(request, study, form, error)
    return redirect_to(request, "/data/quarantine", f"Dismissed {format_count(count, 'row')}.")


@router.get("/quarantine/{quarantine_id}")
def view_quarantined_row(
    request: Request, _: DataScientist, study: CurrentStudy, quarantine_id: str
) -> Response:
    """Show one row with its cause, and the form that corrects it."""
    return _render_row(request, _get_row(study, quarantine_id))


@router.post("/quarantine/{quarantine_id}")
def correct_row(
    request: Request, user: DataScientist, study: CurrentStudy, quarantine_id: str, form: FormValues
) -> Response:
    """Ingest the corrected row."""
    row, correction = _get_row(study, quarantine_id), _parse_correction(form, user.name)
    try:
        summary = corrections.correct_quarantined_row(study, row, correction)
    except CaselockError as error:
        return _render_row(request, row, error)
    case_id = correction.cells.get("case_id") or row.cells["case_id"]
    record_access(request, "correct quarantined row", case_id.strip(), detail=f"batch {summary.batch}")
    return _redirect_after_correction(request, "/data/quarantine", "The row is corrected.", summary)


@router.get("/unmatched")
def view_unmatched_outcomes(
    request: Request, _: DataScientist, study: CurrentStudy, page: str = ""
) -> Response:
    """List the stored outcomes that match no case, with their likely matches."""
    return _render_unmatched(request, study, page)


@router.post("/unmatched/dismiss")
def dismiss_unmatched_outcomes(
    request: Request, user: DataScientist, study: CurrentStudy, form: FormValues
) -> Response:
    """Dismiss the selected outcomes."""
    ids = read_selected_ids(request)
    try:
        count = dismiss_selection(study, ids, user.name, form.get("reason", ""), are_outcomes=True)
    except CaselockError as error:
        return _render_unmatched(request, study, form.get("page", ""), error)
    return redirect_to(request, "/data/unmatched", f"Dismissed {format_count(count, 'outcome')}.")


@router.get("/unmatched/{outcome_id}")
def view_unmatched_outcome(
    request: Request, _: DataScientist, study: CurrentStudy, outcome_id: str
) -> Response:
    """Show one outcome, and the form that gives it its case."""
    if (outcome := _find_outcome(study, outcome_id)) is None:
        return redirect_to(request, "/data/unmatched", "That outcome is no longer unmatched.", "info")
    return _render_outcome(request, outcome)


@router.post("/unmatched/{outcome_id}")
def match_unmatched_outcome(
    request: Request, user: DataScientist, study: CurrentStudy, outcome_id: str, form: FormValues
) -> Response:
    """Store the outcome under the posted case id."""
    correction = _parse_correction(form, user.name)
    try:
        summary = corrections.match_outcome(study, parse_number(outcome_id, 0), correction)
    except CaselockError as error:
        outcome = _find_outcome(study, outcome_id)
        return (
            _render_outcome(request, outcome, error)
            if outcome
            else _render_unmatched(request, study, "", error)
        )
    record_access(
        request, "match outcome", correction.cells["case_id"].strip(), detail=f"batch {summary.batch}"
    )
    return _redirect_after_correction(request, "/data/unmatched", "The outcome is matched.", summary)


def _parse_correction(form: Mapping[str, str], by: str) -> Correction:
    cells = {
        name.removeprefix(_CELL_PREFIX): text for name, text in form.items() if name.startswith(_CELL_PREFIX)
    }
    return Correction(cells, by, form.get("reason", ""), "overrules" in form, "amends" in form)


def _redirect_after_correction(request: Request, path: str, message: str, summary: BatchSummary) -> Response:
    return redirect_to(
        request, path, " ".join([message, *summary.notes]), "warning" if summary.notes else "success"
    )


def _record_cases(request: Request, action: str, rows: pl.DataFrame) -> None:
    record_access(request, action, *rows["case_id"].drop_nulls().unique())


def _get_row(study: Study, quarantine_id: str) -> QuarantinedRow:
    if row := corrections.find_quarantined_row(study, parse_number(quarantine_id, 0)):
        return row
    raise HTTPException(HTTPStatus.NOT_FOUND)


def _find_outcome(study: Study, outcome_id: str) -> dict[str, Any] | None:
    return next(iter(list_unmatched(study).filter(outcome_id=parse_number(outcome_id, 0)).to_dicts()), None)


def _render_quarantine(
    request: Request, study: Study, form: Mapping[str, str], error: CaselockError | None = None
) -> Response:
    filters = {name: form.get(name, "").strip() for name in ("status", "code", "text")}

    def read_values() -> dict[str, object]:
        with study.workspace.ledger(read_only=True) as ledger:
            ids = search_quarantine(ledger, filters["status"] != "closed", filters["code"], filters["text"])
            page = select_page(ids, form.get("page", ""))
            rows = read_quarantine_history(ledger, quarantine_ids=page.rows["quarantine_id"])
            page = replace(page, rows=page.rows.join(rows, on="quarantine_id", maintain_order="left"))
            actors = dict(read_closures(ledger, page.rows["quarantine_id"]).drop("status").iter_rows())
        _record_cases(request, "view quarantine", page.rows)
        return {"page": page, "filters": filters, "causes": CAUSES, "actors": actors}

    return render_data_page(request, study, "data/quarantine.html", read_values, error)


def _render_row(request: Request, row: QuarantinedRow, error: CaselockError | None = None) -> Response:
    if isinstance(error, FileError) and "under [intake] in" in str(error):
        cause = str(error).partition(": ")[2].partition("\n")[0]
        error = FileError(
            f"Nothing was saved. {cause}\nWrite a date like 2027-01-31, and a number like 1234.50."
        )
    record_access(request, "view quarantined row", *filter(None, [row.record["case_id"]]))
    words = set(f"{row.record['reason']} {error or ''}".replace(".", " ").split())
    return render_page(
        request,
        "data/row.html",
        error=error,
        row=row,
        causes=CAUSES,
        named_columns=[name for name in row.cells if name in words],
        needs_confirmation=isinstance(error, ConfirmationError),
    )


def _render_unmatched(
    request: Request, study: Study, page: str, error: CaselockError | None = None
) -> Response:
    def read_values() -> dict[str, object]:
        selected = select_page(list_unmatched(study).drop_nulls("outcome_id"), page)
        _record_cases(request, "view unmatched outcomes", selected.rows)
        return {"page": selected}

    return render_data_page(request, study, "data/unmatched.html", read_values, error)


def _render_outcome(
    request: Request, outcome: dict[str, Any], error: CaselockError | None = None
) -> Response:
    matches = outcome["likely_matches"].split("; ") if outcome["likely_matches"] else []
    record_access(request, "view unmatched outcome", outcome["case_id"], *matches)
    return render_page(
        request,
        "data/outcome.html",
        error=error,
        outcome=outcome,
        matches=matches,
        needs_confirmation=isinstance(error, ConfirmationError),
    )
