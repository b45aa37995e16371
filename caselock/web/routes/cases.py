"""The case page: its details, its forms, and the slides and overlays that its viewer fetches."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from caselock.errors import CaselockError
from caselock.reports import case_labels
from caselock.schemas.accounts import Role, User
from caselock.storage.case_records import Record
from caselock.storage.workspace import Workspace
from caselock.tasks.cases.entries import save_diagnosis, save_first_call
from caselock.tasks.cases.slides import (
    CaseSlide,
    DrawingPendingError,
    list_case_slides,
    list_overlay_endpoints,
    open_case_slide,
    read_slide_overlay,
)
from caselock.tasks.cases.summary import CaseNotFoundError, CasePendingError, find_case, read_case_summary
from caselock.tasks.cases.worklist import find_next_case
from caselock.tasks.ingestion.preload import preload_in_background
from caselock.tasks.study import Study
from caselock.web.context import CurrentStudy, FormValues
from caselock.web.guards import allow, record_access
from caselock.web.keys import decode_key, encode_key
from caselock.web.rendering import is_script_request, redirect_to, render_page
from caselock.web.slide_responses import build_error_response, build_info_response, build_tile_response

router = APIRouter(prefix="/cases/{key}")
_ROLES = (Role.PATHOLOGIST, Role.CLINICAL_LEAD)
Viewer = Annotated[User, allow(*_ROLES)]
ImageViewer = Annotated[User, allow(*_ROLES, record=False)]
Pathologist = Annotated[User, allow(Role.PATHOLOGIST)]


def run_background(_: Workspace) -> AbstractContextManager[None]:
    """Load Great Expectations ahead, which would otherwise delay the first saved diagnosis by seconds."""
    return preload_in_background()


def _decode_case(request: Request, key: str) -> str:
    return decode_key(request, "case", key).upper()


def _render_case(
    request: Request,
    study: Study,
    key: str,
    user: User,
    error: CaselockError | None = None,
    posted_form: str = "",
) -> Response:
    match_id = _decode_case(request, key)
    try:
        summary = read_case_summary(study, match_id, reveals_closed_decisions=user.role != Role.PATHOLOGIST)
    except CasePendingError:
        return render_page(request, "case_pending.html", key=key, status_code=HTTPStatus.SERVICE_UNAVAILABLE)
    except CaseNotFoundError as missing:
        raise HTTPException(HTTPStatus.NOT_FOUND, str(missing)) from None
    slides, slide_problem = [], None
    try:
        slides = _describe_slides(study, key, summary.case)
    except CaselockError as problem:
        slide_problem = str(problem)
    record_access(request, "view case", match_id)
    return render_page(
        request,
        "case.html",
        error=error,
        posted_form=posted_form,
        key=key,
        summary=summary,
        slides=slides,
        slide_problem=slide_problem,
        labels=case_labels,
    )


def _describe_slides(study: Study, key: str, case: Record) -> list[dict[str, object]]:
    return [
        {
            "url": (url := f"/cases/{key}/slides/{index}"),
            "label": slide.label,
            "overlays": [
                {"url": f"{url}/overlays/{endpoint}", "label": case_labels.format_name(endpoint)}
                for endpoint in list_overlay_endpoints(study, slide)
            ],
        }
        for index, slide in enumerate(list_case_slides(study, case))
    ]


@router.get("")
def view_case(request: Request, study: CurrentStudy, key: str, user: Viewer) -> Response:
    """Show the case."""
    return _render_case(request, study, key, user)


@router.get("/status")
def poll_case(
    request: Request,
    study: CurrentStudy,
    key: str,
    _: Annotated[User, allow(*_ROLES, background=True)],
    pending: bool = False,
) -> Response:
    """Return the case's lists and claim. The page reloads if the case has appeared or vanished."""
    try:
        summary = read_case_summary(study, _decode_case(request, key))
    except CasePendingError:
        return Response(status_code=HTTPStatus.NO_CONTENT)
    except CaseNotFoundError:
        summary = None
    if summary is None or pending:
        return Response(status_code=HTTPStatus.NO_CONTENT, headers={"X-Poll": "reload"})
    return render_page(request, "case_status.html", key=key, summary=summary, labels=case_labels)


@router.post("/diagnosis")
def enter_diagnosis(
    request: Request, study: CurrentStudy, key: str, form: FormValues, user: Pathologist
) -> Response:
    """Enter or amend the diagnosis of the endpoint that is posted as `name`."""
    return _save_entry(request, study, key, form, user, save_diagnosis, "diagnosis")


@router.post("/first-call")
def enter_first_call(
    request: Request, study: CurrentStudy, key: str, form: FormValues, user: Pathologist
) -> Response:
    """Enter or amend the first call in the column that is posted as `name`."""
    return _save_entry(request, study, key, form, user, save_first_call, "first call")


def _save_entry(
    request: Request,
    study: Study,
    key: str,
    form: Mapping[str, str],
    user: User,
    save: Callable[[Study, str, str, Mapping[str, str], str, str], None],
    kind: str,
) -> Response:
    match_id, name = _decode_case(request, key), form.get("name", "")
    # The position on the worklist is lost once the case has left it.
    next_id = find_next_case(study, user.name, match_id) if "next" in form else None
    try:
        save(study, match_id, name, form, form.get("revision", ""), user.name)
    except CaselockError as error:
        return _render_case(request, study, key, user, error, f"{kind} {name}")
    record_access(request, f"enter {kind}", match_id, detail=name)
    message = f"The {kind} was saved."
    if next_id:
        return redirect_to(
            request, f"/cases/{encode_key(request, 'case', next_id)}", f"{message} This is the next case."
        )
    if "next" in form:
        return redirect_to(request, "/worklist", f"{message} No other case is waiting for you.")
    return redirect_to(request, f"/cases/{key}", "" if is_script_request(request) else message)


def _respond_with_slide(
    request: Request, study: Study, key: str, index: int, respond: Callable[[Record, CaseSlide], Response]
) -> Response:
    """The case is looked up for every tile, so that a withdrawal also ends a view that is open."""
    try:
        case = find_case(study, _decode_case(request, key))
        slides = list_case_slides(study, case)
        if not 0 <= index < len(slides):
            raise CaseNotFoundError("The case has no such slide.\nReload the page.")
        return respond(case, slides[index])
    except DrawingPendingError:
        return Response(status_code=HTTPStatus.ACCEPTED)
    except CaseNotFoundError as error:
        raise HTTPException(HTTPStatus.NOT_FOUND, str(error)) from None
    except CaselockError as error:
        return build_error_response(error)


@router.get("/slides/{index}/info")
def view_slide(request: Request, study: CurrentStudy, key: str, index: int, _: ImageViewer) -> Response:
    """Return the geometry of the slide at `index`."""

    def respond(case: Record, slide: CaseSlide) -> Response:
        viewed_slide = open_case_slide(study, case, slide)
        record_access(request, "view slide", case["match_id"], detail=f"slide {index + 1}")
        return build_info_response(viewed_slide)

    return _respond_with_slide(request, study, key, index, respond)


@router.get("/slides/{index}/tiles/{level}/{column}/{row}")
def view_tile(
    request: Request,
    study: CurrentStudy,
    key: str,
    index: int,
    level: int,
    column: int,
    row: int,
    _: ImageViewer,
) -> Response:
    """Return one tile of the slide at `index`."""

    def respond(case: Record, slide: CaseSlide) -> Response:
        return build_tile_response(open_case_slide(study, case, slide), level, column, row)

    return _respond_with_slide(request, study, key, index, respond)


@router.get("/slides/{index}/overlays/{endpoint}")
def view_overlay(
    request: Request, study: CurrentStudy, key: str, index: int, endpoint: str, _: ImageViewer
) -> Response:
    """Return the overlay of `endpoint` on the slide at `index`, or status 202 while it is being drawn."""

    def respond(case: Record, slide: CaseSlide) -> Response:
        overlay = read_slide_overlay(study, case, slide, endpoint)
        record_access(request, "view overlay", case["match_id"], detail=endpoint)
        return JSONResponse(overlay)

    return _respond_with_slide(request, study, key, index, respond)
